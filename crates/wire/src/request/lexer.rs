//! A JSON tokenizer that does not decode strings. On invalid JSON, it yields meaningless tokens or stops early.
//!
//! A deserialiser would copy every string that has an escape, and would reject half a surrogate pair, which providers
//! accept.

use std::borrow::Cow;
use std::ops::Range;

use serde::de::IgnoredAny;

use super::string::read_string;
use super::text::TextCounts;

/// Longer strings are emptied in `JsonLexer::skeleton`, the copy of the JSON that is parsed to validate it.
const MAX_SHORT_STRING_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    /// The start of an object or an array.
    Open,
    Close,
    /// Keys and strings are given without their quotes, and with their escapes.
    Key(&'a [u8]),
    String(&'a [u8]),
    /// A number, `true`, `false` or `null`.
    Literal(&'a [u8]),
}

pub(super) struct JsonLexer<'a> {
    json: &'a [u8],
    start: usize,
    end: usize,
    /// The numbers of letters, digits and so on in the last key or string.
    pub counts: TextCounts,
    /// A copy of the JSON with its long strings emptied, and the offset in `json` up to which it has been copied.
    skeleton: Option<(Vec<u8>, usize)>,
}

impl<'a> JsonLexer<'a> {
    pub fn new(json: &'a [u8]) -> JsonLexer<'a> {
        JsonLexer { json, start: 0, end: 0, counts: TextCounts::default(), skeleton: None }
    }

    /// Like `new`, but also builds the skeleton that [`finish_validation`](JsonLexer::finish_validation) parses.
    pub fn validating(json: &'a [u8]) -> JsonLexer<'a> {
        JsonLexer { skeleton: Some((Vec::with_capacity(512), 0)), ..JsonLexer::new(json) }
    }

    /// Byte range of the last token, quotes included.
    pub fn span(&self) -> Range<usize> {
        self.start..self.end
    }

    fn find_from(&self, from: usize, wanted: impl Fn(u8) -> bool) -> usize {
        self.json[from..].iter().position(|&byte| wanted(byte)).map_or(self.json.len(), |offset| from + offset)
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let text = self.end..self.end + read_string(&self.json[self.end..], &mut self.counts)?;
        if let Some((skeleton, copied)) = self.skeleton.as_mut().filter(|_| text.len() > MAX_SHORT_STRING_BYTES) {
            skeleton.extend_from_slice(&self.json[std::mem::replace(copied, text.end)..text.start]);
        }
        self.end = text.end + 1;
        Some(&self.json[text])
    }

    /// Whether the whole input is valid JSON. Strings already read are valid, so only the skeleton is parsed.
    pub fn finish_validation(self) -> bool {
        let (mut skeleton, copied) = self.skeleton.unwrap_or_default();
        let rest = if skeleton.is_empty() {
            self.json
        } else {
            skeleton.extend_from_slice(&self.json[copied..]);
            &skeleton
        };
        serde_json::from_slice::<IgnoredAny>(rest).is_ok()
    }
}

impl<'a> Iterator for JsonLexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        self.start = self.find_from(self.end, |byte| byte > b' ' && byte != b',' && byte != b':');
        self.end = (self.start + 1).min(self.json.len());
        Some(match self.json.get(self.start)? {
            b'{' | b'[' => Token::Open,
            b'}' | b']' => Token::Close,
            b'"' => {
                let text = self.string()?;
                let next_byte = self.json.get(self.find_from(self.end, |byte| byte > b' '));
                if next_byte == Some(&b':') { Token::Key(text) } else { Token::String(text) }
            }
            _ => {
                self.end = self.find_from(self.end, |byte| byte <= b' ' || matches!(byte, b',' | b'}' | b']'));
                Token::Literal(&self.json[self.span()])
            }
        })
    }
}

/// Decodes the escapes in a key, as a provider would: `mod\u0065l` is `model`.
pub(super) fn unescaped(key: &[u8]) -> Cow<'_, [u8]> {
    let decode = || serde_json::from_slice::<String>(&[b"\"", key, b"\""].concat()).ok();
    key.contains(&b'\\').then(decode).flatten().map_or(key.into(), |key| key.into_bytes().into())
}

/// The JSON of the value that [`field_at`] finds.
pub(super) fn field<'a>(json: &'a [u8], names: &[&str]) -> Option<&'a [u8]> {
    field_at(json, names).map(|span| &json[span])
}

/// Byte range of the value for any of `names` in the object `json`. As in most parsers, the last duplicate wins.
pub(super) fn field_at(json: &[u8], names: &[&str]) -> Option<Range<usize>> {
    let (mut lexer, mut depth, mut found) = (JsonLexer::new(json), 0, None::<Range<usize>>);
    let (mut is_wanted, mut start) = (false, 0);
    while let Some(token) = lexer.next() {
        if depth == 1 {
            start = lexer.span().start;
        }
        match token {
            Token::Open => depth += 1,
            Token::Close => depth -= 1,
            Token::Key(key) if depth == 1 => {
                is_wanted = names.iter().any(|name| *name.as_bytes() == *unescaped(key));
                continue;
            }
            _ => {}
        }
        if depth == 1 && std::mem::take(&mut is_wanted) {
            found = Some(start..lexer.span().end);
        }
    }
    found
}
