//! Rules shared by the request writers of all dialects.

use crate::apis::DroppedFields;
use crate::json::{Json, Result, TranslateError, refuse};
use crate::neutral::{Conversation, Media, PDF, Part, Role, ToolCall, ToolChoice};

/// The media types that OpenAI and Anthropic accept.
pub(crate) const COMMON_MEDIA_TYPES: &[&str] = &["image/jpeg", "image/png", "image/gif", "image/webp", PDF];

pub(crate) fn check_media(media: &Media, media_types: &[&str]) -> Result<()> {
    match media {
        Media::Url { url, .. } if !url.starts_with("https://") && !url.starts_with("http://") => {
            refuse("the target cannot fetch the address of an image or document")
        }
        Media::Inline { media_type, .. } | Media::Url { media_type: Some(media_type), .. }
            if !media_types.contains(&media_type.as_str()) =>
        {
            refuse("the target does not take this media type")
        }
        _ => Ok(()),
    }
}

/// The tool choice to send. `None` if there are no tools, because providers then reject any choice.
pub(crate) fn tool_choice_to_send(conversation: &Conversation) -> Result<Option<&ToolChoice>> {
    match &conversation.tool_choice {
        choice if !conversation.tools.is_empty() => Ok(Some(choice)),
        ToolChoice::Auto | ToolChoice::None => Ok(None),
        _ => refuse("a tool call is required, but there are no tools"),
    }
}

pub(crate) fn tool_input(call: &ToolCall) -> Result<Json> {
    call.input().ok_or_else(|| TranslateError("a tool call's arguments are not a JSON object".into()))
}

/// Collects all system parts, for targets that accept only one system prompt, ahead of the conversation.
pub(crate) fn system_parts<'a>(conversation: &'a Conversation, dropped: &mut DroppedFields) -> Vec<&'a Part> {
    if conversation.turns.iter().skip(1).any(|turn| turn.role == Role::System) {
        dropped.add("system_position");
    }
    let turns = conversation.turns.iter().filter(|turn| turn.role == Role::System);
    turns.flat_map(|turn| &turn.parts).filter(|part| !part.is_blank()).collect()
}

/// The temperature and `top_p`, or neither if the model would reject them.
pub(crate) fn sampling(
    conversation: &Conversation,
    is_accepted: bool,
    dropped: &mut DroppedFields,
) -> (Option<f64>, Option<f64>) {
    let mut keep = |name, value: Option<f64>| {
        if value.is_some() && !is_accepted {
            dropped.add(name);
        }
        value.filter(|_| is_accepted)
    };
    (keep("temperature", conversation.temperature), keep("top_p", conversation.top_p))
}
