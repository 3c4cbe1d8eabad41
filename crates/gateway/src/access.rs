//! Who gets in. With keys, that is whoever has one. Without, it is any program on this machine but no web page,
//! though a page in the user's browser can reach loopback.

use std::net::IpAddr;
use std::sync::Arc;

use http::header::{HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, StatusCode};
use tidegate_engine::Refusal;
use tidegate_engine::keys::{Grant, Keyring, LocalCaller, Role};
use tidegate_policy::Class;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Permission {
    /// To call models, and to ask about one's own calls.
    Call,
    Read,
    Change,
}

fn is_loopback(host: &[u8]) -> bool {
    let Ok(authority) = Authority::try_from(host) else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn forbid(message: &str) -> Result<(), Refusal> {
    Err(Refusal::new(Class::Auth, message).with_status(StatusCode::FORBIDDEN))
}

/// The dashboard is the one page that may ask, and not for a model.
fn check_page(headers: &HeaderMap, need: Permission) -> Result<(), Refusal> {
    let host = headers.get(HOST).map(|host| host.as_bytes());
    // A page whose own name has been pointed at 127.0.0.1 counts as same-origin, but still sends that name.
    if host.is_some_and(|host| !is_loopback(host)) {
        return forbid("the Host header must be localhost or a loopback address, since this gateway has no keys");
    }
    let is_own = |origin: &[u8]| {
        need != Permission::Call
            && origin.strip_prefix(b"http://").or(origin.strip_prefix(b"https://")).is_some_and(|own| Some(own) == host)
    };
    let is_near = |site: &[u8]| site == b"none" || (need != Permission::Call && site == b"same-origin");
    // Browsers leave `Origin` off a plain GET, such as an image's, but say where it comes from.
    if headers.get(ORIGIN).is_some_and(|origin| !is_own(origin.as_bytes()))
        || headers.get("sec-fetch-site").is_some_and(|site| !is_near(site.as_bytes()))
    {
        return forbid("requests from web pages are refused, and this one has an Origin or Sec-Fetch-Site header");
    }
    Ok(())
}

/// A browser never adds a key by itself, so with keys another site's page gains nothing.
pub(crate) fn check(keys: Option<&Keyring>, head: &mut Parts, need: Permission) -> Result<Option<Arc<Grant>>, Refusal> {
    let Some(keys) = keys else {
        check_page(&head.headers, need)?;
        head.extensions.insert(LocalCaller);
        return Ok(None);
    };
    let grant = keys.authenticate(head)?;
    match (need, grant.role) {
        (Permission::Call, Role::Agent)
        | (Permission::Read, Role::Viewer)
        | (Permission::Read | Permission::Change, Role::Admin) => Ok(Some(grant)),
        (Permission::Call, _) => Err(grant.forbid("call models; that takes a key with the role `agent`")),
        (Permission::Read, _) => Err(grant.forbid("read this; that takes a key with the role `viewer` or `admin`")),
        (Permission::Change, _) => Err(grant.forbid("change this; that takes a key with the role `admin`")),
    }
}
