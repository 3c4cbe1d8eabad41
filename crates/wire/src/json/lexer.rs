//! A JSON tokenizer that does not decode strings. On invalid JSON, it yields meaningless tokens or stops early.
//!
//! A deserialiser would copy every string that has an escape, and would reject half a surrogate pair, which providers
//! accept.

use std::borrow::Cow;
use std::ops::Range;

use super::string::string_length;
use super::structure::container_length;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token<'a> {
    /// The start of an object or an array.
    Open,
    Close,
    /// Keys and strings are given without their quotes, and with their escapes.
    Key(&'a [u8]),
    String(&'a [u8]),
    /// A number, `true`, `false` or `null`.
    Literal(&'a [u8]),
}

pub(crate) struct JsonLexer<'a> {
    pub json: &'a [u8],
    start: usize,
    end: usize,
    /// The comma or colon before the last token.
    pub(super) separator: Option<u8>,
}

pub(super) fn is_space(byte: u8) -> bool {
    byte <= b' ' && matches!(byte, b' ' | b'\n' | b'\r' | b'\t')
}

impl<'a> JsonLexer<'a> {
    pub fn new(json: &'a [u8]) -> JsonLexer<'a> {
        JsonLexer { json, start: 0, end: 0, separator: None }
    }

    /// Byte range of the last token, quotes included.
    pub fn span(&self) -> Range<usize> {
        self.start..self.end
    }

    /// Goes on as if the last token had ended at `end`.
    pub(super) fn skip_to(&mut self, end: usize) {
        self.end = end;
    }

    /// Skips the next key or value, and returns its byte range. `None` at a closing bracket. The JSON must be valid.
    pub fn next_whole(&mut self) -> Option<Range<usize>> {
        match self.next()? {
            Token::Close => return None,
            Token::Open => self.end = self.start + container_length(&self.json[self.start..])?,
            _ => {}
        }
        Some(self.span())
    }

    /// The first byte from `at` on that is not white space, and its offset.
    #[inline(always)]
    fn next_byte(&self, mut at: usize) -> Option<(u8, usize)> {
        while is_space(*self.json.get(at)?) {
            at += 1;
        }
        Some((self.json[at], at))
    }
}

impl<'a> Iterator for JsonLexer<'a> {
    type Item = Token<'a>;

    #[inline]
    fn next(&mut self) -> Option<Token<'a>> {
        let (mut byte, mut start) = self.next_byte(self.end)?;
        self.separator = matches!(byte, b',' | b':').then_some(byte);
        if self.separator.is_some() {
            (byte, start) = self.next_byte(start + 1)?;
        }
        let rest = &self.json[start + 1..];
        let (token, length) = match byte {
            b'{' | b'[' => (Token::Open, 1),
            b'}' | b']' => (Token::Close, 1),
            b'"' => {
                let text = &rest[..string_length(rest)?];
                let is_key = matches!(self.next_byte(start + text.len() + 2), Some((b':', _)));
                (if is_key { Token::Key(text) } else { Token::String(text) }, text.len() + 2)
            }
            _ => {
                let is_end = |byte: &u8| *byte <= b' ' || matches!(byte, b',' | b'}' | b']');
                let length = 1 + rest.iter().position(is_end).unwrap_or(rest.len());
                (Token::Literal(&self.json[start..start + length]), length)
            }
        };
        (self.start, self.end) = (start, start + length);
        Some(token)
    }
}

/// Decodes the escapes in a key, as a provider would: `mod\u0065l` is `model`.
pub(crate) fn unescaped(key: &[u8]) -> Cow<'_, [u8]> {
    let decode = || serde_json::from_slice::<String>(&[b"\"", key, b"\""].concat()).ok();
    key.contains(&b'\\').then(decode).flatten().map_or(key.into(), |key| key.into_bytes().into())
}

/// The JSON of the value that [`field_at`] finds.
pub(crate) fn field<'a>(json: &'a [u8], names: &[&str]) -> Option<&'a [u8]> {
    field_at(json, names).map(|span| &json[span])
}

/// Byte range of the value for any of `names` in the object `json`. As in most parsers, the last duplicate wins.
pub(crate) fn field_at(json: &[u8], names: &[&str]) -> Option<Range<usize>> {
    let (mut lexer, mut found) = (JsonLexer::new(json), None);
    lexer.next()?;
    while let Some(Token::Key(key)) = lexer.next() {
        let value = lexer.next_whole()?;
        if names.iter().any(|name| *name.as_bytes() == *unescaped(key)) {
            found = Some(value);
        }
    }
    found
}
