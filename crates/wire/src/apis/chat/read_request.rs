//! Reads a chat request. The Responses reader reuses its parsers for roles, images, tools and formats.

use super::{SIGNATURE_FIELDS, signature_in};
use crate::Api;
use crate::apis::DroppedFields;
use crate::json::{Fields, Json, Node, Result, refuse, unsupported};
use crate::neutral::{Conversation, Format, Image, Part, Role, Tool, ToolCall, ToolChoice, ToolResult};

/// Fields that a translation may leave out. An unknown field makes it fail instead.
pub const DROPPABLE: &[&str] = &[
    "frequency_penalty",
    "metadata",
    "prediction",
    "presence_penalty",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "reasoning",
    "reasoning_effort",
    "safety_identifier",
    "seed",
    "service_tier",
    "store",
    "thinking",
    "top_k",
    "user",
    "verbosity",
];
const DROPPABLE_IN_PART: &[&str] = &["annotations", "cache_control", "detail", "logprobs", "prompt_cache_breakpoint"];

pub fn read(mut request: Fields, dropped: &mut DroppedFields) -> Result<Conversation> {
    request.skip(&["model", "stream", "stream_options"]);
    request.require_default("n", "1")?;
    request.require_default("modalities", r#"["text"]"#)?;
    request.require_default("logit_bias", "{}")?;
    let legacy_cap = request.take_scalar("max_tokens")?;
    let mut format = request.take_object("response_format")?;
    let schema = format.take_object("json_schema")?;
    format.0.extend(schema.0);
    let mut conversation = Conversation {
        max_output: request.take_scalar("max_completion_tokens")?.or(legacy_cap),
        stop_sequences: request.take_strings("stop")?,
        format: read_format(format, dropped)?,
        ..read_settings(&mut request, dropped)?
    };
    for node in request.take_list("messages")? {
        let (role, parts) = read_message(node.fields()?, dropped)?;
        conversation.push(role, parts);
    }
    request.finish(DROPPABLE, dropped)?;
    Ok(conversation)
}

/// Reads the tool and sampling settings.
pub fn read_settings(request: &mut Fields, dropped: &mut DroppedFields) -> Result<Conversation> {
    request.require_default("top_logprobs", "0")?;
    let tool_choice = match request.take("tool_choice") {
        None => ToolChoice::Auto,
        Some(node) if node.is_text() => match node.text()?.as_str() {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "required" => ToolChoice::Required,
            other => return unsupported("tool choice", other),
        },
        Some(node) => ToolChoice::Named(function_fields(node, "tool choice")?.take_required("name")?),
    };
    Ok(Conversation {
        tools: request.take_list("tools")?.into_iter().map(|node| read_tool(node, dropped)).collect::<Result<_>>()?,
        tool_choice,
        forbids_parallel_calls: request.take_scalar("parallel_tool_calls")? == Some(false),
        temperature: request.take_scalar("temperature")?,
        top_p: request.take_scalar("top_p")?,
        ..Conversation::default()
    })
}

/// A function's fields. Chat nests them under `function`, and Responses has them at the top level.
fn function_fields<'a>(node: Node<'a>, feature: &str) -> Result<Fields<'a>> {
    let mut fields = node.fields()?;
    if let Some(kind) = fields.take_string("type")?.filter(|kind| kind != "function") {
        return unsupported(feature, &kind);
    }
    let nested = fields.take_object("function")?;
    fields.0.extend(nested.0);
    Ok(fields)
}

fn read_tool(node: Node, dropped: &mut DroppedFields) -> Result<Tool> {
    let mut fields = function_fields(node, "tool")?;
    fields.require_default("allowed_callers", r#"["direct"]"#)?;
    let tool = Tool {
        name: fields.take_required("name")?,
        description: fields.take_string("description")?,
        parameters: fields.take("parameters").map(Json::of),
        strict: fields.take_scalar("strict")? == Some(true),
    };
    fields.finish(&["cache_control", "output_schema"], dropped)?;
    Ok(tool)
}

pub fn read_format(mut fields: Fields, dropped: &mut DroppedFields) -> Result<Format> {
    fields.skip(&["name"]);
    let format = match (fields.take_string("type")?.as_deref(), fields.take("schema")) {
        (None | Some("text"), None) => Format::Text,
        (Some("json_object" | "json_schema"), None) => Format::AnyJson,
        (Some("json_schema"), Some(node)) => {
            // The other dialects have a place for a description only inside the schema.
            let has_description = node.fields()?.get("description").is_some();
            let description = if has_description { None } else { fields.take_string("description")? };
            let schema = Json::of(node).with("description", description);
            Format::Schema { schema, strict: fields.take_scalar("strict")? == Some(true) }
        }
        (other, _) => return unsupported("output format", other.unwrap_or_default()),
    };
    fields.finish(&["description", "strict"], dropped)?;
    Ok(format)
}

pub fn read_role(name: &str) -> Result<Role> {
    match name {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        other => unsupported("role", other),
    }
}

fn read_message(mut message: Fields, dropped: &mut DroppedFields) -> Result<(Role, Vec<Part>)> {
    let role_name = message.take_required("role")?;
    let mut parts = read_content(message.take("content"), dropped)?;
    if role_name == "tool" {
        let result =
            ToolResult { call_id: message.take_required("tool_call_id")?, content: parts, ..Default::default() };
        message.skip(&["name"]);
        message.finish(DROPPABLE_IN_PART, dropped)?;
        return Ok((Role::User, vec![Part::Result(result)]));
    }
    parts.extend(message.take_string("refusal")?.map(Part::Text));
    for node in message.take_list("tool_calls")? {
        let mut call = function_fields(node, "tool call")?;
        let arguments = call.take_string("arguments")?.unwrap_or_default();
        let signature = signature_in(&call).filter(|_| dropped.native_api == Some(Api::Generate));
        if signature.is_some() {
            call.skip(&["extra_content"]);
        }
        parts.push(Part::Call(ToolCall {
            id: call.take_required("id")?,
            name: call.take_required("name")?,
            arguments,
            signature,
        }));
        call.skip(&["index", "parsed_arguments"]);
        drop_signatures(&mut call, dropped)?;
        call.finish(DROPPABLE_IN_PART, dropped)?;
    }
    if dropped.native_api == Some(Api::Messages) {
        parts.splice(..0, message.take_list("thinking_blocks")?.into_iter().map(|block| Part::Native(Json::of(block))));
    }
    message.skip(&["parsed"]);
    drop_signatures(&mut message, dropped)?;
    message.finish(&["annotations", "cache_control", "name", "reasoning", "reasoning_content"], dropped)?;
    Ok((read_role(&role_name)?, parts))
}

fn drop_signatures(fields: &mut Fields, dropped: &mut DroppedFields) -> Result<()> {
    for name in SIGNATURE_FIELDS {
        if fields.take(name).is_some_and(|node| !node.is_blank()) {
            dropped.drop_signed_reasoning(name)?;
        }
    }
    Ok(())
}

pub fn read_content(node: Option<Node>, dropped: &mut DroppedFields) -> Result<Vec<Part>> {
    match node {
        None => Ok(Vec::new()),
        Some(node) if node.is_text() => Ok(vec![Part::Text(node.text()?)]),
        Some(node) => node.list()?.into_iter().map(|node| read_part(node, dropped)).collect(),
    }
}

fn read_part(node: Node, dropped: &mut DroppedFields) -> Result<Part> {
    let mut fields = node.fields()?;
    let is_native = |api| match fields.str_or_empty("type").as_str() {
        "text" => api == Api::Messages && fields.has("cache_control"),
        kind => !matches!(kind, "image_url" | "refusal"),
    };
    if dropped.native_api.is_some_and(is_native) {
        return Ok(Part::Native(Json::of(node)));
    }
    let part = match fields.take_required("type")?.as_str() {
        "text" | "input_text" | "output_text" => Part::Text(fields.take_required("text")?),
        "refusal" => Part::Text(fields.take_required("refusal")?),
        "input_image" => read_image(fields.take_required("image_url")?)?,
        "image_url" => {
            let nested = fields.take_object("image_url")?;
            fields.0.extend(nested.0);
            read_image(fields.take_required("url")?)?
        }
        other => return unsupported("content", other),
    };
    fields.skip(&["parsed"]);
    fields.finish(DROPPABLE_IN_PART, dropped)?;
    Ok(part)
}

fn read_image(mut url: String) -> Result<Part> {
    let Some(inline) = url.strip_prefix("data:") else { return Ok(Part::Image(Image::Url { url, media_type: None })) };
    let Some((head, base64)) = inline.split_once(";base64,") else { return refuse("an inline image is not base64") };
    let media_type = head.split(';').next().unwrap_or_default().to_ascii_lowercase().replace("/jpg", "/jpeg");
    url.drain(..url.len() - base64.len());
    Ok(Part::Image(Image::Inline { media_type, base64: url }))
}
