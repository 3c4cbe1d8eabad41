//! Why a request failed, as the errors file and the closing summary give it.

use std::fmt;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use tidegate_policy::Class;
use tidegate_tasks::Json;
use tidegate_wire::batch_api::BatchError;

use super::input::CustomId;
use super::output::Response;
use crate::text::sanitize;

const MAX_MESSAGES_SHOWN: usize = 10;

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub code: String,
    pub message: String,
    /// The provider's reply, if it sent one.
    pub response: Option<Response>,
}

impl Failure {
    pub fn new(code: &str, message: impl Into<String>) -> Failure {
        Failure { code: code.into(), message: message.into(), response: None }
    }

    pub fn of_class(class: Class, message: &str, response: Option<Response>) -> Failure {
        Failure { response, ..Failure::new(if class == Class::Budget { "budget" } else { "failed" }, message) }
    }
}

/// An error's body as JSON. Other text, such as a proxy's page of HTML, becomes a string.
pub fn error_body(text: &str) -> Json {
    let compact = serde_json::from_str(text).unwrap_or_else(|_| serde_json::Value::from(text));
    Json::of(&compact).unwrap_or_default()
}

impl From<&BatchError> for Failure {
    fn from(error: &BatchError) -> Failure {
        let response = error.reply.as_ref().map(|reply| Response {
            status_code: reply.status,
            request_id: reply.request_id.clone(),
            body: error_body(&reply.body),
        });
        Failure::of_class(error.class, &error.message, response)
    }
}

/// The first few different messages, each with the first request that got it and the number of others that did.
#[derive(Default)]
pub struct FailureSummary(IndexMap<String, (String, u64)>);

impl FailureSummary {
    pub fn add(&mut self, custom_id: &CustomId, message: &str) {
        if let Some((_, others)) = self.0.get_mut(message) {
            *others += 1;
        } else if self.0.len() < MAX_MESSAGES_SHOWN {
            self.0.insert(message.into(), (custom_id.to_string(), 0));
        }
    }
}

impl fmt::Display for FailureSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|(message, (first, others))| {
            let others = if *others > 0 { format!(" and {others} more") } else { String::new() };
            writeln!(f, "{}{others}: {}", sanitize(first), sanitize(message))
        })
    }
}
