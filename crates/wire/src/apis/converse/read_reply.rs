use crate::apis::ReplyReader;
use crate::json::{Fields, Json, Result, refuse, unsupported};
use crate::neutral::{Stop, StreamEvent, Tokens, ToolCall};

#[derive(Default)]
pub struct Reader {
    /// The block index of each tool call so far.
    calls: Vec<u64>,
}

/// Reads a whole content block, or the start of one in a stream.
fn read_block(block: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
    for (kind, value) in block.0.into_iter().filter(|(_, value)| !value.is_blank()) {
        match &*kind {
            "text" => events.push(StreamEvent::Text(value.text()?)),
            "citationsContent" => {
                let parts = value.fields()?.objects("content");
                events.extend(parts.iter().map(|part| StreamEvent::Text(part.str_or_empty("text"))));
            }
            "toolUse" => {
                let mut call = value.fields()?;
                if call.str_or_empty("type") == "server_tool_use" {
                    return unsupported("output", "server_tool_use");
                }
                events.push(StreamEvent::Call(ToolCall {
                    id: call.str_or_empty("toolUseId"),
                    name: call.take_required("name")?,
                    arguments: call.get("input").map(|input| Json::of(input).as_str().to_owned()).unwrap_or_default(),
                    signature: None,
                }));
            }
            "reasoningContent" => {}
            other => return unsupported("output", other),
        }
    }
    Ok(())
}

/// Reads the stop reason and the usage, which a whole reply has together and a stream has in two events.
fn read_ending(mut parent: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
    if let Some(reason) = parent.take_string("stopReason")? {
        events.push(StreamEvent::Stop(match reason.as_str() {
            "end_turn" | "stop_sequence" => Stop::Natural,
            "tool_use" => Stop::ToolCalls,
            "max_tokens" | "model_context_window_exceeded" => Stop::Length,
            "guardrail_intervened" | "content_filtered" | "refusal" => Stop::Refused,
            "malformed_model_output" | "malformed_tool_use" => return unsupported("stop reason", &reason),
            _ => Stop::Unknown,
        }));
    }
    if parent.has("usage") {
        let usage = parent.take_object("usage")?;
        let [uncached, cache_read, cache_write, output] =
            ["inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens", "outputTokens"]
                .map(|name| usage.integer(&[name]));
        let input = uncached.saturating_add(cache_read).saturating_add(cache_write);
        events.push(StreamEvent::Tokens(Tokens { input, cache_read, cache_write, output, reasoning: 0 }));
    }
    Ok(())
}

impl ReplyReader for Reader {
    fn unstreamed(&mut self, reply: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        if !reply.has("output") && !reply.has("stopReason") {
            return refuse("the reply has no output");
        }
        for block in reply.at(&["output", "message", "content"]).map_or(Ok(Vec::new()), |content| content.list())? {
            read_block(block.fields()?, events)?;
        }
        read_ending(reply, events)
    }

    fn chunk(&mut self, mut chunk: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        let index = chunk.integer(&["contentBlockIndex"]);
        match chunk.str_or_empty("type").as_str() {
            "contentBlockStart" => {
                let start = chunk.take_object("start")?;
                self.calls.extend(start.has("toolUse").then_some(index));
                read_block(start, events)?;
            }
            "contentBlockDelta" => {
                let mut delta = chunk.take_object("delta")?;
                events.extend(delta.take_string("text")?.map(StreamEvent::Text));
                if let Some(text) = delta.take_object("toolUse")?.take_string("input")? {
                    let Some(call) = self.calls.iter().rposition(|started| *started == index) else {
                        return refuse("the stream has arguments for a tool call that it did not start");
                    };
                    events.push(StreamEvent::Arguments { call, text });
                }
            }
            "messageStop" | "metadata" => read_ending(chunk, events)?,
            _ => {}
        }
        Ok(())
    }
}
