//! Parses JSON one level at a time. Taking a field consumes it, so the fields left over are those that nobody read.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, Visitor};

use super::lexer::JsonLexer;
use super::{Result, Text, TranslateError, Validator, refuse, unsupported};

/// A valid JSON value whose contents have not been parsed.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a>(pub(super) &'a str);

fn malformed<T>(expected: &str) -> Result<T> {
    refuse(format!("malformed body: expected {expected}"))
}

impl<'a> Node<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Node<'a>> {
        match simdutf8::basic::from_utf8(body) {
            Ok(json) if Validator::new(body).finish() => Ok(Node(json.trim_ascii())),
            _ => malformed("JSON"),
        }
    }

    pub fn raw(self) -> &'a str {
        self.0
    }

    pub fn is_text(self) -> bool {
        self.raw().starts_with('"')
    }

    pub fn is_object(self) -> bool {
        self.raw().starts_with('{')
    }

    pub fn is_list(self) -> bool {
        self.raw().starts_with('[')
    }

    pub fn is_true(self) -> bool {
        self.raw() == "true"
    }

    /// Whether the value is null, false, or an empty string or list. An empty object is not blank, because it enables a
    /// feature with its defaults.
    pub fn is_blank(self) -> bool {
        match self.raw().as_bytes() {
            b"null" | b"false" | b"\"\"" => true,
            [b'[', inside @ .., _] => inside.trim_ascii().is_empty(),
            _ => false,
        }
    }

    /// A string's text, with its escapes.
    pub(super) fn inside_quotes(self) -> Result<&'a str> {
        if self.is_text() { Ok(&self.0[1..self.0.len() - 1]) } else { malformed("a string") }
    }

    /// Decodes a string. Half a surrogate pair becomes U+FFFD.
    pub fn text(self) -> Result<String> {
        self.decode().map(Cow::into_owned)
    }

    fn decode(self) -> Result<Cow<'a, str>> {
        let inside = self.inside_quotes()?;
        if !inside.as_bytes().contains(&b'\\') {
            return Ok(inside.into());
        }
        // Serde's error quotes the value, and so could leak prompt text.
        let decoded = serde_json::Deserializer::from_str(self.0).deserialize_bytes(LossyText);
        decoded.map(Cow::Owned).or_else(|_| malformed("a string"))
    }

    /// The items of a list, or the keys and values of an object in turn.
    fn children(self) -> impl Iterator<Item = Node<'a>> {
        let mut lexer = JsonLexer::new(self.0.as_bytes());
        lexer.next();
        std::iter::from_fn(move || lexer.next_whole().map(|span| Node(&self.0[span])))
    }

    pub fn list(self) -> Result<Vec<Node<'a>>> {
        if self.is_list() { Ok(self.children().collect()) } else { malformed("a list") }
    }

    pub fn fields(self) -> Result<Fields<'a>> {
        if !self.is_object() {
            return malformed("an object");
        }
        let (mut children, mut fields) = (self.children(), Vec::new());
        while let Some(key) = children.next()
            && let Some(value) = children.next()
        {
            fields.push((key.decode()?, value));
        }
        Ok(Fields(fields))
    }
}

struct LossyText;

impl Visitor<'_> for LossyText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> std::result::Result<String, E> {
        if let Ok(text) = simdutf8::basic::from_utf8(bytes) {
            return Ok(text.to_owned());
        }
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text.push_str(chunk.valid());
            // A surrogate arrives as three invalid bytes, and 0xED is the first.
            if chunk.invalid().starts_with(&[0xED]) {
                text.push(char::REPLACEMENT_CHARACTER);
            }
        }
        Ok(text)
    }
}

/// An object's fields, in order. A null field counts as absent.
#[derive(Clone, Default)]
pub(crate) struct Fields<'a>(pub Vec<(Cow<'a, str>, Node<'a>)>);

fn missing(name: &str) -> TranslateError {
    TranslateError(format!("malformed body: `{name}` is missing"))
}

fn camel_case(key: &str) -> String {
    let mut words = key.split('_');
    let mut camel = words.next().unwrap_or_default().to_owned();
    for mut letters in words.map(str::chars) {
        camel.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        camel.extend(letters);
    }
    camel
}

impl<'a> Fields<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Fields<'a>> {
        Node::parse(body)?.fields()
    }

    /// Converts keys to camel case, because Gemini also accepts every field name in snake case.
    pub fn camel_cased(mut self) -> Fields<'a> {
        for (key, _) in self.0.iter_mut().filter(|(key, _)| key.contains('_')) {
            *key = camel_case(key).into();
        }
        self
    }

    pub fn get(&self, name: &str) -> Option<Node<'a>> {
        self.0.iter().rfind(|(key, _)| key == name).map(|(_, node)| *node).filter(|node| node.raw() != "null")
    }

    pub fn at(&self, path: &[&str]) -> Option<Node<'a>> {
        path[1..].iter().try_fold(self.get(path[0])?, |node, name| node.fields().ok()?.get(name))
    }

    /// Whether the field is present and not blank.
    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some_and(|node| !node.is_blank())
    }

    /// A string field. Empty if the field is missing or is not a string.
    pub fn str_or_empty(&self, name: &str) -> String {
        self.get(name).and_then(|node| node.text().ok()).unwrap_or_default()
    }

    /// The objects in a list field. Skips anything malformed, and does not consume the field.
    pub fn objects(&self, name: &str) -> Vec<Fields<'a>> {
        let items = self.get(name).filter(|node| node.is_list()).and_then(|node| node.list().ok());
        items.into_iter().flatten().filter_map(|item| item.fields().ok()).collect()
    }

    /// The integer at `path`, or zero.
    pub fn integer(&self, path: &[&str]) -> u64 {
        self.at(path).and_then(|node| node.raw().parse().ok()).unwrap_or(0)
    }

    pub fn take(&mut self, name: &str) -> Option<Node<'a>> {
        let taken = self.0.extract_if(.., |(key, _)| key == name).last();
        taken.map(|(_, node)| node).filter(|node| node.raw() != "null")
    }

    pub fn take_string(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name).map(Node::text).transpose()
    }

    pub fn take_required(&mut self, name: &str) -> Result<String> {
        self.take_string(name)?.ok_or_else(|| missing(name))
    }

    /// Consumes a string that is passed on without being decoded.
    pub fn take_text(&mut self, name: &str) -> Result<Option<Text>> {
        self.take(name).map(Text::of).transpose()
    }

    pub fn take_required_text(&mut self, name: &str) -> Result<Text> {
        self.take_text(name)?.ok_or_else(|| missing(name))
    }

    pub fn take_list(&mut self, name: &str) -> Result<Vec<Node<'a>>> {
        self.take(name).map_or(Ok(Vec::new()), Node::list)
    }

    /// Consumes a field that is a string or a list of strings.
    pub fn take_strings(&mut self, name: &str) -> Result<Vec<String>> {
        match self.take(name) {
            None => Ok(Vec::new()),
            Some(one) if one.is_text() => Ok(vec![one.text()?]),
            Some(many) => many.list()?.into_iter().map(Node::text).collect(),
        }
    }

    pub fn take_object(&mut self, name: &str) -> Result<Fields<'a>> {
        self.take(name).map_or(Ok(Fields::default()), Node::fields)
    }

    /// Consumes a field that is a number or a boolean.
    pub fn take_scalar<T: std::str::FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let parsed = self.take(name).map(|node| node.raw().parse()).transpose();
        parsed.or_else(|_| refuse(format!("malformed body: `{name}` has the wrong type")))
    }

    /// Consumes a field that can be translated only at its default value, and fails on any other value.
    pub fn require_default(&mut self, name: &str, default: &str) -> Result<()> {
        match self.take(name) {
            Some(node) if !node.raw().split_ascii_whitespace().collect::<String>().eq_ignore_ascii_case(default) => {
                unsupported("field", name)
            }
            _ => Ok(()),
        }
    }

    /// Consumes fields, and discards their values.
    pub fn skip(&mut self, names: &[&str]) {
        self.0.retain(|(key, _)| !names.contains(&&**key));
    }
}
