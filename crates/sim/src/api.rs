//! Parses the parts of a request that the simulated provider needs.

use serde_json::Value;

use crate::prompt::Prompt;
use crate::{PromptCache, Spec};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Responses,
    Embeddings,
    Messages,
    Gemini,
}

impl Api {
    pub(crate) fn from_path(path: &str) -> Option<Api> {
        let endings = [
            ("/chat/completions", Api::Chat),
            ("/responses", Api::Responses),
            ("/embeddings", Api::Embeddings),
            ("/messages", Api::Messages),
            // Matches both `generateContent` and `streamGenerateContent`.
            ("enerateContent", Api::Gemini),
        ];
        endings.into_iter().find(|(ending, _)| path.ends_with(ending)).map(|(_, api)| api)
    }
}

pub(crate) struct SimRequest {
    pub api: Api,
    pub model: String,
    pub prompt: Prompt,
    pub max_output_tokens: Option<u64>,
    pub streamed: bool,
    pub wants_stream_usage: bool,
    /// The tool to call: the request's first tool, unless the conversation ends with a tool result.
    pub tool: Option<String>,
    pub texts_to_embed: usize,
}

impl SimRequest {
    pub fn parse(api: Api, path: &str, body: &Value, spec: &Spec) -> SimRequest {
        let first_present =
            |pointers: &[&str]| pointers.iter().find_map(|pointer| body.pointer(pointer)).unwrap_or(&Value::Null);
        let conversation = first_present(&["/messages", "/input", "/contents"]);
        let messages = conversation.as_array().map_or(std::slice::from_ref(conversation), Vec::as_slice);
        let preamble =
            ["tools", "system", "instructions", "systemInstruction"].into_iter().filter_map(|key| body.get(key));
        let model = body["model"].as_str().unwrap_or("sim");
        // Each model has a cache of its own. Gemini's API names the model in the path.
        let cache_scope = if api == Api::Gemini { path.split(':').next() } else { Some(model) };
        let cache_scope = cache_scope.filter(|_| spec.prompt_cache != PromptCache::Off && api != Api::Embeddings);
        let mut prompt = Prompt::new(preamble.chain(messages), cache_scope, spec.chars_per_token);
        prompt.apply_mark(body);
        let tool = first_present(&["/tools/0/function/name", "/tools/0/name", "/tools/0/functionDeclarations/0/name"]);
        let is_tool_result = |last: &Value| {
            last["role"] == "tool"
                || last["type"] == "function_call_output"
                || last["content"][0]["type"] == "tool_result"
                || last["parts"][0].get("functionResponse").is_some()
        };
        let max_output = first_present(&[
            "/max_tokens",
            "/max_completion_tokens",
            "/max_output_tokens",
            "/generationConfig/maxOutputTokens",
        ]);
        SimRequest {
            api,
            model: model.to_owned(),
            prompt,
            max_output_tokens: if api == Api::Embeddings { Some(0) } else { max_output.as_u64() },
            streamed: body["stream"] == true || path.ends_with(":streamGenerateContent"),
            wants_stream_usage: body["stream_options"]["include_usage"] == true,
            tool: tool.as_str().filter(|_| !messages.last().is_some_and(is_tool_result)).map(str::to_owned),
            texts_to_embed: messages.len(),
        }
    }
}
