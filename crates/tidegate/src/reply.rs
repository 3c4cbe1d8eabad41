//! A model's reply, and the events that stream it.

use std::time::Duration;

use http::HeaderMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidegate_engine::Receipt;
use tidegate_wire::direct;
pub use tidegate_wire::neutral::{Stop, Tokens as Usage};

use crate::{Message, ToolCall};

/// One piece of an answer.
#[derive(Clone, Debug)]
pub enum Event {
    /// More text.
    Text(String),
    /// A complete tool call. Tool calls are held back until the answer is complete, so a broken stream yields none.
    ToolCall(ToolCall),
    /// The last event, with the usage and the complete reply.
    End(Box<Reply>),
}

/// A complete answer. Serializing it omits the headers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reply {
    /// The full text.
    pub text: String,
    /// The tool calls that the model requested.
    pub tool_calls: Vec<ToolCall>,
    /// Why the model stopped.
    pub stop: Stop,
    /// Token counts, or `None` if the provider reported none.
    pub usage: Option<Usage>,
    /// The cost in US dollars, including failed attempts. `None` if the answer cost nothing, such as a cache hit.
    pub cost: Option<f64>,
    /// Whether `cost` is a conservative estimate, because the usage or the price was unknown.
    #[serde(default)]
    pub cost_is_estimated: bool,
    /// The assistant message to append to the conversation. It includes any signed reasoning that the provider requires
    /// on the next call.
    pub message: Message,
    /// The model, as the provider names it.
    pub model: String,
    /// The target that answered, as `provider/model`, or `cache` for a cached answer.
    pub served_by: String,
    /// How many times the call was sent.
    pub attempts: u32,
    /// How long the call waited for rate limits and between attempts.
    pub queued: Duration,
    /// Request fields that were dropped because the provider does not support them.
    pub dropped: Vec<String>,
    /// The provider's headers, and Tidegate's `x-tidegate-` ones.
    #[serde(skip)]
    pub headers: HeaderMap,
}

impl Reply {
    pub(crate) fn new(
        parsed: direct::Reply,
        headers: HeaderMap,
        mut dropped: Vec<String>,
        charge: Option<tidegate_policy::Charge>,
    ) -> Reply {
        let receipt = Receipt::of(&headers);
        dropped.extend(receipt.dropped.iter().map(|field| field.to_string()));
        let tool_calls =
            parsed.calls.into_iter().map(|call| ToolCall { id: call.id, name: call.name, arguments: call.arguments });
        let message = RawValue::from_string(parsed.message.as_str().to_owned()).expect("it was written as JSON");
        Reply {
            text: parsed.text,
            tool_calls: tool_calls.collect(),
            stop: parsed.stop,
            usage: parsed.tokens,
            cost: charge.map(|charge| charge.usd),
            cost_is_estimated: charge.is_some_and(|charge| charge.is_estimated()),
            message: Message(message),
            model: parsed.model,
            served_by: receipt.served_by.to_owned(),
            attempts: receipt.attempts,
            queued: Duration::from_secs_f64(receipt.queued),
            dropped,
            headers,
        }
    }
}
