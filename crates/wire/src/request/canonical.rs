//! Writes a request body in a form that is the same whenever the request asks for the same thing.

use crate::apis::common::BILLING_HEADER;
use crate::json::{Fields, Node, Result};

/// Top-level fields that label a call without changing its answer. Coding agents put session ids in them.
const LABELS: [&str; 8] = [
    "metadata",
    "client_metadata",
    "labels",
    "requestMetadata",
    "user",
    "safety_identifier",
    "session_id",
    "prompt_cache_key",
];

/// The body without its labels, key order, spacing and choice of escapes. The result is for hashing, and is not JSON.
/// `body` must have passed [`scan`](super::scan), which limits its depth.
pub fn canonical_request(body: &[u8]) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(body.len());
    write_value(Node::parse(body)?, Place::Body, &mut out)?;
    Ok(out)
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Body,
    /// The body's `input`, or an item in it.
    Input,
    System,
    ToolOutput,
    Elsewhere,
}

impl Place {
    fn of_field(self, key: &str) -> Place {
        match (self, key) {
            (Place::Body, "input") => Place::Input,
            (Place::Body, "system") | (Place::System, "text") => Place::System,
            (Place::Input, "output") | (Place::ToolOutput, "text") => Place::ToolOutput,
            _ => Place::Elsewhere,
        }
    }

    /// How the lines begin that Claude Code and Codex put at the top of a text, and that differ on every run.
    fn varying_lines(self) -> &'static [&'static str] {
        match self {
            Place::System => &[BILLING_HEADER],
            Place::ToolOutput => &["Chunk ID: ", "Wall time"],
            _ => &[],
        }
    }
}

fn remove_labels(fields: &mut Fields, place: Place) {
    match place {
        Place::Body => fields.skip(&LABELS),
        Place::Input => {
            fields.skip(&["internal_chat_message_metadata_passthrough"]);
            // Codex makes up ids for its messages and tool results. Any other item's id may refer to stored content.
            if fields.has("role") || fields.has("call_id") {
                fields.skip(&["id"]);
            }
        }
        _ => {}
    }
}

fn write_value(node: Node, place: Place, out: &mut Vec<u8>) -> Result<()> {
    if node.is_object() {
        let mut fields = node.fields()?;
        remove_labels(&mut fields, place);
        fields.0.sort_by(|(one, _), (other, _)| one.cmp(other));
        write_header(b'{', fields.0.len(), out);
        for (key, value) in fields.0 {
            write_text(b':', &key, out);
            write_value(value, place.of_field(&key), out)?;
        }
    } else if node.is_list() {
        let items = node.list()?;
        write_header(b'[', items.len(), out);
        items.into_iter().try_for_each(|item| write_value(item, place, out))?;
    } else if node.is_text() {
        let text = node.text()?;
        let is_varying = |line: &str| place.varying_lines().iter().any(|start| line.starts_with(start));
        // Two lines at most are a header. The third part is the rest of the text.
        let parts = text.splitn(3, '\n').enumerate().filter(|(index, line)| *index == 2 || !is_varying(line));
        write_text(b'"', &parts.map(|(_, part)| part).collect::<Vec<_>>().join("\n"), out);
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

    #[test]
    fn only_the_header_lines_of_coding_agents_are_ignored() {
        for (body, is_ignored) in [
            (r#"{"system":[{"text":"x-anthropic-billing-header: cch=N;"}]}"#, true),
            (r#"{"system":"x-anthropic-billing-header: a\nRule N"}"#, false),
            (r#"{"input":[{"output":"Chunk ID: N\nWall time: N seconds\nOutput:\nok"}]}"#, true),
            (r#"{"input":[{"output":"Chunk ID: a\nOutput:\nWall time: N"}]}"#, false),
            (r#"{"input":"Wall time: N"}"#, false),
        ] {
            assert_eq!(canonical(&body.replace('N', "1")) == canonical(&body.replace('N', "2")), is_ignored, "{body}");
        }
    }

    #[test]
    fn an_items_id_counts_only_if_it_may_be_a_reference() {
        let item = |fields: &str, id: &str| canonical(&format!(r#"{{"input":[{{{fields},"id":"{id}"}}]}}"#));
        let (message, reference) = (r#""role":"user","content":"hi""#, r#""type":"item_reference""#);
        assert_eq!(item(message, "msg_1"), item(message, "msg_2"));
        assert_ne!(item(reference, "msg_1"), item(reference, "msg_2"));
    }
}
