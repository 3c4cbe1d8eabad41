//! Estimates the tokens in text from counts of its kinds of characters. Long text is sampled.
//!
//! The weights are rounded from a least-squares fit to `o200k_base` over prose, code, JSON and translations in many
//! scripts.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use tidegate_policy::InputMix;

use crate::json::simd::{CHUNK_BYTES, Chunk, Escapes, first_bits};

/// A window is read with this many bytes before it, which show whether it starts inside a word or an escape.
const CONTEXT_BYTES: usize = 8;
const WINDOW_BYTES: usize = CHUNK_BYTES - CONTEXT_BYTES;
/// This much of a field's text is counted in full.
const UNSAMPLED_BYTES: usize = 8 << 10;
/// After that, one window in this many is counted.
const SAMPLING_INTERVAL: usize = 8;

/// Apart from `bytes`, each count is in hundredths.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TextCounts {
    bytes: usize,
    characters: u64,
    /// Tokens of ASCII letters, of digits and punctuation, and of all other characters.
    words: u64,
    symbols: u64,
    non_ascii: u64,
}

impl TextCounts {
    /// Adds the valid JSON-escaped text at `span` in `json`.
    pub fn add(&mut self, json: &[u8], span: Range<usize>) {
        let unsampled = UNSAMPLED_BYTES.saturating_sub(self.bytes);
        self.merge(dispatch!(Level::new(), simd => count_text(simd, &json[span.start..], span.len(), unsampled)));
    }

    pub fn merge(&mut self, other: TextCounts) {
        self.bytes += other.bytes;
        self.characters += other.characters;
        self.words += other.words;
        self.symbols += other.symbols;
        self.non_ascii += other.non_ascii;
    }

    pub fn characters(&self) -> f64 {
        self.characters as f64 / 100.0
    }

    pub fn tokens(&self) -> f64 {
        (self.words + self.symbols + self.non_ascii) as f64 * 0.01
    }

    pub fn estimate(&self) -> InputMix {
        let [words, symbols, non_ascii] = [self.words, self.symbols, self.non_ascii].map(|count| count as f64 / 100.0);
        InputMix { words, symbols, non_ascii, ..InputMix::default() }
    }
}

/// Counts the first `length` bytes of `json`, and reads at least `unsampled` of them.
#[inline(always)]
fn count_text<S: Simd>(simd: S, json: &[u8], length: usize, unsampled: usize) -> TextCounts {
    if length <= CHUNK_BYTES {
        return TextCounts { bytes: length, ..count_chunk(Chunk::load(simd, json), first_bits(length)) };
    }
    let all_windows = length.div_ceil(WINDOW_BYTES);
    let windows = all_windows.div_ceil(SAMPLING_INTERVAL).max(unsampled / WINDOW_BYTES).max(2).min(all_windows);
    let step = (length / windows).max(WINDOW_BYTES);
    let (mut sample, first) = (TextCounts::default(), (step - WINDOW_BYTES) / 2);
    for start in (first..length).step_by(step).take(windows) {
        let (context, bytes) = (start.min(CONTEXT_BYTES), WINDOW_BYTES.min(length - start));
        let counts = count_chunk(Chunk::load(simd, &json[start - context..]), first_bits(bytes) << context);
        sample.merge(TextCounts { bytes, ..counts });
    }
    let scale = length as f64 / sample.bytes as f64;
    let scaled = |count: u64| (count as f64 * scale) as u64;
    TextCounts {
        bytes: length,
        characters: scaled(sample.characters),
        words: scaled(sample.words),
        symbols: scaled(sample.symbols),
        non_ascii: scaled(sample.non_ascii),
    }
}

/// Counts the bytes that `counted` marks.
#[inline(always)]
fn count_chunk<S: Simd>(chunk: Chunk<S>, counted: u64) -> TextCounts {
    let count = |mask: u64| u64::from((mask & counted).count_ones());
    let escaped = Escapes::default().escaped(chunk.equal(b'\\'));
    let (lowercase, uppercase, digits) = (chunk.within(b'a', b'z'), chunk.within(b'A', b'Z'), chunk.within(b'0', b'9'));
    let mut punctuation = chunk.within(b'!', b'~') & !(lowercase | uppercase | digits);
    // Characters outside ASCII, in four groups: accented Latin, Cyrillic and Arabic; Indic and Thai; CJK; emoji.
    let (mut groups, mut continuations) = ([0; 4], 0);
    if chunk.within(0x80, 0xFF) != 0 {
        groups =
            [chunk.within(0xC0, 0xDF), chunk.within(0xE0, 0xE2), chunk.within(0xE3, 0xEF), chunk.within(0xF0, 0xFF)];
        continuations = chunk.within(0x80, 0xBF);
    }
    let (unicode, mut plain, mut controls) = (escaped & chunk.equal(b'u'), u64::MAX, 0);
    if unicode != 0 {
        // A `\uXXXX` counts as one character at its third digit. The digits up to there tell its group.
        let (third, zero, below_8) = (unicode << 3, chunk.equal(b'0'), chunk.within(b'0', b'7'));
        let two_bytes = third & zero << 2 & below_8 << 1;
        let ascii = two_bytes & zero << 1 & below_8;
        let below_cjk = third & chunk.within(b'0', b'2') << 2;
        let surrogates = third & chunk.folded().equal(b'd') << 2 & !below_8 << 1;
        let second_halves = surrogates & chunk.folded().within(b'c', b'f') << 1;
        groups[0] |= two_bytes & !ascii;
        groups[1] |= below_cjk & !two_bytes;
        groups[2] |= third & !below_cjk & !surrogates;
        groups[3] |= surrogates & !second_halves;
        continuations |= unicode | unicode << 1 | unicode << 2 | second_halves | unicode << 4;
        plain = !(unicode >> 1 | continuations | third);
        controls = ascii & chunk.within(b'0', b'1');
        punctuation = (punctuation & plain) | (ascii & !controls);
    }
    let (letters, digits) = ((lowercase | uppercase) & plain, digits & plain);
    let runs = |mask: u64| count(mask & !(mask << 1));
    // Capitals after a lower-case letter, as in identifiers and base64, mostly start a token.
    let case_changes = count(uppercase & lowercase << 1 & plain);
    TextCounts {
        bytes: 0,
        characters: 100 * count(!(continuations | escaped >> 1)),
        words: 25 * count(letters) / 2 + 47 * runs(letters) + 100 * case_changes,
        symbols: 30 * count(digits)
            + 140 * runs(digits)
            + 10 * count(punctuation)
            + 63 * runs(punctuation)
            + 100 * count(controls),
        non_ascii: 35 * count(groups[0]) + 42 * count(groups[1]) + 86 * count(groups[2]) + 230 * count(groups[3]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_close_to_the_full_count() {
        let pieces =
            ["the ", "Harbour ", "x_1 = [", "2027", r#"\"k\": "#, r"\n\t", "潮の門", r"\u6f6e\u00e9", r"\ud83d\ude00"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let (mut sampled, mut full, kinds) = (TextCounts::default(), 0.0, random.usize(1..=pieces.len()));
            while sampled.bytes < 100_000 {
                let text: String = (0..random.usize(..1200)).map(|_| pieces[random.usize(..kinds)]).collect();
                let mut alone = TextCounts::default();
                alone.add(text.as_bytes(), 0..text.len());
                sampled.add(text.as_bytes(), 0..text.len());
                full += alone.tokens();
            }
            assert!((sampled.tokens() / full - 1.0).abs() < 0.04, "{} for {full}", sampled.tokens());
        }
    }
}
