//! Keeps web pages out. A page in the user's browser can reach loopback, and the gateway may hold keys.

use std::net::IpAddr;

use http::header::{HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderMap, StatusCode};
use tidegate_engine::Refusal;
use tidegate_policy::Class;

fn is_loopback(host: &[u8]) -> bool {
    let Ok(authority) = Authority::try_from(host) else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

pub(crate) fn check(headers: &HeaderMap) -> Result<(), Refusal> {
    let forbid = |message| Err(Refusal::new(Class::Auth, message).with_status(StatusCode::FORBIDDEN));
    // A page whose own name has been pointed at 127.0.0.1 counts as same-origin, but still sends that name.
    if headers.get(HOST).is_some_and(|host| !is_loopback(host.as_bytes())) {
        return forbid("the Host header must be localhost or a loopback address");
    }
    // Browsers leave `Origin` off a plain GET, such as an image's, but say where it comes from.
    if headers.contains_key(ORIGIN) || headers.get("sec-fetch-site").is_some_and(|site| site != "none") {
        return forbid("requests from web pages are refused, and this one has an Origin or Sec-Fetch-Site header");
    }
    Ok(())
}
