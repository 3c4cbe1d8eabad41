//! What coding agents send, beyond plain chat.

use bytes::BytesMut;
use tidegate_policy::Time;
use tidegate_wire::{Event, carried_ids};

use super::*;

const NOW: Time = Time(1_800_000_000.0);

fn plan_for(from: Api, to: Api, vendor: &str, model: &'static str) -> Translation<'static> {
    Translation { model, rules: TargetRules::of(vendor, model), drop_reasoning: true, ..plan(from, to) }
}

fn claude(from: Api) -> Translation<'static> {
    plan_for(from, Api::Messages, "anthropic", "claude-opus-5-6")
}

fn sent(plan: &Translation, body: &Value) -> (Value, Translated) {
    let translated = try_translate(plan, body).unwrap();
    (parse(&translated.body), translated)
}

fn streamed(translated: &Translated, chunks: &[Value]) -> (Vec<Value>, Carried) {
    let (mut stream, mut out) = (translated.translator.stream(NOW), BytesMut::new());
    for chunk in chunks {
        stream.event(&Event { name: b"", data: bytes(chunk).into() }, &mut out).unwrap();
    }
    stream.finish(&mut out).unwrap();
    let lines = str::from_utf8(&out).unwrap().lines().filter_map(|line| line.strip_prefix("data: "));
    (lines.filter_map(|data| serde_json::from_str(data).ok()).collect(), stream.take_carried())
}

fn chat_chunks(texts: &[&str]) -> Vec<Value> {
    let deltas = texts.iter().map(|text| json!({"choices": [{"delta": {"content": text}}]}));
    deltas.chain([json!({"choices": [{"delta": {}, "finish_reason": "stop"}]})]).collect()
}

#[test]
fn custom_namespaced_and_searched_tools_become_functions_and_their_calls_change_back() {
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/"});
    let body = json!({"tools": [{"type": "web_search"}, {"type": "tool_search", "execution": "client"}], "input": [
        {"type": "additional_tools", "role": "developer", "tools": [
            {"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec", "format": grammar}]}]},
        {"role": "user", "content": "Go"},
        {"type": "custom_tool_call", "call_id": "a", "name": "exec", "namespace": "functions", "input": "ls \"x\""},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "x"},
        {"type": "tool_search_call", "call_id": "b", "execution": "client", "arguments": {"query": "time"}},
        {"type": "tool_search_output", "call_id": "b", "execution": "client", "tools": [
            {"type": "namespace", "name": "clock", "tools": [{"type": "function", "name": "now", "defer_loading": true}]}]}]});
    let (request, translated) = sent(&claude(Api::Responses), &body);
    let names: Vec<_> = request["tools"].as_array().unwrap().iter().map(|tool| &tool["name"]).collect();
    assert_eq!(names, ["tool_search", "exec", "clock__now"]);
    assert!(request["tools"][1].to_string().contains("start: /.+/"));
    assert_eq!(request["messages"][1]["content"][0]["input"], json!({"input": "ls \"x\""}));
    assert_eq!(translated.dropped, ["web_search"]);

    let call = |id, name, input| json!({"type": "tool_use", "id": id, "name": name, "input": input});
    let content = [
        call("c", "exec", json!({"input": "pwd\n"})),
        call("d", "clock__now", json!({})),
        call("e", "tool_search", json!({"query": "q"})),
    ];
    let (events, _) = streamed(&translated, &[json!({"type": "message_start", "message": {"content": content}})]);
    let output = &events.last().unwrap()["response"]["output"];
    let fields = |index: usize, names: [&str; 3]| json!(names.map(|name| &output[index][name]));
    assert_eq!(fields(0, ["type", "namespace", "input"]), json!(["custom_tool_call", "functions", "pwd\n"]));
    assert_eq!(fields(1, ["type", "namespace", "name"]), json!(["function_call", "clock", "now"]));
    assert_eq!(fields(2, ["type", "execution", "arguments"]), json!(["tool_search_call", "client", {"query": "q"}]));
}

#[test]
fn a_later_system_message_and_a_changing_billing_line_leave_the_prompt_start_alone() {
    let request = |billing: &str, later: &[Value]| {
        let system = json!([{"type": "text", "text": billing}, {"type": "text", "text": "Be brief"}]);
        let messages =
            [&[json!({"role": "user", "content": "Hi"}), json!({"role": "assistant", "content": "So"})], later];
        let tools = json!([{"name": "f", "defer_loading": true}]);
        let body = json!({"system": system, "tools": tools, "messages": messages.concat()});
        sent(&plan_for(Api::Messages, Api::Generate, "gemini", "gemini-4-carbon"), &body).0
    };
    let more = json!({"role": "user", "content": "More"});
    let reminder = json!({"role": "system", "content": "Hurry", "output_config": {"effort": "max"}});
    let first = request("x-anthropic-billing-header: a", std::slice::from_ref(&more));
    let second = request("x-anthropic-billing-header: b", &[more, reminder]);
    assert_eq!(
        [&first["systemInstruction"], &second["systemInstruction"]],
        [&json!({"parts": [{"text": "Be brief"}]}); 2]
    );
    assert_eq!(second["contents"][2]["parts"][1]["text"], "<system>\nHurry\n</system>");
    assert_eq!(second["generationConfig"]["thinkingConfig"]["thinkingLevel"], "HIGH");
    assert_eq!(second["tools"][0]["functionDeclarations"][0]["name"], "f");
}

#[test]
fn unknown_options_are_reported_unless_the_translation_is_strict() {
    let message = json!({"role": "user", "novel": 1, "content": [{"type": "text", "text": "Hi", "a secret": 1}]});
    let body = json!({"messages": [message], "fresh": {}});
    let (request, translated) = sent(&claude(Api::Chat), &body);
    assert_eq!(request["messages"], json!([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]));
    assert_eq!(translated.dropped, ["unknown", "novel", "fresh"]);
    assert!(try_translate(&Translation { strict: true, ..claude(Api::Chat) }, &body).is_err());
}

#[test]
fn a_forced_tool_choice_becomes_an_instruction_for_a_model_that_rejects_it() {
    let tools = json!([{"function": {"name": "f"}}, {"function": {"name": "g"}}]);
    let body = minimal_request(Api::Chat, json!({"tools": tools, "tool_choice": {"function": {"name": "g"}}}));
    let (request, translated) = sent(&claude(Api::Chat), &body);
    assert_eq!((&request["tool_choice"], &request["tools"][0]["name"]), (&Value::Null, &json!("g")));
    assert!(request["system"][0]["text"].as_str().unwrap().contains("`g`") && translated.dropped == ["tool_choice"]);
    let older = sent(&plan_for(Api::Chat, Api::Messages, "anthropic", "claude-haiku-4-5"), &body).0;
    assert_eq!(older["tool_choice"], json!({"type": "tool", "name": "g"}));
}

#[test]
fn json_mode_is_asked_for_in_words_and_the_reply_loses_its_code_fence() {
    let body = minimal_request(Api::Chat, json!({"response_format": {"type": "json_object"}}));
    let (request, translated) = sent(&claude(Api::Chat), &body);
    assert!(request["system"].as_str().unwrap().contains("JSON"));
    let delta = |text| json!({"type": "content_block_delta", "delta": {"text": text}});
    let (events, _) = streamed(&translated, &["```json\n{\"a\"", ":[1]}\n```"].map(delta));
    let text: String = events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()).collect();
    assert_eq!(text, "{\"a\":[1]}");
}

#[test]
fn stop_sequences_that_the_target_rejects_are_applied_to_its_reply() {
    let body = minimal_request(Api::Messages, json!({"stop_sequences": ["</é>", "END"]}));
    let (request, translated) = sent(&plan_for(Api::Messages, Api::Chat, "openai", "o3"), &body);
    assert_eq!(request["stop"], Value::Null);
    for (pieces, expected) in [(&["yé<", "/", "é>no", "END"][..], "yé"), (&["é</", "é"], "é</é"), (&["END"], "")]
    {
        let (events, _) = streamed(&translated, &chat_chunks(pieces));
        assert_eq!(events.iter().filter_map(|event| event["delta"]["text"].as_str()).collect::<String>(), expected);
    }
}

#[test]
fn each_targets_reasoning_returns_to_it_through_the_tool_call_id() {
    let thinking = json!({"type": "thinking", "thinking": "Hm", "signature": "SIGNED"});
    let item = json!({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SIGNED"});
    let call = json!({"id": "own", "function": {"name": "f", "arguments": "{}"}});
    let part = json!({"functionCall": {"id": "own", "name": "f"}, "thoughtSignature": "SIGNED"});
    for (to, reply, pointer, expected) in [
        (
            Api::Messages,
            json!({"content": [thinking, {"type": "tool_use", "id": "own", "name": "f"}]}),
            "/messages/1/content/0",
            &thinking,
        ),
        (
            Api::Responses,
            json!({"output": [item, {"type": "function_call", "call_id": "own", "name": "f"}]}),
            "/input/1",
            &item,
        ),
        (
            Api::Chat,
            json!({"choices": [{"message": {"reasoning_content": "SIGNED", "tool_calls": [call]}}]}),
            "/messages/1/reasoning_content",
            &json!("SIGNED"),
        ),
        (
            Api::Generate,
            json!({"candidates": [{"content": {"parts": [part]}}]}),
            "/contents/1/parts/0/thoughtSignature",
            &json!("SIGNED"),
        ),
    ] {
        let mut body = minimal_request(Api::Chat, json!({}));
        let (reply, carried) = translate_json(Api::Chat, to, &body).translator.reply(&bytes(&reply), NOW).unwrap();
        assert!(!String::from_utf8_lossy(&reply).contains("SIGNED"));
        let message = parse(&reply)["choices"][0]["message"].take();
        let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "1"});
        body["messages"].as_array_mut().unwrap().extend([message, result]);
        assert!(carried_ids(&bytes(&body)).iter().eq(carried.keys()));
        let request = parse(&translate(&plan(Api::Chat, to), &bytes(&body), &carried, 1).unwrap().body);
        assert_eq!(request.pointer(pointer), Some(expected), "{request}");
        assert_eq!(request.to_string().matches("\"own\"").count(), 2, "{request}");
    }
}

#[test]
fn a_pdf_and_an_image_in_a_tool_result_reach_every_target() {
    let source = |media_type, data| json!({"type": "base64", "media_type": media_type, "data": data});
    let media = json!([
        {"type": "document", "source": source("application/pdf", "JVBERi0x")},
        {"type": "image", "source": source("image/png", "iVBORw0K")}]);
    let body = json!({"messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": media}]}]});
    for (to, pointer, expected) in [
        (Api::Chat, "/messages/3/content/0/file/file_data", "data:application/pdf;base64,JVBERi0x"),
        (Api::Responses, "/input/2/output/0/file_data", "data:application/pdf;base64,JVBERi0x"),
        (Api::Generate, "/contents/2/parts/0/functionResponse/parts/0/inlineData/mimeType", "application/pdf"),
    ] {
        let request = parse(&translate_json(Api::Messages, to, &body).body);
        assert!(request.pointer(pointer).unwrap() == expected && request.to_string().contains("iVBORw0K"));
        let back = parse(&translate_json(to, Api::Messages, &request).body).to_string();
        assert!(back.contains("\"document\"") && back.contains("iVBORw0K"), "{back}");
    }
}

#[test]
fn a_ban_on_parallel_calls_keeps_only_geminis_first_call() {
    let body =
        minimal_request(Api::Chat, json!({"tools": [{"function": {"name": "f"}}], "parallel_tool_calls": false}));
    let call = json!({"functionCall": {"name": "f"}});
    let reply = json!({"candidates": [{"content": {"parts": [call, call]}, "finishReason": "STOP"}]});
    let (reply, _) = translate_json(Api::Chat, Api::Generate, &body).translator.reply(&bytes(&reply), NOW).unwrap();
    assert_eq!(parse(&reply)["choices"][0]["message"]["tool_calls"].as_array().unwrap().len(), 1);
}

#[test]
fn googles_placeholder_is_not_a_signature() {
    let part = json!({"functionCall": {"name": "f"}, "thoughtSignature": "skip_thought_signature_validator"});
    let result = json!({"functionResponse": {"name": "f", "response": {}}});
    let body =
        json!({"contents": [{"parts": [{"text": "Hi"}]}, {"role": "model", "parts": [part]}, {"parts": [result]}]});
    assert_eq!(translate_json(Api::Generate, Api::Chat, &body).dropped, [""; 0]);
}

#[test]
fn another_agents_message_is_user_text_unless_it_is_really_encrypted() {
    let request = |payload: &str| {
        let content = json!([{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": payload}]);
        try_translate(
            &plan(Api::Responses, Api::Chat),
            &json!({"input": [{"type": "agent_message", "content": content}]}),
        )
    };
    assert_eq!(
        parse(&request("Fix it").unwrap().body)["messages"],
        json!([{"role": "user", "content": "Task:\n\nFix it"}])
    );
    assert!(request(&"gAAAAAB".repeat(20)).is_err());
}

#[test]
fn an_untidy_history_or_schema_does_not_block_a_fallback() {
    let alone = sent(&claude(Api::Chat), &json!({"messages": [{"role": "system", "content": "Write"}]})).0;
    assert_eq!(alone["messages"][0]["role"], "user");
    let alternatives = json!({"anyOf": [{"properties": {"a": {}}}, {"properties": {"a": {}, "b": {}}}]});
    let body = json!({"tools": [{"function": {"name": "f", "parameters": alternatives}}], "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{\"a"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "Bad JSON"}]});
    let (request, translated) = sent(&claude(Api::Chat), &body);
    let schema = &request["tools"][0]["input_schema"];
    assert!(schema["anyOf"].is_null() && schema["properties"] == json!({"a": {}, "b": {}}), "{schema}");
    assert_eq!(request["messages"][1]["content"][0]["input"], json!({"invalid_arguments": "{\"a"}));
    assert_eq!(translated.dropped, ["invalid_arguments", "tool_schema"]);
}

#[test]
fn a_compaction_keeps_only_the_summary_and_fails_without_one() {
    let body = json!({"input": [{"role": "user", "content": "Hi"}, {"type": "compaction_trigger"}]});
    let translator = translate_json(Api::Responses, Api::Chat, &body).translator;
    let reply = |text: &str| {
        let message = json!({"content": text, "tool_calls": [{"id": "a", "function": {"name": "f"}}]});
        translator.reply(&bytes(&json!({"choices": [{"message": message, "finish_reason": "tool_calls"}]})), NOW)
    };
    assert_eq!(parse(&reply("So").unwrap().0)["output"].as_array().unwrap().len(), 1);
    assert!(reply("").is_err());
}
