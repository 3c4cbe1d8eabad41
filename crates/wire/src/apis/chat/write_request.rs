use super::tool_call;
use crate::apis::common::schema::{self, forbid_extra_properties, parse_schema, reject_keywords};
use crate::apis::common::target::{COMMON_IMAGES, check_image, sampling, tool_choice_to_send};
use crate::apis::{DroppedFields, Translation};
use crate::json::{Json, Node, Result, non_empty, refuse};
use crate::neutral::{Conversation, Format, Image, Part, Role, Tool, ToolChoice, ToolResult, Turn};

const MAX_STOP_SEQUENCES: usize = 4;
const MAX_OPENAI_TOOLS: usize = 128;

pub fn write(conversation: &Conversation, plan: &Translation, dropped: &mut DroppedFields) -> Result<Json> {
    let is_reasoning_model = plan.official_openai && is_reasoning_model(plan.model);
    let max_stop_sequences = if is_reasoning_model { 0 } else { MAX_STOP_SEQUENCES };
    if conversation.stop_sequences.len() > max_stop_sequences {
        return refuse("the target cannot take these stop sequences");
    }
    if plan.official_openai && conversation.tools.len() > MAX_OPENAI_TOOLS {
        return refuse("the target cannot take so many tools");
    }
    let mut messages = Vec::new();
    let mentions_json = |text: &str| text.as_bytes().windows(4).any(|word| word.eq_ignore_ascii_case(b"json"));
    // OpenAI rejects JSON mode unless a message asks for JSON.
    if conversation.format == Format::AnyJson && !conversation.parts().filter_map(Part::text).any(mentions_json) {
        messages.push(object! {"role": "system", "content": "Reply in JSON."});
    }
    for turn in &conversation.turns {
        add_turn(turn, &mut messages)?;
    }
    let tools = conversation.tools.iter().map(|tool| self::tool(tool, dropped)).collect::<Result<Vec<_>>>()?;
    let tool_choice = tool_choice_to_send(conversation)?.and_then(|choice| match choice {
        ToolChoice::Auto => None,
        ToolChoice::None => Some(Json::of("none")),
        ToolChoice::Required => Some(Json::of("required")),
        ToolChoice::Named(name) => Some(object! {"type": "function", "function": object! {"name": name}}),
    });
    let (temperature, top_p) = sampling(conversation, !is_reasoning_model, dropped);
    let body = object! {
        "model": plan.model,
        "messages": messages,
        "tools": non_empty(&tools),
        "tool_choice": tool_choice,
        "parallel_tool_calls": (conversation.forbids_parallel_calls && !tools.is_empty()).then_some(false),
        "response_format": format(&conversation.format, dropped)?,
        "stop": non_empty(&conversation.stop_sequences),
        "temperature": temperature,
        "top_p": top_p,
        "stream": plan.streamed.then_some(true),
        "stream_options": plan.streamed.then(|| object! {"include_usage": true}),
    };
    Ok(body.with(if plan.official_openai { "max_completion_tokens" } else { "max_tokens" }, conversation.max_output))
}

fn add_turn(turn: &Turn, messages: &mut Vec<Json>) -> Result<()> {
    let (mut parts, mut calls, mut has_image) = (Vec::new(), Vec::new(), false);
    for part in &turn.parts {
        match part {
            Part::Text(text) => parts.push(object! {"type": "text", "text": text}),
            Part::Image(image) => {
                check_image(image, COMMON_IMAGES)?;
                let url = match image {
                    Image::Inline { media_type, base64 } => &format!("data:{media_type};base64,{base64}"),
                    Image::Url { url, .. } => url,
                };
                parts.push(object! {"type": "image_url", "image_url": object! {"url": url}});
                has_image = true;
            }
            Part::Native(part) => parts.push(part.clone()),
            Part::Call(call) => calls.push(tool_call(call, &call.arguments)),
            Part::Result(result) => messages.push(tool_message(result)?),
        }
    }
    let content = match parts.len() {
        0 if calls.is_empty() => return Ok(()),
        0 => Json::null(),
        _ if has_image => Json::of(parts),
        // Many compatible servers take only a string here.
        _ => Json::of(turn.parts.iter().filter_map(Part::text).collect::<Vec<_>>().join("\n\n")),
    };
    let role = match turn.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
    };
    messages.push(object! {"role": role, "content": content, "tool_calls": non_empty(&calls)});
    Ok(())
}

fn tool_message(result: &ToolResult) -> Result<Json> {
    if result.content.iter().any(|part| part.text().is_none()) {
        return refuse("the target takes only text in a tool result");
    }
    let content = if result.is_error { format!("Error: {}", result.text()) } else { result.text() };
    Ok(object! {"role": "tool", "tool_call_id": result.call_id, "content": content})
}

/// The schema to send, with the `strict` flag if OpenAI can enforce it.
fn strict_if_possible(schema: Json, strict: bool, dropped: &mut DroppedFields) -> (Json, Option<bool>) {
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

fn format(format: &Format, dropped: &mut DroppedFields) -> Result<Option<Json>> {
    Ok(match format {
        Format::Text => None,
        Format::AnyJson => Some(object! {"type": "json_object"}),
        Format::Schema { schema, .. } if !schema::is_for_object(schema)? => {
            return refuse("the target's structured output must be an object");
        }
        Format::Schema { schema, strict } => {
            let (schema, strict) = strict_if_possible(schema.clone(), *strict, dropped);
            let named = object! {"name": "response", "schema": schema, "strict": strict};
            Some(object! {"type": "json_schema", "json_schema": named})
        }
    })
}

/// Rewrites a schema for OpenAI's strict mode. `None` if OpenAI cannot enforce it.
fn to_strict_schema(schema: &Json) -> Option<Json> {
    fn rewrite(node: Node, depth: usize) -> Result<Json> {
        let fields = node.fields()?;
        reject_keywords(&fields, &["allOf", "oneOf", "not", "if", "uniqueItems", "patternProperties"])?;
        let required = fields.clone().take_strings("required")?;
        if !fields.clone().take_object("properties")?.0.iter().all(|(name, _)| required.contains(name)) {
            return refuse("a property is optional");
        }
        forbid_extra_properties(&fields, depth, rewrite)
    }
    rewrite(parse_schema(schema).ok()?, 0).ok()
}

/// Whether the model is o-series, or GPT-5 or later. These reject sampling settings and stop sequences.
fn is_reasoning_model(model: &str) -> bool {
    matches!(model.as_bytes(), [b'o', b'1'..=b'9', ..] | [b'g', b'p', b't', b'-', b'5'..=b'9', ..])
}
