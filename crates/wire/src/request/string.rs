//! Finds the end of a JSON string, validates it and counts its kinds of byte, in one SIMD pass over 64-byte chunks.
//!
//! Strings make up nearly all of a request. In each mask, bit N corresponds to byte N of the current chunk.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64};

use super::text::TextCounts;

const CHUNK_BYTES: usize = 64;

/// `json` starts after the opening quote. Returns the offset of the closing quote, or `None` if the string is invalid.
pub(super) fn read_string(json: &[u8], counts: &mut TextCounts) -> Option<usize> {
    dispatch!(Level::new(), simd => read(simd, json, counts))
}

#[inline(always)]
fn equal<S: Simd>(bytes: u8x64<S>, byte: u8) -> u64 {
    bytes.simd_eq(byte).to_bitmask()
}

#[inline(always)]
fn within<S: Simd>(bytes: u8x64<S>, first: u8, last: u8) -> u64 {
    (bytes - first).simd_le(last - first).to_bitmask()
}

/// Marks each byte that directly follows a byte in `mask`. `carry` passes the last bit on to the next chunk.
#[inline(always)]
fn following(mask: u64, carry: &mut u64) -> u64 {
    mask << 1 | std::mem::replace(carry, mask >> 63)
}

#[inline(always)]
fn count(mask: u64) -> u64 {
    mask.count_ones().into()
}

#[inline(always)]
fn read<S: Simd>(simd: S, json: &[u8], result: &mut TextCounts) -> Option<usize> {
    let (mut counts, mut at) = (TextCounts::default(), 0);
    let [mut escape_carry, mut letter_carry, mut lower_carry, mut digit_carry, mut punct_carry] = [0; 5];
    loop {
        let bytes = match json[at..].first_chunk::<CHUNK_BYTES>() {
            Some(chunk) => u8x64::from_slice(simd, chunk),
            None => {
                // A zero byte is invalid in a string, so an unterminated string fails at the padding.
                let mut padded = [0; CHUNK_BYTES];
                padded[..json.len() - at].copy_from_slice(&json[at..]);
                u8x64::from_slice(simd, &padded)
            }
        };
        let (quotes, backslashes) = (equal(bytes, b'"'), equal(bytes, b'\\'));
        let mut escaping = backslashes & !escape_carry;
        // In a run of backslashes, every second one is itself escaped, and so does not start an escape.
        while let doubled @ 1.. = escaping & escaping << 1 {
            escaping ^= 1 << doubled.trailing_zeros();
        }
        let escaped = following(escaping, &mut escape_carry);
        let closing_quotes = quotes & !escaped;
        // The bytes before the first closing quote, or all of them if there is none.
        let inside = closing_quotes.wrapping_sub(1) & !closing_quotes;
        if within(bytes, 0, 0x1F) & inside != 0 {
            return None;
        }
        let mut rare_escapes = escaped & inside & !(quotes | backslashes | equal(bytes, b'n') | equal(bytes, b't'));
        while rare_escapes != 0 {
            match &json[at + rare_escapes.trailing_zeros() as usize..] {
                [b'r' | b'b' | b'f' | b'/', ..] => {}
                [b'u', rest @ ..] if rest.get(..4)?.iter().all(u8::is_ascii_hexdigit) => {
                    counts.has_unicode_escapes = true
                }
                _ => return None,
            }
            rare_escapes &= rare_escapes - 1;
        }

        let (lowercase, uppercase) = (within(bytes, b'a', b'z') & inside, within(bytes, b'A', b'Z') & inside);
        let (letters, digits) = (lowercase | uppercase, within(bytes, b'0', b'9') & inside);
        let punctuation = within(bytes, b'!', b'~') & inside & !letters & !digits;
        counts.letters += count(letters);
        counts.words += count(letters & !following(letters, &mut letter_carry));
        counts.case_changes += count(uppercase & following(lowercase, &mut lower_carry));
        counts.digits += count(digits);
        counts.numbers += count(digits & !following(digits, &mut digit_carry));
        counts.punctuation += count(punctuation);
        counts.punctuation_runs += count(punctuation & !following(punctuation, &mut punct_carry));
        counts.extra_bytes += count(escaping & inside);
        if within(bytes, 0x80, 0xFF) & inside != 0 {
            counts.extra_bytes += count(within(bytes, 0x80, 0xBF) & inside);
            counts.multibyte[0] += count(within(bytes, 0xC0, 0xDF) & inside);
            counts.multibyte[1] += count(within(bytes, 0xE0, 0xE2) & inside);
            counts.multibyte[2] += count(within(bytes, 0xE3, 0xEF) & inside);
            counts.multibyte[3] += count(within(bytes, 0xF0, 0xFF) & inside);
        }
        if closing_quotes != 0 {
            let end = at + closing_quotes.trailing_zeros() as usize;
            *result = TextCounts { bytes: end as u64, ..counts };
            return Some(end);
        }
        at += CHUNK_BYTES;
    }
}

#[cfg(test)]
mod tests {
    use serde::de::IgnoredAny;

    use super::*;

    const PIECES: [&str; 18] = [
        "a", "B", "7", " ", ",", "é", "語", "😀", r"\\", r"\\", r#"\""#, r"\n", r"\r", r"\u00e9", r"\u00g", r"\x",
        "\\", "\t",
    ];

    #[test]
    fn validation_matches_serde_and_counts_ignore_chunk_alignment() {
        let (mut random, mut valid) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..3000 {
            let kinds = random.usize(12..=PIECES.len());
            let text: String = (0..random.usize(..60)).map(|_| PIECES[random.usize(..kinds)]).collect();
            let read = |indent: usize| {
                let mut counts = TextCounts::default();
                let end = read_string(format!("{:indent$}{text}\"", "").as_bytes(), &mut counts);
                end.filter(|end| *end == indent + text.len()).map(|_| counts.estimate())
            };
            let is_valid = serde_json::from_str::<IgnoredAny>(&format!("\"{text}\"")).is_ok();
            assert_eq!((read(0).is_some(), read(0)), (is_valid, read(random.usize(..CHUNK_BYTES))), "{text}");
            valid += usize::from(is_valid);
        }
        assert!((500..2500).contains(&valid));
    }
}
