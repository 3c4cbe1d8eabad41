//! Serves the dashboard's static files and the OpenAPI document. They hold no data, so they need no Tidegate key.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response};
use include_dir::{Dir, include_dir};
use tidegate_engine::{Payload, Reply};

static DASHBOARD: Dir = include_dir!("$CARGO_MANIFEST_DIR/dashboard");
const CSP: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// Builds a reply that the gateway itself serves, with headers that forbid caching, framing and MIME sniffing.
pub fn local_reply(content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Payload::Whole(body.into()));
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, CSP),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "same-origin"),
    ];
    reply.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    reply
}

pub fn static_file(path: &str) -> Option<Reply> {
    if path == "/tidegate/v1/openapi.json" {
        return Some(local_reply("application/json", include_str!("openapi.json")));
    }
    let name = if path == "/" { "index.html" } else { path.strip_prefix("/tidegate/assets/")? };
    let content_type = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => return None,
    };
    Some(local_reply(content_type, DASHBOARD.get_file(name)?.contents()))
}
