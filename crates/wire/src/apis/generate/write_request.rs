use super::function_call;
use crate::apis::common::{schema, target};
use crate::apis::{DroppedFields, Translation};
use crate::json::{Json, Result, non_empty, refuse};
use crate::neutral::{Conversation, Format, Media, PDF, Part, Role, Tool, ToolChoice, ToolResult};

const MAX_STOP_SEQUENCES: usize = 5;
const MEDIA_TYPES: &[&str] = &["image/jpeg", "image/png", "image/webp", "image/heic", "image/heif", PDF];

pub fn check_stop_sequences(sequences: &[String], _: &Translation) -> Result<()> {
    if sequences.len() > MAX_STOP_SEQUENCES { refuse("the target cannot take these stop sequences") } else { Ok(()) }
}

pub fn write(conversation: &Conversation, _: &Translation, dropped: &mut DroppedFields) -> Result<Json> {
    let choice = target::tool_choice_to_send(conversation)?;
    if conversation.forbids_parallel_calls && choice.is_some_and(|choice| *choice != ToolChoice::None) {
        return refuse("the target cannot forbid parallel tool calls");
    }
    let mut contents = Vec::new();
    for turn in conversation.turns.iter().filter(|turn| turn.role != Role::System) {
        let role = if turn.role == Role::User { "user" } else { "model" };
        let is_result = |part: &Part| matches!(part, Part::Result(_));
        for group in turn.parts.chunk_by(|one, next| is_result(one) == is_result(next)) {
            contents.push(object! {"role": role, "parts": parts(group)?});
        }
    }
    let system = parts(target::system_parts(conversation, dropped))?;
    let tools = conversation.tools.iter().map(|tool| declaration(tool, dropped)).collect::<Result<Vec<_>>>()?;
    let calling = choice.and_then(|choice| match choice {
        ToolChoice::Auto => None,
        ToolChoice::None => Some(object! {"mode": "NONE"}),
        ToolChoice::Required => Some(object! {"mode": "ANY"}),
        ToolChoice::Named(name) => Some(object! {"mode": "ANY", "allowedFunctionNames": [name]}),
    });
    let format = &conversation.format;
    let config = object! {
        "maxOutputTokens": conversation.max_output,
        "temperature": conversation.temperature,
        "topP": conversation.top_p,
        "thinkingConfig": conversation.effort.map(|effort| object! {"thinkingLevel": effort.name().to_ascii_uppercase()}),
        "stopSequences": non_empty(&conversation.stop_sequences),
        "responseMimeType": (*format != Format::Text).then_some("application/json"),
        "responseJsonSchema": if let Format::Schema { schema, .. } = format { Some(schema) } else { None },
    };
    Ok(object! {
        "systemInstruction": non_empty(&system).map(|parts| object! {"parts": parts}),
        "contents": contents,
        "tools": non_empty(&tools).map(|tools| [object! {"functionDeclarations": tools}]),
        "toolConfig": calling.map(|calling| object! {"functionCallingConfig": calling}),
        "generationConfig": config,
    })
}

fn declaration(tool: &Tool, dropped: &mut DroppedFields) -> Result<Json> {
    if tool.strict {
        dropped.add("strict");
    }
    Ok(object! {"name": tool.name, "description": tool.description, "parametersJsonSchema": schema::parameters(tool)?})
}

fn parts<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Result<Vec<Json>> {
    let convert = |part: &Part| {
        Ok(Some(match part {
            Part::Text(text) => object! {"text": text},
            Part::Media(source) => media(source)?,
            Part::Call(call) => {
                function_call(call, target::tool_input(call)?).with("thoughtSignature", &call.signature)
            }
            Part::Native(part) => part.clone(),
            Part::Result(result) => function_response(result)?,
            // Gemini's reasoning is in the signatures.
            Part::Reasoning(_) => return Ok(None),
        }))
    };
    parts.into_iter().map(convert).filter_map(Result::transpose).collect()
}

fn media(media: &Media) -> Result<Json> {
    target::check_media(media, MEDIA_TYPES)?;
    match media {
        Media::Inline { media_type, base64 } => {
            Ok(object! {"inlineData": object! {"mimeType": media_type, "data": base64}})
        }
        Media::Url { url, media_type } => {
            let path = url.split(['?', '#']).next().unwrap_or_default();
            let extension = path.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
            let media_type = media_type.clone().unwrap_or(format!("image/{}", extension.replace("jpg", "jpeg")));
            if !MEDIA_TYPES.contains(&media_type.as_str()) {
                return refuse("the target needs a media type that an image's address does not show");
            }
            Ok(object! {"fileData": object! {"mimeType": media_type, "fileUri": url}})
        }
    }
}

fn function_response(result: &ToolResult) -> Result<Json> {
    let mut attachments = Vec::new();
    for part in &result.content {
        match part {
            Part::Media(Media::Url { .. }) => return refuse("the target takes only inline media in a tool result"),
            Part::Media(inline) => attachments.push(media(inline)?),
            Part::Native(part) => attachments.push(part.clone()),
            _ => {}
        }
    }
    let response = object! {}.with(if result.is_error { "error" } else { "output" }, result.text());
    let fields =
        object! {"id": result.call_id, "name": result.name, "response": response, "parts": non_empty(&attachments)};
    Ok(object! {"functionResponse": fields})
}
