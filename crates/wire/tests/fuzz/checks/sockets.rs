//! The Responses API over WebSocket.

use bytes::Bytes;
use http::StatusCode;
use tidegate_wire::responses_socket::{ClientEvent, Create, History, ResponseEvents, SocketError, interrupt_result};

use super::*;

const CREATE: &str = r#"{"type":"response.create","stream_id":"a","previous_response_id":"r","input":"Hi"}"#;
const ENDS: [&str; 4] = ["response.completed", "response.incomplete", "response.failed", "error"];

pub fn check(headers: &HeaderMap, input: &[u8]) {
    match ClientEvent::parse(&Bytes::copy_from_slice(input)) {
        Ok(ClientEvent::Create(create)) => check_create(&create, input),
        Ok(ClientEvent::Amend(amendment)) => assert_json(amendment.to_failure(Some("a")).as_bytes()),
        Ok(ClientEvent::Interrupt { response_id }) => {
            assert_json(interrupt_result(&response_id, false, None).as_bytes())
        }
        Ok(ClientEvent::Notice) => {}
        Err(event) => assert_error(&event),
    }
    assert_error(&SocketError::of_reply(StatusCode::BAD_GATEWAY, headers, input).to_event(None));
    if looks_like_events(input) {
        check_response(headers, input);
    }
}

/// Codex ignores an error that lacks any of these, and goes on waiting.
fn assert_error(event: &str) {
    assert_json(event.as_bytes());
    let Some(event) = value_of(event.as_bytes()) else { return };
    let (status, error) = (event["status"].as_u64().unwrap(), &event["error"]);
    assert!(event["type"] == "error" && status >= 400 && error["message"].is_string(), "{event}");
    assert!(error["code"].is_string() || error["code"].is_null(), "{event}");
}

fn body_after(create: &Create, earlier: &History) -> Vec<u8> {
    let body = create.body_parts(earlier).concat();
    assert_json(&body);
    body
}

fn check_create(create: &Create, message: &[u8]) {
    let is_harmless =
        |name: &str| ["x-codex-", "x-openai-", "oai-", "trace"].iter().any(|start| name.starts_with(start));
    assert!(create.headers.keys().all(|name| is_harmless(name.as_str())));
    let Ok(earlier) = create.earlier(None) else { return };
    let body = body_after(create, &earlier);
    assert!(scan(Api::Responses, &body).ok().is_none_or(|scan| scan.demand.streamed && !scan.in_background));
    if let (Some(sent), Some(message)) = (value_of(&body), value_of(message)) {
        assert!(["model", "tools", "previous_response_id"].iter().all(|name| sent[name] == message[name]));
        assert!(!message["input"].is_array() || sent["input"] == message["input"]);
    }
    let mut response = ResponseEvents::new(create);
    response.prepare(1, 1);
    response.take().iter().for_each(|event| assert_json(event.as_bytes()));
    response.history_after(&earlier).iter().for_each(|history| drop(body_after(create, history)));
}

/// However the stream arrives, and whether or not the client interrupts it, the last event ends the response.
fn check_response(headers: &HeaderMap, stream: &[u8]) {
    let Ok(ClientEvent::Create(create)) = ClientEvent::parse(&CREATE.into()) else { panic!("{CREATE}") };
    for is_interrupted in [false, true] {
        let [events, from_pieces] = chunkings(stream).map(|pieces| {
            let mut response = ResponseEvents::new(&create);
            response.start(headers);
            pieces.for_each(|piece| response.push(piece));
            if is_interrupted && !response.has_ended() {
                response.interrupt()
            } else {
                response.finish()
            }
            response.history_after(&History::default()).iter().for_each(|history| drop(body_after(&create, history)));
            response.take()
        });
        assert_eq!(events, from_pieces);
        let values: Vec<_> = events.iter().map(|event| value_of(event.replace("NaN", "0").as_bytes())).collect();
        assert!(values.iter().flatten().all(|event| event["stream_id"] == "a"), "{events:?}");
        let is_end = |event: &Value| ENDS.iter().any(|kind| event["type"] == *kind);
        let (last, earlier) = values.split_last().unwrap();
        assert!(last.as_ref().is_none_or(is_end), "{events:?}");
        assert!(earlier.iter().flatten().all(|event| !is_end(event) || event["type"] == "error"), "{events:?}");
    }
}
