//! Checks JSON's grammar while its tokens are read.

use serde::de::IgnoredAny;

use super::lexer::{JsonLexer, Token, is_space};

/// What the last token was.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Previous {
    Nothing,
    Open,
    Key,
    Value,
    Invalid,
}

/// Yields tokens up to the first invalid one.
pub(crate) struct Validator<'a> {
    pub lexer: JsonLexer<'a>,
    /// The bracket that closes each open object or array.
    closers: Vec<u8>,
    previous: Previous,
}

fn is_valid_literal(literal: &[u8]) -> bool {
    match literal {
        b"true" | b"false" | b"null" | b"0" => true,
        [b'1'..=b'9', rest @ ..] if rest.iter().all(u8::is_ascii_digit) => true,
        _ => serde_json::from_slice::<IgnoredAny>(literal).is_ok(),
    }
}

impl<'a> Validator<'a> {
    pub fn new(json: &'a [u8]) -> Validator<'a> {
        Validator { lexer: JsonLexer::new(json), closers: Vec::new(), previous: Previous::Nothing }
    }

    /// Skips whole items of an array, which are known to be valid and to end at `end`.
    pub fn skip_items_to(&mut self, end: usize) {
        self.lexer.skip_to(end);
        self.previous = Previous::Value;
    }

    /// Reads the remaining tokens, and returns whether the whole input is one valid value.
    pub fn finish(mut self) -> bool {
        self.by_ref().for_each(drop);
        let rest = &self.lexer.json[self.lexer.span().end..];
        self.previous == Previous::Value && self.closers.is_empty() && rest.iter().all(|byte| is_space(*byte))
    }
}

impl<'a> Iterator for Validator<'a> {
    type Item = Token<'a>;

    #[inline]
    fn next(&mut self) -> Option<Token<'a>> {
        let token = self.lexer.next()?;
        let (first_byte, separator) = (self.lexer.json[self.lexer.span().start], self.lexer.separator);
        let (is_key, closer) = (matches!(token, Token::Key(_)), self.closers.last().copied());
        let is_in_place = match (self.previous, matches!(token, Token::Close)) {
            (Previous::Open | Previous::Value, true) => separator.is_none() && self.closers.pop() == Some(first_byte),
            (_, true) | (Previous::Invalid, _) => false,
            (Previous::Key, _) => !is_key,
            (Previous::Nothing | Previous::Open, _) => separator.is_none() && is_key == (closer == Some(b'}')),
            (Previous::Value, _) => separator == Some(b',') && closer.is_some_and(|closer| is_key == (closer == b'}')),
        };
        self.previous = match token {
            _ if !is_in_place => Previous::Invalid,
            Token::Literal(literal) if !is_valid_literal(literal) => Previous::Invalid,
            Token::Open => {
                self.closers.push(if first_byte == b'{' { b'}' } else { b']' });
                Previous::Open
            }
            Token::Key(_) => Previous::Key,
            _ => Previous::Value,
        };
        (self.previous != Previous::Invalid).then_some(token)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::json::{Json, Node};

    const PIECES: [&str; 20] = [
        "{", "}", "[", "]", ",", ":", " ", "\n", "\x0c", "\"", "\\", "0", "01", "-1.5e3", "1.", "null", "nul",
        "\"k\":", "\"\"", "é",
    ];

    fn random_value(random: &mut fastrand::Rng, depth: u32) -> Value {
        let text = |random: &mut fastrand::Rng| -> String {
            (0..random.usize(..40)).map(|_| PIECES[random.usize(..20)]).collect()
        };
        match random.u8(..if depth == 0 { 3 } else { 7 }) {
            0 => random.i32(..).into(),
            1 => text(random).into(),
            2 => random.bool().into(),
            3 | 4 => (0..random.usize(..4)).map(|_| random_value(random, depth - 1)).collect(),
            _ => (0..random.usize(..4)).map(|_| (text(random), random_value(random, depth - 1))).collect(),
        }
    }

    fn rebuilt(node: Node) -> Value {
        match node.raw().as_bytes()[0] {
            b'[' => node.list().unwrap().into_iter().map(rebuilt).collect(),
            b'{' => node.fields().unwrap().0.into_iter().map(|(key, value)| (key, rebuilt(value))).collect(),
            _ => serde_json::from_str(node.raw()).unwrap(),
        }
    }

    #[test]
    fn reading_and_validation_match_serde() {
        let (mut random, mut valid) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..4000 {
            let value = random_value(&mut random, 4);
            let mut json = if random.bool() { format!("{value:#}") } else { value.to_string() };
            let node = Node::parse(json.as_bytes()).unwrap();
            assert_eq!((rebuilt(node), Json::of(node).as_str()), (value.clone(), &*value.to_string()));

            let start = json.floor_char_boundary(random.usize(..=json.len()));
            let end = json.floor_char_boundary(start + random.usize(..3));
            json.replace_range(start..end, if random.bool() { PIECES[random.usize(..20)] } else { "" });
            let is_valid = serde_json::from_str::<IgnoredAny>(&json).is_ok();
            assert_eq!(Validator::new(json.as_bytes()).finish(), is_valid, "{json}");
            valid += usize::from(is_valid);
        }
        assert!((1000..3000).contains(&valid), "{valid}");
    }
}
