use bytes::BytesMut;

use super::{PLACEHOLDER_SIGNATURE, function_call};
use crate::apis::{ReplyWriter, Step};
use crate::json::Json;
use crate::neutral::{Answer, Output, Stop};

pub struct Writer;

/// `None` for a truncated tool call, whose arguments are not a complete object.
fn part(output: &Output) -> Option<Json> {
    match output {
        Output::Text(text) => Some(object! {"text": text}),
        // The placeholder lets Gemini accept the call if the conversation returns to it.
        Output::Call(call) => Json::parse_object(&call.arguments)
            .map(|args| function_call(call, args).with("thoughtSignature", PLACEHOLDER_SIGNATURE)),
    }
}

fn chunk(answer: &Answer, parts: &[Json], is_last: bool) -> Json {
    let reason = is_last.then_some(match answer.stop {
        Stop::Natural | Stop::ToolCalls | Stop::Unknown => "STOP",
        Stop::Length => "MAX_TOKENS",
        Stop::Refused => "SAFETY",
    });
    let tokens = answer.tokens;
    let usage = is_last.then(|| {
        object! {
            "promptTokenCount": tokens.input,
            "cachedContentTokenCount": Some(tokens.cache_read).filter(|&count| count > 0),
            "candidatesTokenCount": tokens.output.saturating_sub(tokens.reasoning),
            "thoughtsTokenCount": Some(tokens.reasoning).filter(|&count| count > 0),
            "totalTokenCount": tokens.total(),
        }
    });
    let candidate = object! {"content": object! {"role": "model", "parts": parts}, "finishReason": reason, "index": 0};
    object! {"candidates": [candidate], "usageMetadata": usage, "modelVersion": answer.model, "responseId": answer.id}
}

impl ReplyWriter for Writer {
    fn unstreamed(&self, answer: &Answer) -> Json {
        chunk(answer, &answer.outputs.iter().filter_map(part).collect::<Vec<_>>(), true)
    }

    fn step(&mut self, step: Step, answer: &Answer, out: &mut BytesMut) {
        let is_text = |index: usize| matches!(answer.outputs[index], Output::Text(_));
        let part = match step {
            Step::Extend(index, text) if is_text(index) => Some(object! {"text": text}),
            // Gemini sends a tool call in one piece.
            Step::Close(index) if !is_text(index) => part(&answer.outputs[index]),
            // Send an empty text part: Google's SDK drops a turn from its chat history if any chunk has no parts.
            Step::End => Some(object! {"text": ""}),
            _ => None,
        };
        if let Some(part) = part {
            chunk(answer, &[part], matches!(step, Step::End)).write_event(None, out);
        }
    }
}
