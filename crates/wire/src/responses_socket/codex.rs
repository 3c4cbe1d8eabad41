//! Codex's headers. On a WebSocket, it sends a request's headers in `client_metadata`, and reads a reply's from events.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::json::{Fields, Json, Node};

const HEADER_KEY_PREFIX: &str = "ws_request_header_";
/// A message may set only these, so that it cannot change the caller's identity or the request's framing.
const HEADER_PREFIXES: [&str; 5] = ["x-codex-", "x-openai-", "oai-", "traceparent", "tracestate"];
/// Servers limit the size of headers. A longer value still reaches the provider, in the body.
const MAX_HEADER_BYTES: usize = 4 << 10;
const MAX_HEADERS: usize = 32;

pub(super) fn request_headers(request: &Fields) -> HeaderMap {
    let metadata = request.get("client_metadata").and_then(|node| node.fields().ok()).unwrap_or_default();
    let to_header = |(key, value): (Cow<str>, Node)| {
        let name = key.strip_prefix(HEADER_KEY_PREFIX).map(|name| name.replace('_', "-")).unwrap_or(key.into());
        let is_allowed = HEADER_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let value = value.text().ok().filter(|text| is_allowed && text.is_ascii() && text.len() <= MAX_HEADER_BYTES)?;
        Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?))
    };
    metadata.0.into_iter().filter_map(to_header).take(MAX_HEADERS).collect()
}

/// The events that carry Codex's own reply headers. A reply without those headers has none.
pub(super) fn header_events(headers: &HeaderMap) -> impl Iterator<Item = Json> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let metadata =
        |kind: &str, name: &str| Some(object! {"type": kind, "headers": Json::empty_object().with(name, text(name)?)});
    let window = |which: &str| {
        let field = |name: &str| text(&format!("x-codex-{which}-{name}"));
        let integer = |name| field(name)?.parse::<u64>().ok();
        let used: f64 = field("used-percent")?.parse().ok()?;
        let (minutes, reset_at) = (integer("window-minutes"), integer("reset-at"));
        Some(object! {"used_percent": used, "window_minutes": minutes, "reset_at": reset_at})
    };
    let flag = |name: &str| text(name).map(|value| value.eq_ignore_ascii_case("true") || value == "1");
    let credits = flag("x-codex-credits-has-credits").zip(flag("x-codex-credits-unlimited")).map(|(has, unlimited)| {
        object! {"has_credits": has, "unlimited": unlimited, "balance": text("x-codex-credits-balance")}
    });
    let (primary, secondary) = (window("primary"), window("secondary"));
    let rate_limits = (primary.is_some() || secondary.is_some() || credits.is_some()).then(|| {
        let windows = object! {"primary": primary, "secondary": secondary};
        object! {"type": "codex.rate_limits", "rate_limits": windows, "credits": credits}
    });
    let turn_state = metadata("response.metadata", "x-codex-turn-state");
    [turn_state, metadata("codex.response.metadata", "x-models-etag"), rate_limits].into_iter().flatten()
}
