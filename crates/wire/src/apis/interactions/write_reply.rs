use bytes::BytesMut;

use super::{PLACEHOLDER_SIGNATURE, placeholder_thought};
use crate::apis::common::ids::new_answer_id;
use crate::apis::{ReplyOptions, ReplyWriter, Step};
use crate::json::Json;
use crate::neutral::{Answer, Output, Stop, ToolCall};

/// Like Gemini's own replies, each one starts with a thought. So the step of an output has the next higher index.
struct Writer {
    id: String,
    created: Option<String>,
}

pub fn writer(_: &ReplyOptions, created: u64) -> Box<dyn ReplyWriter> {
    let created = jiff::Timestamp::from_second(created as i64).ok().map(|time| time.to_string());
    Box::new(Writer { id: new_answer_id("int"), created })
}

fn text_content(text: &str) -> Json {
    object! {"type": "text", "text": text}
}

fn function_call(call: &ToolCall, arguments: Json) -> Json {
    object! {"type": "function_call", "id": call.id, "name": call.name, "arguments": arguments}
}

/// `None` for a truncated tool call, whose arguments are not a complete object.
fn whole_step(output: &Output) -> Option<Json> {
    match output {
        Output::Text(text) => Some(object! {"type": "model_output", "content": [text_content(text)]}),
        Output::Call(call) => Json::parse_object(&call.arguments).map(|arguments| function_call(call, arguments)),
    }
}

impl Writer {
    fn interaction(&self, answer: &Answer, status: &str) -> Json {
        object! {
            "id": self.id,
            "object": "interaction",
            "model": answer.model,
            "status": status,
            "created": self.created,
            "updated": self.created,
        }
    }
}

impl ReplyWriter for Writer {
    fn unstreamed(&self, answer: &Answer) -> Json {
        let status = match answer.stop {
            Stop::Natural | Stop::Unknown => "completed",
            Stop::ToolCalls => "requires_action",
            Stop::Length | Stop::Refused => "incomplete",
        };
        let outputs = answer.outputs.iter().filter_map(whole_step);
        let steps: Vec<_> = std::iter::once(placeholder_thought()).chain(outputs).collect();
        let tokens = answer.tokens;
        let usage = object! {
            "total_input_tokens": tokens.input,
            "total_cached_tokens": tokens.cache_read,
            "total_output_tokens": tokens.output.saturating_sub(tokens.reasoning),
            "total_thought_tokens": tokens.reasoning,
            "total_tokens": tokens.total(),
        };
        self.interaction(answer, status).with("steps", steps).with("usage", usage)
    }

    fn step(&mut self, step: Step, answer: &Answer, out: &mut BytesMut) {
        let mut write = |kind: &str, fields: Json| fields.with("event_type", kind).write_event(Some(kind), out);
        match step {
            Step::Begin => {
                write("interaction.created", object! {"interaction": self.interaction(answer, "in_progress")});
                write("interaction.status_update", object! {"interaction_id": self.id, "status": "in_progress"});
                let signature = object! {"type": "thought_signature", "signature": PLACEHOLDER_SIGNATURE};
                write("step.start", object! {"index": 0, "step": object! {"type": "thought"}});
                write("step.delta", object! {"index": 0, "delta": signature});
                write("step.stop", object! {"index": 0});
            }
            Step::Open(index) => {
                let step = match &answer.outputs[index] {
                    Output::Text(_) => object! {"type": "model_output"},
                    Output::Call(call) => function_call(call, object! {}),
                };
                write("step.start", object! {"index": index + 1, "step": step});
            }
            Step::Extend(index, text) => {
                let delta = match answer.outputs[index] {
                    Output::Text(_) => text_content(text),
                    Output::Call(_) => object! {"type": "arguments_delta", "arguments": text},
                };
                write("step.delta", object! {"index": index + 1, "delta": delta});
            }
            Step::Close(index) => write("step.stop", object! {"index": index + 1}),
            Step::End => {
                write("interaction.completed", object! {"interaction": self.unstreamed(answer)});
                out.extend_from_slice(b"event: done\ndata: [DONE]\n\n");
            }
        }
    }
}
