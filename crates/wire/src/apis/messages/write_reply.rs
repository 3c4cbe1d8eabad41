use bytes::BytesMut;

use super::tool_use;
use crate::apis::{ReplyWriter, Step};
use crate::json::Json;
use crate::neutral::{Answer, Output, Stop, Tokens};

pub struct Writer;

fn stop_fields(stop: Option<Stop>) -> Json {
    let reason = stop.map(|stop| match stop {
        Stop::Natural | Stop::Unknown => "end_turn",
        Stop::ToolCalls => "tool_use",
        Stop::Length => "max_tokens",
        Stop::Refused => "refusal",
    });
    object! {"stop_reason": Json::of(reason), "stop_sequence": Json::null()}
}

fn usage(tokens: Tokens) -> Json {
    object! {
        "input_tokens": tokens.uncached_input(),
        "cache_creation_input_tokens": tokens.cache_write,
        "cache_read_input_tokens": tokens.cache_read,
        "output_tokens": tokens.output,
        "output_tokens_details": (tokens.reasoning > 0).then(|| object! {"thinking_tokens": tokens.reasoning}),
    }
}

fn message(answer: &Answer, content: &[Json], stop: Option<Stop>) -> Json {
    let head = object! {"id": answer.id, "type": "message", "role": "assistant", "model": answer.model};
    head.with("content", content).and(&stop_fields(stop)).with("usage", usage(answer.tokens))
}

impl ReplyWriter for Writer {
    fn unstreamed(&self, answer: &Answer) -> Json {
        let blocks = answer.outputs.iter().filter_map(|output| match output {
            Output::Text(text) => Some(object! {"type": "text", "text": text}),
            // Omit a truncated tool call, whose arguments are not a complete object.
            Output::Call(call) => Json::parse_object(&call.arguments).map(|input| tool_use(call, input)),
        });
        message(answer, &blocks.collect::<Vec<_>>(), Some(answer.stop))
    }

    fn step(&mut self, step: Step, answer: &Answer, out: &mut BytesMut) {
        let mut send = |kind: &str, fields: Json| object! {"type": kind}.and(&fields).write_event(Some(kind), out);
        match step {
            Step::Begin => send("message_start", object! {"message": message(answer, &[], None)}),
            Step::Open(index) => {
                let block = match &answer.outputs[index] {
                    Output::Text(_) => object! {"type": "text", "text": ""},
                    Output::Call(call) => tool_use(call, object! {}),
                };
                send("content_block_start", object! {"index": index, "content_block": block});
            }
            Step::Extend(index, text) => {
                let delta = match &answer.outputs[index] {
                    Output::Text(_) => object! {"type": "text_delta", "text": text},
                    // The SDK's partial JSON parser raises if its input is only white space.
                    Output::Call(call) if call.arguments.trim_start().is_empty() => return,
                    Output::Call(_) => object! {"type": "input_json_delta", "partial_json": text},
                };
                send("content_block_delta", object! {"index": index, "delta": delta});
            }
            Step::Close(index) => send("content_block_stop", object! {"index": index}),
            Step::End => {
                send("message_delta", object! {"delta": stop_fields(Some(answer.stop)), "usage": usage(answer.tokens)});
                send("message_stop", object! {});
            }
        }
    }
}
