//! The turns of a conversation, and the tool calls in them.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

/// One turn of a conversation. It is kept as JSON, so it can be stored and can hold a provider's own fields.
///
/// ```
/// let message = tidegate::Message::from(serde_json::json!({"role": "user", "content": "Hello"}));
/// assert_eq!(message.as_json(), tidegate::Message::user("Hello").as_json());
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Message(pub(crate) Box<RawValue>);

impl Message {
    /// Instructions for the model.
    pub fn system(text: impl AsRef<str>) -> Message {
        json!({"role": "system", "content": text.as_ref()}).into()
    }

    /// A message from the user.
    pub fn user(text: impl AsRef<str>) -> Message {
        json!({"role": "user", "content": text.as_ref()}).into()
    }

    /// A message from the model. For a reply that you just received, use [`Reply::message`](crate::Reply::message).
    pub fn assistant(text: impl AsRef<str>) -> Message {
        json!({"role": "assistant", "content": text.as_ref()}).into()
    }

    /// The result of a tool call.
    pub fn tool_result(call: &ToolCall, text: impl AsRef<str>) -> Message {
        json!({"role": "tool", "tool_call_id": call.id, "content": text.as_ref()}).into()
    }

    /// The message as JSON.
    pub fn as_json(&self) -> &str {
        self.0.get()
    }
}

impl From<serde_json::Value> for Message {
    fn from(message: serde_json::Value) -> Message {
        Message(to_raw_value(&message).expect("a JSON value always serialises"))
    }
}

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id that the tool's result must refer to.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments, as a JSON object.
    pub arguments: String,
}

impl ToolCall {
    /// Deserializes the arguments.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(&self.arguments)
    }
}
