//! A call is fitted to each fallback, and a conversation's reasoning goes only to the target that signed it.

use serde_json::{Value, json};

use crate::client::{TestRequest, chat_with, post};
use crate::harness::Rig;
use crate::mock::{Mock, ReceivedRequest, Script, pause};
use crate::site::Site;

fn route(targets: &str) -> String {
    let kinds = [("a", "openai"), ("b", "openai"), ("mistral", "mistral"), ("azure", "azure"), ("gemini", "gemini")];
    let others = [("local", "openai-compatible"), ("claude", "anthropic"), ("claude2", "anthropic")];
    let provider = |(name, kind)| {
        format!("[providers.{name}]\nkind = '{kind}'\nbase_url = 'http://{name}'\napi_key_env = 'KEY'\n")
    };
    let providers: String = kinds.into_iter().chain(others).map(provider).collect();
    format!("{providers}[routes.smart]\ntargets = {targets}\n")
}

fn ok(body: Value) -> Script {
    Script::status(200, &body.to_string())
}

fn rejected(status: u16, message: &str) -> Script {
    Script::status(status, &json!({"error": {"message": message}}).to_string())
}

fn chat_answer() -> Script {
    ok(json!({"choices": [{"message": {"content": "So."}, "finish_reason": "stop"}]}))
}

/// The provider at `a` does not have the model, and `others` answers for the rest.
fn without_primary(others: impl Fn(&ReceivedRequest) -> Script + Send + Sync + 'static) -> Mock {
    Mock::new(move |_, seen| if seen.host == "a" { Script::error(404, "") } else { others(seen) })
}

fn last_body(mock: &Mock) -> Value {
    serde_json::from_str(&mock.seen().last().unwrap().body).unwrap()
}

fn hosts(mock: &Mock) -> String {
    mock.seen().iter().map(|seen| seen.host.as_str()).collect::<Vec<_>>().join(" ")
}

fn with_tool_call(id: &str, more: Value) -> TestRequest {
    let call = json!({"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let mut fields = json!({"model": "smart", "messages": [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": "1"}]});
    fields.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    chat_with("", fields)
}

#[tokio::test(start_paused = true)]
async fn ids_roles_and_fields_are_adapted_within_one_dialect() {
    let long_id = "x".repeat(210);
    for (target, id, id_bytes, role, cap) in [
        ("mistral/large", "call_0123456789", 9, "system", "max_tokens"),
        ("b/gpt-4.1", &*long_id, 40, "developer", "max_completion_tokens"),
    ] {
        let mock = without_primary(|_| chat_answer());
        let ask = with_tool_call(id, json!({"store": true, "max_completion_tokens": 5, "novel": 1}));
        let got = ask.to(&mock.behind(&route(&format!("['a/m', '{target}']"))).await).await;
        let sent = last_body(&mock);
        let sent_id = sent["messages"][2]["tool_calls"][0]["id"].as_str().unwrap();
        assert!(sent_id.len() == id_bytes && sent["messages"][3]["tool_call_id"] == sent_id, "{sent}");
        assert!(sent["messages"][0]["role"] == role && sent[cap] == 5 && sent["novel"] == 1, "{sent}");
        assert_eq!(got.header("x-tidegate-dropped") == "store", sent["store"].is_null());
        assert_eq!(sent["store"].is_null(), target.starts_with("mistral"));
        assert!(mock.seen()[0].body.contains(id));
    }
}

#[tokio::test(start_paused = true)]
async fn an_option_that_a_fallback_rejects_is_dropped_and_tried_again_after_a_minute() {
    let mock = without_primary(|seen| match seen.body.contains("temperature") {
        true => rejected(400, "Unsupported parameter: 'temperature' is not supported with this model."),
        false => chat_answer(),
    });
    let rig = mock.behind(&route("['a/m', 'azure/prod']")).await;
    for (number, wait) in [(1, 0.0), (2, 61.0), (3, 0.0)] {
        let got =
            chat_with(&number.to_string(), json!({"model": "smart", "temperature": 0.2, "seed": 1})).to(&rig).await;
        assert_eq!(
            (got.status, got.header("x-tidegate-dropped"), &last_body(&mock)["seed"]),
            (200, "temperature", &json!(1))
        );
        pause(wait).await;
    }
    assert_eq!(hosts(&mock), "a azure azure a azure a azure azure");
}

#[tokio::test(start_paused = true)]
async fn the_first_targets_rejection_is_the_callers_to_see() {
    let mock = Mock::playing([rejected(400, "'temperature' must be at most 2")]);
    let rig = mock.behind(&route("['mistral/large', 'b/m']")).await;
    let got = chat_with("hi", json!({"model": "smart", "temperature": 9})).to(&rig).await;
    assert_eq!((got.status, hosts(&mock).as_str()), (400, "mistral"));
}

#[tokio::test(start_paused = true)]
async fn a_fallbacks_own_4xx_moves_on_and_no_repair_changes_the_meaning() {
    for status in [400, 403, 422] {
        let mock =
            without_primary(
                move |seen| if seen.host == "local" { rejected(status, "`n` is unknown") } else { chat_answer() },
            );
        let rig = mock.behind(&route("['a/m', 'local/m', 'b/m']")).await;
        let got = chat_with("hi", json!({"model": "smart", "n": 2})).to(&rig).await;
        assert_eq!((got.status, hosts(&mock).as_str()), (200, "a local b"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_translated_stream_does_without_stream_options_if_they_are_rejected() {
    let mock = Mock::new(|_, seen| match seen.body.contains("stream_options") {
        true => Script::status(422, r#"{"detail":[{"loc":["body","stream_options"],"msg":"Extra inputs"}]}"#),
        false => Script::stream().send(
            "data: {\"choices\":[{\"delta\":{\"content\":\"So.\"},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n",
        ),
    });
    let body = json!({"model": "smart", "stream": true, "messages": [{"role": "user", "content": "hi"}]});
    let got = post("/v1/messages", body.to_string()).to(&mock.behind(&route("['local/m']")).await).await;
    assert!(got.body.contains("So.") && got.body.contains("message_stop") && mock.seen().len() == 2, "{got:?}");
}

#[tokio::test(start_paused = true)]
async fn tools_go_to_responses_at_openais_current_models_and_to_chat_where_there_is_no_responses() {
    let message = json!({"type": "message", "content": [{"type": "output_text", "text": "So."}]});
    let mock = without_primary(move |seen| match (seen.host.as_str(), seen.uri.as_str()) {
        ("b", "/v1/responses") => ok(json!({"status": "completed", "output": [message]})),
        ("local", "/v1/chat/completions") => chat_answer(),
        _ => Script::status(404, "Not Found"),
    });
    let ask = with_tool_call("a", json!({"tools": [{"type": "function", "function": {"name": "f"}}]}));
    let got = ask.to(&mock.behind(&route("['a/m', 'b/gpt-6.2-sol']")).await).await;
    assert_eq!(
        (&got.json()["choices"][0]["message"]["content"], &last_body(&mock)["store"]),
        (&json!("So."), &json!(false))
    );
    let ask = post("/v1/responses", r#"{"model":"smart","input":"hi"}"#);
    let got = ask.to(&mock.behind(&route("['local/m']")).await).await;
    assert_eq!(
        (&got.json()["output"][0]["content"][0]["text"], hosts(&mock).as_str()),
        (&json!("So."), "a b local local")
    );
}

#[tokio::test(start_paused = true)]
async fn a_translated_prewarm_is_answered_without_a_paid_call() {
    let mock = without_primary(|_| chat_answer());
    let messages = json!([{"role": "user", "content": "hi"}]);
    let ask = post("/v1/messages", json!({"model": "smart", "max_tokens": 0, "messages": messages}).to_string());
    let got = ask.to(&mock.behind(&route("['b/m']")).await).await;
    assert_eq!((got.status, &got.json()["content"], got.header("x-tidegate-dropped")), (200, &json!([]), "prewarm"));
    let body = json!({"model": "smart", "input": "hi", "stream": true, "prompt_cache_options": {"prewarm": true}});
    let got = post("/v1/responses", body.to_string()).to(&mock.behind(&route("['a/m', 'claude/m']")).await).await;
    assert!(got.body.contains("response.completed") && hosts(&mock) == "a", "{got:?}");
}

#[tokio::test(start_paused = true)]
async fn gemini_stopping_for_no_reason_and_with_no_text_is_a_failure() {
    for streamed in [false, true] {
        let frame =
            move |json: Value| if streamed { Script::stream().send(format!("data: {json}\n\n")) } else { ok(json) };
        let mock = Mock::new(move |_, seen| match seen.host.as_str() {
            "gemini" => frame(json!({"candidates": [{"finishReason": "OTHER"}]})),
            _ => frame(json!({"choices": [{"delta": {"content": "So."}, "finish_reason": "stop"}]})),
        });
        let rig = mock.behind(&route("['gemini/m', 'b/m']")).await;
        let got = chat_with("hi", json!({"model": "smart", "stream": streamed})).to(&rig).await;
        assert_eq!(got.header("x-tidegate-served-by"), "b/m", "{got:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_strict_route_skips_a_target_that_would_lose_an_offered_tool() {
    let ask = post("/v1/responses", r#"{"model":"smart","input":"hi","tools":[{"type":"web_search"}]}"#);
    let mock = without_primary(|_| chat_answer());
    let toml = route("['a/m', 'mistral/large']");
    assert_eq!(ask.clone().to(&mock.behind(&toml).await).await.header("x-tidegate-dropped"), "web_search");
    assert!(ask.to(&mock.behind(&format!("{toml}strict = true")).await).await.body.contains("provider-run tool"));
}

/// Anthropic under two API keys. Each signs with its host's name, and rejects the other's signatures.
fn signing(is_down: impl Fn(&ReceivedRequest) -> bool + Send + Sync + 'static) -> Mock {
    Mock::new(move |index, seen| {
        let signature = format!("by {}.", seen.host);
        if is_down(seen) {
            return Script::error(404, "");
        } else if seen.body.matches("\"by ").count() > seen.body.matches(&signature).count() {
            return rejected(400, "messages.1.content.0: Invalid `signature` in `thinking` block");
        }
        let thinking =
            json!({"type": "thinking", "thinking": "A private thought", "signature": format!("{signature}{index}")});
        let call = json!({"type": "tool_use", "id": format!("t{index}"), "name": "f", "input": {}});
        ok(json!({"content": [thinking, call], "stop_reason": "tool_use"}))
    })
}

/// Sends the conversation, and appends the answer and its tool's result.
async fn take_turn(messages: &mut Vec<Value>, rig: &Rig) -> String {
    let body = json!({"model": "smart", "tools": [{"name": "f"}], "messages": messages});
    let got = post("/v1/messages", body.to_string()).to(rig).await;
    let content = got.json()["content"].take();
    let result = json!({"type": "tool_result", "tool_use_id": content[1]["id"], "content": messages.len().to_string()});
    messages.extend([json!({"role": "assistant", "content": content}), json!({"role": "user", "content": [result]})]);
    got.header("x-tidegate-served-by").to_owned()
}

#[tokio::test(start_paused = true)]
async fn each_key_gets_only_its_own_signatures_also_on_the_way_back() {
    let mock = signing(|seen| seen.host == "claude" && (1..=2).contains(&seen.body.matches("tool_result").count()));
    let rig = mock.behind(&route("['claude/m', 'claude2/m']")).await;
    let (mut messages, mut signatures) = (vec![json!({"role": "user", "content": "hi"})], Vec::new());
    for _ in 0..5 {
        take_turn(&mut messages, &rig).await;
        signatures.push(mock.seen().last().unwrap().body.matches("\"by ").count());
    }
    assert_eq!(hosts(&mock), "claude claude claude2 claude claude2 claude claude");
    assert_eq!(signatures, [0, 0, 1, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_conversation_stays_with_its_key_across_a_restart() {
    let mock = signing(|_| false);
    let (site, toml) = (Site::new(mock.dial()), route("[['claude/m', 'claude2/m']]"));
    let mut conversations: Vec<_> = (0..10).map(|n| vec![json!({"role": "user", "content": n.to_string()})]).collect();
    let mut homes = Vec::new();
    for _ in 0..2 {
        let rig = site.replica(&toml).await;
        for messages in &mut conversations {
            homes.push(take_turn(messages, &rig).await);
        }
        rig.engine.close().await;
    }
    assert!(homes[..10] == homes[10..] && homes.contains(&"claude2/m".into()), "{homes:?}");
    assert!(mock.seen().len() == 20 && mock.seen()[10..].iter().all(|seen| seen.body.contains("\"by ")));
}

#[tokio::test(start_paused = true)]
async fn signatures_of_unknown_origin_are_dropped_once_the_target_rejects_them() {
    let mock = signing(|_| false);
    let mut messages = vec![json!({"role": "user", "content": "hi"})];
    take_turn(&mut messages, &mock.behind(&route("['claude2/m']")).await).await;
    let rig = mock.behind(&route("['claude/m', 'claude2/m']")).await;
    for _ in 0..2 {
        assert_eq!(take_turn(&mut messages, &rig).await, "claude/m");
    }
    assert_eq!(hosts(&mock), "claude2 claude claude claude");
}

#[tokio::test(start_paused = true)]
async fn carried_reasoning_survives_a_restart_and_is_not_stored_in_the_clear() {
    let mock = signing(|_| false);
    let (site, mut messages) = (Site::new(mock.dial()), vec![json!({"role": "user", "content": "hi"})]);
    for _ in 0..2 {
        let rig = site.replica(&route("['claude/m']")).await;
        let got = chat_with("", json!({"model": "smart", "messages": messages})).to(&rig).await;
        let message = got.json()["choices"][0]["message"].take();
        let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "1"});
        messages.extend([message, result]);
        rig.engine.close().await;
    }
    assert_eq!(last_body(&mock)["messages"][1]["content"][0]["thinking"], "A private thought");
    for file in std::fs::read_dir(site.dir.path()).unwrap() {
        assert!(!String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).contains("private thought"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_the_caller_sends_by_id_reaches_another_target_as_text() {
    let message = json!({"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": "First."}]});
    let completed = json!({"type": "response.completed", "response": {"id": "resp_1", "output": [message]}});
    let mock = Mock::new(move |index, seen| match (index, seen.host.as_str()) {
        (0, _) => Script::stream().send(format!("event: response.completed\ndata: {completed}\n\n")),
        (1, _) => Script::error(404, ""),
        (_, "mistral") => chat_answer(),
        _ => Script::ok(),
    });
    let rig = mock.behind(&route("['a/m', 'mistral/large']")).await;
    let ask = |input: &[Value]| {
        post("/v1/responses", json!({"model": "smart", "input": input, "stream": input.len() == 1}).to_string())
    };
    let user = |text| json!({"role": "user", "content": text});
    let mut input = vec![user("1")];
    ask(&input).to(&rig).await;
    input.extend([json!({"type": "item_reference", "id": "msg_1"}), user("2")]);
    let got = ask(&input).to(&rig).await;
    assert_eq!(last_body(&mock)["messages"][1], json!({"role": "assistant", "content": "First."}));
    input.extend([json!({"type": "item_reference", "id": got.json()["output"][0]["id"]}), user("3")]);
    ask(&input).to(&rig).await;
    let back = last_body(&mock)["input"].take();
    assert_eq!((&back[1]["id"], &back[3]), (&json!("msg_1"), &json!({"role": "assistant", "content": "So."})));
}

#[tokio::test(start_paused = true)]
async fn a_compatible_server_gets_the_reasoning_field_that_its_error_asks_for() {
    for (field, error) in [
        ("reasoning_content", "thinking is enabled but reasoning_content is missing in assistant tool call message"),
        ("thought_signature", "Function call is missing a thought_signature in functionCall parts."),
    ] {
        let mock =
            without_primary(move |seen| if seen.body.contains(field) { chat_answer() } else { rejected(400, error) });
        let ask = with_tool_call("a", json!({"tools": [{"type": "function", "function": {"name": "f"}}]}));
        let got = ask.to(&mock.behind(&route("['a/m', 'local/m']")).await).await;
        assert_eq!((got.status, hosts(&mock).as_str()), (200, "a local local"));
    }
}

#[tokio::test(start_paused = true)]
async fn claude_code_is_told_to_compact_without_waiting_out_a_larger_targets_outage() {
    let mock = Mock::new(|_, seen| match seen.host.as_str() {
        "claude" => Script::error(503, ""),
        _ => Script::error(400, "context_length_exceeded"),
    });
    let body = json!({"model": "smart", "messages": [{"role": "user", "content": "hi"}]});
    let ask = post("/v1/messages", body.to_string()).header("user-agent", "claude-cli/2.1.361");
    let got = ask.to(&mock.behind(&route("['claude/big', 'b/small']")).await).await;
    assert!(got.body.contains("prompt is too long") && got.took < 10.0, "{got:?}");
}

#[tokio::test(start_paused = true)]
async fn codexs_custom_tools_are_translated_for_a_local_model_but_not_for_a_proxy_to_openai() {
    let body = json!({"model": "smart", "input": "hi", "tools": [{"type": "custom", "name": "apply_patch"}]});
    let ask = post("/v1/responses", body.to_string())
        .header("originator", "codex_exec")
        .header("user-agent", "codex_exec/0.182.0");
    for (targets, path) in [("['local/qwen']", "/v1/chat/completions"), ("['local/gpt-5.5']", "/v1/responses")] {
        let mock = Mock::playing([Script::ok()]);
        ask.clone().to(&mock.behind(&route(targets)).await).await;
        assert!(mock.seen()[0].uri == path && mock.seen()[0].body.contains("apply_patch"));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_leave_a_target_that_keeps_cutting_its_streams() {
    let chunk = "data: {\"choices\":[{\"delta\":{\"content\":\"So\"}}]}\n\n";
    let mock = Mock::playing([Script::stream().send(chunk).wait(70.0).send(chunk).then_break()]);
    let rig = mock.behind(&route("['a/m', 'b/m']")).await;
    for opening in ["hi", "hi", "hi", "other"] {
        chat_with(opening, json!({"model": "smart", "stream": true})).to(&rig).await;
    }
    assert_eq!(hosts(&mock), "a a b a");
    let mock = Mock::playing([Script::stream().send(chunk).then_break()]);
    let rig = mock.behind(&route("['a/m', 'b/m']")).await;
    for (opening, wait) in [("1", 0.0), ("2", 0.0), ("3", 0.0), ("4", 61.0), ("5", 0.0)] {
        chat_with(opening, json!({"model": "smart", "stream": true})).to(&rig).await;
        pause(wait).await;
    }
    assert_eq!(hosts(&mock), "a a a b a");
}

fn responses(fields: Value) -> TestRequest {
    let mut body = json!({"model": "smart"});
    body.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap());
    post("/v1/responses", body.to_string())
}

/// The primary lacks the model for its first request only.
fn with_short_outage() -> Mock {
    Mock::new(|index, seen| match seen.host.as_str() {
        "a" if index == 0 => Script::error(404, ""),
        "a" => Script::ok(),
        _ => chat_answer(),
    })
}

#[tokio::test(start_paused = true)]
async fn a_translated_response_can_be_continued_by_its_id_at_the_primary() {
    let mock = with_short_outage();
    let rig = mock.behind(&route("['a/m', 'mistral/large']")).await;
    let id = responses(json!({"input": "1"})).to(&rig).await.json()["id"].take();
    responses(json!({"input": "2", "previous_response_id": id})).to(&rig).await;
    let sent = last_body(&mock);
    let texts = ["/input/0/content", "/input/1/content/0/text", "/input/2/content"].map(|at| sent.pointer(at).unwrap());
    assert!(texts == ["1", "So.", "2"] && sent["previous_response_id"].is_null() && hosts(&mock) == "a mistral a");
}

#[tokio::test(start_paused = true)]
async fn a_history_that_a_fallback_compacted_is_readable_at_the_primary() {
    let mock = with_short_outage();
    let rig = mock.behind(&route("['a/m', 'mistral/large']")).await;
    let input = json!([{"role": "user", "content": "1"}, {"type": "compaction_trigger"}]);
    let output = responses(json!({"input": input})).to(&rig).await.json()["output"].take();
    assert!(output[0]["type"] == "compaction" && mock.seen()[1].body.contains("summary"));
    responses(json!({"input": output})).to(&rig).await;
    assert_eq!(last_body(&mock)["input"], json!([{"role": "user", "content": "A summary of the work so far:\nSo."}]));
}

#[tokio::test(start_paused = true)]
async fn conversations_that_start_alike_each_stay_with_their_own_key() {
    let mock = signing(|_| false);
    let rig = mock.behind(&route("[['claude/m', 'claude2/m']]")).await;
    let (mut conversations, mut homes) = (vec![vec![json!({"role": "user", "content": "hi"})]; 8], Vec::new());
    for _ in 0..3 {
        for messages in &mut conversations {
            homes.push(take_turn(messages, &rig).await);
        }
    }
    assert!(homes[..16] == homes[8..] && homes.iter().any(|home| *home != homes[0]), "{homes:?}");
    assert_eq!(mock.seen().len(), 24);
}

#[tokio::test(start_paused = true)]
async fn an_agents_web_search_is_not_answered_without_the_search() {
    let tools = json!([{"type": "web_search_20250305", "name": "web_search"}]);
    let body = json!({"model": "smart", "tools": tools, "messages": [{"role": "user", "content": "hi"}]});
    let (ask, mock) = (post("/v1/messages", body.to_string()), Mock::playing([chat_answer()]));
    let rig = mock.behind(&route("['b/m']")).await;
    assert_eq!(ask.clone().header("user-agent", "claude-cli/2.1.361").to(&rig).await.status, 400);
    assert!(ask.to(&rig).await.status == 200 && mock.seen()[0].body.contains("unavailable"));
}

#[tokio::test(start_paused = true)]
async fn a_fallbacks_reason_for_a_rejection_reaches_the_caller_but_not_the_log() {
    let mock = without_primary(|_| rejected(400, "I dislike this prompt"));
    let rig = mock.behind(&route("['a/m', 'claude/m']")).await;
    let got = chat_with("hi", json!({"model": "smart"})).to(&rig).await;
    assert!(got.body.contains("claude/m said: I dislike this prompt"), "{got:?}");
    assert!(!rig.events_starting_with("").concat().contains("dislike"));
}
