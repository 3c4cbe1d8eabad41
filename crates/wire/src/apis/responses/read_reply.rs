use std::collections::HashMap;

use crate::apis::ReplyReader;
use crate::json::{Fields, Result, refuse, unsupported};
use crate::neutral::{Stop, StreamEvent, Tokens, ToolCall};

#[derive(Default)]
pub struct Reader {
    /// The items that a stream has begun, by `output_index`.
    items: HashMap<u64, Item>,
    call_count: usize,
}

#[derive(Clone, Copy, Default)]
struct Item {
    /// The item's number among the tool calls, if it is one.
    call: Option<usize>,
    /// Its text or arguments have been passed on.
    is_read: bool,
}

impl Reader {
    fn begin_call(&mut self, index: u64, item: &Fields, events: &mut Vec<StreamEvent>) -> usize {
        *self.items.entry(index).or_default().call.get_or_insert_with(|| {
            let (id, name) = (item.str_or_empty("call_id"), item.str_or_empty("name"));
            events.push(StreamEvent::Call(ToolCall { id, name, ..ToolCall::default() }));
            self.call_count += 1;
            self.call_count - 1
        })
    }

    /// Reads a finished item, unless its deltas were read.
    fn finish_item(&mut self, index: u64, item: &Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        let was_read = std::mem::replace(&mut self.items.entry(index).or_default().is_read, true);
        match item.str_or_empty("type").as_str() {
            "reasoning" => {}
            "message" | "function_call" if was_read => {}
            "message" => {
                for part in item.objects("content") {
                    events.push(StreamEvent::Text(part.str_or_empty("text") + &part.str_or_empty("refusal")));
                    events.extend(part.has("refusal").then_some(StreamEvent::Stop(Stop::Refused)));
                }
            }
            "function_call" => {
                let call = self.begin_call(index, item, events);
                events.push(StreamEvent::Arguments { call, text: item.str_or_empty("arguments") });
            }
            other => return unsupported("output", other),
        }
        Ok(())
    }
}

fn identity(reply: &Fields) -> StreamEvent {
    StreamEvent::Identity { id: reply.str_or_empty("id"), model: reply.str_or_empty("model") }
}

impl ReplyReader for Reader {
    fn unstreamed(&mut self, mut reply: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        events.push(identity(&reply));
        if self.items.is_empty() {
            (0..).zip(reply.objects("output")).try_for_each(|(index, item)| self.finish_item(index, &item, events))?;
        }
        let reason = reply.take_object("incomplete_details")?.str_or_empty("reason");
        events.push(StreamEvent::Stop(match (reply.str_or_empty("status").as_str(), reason.as_str()) {
            ("completed", _) => Stop::Natural,
            ("incomplete", "content_filter") => Stop::Refused,
            ("incomplete", _) => Stop::Length,
            ("failed" | "cancelled", _) => return refuse("the response did not complete"),
            _ => Stop::Unknown,
        }));
        let usage = reply.take_object("usage")?;
        events.push(StreamEvent::Tokens(Tokens {
            input: usage.integer(&["input_tokens"]),
            cache_read: usage.integer(&["input_tokens_details", "cached_tokens"]),
            cache_write: usage.integer(&["input_tokens_details", "cache_write_tokens"]),
            output: usage.integer(&["output_tokens"]),
            reasoning: usage.integer(&["output_tokens_details", "reasoning_tokens"]),
        }));
        Ok(())
    }

    fn chunk(&mut self, mut chunk: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        let (index, item) = (chunk.integer(&["output_index"]), chunk.take_object("item")?);
        match chunk.str_or_empty("type").trim_start_matches("response.") {
            "created" => events.push(identity(&chunk.take_object("response")?)),
            "output_item.added" if item.str_or_empty("type") == "function_call" => {
                self.begin_call(index, &item, events);
            }
            kind @ ("output_text.delta" | "refusal.delta") => {
                self.items.entry(index).or_default().is_read = true;
                events.push(StreamEvent::Text(chunk.str_or_empty("delta")));
                events.extend((kind == "refusal.delta").then_some(StreamEvent::Stop(Stop::Refused)));
            }
            "function_call_arguments.delta" => {
                if let Some(Item { call: Some(call), is_read }) = self.items.get_mut(&index) {
                    *is_read = true;
                    events.push(StreamEvent::Arguments { call: *call, text: chunk.str_or_empty("delta") });
                }
            }
            "output_item.done" => self.finish_item(index, &item, events)?,
            "completed" | "incomplete" => self.unstreamed(chunk.take_object("response")?, events)?,
            _ => {}
        }
        Ok(())
    }
}
