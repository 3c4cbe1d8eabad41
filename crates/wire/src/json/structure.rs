//! Skips and minifies valid JSON without reading its tokens one by one.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::simd::{CHUNK_BYTES, Chunk, Escapes, first_bits, positions};

/// Finds the bytes that are outside strings, in consecutive chunks.
#[derive(Default)]
struct Strings {
    escapes: Escapes,
    /// All ones if the previous chunk ended inside a string.
    carry: u64,
}

impl Strings {
    #[inline(always)]
    fn outside<S: Simd>(&mut self, chunk: Chunk<S>) -> u64 {
        let quotes = chunk.equal(b'"') & !self.escapes.escaped(chunk.equal(b'\\'));
        // Each bit becomes the parity of the quotes up to it.
        let inside = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |bits, shift| bits ^ bits << shift) ^ self.carry;
        self.carry = (inside >> 63).wrapping_neg();
        !inside
    }
}

/// The length of the object or array with which `json` starts.
pub(super) fn container_length(json: &[u8]) -> Option<usize> {
    dispatch!(Level::new(), simd => find_closing_bracket(simd, json))
}

#[inline(always)]
fn find_closing_bracket<S: Simd>(simd: S, json: &[u8]) -> Option<usize> {
    let (mut strings, mut depth) = (Strings::default(), 0);
    for at in (0..json.len()).step_by(CHUNK_BYTES) {
        let chunk = Chunk::load(simd, &json[at..]);
        let outside = strings.outside(chunk);
        let (opens, closes) = (chunk.folded().equal(b'{') & outside, chunk.folded().equal(b'}') & outside);
        if closes.count_ones() >= depth {
            for (closed, offset) in (1..).zip(positions(closes)) {
                if depth + (opens & first_bits(offset)).count_ones() == closed {
                    return Some(at + offset + 1);
                }
            }
        }
        depth = depth + opens.count_ones() - closes.count_ones();
    }
    None
}

/// Appends `json` to `out` without the white space between its tokens.
pub(super) fn minify(json: &str, out: &mut String) {
    dispatch!(Level::new(), simd => copy_without_spaces(simd, json, out))
}

#[inline(always)]
fn copy_without_spaces<S: Simd>(simd: S, json: &str, out: &mut String) {
    let (mut strings, mut copied) = (Strings::default(), 0);
    for at in (0..json.len()).step_by(CHUNK_BYTES) {
        let chunk = Chunk::load(simd, &json.as_bytes()[at..]);
        for offset in positions(chunk.within(1, b' ') & strings.outside(chunk)) {
            out.push_str(&json[std::mem::replace(&mut copied, at + offset + 1)..at + offset]);
        }
    }
    out.push_str(&json[copied..]);
}
