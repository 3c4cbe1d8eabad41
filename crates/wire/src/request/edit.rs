//! Splices a model name, a tier or `stream_options` into a request body, leaving every other byte as it was.

use std::ops::Range;

use bytes::Bytes;

use super::Scan;
use crate::Api;
use crate::json::lexer::{JsonLexer, Token, field_at};

#[derive(Clone, Copy, Debug, Default)]
pub struct Edits<'a> {
    pub model: Option<&'a str>,
    /// Ask for the usage chunk at the end of an OpenAI chat stream.
    pub include_usage: bool,
    pub flex: Option<FlexField>,
}

/// The field that asks an API for the flex tier, and its value as JSON.
#[derive(Clone, Copy, Debug)]
pub struct FlexField(&'static str, &'static str);

impl FlexField {
    /// `None` if the API has no flex tier, or if the request has chosen a tier.
    pub fn for_request(api: Api, body: &[u8]) -> Option<FlexField> {
        let flex = match api {
            Api::Chat | Api::Responses | Api::Interactions => FlexField("service_tier", r#""flex""#),
            Api::Generate => FlexField("serviceTier", r#""flex""#),
            Api::Converse => FlexField("serviceTier", r#"{"type":"flex"}"#),
            _ => return None,
        };
        field_at(body, &["service_tier", "serviceTier"]).is_none_or(|span| &body[span] == b"null").then_some(flex)
    }

    fn splice(self, body: &[u8], scan: &Scan) -> (Range<usize>, String) {
        let FlexField(name, value) = self;
        let added = || (scan.fields_start..scan.fields_start, format!("\"{name}\":{value},"));
        field_at(body, &["service_tier", "serviceTier"]).map_or_else(added, |null| (null, value.into()))
    }
}

impl Edits<'_> {
    /// `scan` must be the scan of `body`.
    pub fn apply(&self, body: &Bytes, scan: &Scan) -> Bytes {
        let mut splices: Vec<(Range<usize>, String)> = Vec::new();
        match (self.model.map(serde_json::Value::from), &scan.model_span) {
            (Some(_), Some(_)) if self.model == scan.model.as_deref() => {}
            (Some(model), Some(span)) => splices.push((span.clone(), model.to_string())),
            // A call to an Azure deployment need not name a model.
            (Some(model), None) => {
                let comma = if body[scan.fields_start..].trim_ascii_start().starts_with(b"}") { "" } else { "," };
                splices.push((scan.fields_start..scan.fields_start, format!("\"model\":{model}{comma}")));
            }
            (None, _) => {}
        }
        if self.include_usage {
            splices.push(include_usage_splice(body, scan));
        }
        splices.extend(self.flex.map(|flex| flex.splice(body, scan)));
        if splices.is_empty() {
            return body.clone();
        }
        splices.sort_by_key(|(span, _)| span.start);
        let (mut edited, mut copied) = (Vec::with_capacity(body.len() + 128), 0);
        for (span, text) in splices {
            edited.extend_from_slice(&body[copied..span.start]);
            edited.extend_from_slice(text.as_bytes());
            copied = span.end;
        }
        edited.extend_from_slice(&body[copied..]);
        edited.into()
    }
}

fn include_usage_splice(body: &[u8], scan: &Scan) -> (Range<usize>, String) {
    let Some(options) = scan.stream_options.clone() else {
        return (scan.fields_start..scan.fields_start, r#""stream_options":{"include_usage":true},"#.into());
    };
    let json = &body[options.clone()];
    if let Some(value) = field_at(json, &["include_usage"]) {
        (options.start + value.start..options.start + value.end, "true".into())
    } else if json.starts_with(b"{") && matches!(JsonLexer::new(json).nth(1), Some(Token::Key(_))) {
        (options.start + 1..options.start + 1, r#""include_usage":true,"#.into())
    } else {
        (options, r#"{"include_usage":true}"#.into())
    }
}
