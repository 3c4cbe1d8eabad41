use super::*;

/// One conversation, as each dialect writes it.
fn conversation(api: Api) -> Value {
    let schema = json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"], "additionalProperties": false});
    let image = "data:image/png;base64,AA+/";
    match api {
        Api::Chat => json!({
            "model": "target", "max_tokens": 50, "temperature": 0.5, "tool_choice": "required",
            "tools": [{"type": "function", "function": {"name": "sky", "description": "Looks up", "parameters": schema}}],
            "messages": [
                {"role": "system", "content": "Be brief"},
                {"role": "user", "content": [
                    {"type": "text", "text": "Where?"}, {"type": "image_url", "image_url": {"url": image}}]},
                {"role": "assistant", "content": null, "tool_calls": [
                    {"id": "a", "type": "function", "function": {"name": "sky", "arguments": "{\"city\":\"Oslo\"}"}}]},
                {"role": "tool", "tool_call_id": "a", "content": "Rain"},
                {"role": "user", "content": "More"}]
        }),
        Api::Responses => json!({
            "max_output_tokens": 50, "temperature": 0.5, "tool_choice": "required", "instructions": "Be brief",
            "tools": [{"type": "function", "name": "sky", "description": "Looks up", "parameters": schema}],
            "input": [
                {"role": "user", "content": [
                    {"type": "input_text", "text": "Where?"}, {"type": "input_image", "image_url": image}]},
                {"type": "function_call", "id": "fc", "call_id": "a", "name": "sky", "arguments": "{\"city\":\"Oslo\"}"},
                {"type": "function_call_output", "call_id": "a", "output": "Rain"},
                {"role": "user", "content": "More"}]
        }),
        Api::Messages => json!({
            "model": "target", "max_tokens": 50, "temperature": 0.5, "tool_choice": {"type": "any"}, "system": "Be brief",
            "tools": [{"name": "sky", "description": "Looks up", "input_schema": schema}],
            "messages": [
                {"role": "user", "content": [
                    {"type": "text", "text": "Where?"},
                    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA+/"}}]},
                {"role": "assistant", "content": [
                    {"type": "tool_use", "id": "a", "name": "sky", "input": {"city": "Oslo"}}]},
                {"role": "user", "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Rain"}]},
                    {"type": "text", "text": "More"}]}]
        }),
        Api::Converse => json!({
            "model": "target", "inferenceConfig": {"maxTokens": 50, "temperature": 0.5}, "system": [{"text": "Be brief"}],
            "toolConfig": {"toolChoice": {"any": {}}, "tools": [
                {"toolSpec": {"name": "sky", "description": "Looks up", "inputSchema": {"json": schema}}}]},
            "messages": [
                {"role": "user", "content": [
                    {"text": "Where?"}, {"image": {"format": "png", "source": {"bytes": "AA+/"}}}]},
                {"role": "assistant", "content": [
                    {"toolUse": {"toolUseId": "a", "name": "sky", "input": {"city": "Oslo"}}}]},
                {"role": "user", "content": [
                    {"toolResult": {"toolUseId": "a", "content": [{"text": "Rain"}]}}, {"text": "More"}]}]
        }),
        _ => json!({
            "generationConfig": {"maxOutputTokens": 50, "temperature": 0.5},
            "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
            "systemInstruction": {"parts": [{"text": "Be brief"}]},
            "tools": [{"functionDeclarations": [
                {"name": "sky", "description": "Looks up", "parametersJsonSchema": schema}]}],
            "contents": [
                {"role": "user", "parts": [{"text": "Where?"}, {"inlineData": {"mimeType": "image/png", "data": "AA+/"}}]},
                {"role": "model", "parts": [{"functionCall": {"id": "a", "name": "sky", "args": {"city": "Oslo"}}}]},
                {"role": "user", "parts": [
                    {"functionResponse": {"id": "a", "name": "sky", "response": {"output": "Rain"}}}]},
                {"role": "user", "parts": [{"text": "More"}]}]
        }),
    }
}

/// The conversation with what a translation adds for the target.
fn as_sent(api: Api) -> Value {
    let (mut request, mark) = (conversation(api), json!({"type": "ephemeral"}));
    match api {
        Api::Messages => {
            request["system"] = json!([{"type": "text", "text": "Be brief", "cache_control": mark}]);
            for block in ["/tools/0", "/messages/0/content/1", "/messages/2/content/1"] {
                request.pointer_mut(block).unwrap()["cache_control"] = mark.clone();
            }
        }
        Api::Responses => {
            let instructions = request.as_object_mut().unwrap().remove("instructions");
            request["input"][0]["content"][1]["detail"] = json!("auto");
            request["input"][1].as_object_mut().unwrap().remove("id");
            request["input"][3]["content"] = json!([{"type": "input_text", "text": "More"}]);
            request["input"].as_array_mut().unwrap().insert(0, json!({"role": "developer", "content": instructions}));
            request["tools"][0]["strict"] = json!(false);
            (request["model"], request["store"]) = (json!("target"), json!(false));
        }
        Api::Generate => request["contents"][1]["parts"][0]["thoughtSignature"] = json!(PLACEHOLDER),
        _ => {}
    }
    request
}

fn refusal(from: Api, to: Api, body: &Value) -> String {
    try_translate(&Translation { strict: true, ..plan(from, to) }, body).unwrap_err().to_string()
}

#[test]
fn a_conversation_translates_in_every_direction() {
    for (from, to) in directions() {
        let translated = translate_json(from, to, &conversation(from));
        assert_eq!(parse(&translated.body), as_sent(to), "{from:?} to {to:?}");
        assert_eq!(translated.dropped, [""; 0]);
    }
}

#[test]
fn a_strict_translation_refuses_with_a_reason() {
    let (chat, messages, gemini) = (Api::Chat, Api::Messages, Api::Generate);
    let prefill = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "{"}]);
    let audio = json!([{"role": "user", "content": [{"type": "input_audio"}]}]);
    for (from, to, fields, reason) in [
        (chat, messages, json!({"n": 2}), "`n`"),
        (chat, messages, json!({"logprobs": true}), "`logprobs`"),
        (chat, messages, json!({"novel": {}}), "`novel`"),
        (chat, messages, json!({"a private thought": 1}), "unknown field"),
        (chat, messages, json!({"messages": audio}), "`input_audio`"),
        (chat, messages, json!({"response_format": {"type": "json_object"}}), "JSON mode"),
        (messages, chat, json!({"messages": prefill}), "prefilled"),
        (Api::Responses, chat, json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (gemini, chat, json!({"tools": [{"google_search": {}}]}), "provider-run"),
    ] {
        let given = refusal(from, to, &minimal_request(from, fields));
        assert!(given.contains(reason), "{given}");
    }
    for fields in [json!({"n": 2}), json!({"logprobs": true}), json!({"provider": {"zdr": true}})] {
        assert!(try_translate(&plan(chat, messages), &minimal_request(chat, fields)).is_err());
    }
}

#[test]
fn dropped_and_clamped_fields_are_reported() {
    let body =
        minimal_request(Api::Messages, json!({"max_tokens": 9000, "metadata": {"user_id": "u"}, "temperature": 0}));
    let plan = Translation {
        max_output: Some(100),
        streamed: true,
        rules: TargetRules::of("openai", "o3"),
        model: "o3",
        ..plan(Api::Messages, Api::Chat)
    };
    let translated = try_translate(&plan, &body).unwrap();
    assert_eq!(translated.dropped, ["metadata", "max_tokens", "temperature"]);
    let added = json!({"model": "o3", "max_completion_tokens": 100, "stream": true});
    assert_eq!(parse(&translated.body), minimal_request(Api::Chat, added));
}

#[test]
fn signed_reasoning_translates_only_if_it_may_be_dropped() {
    let mut body = conversation(Api::Messages);
    let thinking = json!({"type": "thinking", "thinking": "Hm", "signature": "s"});
    body["messages"][1]["content"].as_array_mut().unwrap().insert(0, thinking);
    assert_eq!(refusal(Api::Messages, Api::Chat, &body), "the history holds signed reasoning");
    let translated =
        try_translate(&Translation { drop_reasoning: true, ..plan(Api::Messages, Api::Chat) }, &body).unwrap();
    assert_eq!((parse(&translated.body), translated.dropped), (conversation(Api::Chat), vec!["thinking".into()]));
}

#[test]
fn disabling_parallel_calls_is_translated() {
    let body =
        minimal_request(Api::Chat, json!({"tools": [{"function": {"name": "f"}}], "parallel_tool_calls": false}));
    let as_messages = parse(&translate_json(Api::Chat, Api::Messages, &body).body);
    assert_eq!(as_messages["tool_choice"], json!({"type": "auto", "disable_parallel_tool_use": true}));
    assert_eq!(parse(&translate_json(Api::Messages, Api::Chat, &as_messages).body)["parallel_tool_calls"], false);
}

#[test]
fn key_order_and_half_surrogates_survive() {
    let schema = r#"{"type":"object","properties":{"z":{"const":"\ud83d \" \\"},"a":{"default":1.50}}}"#;
    let tools = format!(r#"[{{"function":{{"name":"f","parameters":{schema}}}}}]"#);
    let body = format!(r#"{{"messages":[{{"role":"user","content":"a\ud83db"}}],"tools":{tools}}}"#);
    for to in [Api::Messages, Api::Generate] {
        let sent = String::from_utf8(
            translate(&plan(Api::Chat, to), body.as_bytes(), &Carried::new(), 0).unwrap().body.into(),
        )
        .unwrap();
        assert!(sent.contains(schema) && sent.contains("a\u{FFFD}b"), "{sent}");
    }
}

#[test]
fn tool_names_and_ids_map_consistently_and_are_restored() {
    let call = |name| json!({"functionCall": {"name": name, "args": {}}});
    let result = |name, response| json!({"functionResponse": {"name": name, "response": response}});
    let mut contents = vec![json!({"parts": [{"text": "Hi"}]})];
    let round = [
        json!({"role": "model", "parts": [call("a.b"), call("a:b")]}),
        json!({"parts": [result("a:b", json!({"error": "No"})), result("a.b", json!({"n": 1}))]}),
    ];
    contents.extend(round.clone());
    let first = translate_json(Api::Generate, Api::Chat, &json!({"contents": contents}));
    contents.extend(round);
    let later =
        parse(&translate_json(Api::Generate, Api::Chat, &json!({"contents": contents})).body)["messages"].take();
    assert_eq!(parse(&first.body)["messages"].as_array().unwrap(), &later.as_array().unwrap()[..4]);
    let calls = &later[1]["tool_calls"];
    assert_ne!(calls[0]["function"]["name"], calls[1]["function"]["name"]);
    assert_ne!(calls[0]["id"], later[4]["tool_calls"][0]["id"]);
    assert_eq!(later[2], json!({"role": "tool", "tool_call_id": calls[0]["id"], "content": "{\"n\":1}"}));
    assert_eq!(later[3], json!({"role": "tool", "tool_call_id": calls[1]["id"], "content": "Error: No"}));
    let reply = json!({"choices": [{"message": later[1], "finish_reason": "tool_calls"}]});
    let restored = parse(&first.translator.reply(&bytes(&reply), Default::default()).unwrap().0);
    assert_eq!(restored["candidates"][0]["content"]["parts"][1]["functionCall"]["name"], "a:b");
}

#[test]
fn gemini_schemas_become_enforced_json_schemas() {
    let schema = json!({"type": "OBJECT", "required": ["a", "z"], "property_ordering": ["z", "a"],
        "properties": {"a": {"type": "STRING", "nullable": true}, "z": {"type": "INTEGER"}}});
    let config = json!({"responseMimeType": "application/json", "responseSchema": schema});
    let body = minimal_request(Api::Generate, json!({"generationConfig": config}));
    let expected = concat!(
        r#""schema":{"properties":{"z":{"type":"integer"},"a":{"anyOf":[{"type":"string"},{"type":"null"}]}},"#,
        r#""required":["a","z"],"type":"object","additionalProperties":false}"#
    );
    for to in [Api::Chat, Api::Messages] {
        let sent = String::from_utf8(translate_json(Api::Generate, to, &body).body.into()).unwrap();
        assert!(sent.contains(expected), "{sent}");
    }
}
