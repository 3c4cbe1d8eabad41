//! The values that go into and come out of tasks and steps.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

pub const MAX_VALUE_BYTES: usize = 16 << 20;
/// Objects nested deeper than this are hashed as written, so the order of their keys affects the digest.
const MAX_SORTED_DEPTH: usize = 16;

/// JSON on one line, as it was written. Cloning it is cheap.
#[derive(Clone, Serialize)]
#[serde(transparent)]
pub struct Json(Arc<RawValue>);

impl Json {
    /// `Err` is a phrase that completes the sentence "the value ...".
    pub fn parse(text: String) -> Result<Json, String> {
        if text.len() > MAX_VALUE_BYTES {
            return Err(format!("has {} bytes of JSON, over the limit of {} MB", text.len(), MAX_VALUE_BYTES >> 20));
        }
        let raw = RawValue::from_string(text).map_err(|error| format!("is not JSON: {error}"))?;
        match memchr::memchr2(b'\n', b'\r', raw.get().as_bytes()).is_some() {
            // In valid JSON, raw line breaks can only be white space.
            true => Json::parse(raw.get().replace(['\n', '\r'], " ")),
            false => Ok(Json(raw.into())),
        }
    }

    pub fn of(value: &(impl Serialize + ?Sized)) -> Result<Json, String> {
        Json::parse(serde_json::to_string(value).map_err(|error| format!("cannot be written as JSON: {error}"))?)
    }

    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    pub fn read<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.as_str())
    }

    /// A hash that ignores spacing, escapes and the order of keys.
    pub fn digest(&self) -> String {
        let mut hash = Context::new(&SHA256);
        digest_into(&mut hash, self.as_str(), 0);
        const_hex::encode(&hash.finish().as_ref()[..16])
    }
}

/// Hashes numbers as text, so that two long ones are never rounded to the same value.
fn digest_into(hash: &mut Context, json: &str, depth: usize) {
    let tagged = |hash: &mut Context, tag: u8, text: &str| {
        hash.update(&(text.len() as u64 | u64::from(tag) << 56).to_le_bytes());
        hash.update(text.as_bytes());
    };
    let first = json.bytes().next().filter(|_| depth < MAX_SORTED_DEPTH);
    if first == Some(b'{')
        && let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(json)
    {
        tagged(hash, b'{', "");
        for (name, value) in fields {
            tagged(hash, b':', &name);
            digest_into(hash, value.get(), depth + 1);
        }
        tagged(hash, b'}', "");
    } else if first == Some(b'[')
        && let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json)
    {
        tagged(hash, b'[', "");
        items.iter().for_each(|item| digest_into(hash, item.get(), depth + 1));
        tagged(hash, b']', "");
    } else if first == Some(b'"')
        && let Ok(text) = serde_json::from_str::<String>(json)
    {
        tagged(hash, b'"', &text);
    } else {
        tagged(hash, b'=', json);
    }
}

impl Default for Json {
    fn default() -> Json {
        Json(RawValue::NULL.to_owned().into())
    }
}

impl From<bool> for Json {
    fn from(value: bool) -> Json {
        Json(if value { RawValue::TRUE } else { RawValue::FALSE }.to_owned().into())
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Json, D::Error> {
        let text: Box<str> = Box::<RawValue>::deserialize(deserializer)?.into();
        Json::parse(text.into()).map_err(|problem| serde::de::Error::custom(format!("a value {problem}")))
    }
}

/// Deserializes an optional field so that `null` becomes `Some`, and only an absent field is `None`.
pub fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(deserializer).map(Some)
}

impl PartialEq for Json {
    fn eq(&self, other: &Json) -> bool {
        self.as_str() == other.as_str()
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(text: &str) -> String {
        Json::parse(text.into()).unwrap().digest()
    }

    #[test]
    fn a_digest_ignores_only_how_a_value_is_written() {
        assert_eq!(digest(r#"{"a": [1, "é"], "b": null}"#), digest("{\"b\":null,\r\n\"a\":[1,\"\\u00e9\"]}"));
        let distinct = [
            "[[1],2]",
            "[[1,2]]",
            "[1,2]",
            r#"["1",2]"#,
            r#"{"1":2}"#,
            r#""\ud800""#,
            r#""\ud801""#,
            "100000000000000000000001",
            "100000000000000000000002",
        ];
        assert_eq!(std::collections::BTreeSet::from(distinct.map(digest)).len(), distinct.len());
    }

    #[test]
    fn a_value_is_one_line_of_bounded_json_at_any_depth() {
        assert_eq!(Json::parse("[1,\n2]".into()).unwrap().as_str(), "[1, 2]");
        assert!(Json::parse("\"a\nb\"".into()).unwrap_err().contains("not JSON"));
        assert!(Json::of(&"x".repeat(MAX_VALUE_BYTES)).unwrap_err().contains("16 MB"));
        assert_eq!(digest(&("[".repeat(100_000) + &"]".repeat(100_000))).len(), 32);
    }
}
