//! Normalises tool results by removing request ids and durations, which differ on every call. Also detects polling.

use std::ops::Range;

const ID_LABELS: [&str; 6] = ["requestid", "reqid", "traceid", "spanid", "correlationid", "rayid"];
const DURATION_LABELS: [&str; 4] = ["duration", "elapsed", "latency", "took"];
const DURATION_ENDINGS: [&str; 5] = ["_ms", "Ms", "_seconds", "_secs", "_time"];
const UNITS: [&str; 10] = ["ns", "us", "ms", "s", "sec", "secs", "second", "seconds", "millis", "milliseconds"];
const FAILURE_WORDS: [&str; 7] = ["error", "fail", "exception", "denied", "refused", "unavailable", "timed out"];
const WAITING_WORDS: [&str; 10] =
    ["pending", "running", "progress", "queued", "wait", "building", "processing", "starting", "not ready", "not yet"];
const POLLING_WORDS: [&str; 4] = ["status", "poll", "sleep", "wait"];

fn mentions(text: &[u8], words: &[&str]) -> bool {
    let text = text.to_ascii_lowercase();
    words.iter().any(|word| memchr::memmem::find(&text, word.as_bytes()).is_some())
}

/// Whether the words in a tool call or its result suggest that the agent is polling for a job to finish.
pub(super) fn is_poll(call: &[u8], result: &[u8]) -> bool {
    (mentions(call, &POLLING_WORDS) || mentions(result, &WAITING_WORDS)) && !mentions(result, &FAILURE_WORDS)
}

/// Byte ranges of the words in JSON-escaped text. An id or a decimal number is one word.
fn words(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut at = 0;
    std::iter::from_fn(move || {
        while !text.get(at)?.is_ascii_alphanumeric() {
            at += if text[at] == b'\\' { 2 } else { 1 };
        }
        let start = at;
        let run = text[at..].iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(byte)).count();
        at += text[at..at + run].iter().rposition(u8::is_ascii_alphanumeric)? + 1;
        Some(start..at)
    })
}

fn is_number(word: &[u8]) -> bool {
    !word.is_empty() && word.iter().all(|byte| byte.is_ascii_digit() || *byte == b'.')
}

/// Matches words such as `250ms` and `1m42.6s`.
fn is_duration_with_unit(word: &[u8]) -> bool {
    let mut amounts = UNITS.iter().filter_map(|unit| word.strip_suffix(unit.as_bytes()));
    amounts.any(|amount| amount.split(|byte| b"hm".contains(byte)).all(is_number))
}

fn is_hex_id(word: &[u8]) -> bool {
    word.len() >= 8 && !is_number(word) && word.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'-')
}

/// Whether two words end in a label for an id, however it is spelt: `x-request-id`, `requestId`, `Request ID`.
fn is_id_label([first, second]: [&[u8]; 2]) -> bool {
    let backwards = || first.iter().chain(second).rev().filter(|byte| byte.is_ascii_alphanumeric());
    let ends_in = |label: &&str| backwards().take(label.len()).map(u8::to_ascii_lowercase).eq(label.bytes().rev());
    matches!(second.last(), Some(b'd' | b'D')) && ID_LABELS.iter().any(ends_in)
}

fn is_duration_label(word: &[u8]) -> bool {
    let starts_with =
        |label: &&str| word.get(..label.len()).is_some_and(|head| head.eq_ignore_ascii_case(label.as_bytes()));
    DURATION_LABELS.iter().any(starts_with) || DURATION_ENDINGS.iter().any(|ending| word.ends_with(ending.as_bytes()))
}

/// Removes durations and request ids. An unlabelled hex id may identify a new item of work, so it is removed only from
/// text that reports a failure.
pub(super) fn without_noise(text: &[u8]) -> Vec<u8> {
    remove_noise(text, || mentions(text, &FAILURE_WORDS))
}

/// The same for a part of a text, which may report a failure elsewhere.
pub(super) fn without_any_ids(text: &[u8]) -> Vec<u8> {
    remove_noise(text, || true)
}

fn remove_noise(text: &[u8], has_failed: impl FnOnce() -> bool) -> Vec<u8> {
    let failed = std::cell::LazyCell::new(has_failed);
    let (mut kept, mut copied, mut previous) = (Vec::with_capacity(text.len()), 0, [&b""[..]; 2]);
    let mut words = words(text).peekable();
    while let Some(span) = words.next() {
        let word = &text[span.clone()];
        let next = words.peek().filter(|next| next.start == span.end + 1).map(|next| &text[next.clone()]);
        let is_duration = word[0].is_ascii_digit()
            && match is_number(word) {
                true => is_duration_label(previous[1]) || UNITS.iter().any(|unit| next == Some(unit.as_bytes())),
                false => is_duration_with_unit(word),
            };
        let is_id = is_id_label(previous)
            || ((word.starts_with(b"req_") || word.starts_with(b"req-")) && word.iter().any(u8::is_ascii_digit))
            || (is_hex_id(word) && text.get(span.end) != Some(&b':') && *failed);
        if is_duration || is_id {
            kept.extend_from_slice(&text[std::mem::replace(&mut copied, span.end)..span.start]);
        }
        previous = [previous[1], word];
    }
    kept.extend_from_slice(&text[copied..]);
    kept
}
