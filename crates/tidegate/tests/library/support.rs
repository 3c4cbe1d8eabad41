use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tidegate::{Backend, BackendBuilder, Hub, Message, OpenAIBackend, RetryPolicy};
use tidegate_engine::Dial;

use crate::harness::{Rig, settings};
use crate::mock::{Mock, Script};

pub const URL: &str = "http://provider.test/v1";

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

pub fn retries_without_jitter(max_retries: u32) -> RetryPolicy {
    RetryPolicy { max_retries, jitter: Duration::ZERO, ..RetryPolicy::default() }
}

pub fn hello() -> [Message; 1] {
    [Message::user("Hello")]
}

pub async fn hub(dial: Arc<dyn Dial>, toml: &str) -> Hub {
    Hub::around(Rig::new(settings(toml), dial).await.engine)
}

/// Builds the backend with an empty environment, so that no test reads this process's variables.
pub fn built<B: Into<Backend>>(builder: BackendBuilder<B>) -> Backend {
    builder.build_in(&|_| None).unwrap().into()
}

pub fn openai(hub: &Hub) -> BackendBuilder<OpenAIBackend> {
    OpenAIBackend::builder("gpt-4o-mini").base_url(URL).api_key("sk-callers-own").hub(hub)
}

pub async fn scripted(scripts: impl Into<Vec<Script>>, policy: RetryPolicy) -> (Mock, Backend) {
    let mock = Mock::playing(scripts);
    let llm = built(openai(&hub(mock.dial(), "").await).retry(policy));
    (mock, llm)
}

pub fn sent(mock: &Mock, index: usize) -> Value {
    serde_json::from_str(&mock.seen()[index].body).unwrap()
}

pub fn events(script: Script, events: &[Value]) -> Script {
    events.iter().fold(script, |script, event| script.send(format!("data: {event}\n\n")))
}

pub fn delta(delta: Value) -> Value {
    json!({"model": "m", "choices": [{"index": 0, "delta": delta}]})
}

/// An unfinished stream whose content so far is `text`.
pub fn saying(text: &str) -> Script {
    events(Script::stream(), &[delta(json!({"content": text}))])
}

pub fn ending(script: Script, reason: &str) -> Script {
    let last = json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]});
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}});
    events(script, &[last, usage]).send("data: [DONE]\n\n")
}

pub fn answer(text: &str) -> Script {
    ending(saying(text), "stop")
}
