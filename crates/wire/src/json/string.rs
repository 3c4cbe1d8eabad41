//! Finds the end of a JSON string and validates it. Strings make up nearly all of a request.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x16, u8x64};

use super::simd::{CHUNK_BYTES, Chunk, Escapes};

/// The commonest letters that may follow a backslash, each at the index of its low four bits.
const ESCAPE_LETTERS: [u8; 16] = *b"\xFF\0r\0t\0f\0\0\0\0\0\0\0n/";

/// `json` starts after the opening quote. Returns the offset of the closing quote, or `None` if the string is invalid.
#[inline]
pub(super) fn string_length(json: &[u8]) -> Option<usize> {
    dispatch!(Level::new(), simd => find_end(simd, json))
}

#[inline(always)]
fn find_end<S: Simd>(simd: S, json: &[u8]) -> Option<usize> {
    let letters = u8x64::block_splat(u8x16::from_slice(simd, &ESCAPE_LETTERS));
    // `needs_hex` marks the digits of a `\uXXXX` that began in the previous chunk.
    let (mut escapes, mut needs_hex, mut at) = (Escapes::default(), 0, 0);
    loop {
        // A zero byte is invalid in a string, so an unterminated string fails at the padding.
        let chunk = Chunk::load(simd, &json[at..]);
        let (quotes, backslashes) = (chunk.equal(b'"'), chunk.equal(b'\\'));
        let escaped = escapes.escaped(backslashes);
        let is_letter = letters.swizzle_dyn_within_blocks(chunk.0 & 0x0F).simd_eq(chunk.0).to_bitmask();
        let rare_escapes = escaped & !(quotes | backslashes | is_letter);
        let mut invalid = chunk.within(0, 0x1F);
        if rare_escapes | needs_hex != 0 {
            let (unicode, hex) =
                (rare_escapes & chunk.equal(b'u'), chunk.within(b'0', b'9') | chunk.folded().within(b'a', b'f'));
            let digits =
                [1, 2, 3, 4].iter().fold(u128::from(needs_hex), |all, shift| all | u128::from(unicode) << shift);
            invalid |= (rare_escapes & !unicode & !chunk.equal(b'b')) | (digits as u64 & !hex);
            needs_hex = (digits >> 64) as u64;
        }
        let stops = (quotes & !escaped) | invalid;
        if stops != 0 {
            let offset = stops.trailing_zeros();
            return (invalid >> offset & 1 == 0).then_some(at + offset as usize);
        }
        at += CHUNK_BYTES;
    }
}

#[cfg(test)]
mod tests {
    use serde::de::IgnoredAny;

    use super::*;

    const PIECES: [&str; 22] = [
        "a", "B", "7", " ", ",", "é", "語", "😀", r"\\", r"\\", r#"\""#, r"\n", r"\r", r"\b", r"\/", r"\u00E9",
        r"\u00g", r"\u", r"\x", r"\B", "\\", "\t",
    ];

    #[test]
    fn validation_matches_serde_at_any_alignment() {
        let (mut random, mut valid) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let kinds = random.usize(12..=PIECES.len());
            let text: String = (0..random.usize(..60)).map(|_| PIECES[random.usize(..kinds)]).collect();
            let text = " ".repeat(random.usize(..CHUNK_BYTES)) + &text;
            let is_valid = serde_json::from_str::<IgnoredAny>(&format!("\"{text}\"")).is_ok();
            assert_eq!(string_length(format!("{text}\"").as_bytes()) == Some(text.len()), is_valid, "{text}");
            valid += usize::from(is_valid);
        }
        assert!((1000..4000).contains(&valid));
    }
}
