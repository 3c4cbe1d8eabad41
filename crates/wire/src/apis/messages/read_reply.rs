use crate::apis::ReplyReader;
use crate::json::{Fields, Json, Result, refuse, unsupported};
use crate::neutral::{Stop, StreamEvent, Tokens, ToolCall};

#[derive(Default)]
pub struct Reader {
    calls: Vec<CallBlock>,
    uncached_input: u64,
    tokens: Tokens,
}

struct CallBlock {
    index: u64,
    /// The tool input from `content_block_start`. It is used only if no deltas follow.
    initial_input: Option<String>,
}

fn read_block(mut block: Fields) -> Result<Option<StreamEvent>> {
    Ok(Some(match block.str_or_empty("type").as_str() {
        "text" => StreamEvent::Text(block.str_or_empty("text")),
        "tool_use" => {
            let arguments = block.get("input").map_or(object! {}, Json::of).as_str().to_owned();
            StreamEvent::Call(ToolCall {
                id: block.str_or_empty("id"),
                name: block.take_required("name")?,
                arguments,
                signature: None,
            })
        }
        "thinking" | "redacted_thinking" => return Ok(None),
        other => return unsupported("output", other),
    }))
}

fn read_stop(parent: &Fields) -> Result<Option<StreamEvent>> {
    Ok(Some(StreamEvent::Stop(match parent.str_or_empty("stop_reason").as_str() {
        "" => return Ok(None),
        "end_turn" | "stop_sequence" => Stop::Natural,
        "tool_use" => Stop::ToolCalls,
        "max_tokens" | "model_context_window_exceeded" => Stop::Length,
        "refusal" => Stop::Refused,
        reason @ ("pause_turn" | "schema_enforcement_failed") => return unsupported("stop reason", reason),
        _ => Stop::Unknown,
    })))
}

impl Reader {
    /// Token counts are cumulative, so any that this event leaves out keep their earlier values.
    fn update_tokens(&mut self, usage: &Fields) -> StreamEvent {
        let tokens = &mut self.tokens;
        for (current, path) in [
            (&mut self.uncached_input, &["input_tokens"][..]),
            (&mut tokens.cache_read, &["cache_read_input_tokens"]),
            (&mut tokens.cache_write, &["cache_creation_input_tokens"]),
            (&mut tokens.output, &["output_tokens"]),
            (&mut tokens.reasoning, &["output_tokens_details", "thinking_tokens"]),
        ] {
            *current = Some(usage.integer(path)).filter(|&count| count > 0).unwrap_or(*current);
        }
        tokens.input = self.uncached_input.saturating_add(tokens.cache_read).saturating_add(tokens.cache_write);
        StreamEvent::Tokens(*tokens)
    }

    fn message(&mut self, mut message: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        events.push(StreamEvent::Identity { id: message.str_or_empty("id"), model: message.str_or_empty("model") });
        for node in message.take_list("content")? {
            events.extend(read_block(node.fields()?)?);
        }
        events.extend(read_stop(&message)?);
        events.push(self.update_tokens(&message.take_object("usage")?));
        Ok(())
    }
}

impl ReplyReader for Reader {
    fn unstreamed(&mut self, reply: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        if reply.get("content").is_none() {
            return refuse("the reply has no content");
        }
        self.message(reply, events)
    }

    fn chunk(&mut self, mut chunk: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        let (index, delta) = (chunk.integer(&["index"]), chunk.take_object("delta")?);
        let call = self.calls.iter().rposition(|call| call.index == index);
        match (chunk.str_or_empty("type").as_str(), call) {
            ("message_start", _) => self.message(chunk.take_object("message")?, events)?,
            ("content_block_start", _) => {
                let mut event = read_block(chunk.take_object("content_block")?)?;
                if let Some(StreamEvent::Call(call)) = &mut event {
                    self.calls.push(CallBlock { index, initial_input: Some(std::mem::take(&mut call.arguments)) });
                }
                events.extend(event);
            }
            ("content_block_delta", Some(call)) if delta.has("partial_json") => {
                self.calls[call].initial_input = None;
                events.push(StreamEvent::Arguments { call, text: delta.str_or_empty("partial_json") });
            }
            ("content_block_delta", _) => events.push(StreamEvent::Text(delta.str_or_empty("text"))),
            ("content_block_stop", Some(call)) => {
                events.extend(self.calls[call].initial_input.take().map(|text| StreamEvent::Arguments { call, text }));
            }
            ("message_delta", _) => {
                events.extend(read_stop(&delta)?);
                events.push(self.update_tokens(&chunk.take_object("usage")?));
            }
            _ => {}
        }
        Ok(())
    }
}
