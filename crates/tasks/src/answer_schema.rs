//! Validates the answers to questions.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Json;

const MAX_LISTED_FAULTS: usize = 5;

/// A JSON Schema. It is in the journal, so that an answer can be checked while no worker is running.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AnswerSchema(Arc<Value>);

impl AnswerSchema {
    pub fn new(schema: Value) -> AnswerSchema {
        AnswerSchema(schema.into())
    }

    /// Whether it takes true and false, and nothing else.
    pub fn is_boolean(&self) -> bool {
        *self.0 == json!({"type": "boolean"})
    }

    /// Validates an answer. `Err` says what is wrong with it.
    pub fn check(&self, answer: &Json) -> Result<(), String> {
        if self.is_boolean() {
            let is_boolean = matches!(answer.as_str(), "true" | "false");
            return if is_boolean { Ok(()) } else { Err("this question takes true or false".into()) };
        }
        // Relax the time formats, since Python's types accept times with no zone and other notations for durations.
        let options = jsonschema::options()
            .should_validate_formats(true)
            .with_format("date-time", |text| {
                text.parse::<jiff::Timestamp>().is_ok() || text.parse::<jiff::civil::DateTime>().is_ok()
            })
            .with_format("time", |_| true)
            .with_format("duration", |_| true);
        // If the answer cannot be validated here, accept it. The question is asked again if the task's code cannot
        // decode it.
        let (Ok(validator), Ok(answer)) = (options.build(&self.0), answer.read::<Value>()) else { return Ok(()) };
        let describe = |fault: jsonschema::ValidationError| match fault.instance_path().as_str() {
            "" => fault.masked_with("the answer").to_string(),
            path => fault.masked_with(path).to_string(),
        };
        let faults: Vec<String> = validator.iter_errors(&answer).take(MAX_LISTED_FAULTS).map(describe).collect();
        if faults.is_empty() { Ok(()) } else { Err(faults.join("; ")) }
    }
}
