//! The text of a simulated agent's task, and the requests that carry it.

use bytes::Bytes;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::{Api, Fleet};

const WORDS: [&str; 12] =
    ["harbour", "ship", "the", "cargo", "of", "manifest", "berth", "and", "pilot", "checks", "a", "weight"];

pub(crate) fn random_text(rng: &mut Rng, chars: usize) -> String {
    let mut text = String::new();
    while text.len() < chars {
        text.extend([WORDS[rng.usize(..WORDS.len())], " "]);
    }
    text
}

pub(crate) struct Conversation<'a> {
    pub fleet: &'a Fleet,
    pub system: &'a str,
    /// The user's and the assistant's, in turn.
    pub messages: Vec<String>,
}

impl Conversation<'_> {
    fn is_for_caching(&self) -> bool {
        self.fleet.shared_chars > 0 || self.fleet.opening_chars > 0
    }

    /// Adds the user's next message, after the assistant's reply to the last one.
    pub fn extend(&mut self, rng: &mut Rng) {
        let mut text = String::new();
        if !self.messages.is_empty() {
            self.messages.push("Noted; the figures agree so far. ".repeat(7));
        } else if self.is_for_caching() {
            // The number makes tasks differ from their first characters.
            text = format!("{:016x} {}", rng.u64(..), random_text(rng, self.fleet.opening_chars));
        }
        let chars = (self.fleet.step_chars as f64 * (0.3 + 1.4 * rng.f64())) as usize;
        self.messages.push(text + &random_text(rng, chars));
    }

    /// The path and the body.
    pub fn request(&self) -> (&'static str, Bytes) {
        let Fleet { api, model, max_tokens, streamed, .. } = *self.fleet;
        let (path, input_field, limit_field) = match api {
            Api::Chat => ("/v1/chat/completions", "messages", "max_tokens"),
            Api::Messages => ("/v1/messages", "messages", "max_tokens"),
            Api::Responses => ("/v1/responses", "input", "max_output_tokens"),
            Api::Embeddings => ("/v1/embeddings", "input", "dimensions"),
            Api::Gemini if streamed => {
                ("/v1beta/models/sim:streamGenerateContent?alt=sse", "contents", "maxOutputTokens")
            }
            Api::Gemini => ("/v1beta/models/sim:generateContent", "contents", "maxOutputTokens"),
        };
        let message = |(role, text): (&str, &str)| match api {
            Api::Gemini => json!({"role": role, "parts": [{"text": text}]}),
            _ => json!({"role": role, "content": text}),
        };
        let marked = |text: &str| json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]);
        let turns = ["user", "assistant"].into_iter().cycle().zip(self.messages.iter().map(String::as_str));
        let mut input: Vec<Value> = turns.map(message).collect();
        if api == Api::Messages && self.is_for_caching() {
            let last = input.len() - 1;
            input[last]["content"] = marked(&self.messages[last]);
        }
        let mut body = match api {
            Api::Gemini => json!({"generationConfig": {limit_field: max_tokens}}),
            _ => json!({"model": model, limit_field: max_tokens, "stream": streamed}),
        };
        match api {
            _ if self.system.is_empty() => {}
            Api::Chat | Api::Embeddings => input.insert(0, message(("system", self.system))),
            Api::Messages => body["system"] = marked(self.system),
            Api::Responses => body["instructions"] = json!(self.system),
            Api::Gemini => body["systemInstruction"] = json!({"parts": [{"text": self.system}]}),
        }
        body[input_field] = input.into();
        (path, body.to_string().into())
    }
}
