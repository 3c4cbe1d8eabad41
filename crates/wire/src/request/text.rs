//! Estimates the tokens in text from counts of its bytes.
//!
//! The weights are rounded from a least-squares fit to `o200k_base` over prose, code, JSON and translations in many scripts.

use tidegate_policy::InputMix;

/// Counts over text as JSON spells it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TextCounts {
    bytes: u64,
    /// Bytes that are part of a character that another byte stands for.
    trailing: u64,
    letters: u64,
    words: u64,
    /// Capitals straight after a small letter, as in identifiers and base64.
    humps: u64,
    digits: u64,
    numbers: u64,
    punctuation: u64,
    /// Runs of punctuation, which mostly merge into one token.
    marks: u64,
    /// Characters of two bytes (accented Latin, Cyrillic, Arabic), of three (Indic, Thai), CJK, and emoji.
    wide: [u64; 4],
}

fn is_letter(byte: u8) -> bool {
    (byte | 0x20).wrapping_sub(b'a') < 26
}

fn is_digit(byte: u8) -> bool {
    byte.wrapping_sub(b'0') < 10
}

fn is_punctuation(byte: u8) -> bool {
    (byte.wrapping_sub(b'!') < 94) & !is_letter(byte) & !is_digit(byte)
}

/// Counts the bytes that pass `test`, given the byte before. Byte-wide sums let the compiler use vector instructions.
#[inline(always)]
fn count<const N: usize>(text: &[u8], test: impl Fn(u8, u8) -> [bool; N]) -> [u64; N] {
    let Some((&first, rest)) = text.split_first() else { return [0; N] };
    let mut totals = test(b' ', first).map(u64::from);
    for (befores, bytes) in text.chunks(224).zip(rest.chunks(224)) {
        let mut sums = [0u8; N];
        for (&before, &byte) in befores.iter().zip(bytes) {
            for (sum, passed) in sums.iter_mut().zip(test(before, byte)) {
                *sum = sum.wrapping_add(u8::from(passed));
            }
        }
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total += u64::from(sum);
        }
    }
    totals
}

impl TextCounts {
    pub fn add(&mut self, text: &[u8]) {
        let [letters, words, humps, digits, numbers, punctuation, marks, backslashes, escapes] =
            count(text, |before, byte| {
                [
                    is_letter(byte),
                    is_letter(byte) & !is_letter(before),
                    (byte.wrapping_sub(b'A') < 26) & (before.wrapping_sub(b'a') < 26),
                    is_digit(byte),
                    is_digit(byte) & !is_digit(before),
                    is_punctuation(byte),
                    is_punctuation(byte) & !is_punctuation(before),
                    byte == b'\\',
                    (byte == b'u') & (before == b'\\'),
                ]
            });
        if escapes > 0 {
            return self.add_escaped(text);
        }
        if !text.is_ascii() {
            let [high, two, three, cjk, four] =
                count(text, |_, byte| [0x80, 0xC0, 0xE0, 0xE3, 0xF0].map(|low| byte >= low));
            for (total, found) in self.wide.iter_mut().zip([two - three, three - cjk, cjk - four, four]) {
                *total += found;
            }
            self.trailing += high - two;
        }
        self.bytes += text.len() as u64;
        self.trailing += backslashes;
        self.letters += letters;
        self.words += words;
        self.humps += humps;
        self.digits += digits;
        self.numbers += numbers;
        self.punctuation += punctuation;
        self.marks += marks;
    }

    /// Text with `\uXXXX` escapes counts as the same text without them.
    fn add_escaped(&mut self, text: &[u8]) {
        let mut plain = Vec::with_capacity(text.len());
        let mut rest = text;
        while let Some(at) = memchr::memchr(b'\\', rest) {
            plain.extend_from_slice(&rest[..at]);
            let hex = rest.get(at + 2..at + 6).filter(|_| rest[at + 1] == b'u');
            let Some(unit) = hex.and_then(|hex| u32::from_str_radix(str::from_utf8(hex).ok()?, 16).ok()) else {
                // An escaped backslash must not pair up with a `u` that follows it.
                plain.extend_from_slice(if rest.get(at + 1) == Some(&b'"') { b"\\\"" } else { b"\\n" });
                rest = rest.get(at + 2..).unwrap_or_default();
                continue;
            };
            let character = match unit {
                0xD800..0xDC00 => Some('\u{10000}'),
                0x5C => Some('/'),
                _ => char::from_u32(unit),
            };
            plain.extend(character.iter().flat_map(|character| {
                let mut bytes = [0; 4];
                let length = character.encode_utf8(&mut bytes).len();
                bytes.into_iter().take(length)
            }));
            rest = &rest[at + 6..];
        }
        plain.extend_from_slice(rest);
        self.add(&plain);
    }

    pub fn characters(&self) -> f64 {
        (self.bytes - self.trailing) as f64
    }

    pub fn estimate(&self) -> InputMix {
        let weigh = |terms: &[(u64, f64)]| terms.iter().map(|(count, weight)| *count as f64 * weight).sum();
        InputMix {
            words: weigh(&[(self.letters, 0.125), (self.words, 0.47), (self.humps, 1.0)]),
            symbols: weigh(&[(self.digits, 0.3), (self.numbers, 1.4), (self.punctuation, 0.1), (self.marks, 0.63)]),
            non_ascii: weigh(&[(self.wide[0], 0.35), (self.wide[1], 0.42), (self.wide[2], 0.86), (self.wide[3], 2.3)]),
            ..InputMix::default()
        }
    }
}
