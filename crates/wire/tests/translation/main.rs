//! Translation between dialects, through the crate's public interface.

mod agents;
mod converse;
mod inspection;
mod interactions;
mod replies;
mod requests;

use serde_json::{Value, json};
use tidegate_wire::{Api, Carried, TargetRules, TranslateError, Translated, Translation, translate};

const CALLERS: [Api; 5] = [Api::Chat, Api::Responses, Api::Messages, Api::Converse, Api::Generate];
const TARGETS: [Api; 5] = [Api::Chat, Api::Responses, Api::Messages, Api::Converse, Api::Generate];

const PLACEHOLDER: &str = "skip_thought_signature_validator";

fn directions() -> impl Iterator<Item = (Api, Api)> {
    CALLERS.into_iter().flat_map(|from| TARGETS.map(|to| (from, to))).filter(|(from, to)| from != to)
}

fn plan(from: Api, to: Api) -> Translation<'static> {
    Translation {
        from,
        to,
        model: "target",
        streamed: false,
        strict: false,
        drop_reasoning: false,
        default_max_tokens: 4096,
        max_output: None,
        rules: TargetRules::default(),
    }
}

fn bytes(value: &Value) -> Vec<u8> {
    value.to_string().into_bytes()
}

fn parse(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap()
}

fn try_translate(plan: &Translation, body: &Value) -> Result<Translated, TranslateError> {
    translate(plan, &bytes(body), &Carried::new(), 7)
}

fn translate_json(from: Api, to: Api, body: &Value) -> Translated {
    try_translate(&plan(from, to), body).unwrap_or_else(|error| panic!("{from:?} to {to:?}: {error}"))
}

/// The smallest request, with `fields` added or replaced.
fn minimal_request(api: Api, fields: Value) -> Value {
    let mut request = match api {
        Api::Responses => json!({"input": "Hi"}),
        Api::Generate => json!({"contents": [{"parts": [{"text": "Hi"}]}]}),
        Api::Converse => json!({"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}),
        _ => json!({"messages": [{"role": "user", "content": "Hi"}]}),
    };
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}
