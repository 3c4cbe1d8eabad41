//! Text that stays escaped from the caller's request to the target's, so that translation only copies it.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::emit::{Json, WriteJson, write_quoted};
use super::{Node, Result};

/// The inside of a JSON string, with its escapes. It holds no half of a surrogate pair.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Text(String);

/// Whether each surrogate in `escaped` is certainly in a pair.
fn has_only_whole_pairs(escaped: &[u8]) -> bool {
    let half_at = |at: usize| match escaped.get(at..at + 4)? {
        [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B'] => Some(Half::First),
        [b'\\', b'u', b'd' | b'D', b'c'..=b'f' | b'C'..=b'F'] => Some(Half::Second),
        _ => None,
    };
    let is_paired = |at: usize| match half_at(at) {
        // After a backslash, this may be no escape at all.
        Some(Half::First) => half_at(at + 6) == Some(Half::Second) && !escaped[..at].ends_with(b"\\"),
        Some(Half::Second) => at.checked_sub(6).and_then(half_at) == Some(Half::First),
        None => true,
    };
    static FINDERS: LazyLock<[Finder; 3]> = LazyLock::new(|| [r"\u", r"\ud", r"\uD"].map(Finder::new));
    let [any_escape, surrogates @ ..] = &*FINDERS;
    any_escape.find(escaped).is_none() || surrogates.iter().all(|finder| finder.find_iter(escaped).all(is_paired))
}

#[derive(PartialEq)]
enum Half {
    First,
    Second,
}

impl Text {
    /// Half a surrogate pair becomes U+FFFD, because some providers reject it.
    pub(crate) fn of(node: Node) -> Result<Text> {
        let escaped = node.inside_quotes()?;
        Ok(if has_only_whole_pairs(escaped.as_bytes()) { Text(escaped.into()) } else { node.text()?.into() })
    }

    pub(crate) fn join<'a>(texts: impl IntoIterator<Item = &'a Text>, separator: &str) -> Text {
        let (texts, separator) = (texts.into_iter().map(|text| text.0.as_str()), Text::from(separator));
        Text(texts.collect::<Vec<_>>().join(&separator.0))
    }

    /// This text between two others.
    pub(crate) fn between(&self, before: &str, after: &str) -> Text {
        Text([&*Text::from(before).0, &self.0, &Text::from(after).0].concat())
    }

    pub(crate) fn decoded(&self) -> Cow<'_, str> {
        match self.0.contains('\\') {
            true => serde_json::from_str::<String>(&format!("\"{}\"", self.0)).unwrap_or_default().into(),
            false => self.0.as_str().into(),
        }
    }

    /// `prefix` must need no escapes.
    pub(crate) fn starts_with(&self, prefix: &str) -> bool {
        self.0.starts_with(prefix)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the text is only white space.
    pub(crate) fn is_blank(&self) -> bool {
        let mut rest = self.0.trim_start();
        loop {
            let length = match rest.as_bytes() {
                [b'\\', b'n' | b'r' | b't' | b'f', ..] => 2,
                [b'\\', b'u', ..]
                    if u32::from_str_radix(&rest[2..6], 16)
                        .ok()
                        .and_then(char::from_u32)
                        .is_some_and(char::is_whitespace) =>
                {
                    6
                }
                other => return other.is_empty(),
            };
            rest = rest[length..].trim_start();
        }
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Text {
        let json = Json::of(text);
        Text(json.as_str()[1..json.as_str().len() - 1].into())
    }
}

impl From<String> for Text {
    fn from(text: String) -> Text {
        text.as_str().into()
    }
}

impl WriteJson for Text {
    fn emit(&self, out: &mut String) {
        write_quoted(&self.0, out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_agrees_with_its_decoded_form() {
        let pieces =
            [" ", r"\n", r"\u3000", "\u{a0}", r"\f", r"\\", "ud83d", r"\ud83d", r"\uDE00", r"\ud7a3", r"\b", "é"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let inside: String = (0..random.usize(..5)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let json = format!("\"{inside}\"");
            let node = Node::parse(json.as_bytes()).unwrap();
            let (text, decoded) = (Text::of(node).unwrap(), node.text().unwrap());
            assert_eq!(serde_json::from_str::<String>(Json::of(&text).as_str()).unwrap(), decoded, "{json}");
            assert_eq!((&*text.decoded(), text.is_blank()), (&*decoded, decoded.trim().is_empty()), "{json}");
        }
    }
}
