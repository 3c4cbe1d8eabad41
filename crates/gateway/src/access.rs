//! Access control. If Tidegate keys are configured, every request needs one. Otherwise any local program is allowed,
//! but requests from web pages are refused, because a page in the user's browser can reach loopback.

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
pub enum Permission {
    /// Call models, ask whether a task would fit the limits (`/tidegate/v1/fit`), and release the caller's own
    /// reservations.
    Call,
    /// Read a part of the admin API that can be narrowed to one team.
    ReadTeam,
    /// Read the rest of the admin API, and the metrics.
    Read,
    /// Make changes through the admin API.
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

/// Refuses requests from web pages. The dashboard is the only exception, and it may not call models.
fn check_browser_origin(headers: &HeaderMap, required: Permission) -> Result<(), Refusal> {
    let host = headers.get(HOST).map(|host| host.as_bytes());
    // Stops DNS rebinding: a page whose domain resolves to 127.0.0.1 is same-origin, but `Host` still has that domain.
    if host.is_some_and(|host| !is_loopback(host)) {
        return forbid("the Host header must be localhost or a loopback address, since this gateway has no keys");
    }
    let is_dashboard_origin = |origin: &[u8]| {
        let authority = origin.strip_prefix(b"http://").or(origin.strip_prefix(b"https://"));
        required != Permission::Call && authority.is_some_and(|authority| Some(authority) == host)
    };
    let is_allowed_site = |site: &[u8]| site == b"none" || (required != Permission::Call && site == b"same-origin");
    // Browsers omit `Origin` from a plain GET, such as for an image, but still send `Sec-Fetch-Site`.
    if headers.get(ORIGIN).is_some_and(|origin| !is_dashboard_origin(origin.as_bytes()))
        || headers.get("sec-fetch-site").is_some_and(|site| !is_allowed_site(site.as_bytes()))
    {
        return forbid("requests from web pages are refused, and this one has an Origin or Sec-Fetch-Site header");
    }
    Ok(())
}

/// Authorizes a request. If Tidegate keys are configured, returns the `Grant` (name and permissions) of the request's
/// key. The check for web pages is then skipped, because a browser never adds a key by itself.
pub fn check(keys: Option<&Keyring>, head: &mut Parts, required: Permission) -> Result<Option<Arc<Grant>>, Refusal> {
    let Some(keys) = keys else {
        check_browser_origin(&head.headers, required)?;
        head.extensions.insert(LocalCaller);
        return Ok(None);
    };
    let grant = keys.authenticate(head)?;
    match (required, grant.role) {
        (Permission::Read, Role::Viewer) if grant.team.is_some() => {
            Err(grant.forbid("read this, since it is confined to one team and this covers the whole fleet"))
        }
        (Permission::Call, Role::Agent)
        | (Permission::ReadTeam | Permission::Read, Role::Viewer | Role::Admin)
        | (Permission::Change, Role::Admin) => Ok(Some(grant)),
        (Permission::Call, _) => Err(grant.forbid("call models; that takes a key with the role `agent`")),
        (Permission::ReadTeam | Permission::Read, _) => {
            Err(grant.forbid("read this; that takes a key with the role `viewer` or `admin`"))
        }
        (Permission::Change, _) => Err(grant.forbid("change this; that takes a key with the role `admin`")),
    }
}
