use bytes::BytesMut;

use crate::apis::common::stable_hash;
use crate::apis::{ReplyOptions, ReplyWriter, Step};
use crate::json::{Fields, Json, Node};
use crate::neutral::{Answer, Output, Stop};

struct Writer {
    created: u64,
    echo: Json,
    sequence: u64,
}

pub fn writer(options: &ReplyOptions, created: u64) -> Box<dyn ReplyWriter> {
    Box::new(Writer { created, echo: options.echo.clone(), sequence: 0 })
}

/// The request settings that a reply echoes. `store` is always false, because a translated call is not stored.
pub fn echo(request: &Fields) -> Json {
    let required = object! {
        "store": false,
        "parallel_tool_calls": request.get("parallel_tool_calls").is_none_or(Node::is_true),
        "tool_choice": request.get("tool_choice").map_or(Json::of("auto"), Json::of),
        "tools": request.get("tools").map_or(Json::empty_list(), Json::of),
    };
    let optional = ["instructions", "max_output_tokens", "metadata", "temperature", "text", "top_p"];
    optional.into_iter().fold(required, |echo, name| echo.with(name, request.get(name)))
}

fn incomplete_reason(stop: Stop) -> Option<&'static str> {
    match stop {
        Stop::Length => Some("max_output_tokens"),
        Stop::Refused => Some("content_filter"),
        _ => None,
    }
}

fn status(stop: Stop) -> &'static str {
    if incomplete_reason(stop).is_some() { "incomplete" } else { "completed" }
}

fn item_id(answer: &Answer, index: usize) -> String {
    let prefix = if matches!(answer.outputs[index], Output::Text(_)) { "msg" } else { "fc" };
    format!("{prefix}_{}{index}", stable_hash(&answer.id))
}

fn text_part(text: &str) -> Json {
    object! {"type": "output_text", "text": text, "annotations": Json::empty_list(), "logprobs": Json::empty_list()}
}

fn item(answer: &Answer, index: usize, done: bool) -> Json {
    let status = match done {
        false => "in_progress",
        true if index + 1 == answer.outputs.len() => status(answer.stop),
        true => "completed",
    };
    object! {"id": item_id(answer, index), "status": status}.and(&match &answer.outputs[index] {
        Output::Text(text) => {
            object! {"type": "message", "role": "assistant", "content": done.then(|| text_part(text)).as_slice()}
        }
        Output::Call(call) => {
            let arguments = if done { call.arguments.as_str() } else { "" };
            object! {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}
        }
    })
}

impl Writer {
    fn response(&self, answer: &Answer, status: &str, output: &[Json]) -> Json {
        let head = object! {
            "id": format!("resp_{}", stable_hash(&answer.id)),
            "object": "response",
            "created_at": self.created,
            "model": answer.model,
            "status": status,
            "error": Json::null(),
            "output": output,
        };
        head.and(&self.echo)
    }

    fn send(&mut self, kind: &str, fields: Json, out: &mut BytesMut) {
        let kind = format!("response.{kind}");
        object! {"type": kind, "sequence_number": self.sequence}.and(&fields).write_event(Some(&kind), out);
        self.sequence += 1;
    }
}

impl ReplyWriter for Writer {
    fn unstreamed(&self, answer: &Answer) -> Json {
        let output: Vec<_> = (0..answer.outputs.len()).map(|index| item(answer, index, true)).collect();
        let tokens = answer.tokens;
        let cached = object! {"cached_tokens": tokens.cache_read, "cache_write_tokens": tokens.cache_write};
        let usage = object! {
            "input_tokens": tokens.input,
            "input_tokens_details": cached,
            "output_tokens": tokens.output,
            "output_tokens_details": object! {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.total(),
        };
        let details = Json::of(incomplete_reason(answer.stop).map(|reason| object! {"reason": reason}));
        self.response(answer, status(answer.stop), &output).with("incomplete_details", details).with("usage", usage)
    }

    fn step(&mut self, step: Step, answer: &Answer, out: &mut BytesMut) {
        let item_ref = |index: usize| object! {"item_id": item_id(answer, index), "output_index": index};
        let part_ref = |index: usize| item_ref(index).with("content_index", 0);
        let text_ref = |index: usize| part_ref(index).with("logprobs", Json::empty_list());
        let whole_item = |index: usize, done| object! {"output_index": index, "item": item(answer, index, done)};
        match step {
            Step::Begin => {
                for kind in ["created", "in_progress"] {
                    self.send(kind, object! {"response": self.response(answer, "in_progress", &[])}, out);
                }
            }
            Step::Open(index) => {
                self.send("output_item.added", whole_item(index, false), out);
                if let Output::Text(_) = answer.outputs[index] {
                    self.send("content_part.added", part_ref(index).with("part", text_part("")), out);
                }
            }
            Step::Extend(index, text) => match answer.outputs[index] {
                Output::Text(_) => self.send("output_text.delta", text_ref(index).with("delta", text), out),
                Output::Call(_) => self.send("function_call_arguments.delta", item_ref(index).with("delta", text), out),
            },
            Step::Close(index) => {
                match &answer.outputs[index] {
                    Output::Text(text) => {
                        self.send("output_text.done", text_ref(index).with("text", text), out);
                        self.send("content_part.done", part_ref(index).with("part", text_part(text)), out);
                    }
                    Output::Call(call) => {
                        let done = item_ref(index).with("name", &call.name).with("arguments", &call.arguments);
                        self.send("function_call_arguments.done", done, out);
                    }
                }
                self.send("output_item.done", whole_item(index, true), out);
            }
            Step::End => self.send(status(answer.stop), object! {"response": self.unstreamed(answer)}, out),
        }
    }
}
