use bytes::BytesMut;

use super::tool_use;
use crate::apis::{ReplyWriter, Step};
use crate::json::Json;
use crate::neutral::{Answer, Output, Stop, Tokens};

pub struct Writer;

fn stop_reason(stop: Stop) -> Json {
    let reason = match stop {
        Stop::Natural | Stop::Unknown => "end_turn",
        Stop::ToolCalls => "tool_use",
        Stop::Length => "max_tokens",
        Stop::Refused => "content_filtered",
    };
    object! {"stopReason": reason}
}

fn metadata(tokens: Tokens) -> Json {
    let usage = object! {
        "inputTokens": tokens.uncached_input(),
        "outputTokens": tokens.output,
        "totalTokens": tokens.total(),
        "cacheReadInputTokens": tokens.cache_read,
        "cacheWriteInputTokens": tokens.cache_write,
    };
    // Clients require the latency, which other vendors do not report.
    object! {"usage": usage, "metrics": object! {"latencyMs": 0}}
}

impl ReplyWriter for Writer {
    fn unstreamed(&self, answer: &Answer) -> Json {
        let blocks = answer.outputs.iter().filter_map(|output| match output {
            Output::Text(text) => Some(object! {"text": text}),
            // Omit a truncated tool call, whose arguments are not a complete object.
            Output::Call(call) => Json::parse_object(&call.arguments).map(|input| tool_use(call, Some(input))),
        });
        let message = object! {"role": "assistant", "content": blocks.collect::<Vec<_>>()};
        object! {"output": object! {"message": message}}.and(&stop_reason(answer.stop)).and(&metadata(answer.tokens))
    }

    fn step(&mut self, step: Step, answer: &Answer, out: &mut BytesMut) {
        let mut send = |kind: &str, fields: Json| object! {"type": kind}.and(&fields).write_event(Some(kind), out);
        match step {
            Step::Begin => send("messageStart", object! {"role": "assistant"}),
            // A text block has no start event.
            Step::Open(index) => {
                if let Output::Call(call) = &answer.outputs[index] {
                    send("contentBlockStart", object! {"contentBlockIndex": index, "start": tool_use(call, None)});
                }
            }
            Step::Extend(index, text) => {
                let delta = match &answer.outputs[index] {
                    Output::Text(_) => object! {"text": text},
                    Output::Call(_) => object! {"toolUse": object! {"input": text}},
                };
                send("contentBlockDelta", object! {"contentBlockIndex": index, "delta": delta});
            }
            Step::Close(index) => send("contentBlockStop", object! {"contentBlockIndex": index}),
            Step::End => {
                send("messageStop", stop_reason(answer.stop));
                send("metadata", metadata(answer.tokens));
            }
        }
    }
}
