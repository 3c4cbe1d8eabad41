use bytes::BytesMut;

use super::{OWN_MESSAGE_PREFIX, OWN_SUMMARY_PREFIX};
use crate::apis::chat::tools::custom_input;
use crate::apis::common::ids::new_answer_id;
use crate::apis::common::stable_hash;
use crate::apis::{ReplyOptions, ReplyWriter, Step};
use crate::json::{Fields, Json, Node};
use crate::neutral::{Answer, CallerTool, Output, Stop, ToolKind};

struct Writer {
    id: String,
    created: u64,
    options: ReplyOptions,
    sequence: u64,
}

pub fn writer(options: &ReplyOptions, created: u64) -> Box<dyn ReplyWriter> {
    Box::new(Writer { id: new_answer_id("resp"), created, options: options.clone(), sequence: 0 })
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

fn text_part(text: &str) -> Json {
    object! {"type": "output_text", "text": text, "annotations": Json::empty_list(), "logprobs": Json::empty_list()}
}

impl Writer {
    fn caller_tool(&self, output: &Output) -> Option<&CallerTool> {
        if let Output::Call(call) = output { self.options.caller_tools.get(&call.name) } else { None }
    }

    fn tool_kind(&self, output: &Output) -> ToolKind {
        self.caller_tool(output).map_or(ToolKind::Function, |tool| tool.kind)
    }

    /// OpenAI checks the prefix of an item's id when the conversation returns to it.
    fn item_id(&self, answer: &Answer, index: usize) -> String {
        let prefix = match (&answer.outputs[index], self.tool_kind(&answer.outputs[index])) {
            (Output::Text(_), _) if self.options.is_compaction => "cmp_",
            (Output::Text(_), _) => OWN_MESSAGE_PREFIX,
            (_, ToolKind::Function) => "fc_",
            (_, ToolKind::Custom) => "ctc_",
            (_, ToolKind::Search) => "tsc_",
        };
        format!("{prefix}{}{index}", stable_hash(&self.id))
    }

    fn item(&self, answer: &Answer, index: usize, done: bool) -> Json {
        let status = match done {
            false => "in_progress",
            true if index + 1 == answer.outputs.len() => status(answer.stop),
            true => "completed",
        };
        let (head, output) = (object! {"id": self.item_id(answer, index), "status": status}, &answer.outputs[index]);
        let Output::Call(call) = output else {
            if self.options.is_compaction {
                let summary = [OWN_SUMMARY_PREFIX, output.streamed()].concat();
                return object! {"type": "compaction", "id": self.item_id(answer, index), "encrypted_content": summary};
            }
            let content = done.then(|| text_part(output.streamed()));
            return head.and(&object! {"type": "message", "role": "assistant", "content": content.as_slice()});
        };
        let name = match self.caller_tool(output) {
            // Without the empty list, Codex takes some arguments to be encrypted by OpenAI, and passes them on as such.
            Some(tool) => object! {
                "name": tool.name,
                "namespace": tool.namespace,
                "encrypted_function_args": tool.asks_for_encryption.then(Json::empty_list),
            },
            None => object! {"name": call.name},
        };
        head.with("call_id", &call.id).and(&match self.tool_kind(output) {
            ToolKind::Function => {
                object! {"type": "function_call", "arguments": if done { &call.arguments } else { "" }}.and(&name)
            }
            ToolKind::Custom => {
                let input = if done { custom_input(call) } else { String::new() };
                object! {"type": "custom_tool_call", "input": input}.and(&name)
            }
            ToolKind::Search => {
                let arguments = call.input().filter(|_| done).unwrap_or(object! {});
                object! {"type": "tool_search_call", "execution": "client", "arguments": arguments}
            }
        })
    }

    fn response(&self, answer: &Answer, status: &str, output: &[Json]) -> Json {
        let head = object! {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": answer.model,
            "status": status,
            "error": Json::null(),
            "output": output,
        };
        head.and(&self.options.echo)
    }

    /// The type and fields of each event for `step`.
    fn events(&self, step: Step, answer: &Answer) -> Vec<(&'static str, Json)> {
        let item_ref = |index: usize| object! {"item_id": self.item_id(answer, index), "output_index": index};
        let part_ref = |index: usize| item_ref(index).with("content_index", 0);
        let text_ref = |index: usize| part_ref(index).with("logprobs", Json::empty_list());
        let whole_item = |index: usize, done| object! {"output_index": index, "item": self.item(answer, index, done)};
        let output = |index: usize| (&answer.outputs[index], self.tool_kind(&answer.outputs[index]));
        match step {
            Step::Begin => {
                let fields = object! {"response": self.response(answer, "in_progress", &[])};
                vec![("created", fields.clone()), ("in_progress", fields)]
            }
            Step::Open(_) | Step::Extend(..) if self.options.is_compaction => Vec::new(),
            Step::Close(index) if self.options.is_compaction => vec![("output_item.done", whole_item(index, true))],
            Step::Open(index) => {
                let mut events = vec![("output_item.added", whole_item(index, false))];
                if let Output::Text(_) = answer.outputs[index] {
                    events.push(("content_part.added", part_ref(index).with("part", text_part(""))));
                }
                events
            }
            Step::Extend(index, text) => match output(index) {
                (Output::Text(_), _) => vec![("output_text.delta", text_ref(index).with("delta", text))],
                (_, ToolKind::Function) => vec![("function_call_arguments.delta", item_ref(index).with("delta", text))],
                // The input of other tools is known only once the call is complete.
                _ => Vec::new(),
            },
            Step::Close(index) => {
                let mut events = match output(index) {
                    (Output::Text(text), _) => vec![
                        ("output_text.done", text_ref(index).with("text", text)),
                        ("content_part.done", part_ref(index).with("part", text_part(text))),
                    ],
                    (Output::Call(call), ToolKind::Function) => {
                        let name = self.caller_tool(&answer.outputs[index]).map_or(&call.name, |tool| &tool.name);
                        let done = item_ref(index).with("name", name).with("arguments", &call.arguments);
                        vec![("function_call_arguments.done", done)]
                    }
                    (Output::Call(call), ToolKind::Custom) => vec![
                        ("custom_tool_call_input.delta", item_ref(index).with("delta", custom_input(call))),
                        ("custom_tool_call_input.done", item_ref(index).with("input", custom_input(call))),
                    ],
                    (_, ToolKind::Search) => Vec::new(),
                };
                events.push(("output_item.done", whole_item(index, true)));
                events
            }
            Step::End => vec![(status(answer.stop), object! {"response": self.unstreamed(answer)})],
        }
    }
}

impl ReplyWriter for Writer {
    fn unstreamed(&self, answer: &Answer) -> Json {
        let output: Vec<_> = (0..answer.outputs.len()).map(|index| self.item(answer, index, true)).collect();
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
        for (kind, fields) in self.events(step, answer) {
            let kind = format!("response.{kind}");
            object! {"type": kind, "sequence_number": self.sequence}.and(&fields).write_event(Some(&kind), out);
            self.sequence += 1;
        }
    }
}
