//! Digests for loop detection. They ignore differences that do not show progress: case, spacing, the time of day and
//! attempt numbers. Any other difference, even one digit, may mean a new item of work.

use jiff::civil::{Date, date};
use tidegate_policy::Time;

use super::Scan;
use super::tool_result::without_noise;
use crate::json::lexer::{JsonLexer, Token};

/// Removing request ids and durations from a tool result is slow, so it is done only for results up to this size.
pub(super) const MAX_CLEANED_BYTES: usize = 16 << 10;
const ATTEMPT_WORDS: [&[u8]; 5] = [b"attempt", b"attempts", b"retry", b"retries", b"try"];

/// A pseudo-random value for each byte. Upper- and lower-case letters share a value.
const BYTE_HASHES: [u64; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < table.len() {
        let hash = ((byte as u8).to_ascii_lowercase() as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let hash = (hash ^ hash >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        table[byte] = hash ^ hash >> 29;
        byte += 1;
    }
    table
};

/// Bodies up to this size have no outline, because their whole digest is cheap.
const MIN_OUTLINED_BYTES: usize = 4 << 10;
/// An outline covers this many of the bytes that count at each end of a text.
const END_BYTES: usize = 64;
/// This many more are read and discarded, because a timestamp or an id that is cut in two is not recognised.
const MARGIN_BYTES: usize = 48;

/// Takes the bytes that count, with their spaces and case.
trait Sink: Default {
    fn push(&mut self, bytes: &[u8]);
}

impl Sink for u64 {
    fn push(&mut self, bytes: &[u8]) {
        // Spaces occur unpredictably, so a branchless select skips them faster than a branch would.
        *self = bytes.iter().fold(*self, |hash, byte| {
            let mixed = hash.wrapping_mul(33).wrapping_add(BYTE_HASHES[usize::from(*byte)]);
            std::hint::select_unpredictable(*byte == b' ', hash, mixed)
        });
    }
}

impl Sink for Vec<u8> {
    fn push(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

struct Digest<S = u64> {
    sink: S,
    after_attempt_word: bool,
    /// Keeps dates more than two days before or after `now` in the digest: they are content, not the time of writing.
    keeps_distant_dates: bool,
    now: Time,
}

fn is_distant_date(number: &[u8], now: Time) -> bool {
    let day = number.get(..10).and_then(|day| str::from_utf8(day).ok()?.parse::<Date>().ok());
    day.is_some_and(|day| (day.duration_since(date(1970, 1, 1)).as_secs_f64() - now.0).abs() > 2.0 * 86_400.0)
}

/// Whether a run of digits and separators contains a time of day, or is a Unix timestamp within a day of `now`.
fn is_time(number: &[u8], now: Time) -> bool {
    if number.len() < "0:00:00".len() {
        return false;
    }
    let integer_part = number.split(|byte| *byte == b'.').next().unwrap_or_default();
    // A Unix time has 10, 13, 16 or 19 digits, depending on its unit. The first 10 are the seconds.
    let seconds = integer_part.get(..10).filter(|_| matches!(integer_part.len(), 10 | 13 | 16 | 19));
    let seconds = seconds.and_then(|digits| str::from_utf8(digits).ok()?.parse::<f64>().ok());
    let is_clock = |part: &[u8]| {
        matches!(part, [_, b':', _, _, b':', _, _] | [b'0'..=b'2', _, b':', b'0'..=b'5', _, b':', b'0'..=b'5', _])
    };
    let mut parts = number.split(|byte| b"TZ.+-/".contains(byte)).map(|part| part.strip_suffix(b":").unwrap_or(part));
    seconds.is_some_and(|seconds| (Time(seconds) - now).abs() < 86_400.0) || parts.any(is_clock)
}

impl<S: Sink> Digest<S> {
    fn new(now: Time) -> Digest<S> {
        Digest { sink: S::default(), after_attempt_word: false, keeps_distant_dates: false, now }
    }

    /// Adds JSON-escaped text, leaving out white space, times of day and attempt numbers.
    fn add(&mut self, mut text: &[u8]) {
        while !text.is_empty() {
            let (plain, rest) = text.split_at(find_digit_or_escape(text));
            self.sink.push(plain);
            if let Some(last) = plain.iter().rposition(u8::is_ascii_alphabetic) {
                let word = plain[..=last].rsplit(|byte| !byte.is_ascii_alphabetic()).next().unwrap_or_default();
                self.after_attempt_word = ATTEMPT_WORDS.iter().any(|known| known.eq_ignore_ascii_case(word));
            }
            let is_in_number = |byte: &u8| byte.is_ascii_digit() || b":.-/+TZ".contains(byte);
            let length = match rest {
                [b'\\', ..] => rest.len().min(2),
                _ => rest.iter().position(|byte| !is_in_number(byte)).unwrap_or(rest.len()),
            };
            let piece;
            (piece, text) = rest.split_at(length);
            match piece {
                br"\n" | br"\r" | br"\t" => {}
                [b'0'..=b'9', ..] if self.keeps_distant_dates && is_distant_date(piece, self.now) => {
                    // A space may separate the date from its time.
                    let time_bytes = text.iter().skip(1).take_while(|byte| is_in_number(byte)).count();
                    self.sink.push(piece);
                    self.sink.push(&text[..text.len().min(1 + time_bytes)]);
                }
                [b'0'..=b'9', ..] if std::mem::take(&mut self.after_attempt_word) || is_time(piece, self.now) => {}
                _ => self.sink.push(piece),
            }
        }
    }
}

pub(super) fn text_digest(pieces: &[&[u8]], now: Time) -> u64 {
    let mut digest = Digest::<u64>::new(now);
    pieces.iter().for_each(|piece| digest.add(piece));
    digest.sink
}

/// A digest of both ends of a text. If it differs for two texts, so do their whole digests. `clean` removes any noise
/// that the whole digest leaves out.
pub(super) fn ends_digest(text: &[u8], clean: fn(&[u8]) -> Vec<u8>, now: Time) -> u64 {
    let read_end = |end_of: fn(&[u8], usize) -> &[u8]| {
        let mut length = 3 * END_BYTES;
        loop {
            let mut digest = Digest::<Vec<u8>>::new(now);
            digest.add(&clean(end_of(text, length)));
            digest.sink.retain(|byte| *byte != b' ');
            if digest.sink.len() >= END_BYTES + MARGIN_BYTES || length >= text.len() {
                return end_of(&digest.sink, END_BYTES).to_vec();
            }
            length *= 4;
        }
    };
    let mut hash = 0_u64;
    hash.push(&read_end(|text, length| &text[..text.len().min(length)]));
    hash.push(&read_end(|text, length| &text[text.len().saturating_sub(length)..]));
    hash
}

/// A cheap digest of the ends of a prompt's first and last messages, or zero for a small prompt. If it differs for two
/// large prompts, so does their [`prompt_digest`].
pub fn prompt_outline(body: &[u8], scan: &Scan, now: Time) -> u32 {
    if body.len() <= MIN_OUTLINED_BYTES {
        return 0;
    }
    let (mut hash, mut key) = ((scan.messages.len() as u64) << 32, &b""[..]);
    let outer = scan.messages.first().into_iter().chain(scan.messages.iter().skip(1).next_back());
    for token in outer.flat_map(|span| JsonLexer::new(&body[span.clone()])) {
        match token {
            Token::Key(name) => key = name,
            Token::String(text) if matches!(key, b"content" | b"text") => {
                hash = hash.wrapping_mul(33).wrapping_add(ends_digest(text, <[u8]>::to_vec, now));
            }
            _ => {}
        }
    }
    (hash >> 32) as u32
}

fn find_digit_or_escape(text: &[u8]) -> usize {
    let is_digit_or_escape = |byte: &u8| byte.is_ascii_digit() | (*byte == b'\\');
    // A fold has no early exit, so the compiler can vectorise it.
    let chunks = text
        .as_chunks::<16>()
        .0
        .iter()
        .take_while(|chunk| !chunk.iter().fold(false, |any, byte| any | is_digit_or_escape(byte)));
    let skipped = 16 * chunks.count();
    text[skipped..].iter().position(is_digit_or_escape).map_or(text.len(), |at| skipped + at)
}

/// Whether a string is a provider-generated id, which differs on every call.
fn is_generated_id(key: &[u8], value: &[u8]) -> bool {
    let prefixes: [&[u8]; 6] = [b"call_", b"toolu_", b"fc_", b"msg_", b"rs_", b"resp_"];
    matches!(key, b"call_id" | b"tool_call_id" | b"tool_use_id" | b"toolUseId" | b"previous_response_id")
        || (key == b"id" && prefixes.iter().any(|prefix| value.starts_with(prefix)))
}

pub fn prompt_digest(body: &[u8], now: Time) -> u64 {
    let (mut digest, mut key) = (Digest::<u64> { keeps_distant_dates: true, ..Digest::new(now) }, &b""[..]);
    for token in JsonLexer::new(body) {
        match token {
            Token::Key(name) => {
                key = name;
                digest.add(name);
            }
            // With `previous_response_id`, the prompt may be just a tool result, so remove its ids and durations.
            Token::String(value) if key == b"output" && value.len() <= MAX_CLEANED_BYTES => {
                digest.add(&without_noise(value))
            }
            Token::String(value) | Token::Literal(value) if !is_generated_id(key, value) => {
                digest.add(value);
                digest.sink.push(b",");
            }
            _ => {}
        }
    }
    digest.sink
}

/// A digest of the model's output in a reply or a whole stream. It does not depend on how the stream is chunked.
pub fn answer_digest(reply: &[u8], now: Time) -> u64 {
    let (mut digest, mut key, mut depth, mut arguments_depth) = (Digest::<u64>::new(now), &b""[..], 0_usize, None);
    for token in JsonLexer::new(reply) {
        let is_output =
            matches!(key, b"content" | b"text" | b"delta" | b"name" | b"arguments" | b"partial_json" | b"input");
        let is_media = matches!(key, b"data" | b"result" | b"url");
        match token {
            Token::Open => {
                arguments_depth =
                    arguments_depth.or(matches!(key, b"input" | b"args" | b"action" | b"operation").then_some(depth));
                depth += 1;
            }
            Token::Close => {
                depth = depth.saturating_sub(1);
                arguments_depth.take_if(|at| *at == depth);
            }
            Token::Key(text) | Token::String(text) | Token::Literal(text) if arguments_depth.is_some() => {
                digest.add(text)
            }
            Token::String(text) if is_output || is_media => digest.add(text),
            _ => {}
        }
        key = if let Token::Key(name) = token { name } else { b"" };
    }
    digest.sink
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_digest_ignores_times_and_spacing_wherever_it_cuts() {
        for padding in 0..60 {
            let digest = |call: usize, word: &str| {
                let lines = format!("2027-01-09T02:10:{call:02}.{call}Z ok{}\\n", "!".repeat(padding)).repeat(6);
                let text = format!("{lines}{}{lines}{word}{}", "filler ".repeat(900), " ".repeat(call * 9));
                ends_digest(text.as_bytes(), <[u8]>::to_vec, Time(0.0))
            };
            assert_eq!(digest(1, "a"), digest(42, "a"), "{padding}");
            assert_ne!(digest(1, "a"), digest(1, "b"), "{padding}");
        }
    }
}
