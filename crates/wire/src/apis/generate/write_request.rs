use super::function_call;
use crate::apis::common::{schema, target};
use crate::apis::{DroppedFields, Translation};
use crate::json::{Json, Result, non_empty, refuse};
use crate::neutral::{Conversation, Format, Image, Part, Role, Tool, ToolChoice, ToolResult};

const MAX_STOP_SEQUENCES: usize = 5;
const IMAGES: &[&str] = &["image/jpeg", "image/png", "image/webp", "image/heic", "image/heif"];

pub fn write(conversation: &Conversation, _: &Translation, dropped: &mut DroppedFields) -> Result<Json> {
    let choice = target::tool_choice_to_send(conversation)?;
    if conversation.forbids_parallel_calls && choice.is_some_and(|choice| *choice != ToolChoice::None) {
        return refuse("the target cannot forbid parallel tool calls");
    }
    if conversation.stop_sequences.len() > MAX_STOP_SEQUENCES {
        return refuse("the target cannot take these stop sequences");
    }
    let turns = || conversation.turns.iter().filter(|turn| turn.role != Role::System);
    // After a tool result, Gemini is still in the turn that made the tool call, and requires that call's signature.
    if let Some(Part::Result(_)) = turns().next_back().and_then(|turn| turn.parts.last())
        && dropped.native_api.is_none()
    {
        return refuse("Gemini needs its own signatures on the tool calls of the current turn");
    }
    let mut contents = Vec::new();
    for turn in turns() {
        let role = if turn.role == Role::User { "user" } else { "model" };
        let is_result = |part: &Part| matches!(part, Part::Result(_));
        for group in turn.parts.chunk_by(|one, next| is_result(one) == is_result(next)) {
            contents.push(object! {"role": role, "parts": group.iter().map(part).collect::<Result<Vec<_>>>()?});
        }
    }
    let system = target::system_parts(conversation, dropped).into_iter().map(part).collect::<Result<Vec<_>>>()?;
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

fn part(part: &Part) -> Result<Json> {
    match part {
        Part::Text(text) => Ok(object! {"text": text}),
        Part::Image(source) => image(source),
        Part::Call(call) => {
            Ok(function_call(call, target::tool_input(call)?).with("thoughtSignature", &call.signature))
        }
        Part::Native(part) => Ok(part.clone()),
        Part::Result(result) => function_response(result),
    }
}

fn image(image: &Image) -> Result<Json> {
    target::check_image(image, IMAGES)?;
    match image {
        Image::Inline { media_type, base64 } => {
            Ok(object! {"inlineData": object! {"mimeType": media_type, "data": base64}})
        }
        Image::Url { url, .. } => {
            let path = url.split(['?', '#']).next().unwrap_or_default();
            let extension = path.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
            let media_type = format!("image/{}", extension.replace("jpg", "jpeg"));
            if !IMAGES.contains(&media_type.as_str()) {
                return refuse("the target needs a media type that an image's address does not show");
            }
            Ok(object! {"fileData": object! {"mimeType": media_type, "fileUri": url}})
        }
    }
}

fn function_response(result: &ToolResult) -> Result<Json> {
    let mut images = Vec::new();
    for part in &result.content {
        match part {
            Part::Image(Image::Url { .. }) => return refuse("the target takes only inline images in a tool result"),
            Part::Image(inline) => images.push(image(inline)?),
            Part::Native(part) => images.push(part.clone()),
            _ => {}
        }
    }
    let response = object! {}.with(if result.is_error { "error" } else { "output" }, result.text());
    let fields = object! {"id": result.call_id, "name": result.name, "response": response, "parts": non_empty(&images)};
    Ok(object! {"functionResponse": fields})
}
