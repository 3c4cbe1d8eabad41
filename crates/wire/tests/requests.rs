//! Scanning and editing request bodies.

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tidegate_wire::{Api, Edits, ExactCounter, Scan, ScanCache, scan, scan_with_cache};

fn scanned(api: Api, body: &Value) -> Scan {
    scan(api, body.to_string().as_bytes()).unwrap()
}

fn user_request(content: impl Into<Value>) -> Value {
    json!({"model": "gpt-4o", "messages": [{"role": "user", "content": content.into()}]})
}

fn estimate(body: &Value) -> f64 {
    scanned(Api::Chat, body).demand.input.total()
}

fn exact(body: &Value) -> f64 {
    ExactCounter::for_model("gpt-4o").count(Api::Chat, body.to_string().as_bytes()).unwrap().total()
}

#[test]
fn estimates_are_within_a_fifth_of_the_real_count() {
    let records: Value = (0..40_u64)
        .map(|n| json!({"id": n * 7919, "price": n as f64 * 1.37, "sku": format!("{:x}", n * 0x9E37_79B9)}))
        .collect();
    for (kind, text) in [
        ("prose", "The harbour master opens the gate shortly before high water, and the ships that have been waiting go through one after another.".into()),
        ("code", include_str!("../src/request/content.rs").into()),
        ("data", records.to_string()),
        ("control characters", "\0\x01\x02a".repeat(20)),
        ("chinese", "港口管理员在涨潮之前打开闸门，等候已久的船只便一艘接一艘地通过，谁也不必抢先。".into()),
        ("japanese", "港の管理人は満潮の少し前に水門を開け、待っていた船は一隻ずつ順番に通り抜けていきます。".into()),
        ("korean", "항구 관리인은 만조 직전에 수문을 열고, 기다리던 배들은 한 척씩 차례대로 지나갑니다.".into()),
        ("russian", String::from("Начальник порта открывает шлюз незадолго до прилива, и ожидавшие суда проходят одно за другим.")),
    ] {
        let body = user_request([text.as_str(); 8].join("\n"));
        let ratio = estimate(&body) / exact(&body);
        assert!((0.8..1.2).contains(&ratio), "{kind}: {ratio}");
    }
}

#[test]
fn escaped_text_counts_the_same_as_decoded_text() {
    let plain = scan(Api::Chat, r#"{"messages":[{"content":"潮の門 é 😀 \\u \"q\"\n"}]}"#.as_bytes()).unwrap();
    let escaped =
        scan(Api::Chat, br#"{"messages":[{"content":"\u6f6e\u306e\u9580 \u00e9 \ud83d\ude00 \\u \"q\"\n"}]}"#).unwrap();
    assert_eq!(plain.demand, escaped.demand);
}

#[test]
fn tool_schemas_are_counted() {
    let property = json!({"type": "string", "description": "The berth at which the ship is to be moored."});
    let properties: serde_json::Map<_, _> = (0..30).map(|n| (format!("berth_{n}"), property.clone())).collect();
    let tools = json!([{"type": "function", "function": {"name": "moor", "parameters": {"type": "object", "properties": properties}}}]);
    let mut body = user_request("hi");
    body["tools"] = tools.clone();
    let ratio = estimate(&body) / exact(&user_request(tools.to_string()));
    assert!((0.8..1.3).contains(&ratio), "{ratio}");
}

#[test]
fn inline_media_is_priced_as_media_in_any_position() {
    let data = "QUJD".repeat(700_000);
    let url = format!("data:image/png;base64,{data}");
    let anthropic =
        |kind: &str| json!({"type": "image", "source": {"data": data, "type": "base64", "media_type": kind}});
    let gemini = |kind: &str| json!({"inlineData": {"mimeType": kind, "data": data}});
    for (api, body, max) in [
        (Api::Chat, user_request(json!([{"type": "image_url", "image_url": {"url": url}}])), 2000.0),
        (
            Api::Chat,
            user_request(json!([{"type": "image_url", "image_url": {"url": "https://pictures.test/a.png"}}])),
            2000.0,
        ),
        (
            Api::Chat,
            user_request(json!([{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}])),
            5000.0,
        ),
        (
            Api::Chat,
            user_request(
                json!([{"type": "file", "file": {"file_data": format!("data:application/pdf;base64,{data}")}}]),
            ),
            40_000.0,
        ),
        (
            Api::Responses,
            json!({"input": [{"type": "function_call_output", "output": [{"type": "input_image", "image_url": url}]}]}),
            2000.0,
        ),
        (Api::Messages, user_request(json!([{"type": "tool_result", "content": [anthropic("image/jpeg")]}])), 2000.0),
        (Api::Messages, user_request(json!([anthropic("application/pdf")])), 40_000.0),
        (
            Api::Generate,
            json!({"contents": [{"parts": [{"functionResponse": {"parts": [gemini("image/png")]}}]}]}),
            2000.0,
        ),
        (Api::Generate, json!({"contents": [{"parts": [gemini("video/mp4")]}]}), 5000.0),
    ] {
        let input = scanned(api, &body).demand.input;
        assert!(input.media >= 500.0 && input.total() < max, "{api:?}: {input:?}");
    }
}

#[test]
fn the_output_cap_covers_every_choice() {
    for (api, body, cap) in [
        (Api::Chat, json!({"max_completion_tokens": 100, "max_tokens": null, "n": 3}), Some(300.0)),
        (Api::Responses, json!({"max_output_tokens": 50}), Some(50.0)),
        (
            Api::Generate,
            json!({"generationConfig": {"x": {"maxOutputTokens": 1}, "maxOutputTokens": 40, "candidateCount": 2}}),
            Some(80.0),
        ),
        (Api::Chat, json!({"max_tokens": -1, "metadata": {"max_tokens": 9}}), None),
        (Api::Embeddings, json!({"input": "a"}), Some(0.0)),
    ] {
        assert_eq!(scanned(api, &body).demand.output_cap, cap, "{body}");
    }
    assert_eq!(scanned(Api::Embeddings, &json!({"input": [[1, 2, 3], [4, 5]]})).demand.input.total(), 5.0);
}

#[test]
fn only_calls_with_effects_are_unsafe_to_replay() {
    let lookalike =
        json!([{"type": "function", "name": "shell", "parameters": {"properties": {"conversation": {"type": "mcp"}}}}]);
    for (api, body, replayable) in [
        (Api::Responses, json!({"previous_response_id": "r", "background": false, "conversation": null}), true),
        (Api::Responses, json!({"tools": lookalike, "input": "conversation"}), true),
        (Api::Responses, json!({"tools": [{"type": "web_search"}, {"type": "local_shell"}]}), true),
        (Api::Messages, json!({"tools": [{"type": "bash_20250124"}], "mcp_servers": []}), true),
        (Api::Responses, json!({"conversation": {"id": "c"}}), false),
        (Api::Responses, json!({"tools": [{"type": "code_interpreter"}]}), false),
        (Api::Messages, json!({"tools": [{"type": "code_execution_20250825"}]}), false),
        (Api::Messages, json!({"thread": {"id": "t"}}), false),
        (Api::Messages, json!({"container": "c"}), false),
        (Api::Messages, user_request(json!([{"type": "compaction", "content": "x"}])), false),
        (Api::Generate, json!({"tools": [{"codeExecution": {}}]}), false),
    ] {
        assert_eq!(scanned(api, &body).replayable, replayable, "{body}");
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i32>().prop_map(Value::from),
        "[a-z\"\\\\:,{}\\[\\]é\n ]{0,8}".prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 32, 4, |inner| {
        let key = "model|data|type|url|text|\"|stream_options|max_tokens";
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map(key, inner, 0..4).prop_map(|fields| fields.into_iter().collect()),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn spans_and_edits_agree_with_a_full_parse(content in any_json(), other in any_json(), options in 0..5_usize, pretty: bool) {
        let messages = json!([{"content": content}, {"role": "user"}]);
        let mut body = json!({"a": other, "messages": messages, "model": "main/m", "stream": true});
        if options > 0 {
            body["stream_options"] = json!([0, null, {}, {"x": 1}, {"include_usage": false, "x": 1}])[options].take();
        }
        let bytes = Bytes::from(if pretty { format!("{body:#}") } else { body.to_string() });
        let found = scan(Api::Chat, &bytes).unwrap();
        let spanned: Value = found.messages.iter().map(|span| serde_json::from_slice::<Value>(&bytes[span.clone()]).unwrap()).collect();
        prop_assert_eq!(spanned, messages);

        let edited = Edits { model: Some("a \"b\""), include_usage: true, flex: None }.apply(&bytes, &found);
        (body["model"], body["stream_options"]["include_usage"]) = (json!("a \"b\""), json!(true));
        prop_assert_eq!(serde_json::from_slice::<Value>(&edited).unwrap(), body);
    }
}

fn random_message(random: &mut fastrand::Rng) -> Value {
    let text: String =
        (0..random.usize(..1500)).map(|_| ["tide ", "\"", "潮", "\n", "42"][random.usize(..5)]).collect();
    let block = match random.u8(..12) {
        0 => json!({"type": "document", "source": {"type": "file", "file_id": random.u32(..).to_string()}}),
        1 => json!({"type": "image", "source": {"type": "base64", "data": "QUJD".repeat(3000)}}),
        2 => json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}),
        3 => json!({"type": "compaction"}),
        4 => return json!({}),
        _ => json!({"type": "text", "text": text}),
    };
    json!({"role": "user", "content": [block]})
}

#[test]
fn a_cached_scan_equals_a_fresh_one_as_a_conversation_grows_and_is_edited() {
    let (mut random, cache) = (fastrand::Rng::with_seed(1), ScanCache::default());
    for _ in 0..4 {
        let (mut messages, tools) = (Vec::new(), Vec::from_iter((0..8).map(|_| random_message(&mut random))));
        for turn in 0..25 {
            messages.push(random_message(&mut random));
            if random.u8(..4) == 0 {
                let edited = random.usize(..messages.len());
                messages[edited] = random_message(&mut random);
            }
            // The same list may come under another name, or after a field that adds to the same part of the prompt.
            let name = ["messages", "messages", "input", "system", "tools"][random.usize(..5)];
            let before = if random.u8(..5) == 0 { r#""input":"first","# } else { "" };
            let (messages, tools) = (json!(messages), json!(tools));
            let body = format!(r#"{{"seed":{},{before}"{name}":{messages},"tools":{tools}}}"#, turn * turn);
            let api = [Api::Messages, Api::Chat, Api::Embeddings][random.usize(..3)];
            let cut = body.len() - random.usize(..2) * random.usize(..body.len());
            let body = &body.as_bytes()[..cut];
            assert_eq!(format!("{:?}", scan_with_cache(api, body, &cache, 1)), format!("{:?}", scan(api, body)));
        }
    }
}
