//! Writes a request body in a form that is the same whenever the request asks for the same thing.

use crate::json::{Node, Result};

/// Top-level fields that label a call without changing its answer. Coding agents put session ids in them.
const LABELS: [&str; 7] =
    ["metadata", "client_metadata", "labels", "user", "safety_identifier", "session_id", "prompt_cache_key"];

/// The body without its labels, key order, spacing and choice of escapes. The result is for hashing, and is not JSON.
/// `body` must have passed [`scan`](super::scan), which limits its depth.
pub fn canonical_request(body: &[u8]) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(body.len());
    write_value(Node::parse(body)?, &LABELS, &mut out)?;
    Ok(out)
}

fn write_value(node: Node, skipped: &[&str], out: &mut Vec<u8>) -> Result<()> {
    if node.is_object() {
        let mut fields = node.fields()?;
        fields.skip(skipped);
        fields.0.sort_by(|(one, _), (other, _)| one.cmp(other));
        write_header(b'{', fields.0.len(), out);
        for (key, value) in fields.0 {
            write_text(b':', &key, out);
            write_value(value, &[], out)?;
        }
    } else if node.is_list() {
        let items = node.list()?;
        write_header(b'[', items.len(), out);
        items.into_iter().try_for_each(|item| write_value(item, &[], out))?;
    } else if node.is_text() {
        write_text(b'"', &node.text()?, out);
    } else {
        write_text(b'=', node.raw(), out);
    }
    Ok(())
}

fn write_header(kind: u8, length: usize, out: &mut Vec<u8>) {
    out.push(kind);
    out.extend((length as u64).to_le_bytes());
}

fn write_text(kind: u8, text: &str, out: &mut Vec<u8>) {
    write_header(kind, text.len(), out);
    out.extend(text.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn canonical(body: &str) -> Vec<u8> {
        canonical_request(body.as_bytes()).unwrap()
    }

    #[test]
    fn only_labels_and_spelling_are_ignored() {
        let base = canonical(r#"{"input":[{"a":"é","b":1}],"model":"m"}"#);
        assert_eq!(base, canonical(r#"{ "user": "u", "model": "m", "input": [ {"b": 1, "a": "\u00e9"} ] }"#));
        for other in [
            r#"{"input":[{"a":"é","b":"1"}],"model":"m"}"#,
            r#"{"input":[{"a":"é","b":1,"user":"u"}],"model":"m"}"#,
            r#"{"input":[{"a":"é"},{"b":1}],"model":"m"}"#,
            r#"{"input":[{"a":"é\ud83d","b":1}],"model":"m"}"#,
        ] {
            assert_ne!(base, canonical(other), "{other}");
        }
    }
}
