//! The simulated provider's answers, streamed and unstreamed.

use serde_json::{Value, json};

use crate::Api;
use crate::api::SimRequest;
use crate::cache::CacheUse;

const WORD: &str = "ok. ";
const TOOL_ARGUMENTS: [&str; 2] = [r#"{"query":"#, r#""tide"}"#];
const STREAM_CHUNKS: u64 = 4;

/// A stream's opening, content and closing events.
type StreamEvents = (Vec<Value>, Vec<Value>, Vec<Value>);

pub(crate) struct Answer<'a> {
    pub request: &'a SimRequest,
    pub output_tokens: u64,
    pub cache_use: Option<CacheUse>,
}

/// Formats one server-sent event. For Anthropic and the Responses API, the event is named after `data["type"]`.
pub(crate) fn event(data: &Value) -> String {
    data["type"].as_str().map_or(String::new(), |name| format!("event: {name}\n")) + &format!("data: {data}\n\n")
}

impl Answer<'_> {
    fn chunks(&self) -> Vec<String> {
        if self.request.tool.is_some() {
            return TOOL_ARGUMENTS.map(str::to_owned).into();
        }
        let words_before = |index| (self.output_tokens * index / STREAM_CHUNKS) as usize;
        let chunk = |index| WORD.repeat(words_before(index + 1) - words_before(index));
        (0..STREAM_CHUNKS).map(chunk).filter(|chunk| !chunk.is_empty()).collect()
    }

    fn usage(&self) -> Value {
        let (input, output) = (self.request.prompt.tokens, self.output_tokens);
        let total = input + output;
        let mut usage = match self.request.api {
            Api::Chat | Api::Embeddings => {
                json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": total})
            }
            Api::Responses => json!({
                "input_tokens": input, "output_tokens": output, "total_tokens": total,
                "input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0},
            }),
            Api::Messages => json!({"input_tokens": input, "output_tokens": output}),
            Api::Gemini => json!({"promptTokenCount": input, "candidatesTokenCount": output, "totalTokenCount": total}),
        };
        let Some(CacheUse { read, written }) = self.cache_use else { return usage };
        let details = json!({"cached_tokens": read, "cache_write_tokens": written});
        match self.request.api {
            Api::Chat => usage["prompt_tokens_details"] = details,
            Api::Responses => usage["input_tokens_details"] = details,
            Api::Messages => {
                usage["input_tokens"] = json!(input - read - written);
                usage["cache_read_input_tokens"] = json!(read);
                usage["cache_creation_input_tokens"] = json!(written);
            }
            Api::Gemini if read > 0 => usage["cachedContentTokenCount"] = json!(read),
            Api::Gemini | Api::Embeddings => {}
        }
        usage
    }

    pub fn unstreamed(&self) -> Value {
        let (model, tool, usage) = (&self.request.model, self.request.tool.as_deref(), self.usage());
        let text = WORD.repeat(self.output_tokens as usize);
        let (arguments, input) = (TOOL_ARGUMENTS.concat(), json!({"query": "tide"}));
        match self.request.api {
            Api::Chat => {
                let call = |name| json!({"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}});
                let (message, reason) = match tool {
                    Some(name) => {
                        (json!({"role": "assistant", "content": null, "tool_calls": [call(name)]}), "tool_calls")
                    }
                    None => (json!({"role": "assistant", "content": text}), "stop"),
                };
                let choice = json!({"index": 0, "message": message, "finish_reason": reason});
                json!({"id": "chatcmpl-sim", "object": "chat.completion", "created": 1, "model": model, "choices": [choice], "usage": usage})
            }
            Api::Responses => {
                let item = match tool {
                    Some(name) => {
                        json!({"type": "function_call", "id": "item_1", "call_id": "call_1", "name": name, "arguments": arguments})
                    }
                    None => json!({
                        "type": "message", "id": "item_1", "role": "assistant", "status": "completed",
                        "content": [{"type": "output_text", "text": text, "annotations": []}],
                    }),
                };
                json!({"id": "resp_sim", "object": "response", "created_at": 1, "model": model, "status": "completed", "output": [item], "usage": usage})
            }
            Api::Embeddings => {
                let vector = |index| json!({"object": "embedding", "index": index, "embedding": [0.6, 0.8]});
                json!({"object": "list", "model": model, "data": (0..self.request.texts_to_embed).map(vector).collect::<Value>(), "usage": usage})
            }
            Api::Messages => {
                let (block, reason) = match tool {
                    Some(name) => {
                        (json!({"type": "tool_use", "id": "toolu_1", "name": name, "input": input}), "tool_use")
                    }
                    None => (json!({"type": "text", "text": text}), "end_turn"),
                };
                json!({
                    "id": "msg_sim", "type": "message", "role": "assistant", "model": model, "content": [block],
                    "stop_reason": reason, "stop_sequence": null, "usage": usage,
                })
            }
            Api::Gemini => {
                let part =
                    tool.map_or(json!({"text": text}), |name| json!({"functionCall": {"name": name, "args": input}}));
                let candidate =
                    json!({"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": "STOP"});
                json!({"candidates": [candidate], "usageMetadata": usage})
            }
        }
    }

    /// The streamed answer, one string per write: the opening events, each content event, then the closing events.
    pub fn stream(&self) -> Vec<String> {
        let (opening, content, closing) = match self.request.api {
            Api::Chat | Api::Embeddings => self.chat_events(),
            Api::Responses => self.response_events(),
            Api::Messages => self.message_events(),
            Api::Gemini => self.gemini_events(),
        };
        let join = |events: Vec<Value>| events.iter().map(event).collect::<String>();
        let done = if self.request.api == Api::Chat { "data: [DONE]\n\n" } else { "" };
        [join(opening)].into_iter().chain(content.iter().map(event)).chain([join(closing) + done]).collect()
    }

    fn chat_events(&self) -> StreamEvents {
        let chunk = |choices: Value| json!({"id": "chatcmpl-sim", "object": "chat.completion.chunk", "created": 1, "model": self.request.model, "choices": choices});
        let delta =
            |delta: Value, reason: &Value| chunk(json!([{"index": 0, "delta": delta, "finish_reason": reason}]));
        let piece = |(index, text): (usize, String)| {
            let content = match &self.request.tool {
                Some(name) if index == 0 => {
                    json!({"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": {"name": name, "arguments": text}}]})
                }
                Some(_) => json!({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}),
                None => json!({"content": text}),
            };
            delta(content, &Value::Null)
        };
        let mut closing = vec![delta(json!({}), &self.unstreamed()["choices"][0]["finish_reason"])];
        if self.request.wants_stream_usage {
            closing.push(chunk(json!([])));
            closing[1]["usage"] = self.usage();
        }
        let opening = delta(json!({"role": "assistant", "content": ""}), &Value::Null);
        (vec![opening], self.chunks().into_iter().enumerate().map(piece).collect(), closing)
    }

    fn response_events(&self) -> StreamEvents {
        let completed = self.unstreamed();
        let (mut started, mut item) = (completed.clone(), completed["output"][0].clone());
        (started["status"], started["output"], started["usage"]) = (json!("in_progress"), json!([]), Value::Null);
        let item_event = |kind: &str, field: &str, value: Value| json!({"type": format!("response.{kind}"), "item_id": "item_1", "output_index": 0, "content_index": 0, field: value});
        let (streamed_field, empty, delta_type) = match self.request.tool {
            Some(_) => ("arguments", json!(""), "function_call_arguments.delta"),
            None => ("content", json!([]), "output_text.delta"),
        };
        item[streamed_field] = empty;
        let created = json!({"type": "response.created", "response": started});
        let mut opening = vec![created, item_event("output_item.added", "item", item)];
        if self.request.tool.is_none() {
            let part = json!({"type": "output_text", "text": "", "annotations": []});
            opening.push(item_event("content_part.added", "part", part));
        }
        let content = self.chunks().into_iter().map(|text| item_event(delta_type, "delta", json!(text))).collect();
        let done = item_event("output_item.done", "item", completed["output"][0].clone());
        (opening, content, vec![done, json!({"type": "response.completed", "response": completed})])
    }

    fn message_events(&self) -> StreamEvents {
        let mut message = self.unstreamed();
        let (mut block, reason) = (message["content"][0].take(), message["stop_reason"].take());
        (message["content"], message["usage"]["output_tokens"]) = (json!([]), json!(1));
        let (streamed_field, empty, delta, field) = match self.request.tool {
            Some(_) => ("input", json!({}), "input_json_delta", "partial_json"),
            None => ("text", json!(""), "text_delta", "text"),
        };
        block[streamed_field] = empty;
        let piece = |text| json!({"type": "content_block_delta", "index": 0, "delta": {"type": delta, field: text}});
        let opening = vec![
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_start", "index": 0, "content_block": block}),
            json!({"type": "ping"}),
        ];
        let stop = json!({"stop_reason": reason, "stop_sequence": null});
        let closing = vec![
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": stop, "usage": {"output_tokens": self.output_tokens}}),
            json!({"type": "message_stop"}),
        ];
        (opening, self.chunks().into_iter().map(piece).collect(), closing)
    }

    fn gemini_events(&self) -> StreamEvents {
        let chunk = |part: Value| json!({"candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}}]});
        let mut last = self.unstreamed();
        let part = std::mem::replace(&mut last["candidates"][0]["content"]["parts"][0], json!({"text": ""}));
        let content = match self.request.tool {
            Some(_) => vec![chunk(part)],
            None => self.chunks().into_iter().map(|text| chunk(json!({"text": text}))).collect(),
        };
        (Vec::new(), content, vec![last])
    }
}
