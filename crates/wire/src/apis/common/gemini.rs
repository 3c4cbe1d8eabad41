//! Rules that Gemini's `generateContent` and Interactions APIs share.

use crate::neutral::{Conversation, ToolChoice};

/// Whether `uri` names a file that only the account that uploaded it can read.
pub(crate) fn is_upload(uri: &str) -> bool {
    !uri.is_empty() && (!uri.starts_with("http") || uri.contains("generativelanguage.googleapis.com"))
}

/// Gemini also accepts URL-safe base64 without padding, which the other vendors reject.
pub(crate) fn standard_base64(data: &str) -> String {
    let mut base64 = data.replace('-', "+").replace('_', "/");
    base64.push_str(&"=".repeat(base64.len().next_multiple_of(4) - base64.len()));
    base64
}

/// Sets the tool choice. If `allowed` names any tools, the model may call only those.
pub(crate) fn set_tool_choice(conversation: &mut Conversation, choice: ToolChoice, allowed: &[String], strict: bool) {
    conversation.tool_choice = match (choice, allowed) {
        (ToolChoice::Required, [name]) => ToolChoice::Named(name.clone()),
        (choice, _) => choice,
    };
    if !allowed.is_empty() && !matches!(conversation.tool_choice, ToolChoice::Named(_)) {
        conversation.tools.retain(|tool| allowed.contains(&tool.name));
    }
    for tool in &mut conversation.tools {
        tool.strict = strict;
    }
}
