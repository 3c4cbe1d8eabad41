//! Puts an error in the form on which a coding agent acts.

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, StatusCode};
use serde_json::Value;
use tidegate_policy::Class;
use tidegate_wire::{Dialect, classify, error_body};

use super::attempt_error::StreamedError;
use crate::caller::CodingAgent;
use crate::reply::{RETRY_AFTER_MS, SHOULD_RETRY, TRIED, mark_error};
use crate::{Payload, Receipt, Reply};

/// Codex shows this header's text after "You've hit your usage limit".
const PROMO_MESSAGE: HeaderName = HeaderName::from_static("x-codex-promo-message");

/// Leaves an error unchanged if the agent already acts on it, as it does on its own vendor's.
pub(super) fn adapt(agent: Option<CodingAgent>, dialect: Dialect, reply: &mut Reply) {
    let Some(agent) = agent.filter(|_| !reply.status().is_success()) else { return };
    let (Some(class), Payload::Whole(body)) = (Receipt::of(reply.headers()).error, reply.body()) else { return };
    let message = classify(reply.status(), reply.headers(), body, Default::default()).message;
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let code = json["error"]["code"].as_str().unwrap_or_default();
    let is_seen_as_overflow = match agent {
        // After the second of these messages, Claude Code lowers `max_tokens`.
        CodingAgent::ClaudeCode => {
            ["prompt is too long", "exceed context limit"].iter().any(|words| message.contains(words))
        }
        CodingAgent::Codex => code == "context_length_exceeded",
        // Gemini CLI does not shorten a conversation after an error, so it is better off retrying.
        CodingAgent::GeminiCli => return,
    };
    if class == Class::ContextLength && !is_seen_as_overflow || needs_shorter_prompt(class, reply) {
        let status = StatusCode::BAD_REQUEST;
        replace(reply, status, error_body(dialect, status, Class::ContextLength, &message));
        mark_error(reply.headers_mut(), Class::ContextLength, true);
        reply.headers_mut().remove(RETRY_AFTER);
        reply.headers_mut().remove(RETRY_AFTER_MS);
    } else if agent == CodingAgent::Codex && code == class.name() && reply.headers().contains_key(SHOULD_RETRY) {
        // Only an error that Tidegate wrote has its class as its code.
        make_final_for_codex(reply, class, &message, json);
    }
}

/// Whether a route's larger targets are out of service, while another might answer a shorter prompt.
fn needs_shorter_prompt(class: Class, reply: &Reply) -> bool {
    let tried = reply.headers().get(TRIED).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let mut classes = tried.split(", ").filter_map(|entry| Class::named(entry.rsplit_once('=')?.1));
    (class.is_outage() || matches!(class, Class::CircuitOpen | Class::QuotaExhausted))
        && classes.any(|class| class == Class::ContextLength)
}

/// Codex ignores `x-should-retry`, and shows no message for most 429s. It stops at once, and shows the words, for these
/// two forms.
fn make_final_for_codex(reply: &mut Reply, class: Class, message: &str, mut json: Value) {
    let status = match class {
        Class::Budget | Class::QuotaExhausted => {
            json["error"]["type"] = "usage_limit_reached".into();
            let words: String = message.chars().map(|c| if c.is_ascii_graphic() { c } else { ' ' }).collect();
            reply.headers_mut().extend(HeaderValue::try_from(words).ok().map(|words| (PROMO_MESSAGE, words)));
            StatusCode::TOO_MANY_REQUESTS
        }
        Class::Guard | Class::TooLarge | Class::InvalidRequest => {
            json["error"]["code"] = "invalid_prompt".into();
            StatusCode::BAD_REQUEST
        }
        _ => return,
    };
    replace(reply, status, json.to_string().into());
}

fn replace(reply: &mut Reply, status: StatusCode, body: Bytes) {
    (*reply.status_mut(), *reply.body_mut()) = (status, Payload::Whole(body));
    reply.extensions_mut().remove::<StreamedError>();
    let headers = reply.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.remove(CONTENT_LENGTH);
    headers.remove(CONTENT_ENCODING);
}
