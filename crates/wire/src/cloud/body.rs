//! What both clouds change in a request.

use bytes::Bytes;
use http::HeaderMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::ANTHROPIC_VERSION;
use crate::json::{Fields, Json, Result, refuse};

pub(super) const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub(super) fn path_segment(model: &str, encoded: &'static AsciiSet) -> Result<String> {
    match model {
        "" | "." | ".." => refuse("the request names no model"),
        _ => Ok(utf8_percent_encode(model, encoded).to_string()),
    }
}

pub(super) fn parse(body: &[u8]) -> Result<Fields<'_>> {
    Fields::parse(body)
}

/// An object with the fields of `added`, and then `fields`, whose values are copied once and not rewritten.
pub(super) fn write(added: Json, fields: &Fields) -> Bytes {
    let length: usize = fields.0.iter().map(|(name, value)| name.len() + value.raw().len() + 4).sum();
    let mut text = String::with_capacity(length + added.as_str().len());
    text.push_str(&added.as_str()[..added.as_str().len() - 1]);
    for (name, value) in &fields.0 {
        text.extend([if text.len() > 1 { "," } else { "" }, Json::of(name).as_str(), ":", value.raw()]);
    }
    text.push('}');
    text.into()
}

/// Takes the `anthropic_version` to send. Each cloud has its `own_name` for Anthropic's first version.
pub(super) fn take_version(request: &mut Fields, headers: &HeaderMap, own_name: &str) -> Result<String> {
    let in_header = headers.get("anthropic-version").and_then(|value| value.to_str().ok());
    let version = in_header.filter(|version| *version != ANTHROPIC_VERSION).unwrap_or(own_name);
    Ok(request.take_string("anthropic_version")?.unwrap_or_else(|| version.to_owned()))
}
