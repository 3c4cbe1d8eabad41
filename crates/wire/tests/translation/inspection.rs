use tidegate_wire::{Binding, binding_of, last_user_text, without_reasoning};

use super::*;

#[test]
fn state_files_and_used_provider_tools_bind_a_call_to_its_account() {
    let file = json!([{"role": "user", "content": [{"type": "image", "source": {"type": "file", "file_id": "f"}}]}]);
    let lookalike = json!([{"name": "f", "input_schema": {"properties": {"file_id": {}, "container": {}}}}]);
    for (api, fields, binding) in [
        (Api::Chat, json!({}), Binding::Free),
        (Api::Responses, json!({"previous_response_id": null, "background": false}), Binding::Free),
        (Api::Responses, json!({"conversation": "c"}), Binding::Account("conversation")),
        (Api::Responses, json!({"input": [{"type": "item_reference", "id": "rs_1"}]}), Binding::Reasoning),
        (Api::Responses, json!({"input": [{"id": "fc_1"}]}), Binding::Account("a stored item")),
        (Api::Responses, json!({"tools": [{"type": "mcp"}]}), Binding::Free),
        (Api::Responses, json!({"input": [{"type": "mcp_call"}]}), Binding::Account("a provider-run tool")),
        (Api::Messages, json!({"messages": file}), Binding::Account("an uploaded file")),
        (Api::Messages, json!({"tools": lookalike}), Binding::Free),
        (Api::Generate, json!({"cached_content": "c"}), Binding::Account("cachedContent")),
    ] {
        assert_eq!(binding_of(api, &bytes(&minimal_request(api, fields.clone()))), binding, "{fields}");
    }
}

#[test]
fn signed_reasoning_is_found_and_removed() {
    let text = json!({"type": "text", "text": "Hi"});
    for (api, signed, bare) in [
        (
            Api::Chat,
            json!({"messages": [{"tool_calls": [{"id": "a", "extra_content": {"google": {"thought_signature": "s"}}}]}]}),
            json!({"messages": [{"tool_calls": [{"id": "a"}]}]}),
        ),
        (
            Api::Responses,
            json!({"input": [{"type": "reasoning", "encrypted_content": "s"}, {"type": "function_call", "id": "fc"}]}),
            json!({"input": [{"type": "function_call"}]}),
        ),
        (
            Api::Messages,
            json!({"novel": 1, "messages": [{"content": [{"type": "thinking", "signature": "s"}, text]}]}),
            json!({"novel": 1, "messages": [{"content": [text]}]}),
        ),
        (
            Api::Generate,
            json!({"contents": [{"role": "model", "parts": [{"text": "Hi", "thoughtSignature": "s"}]}]}),
            json!({"contents": [{"role": "model", "parts": [{"text": "Hi"}]}]}),
        ),
    ] {
        assert_eq!(binding_of(api, &bytes(&signed)), Binding::Reasoning);
        assert_eq!(parse(&without_reasoning(api, &bytes(&signed), 2).unwrap()), bare);
        assert_eq!(parse(&without_reasoning(api, &bytes(&signed), 0).unwrap()), signed);
    }
}

#[test]
fn the_last_user_text_is_never_a_tool_result() {
    for api in CALLERS {
        let body = bytes(&minimal_request(api, json!({})));
        let last = last_user_text(api, &body).unwrap();
        assert_eq!((last.text.as_str(), &body[last.span]), ("Hi", &b"\"Hi\""[..]));
    }
    let mixed = json!([{"type": "tool_result", "content": "1"}, {"type": "text", "text": "Hi"}]);
    for (api, message) in [
        (Api::Chat, json!({"role": "tool", "content": "1"})),
        (Api::Messages, json!({"role": "user", "content": mixed})),
    ] {
        assert_eq!(last_user_text(api, &bytes(&json!({"messages": [message]}))), None);
    }
}
