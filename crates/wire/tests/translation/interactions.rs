//! Gemini's Interactions API as a caller.

use bytes::BytesMut;
use tidegate_policy::Time;
use tidegate_wire::{Binding, Event, binding_of, is_plain_answer, last_user_text, without_reasoning};

use tidegate_wire::translated_answers;

use super::*;

const API: Api = Api::Interactions;
const NOW: Time = Time(1_800_000_000.0);

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn user(content: Value) -> Value {
    json!({"type": "user_input", "content": [content]})
}

fn tool_turn(signature: &str, result: Value) -> Value {
    json!([
        user(text("Hi")),
        {"type": "thought", "signature": signature},
        {"type": "function_call", "id": "a", "name": "f", "arguments": {"uri": "files/1"}},
        {"type": "function_result", "call_id": "a", "result": result},
    ])
}

fn as_chat(request: Value) -> Value {
    parse(&translate_json(API, Api::Chat, &request).body)
}

fn chat_reply(message: Value, reason: &str) -> Vec<u8> {
    let translator = translate_json(API, Api::Chat, &json!({"input": "Hi"})).translator;
    let usage =
        json!({"prompt_tokens": 9, "completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 2}});
    let reply = json!({"id": "same", "choices": [{"message": message, "finish_reason": reason}], "usage": usage});
    translator.reply(&bytes(&reply), NOW).unwrap().0.to_vec()
}

#[test]
fn only_what_the_provider_holds_binds_an_interaction() {
    let image = |uri: &str| json!({"type": "image", "uri": uri});
    let upload = image("https://generativelanguage.googleapis.com/v1beta/files/1");
    let file = Binding::Account("an uploaded file");
    for (request, binding) in [
        (json!({"input": [user(image("https://example.com/a.png"))], "background": false}), Binding::Free),
        (json!({"input": "Hi", "tools": [{"type": "google_search"}]}), Binding::Free),
        (json!({"input": tool_turn(PLACEHOLDER, json!([{"uri": "files/1"}]))}), Binding::Free),
        (json!({"input": tool_turn("c2ln", json!("1"))}), Binding::Reasoning),
        (json!({"input": upload}), file),
        (json!({"input": [user(image("gs://bucket/a.png"))]}), file),
        (json!({"input": tool_turn(PLACEHOLDER, json!([upload]))}), file),
        (json!({"input": [{"type": "url_context_call"}]}), Binding::Account("a provider-run tool")),
        (json!({"previous_interaction_id": "v1_a"}), Binding::Account("previous_interaction_id")),
        (json!({"agent": "deep-research"}), Binding::Account("agent")),
        (json!({"environment": {}}), Binding::Account("environment")),
        (json!({"background": true}), Binding::Account("background")),
    ] {
        assert_eq!(binding_of(API, &bytes(&request)), binding, "{request}");
    }
}

#[test]
fn a_foreign_signature_becomes_the_placeholder() {
    let [signed, bare] = ["c2ln", PLACEHOLDER].map(|signature| json!({"input": tool_turn(signature, json!("1"))}));
    assert_eq!(parse(&without_reasoning(API, &bytes(&signed), 2).unwrap()), bare);
    assert_eq!(parse(&without_reasoning(API, &bytes(&signed), 1).unwrap()), signed);
    assert!(try_translate(&plan(API, Api::Chat), &signed).is_err());
    assert!(try_translate(&Translation { drop_reasoning: true, ..plan(API, Api::Chat) }, &signed).is_ok());
}

#[test]
fn every_form_of_input_and_result_is_read() {
    for input in [json!("Hi"), text("Hi"), json!([text("Hi")]), json!([user(text("Hi"))])] {
        let request = json!({"input": input});
        assert_eq!(last_user_text(API, &bytes(&request)).unwrap().text, "Hi");
        assert_eq!(as_chat(request)["messages"], json!([{"role": "user", "content": "Hi"}]));
    }
    for (result, content) in
        [(json!("1"), "1"), (json!([text("1")]), "1"), (json!({"a": 1}), r#"{"a":1}"#), (json!([1]), "[1]")]
    {
        let request = json!({"input": tool_turn(PLACEHOLDER, result)});
        assert_eq!(last_user_text(API, &bytes(&request)), None);
        assert_eq!(as_chat(request)["messages"][2], json!({"role": "tool", "tool_call_id": "a", "content": content}));
    }
}

#[test]
fn an_interaction_translates_like_the_same_generate_call() {
    let schema = json!({"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]});
    let interaction = json!({
        "system_instruction": "Be brief.",
        "input": [
            {"type": "image", "mime_type": "image/png", "data": "-_8"},
            {"type": "document", "mime_type": "application/pdf", "data": "AAAA"},
            text("Hi"),
        ],
        "tools": [{"type": "function", "name": "f", "parameters": schema}, {"type": "google_search"}],
        "response_format": {"type": "text", "mime_type": "application/json", "schema": schema},
        "generation_config": {
            "thinking_level": "high",
            "max_output_tokens": 5000,
            "tool_choice": {"allowed_tools": {"mode": "any", "tools": ["f"]}},
        },
    });
    let generate = json!({
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [{"parts": [
            {"inlineData": {"mimeType": "image/png", "data": "+/8="}},
            {"inlineData": {"mimeType": "application/pdf", "data": "AAAA"}},
            {"text": "Hi"},
        ]}],
        "tools": [{"functionDeclarations": [{"name": "f", "parametersJsonSchema": schema}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["f"]}},
        "generationConfig": {
            "thinkingConfig": {"thinkingLevel": "HIGH"},
            "maxOutputTokens": 5000,
            "responseJsonSchema": schema,
        },
    });
    for to in TARGETS {
        let translated = translate_json(API, to, &interaction);
        assert_eq!(parse(&translated.body), parse(&translate_json(Api::Generate, to, &generate).body));
        assert!(translated.dropped.contains(&"google_search".into()));
    }
}

#[test]
fn what_changes_the_answer_is_refused() {
    for request in [
        json!({"input": [{"type": "audio", "data": "AAAA"}]}),
        json!({"input": [{"type": "novel_step"}]}),
        json!({"input": "Hi", "response_format": [{"type": "text"}, {"type": "image"}]}),
        json!({"input": "Hi", "tools": [{"type": "computer_use"}]}),
        json!({"input": "Hi", "generation_config": {"speech_config": [{"voice": "a"}]}}),
    ] {
        assert!(try_translate(&plan(API, Api::Chat), &request).is_err(), "{request}");
    }
}

#[test]
fn only_a_complete_text_reply_can_be_cached() {
    let call = json!({"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]});
    for (message, reason, status) in [
        (json!({"content": "Ahoy"}), "stop", "completed"),
        (json!({"content": "Ah"}), "length", "incomplete"),
        (call, "tool_calls", "requires_action"),
    ] {
        let reply = chat_reply(message.clone(), reason);
        assert_eq!(parse(&reply)["status"], status);
        assert_eq!(is_plain_answer(API, &reply, false), status == "completed");

        let mut stream = translate_json(API, Api::Chat, &json!({"input": "Hi"})).translator.stream(NOW);
        let chunk = format!("data: {}\n\n", json!({"choices": [{"delta": message, "finish_reason": reason}]}));
        let mut events = BytesMut::new();
        stream.event(&Event::parse(chunk.as_bytes()), &mut events).unwrap();
        stream.finish(&mut events).unwrap();
        assert_eq!(is_plain_answer(API, &events, true), status == "completed");
    }
}

#[test]
fn a_translated_interaction_has_its_own_id_and_can_be_continued() {
    let [reply, other] = [(); 2].map(|()| chat_reply(json!({"content": "Ahoy"}), "stop"));
    let Value::Object(fields) = parse(&reply) else { panic!("a reply is an object") };
    assert_ne!(fields["id"], parse(&other)["id"]);
    assert_eq!(fields["created"], "2027-01-15T08:00:00Z");
    assert_eq!([&fields["usage"]["total_output_tokens"], &fields["usage"]["total_thought_tokens"]], [3, 2]);

    let histories = translated_answers::history_after(API, br#"{"input":"Hi"}"#, &reply).unwrap();
    let next = bytes(&json!({"previous_interaction_id": fields["id"], "input": [text("A"), text("B")]}));
    let scan = tidegate_wire::scan(API, &next).unwrap();
    let restored =
        translated_answers::with_history(API, &next, &histories[translated_answers::continued_by(&scan).unwrap()])
            .unwrap();
    let steps = json!([
        user(text("Hi")),
        {"type": "thought", "signature": PLACEHOLDER},
        {"type": "model_output", "content": [text("Ahoy")]},
        {"type": "user_input", "content": [text("A"), text("B")]},
    ]);
    assert_eq!(parse(&restored), json!({"input": steps}));
}
