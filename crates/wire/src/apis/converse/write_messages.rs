//! Writes a conversation's turns as Converse requires: the user first, roles alternating, and no blank text.

use super::tool_use;
use crate::apis::common::target::{self, COMMON_MEDIA_TYPES, check_media};
use crate::json::{Fields, Json, Result, WriteJson, refuse};
use crate::neutral::{Conversation, Media, Part, Role, ToolResult};
use crate::rules::{Rule, TargetRules};

/// Stands where Converse requires text and the caller has none.
const NO_TEXT: &str = "(no text)";

pub fn cache_point() -> Json {
    object! {"cachePoint": object! {"type": "default"}}
}

fn text_block(text: impl WriteJson) -> Json {
    object! {"text": text}
}

fn is_kind(block: &Json, kind: &str) -> bool {
    block.as_str().strip_prefix("{\"").is_some_and(|rest| rest.starts_with(kind))
}

/// Converts one of the thinking blocks that `ReasoningBuffer` writes.
fn reasoning_block(thinking: &Json) -> Result<Json> {
    let thinking = Fields::parse(thinking.as_str().as_bytes())?;
    let signature = thinking.get("signature").filter(|signature| !signature.is_blank());
    let content = match thinking.get("data") {
        Some(data) => object! {"redactedContent": data},
        None => object! {"reasoningText": object! {"text": thinking.str_or_empty("thinking"), "signature": signature}},
    };
    Ok(object! {"reasoningContent": content})
}

pub struct MessageWriter {
    rules: TargetRules,
    /// Write tool calls and their results as text.
    tools_as_text: bool,
    messages: Vec<(Role, Vec<Json>)>,
    documents: usize,
}

impl MessageWriter {
    pub fn new(rules: TargetRules, tools_as_text: bool) -> MessageWriter {
        MessageWriter { rules, tools_as_text, messages: Vec::new(), documents: 0 }
    }

    pub fn write(mut self, conversation: &Conversation, marks_cache: bool) -> Result<Vec<Json>> {
        for turn in conversation.turns.iter().filter(|turn| turn.role != Role::System) {
            let (mut results, mut others) = (Vec::new(), Vec::new());
            for part in turn.parts.iter().filter(|part| !part.is_blank()) {
                match part {
                    Part::Result(result) => results.push(self.tool_result(result, &mut others)?),
                    _ => self.add_block(part, &mut others)?,
                }
            }
            let has_text = others.iter().any(|block| is_kind(block, "text"));
            let is_empty = results.is_empty() && others.is_empty();
            // A document must come with text.
            if turn.role == Role::User && !has_text && (is_empty || others.iter().any(|it| is_kind(it, "document"))) {
                others.push(text_block(NO_TEXT));
            }
            self.push(turn.role, results);
            self.push(turn.role, others);
        }
        if marks_cache {
            // The last user turn writes the cache, and the one before reads what the previous call wrote. Nova rejects
            // a cache point after anything but text.
            for (_, blocks) in self.messages.iter_mut().rev().filter(|(role, _)| *role == Role::User).take(2) {
                blocks.extend(blocks.last().is_some_and(|block| is_kind(block, "text")).then(cache_point));
            }
        }
        let name = |role| if role == Role::User { "user" } else { "assistant" };
        Ok(self.messages.into_iter().map(|(role, blocks)| object! {"role": name(role), "content": blocks}).collect())
    }

    fn push(&mut self, role: Role, mut blocks: Vec<Json>) {
        let must_stand_alone =
            |blocks: &[Json]| self.rules.has(Rule::RejectsUserAfterTool) && is_kind(&blocks[0], "toolResult");
        let filler = match self.messages.last_mut() {
            _ if blocks.is_empty() => return,
            None => (role == Role::Assistant).then_some(Role::User),
            Some((last, _)) if *last != role => None,
            Some((_, earlier)) if must_stand_alone(earlier) => Some(Role::Assistant),
            Some((_, earlier)) => return earlier.append(&mut blocks),
        };
        self.messages.extend(filler.map(|role| (role, vec![text_block(NO_TEXT)])));
        self.messages.push((role, blocks));
    }

    fn add_block(&mut self, part: &Part, blocks: &mut Vec<Json>) -> Result<()> {
        match part {
            Part::Text(text) => blocks.push(text_block(text)),
            Part::Media(media) => blocks.push(self.media(media)?),
            Part::Native(block) => blocks.push(block.clone()),
            Part::Call(call) if self.tools_as_text => {
                blocks.push(text_block(format!("[Called the tool `{}` with {}]", call.name, call.arguments)));
            }
            Part::Call(call) => blocks.push(tool_use(call, Some(target::tool_input(call)?))),
            // The reasoning belongs to tool calls that are no longer there.
            Part::Reasoning(_) if self.tools_as_text => {}
            Part::Reasoning(reasoning) => {
                for thinking in reasoning.list_at("thinking_blocks") {
                    blocks.push(reasoning_block(&thinking)?);
                }
            }
            Part::Result(_) => return refuse("a tool result holds another"),
        }
        Ok(())
    }

    /// Media that the result cannot hold is added to `after`.
    fn tool_result(&mut self, result: &ToolResult, after: &mut Vec<Json>) -> Result<Json> {
        let is_plain = self.tools_as_text || self.rules.has(Rule::TakesOnlyTextResults);
        let mut content = Vec::new();
        for part in result.content.iter().filter(|part| !part.is_blank()) {
            self.add_block(part, if is_plain && part.text().is_none() { &mut *after } else { &mut content })?;
        }
        if self.tools_as_text {
            let outcome = if result.is_error { "failed with" } else { "returned" };
            return Ok(text_block(result.text().between(&format!("[The tool `{}` {outcome}: ", result.name), "]")));
        }
        if result.is_error && is_plain {
            content.insert(0, text_block("The tool failed."));
        } else if content.is_empty() {
            content.push(text_block(NO_TEXT));
        }
        let status = (result.is_error && !is_plain).then_some("error");
        Ok(object! {"toolResult": object! {"toolUseId": result.call_id, "content": content, "status": status}})
    }

    fn media(&mut self, media: &Media) -> Result<Json> {
        let Media::Inline { media_type, base64 } = media else {
            return refuse("the target cannot fetch the address of an image or document");
        };
        check_media(media, COMMON_MEDIA_TYPES)?;
        let source = object! {"bytes": base64};
        if let Some(format) = media_type.strip_prefix("image/") {
            return Ok(object! {"image": object! {"format": format, "source": source}});
        }
        // Each document needs a name of its own.
        self.documents += 1;
        let name = format!("Document {}", self.documents);
        Ok(object! {"document": object! {"format": "pdf", "name": name, "source": source}})
    }
}
