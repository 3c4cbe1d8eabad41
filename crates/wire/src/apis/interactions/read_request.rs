use super::{is_content, is_signed, items};
use crate::apis::DroppedFields;
use crate::apis::common::gemini::{set_tool_choice, standard_base64};
use crate::json::{Fields, Json, Node, Result, unsupported};
use crate::neutral::{
    Conversation, Effort, Format, Media, PDF, Part, Role, Text, Tool, ToolCall, ToolChoice, ToolResult,
};

const MEDIA_CONFIGS: [&str; 5] =
    ["audio_config", "image_config", "speech_config", "transcription_config", "video_config"];

pub fn read(mut request: Fields, dropped: &mut DroppedFields) -> Result<Conversation> {
    request.skip(&["model", "stream", "store"]);
    request.require_default("response_modalities", r#"["text"]"#)?;
    request.require_default("webhook_config", "{}")?;
    let mut config = request.take_object("generation_config")?;
    MEDIA_CONFIGS.iter().try_for_each(|name| config.require_default(name, "{}"))?;
    let mut conversation = Conversation {
        effort: config.take_string("thinking_level")?.and_then(|level| Effort::named(&level)),
        format: take_format(&mut request, dropped)?,
        stop_sequences: config.take_strings("stop_sequences")?,
        temperature: config.take_scalar("temperature")?,
        top_p: config.take_scalar("top_p")?,
        max_output: config.take_scalar("max_output_tokens")?,
        ..Conversation::default()
    };
    add_tools(request.take_list("tools")?, &mut conversation, dropped)?;
    conversation.push(Role::System, read_contents(request.take("system_instruction"), dropped)?);
    for item in items(request.take("input"))? {
        match item.fields() {
            Ok(step) if !is_content(&step) => add_step(step, &mut conversation, dropped)?,
            _ => conversation.push(Role::User, vec![read_content(item, dropped)?]),
        }
    }
    choose_tools(config.take("tool_choice"), &mut conversation)?;
    config.finish(&["seed", "stream_function_call_arguments", "thinking_summaries"], dropped)?;
    request.finish(&["cache_control", "labels", "safety_settings", "service_tier"], dropped)?;
    Ok(conversation)
}

fn take_format(request: &mut Fields, dropped: &mut DroppedFields) -> Result<Format> {
    let (mut mime_type, mut schema) = (request.take_string("response_mime_type")?, None);
    for node in items(request.take("response_format"))? {
        let mut format = node.fields()?;
        match format.take("type").and_then(|kind| kind.text().ok()).as_deref() {
            Some("text") => {
                (mime_type, schema) = (format.take_string("mime_type")?.or(mime_type), format.take("schema"));
                format.finish(&[], dropped)?;
            }
            Some(kind @ ("audio" | "image" | "video")) => return unsupported("response format", kind),
            // The older form is the schema itself.
            _ => schema = Some(node),
        }
    }
    match (mime_type.as_deref(), schema) {
        (None | Some("text/plain"), None) => Ok(Format::Text),
        (Some("application/json"), None) => Ok(Format::AnyJson),
        (None | Some("application/json"), Some(schema)) => {
            Ok(Format::Schema { schema: Json::of(schema), strict: true })
        }
        _ => unsupported("field", "response_format"),
    }
}

fn add_tools(tools: Vec<Node>, conversation: &mut Conversation, dropped: &mut DroppedFields) -> Result<()> {
    for tool in tools {
        let mut tool = tool.fields()?;
        match tool.take_required("type")?.as_str() {
            "function" => {
                conversation.tools.push(Tool {
                    name: tool.take_required("name")?,
                    description: tool.take_text("description")?,
                    parameters: tool.take("parameters").map(Json::of),
                    strict: false,
                    is_deferred: tool.take("defer_loading").is_some_and(Node::is_true),
                });
                tool.finish(&["short_description"], dropped)?;
            }
            kind @ "computer_use" => return unsupported("tool", kind),
            kind => dropped.drop_provider_tool(kind)?,
        }
    }
    Ok(())
}

fn choose_tools(choice: Option<Node>, conversation: &mut Conversation) -> Result<()> {
    let (mode, allowed) = match choice {
        None => return Ok(()),
        Some(mode) if mode.is_text() => (mode.text()?, Vec::new()),
        Some(choice) => {
            let mut allowed = choice.fields()?.take_object("allowed_tools")?;
            (allowed.str_or_empty("mode"), allowed.take_strings("tools")?)
        }
    };
    let choice = match mode.as_str() {
        "" | "auto" | "validated" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        other => return unsupported("tool choice", other),
    };
    set_tool_choice(conversation, choice, &allowed, mode == "validated");
    Ok(())
}

fn add_step(mut step: Fields, conversation: &mut Conversation, dropped: &mut DroppedFields) -> Result<()> {
    if is_signed(&step) {
        dropped.drop_signed_reasoning("signature")?;
    }
    step.skip(&["signature"]);
    match step.take_required("type")?.as_str() {
        "user_input" => conversation.push(Role::User, read_contents(step.take("content"), dropped)?),
        "model_output" => conversation.push(Role::Assistant, read_contents(step.take("content"), dropped)?),
        "system_input" => {
            for removed in step.take_list("removed_tools")? {
                let name = removed.fields()?.str_or_empty("name");
                conversation.tools.retain(|tool| tool.name != name);
            }
            add_tools(step.take_list("added_tools")?, conversation, dropped)?;
            conversation.push(Role::System, read_contents(step.take("content"), dropped)?);
        }
        "thought" => {}
        "function_call" => {
            let call = ToolCall {
                id: step.take_required("id")?,
                name: step.take_required("name")?,
                arguments: step.take("arguments").map_or(object! {}, Json::of).as_str().to_owned(),
                signature: None,
            };
            conversation.push(Role::Assistant, vec![Part::Call(call)]);
        }
        "function_result" => {
            let result = ToolResult {
                call_id: step.take_required("call_id")?,
                name: step.take_string("name")?.unwrap_or_default(),
                content: read_result(step.take("result"), dropped)?,
                is_error: step.take("is_error").is_some_and(Node::is_true),
            };
            conversation.push(Role::User, vec![Part::Result(result)]);
        }
        other => return unsupported("step", other),
    }
    step.finish(&["summary"], dropped)
}

/// A result is text, a list of content, or any other JSON value.
fn read_result(result: Option<Node>, dropped: &mut DroppedFields) -> Result<Vec<Part>> {
    let holds_content = |list: Vec<Node>| list.iter().flat_map(|item| item.fields()).any(|item| is_content(&item));
    match result {
        Some(value) if !value.is_text() && !value.list().is_ok_and(holds_content) => {
            Ok(vec![Part::Text(Json::of(value).as_str().into())])
        }
        content => read_contents(content, dropped),
    }
}

fn read_contents(contents: Option<Node>, dropped: &mut DroppedFields) -> Result<Vec<Part>> {
    items(contents)?.into_iter().map(|content| read_content(content, dropped)).collect()
}

fn read_content(content: Node, dropped: &mut DroppedFields) -> Result<Part> {
    if content.is_text() {
        return Text::of(content).map(Part::Text);
    }
    let mut content = content.fields()?;
    let part = match content.take_required("type")?.as_str() {
        "text" => Part::Text(content.take_required_text("text")?),
        "image" => Part::Media(take_media(&mut content, None)?),
        "document" => Part::Media(take_media(&mut content, Some(PDF))?),
        other => return unsupported("content", other),
    };
    content.finish(&["annotations", "resolution"], dropped)?;
    Ok(part)
}

fn take_media(content: &mut Fields, default_type: Option<&str>) -> Result<Media> {
    let media_type = content.take_string("mime_type")?.or(default_type.map(str::to_owned));
    let Some(data) = content.take_string("data")? else {
        return Ok(Media::Url { url: content.take_required("uri")?, media_type });
    };
    Ok(Media::Inline { media_type: media_type.unwrap_or_default(), base64: standard_base64(&data) })
}
