//! The Responses API over WebSocket: each `response.create` is treated as an HTTP call is.

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::time::Instant;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::client::{chat, get};
use crate::harness::{KEY, Rig, settings};
use crate::keys::Keys;
use crate::mock::{Mock, ReceivedRequest, Script, pause};
use crate::queueing::limited;

const SMALL_MEMORY: &str = "[server]\nmax_body = '1MB'\nmax_body_memory = '4MB'";

struct Client(WebSocketStream<DuplexStream>);

/// The `Err` is the status with which the handshake was refused.
async fn connect_with(rig: &Rig, headers: &[(&'static str, &str)]) -> Result<Client, u16> {
    let mut request = "ws://localhost/v1/responses".into_client_request().unwrap();
    for (name, value) in [("authorization", "Bearer sk-callers-own")].iter().chain(headers) {
        request.headers_mut().insert(*name, value.parse().unwrap());
    }
    match client_async(request, rig.connect()).await {
        Ok((socket, _)) => Ok(Client(socket)),
        Err(Error::Http(reply)) => Err(reply.status().as_u16()),
        Err(error) => panic!("{error}"),
    }
}

async fn connect(rig: &Rig) -> Client {
    connect_with(rig, &[]).await.unwrap()
}

impl Client {
    async fn send(&mut self, message: Value) {
        self.0.send(Message::text(message.to_string())).await.unwrap();
    }

    async fn create(&mut self, fields: Value) {
        let mut message = json!({"type": "response.create", "model": "m", "store": false, "input": "hi"});
        message.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.send(message).await;
    }

    async fn next(&mut self) -> Value {
        serde_json::from_str(self.0.next().await.unwrap().unwrap().to_text().unwrap()).unwrap()
    }

    /// Reads up to the next event that ends a response.
    async fn until_end(&mut self) -> Vec<Value> {
        let mut events = vec![self.next().await];
        let ends = ["error", "response.completed", "response.incomplete", "response.failed"];
        while !ends.iter().any(|end| events.last().unwrap()["type"] == *end) {
            events.push(self.next().await);
        }
        events
    }

    async fn end(&mut self) -> Value {
        self.until_end().await.pop().unwrap()
    }

    async fn ask(&mut self, fields: Value) -> Value {
        self.create(fields).await;
        self.end().await
    }

    async fn close_code(&mut self) -> u16 {
        match self.0.next().await {
            Some(Ok(Message::Close(Some(frame)))) => frame.code.into(),
            other => panic!("{other:?}"),
        }
    }
}

fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

fn item(index: usize) -> Value {
    json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": index.to_string()}]})
}

fn begun(index: usize) -> Script {
    Script::stream()
        .send(event(json!({"type": "response.created", "response": {"id": format!("resp_{index}")}})))
        .send(event(json!({"type": "response.output_item.done", "output_index": 0, "item": item(index)})))
}

fn answer(index: usize, seconds: f64) -> Script {
    let usage = json!({"input_tokens": 10, "output_tokens": 5});
    let response = json!({"id": format!("resp_{index}"), "status": "completed", "output": [], "usage": usage});
    begun(index).wait(seconds).send(event(json!({"type": "response.completed", "response": response})))
}

fn answering(seconds: f64) -> Mock {
    Mock::new(move |index, _| answer(index, seconds))
}

fn body(seen: &ReceivedRequest) -> Value {
    serde_json::from_str(&seen.body).unwrap()
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn error_of(event: &Value) -> (u64, &str) {
    (event["status"].as_u64().unwrap_or(0), event["error"]["code"].as_str().unwrap_or_default())
}

fn kinds(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["type"].as_str().unwrap()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_previous_response_is_expanded_unless_only_the_provider_has_it() {
    let mock = answering(0.0);
    let rig = mock.behind("").await;
    let mut client = connect(&rig).await;
    let prepared = client.ask(json!({"generate": false, "input": "a"})).await["response"]["id"].clone();
    client.ask(json!({"previous_response_id": prepared, "input": []})).await;
    let second = client.ask(json!({"previous_response_id": "resp_0", "input": [user("b")]})).await;
    assert_eq!(second["response"]["previous_response_id"], "resp_0");
    let expected = json!({"model": "m", "store": false, "stream": true, "input": [user("a"), item(0), user("b")]});
    assert_eq!(body(&mock.seen()[1]), expected);

    let not_found = (400, "previous_response_not_found");
    assert_eq!(error_of(&client.ask(json!({"previous_response_id": prepared, "store": true})).await), not_found);
    assert_eq!(error_of(&connect(&rig).await.ask(json!({"previous_response_id": "resp_1"})).await), not_found);

    client.ask(json!({"previous_response_id": "resp_stored", "store": true, "input": "c"})).await;
    client.ask(json!({"previous_response_id": "resp_2", "store": true, "input": "d"})).await;
    let last = body(&mock.seen()[3]);
    assert_eq!(last["previous_response_id"], "resp_stored");
    assert_eq!(last["input"], json!([user("c"), item(2), user("d")]));
}

#[tokio::test(start_paused = true)]
async fn a_compaction_item_replaces_the_earlier_items() {
    let compaction = json!({"type": "compaction", "encrypted_content": "x"});
    let response = json!({"id": "resp_0", "status": "completed", "output": [compaction, item(0)]});
    let compacted = begun(0).send(event(json!({"type": "response.completed", "response": response})));
    let mock = Mock::playing([compacted, answer(1, 0.0)]);
    let mut client = connect(&mock.behind("").await).await;
    client.ask(json!({})).await;
    client.ask(json!({"previous_response_id": "resp_0", "input": "b"})).await;
    assert_eq!(body(&mock.seen()[1])["input"], json!([compaction, item(0), user("b")]));
}

#[tokio::test(start_paused = true)]
async fn lanes_run_side_by_side_each_in_order_and_can_fork() {
    let mock = answering(10.0);
    let mut client = connect(&mock.behind("").await).await;
    client.ask(json!({"stream_id": "a", "input": "0"})).await;
    for (lane, previous) in [("a", "resp_0"), ("b", "resp_0"), ("a", "resp_1")] {
        client.create(json!({"stream_id": lane, "previous_response_id": previous, "input": lane})).await;
        pause(1.0).await;
    }
    let mut ends = Vec::new();
    for _ in 0..3 {
        let events = client.until_end().await;
        assert!(events.iter().all(|event| event["stream_id"].is_string()));
        ends.push(events.last().unwrap()["stream_id"].clone());
    }
    assert_eq!((json!(ends), mock.times()), (json!(["a", "b", "a"]), vec![0.0, 10.0, 11.0, 20.0]));
    assert_eq!(body(&mock.seen()[2])["input"], json!([user("0"), item(0), user("b")]));
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_in_the_same_queue_as_http_calls_and_gets_keep_alives() {
    let mock = Mock::playing([Script::ok().after(100.0), answer(1, 0.0)]);
    let rig = mock.behind(&limited("concurrency = 1")).await;
    let _call = chat("hi").spawn(&rig);
    pause(1.0).await;
    let mut client =
        connect_with(&rig, &[("x-tidegate-profile", "batch"), ("x-tidegate-agent", "coder")]).await.unwrap();
    client.create(json!({})).await;
    let events = client.until_end().await;
    assert_eq!(kinds(&events), ["keepalive", "response.created", "response.output_item.done", "response.completed"]);
    assert_eq!((&events[1]["headers"]["x-tidegate-attempts"], mock.times()), (&json!("1"), vec![0.0, 100.0]));
    let calls = get("/tidegate/v1/calls").to(&rig).await.json();
    assert!(calls["calls"].as_array().unwrap().iter().any(|call| call["agent"] == "coder"), "{calls}");
}

#[tokio::test(start_paused = true)]
async fn the_loop_guard_stops_a_socket_that_repeats_itself() {
    let mut client = connect(&Mock::playing([answer(0, 0.0)]).behind("").await).await;
    for _ in 0..200 {
        let end = client.ask(json!({})).await;
        if end["type"] == "error" {
            return assert_eq!(error_of(&end).1, "guard");
        }
    }
    panic!("no guard acted");
}

#[tokio::test(start_paused = true)]
async fn every_failure_ends_the_response_once_and_leaves_the_socket_usable() {
    let failed = json!({"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}});
    let flat_error = json!({"type": "error", "code": "rate_limit_exceeded", "message": "Slow down."});
    for (script, kind, status) in [
        (Script::error(400, "invalid_value"), "error", 400),
        (Script::status(404, "<html>Not here</html>"), "error", 404),
        (Script::status(400, r#"{"error": {"code": 400, "message": "No."}}"#), "error", 400),
        (begun(1).then_break(), "error", 502),
        (begun(1).wait(1.0).send(event(flat_error)), "error", 429),
        (Script::stream().send(event(failed.clone())), "response.failed", 0),
        (begun(1).wait(1.0).send(event(failed)), "response.failed", 0),
    ] {
        let mock = Mock::playing([answer(0, 0.0), script, answer(2, 0.0)]);
        let mut client = connect(&mock.behind("").await).await;
        client.ask(json!({})).await;
        let end = client.ask(json!({"previous_response_id": "resp_0", "stream_id": "a"})).await;
        assert_eq!((&end["type"], error_of(&end).0, &end["stream_id"]), (&json!(kind), status, &json!("a")), "{end}");
        assert!(kind != "error" || (end["error"]["message"].is_string() && !end["error"]["code"].is_number()));
        assert_eq!(client.ask(json!({"previous_response_id": "resp_0"})).await["response"]["id"], "resp_2");
    }
}

#[tokio::test(start_paused = true)]
async fn bad_messages_get_errors_and_reach_no_provider() {
    let mock = answering(0.0);
    let mut client = connect(&mock.behind("").await).await;
    for text in [
        "",
        "[]",
        "{}",
        r#"{"type": "response.create", "input": 1}"#,
        r#"{"type": "response.create", "stream_id": 1}"#,
        r#"{"type": "response.create", "generate": "no"}"#,
        r#"{"type": "response.create", "model": "a", "model": "b"}"#,
        r#"{"type": "content_part_buffer.create"}"#,
    ] {
        client.0.send(Message::text(text)).await.unwrap();
        assert_eq!(error_of(&client.next().await), (400, "invalid_request"), "{text}");
    }
    client.send(json!({"type": "response.processed", "response_id": "resp_0"})).await;
    assert_eq!((&client.ask(json!({})).await["type"], mock.seen().len()), (&json!("response.completed"), 1));
}

#[tokio::test(start_paused = true)]
async fn an_interrupt_or_a_closed_socket_cancels_the_call() {
    let mock = answering(50.0);
    let rig = mock.behind("").await;
    let mut client = connect(&rig).await;
    client.create(json!({})).await;
    pause(1.0).await;
    let interrupt = json!({"type": "response.interrupt", "response_id": "resp_0", "mode": "discard_partial_items"});
    client.send(interrupt.clone()).await;
    let events = client.until_end().await;
    assert_eq!(kinds(&events)[2..], ["response.interrupt.accepted", "response.incomplete"]);
    assert_eq!(events[3]["response"]["incomplete_details"]["reason"], "interrupted");
    client.send(interrupt).await;
    assert_eq!(client.next().await["type"], "response.interrupt.failed");

    client.create(json!({"previous_response_id": "resp_0", "input": "b"})).await;
    pause(1.0).await;
    drop(client);
    pause(1.0).await;
    assert_eq!(body(&mock.seen()[1])["input"], json!([user("hi"), item(0), user("b")]));
    let closed_at: Vec<_> = mock.connections.lock().unwrap().iter().map(|(_, closed)| closed.map(f64::round)).collect();
    assert_eq!((closed_at, rig.engine.memory().used()), (vec![Some(1.0), Some(2.0)], 0));
}

#[tokio::test(start_paused = true)]
async fn codexs_headers_travel_in_messages_and_the_handshakes_own_do_not() {
    let script = answer(0, 0.0)
        .header("x-codex-turn-state", "state")
        .header("x-codex-primary-used-percent", "12.5")
        .header("openai-model", "other");
    let mock = Mock::playing([script]);
    let headers = [("openai-beta", "responses_websockets=2026-02-06, other=v1"), ("idempotency-key", "once")];
    let mut client = connect_with(&mock.behind("").await, &headers).await.unwrap();
    let metadata = json!({
        "ws_request_header_x_openai_internal_codex_responses_lite": "true",
        "ws_request_header_authorization": "Bearer another",
        "x-codex-turn-state": "earlier",
    });
    client.create(json!({"client_metadata": metadata})).await;
    let events = client.until_end().await;
    assert_eq!(events[0], json!({"type": "response.metadata", "headers": {"x-codex-turn-state": "state"}}));
    assert_eq!(events[1]["rate_limits"], json!({"primary": {"used_percent": 12.5}}));
    assert_eq!(events[2]["headers"]["openai-model"], "other");
    let sent = &mock.seen()[0].headers;
    assert_eq!(
        ["x-openai-internal-codex-responses-lite", "x-codex-turn-state", "authorization", "openai-beta"]
            .map(|name| sent[name].to_str().unwrap()),
        ["true", "earlier", "Bearer sk-callers-own", "other=v1"]
    );
    assert!(!sent.contains_key("sec-websocket-key"));
    assert_eq!(client.ask(json!({"input": "another"})).await["type"], "response.completed");
}

#[tokio::test(start_paused = true)]
async fn a_tidegate_key_is_checked_for_each_request_and_only_relaying_needs_passthrough() {
    let (keys, mock) = (Keys::new(), answering(0.0));
    let bearer = format!("Bearer {}", keys.create("coder", |entry| entry.routes = vec!["m".into()]));
    let rig = keys.before(&mock, "").await;
    let key = ("authorization", &*bearer);
    assert_eq!(connect_with(&rig, &[]).await.err(), Some(401));
    assert_eq!(connect_with(&rig, &[key, ("x-tidegate-websocket", "relay")]).await.err(), Some(403));
    assert_eq!(connect_with(&rig, &[key, ("x-tidegate-websocket", "other")]).await.err(), Some(400));
    let mut client = connect_with(&rig, &[key]).await.unwrap();
    assert_eq!(client.ask(json!({})).await["type"], "response.completed");
    assert_eq!(mock.seen()[0].headers["authorization"], format!("Bearer {KEY}"));
    assert_eq!(error_of(&client.ask(json!({"model": "dear"})).await).0, 403);

    let others = Keys::new();
    others.create("another", |_| ());
    rig.gateway.reload(others.before(&mock, "").await.engine.settings().clone()).unwrap();
    assert_eq!((error_of(&client.ask(json!({})).await).0, mock.seen().len()), (401, 1));
}

#[tokio::test(start_paused = true)]
async fn a_web_page_cannot_open_a_socket_on_a_gateway_without_keys() {
    let rig = answering(0.0).behind("").await;
    assert_eq!(connect_with(&rig, &[("origin", "https://page.test")]).await.err(), Some(403));
}

#[tokio::test(start_paused = true)]
async fn a_reload_applies_to_the_next_request_and_keeps_the_conversation() {
    let at = |host: &str| format!("[providers.main]\nkind = 'openai'\nbase_url = 'http://{host}'");
    let mock = answering(0.0);
    let rig = mock.behind(&at("old")).await;
    let mut client = connect(&rig).await;
    client.ask(json!({})).await;
    rig.gateway.reload(settings(&at("new"))).unwrap();
    client.ask(json!({"previous_response_id": "resp_0", "input": []})).await;
    let last = &mock.seen()[1];
    assert_eq!((&*last.host, &body(last)["input"]), ("new", &json!([user("hi"), item(0)])));
}

#[tokio::test(start_paused = true)]
async fn a_drain_finishes_responses_in_flight_refuses_the_rest_and_closes_sockets() {
    let rig = answering(20.0).behind(&limited("concurrency = 1")).await;
    let (mut busy, mut queued, mut idle) = (connect(&rig).await, connect(&rig).await, connect(&rig).await);
    for client in [&mut busy, &mut queued] {
        client.create(json!({})).await;
        pause(1.0).await;
    }
    rig.engine.begin_shutdown();
    let started = Instant::now();
    let clients = async {
        assert_eq!((idle.close_code().await, error_of(&queued.end().await).0), (1012, 503));
        assert_eq!(error_of(&busy.ask(json!({"stream_id": "late"})).await).0, 503);
        assert_eq!((&busy.end().await["type"], busy.close_code().await), (&json!("response.completed"), 1012));
    };
    let drain = async {
        rig.gateway.drain().await;
        started.elapsed().as_secs_f64().round()
    };
    assert_eq!(tokio::join!(biased; drain, clients).0, 18.0);
}

#[tokio::test(start_paused = true)]
async fn idle_conversations_keep_to_their_share_of_memory_and_the_oldest_is_forgotten() {
    let rig = answering(0.0).behind(SMALL_MEMORY).await;
    let mut clients = Vec::new();
    for number in 0..8 {
        let mut client = connect(&rig).await;
        client.ask(json!({"input": number.to_string().repeat(300_000)})).await;
        clients.push(client);
    }
    pause(1.0).await;
    assert!((900_000..=1 << 20).contains(&rig.engine.memory().used()));
    let forgotten = clients[0].ask(json!({"previous_response_id": "resp_0"})).await;
    assert_eq!(error_of(&forgotten), (400, "previous_response_not_found"));
    assert_eq!(clients[7].ask(json!({"previous_response_id": "resp_7"})).await["type"], "response.completed");
    let grown = clients[7].ask(json!({"previous_response_id": "resp_8", "input": "x".repeat(900_000)})).await;
    assert_eq!(error_of(&grown), (413, "too_large"));

    clients[1].create(json!({"input": "x".repeat(1_100_000)})).await;
    assert_eq!(clients[1].close_code().await, 1009);
    assert_eq!((clients[6].close_code().await, clients[7].close_code().await), (1001, 1001));
    assert_eq!(rig.engine.memory().used(), 0);
}

#[tokio::test(start_paused = true)]
async fn unfinished_messages_and_unanswered_requests_are_bounded() {
    let rig = answering(50.0).behind(SMALL_MEMORY).await;
    let mut clients = Vec::new();
    for _ in 0..5 {
        let mut client = connect(&rig).await;
        let header = [&[0x81, 0xFF][..], &1_000_000_u64.to_be_bytes(), &[0; 4]].concat();
        client.0.get_mut().write_all(&[header, vec![b' '; 950_000]].concat()).await.unwrap();
        clients.push(client);
    }
    assert_eq!((clients[4].close_code().await, clients[0].close_code().await), (1013, 1008));
    pause(1.0).await;
    assert_eq!(rig.engine.memory().used(), 0);

    let mut client = connect(&rig).await;
    for _ in 0..3 {
        client.create(json!({"input": "x".repeat(800_000)})).await;
    }
    assert_eq!(error_of(&client.end().await), (429, "throttled"));
}
