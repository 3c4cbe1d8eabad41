//! Reads a chat request. The Responses reader reuses its parsers for roles, media, settings and formats.

use std::collections::HashSet;

use super::tools::{add_tools, custom_arguments, qualified_name, typed_fields};
use super::{SIGNATURE_FIELDS, signature_in};
use crate::Api;
use crate::apis::DroppedFields;
use crate::json::{Fields, Json, Node, Result, refuse, unsupported};
use crate::neutral::{Conversation, Effort, Format, Media, PDF, Part, Role, Text, ToolCall, ToolChoice, ToolResult};

/// Fields that even a strict translation may leave out.
pub const DROPPABLE: &[&str] = &[
    "frequency_penalty",
    "metadata",
    "prediction",
    "presence_penalty",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "seed",
    "service_tier",
    "store",
    "thinking",
    "top_k",
    "user",
    "verbosity",
];
const DROPPABLE_IN_PART: &[&str] =
    &["annotations", "cache_control", "detail", "filename", "logprobs", "prompt_cache_breakpoint"];
/// `%PDF-`, with which every PDF starts.
const BASE64_PDF_START: &str = "JVBERi";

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

/// Reads the tool, reasoning and sampling settings.
pub fn read_settings(request: &mut Fields, dropped: &mut DroppedFields) -> Result<Conversation> {
    request.require_default("top_logprobs", "0")?;
    let mut reasoning = request.take_object("reasoning")?;
    let effort = reasoning.take_string("effort")?.or(request.take_string("reasoning_effort")?);
    if !reasoning.0.is_empty() {
        dropped.add("reasoning");
    }
    let mut conversation = Conversation {
        forbids_parallel_calls: request.take_scalar("parallel_tool_calls")? == Some(false),
        temperature: request.take_scalar("temperature")?,
        top_p: request.take_scalar("top_p")?,
        effort: effort.and_then(|effort| Effort::named(&effort)),
        wants_cache: request.has("prompt_cache_key"),
        is_prewarm: request.at(&["prompt_cache_options", "prewarm"]).is_some_and(Node::is_true),
        ..Conversation::default()
    };
    add_tools(request.take_list("tools")?, None, &mut conversation, dropped)?;
    if let Some(choice) = request.take("tool_choice") {
        conversation.tool_choice = read_tool_choice(choice, &mut conversation)?;
    }
    Ok(conversation)
}

/// The name of the function or custom tool that `node` refers to.
fn read_tool_name(node: Node) -> Result<String> {
    match typed_fields(node)? {
        (kind, _) if kind != "function" && kind != "custom" => unsupported("tool choice", &kind),
        (_, mut fields) => {
            Ok(qualified_name(fields.take_string("namespace")?.as_deref(), &fields.take_required("name")?))
        }
    }
}

/// If the choice allows only some tools, removes the others from `conversation`.
fn read_tool_choice(node: Node, conversation: &mut Conversation) -> Result<ToolChoice> {
    let mode = if node.is_text() {
        node.text()?
    } else if let (kind, mut fields) = typed_fields(node)?
        && kind == "allowed_tools"
    {
        let allowed: HashSet<_> = fields.take_list("tools")?.into_iter().flat_map(read_tool_name).collect();
        conversation.tools.retain(|tool| allowed.contains(&tool.name));
        fields.take_required("mode")?
    } else {
        return read_tool_name(node).map(ToolChoice::Named);
    };
    match mode.as_str() {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" => Ok(ToolChoice::Required),
        other => unsupported("tool choice", other),
    }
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
    parts.extend(message.take_text("refusal")?.map(Part::Text));
    for node in message.take_list("tool_calls")? {
        let (kind, mut call) = typed_fields(node)?;
        let arguments = match kind.as_str() {
            "function" => call.take_string("arguments")?.unwrap_or_default(),
            "custom" => custom_arguments(&call.take_required("input")?),
            other => return unsupported("tool call", other),
        };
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
    } else if dropped.native_api == Some(Api::Converse) && message.has("thinking_blocks") {
        let blocks = message.take("thinking_blocks");
        parts.insert(0, Part::Reasoning(object! {"thinking_blocks": blocks}));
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
        Some(node) if node.is_text() => Ok(vec![Part::Text(Text::of(node)?)]),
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
        "text" | "input_text" | "output_text" => Part::Text(fields.take_required_text("text")?),
        "refusal" => Part::Text(fields.take_required_text("refusal")?),
        "input_image" => read_media(fields.take_required("image_url")?)?,
        "image_url" => {
            let nested = fields.take_object("image_url")?;
            fields.0.extend(nested.0);
            read_media(fields.take_required("url")?)?
        }
        "input_file" if fields.has("file_url") => {
            Part::Media(Media::Url { url: fields.take_required("file_url")?, media_type: Some(PDF.into()) })
        }
        "file" | "input_file" => {
            let nested = fields.take_object("file")?;
            fields.0.extend(nested.0);
            match fields.take_required("file_data")? {
                url if url.starts_with("data:") => read_media(url)?,
                base64 if base64.starts_with(BASE64_PDF_START) => {
                    Part::Media(Media::Inline { media_type: PDF.into(), base64 })
                }
                _ => return refuse("a file has no media type"),
            }
        }
        other => return unsupported("content", other),
    };
    fields.skip(&["parsed"]);
    fields.finish(DROPPABLE_IN_PART, dropped)?;
    Ok(part)
}

fn read_media(mut url: String) -> Result<Part> {
    let Some(inline) = url.strip_prefix("data:") else { return Ok(Part::Media(Media::Url { url, media_type: None })) };
    let Some((head, base64)) = inline.split_once(";base64,") else { return refuse("inline media is not base64") };
    let media_type = head.split(';').next().unwrap_or_default().to_ascii_lowercase().replace("/jpg", "/jpeg");
    url.drain(..url.len() - base64.len());
    Ok(Part::Media(Media::Inline { media_type, base64: url }))
}
