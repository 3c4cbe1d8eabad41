use base64::prelude::{BASE64_STANDARD, Engine};

use crate::apis::DroppedFields;
use crate::apis::messages::read_effort;
use crate::json::{Fields, Json, Node, Result, refuse, unsupported};
use crate::neutral::{
    Conversation, Effort, Format, Media, PDF, Part, Role, Text, Tool, ToolCall, ToolChoice, ToolResult,
};

const DROPPABLE: &[&str] =
    &["additionalModelResponseFieldPaths", "performanceConfig", "projectIdentifier", "requestMetadata", "serviceTier"];

pub fn read(mut request: Fields, dropped: &mut DroppedFields) -> Result<Conversation> {
    request.skip(&["model", "stream"]);
    let (mut inference, mut output) = (request.take_object("inferenceConfig")?, request.take_object("outputConfig")?);
    let mut native = request.take_object("additionalModelRequestFields")?;
    let native_effort = native.take_string("reasoning_effort")?.and_then(|effort| Effort::named(&effort));
    let mut conversation = Conversation {
        format: read_format(output.take("textFormat"))?,
        stop_sequences: inference.take_strings("stopSequences")?,
        temperature: inference.take_scalar("temperature")?,
        top_p: inference.take_scalar("topP")?,
        max_output: inference.take_scalar("maxTokens")?,
        effort: read_effort(&mut output, native.take_object("thinking")?)?.or(native_effort),
        wants_cache: request.objects("system").iter().any(|block| block.has("cachePoint")),
        ..Conversation::default()
    };
    inference.finish(&[], dropped)?;
    output.finish(&[], dropped)?;
    native.finish(&["anthropic_beta", "top_k"], dropped)?;
    read_tools(request.take_object("toolConfig")?, &mut conversation, dropped)?;
    conversation.push(Role::System, read_blocks(request.take_list("system")?, false, dropped)?);
    for message in request.take_list("messages")? {
        let mut message = message.fields()?;
        let role = Role::named(&message.take_required("role")?)?;
        conversation.push(role, read_blocks(message.take_list("content")?, false, dropped)?);
        message.finish(&[], dropped)?;
    }
    request.finish(DROPPABLE, dropped)?;
    Ok(conversation)
}

/// The name and value of a union's one member.
fn member(union: Node) -> Result<(String, Node)> {
    let mut members = union.fields()?.0.into_iter().filter(|(_, value)| value.raw() != "null");
    match (members.next(), members.next()) {
        (Some((name, value)), None) => Ok((name.into(), value)),
        _ => refuse("malformed body: expected an object with one field"),
    }
}

fn read_format(node: Option<Node>) -> Result<Format> {
    let Some(format) = node.map(Node::fields).transpose()? else { return Ok(Format::Text) };
    // The schema is a string that holds JSON.
    let text = format.at(&["structure", "jsonSchema", "schema"]).map(Node::text).transpose()?;
    let Some(schema) = text.as_deref().and_then(Json::parse_object) else {
        return refuse("the output format has no schema");
    };
    Ok(Format::Schema { schema, strict: true })
}

fn read_tools(mut config: Fields, conversation: &mut Conversation, dropped: &mut DroppedFields) -> Result<()> {
    for tool in config.take_list("tools")? {
        let (kind, tool) = member(tool)?;
        let mut tool = tool.fields()?;
        match kind.as_str() {
            "toolSpec" => {
                conversation.tools.push(Tool {
                    name: tool.take_required("name")?,
                    description: tool.take_text("description")?,
                    parameters: tool.take_object("inputSchema")?.get("json").map(Json::of),
                    strict: tool.take_scalar("strict")? == Some(true),
                    is_deferred: false,
                });
                tool.finish(&[], dropped)?;
            }
            "systemTool" => dropped.drop_provider_tool(&tool.str_or_empty("name"))?,
            "cachePoint" => dropped.add("cachePoint"),
            other => return unsupported("tool", other),
        }
    }
    if let Some((kind, choice)) = config.take("toolChoice").map(member).transpose()? {
        conversation.tool_choice = match kind.as_str() {
            "auto" => ToolChoice::Auto,
            "any" => ToolChoice::Required,
            "tool" => ToolChoice::Named(choice.fields()?.take_required("name")?),
            other => return unsupported("tool choice", other),
        };
    }
    config.finish(&[], dropped)
}

fn read_blocks(blocks: Vec<Node>, in_tool_result: bool, dropped: &mut DroppedFields) -> Result<Vec<Part>> {
    blocks.into_iter().filter_map(|block| read_block(block, in_tool_result, dropped).transpose()).collect()
}

fn read_block(block: Node, in_tool_result: bool, dropped: &mut DroppedFields) -> Result<Option<Part>> {
    let (kind, value) = member(block)?;
    let mut fields = match kind.as_str() {
        "text" => return Ok(Some(Part::Text(Text::of(value)?))),
        "json" => return Ok(Some(Part::Text(Json::of(value).as_str().into()))),
        _ => value.fields()?,
    };
    let part = match kind.as_str() {
        "image" => Part::Media(Media::Inline {
            media_type: format!("image/{}", fields.take_required("format")?),
            base64: fields.take_object("source")?.take_required("bytes")?,
        }),
        "document" => read_document(&mut fields)?,
        // Without a guardrail, this is ordinary text.
        "guardContent" if fields.has("text") => Part::Text(fields.take_object("text")?.take_required_text("text")?),
        "citationsContent" => Part::Text(joined_text(&mut fields, "").into()),
        "toolUse" if !in_tool_result => Part::Call(ToolCall {
            id: fields.take_required("toolUseId")?,
            name: fields.take_required("name")?,
            arguments: fields.take("input").map_or(object! {}, Json::of).as_str().to_owned(),
            signature: None,
        }),
        "toolResult" if !in_tool_result => Part::Result(ToolResult {
            call_id: fields.take_required("toolUseId")?,
            name: String::new(),
            content: read_blocks(fields.take_list("content")?, true, dropped)?,
            is_error: fields.take_string("status")?.is_some_and(|status| status == "error"),
        }),
        "reasoningContent" if super::is_signed_block(&block.fields()?) => {
            return dropped.drop_signed_reasoning(&kind).map(|()| None);
        }
        "reasoningContent" | "cachePoint" => {
            dropped.add(&kind);
            return Ok(None);
        }
        other => return unsupported("content", other),
    };
    // Bedrock adds `type` to the tool calls in its replies, and callers send those back.
    fields.skip(&["type"]);
    fields.finish(&["citations", "context"], dropped)?;
    Ok(Some(part))
}

fn joined_text(parent: &mut Fields, separator: &str) -> String {
    let texts: Vec<_> = parent.objects("content").iter().map(|part| part.str_or_empty("text")).collect();
    parent.skip(&["content"]);
    texts.join(separator)
}

/// Other vendors take only a PDF as a file, so a document of text becomes text.
fn read_document(document: &mut Fields) -> Result<Part> {
    let (name, format) = (document.take_required("name")?, document.take_string("format")?.unwrap_or_default());
    let mut source = document.take_object("source")?;
    let text = match (source.take_string("bytes")?, format.as_str()) {
        (Some(base64), "pdf") => return Ok(Part::Media(Media::Inline { media_type: PDF.into(), base64 })),
        (Some(base64), "txt" | "md" | "csv" | "html") => {
            let text = BASE64_STANDARD.decode(base64).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            text.map_or_else(|| refuse("a text document is not UTF-8"), Ok)?
        }
        (Some(_), other) => return unsupported("document format", other),
        (None, _) if source.has("content") => joined_text(&mut source, "\n"),
        (None, _) => source.take_required("text")?,
    };
    Ok(Part::Text(format!("<document name={name:?}>\n{}\n</document>", text.trim_start_matches('\u{feff}')).into()))
}
