//! Behaviour that is checked on every API, streamed and unstreamed.

mod failures;
mod queueing;
mod repeats;
mod spending;

use serde_json::{Value, json};
use tidegate_sim::Api;

use crate::client::{TestRequest, TestResponse, post};
use crate::mock::Script;

const ANSWER: &str = "Oslo.";
/// Two providers for each vendor. Those whose names end in 2 have a configured API key.
const PROVIDERS: &str = "
    [profiles.standard]\njitter = 0
    [providers.openai]\nkind = 'openai'\nbase_url = 'http://first'
    [providers.anthropic]\nkind = 'anthropic'\nbase_url = 'http://first'
    [providers.gemini]\nkind = 'gemini'\nbase_url = 'http://first'
    [providers.openai2]\nkind = 'openai'\nbase_url = 'http://second'\napi_key_env = 'KEY'
    [providers.anthropic2]\nkind = 'anthropic'\nbase_url = 'http://second'\napi_key_env = 'KEY'
    [providers.gemini2]\nkind = 'gemini'\nbase_url = 'http://second'\napi_key_env = 'KEY'
";

#[derive(Clone, Copy, Debug)]
struct ApiVariant {
    api: Api,
    streamed: bool,
}

/// The variants that generate text. Each is printed as it starts, to show which one a test failed on.
fn text_variants() -> impl Iterator<Item = ApiVariant> {
    let apis = [Api::Chat, Api::Responses, Api::Messages, Api::Gemini];
    apis.into_iter()
        .flat_map(|api| [false, true].map(|streamed| ApiVariant { api, streamed }))
        .inspect(|way| println!("{way:?}"))
}

fn variants() -> impl Iterator<Item = ApiVariant> {
    text_variants()
        .chain([ApiVariant { api: Api::Embeddings, streamed: false }].into_iter().inspect(|way| println!("{way:?}")))
}

fn events(data: &[Value]) -> String {
    let event = |data: &Value| {
        data["type"].as_str().map_or(String::new(), |name| format!("event: {name}\n")) + &format!("data: {data}\n\n")
    };
    data.iter().map(event).collect()
}

impl ApiVariant {
    fn provider(self) -> &'static str {
        match self.api {
            Api::Messages => "anthropic",
            Api::Gemini => "gemini",
            _ => "openai",
        }
    }

    fn limited(self, limits: &str) -> String {
        format!("{PROVIDERS}[[providers.{}.limits]]\n{limits}\n", self.provider())
    }

    /// The route `smart`, over the model `m` at each of `providers`.
    fn route(providers: &[&str]) -> String {
        format!(
            "{PROVIDERS}[routes.smart]\ntargets = {:?}\n",
            providers.iter().map(|name| format!("{name}/m")).collect::<Vec<_>>()
        )
    }

    /// A request with an output cap of 1,000 tokens.
    fn ask_model(self, model: &str, text: &str) -> TestRequest {
        let (messages, stream) = (json!([{"role": "user", "content": text}]), self.streamed);
        let action = if stream { "streamGenerateContent?alt=sse" } else { "generateContent" };
        let (path, body) = match self.api {
            Api::Chat => (
                "/v1/chat/completions",
                json!({"model": model, "messages": messages, "max_tokens": 1000, "stream": stream}),
            ),
            Api::Responses => (
                "/v1/responses",
                json!({"model": model, "input": messages, "max_output_tokens": 1000, "stream": stream}),
            ),
            Api::Embeddings => ("/v1/embeddings", json!({"model": model, "input": text})),
            Api::Messages => {
                ("/v1/messages", json!({"model": model, "messages": messages, "max_tokens": 1000, "stream": stream}))
            }
            Api::Gemini => (
                &*format!("/v1beta/models/{model}:{action}"),
                json!({"contents": [{"role": "user", "parts": [{"text": text}]}], "generationConfig": {"maxOutputTokens": 1000}}),
            ),
        };
        self.with_key(post(path, body.to_string()).without("authorization"), "sk-callers-own")
    }

    fn ask(self, text: &str) -> TestRequest {
        self.ask_model("m", text)
    }

    /// Sets `key` in the header that this API's SDK uses.
    fn with_key(self, ask: TestRequest, key: &str) -> TestRequest {
        match self.api {
            Api::Messages => ask.header("x-api-key", key),
            Api::Gemini => ask.header("x-goog-api-key", key),
            _ => ask.key(key),
        }
    }

    fn whole(self, input: u64, output: u64) -> Value {
        let usage = json!({"input_tokens": input, "output_tokens": output});
        match self.api {
            Api::Chat => json!({
                "choices": [{"index": 0, "message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": input, "completion_tokens": output},
            }),
            Api::Responses => json!({
                "status": "completed", "usage": usage,
                "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}],
            }),
            Api::Embeddings => {
                json!({"data": [{"index": 0, "embedding": [0.6, 0.8]}], "usage": {"prompt_tokens": input}})
            }
            Api::Messages => json!({
                "type": "message", "content": [{"type": "text", "text": ANSWER}], "stop_reason": "end_turn", "usage": usage,
            }),
            Api::Gemini => json!({
                "candidates": [{"content": {"role": "model", "parts": [{"text": ANSWER}]}, "finishReason": "STOP"}],
                "usageMetadata": {"promptTokenCount": input, "candidatesTokenCount": output},
            }),
        }
    }

    /// A stream in two parts: the events up to and including the content, and the remaining events.
    fn stream_halves(self, input: u64, output: u64) -> [String; 2] {
        let whole = self.whole(input, output);
        match self.api {
            Api::Chat | Api::Embeddings => [
                events(&[json!({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ANSWER}}]})]),
                events(&[
                    json!({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}),
                    json!({"choices": [], "usage": whole["usage"]}),
                ]) + "data: [DONE]\n\n",
            ],
            Api::Responses => [
                events(&[
                    json!({"type": "response.created"}),
                    json!({"type": "response.output_text.delta", "delta": ANSWER}),
                ]),
                events(&[json!({"type": "response.completed", "response": whole})]),
            ],
            Api::Messages => [
                events(&[
                    json!({"type": "message_start", "message": {"usage": {"input_tokens": input, "output_tokens": 1}}}),
                    json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
                    json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": ANSWER}}),
                ]),
                events(&[
                    json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": output}}),
                    json!({"type": "message_stop"}),
                ]),
            ],
            Api::Gemini => [
                events(&[json!({"candidates": [{"content": whole["candidates"][0]["content"]}]})]),
                events(&[json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": whole["usageMetadata"]})]),
            ],
        }
    }

    /// An answer that ends after `seconds`. A stream's content comes at once.
    fn answer_using(self, input: u64, output: u64, seconds: f64) -> Script {
        if self.streamed {
            let [content, ending] = self.stream_halves(input, output);
            Script::stream().send(content).wait(seconds).send(ending)
        } else {
            Script::status(200, &self.whole(input, output).to_string()).after(seconds)
        }
    }

    fn answer(self, seconds: f64) -> Script {
        self.answer_using(10, 5, seconds)
    }

    /// Whether `got` is an error in the format that this API's SDK parses.
    fn is_sdk_readable_error(self, got: &TestResponse) -> bool {
        let body = got.json();
        let in_shape = match self.api {
            Api::Messages => body["type"] == "error" && body["error"]["type"].is_string(),
            Api::Gemini => body["error"]["code"] == got.status && body["error"]["status"].is_string(),
            _ => body["error"]["type"].is_string(),
        };
        in_shape && body["error"]["message"].is_string()
    }
}
