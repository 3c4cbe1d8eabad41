use bytes::BytesMut;
use tidegate_policy::{Time, Usage};
use tidegate_wire::{Event, Framer, ResponseTranslator, Signal, StreamInspector, is_plain_answer};

use super::*;

const NOW: Time = Time(1_800_000_000.0);

fn translator_for(caller: Api, target: Api) -> ResponseTranslator {
    let options = if caller == Api::Chat { json!({"stream_options": {"include_usage": true}}) } else { json!({}) };
    translate_json(caller, target, &minimal_request(caller, options)).translator
}

/// 100 tokens in, 60 of them cached, and 30 out, 10 of them reasoning.
fn usage(api: Api) -> Value {
    match api {
        Api::Chat => json!({"prompt_tokens": 100, "completion_tokens": 30, "total_tokens": 130,
            "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 10}}),
        Api::Responses => json!({"input_tokens": 100, "output_tokens": 30, "total_tokens": 130,
            "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 10}}),
        Api::Messages => json!({"input_tokens": 40, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 0,
            "output_tokens": 30, "output_tokens_details": {"thinking_tokens": 10}}),
        Api::Converse => json!({"inputTokens": 40, "cacheReadInputTokens": 60, "cacheWriteInputTokens": 0,
            "outputTokens": 30, "totalTokens": 130}),
        _ => json!({"promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 20,
            "thoughtsTokenCount": 10, "totalTokenCount": 130}),
    }
}

/// A text and two calls.
fn whole(api: Api) -> Value {
    match api {
        Api::Chat => json!({"id": "r", "object": "chat.completion", "created": 1_800_000_000, "model": "real",
            "usage": usage(api),
            "choices": [{"index": 0, "logprobs": null, "finish_reason": "tool_calls", "message": {
                "role": "assistant", "content": "Hi", "refusal": null, "tool_calls": [
                    {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{\"n\":1}"}},
                    {"id": "b", "type": "function", "function": {"name": "g", "arguments": "{}"}}]}}]}),
        Api::Messages => {
            json!({"id": "r", "type": "message", "role": "assistant", "model": "real", "usage": usage(api),
            "stop_reason": "tool_use", "stop_sequence": null, "content": [
                {"type": "text", "text": "Hi"},
                {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}},
                {"type": "tool_use", "id": "b", "name": "g", "input": {}}]})
        }
        Api::Responses => json!({"id": "r", "model": "real", "status": "completed", "usage": usage(api), "output": [
            {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{\"n\":1}"},
            {"type": "function_call", "call_id": "b", "name": "g", "arguments": "{}"}]}),
        Api::Converse => json!({"usage": usage(api), "stopReason": "tool_use", "metrics": {"latencyMs": 0},
            "output": {"message": {"role": "assistant", "content": [
                {"text": "Hi"},
                {"toolUse": {"toolUseId": "a", "name": "f", "input": {"n": 1}}},
                {"toolUse": {"toolUseId": "b", "name": "g", "input": {}}}]}}}),
        _ => json!({"responseId": "r", "modelVersion": "real", "usageMetadata": usage(api),
            "candidates": [{"index": 0, "finishReason": "STOP", "content": {"role": "model", "parts": [
                {"text": "Hi"},
                {"functionCall": {"id": "a", "name": "f", "args": {"n": 1}}},
                {"functionCall": {"id": "b", "name": "g", "args": {}}}]}}]}),
    }
}

/// The same answer as a caller gets it.
fn as_received(api: Api) -> Value {
    let mut reply = whole(api);
    let parts = reply.pointer_mut("/candidates/0/content/parts").and_then(Value::as_array_mut);
    parts.into_iter().flatten().skip(1).for_each(|call| call["thoughtSignature"] = json!(PLACEHOLDER));
    reply
}

/// The same answer as a stream. The chat calls interleave.
fn chunks(api: Api) -> Vec<Value> {
    let delta = |delta| json!({"id": "r", "model": "real", "choices": [{"index": 0, "delta": delta}]});
    let call = |call| delta(json!({"tool_calls": [call]}));
    let open = |index, block| json!({"type": "content_block_start", "index": index, "content_block": block});
    let extend = |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let close = |index| json!({"type": "content_block_stop", "index": index});
    match api {
        Api::Chat => vec![
            delta(json!({"content": "Hi"})),
            call(json!({"index": 0, "id": "a", "function": {"name": "f", "arguments": "{\"n\""}})),
            call(json!({"index": 1, "id": "b", "function": {"name": "g", "arguments": "{"}})),
            call(json!({"index": 0, "function": {"arguments": ":1}"}})),
            call(json!({"index": 1, "function": {"arguments": "}"}})),
            json!({"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}),
            json!({"choices": [], "usage": usage(api)}),
        ],
        Api::Messages => vec![
            json!({"type": "message_start", "message": {"id": "r", "model": "real", "usage": usage(api)}}),
            open(0, json!({"type": "text", "text": ""})),
            extend(0, json!({"type": "text_delta", "text": "Hi"})),
            close(0),
            open(1, json!({"type": "tool_use", "id": "a", "name": "f", "input": {}})),
            extend(1, json!({"type": "input_json_delta", "partial_json": "{\"n\":1}"})),
            close(1),
            open(2, json!({"type": "tool_use", "id": "b", "name": "g", "input": {}})),
            close(2),
            json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 30}}),
            json!({"type": "message_stop"}),
        ],
        Api::Responses => {
            let item = |kind: &str, index: usize| json!({"type": format!("response.output_item.{kind}"), "output_index": index, "item": whole(api)["output"][index]});
            vec![
                json!({"type": "response.created", "response": {"id": "r", "model": "real"}}),
                json!({"type": "response.output_text.delta", "output_index": 0, "delta": "Hi"}),
                item("done", 0),
                item("added", 1),
                json!({"type": "response.function_call_arguments.delta", "output_index": 1, "delta": "{\"n\":1}"}),
                item("done", 1),
                item("done", 2),
                json!({"type": "response.completed", "response": whole(api)}),
            ]
        }
        Api::Converse => {
            let start = |index, call| json!({"type": "contentBlockStart", "contentBlockIndex": index, "start": {"toolUse": call}});
            let delta = |index, delta| json!({"type": "contentBlockDelta", "contentBlockIndex": index, "delta": delta});
            vec![
                json!({"type": "messageStart", "role": "assistant"}),
                delta(0, json!({"text": "Hi"})),
                start(1, json!({"toolUseId": "a", "name": "f"})),
                delta(1, json!({"toolUse": {"input": "{\"n\":1}"}})),
                start(2, json!({"toolUseId": "b", "name": "g"})),
                delta(2, json!({"toolUse": {"input": ""}})),
                json!({"type": "messageStop", "stopReason": "tool_use"}),
                json!({"type": "metadata", "usage": usage(api)}),
            ]
        }
        _ => vec![whole(api)],
    }
}

fn translate_stream(translator: &ResponseTranslator, caller: Api, chunks: &[Value]) -> BytesMut {
    let (mut stream, mut out) = (translator.stream(NOW), BytesMut::new());
    for chunk in chunks {
        stream.event(&Event { name: b"", data: bytes(chunk).into() }, &mut out).unwrap();
    }
    assert!(!inspect_stream(caller, &out).0.is_complete());
    stream.finish(&mut out).unwrap();
    out
}

fn inspect_stream(api: Api, stream: &[u8]) -> (StreamInspector, Vec<Value>) {
    let (mut framer, mut inspector, mut events) = (Framer::default(), StreamInspector::new(api), Vec::new());
    framer.push(stream);
    while let Some(frame) = framer.next_event() {
        let event = Event::parse(&frame);
        assert!(!matches!(inspector.inspect(&event), Signal::Garbled | Signal::Error { .. }));
        events.extend(serde_json::from_slice::<Value>(&event.data));
    }
    (inspector, events)
}

#[test]
fn non_streamed_replies_translate_in_every_direction() {
    // Converse reports no id, model or reasoning tokens, so its replies have tests of their own.
    for (caller, target) in directions().filter(|(_, target)| *target != Api::Converse) {
        let reply = parse(&translator_for(caller, target).reply(&bytes(&whole(target)), NOW).unwrap().0);
        if caller == Api::Responses {
            assert_eq!([&reply["usage"], &reply["model"]], [&usage(caller), &json!("real")]);
            let output = &reply["output"];
            let actual = [&output[0]["content"][0]["text"], &output[1]["arguments"], &output[2]["call_id"]];
            assert_eq!(actual, ["Hi", "{\"n\":1}", "b"]);
        } else {
            assert_eq!(reply, as_received(caller), "{caller:?} from {target:?}");
        }
    }
}

#[test]
fn streams_translate_in_every_direction_without_interleaving_calls() {
    for (caller, target) in directions() {
        let (inspector, events) =
            inspect_stream(caller, &translate_stream(&translator_for(caller, target), caller, &chunks(target)));
        assert_eq!(inspector.usage(), Some(Usage { input: 100, cache_read: 60, output: 30, ..Usage::default() }));
        let (index, arguments, first) = match caller {
            Api::Chat => ("/choices/0/delta/tool_calls/0/index", "/choices/0/delta/tool_calls/0/function/arguments", 0),
            Api::Responses => ("/output_index", "/delta", 1),
            Api::Converse => ("/contentBlockIndex", "/delta/toolUse/input", 1),
            Api::Messages => ("/index", "/delta/partial_json", 1),
            _ => {
                let parts: Vec<_> = events.iter().map(|event| &event["candidates"][0]["content"]["parts"][0]).collect();
                assert_eq!(json!(parts[..3]), as_received(caller)["candidates"][0]["content"]["parts"]);
                continue;
            }
        };
        let index_of = |event: &Value| event.pointer(index).and_then(Value::as_u64);
        assert!(events.iter().filter_map(index_of).is_sorted());
        let joined = |wanted| -> String {
            let call_events = events.iter().filter(|event| index_of(event) == Some(wanted));
            call_events.filter_map(|event| event.pointer(arguments)?.as_str()).collect()
        };
        assert_eq!([joined(first), joined(first + 1)], ["{\"n\":1}", "{}"], "{caller:?} from {target:?}");
    }
}

#[test]
fn a_chat_caller_gets_usage_only_if_it_asked() {
    let translator = translate_json(Api::Chat, Api::Generate, &minimal_request(Api::Chat, json!({}))).translator;
    let (inspector, _) = inspect_stream(Api::Chat, &translate_stream(&translator, Api::Chat, &chunks(Api::Generate)));
    assert_eq!((inspector.is_complete(), inspector.usage()), (true, None));
}

#[test]
fn only_text_that_stopped_naturally_is_plain() {
    for caller in CALLERS {
        let target = if caller == Api::Chat { Api::Messages } else { Api::Chat };
        let translator = translator_for(caller, target);
        assert!(!is_plain_answer(caller, &translate_stream(&translator, caller, &chunks(target)), true));
        assert!(!is_plain_answer(caller, br#"{"error":{"message":"No"}}"#, false));
        for (chat, anthropic) in [("stop", "end_turn"), ("length", "max_tokens"), ("content_filter", "refusal")] {
            let text = json!({"content": "Hi"});
            let reply = if target == Api::Chat {
                json!({"choices": [{"message": text, "delta": text, "finish_reason": chat}]})
            } else {
                json!({"content": [{"type": "text", "text": "Hi"}], "stop_reason": anthropic})
            };
            assert_eq!(
                is_plain_answer(caller, &translator.reply(&bytes(&reply), NOW).unwrap().0, false),
                chat == "stop"
            );
            let chunk = if target == Api::Chat { reply } else { json!({"type": "message_start", "message": reply}) };
            let stream = translate_stream(&translator, caller, &[chunk]);
            assert_eq!(is_plain_answer(caller, &stream, true), chat == "stop");
            assert!(!is_plain_answer(caller, &stream[..stream.len() / 2], true));
        }
    }
}

#[test]
fn invalid_arguments_fail_unless_the_answer_was_truncated() {
    let (translator, mut reply) = (translator_for(Api::Messages, Api::Chat), whole(Api::Chat));
    reply["choices"][0]["message"]["tool_calls"][1]["function"]["arguments"] = json!("{\"n");
    assert!(translator.reply(&bytes(&reply), NOW).is_err());
    reply["choices"][0]["finish_reason"] = json!("length");
    let cut = parse(&translator.reply(&bytes(&reply), NOW).unwrap().0);
    assert_eq!((cut["stop_reason"].as_str(), cut["content"].as_array().unwrap().len()), (Some("max_tokens"), 2));
}
