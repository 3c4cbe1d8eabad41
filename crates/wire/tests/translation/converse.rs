use bytes::BytesMut;
use http::{HeaderMap, StatusCode};
use tidegate_policy::{Tier, Time, Usage};
use tidegate_wire::{
    Binding, Event, History, Outcome, Signal, StreamInspector, binding_of, read_reply, scan, without_reasoning,
};

use super::*;

const NOW: Time = Time(1_800_000_000.0);
const NOVA: &str = "us.amazon.nova-pro-v1:0";
const LLAMA: &str = "us.meta.llama4-scout-17b-instruct-v1:0";

fn plan_for(model: &'static str) -> Translation<'static> {
    Translation { model, rules: TargetRules::of("bedrock", model), ..plan(Api::Chat, Api::Converse) }
}

fn sent_to(model: &'static str, request: &Value) -> Value {
    parse(&try_translate(&plan_for(model), request).unwrap().body)
}

fn user(blocks: Value) -> Value {
    json!({"messages": [{"role": "user", "content": blocks}]})
}

fn with_tool_history(id: &Value, fields: Value) -> Value {
    let mut request = minimal_request(Api::Chat, fields);
    let call = json!({"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}});
    request["messages"].as_array_mut().unwrap().extend([
        json!({"role": "assistant", "content": " ", "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": id, "content": ""}),
        json!({"role": "user", "content": "More"}),
    ]);
    request
}

fn tools() -> Value {
    json!([{"type": "function", "function": {"name": "f", "description": ""}}])
}

fn event(json: &Value) -> Event<'static> {
    Event { name: b"", data: bytes(json).into() }
}

#[test]
fn roles_alternate_from_the_user_and_no_text_is_blank() {
    let messages = json!([{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "a"},
        {"role": "assistant", "content": "\n"}, {"role": "user", "content": "b"}]);
    let expected = json!([{"role": "user", "content": [{"text": "(no text)"}]},
        {"role": "assistant", "content": [{"text": "Hello"}]},
        {"role": "user", "content": [{"text": "a"}, {"text": "b"}]}]);
    assert_eq!(sent_to(LLAMA, &json!({"messages": messages}))["messages"], expected);
}

#[test]
fn tool_results_and_cache_points_follow_the_model() {
    let request = with_tool_history(&json!("a"), json!({"tools": tools()}));
    let result = json!({"toolResult": {"toolUseId": "a", "content": [{"text": "(no text)"}]}});
    let nova = sent_to(NOVA, &request);
    assert_eq!(nova["messages"][2]["content"], json!([result, {"text": "More"}, {"cachePoint": {"type": "default"}}]));
    assert_eq!(nova["toolConfig"]["tools"][0]["toolSpec"].get("description"), None);
    let llama = &sent_to(LLAMA, &request)["messages"];
    assert_eq!([&llama[2]["content"], &llama[4]["content"]], [&json!([result]), &json!([{"text": "More"}])]);
}

#[test]
fn tool_blocks_become_text_if_no_tool_may_be_called() {
    for fields in [json!({}), json!({"tools": tools(), "tool_choice": "none"})] {
        let sent = sent_to(LLAMA, &with_tool_history(&json!("a"), fields)).to_string();
        assert!(["toolConfig", "toolUse", "toolResult"].iter().all(|key| !sent.contains(key)), "{sent}");
        assert!(sent.contains("Called the tool `f`"), "{sent}");
    }
}

#[test]
fn a_schema_is_enforced_or_else_asked_for() {
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "additionalProperties": false});
    let format = json!({"type": "json_schema", "json_schema": {"name": "n", "schema": schema}});
    let request = minimal_request(Api::Chat, json!({"response_format": format}));
    let enforced = sent_to("openai.gpt-oss-120b-1:0", &request);
    let back = parse(&translate_json(Api::Converse, Api::Messages, &enforced).body);
    assert_eq!(back["output_config"]["format"]["schema"], schema);
    let asked = sent_to(NOVA, &request);
    assert!(asked["outputConfig"].is_null() && asked["system"][0]["text"].as_str().unwrap().contains("JSON Schema"));
}

#[test]
fn documents_are_named_and_text_documents_become_text() {
    let pdf = json!({"document": {"format": "pdf", "name": "a", "source": {"bytes": "AAAA"}}});
    let sent = parse(&translate_json(Api::Converse, Api::Converse, &user(json!([pdf, pdf]))).body);
    let blocks = &sent["messages"][0]["content"];
    assert!(blocks[0]["document"]["name"] != blocks[1]["document"]["name"] && blocks[2]["text"].is_string());
    let csv = json!({"document": {"format": "csv", "name": "t", "source": {"bytes": "77u/YSxi"}}});
    let sent = parse(&translate_json(Api::Converse, Api::Chat, &user(json!([csv]))).body);
    assert_eq!(sent["messages"][0]["content"], "<document name=\"t\">\na,b\n</document>");
}

#[test]
fn reasoning_is_carried_to_the_next_turn() {
    let thought = json!({"reasoningContent": {"reasoningText": {"text": "ab", "signature": "s"}}});
    let call = json!({"toolUse": {"toolUseId": "a", "name": "f", "input": {}}});
    let translator = try_translate(&plan_for(NOVA), &minimal_request(Api::Chat, json!({}))).unwrap().translator;
    let reply = json!({"output": {"message": {"content": [thought, call]}}, "stopReason": "tool_use"});
    let (reply, carried) = translator.reply(&bytes(&reply), NOW).unwrap();

    let mut stream = translator.stream(NOW);
    let deltas = [json!({"text": "a"}), json!({"text": "b"}), json!({"signature": "s"})]
        .map(|delta| json!({"type": "contentBlockDelta", "delta": {"reasoningContent": delta}}));
    for chunk in deltas.into_iter().chain([json!({"type": "contentBlockStart", "start": call})]) {
        stream.event(&event(&chunk), &mut BytesMut::new()).unwrap();
    }
    assert_eq!(stream.take_carried(), carried);

    let next =
        with_tool_history(&parse(&reply)["choices"][0]["message"]["tool_calls"][0]["id"], json!({"tools": tools()}));
    let sent = parse(&translate(&plan_for(NOVA), &bytes(&next), &carried, 0).unwrap().body);
    assert_eq!(sent["messages"][1]["content"], json!([thought, call]));
}

#[test]
fn guardrails_files_and_signatures_bind_a_call() {
    let file = json!({"image": {"source": {"s3Location": {"uri": "s3://b/k"}}}});
    let signed = user(json!([{"reasoningContent": {"redactedContent": "AAAA"}}, {"text": "Hi"}]));
    for (request, binding) in [
        (json!({"guardrailConfig": {"guardrailIdentifier": "g"}}), Binding::Account("guardrailConfig")),
        (user(json!([{"toolResult": {"content": [file]}}])), Binding::Account("an uploaded file")),
        (user(json!([{"reasoningContent": {"reasoningText": {"text": "t", "signature": ""}}}])), Binding::Free),
        (signed.clone(), Binding::Reasoning),
    ] {
        assert_eq!(binding_of(Api::Converse, &bytes(&request)), binding, "{request}");
    }
    assert_eq!(parse(&without_reasoning(Api::Converse, &bytes(&signed), 1).unwrap()), user(json!([{"text": "Hi"}])));
}

#[test]
fn a_scan_finds_media_caps_tiers_tools_and_cache_points() {
    let scanned = |request: &Value| scan(Api::Converse, &bytes(request)).unwrap();
    let image = json!({"image": {"format": "png", "source": {"bytes": "A".repeat(400_000)}}});
    let mut request = user(json!([{"text": "word ".repeat(400)}, {"cachePoint": {"type": "default"}}, image]));
    request["inferenceConfig"] = json!({"maxTokens": 70});
    request["serviceTier"] = json!({"type": "flex"});
    let found = scanned(&request);
    let (demand, prompt) = (found.demand, found.prompt.unwrap());
    assert_eq!((demand.input.media, demand.output_cap, demand.tier), (1600.0, Some(70.0), Tier::Flex));
    assert!(demand.input.total() < 2400.0 && prompt.has_marks && prompt.prefixes.last().unwrap().tokens < 800.0);
    for (name, replayable) in [("nova_grounding", true), ("nova_code_interpreter", false)] {
        let found = scanned(&json!({"toolConfig": {"tools": [{"systemTool": {"name": name}}]}}));
        assert_eq!((found.replayable, found.demand.hidden_input, found.demand.offers_tools), (replayable, true, true));
    }
}

#[test]
fn a_repeated_tool_call_is_seen_whatever_its_id() {
    let turn = |id: usize| {
        let (id, thought) = (format!("tooluse_{id}"), json!({"reasoningText": {"text": format!("Thought {id}")}}));
        let call = json!({"toolUse": {"toolUseId": id, "name": "f", "input": {}}});
        [
            json!({"role": "assistant", "content": [{"reasoningContent": thought}, call]}),
            json!({"role": "user", "content": [{"toolResult": {"toolUseId": id, "content": [{"text": "No"}]}}]}),
        ]
    };
    let body = bytes(&json!({"messages": (0..4).flat_map(turn).collect::<Vec<_>>()}));
    let scanned = scan(Api::Converse, &body).unwrap();
    assert_eq!(History::of(Api::Converse, &body, &scanned, NOW).repeated_turns().unwrap().repeats, 3);
}

#[test]
fn usage_is_read_from_replies_and_from_the_metadata_after_the_stop() {
    let mut ending = json!({"serviceTier": {"type": "priority"}, "usage": {"inputTokens": 5, "outputTokens": 7,
        "totalTokens": 62, "cacheReadInputTokens": 20, "cacheWriteInputTokens": 30,
        "cacheDetails": [{"ttl": "1h", "inputTokens": 10}, {"ttl": "5m", "inputTokens": 20}]}});
    let counts = Usage { input: 55, output: 7, cache_read: 20, cache_write: 30, ..Usage::default() };
    let usage = Usage { long_cache_write: 10, tier: Tier::Priority, ..counts };
    ending["type"] = json!("metadata");
    let mut inspector = StreamInspector::new(Api::Converse);
    let signals = ["messageStart", "contentBlockDelta", "messageStop"]
        .map(|kind| inspector.inspect(&event(&json!({"type": kind}))));
    assert_eq!(signals, [Signal::Opening, Signal::Content, Signal::Content]);
    assert_eq!((inspector.is_complete(), inspector.usage()), (true, None));
    assert_eq!((inspector.inspect(&event(&ending)), inspector.usage()), (Signal::End, Some(usage)));

    for (reason, content, is_answer) in [
        ("end_turn", json!([{"text": "Hi"}]), true),
        ("content_filtered", json!([]), true),
        ("malformed_tool_use", json!([]), false),
    ] {
        (ending["stopReason"], ending["output"]) = (json!(reason), json!({"message": {"content": content}}));
        match read_reply(Api::Converse, StatusCode::OK, &HeaderMap::new(), &bytes(&ending), NOW) {
            Outcome::Answer { seen, .. } => assert_eq!((is_answer, seen.usage()), (true, Some(usage))),
            other => assert_eq!((is_answer, other), (false, Outcome::Empty)),
        }
    }
}
