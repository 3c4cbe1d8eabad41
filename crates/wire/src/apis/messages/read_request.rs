use crate::apis::DroppedFields;
use crate::json::{Fields, Json, Node, Result, refuse, unsupported};
use crate::neutral::{Conversation, Format, Image, Part, Role, Tool, ToolCall, ToolChoice, ToolResult};

const DROPPABLE: &[&str] = &[
    "cache_control",
    "context_management",
    "diagnostics",
    "metadata",
    "service_tier",
    "speed",
    "thinking",
    "top_k",
    "user_profile_id",
    "workspace_id",
];

pub fn read(mut request: Fields, dropped: &mut DroppedFields) -> Result<Conversation> {
    request.skip(&["model", "stream"]);
    request.require_default("inference_geo", r#""global""#)?;
    let mut output = request.take_object("output_config")?;
    let mut choice = request.take_object("tool_choice")?;
    let mut conversation = Conversation {
        turns: Vec::new(),
        tools: request
            .take_list("tools")?
            .into_iter()
            .map(|node| read_tool(node.fields()?, dropped))
            .collect::<Result<_>>()?,
        tool_choice: match choice.take_string("type")?.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("any") => ToolChoice::Required,
            Some("tool") => ToolChoice::Named(choice.take_required("name")?),
            Some(other) => return unsupported("tool choice", other),
        },
        forbids_parallel_calls: choice.take_scalar("disable_parallel_tool_use")? == Some(true),
        format: read_format(output.take("format").or(request.take("output_format")), dropped)?,
        stop_sequences: request.take_strings("stop_sequences")?,
        temperature: request.take_scalar("temperature")?,
        top_p: request.take_scalar("top_p")?,
        max_output: request.take_scalar("max_tokens")?,
    };
    choice.finish(&[], dropped)?;
    output.finish(&["effort"], dropped)?;
    conversation.push(Role::System, read_content(request.take("system"), false, dropped)?);
    for message in request.take_list("messages")? {
        let mut message = message.fields()?;
        let role = match message.take_required("role")?.as_str() {
            "system" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            other => return unsupported("role", other),
        };
        conversation.push(role, read_content(message.take("content"), false, dropped)?);
        message.finish(&["cache_control"], dropped)?;
    }
    request.finish(DROPPABLE, dropped)?;
    Ok(conversation)
}

fn read_format(node: Option<Node>, dropped: &mut DroppedFields) -> Result<Format> {
    let Some(mut fields) = node.map(Node::fields).transpose()? else { return Ok(Format::Text) };
    fields.require_default("type", r#""json_schema""#)?;
    let Some(schema) = fields.take("schema") else { return refuse("the output format has no schema") };
    fields.finish(&[], dropped)?;
    Ok(Format::Schema { schema: Json::of(schema), strict: true })
}

fn read_tool(mut fields: Fields, dropped: &mut DroppedFields) -> Result<Tool> {
    if let Some(kind) = fields.take_string("type")?.filter(|kind| kind != "custom") {
        return unsupported("tool", &kind);
    }
    fields.require_default("allowed_callers", r#"["direct"]"#)?;
    let tool = Tool {
        name: fields.take_required("name")?,
        description: fields.take_string("description")?,
        parameters: fields.take("input_schema").map(Json::of),
        strict: fields.take_scalar("strict")? == Some(true),
    };
    fields.finish(&["cache_control", "eager_input_streaming", "input_examples"], dropped)?;
    Ok(tool)
}

fn read_content(node: Option<Node>, in_tool_result: bool, dropped: &mut DroppedFields) -> Result<Vec<Part>> {
    match node {
        None => Ok(Vec::new()),
        Some(node) if node.is_text() => Ok(vec![Part::Text(node.text()?)]),
        Some(node) => {
            node.list()?.into_iter().filter_map(|node| read_block(node, in_tool_result, dropped).transpose()).collect()
        }
    }
}

fn read_block(node: Node, in_tool_result: bool, dropped: &mut DroppedFields) -> Result<Option<Part>> {
    let mut block = node.fields()?;
    let part = match block.take_required("type")?.as_str() {
        "text" => Part::Text(block.take_required("text")?),
        "image" => Part::Image(read_image(block.take_object("source")?)?),
        "tool_use" if !in_tool_result => {
            block.require_default("caller", r#"{"type":"direct"}"#)?;
            let arguments = block.take("input").map_or(object! {}, Json::of).as_str().to_owned();
            Part::Call(ToolCall {
                id: block.take_required("id")?,
                name: block.take_required("name")?,
                arguments,
                signature: None,
            })
        }
        "tool_result" if !in_tool_result => {
            let failed = match block.take_string("status")?.as_deref() {
                None | Some("completed") => false,
                Some("failed") => true,
                Some(other) => return unsupported("tool status", other),
            };
            Part::Result(ToolResult {
                call_id: block.take_required("tool_use_id")?,
                name: String::new(),
                content: read_content(block.take("content"), true, dropped)?,
                is_error: block.take_scalar("is_error")? == Some(true) || failed,
            })
        }
        "thinking" if !block.has("signature") => {
            dropped.add("thinking");
            return Ok(None);
        }
        kind @ ("thinking" | "redacted_thinking") => return dropped.drop_signed_reasoning(kind).map(|()| None),
        other => return unsupported("content", other),
    };
    block.skip(&["parsed_output"]);
    block.finish(&["cache_control", "citations"], dropped)?;
    Ok(Some(part))
}

fn read_image(mut source: Fields) -> Result<Image> {
    match source.take_required("type")?.as_str() {
        "base64" => {
            Ok(Image::Inline { media_type: source.take_required("media_type")?, base64: source.take_required("data")? })
        }
        "url" => Ok(Image::Url { url: source.take_required("url")?, media_type: None }),
        other => unsupported("image source", other),
    }
}
