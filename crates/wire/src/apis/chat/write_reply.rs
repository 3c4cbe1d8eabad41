use bytes::BytesMut;

use super::tool_call;
use super::tools::custom_input;
use crate::apis::{ReplyOptions, ReplyWriter, Step};
use crate::json::{Json, non_empty};
use crate::neutral::{Answer, Output, Stop, Tokens, ToolCall};

struct Writer {
    created: u64,
    options: ReplyOptions,
    tool_call_index: usize,
}

pub fn writer(options: &ReplyOptions, created: u64) -> Box<dyn ReplyWriter> {
    Box::new(Writer { created, options: options.clone(), tool_call_index: 0 })
}

fn finish_reason(stop: Stop) -> &'static str {
    match stop {
        Stop::Natural | Stop::Unknown => "stop",
        Stop::ToolCalls => "tool_calls",
        Stop::Length => "length",
        Stop::Refused => "content_filter",
    }
}

fn usage(tokens: Tokens) -> Json {
    object! {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.total(),
        "prompt_tokens_details": object! {"cached_tokens": tokens.cache_read, "cache_write_tokens": tokens.cache_write},
        "completion_tokens_details": object! {"reasoning_tokens": tokens.reasoning},
    }
}

impl Writer {
    fn envelope(&self, kind: &str, answer: &Answer, choices: &[Json]) -> Json {
        object! {"id": answer.id, "object": kind, "created": self.created, "model": answer.model, "choices": choices}
    }

    fn send(&self, answer: &Answer, delta: Json, reason: Option<&str>, out: &mut BytesMut) {
        let choice = object! {"index": 0, "delta": delta, "finish_reason": Json::of(reason)};
        self.envelope("chat.completion.chunk", answer, &[choice]).write_event(None, out);
    }

    fn is_custom(&self, output: &Output) -> bool {
        matches!(output, Output::Call(call) if self.options.caller_tools.contains_key(&call.name))
    }

    fn whole_call(&self, call: &ToolCall) -> Json {
        if !self.options.caller_tools.contains_key(&call.name) {
            return tool_call(call, &call.arguments);
        }
        object! {"id": call.id, "type": "custom", "custom": object! {"name": call.name, "input": custom_input(call)}}
    }

    fn call_delta(&self, fields: Json) -> Json {
        object! {"tool_calls": [object! {"index": self.tool_call_index}.and(&fields)]}
    }
}

impl ReplyWriter for Writer {
    fn unstreamed(&self, answer: &Answer) -> Json {
        let text = answer.text();
        let calls: Vec<_> = answer.calls().map(|call| self.whole_call(call)).collect();
        let content = Json::of(Some(text).filter(|text| !text.is_empty() || calls.is_empty()));
        let message =
            object! {"role": "assistant", "content": content, "refusal": Json::null(), "tool_calls": non_empty(&calls)};
        let reason = finish_reason(answer.stop);
        let choice = object! {"index": 0, "message": message, "logprobs": Json::null(), "finish_reason": reason};
        self.envelope("chat.completion", answer, &[choice]).with("usage", usage(answer.tokens))
    }

    fn step(&mut self, step: Step, answer: &Answer, out: &mut BytesMut) {
        match step {
            Step::Begin => self.send(answer, object! {"role": "assistant", "content": ""}, None, out),
            // A custom tool's input is known only once the call is complete.
            Step::Open(index) | Step::Extend(index, _) if self.is_custom(&answer.outputs[index]) => {}
            Step::Open(index) => {
                if let Output::Call(call) = &answer.outputs[index] {
                    self.send(answer, self.call_delta(tool_call(call, "")), None, out);
                }
            }
            Step::Extend(index, text) => {
                let delta = match answer.outputs[index] {
                    Output::Text(_) => object! {"content": text},
                    Output::Call(_) => self.call_delta(object! {"function": object! {"arguments": text}}),
                };
                self.send(answer, delta, None, out);
            }
            Step::Close(index) => {
                let Output::Call(call) = &answer.outputs[index] else { return };
                if self.is_custom(&answer.outputs[index]) {
                    self.send(answer, self.call_delta(self.whole_call(call)), None, out);
                }
                self.tool_call_index += 1;
            }
            Step::End => {
                self.send(answer, object! {}, Some(finish_reason(answer.stop)), out);
                if self.options.wants_usage {
                    let chunk = self.envelope("chat.completion.chunk", answer, &[]);
                    chunk.with("usage", usage(answer.tokens)).write_event(None, out);
                }
                out.extend_from_slice(b"data: [DONE]\n\n");
            }
        }
    }
}
