use crate::apis::DroppedFields;
use crate::apis::common::BILLING_HEADER;
use crate::json::{Fields, Json, Node, Result, refuse, unsupported};
use crate::neutral::{
    Conversation, Effort, Format, Media, PDF, Part, Role, Text, Tool, ToolCall, ToolChoice, ToolResult,
};

const DROPPABLE: &[&str] = &[
    "cache_control",
    "context_management",
    "diagnostics",
    "metadata",
    "service_tier",
    "speed",
    "top_k",
    "user_profile_id",
    "workspace_id",
];
/// Tools that the client runs, and whose parameters only Claude knows.
const CLIENT_TOOLS: &[&str] = &["bash_", "browser_", "computer_", "memory_", "text_editor_"];

pub fn read(mut request: Fields, dropped: &mut DroppedFields) -> Result<Conversation> {
    request.skip(&["model", "stream"]);
    request.require_default("inference_geo", r#""global""#)?;
    let mut output = request.take_object("output_config")?;
    let mut choice = request.take_object("tool_choice")?;
    let mut conversation = Conversation {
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
        effort: read_effort(&mut output, request.take_object("thinking")?)?,
        wants_cache: request.has("cache_control")
            || request.objects("system").iter().any(|block| block.has("cache_control")),
        ..Conversation::default()
    };
    conversation.is_prewarm = conversation.max_output == Some(0);
    for tool in request.take_list("tools")? {
        add_tool(tool.fields()?, &mut conversation, dropped)?;
    }
    choice.finish(&[], dropped)?;
    output.finish(&[], dropped)?;
    let mut system = read_content(request.take("system"), false, &mut conversation, dropped)?;
    if let Some(Part::Text(text)) = system.first_mut()
        && text.starts_with(BILLING_HEADER)
    {
        *text = text.decoded().split_once('\n').map_or("", |(_, rest)| rest).into();
    }
    conversation.push(Role::System, system);
    let messages = request.take_list("messages")?.into_iter().map(Node::fields).collect::<Result<Vec<_>>>()?;
    let last_user = messages.iter().rposition(|message| message.str_or_empty("role") == "user");
    for (index, mut message) in messages.into_iter().enumerate() {
        let role = Role::named(&message.take_required("role")?)?;
        let mut output = message.take_object("output_config")?;
        conversation.effort = read_effort(&mut output, Fields::default())?.or(conversation.effort);
        output.finish(&[], dropped)?;
        let is_cleared = message.take_string("clear_at")?.is_some_and(|at| at == "next_user_message");
        let parts = read_content(message.take("content"), false, &mut conversation, dropped)?;
        if !is_cleared || Some(index) > last_user {
            conversation.push(role, parts);
        }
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

pub fn read_effort(output: &mut Fields, mut thinking: Fields) -> Result<Option<Effort>> {
    let effort = output.take_string("effort")?.and_then(|effort| Effort::named(&effort));
    let budget = thinking.take_scalar("budget_tokens")?.and_then(Effort::of_budget);
    Ok(if thinking.str_or_empty("type") == "disabled" { Some(Effort::Off) } else { effort.or(budget) })
}

fn add_tool(mut fields: Fields, conversation: &mut Conversation, dropped: &mut DroppedFields) -> Result<()> {
    match fields.take_string("type")?.filter(|kind| kind != "custom") {
        Some(kind) if CLIENT_TOOLS.iter().any(|tool| kind.starts_with(tool)) => return unsupported("tool", &kind),
        Some(kind) => return dropped.drop_provider_tool(&kind),
        None => {}
    }
    let tool = Tool {
        name: fields.take_required("name")?,
        description: fields.take_text("description")?,
        parameters: fields.take("input_schema").map(Json::of),
        strict: fields.take_scalar("strict")? == Some(true),
        is_deferred: fields.take_scalar("defer_loading")? == Some(true),
    };
    if fields.take_allows_direct_calls(dropped)? {
        conversation.tools.push(tool);
    }
    fields.finish(&["cache_control", "eager_input_streaming", "input_examples"], dropped)
}

/// Reads content blocks. Those that add, load or remove a tool also change `conversation`.
fn read_content(
    node: Option<Node>,
    in_tool_result: bool,
    conversation: &mut Conversation,
    dropped: &mut DroppedFields,
) -> Result<Vec<Part>> {
    match node {
        None => Ok(Vec::new()),
        Some(node) if node.is_text() => Ok(vec![Part::Text(Text::of(node)?)]),
        Some(node) => {
            let read = |node| read_block(node, in_tool_result, conversation, dropped).transpose();
            node.list()?.into_iter().filter_map(read).collect()
        }
    }
}

fn load_tool(name: String, conversation: &mut Conversation) -> Part {
    let text = format!("The tool `{name}` is now available.");
    conversation.loaded_tools.push(name);
    Part::Text(text.into())
}

fn read_block(
    node: Node,
    in_tool_result: bool,
    conversation: &mut Conversation,
    dropped: &mut DroppedFields,
) -> Result<Option<Part>> {
    let mut block = node.fields()?;
    let part = match block.take_required("type")?.as_str() {
        "text" => Part::Text(block.take_required_text("text")?),
        "image" => read_source(block.take_object("source")?, None)?,
        "document" => read_source(block.take_object("source")?, Some(PDF))?,
        "tool_reference" => load_tool(block.take_required("tool_name")?, conversation),
        "tool_addition" => {
            let mut tool = block.take_object("tool")?;
            if tool.has("definition") {
                tool = tool.take_object("definition")?;
                add_tool(tool.clone(), conversation, dropped)?;
            }
            load_tool(tool.take_required("name")?, conversation)
        }
        "tool_removal" => {
            let name = block.take_object("tool")?.take_required("name")?;
            Part::Text(format!("The tool `{name}` is no longer available. Do not call it.").into())
        }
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
                content: read_content(block.take("content"), true, conversation, dropped)?,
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
    block.finish(&["cache_control", "citations", "context", "title"], dropped)?;
    Ok(Some(part))
}

/// Reads an image or a document. `url_type` is the media type of one that is given by its address.
fn read_source(mut source: Fields, url_type: Option<&str>) -> Result<Part> {
    Ok(match source.take_required("type")?.as_str() {
        "base64" => Part::Media(Media::Inline {
            media_type: source.take_required("media_type")?,
            base64: source.take_required("data")?,
        }),
        "url" => Part::Media(Media::Url { url: source.take_required("url")?, media_type: url_type.map(str::to_owned) }),
        "text" => Part::Text(source.take_required_text("data")?),
        other => return unsupported("source", other),
    })
}
