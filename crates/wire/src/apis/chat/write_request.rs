use std::collections::HashSet;

use super::signed_tool_call;
use crate::apis::common::schema::{self, forbid_extra_properties, reject_keywords};
use crate::apis::common::stable_hash;
use crate::apis::common::target::{COMMON_MEDIA_TYPES, check_media, sampling, tool_choice_to_send};
use crate::apis::{DroppedFields, Translation};
use crate::json::{Json, Node, Result, non_empty, refuse};
use crate::neutral::{Conversation, Effort, Format, Media, Part, Role, Text, Tool, ToolChoice, ToolResult, Turn};
use crate::rules::Rule;

const MAX_STOP_SEQUENCES: usize = 4;
const MAX_OPENAI_TOOLS: usize = 128;

pub fn check_stop_sequences(sequences: &[String], plan: &Translation) -> Result<()> {
    let max_sequences = if plan.rules.has(Rule::RejectsStopSequences) { 0 } else { MAX_STOP_SEQUENCES };
    if sequences.len() > max_sequences { refuse("the target cannot take these stop sequences") } else { Ok(()) }
}

pub fn check_format(format: &Format, plan: &Translation) -> Result<()> {
    match format {
        Format::Schema { .. } if plan.rules.has(Rule::RejectsJsonSchema) => {
            refuse("the target cannot enforce a schema")
        }
        Format::Schema { schema, .. } if !schema::is_for_object(schema)? => {
            refuse("the target's structured output must be an object")
        }
        _ => Ok(()),
    }
}

/// OpenAI rejects JSON mode unless a message asks for JSON. Returns such a message if there is none.
pub fn json_mode_hint(conversation: &Conversation) -> Option<Json> {
    let mentions_json =
        |text: &Text| text.decoded().as_bytes().windows(4).any(|word| word.eq_ignore_ascii_case(b"json"));
    (conversation.format == Format::AnyJson && !conversation.parts().filter_map(Part::text).any(mentions_json))
        .then(|| object! {"role": "system", "content": "Reply in JSON."})
}

/// A key that is the same in every turn of a conversation, so that OpenAI sends each to the server that has its cache.
pub fn cache_key(conversation: &Conversation, plan: &Translation) -> Option<String> {
    let opening = conversation.turns.iter().find(|turn| turn.role == Role::User);
    let opening = opening.filter(|_| conversation.wants_cache && plan.rules.has(Rule::IsOpenAi))?;
    Some(stable_hash(&opening.parts.iter().filter_map(Part::text).map(Text::decoded).collect::<String>()))
}

/// OpenAI has no flag for a failed tool call, so the text says so.
pub fn result_text(result: &ToolResult) -> Text {
    if result.is_error { result.text().between("Error: ", "") } else { result.text() }
}

pub fn write(conversation: &Conversation, plan: &Translation, dropped: &mut DroppedFields) -> Result<Json> {
    let rules = plan.rules;
    if rules.has(Rule::IsOpenAi) && conversation.tools.len() > MAX_OPENAI_TOOLS {
        return refuse("the target cannot take so many tools");
    }
    let mut messages: Vec<_> = json_mode_hint(conversation).into_iter().collect();
    for turn in &conversation.turns {
        add_turn(turn, conversation, plan, &mut messages)?;
    }
    let tools = conversation.tools.iter().map(|tool| self::tool(tool, dropped)).collect::<Result<Vec<_>>>()?;
    let tool_choice = tool_choice_to_send(conversation)?.and_then(|choice| match choice {
        ToolChoice::Auto => None,
        ToolChoice::None => Some(Json::of("none")),
        ToolChoice::Required => Some(Json::of("required")),
        ToolChoice::Named(name) => Some(object! {"type": "function", "function": object! {"name": name}}),
    });
    let (temperature, top_p) = sampling(conversation, !rules.has(Rule::RejectsSampling), dropped);
    let marks_cache = conversation.wants_cache && rules.has(Rule::NeedsCacheControl);
    let body = object! {
        "model": plan.model,
        "messages": messages,
        "tools": non_empty(&tools),
        "tool_choice": tool_choice,
        "parallel_tool_calls": (conversation.forbids_parallel_calls && !tools.is_empty()).then_some(false),
        "response_format": format(&conversation.format, dropped),
        "stop": non_empty(&conversation.stop_sequences),
        "temperature": temperature,
        "top_p": top_p,
        "reasoning_effort": conversation.effort.map(Effort::name),
        "prompt_cache_key": cache_key(conversation, plan),
        "cache_control": marks_cache.then(|| object! {"type": "ephemeral"}),
        "stream": plan.streamed.then_some(true),
    };
    Ok(body.with(rules.name_of("max_tokens"), conversation.max_output))
}

fn add_turn(turn: &Turn, conversation: &Conversation, plan: &Translation, messages: &mut Vec<Json>) -> Result<()> {
    let (mut content, mut calls, mut reasoning) = (Vec::new(), Vec::new(), None);
    for part in &turn.parts {
        match part {
            Part::Call(call) => calls.push(signed_tool_call(call)),
            Part::Result(result) => {
                // A tool message holds only text, so its media go in the user message that follows.
                let (mut text, count) = (result_text(result), content.len());
                content.extend(result.content.iter().filter(|part| part.text().is_none()));
                if content.len() > count {
                    text = text.between("", " (The next message has this result's attachments.)");
                }
                messages.push(object! {"role": "tool", "tool_call_id": result.call_id, "content": text});
            }
            Part::Reasoning(fields) => reasoning = reasoning.or(Some(fields.clone())),
            _ => content.push(part),
        }
    }
    let content = match content.iter().map(|part| part.text()).collect::<Option<Vec<_>>>() {
        _ if content.is_empty() && calls.is_empty() => return Ok(()),
        _ if content.is_empty() => Json::null(),
        // Many compatible servers take only a string here.
        Some(texts) => Json::of(Text::join(texts, "\n\n")),
        None => Json::of(content.into_iter().map(content_part).collect::<Result<Vec<_>>>()?),
    };
    if matches!(turn.parts[0], Part::Result(_)) && plan.rules.has(Rule::RejectsUserAfterTool) {
        messages.push(object! {"role": "assistant", "content": "I have the results."});
    }
    let role = match turn.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
    };
    let needs_reasoning =
        turn.role == Role::Assistant && !conversation.tools.is_empty() && plan.rules.has(Rule::NeedsReasoningContent);
    // A turn that another model wrote has no reasoning, and the field may not be empty.
    let reasoning = reasoning.unwrap_or_else(|| object! {"reasoning_content": needs_reasoning.then_some(" ")});
    messages.push(object! {"role": role, "content": content, "tool_calls": non_empty(&calls)}.and(&reasoning));
    Ok(())
}

fn content_part(part: &Part) -> Result<Json> {
    let Part::Media(media) = part else { return Ok(object! {"type": "text", "text": part.text()}) };
    check_media(media, COMMON_MEDIA_TYPES)?;
    match media {
        _ if !media.is_pdf() => Ok(object! {"type": "image_url", "image_url": object! {"url": media.url()}}),
        Media::Url { .. } => refuse("the target takes only inline documents"),
        Media::Inline { .. } => {
            Ok(object! {"type": "file", "file": object! {"filename": "document.pdf", "file_data": media.url()}})
        }
    }
}

/// The schema to send, with the `strict` flag if OpenAI can enforce it.
pub fn strict_if_possible(schema: Json, strict: bool, dropped: &mut DroppedFields) -> (Json, Option<bool>) {
    match strict.then(|| to_strict_schema(&schema)) {
        Some(Some(strict_schema)) => return (strict_schema, Some(true)),
        Some(None) => dropped.add("strict"),
        None => {}
    }
    (schema, None)
}

fn tool(tool: &Tool, dropped: &mut DroppedFields) -> Result<Json> {
    let (parameters, strict) = strict_if_possible(schema::parameters(tool)?, tool.strict, dropped);
    let function =
        object! {"name": tool.name, "description": tool.description, "parameters": parameters, "strict": strict};
    Ok(object! {"type": "function", "function": function})
}

fn format(format: &Format, dropped: &mut DroppedFields) -> Option<Json> {
    match format {
        Format::Text => None,
        Format::AnyJson => Some(object! {"type": "json_object"}),
        Format::Schema { schema, strict } => {
            let (schema, strict) = strict_if_possible(schema.clone(), *strict, dropped);
            let named = object! {"name": "response", "schema": schema, "strict": strict};
            Some(object! {"type": "json_schema", "json_schema": named})
        }
    }
}

/// Rewrites a schema for OpenAI's strict mode. `None` if OpenAI cannot enforce it.
fn to_strict_schema(schema: &Json) -> Option<Json> {
    fn rewrite(node: Node, depth: usize) -> Result<Json> {
        let fields = node.fields()?;
        reject_keywords(&fields, &["allOf", "oneOf", "not", "if", "uniqueItems", "patternProperties"])?;
        let required = HashSet::<_>::from_iter(fields.clone().take_strings("required")?);
        if !fields.clone().take_object("properties")?.0.iter().all(|(name, _)| required.contains(&**name)) {
            return refuse("a property is optional");
        }
        forbid_extra_properties(&fields, depth, rewrite)
    }
    rewrite(schema.node(), 0).ok()
}
