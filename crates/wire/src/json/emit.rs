//! Writes JSON with keys in the given order, and can embed raw values unchanged.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};

use super::Node;
use super::structure::minify;

/// Most objects fit in this many bytes, and so are built without reallocating.
const INITIAL_OBJECT_BYTES: usize = 128;

/// Valid JSON, kept as text so that key order, numbers and escapes survive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Json(String);

/// Builds a JSON object. A field whose value is `None` is left out.
macro_rules! object {
    ($($key:literal: $value:expr),* $(,)?) => {
        $crate::json::Json::empty_object()$(.with($key, &$value))*
    };
}

impl Json {
    /// `None` unless `text` is one JSON object.
    pub fn parse_object(text: &str) -> Option<Json> {
        Node::parse(text.as_bytes()).ok().filter(|node| node.is_object()).map(Json::of)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn node(&self) -> Node<'_> {
        Node(&self.0)
    }

    pub(crate) fn empty_object() -> Json {
        Json(String::with_capacity(INITIAL_OBJECT_BYTES) + "{}")
    }

    pub(crate) fn null() -> Json {
        Json("null".into())
    }

    pub(crate) fn empty_list() -> Json {
        Json("[]".into())
    }

    pub(crate) fn of(value: impl WriteJson) -> Json {
        let mut text = String::new();
        value.emit(&mut text);
        Json(text)
    }

    /// Copies `node` with its line breaks. Use it only in requests: a line break would split an SSE event.
    pub(crate) fn verbatim(node: Node) -> Json {
        Json(node.raw().to_owned())
    }

    /// Adds a field to an object, unless its value is `None`.
    #[inline]
    pub(crate) fn with(mut self, key: &str, value: impl WriteJson) -> Json {
        if !value.is_absent() {
            self.0.pop();
            if self.0.len() > 1 {
                self.0.push(',');
            }
            key.emit(&mut self.0);
            self.0.push(':');
            value.emit(&mut self.0);
            self.0.push('}');
        }
        self
    }

    /// Adds the fields of another object.
    pub(crate) fn and(mut self, other: &Json) -> Json {
        if other.0.len() > 2 {
            self.0.pop();
            if self.0.len() > 1 {
                self.0.push(',');
            }
            self.0.push_str(&other.0[1..]);
        }
        self
    }

    /// The items of the list in this object's field `name`.
    pub(crate) fn list_at(&self, name: &str) -> Vec<Json> {
        let fields = self.node().fields().unwrap_or_default();
        fields.get(name).and_then(|list| list.list().ok()).into_iter().flatten().map(Json::verbatim).collect()
    }

    /// Writes this value as a server-sent event.
    pub(crate) fn write_event(&self, name: Option<&str>, out: &mut BytesMut) {
        let name = name.map(|name| ["event: ", name, "\n"]);
        for piece in name.into_iter().flatten().chain(["data: ", &self.0, "\n\n"]) {
            out.extend_from_slice(piece.as_bytes());
        }
    }
}

impl From<Json> for Bytes {
    fn from(json: Json) -> Bytes {
        json.0.into()
    }
}

/// `None` for an empty list, which providers often reject.
pub(crate) fn non_empty<T>(items: &[T]) -> Option<&[T]> {
    Some(items).filter(|items| !items.is_empty())
}

pub(crate) trait WriteJson {
    fn emit(&self, out: &mut String);

    fn is_absent(&self) -> bool {
        false
    }

    /// A lower bound on the bytes that `emit` writes, so that a long list is allocated once.
    fn size_hint(&self) -> usize {
        0
    }
}

/// Reserves a little extra. Otherwise the closing bracket after a large value would reallocate the buffer.
fn reserve_with_slack(out: &mut String, length: usize) {
    out.reserve(length + length / 64 + 16);
}

#[inline]
pub(super) fn write_quoted(escaped: &str, out: &mut String) {
    reserve_with_slack(out, escaped.len());
    out.push('"');
    out.push_str(escaped);
    out.push('"');
}

macro_rules! emit_by_serde {
    ($($kind:ty),*) => {$(
        impl WriteJson for $kind {
            fn emit(&self, out: &mut String) {
                out.push_str(&serde_json::to_string(self).expect("scalars always serialize"));
            }
        }
    )*};
}
emit_by_serde!(bool, i32, u64, usize, f64);

impl WriteJson for str {
    #[inline]
    fn emit(&self, out: &mut String) {
        // Keys and base64 rarely need escaping, so check first. A fold has no early exit, so it is vectorised.
        if self.bytes().fold(false, |any, byte| any | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
            return out.push_str(&json_escape_simd::escape(self));
        }
        write_quoted(self, out);
    }
}

impl WriteJson for String {
    fn emit(&self, out: &mut String) {
        self.as_str().emit(out);
    }
}

impl WriteJson for Cow<'_, str> {
    fn emit(&self, out: &mut String) {
        (**self).emit(out);
    }
}

impl WriteJson for Json {
    fn emit(&self, out: &mut String) {
        reserve_with_slack(out, self.0.len());
        out.push_str(&self.0);
    }

    fn size_hint(&self) -> usize {
        self.0.len()
    }
}

impl WriteJson for Node<'_> {
    /// Omits white space between tokens, because a line break would split an SSE event.
    fn emit(&self, out: &mut String) {
        reserve_with_slack(out, self.raw().len());
        minify(self.raw(), out);
    }
}

impl<T: WriteJson + ?Sized> WriteJson for &T {
    fn emit(&self, out: &mut String) {
        (**self).emit(out);
    }

    fn is_absent(&self) -> bool {
        (**self).is_absent()
    }
}

impl<T: WriteJson> WriteJson for Option<T> {
    fn emit(&self, out: &mut String) {
        match self {
            Some(value) => value.emit(out),
            None => out.push_str("null"),
        }
    }

    fn is_absent(&self) -> bool {
        self.is_none()
    }
}

impl<T: WriteJson> WriteJson for [T] {
    fn emit(&self, out: &mut String) {
        reserve_with_slack(out, self.iter().map(|item| item.size_hint() + 1).sum());
        out.push('[');
        for (index, item) in self.iter().enumerate() {
            if index > 0 {
                out.push(',');
            }
            item.emit(out);
        }
        out.push(']');
    }
}

impl<T: WriteJson, const N: usize> WriteJson for [T; N] {
    fn emit(&self, out: &mut String) {
        self.as_slice().emit(out);
    }
}

impl<T: WriteJson> WriteJson for Vec<T> {
    fn emit(&self, out: &mut String) {
        self.as_slice().emit(out);
    }
}
