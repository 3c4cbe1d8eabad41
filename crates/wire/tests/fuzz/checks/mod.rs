//! Invariants that every parser must satisfy for arbitrary input.

mod batches;
mod clouds;
mod edits;
mod frames;
mod heads;
mod replies;
mod requests;
mod sockets;

use std::fmt::Debug;

use bytes::BytesMut;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::de::IgnoredAny;
use serde_json::Value;
use tidegate_policy::Time;
use tidegate_wire::*;

const NOW: Time = Time(1_800_000_000.0);
const TARGETS: [Api; 5] = [Api::Chat, Api::Responses, Api::Messages, Api::Converse, Api::Generate];
/// Stands for a user's text in the corpus and in mutations.
const PRIVATE: &str = "private words";

/// Reads `input` as everything that the crate parses. It may start with lines of `name: value`, which are headers.
pub fn all(input: &[u8]) {
    let (headers, body) = split_headers(input);
    let events = check_framing(body);
    heads::check(&headers, body);
    requests::check(body);
    edits::check(&headers, body);
    replies::check(body, &events);
    clouds::check(&headers, body);
    frames::check(body, &events);
    batches::check(body);
    sockets::check(&headers, body);
}

fn split_headers(input: &[u8]) -> (HeaderMap, &[u8]) {
    let (mut headers, mut rest) = (HeaderMap::new(), input);
    while !looks_like_events(rest)
        && let Some((line, after)) = rest.iter().position(|byte| *byte == b'\n').map(|end| rest.split_at(end))
        && let Some((name, value)) = line.iter().position(|byte| *byte == b':').map(|end| line.split_at(end))
        && let (Ok(name), Ok(value)) = (HeaderName::from_bytes(name), HeaderValue::from_bytes(value[1..].trim_ascii()))
    {
        headers.append(name, value);
        rest = &after[1..];
    }
    (headers, rest)
}

fn plan(from: Api, to: Api) -> Translation<'static> {
    Translation {
        from,
        to,
        model: "target",
        streamed: false,
        strict: false,
        drop_reasoning: true,
        default_max_tokens: 4096,
        max_output: Some(8192),
        rules: Default::default(),
    }
}

fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(bytes).is_ok()
}

fn assert_scans(api: Api, body: &[u8]) {
    if let Err(error @ (ScanError::Malformed(_) | ScanError::NotAnObject | ScanError::TwoModels)) = scan(api, body) {
        panic!("{error}: {}", String::from_utf8_lossy(body));
    }
}

/// `None` also for valid JSON that `Value` cannot hold, such as half a surrogate pair.
fn value_of(json: &[u8]) -> Option<Value> {
    serde_json::from_slice(json).ok()
}

#[track_caller]
fn assert_json(bytes: &[u8]) {
    assert!(is_json(bytes), "{}", String::from_utf8_lossy(bytes));
}

/// Errors and the names of dropped fields reach logs and headers.
#[track_caller]
fn assert_not_quoted(report: &impl Debug) {
    assert!(!format!("{report:?}").contains(PRIVATE), "{report:?}");
}

#[track_caller]
fn checked_ok<T>(result: Result<T, impl Debug>) -> Option<T> {
    result.inspect_err(assert_not_quoted).ok()
}

/// Two ways for a network to deliver `bytes`: all at once, and a few at a time.
fn chunkings(bytes: &[u8]) -> [std::slice::Chunks<'_, u8>; 2] {
    [usize::MAX, 1 + bytes.len() % 7].map(|size| bytes.chunks(size))
}

fn split_events<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<BytesMut> {
    let (mut framer, mut events) = (Framer::default(), Vec::new());
    for piece in pieces {
        framer.push(piece);
        events.extend(std::iter::from_fn(|| framer.next_event()));
    }
    events.push(framer.finish());
    events
}

fn check_framing(bytes: &[u8]) -> Vec<BytesMut> {
    let [events, from_pieces] = chunkings(bytes).map(split_events);
    assert_eq!(events.concat(), bytes);
    assert_eq!(from_pieces, events);
    events
}

fn assert_sane(error: &ProviderError) {
    assert!(!error.status.is_success() && error.failure.wait.is_none_or(|wait| wait.is_finite() && wait >= 0.0));
    assert!(error.unwrapped.as_deref().is_none_or(is_json), "{error:?}");
}
