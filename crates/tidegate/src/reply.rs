//! What a model answers.

use std::time::Duration;

use http::HeaderMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidegate_engine::Receipt;
use tidegate_wire::direct;
pub use tidegate_wire::neutral::{Stop, Tokens as Usage};

use crate::Message;

/// One piece of an answer.
#[derive(Clone, Debug)]
pub enum Event {
    /// More text.
    Text(String),
    /// A whole call. Calls come once the answer is known to be whole, so that none is acted on from a broken one.
    ToolCall(ToolCall),
    /// The last event, with the usage and all that came before.
    End(Box<Reply>),
}

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// What its result has to name.
    pub id: String,
    /// The tool.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl ToolCall {
    /// The arguments as a value of the program's own.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(&self.arguments)
    }
}

/// A whole answer. It is stored without its headers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reply {
    /// All its text.
    pub text: String,
    /// The tools that it asks for.
    pub tool_calls: Vec<ToolCall>,
    /// Why it ended.
    pub stop: Stop,
    /// Missing if the provider did not say.
    pub usage: Option<Usage>,
    /// In US dollars, with the attempts that failed. Missing for an answer that cost nothing, such as a cached one.
    pub cost: Option<f64>,
    /// The usage or the price was not known, and a cautious figure stands in.
    #[serde(default)]
    pub cost_is_estimated: bool,
    /// The turn to add to the conversation. It holds the signed reasoning that the provider wants back.
    pub message: Message,
    /// The model, as the provider names it.
    pub model: String,
    /// `provider/model`, or `cache`.
    pub served_by: String,
    /// How often the call was sent.
    pub attempts: u32,
    /// How long it waited for limits and between attempts.
    pub queued: Duration,
    /// The request's fields that the provider had no place for.
    pub dropped: Vec<String>,
    /// The provider's headers, and Tidegate's `x-tidegate-` ones.
    #[serde(skip)]
    pub headers: HeaderMap,
}

impl Reply {
    pub(crate) fn new(
        heard: direct::Reply,
        headers: HeaderMap,
        mut dropped: Vec<String>,
        charge: Option<tidegate_policy::Charge>,
    ) -> Reply {
        let receipt = Receipt::of(&headers);
        dropped.extend(receipt.dropped.iter().map(|field| field.to_string()));
        let calls = heard.calls.into_iter();
        Reply {
            text: heard.text,
            tool_calls: calls
                .map(|call| ToolCall { id: call.id, name: call.name, arguments: call.arguments })
                .collect(),
            stop: heard.stop,
            usage: heard.tokens,
            cost: charge.map(|charge| charge.usd),
            cost_is_estimated: charge.is_some_and(|charge| charge.is_estimated()),
            message: Message(RawValue::from_string(heard.message.as_str().to_owned()).expect("it was written as JSON")),
            model: heard.model,
            served_by: receipt.served_by.to_owned(),
            attempts: receipt.attempts,
            queued: Duration::from_secs_f64(receipt.queued),
            dropped,
            headers,
        }
    }
}
