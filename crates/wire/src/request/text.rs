//! Estimates the tokens in text from counts of its bytes.
//!
//! The weights are rounded from a least-squares fit to `o200k_base` over prose, code, JSON and translations in many
//! scripts.

use tidegate_policy::InputMix;

use super::string::read_string;

/// Counts of the kinds of characters in JSON-escaped text. `words` and `numbers` count runs of letters and of digits.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TextCounts {
    pub bytes: u64,
    /// Bytes that add no character: UTF-8 continuation bytes and the backslashes of escapes.
    pub extra_bytes: u64,
    pub letters: u64,
    pub words: u64,
    /// Upper-case letters directly after a lower-case one, as in identifiers and base64.
    pub case_changes: u64,
    pub digits: u64,
    pub numbers: u64,
    pub punctuation: u64,
    /// Runs of punctuation, which mostly merge into one token.
    pub punctuation_runs: u64,
    /// Non-ASCII characters in four groups: accented Latin, Cyrillic and Arabic; Indic and Thai; CJK; emoji.
    pub multibyte: [u64; 4],
    /// The text has `\uXXXX` escapes, which were counted without decoding them.
    pub has_unicode_escapes: bool,
}

impl TextCounts {
    /// Adds `counts`, which must have been computed from `text`.
    pub fn add(&mut self, counts: &TextCounts, text: &[u8]) {
        if counts.has_unicode_escapes {
            return self.add_escaped(text);
        }
        self.bytes += counts.bytes;
        self.extra_bytes += counts.extra_bytes;
        self.letters += counts.letters;
        self.words += counts.words;
        self.case_changes += counts.case_changes;
        self.digits += counts.digits;
        self.numbers += counts.numbers;
        self.punctuation += counts.punctuation;
        self.punctuation_runs += counts.punctuation_runs;
        self.multibyte = std::array::from_fn(|kind| self.multibyte[kind] + counts.multibyte[kind]);
    }

    /// Decodes `\uXXXX` escapes and counts the result.
    fn add_escaped(&mut self, text: &[u8]) {
        let mut decoded = Vec::with_capacity(text.len());
        let mut rest = text;
        while let Some(at) = if rest.starts_with(b"\\") { Some(0) } else { memchr::memchr(b'\\', rest) } {
            decoded.extend_from_slice(&rest[..at]);
            let hex = rest.get(at + 2..at + 6).filter(|_| rest[at + 1] == b'u');
            let Some(unit) = hex.and_then(|hex| u32::from_str_radix(str::from_utf8(hex).ok()?, 16).ok()) else {
                decoded.extend_from_slice(&rest[at..at + 2]);
                rest = &rest[at + 2..];
                continue;
            };
            let character = match unit {
                // A surrogate pair counts as one four-byte character, here at its first half.
                0xD800..0xDC00 => Some('\u{10000}'),
                // Replace characters that need escaping in JSON with ones that count the same.
                0x22 | 0x5C => Some('/'),
                ..0x20 => Some(' '),
                _ => char::from_u32(unit),
            };
            if let Some(character) = character {
                decoded.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
            }
            rest = &rest[at + 6..];
        }
        decoded.extend(rest.iter().chain(b"\""));
        let mut counts = TextCounts::default();
        read_string(&decoded, &mut counts);
        self.add(&counts, &[]);
    }

    pub fn characters(&self) -> f64 {
        (self.bytes - self.extra_bytes) as f64
    }

    pub fn estimate(&self) -> InputMix {
        let weigh = |terms: &[(u64, f64)]| terms.iter().map(|(count, weight)| *count as f64 * weight).sum();
        InputMix {
            words: weigh(&[(self.letters, 0.125), (self.words, 0.47), (self.case_changes, 1.0)]),
            symbols: weigh(&[
                (self.digits, 0.3),
                (self.numbers, 1.4),
                (self.punctuation, 0.1),
                (self.punctuation_runs, 0.63),
            ]),
            non_ascii: weigh(&[
                (self.multibyte[0], 0.35),
                (self.multibyte[1], 0.42),
                (self.multibyte[2], 0.86),
                (self.multibyte[3], 2.3),
            ]),
            ..InputMix::default()
        }
    }
}
