use super::read_request::take_call;
use super::take_objects;
use crate::apis::ReplyReader;
use crate::json::{Fields, Result, refuse, unsupported};
use crate::neutral::{Stop, StreamEvent, Tokens, ToolCall};

pub struct Reader;

fn stop(reason: &str) -> Result<Stop> {
    Ok(match reason {
        "STOP" => Stop::Natural,
        "MAX_TOKENS" | "CONTINUATION" => Stop::Length,
        "SAFETY" | "RECITATION" | "LANGUAGE" | "BLOCKLIST" | "PROHIBITED_CONTENT" | "SPII" | "MODEL_ARMOR" => {
            Stop::Refused
        }
        "IMAGE_SAFETY" | "IMAGE_PROHIBITED_CONTENT" | "ESCALATION" | "PUP_LIMITED_DISABLED" => Stop::Refused,
        "MALFORMED_FUNCTION_CALL"
        | "MALFORMED_RESPONSE"
        | "MISSING_THOUGHT_SIGNATURE"
        | "UNEXPECTED_TOOL_CALL"
        | "TOO_MANY_TOOL_CALLS" => return unsupported("finish reason", reason),
        _ => Stop::Unknown,
    })
}

fn tokens(usage: &Fields) -> Tokens {
    let reasoning = usage.integer(&["thoughtsTokenCount"]);
    Tokens {
        input: usage.integer(&["promptTokenCount"]).saturating_add(usage.integer(&["toolUsePromptTokenCount"])),
        cache_read: usage.integer(&["cachedContentTokenCount"]),
        cache_write: 0,
        output: usage.integer(&["candidatesTokenCount"]).saturating_add(reasoning),
        reasoning,
    }
}

impl ReplyReader for Reader {
    fn unstreamed(&mut self, reply: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        if !reply.has("candidates") && !reply.has("promptFeedback") {
            return refuse("the reply has no candidates");
        }
        self.chunk(reply, events)
    }

    fn chunk(&mut self, mut chunk: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        events.push(StreamEvent::Identity {
            id: chunk.str_or_empty("responseId"),
            model: chunk.str_or_empty("modelVersion"),
        });
        if chunk.at(&["promptFeedback", "blockReason"]).is_some() {
            events.push(StreamEvent::Stop(Stop::Refused));
        }
        for mut candidate in take_objects(&mut chunk, "candidates")? {
            if candidate.integer(&["index"]) > 0 {
                return refuse("the reply has several candidates");
            }
            for mut part in take_objects(&mut candidate.take_object("content")?, "parts")? {
                let unsupported_parts = ["inlineData", "fileData", "executableCode", "codeExecutionResult", "toolCall"];
                if part.has("thought") {
                    continue;
                } else if let Some(name) = unsupported_parts.into_iter().find(|name| part.has(name)) {
                    return unsupported("output", name);
                }
                events.push(StreamEvent::Text(part.str_or_empty("text")));
                if part.has("functionCall") {
                    let signature = part.take_string("thoughtSignature")?;
                    events.push(StreamEvent::Call(ToolCall {
                        signature,
                        ..take_call(&mut part.take_object("functionCall")?)?
                    }));
                }
            }
            if candidate.has("finishReason") {
                events.push(StreamEvent::Stop(stop(&candidate.str_or_empty("finishReason"))?));
            }
        }
        let tokens = tokens(&chunk.take_object("usageMetadata")?);
        events.extend((tokens.total() > 0).then_some(StreamEvent::Tokens(tokens)));
        Ok(())
    }
}
