//! Connections that are half open, half closed or idle.

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::Instant;

use crate::client::{CHAT, chat};
use crate::harness::Rig;
use crate::mock::{Mock, Script, pause};

const BODY: &str = r#"{"model":"m","messages":[]}"#;
const CONTENT: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
const END: &str = "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";

fn request() -> String {
    format!("POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{BODY}", BODY.len())
}

async fn send(rig: &Rig, text: &str) -> DuplexStream {
    let mut pipe = rig.connect();
    pipe.write_all(text.as_bytes()).await.unwrap();
    pipe
}

async fn half_close(rig: &Rig, text: &str) -> String {
    let (mut pipe, mut reply) = (send(rig, text).await, String::new());
    pipe.shutdown().await.unwrap();
    pipe.read_to_string(&mut reply).await.unwrap();
    reply
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_half_closes_gets_its_answers() {
    for (script, end) in [
        (Script::ok(), "\"usage\""),
        (Script::ok().after(0.05), "\"usage\""),
        (Script::ok().after(60.0), "\"usage\""),
        (Script::stream().send(CONTENT).wait(5.0).send(END).after(1.0), "[DONE]"),
    ] {
        let rig = Mock::playing([script]).behind("").await;
        for count in [1, 2] {
            let reply = half_close(&rig, &request().repeat(count)).await;
            assert!(reply.starts_with("HTTP/1.1 200 OK\r\n"), "{reply}");
            for part in ["HTTP", "HTTP/1.1 200 OK\r\n", end] {
                assert_eq!(reply.matches(part).count(), count, "{reply}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_cut_by_a_half_close_is_refused_at_once() {
    let (rig, began) = (Mock::playing([Script::ok()]).behind("").await, Instant::now());
    let reply = half_close(&rig, request().trim_end_matches('}')).await;
    assert!(reply.starts_with("HTTP/1.1 400") && reply.contains("cut short") && began.elapsed().is_zero(), "{reply}");
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_half_closes_and_then_leaves_cancels_its_call() {
    let mock = Mock::playing([Script::ok().after(100.0)]);
    let rig = mock.behind("").await;
    let mut pipe = send(&rig, &request()).await;
    pipe.shutdown().await.unwrap();
    pause(1.0).await;
    assert_eq!(rig.engine.activity().in_flight, 1);
    drop(pipe);
    pause(2.0).await;
    assert_eq!(rig.engine.activity().in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn an_incomplete_request_does_not_delay_draining() {
    let whole = request();
    for (sent, seconds) in [("", 0.1), ("POST /v1/ch", 1.1), (whole.trim_end_matches('}'), 2.5)] {
        let rig = Mock::playing([Script::ok()]).behind("").await;
        let _pipe = send(&rig, sent).await;
        pause(1.0).await;
        let began = Instant::now();
        rig.engine.begin_shutdown();
        rig.gateway.drain().await;
        assert!(began.elapsed().as_secs_f64() < seconds, "{sent}: {:?}", began.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_provider_connection_is_closed_without_waiting_for_another_call() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind("").await;
    chat("hi").to(&rig).await;
    pause(30.0).await;
    chat("hello").to(&rig).await;
    pause(120.0).await;
    let [(_, Some(closed))] = mock.connections.lock().unwrap()[..] else { panic!("not one closed connection") };
    assert!((80.0..86.0).contains(&closed), "{closed}");
}
