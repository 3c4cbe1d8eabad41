use super::signature_in;
use crate::apis::ReplyReader;
use crate::json::{Fields, Result, refuse, unsupported};
use crate::neutral::{Stop, StreamEvent, Tokens, ToolCall};

#[derive(Default)]
pub struct Reader {
    /// The index and id that the provider gave each tool call so far.
    calls: Vec<(Option<u64>, String)>,
}

impl ReplyReader for Reader {
    fn unstreamed(&mut self, reply: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        if !reply.has("choices") {
            return refuse("the reply has no choices");
        }
        self.read(reply, "message", events)
    }

    fn chunk(&mut self, chunk: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        self.read(chunk, "delta", events)
    }
}

impl Reader {
    fn read(&mut self, mut reply: Fields, message_key: &str, events: &mut Vec<StreamEvent>) -> Result<()> {
        events.push(StreamEvent::Identity { id: reply.str_or_empty("id"), model: reply.str_or_empty("model") });
        for choice in reply.take_list("choices")? {
            let mut choice = choice.fields()?;
            if choice.integer(&["index"]) > 0 {
                return refuse("the reply has several choices");
            }
            self.message(choice.take_object(message_key)?, events)?;
            events.push(StreamEvent::Stop(match choice.str_or_empty("finish_reason").as_str() {
                "" => continue,
                "stop" => Stop::Natural,
                "tool_calls" => Stop::ToolCalls,
                "length" | "model_length" => Stop::Length,
                "content_filter" => Stop::Refused,
                reason @ ("error" | "insufficient_system_resource") => return unsupported("finish reason", reason),
                _ => Stop::Unknown,
            }));
        }
        if let Some(usage) = reply.get("usage").or_else(|| reply.at(&["x_groq", "usage"])) {
            events.push(StreamEvent::Tokens(tokens(&usage.fields()?)));
        }
        Ok(())
    }

    fn message(&mut self, mut message: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        if let Some(name) = ["audio", "function_call", "images"].into_iter().find(|name| message.has(name)) {
            return unsupported("output", name);
        }
        events.push(StreamEvent::Text(message.str_or_empty("content")));
        // Mistral's reasoning models send `content` as a list of parts.
        events.extend(message.objects("content").iter().map(|part| StreamEvent::Text(part.str_or_empty("text"))));
        if message.has("refusal") {
            events.extend([StreamEvent::Text(message.str_or_empty("refusal")), StreamEvent::Stop(Stop::Refused)]);
        }
        for call in message.take_list("tool_calls")? {
            let mut call = call.fields()?;
            let (index, id, function) =
                (call.take_scalar("index")?, call.str_or_empty("id"), call.take_object("function")?);
            let name = function.str_or_empty("name");
            let arguments = match function.get("arguments") {
                Some(node) if node.is_object() => node.raw().to_owned(),
                _ => function.str_or_empty("arguments"),
            };
            // Some servers leave the index out, and some give every call the same one.
            let is_same_call = |(known_index, known_id): &(Option<u64>, String)| match index {
                Some(_) => *known_index == index && (name.is_empty() || id.is_empty() || id == *known_id),
                None => name.is_empty() && (id.is_empty() || id == *known_id),
            };
            match self.calls.iter().rposition(is_same_call) {
                Some(call) => events.push(StreamEvent::Arguments { call, text: arguments }),
                None if name.is_empty() => return refuse("a tool call in the reply has no name"),
                None => {
                    self.calls.push((index, id.clone()));
                    events.push(StreamEvent::Call(ToolCall { id, name, arguments, signature: signature_in(&call) }));
                }
            }
        }
        Ok(())
    }
}

fn tokens(usage: &Fields) -> Tokens {
    let input = usage.integer(&["prompt_tokens"]);
    Tokens {
        input,
        cache_read: usage.integer(&["prompt_tokens_details", "cached_tokens"]),
        cache_write: usage.integer(&["prompt_tokens_details", "cache_write_tokens"]),
        // Some providers count reasoning only in the total.
        output: usage.integer(&["completion_tokens"]).max(usage.integer(&["total_tokens"]).saturating_sub(input)),
        reasoning: usage.integer(&["completion_tokens_details", "reasoning_tokens"]),
    }
}
