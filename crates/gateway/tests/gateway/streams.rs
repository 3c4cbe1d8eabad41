//! A stream is retried transparently before its first content, and never after it.

use serde_json::{Value, json};
use tidegate_engine::Activity;
use tokio::io::AsyncWriteExt;

use crate::client::{CHAT, TestRequest, chat, chat_with, post};
use crate::harness::NO_LOOP_GUARD;
use crate::mock::{Mock, Script, pause};

struct Dialect {
    ask: TestRequest,
    opening: &'static str,
    content: &'static str,
    ending: &'static str,
    error: &'static str,
}

fn dialects() -> [Dialect; 4] {
    let ask = |path| post(path, r#"{"model":"m","stream":true,"stream_options":{"include_usage":true}}"#);
    [
        Dialect {
            ask: ask(CHAT),
            opening: "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n",
            content: "data: {\"choices\":[{\"delta\":{\"content\":\"潮\"}}]}\n\n",
            ending: "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n",
            error: "data: {\"error\":{\"message\":\"Busy\",\"code\":\"server_is_overloaded\"}}\n\n",
        },
        Dialect {
            ask: ask("/v1/responses"),
            opening: "event: response.created\ndata: {\"type\":\"response.created\"}\n\n",
            content: "event: response.output_text.delta\ndata: {\"type\":\"response.output_text.delta\",\"delta\":\"潮\"}\n\n",
            ending: "event: response.completed\ndata: {\"type\":\"response.completed\"}\n\n",
            error: "data: {\"type\":\"response.failed\",\"response\":{\"error\":{\"message\":\"Busy\",\"code\":\"server_is_overloaded\"}}}\n\n",
        },
        Dialect {
            ask: ask("/v1/messages"),
            opening: "event: message_start\ndata: {\"type\":\"message_start\"}\n\nevent: ping\ndata: {\"type\":\"ping\"}\n\n",
            content: "event: content_block_delta\ndata: {\"type\":\"content_block_delta\",\"delta\":{\"text\":\"潮\"}}\n\n",
            ending: "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n",
            error: "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\",\"message\":\"Busy\"}}\n\n",
        },
        Dialect {
            ask: ask("/v1beta/models/m:streamGenerateContent?alt=sse"),
            opening: "",
            content: "data: {\"candidates\":[{\"content\":{\"parts\":[{\"text\":\"潮\"}]}}]}\r\n\r\n",
            ending: "data: {\"candidates\":[{\"finishReason\":\"STOP\"}]}\r\n\r\n",
            error: "{\n  \"error\": {\"code\": 503, \"message\": \"Busy\"}\n}\n",
        },
    ]
}

impl Dialect {
    fn whole(&self) -> String {
        [self.opening, self.content, self.ending].concat()
    }

    fn begun(&self) -> Script {
        Script::stream().send(self.opening).send(self.content)
    }
}

/// The error in the last event.
fn final_error(body: &str) -> Value {
    let last = body.trim_end().rsplit("\n\n").next().unwrap();
    serde_json::from_str::<Value>(&last[last.find('{').unwrap()..]).unwrap()["error"].take()
}

#[tokio::test(start_paused = true)]
async fn a_failure_before_content_is_retried_and_the_caller_sees_one_opening() {
    for dialect in dialects() {
        let opened = || Script::stream().send(dialect.opening);
        let failures = [
            opened().send(dialect.error),
            opened(),
            opened().then_break(),
            opened().send("event: named\ndata: {\"cut"),
        ];
        let mock = Mock::playing([&failures[..], &[Script::stream().send(dialect.whole())]].concat());
        let got = dialect.ask.clone().to(&mock.behind("").await).await;
        assert_eq!((got.status, got.header("x-tidegate-attempts"), &got.body), (200, "5", &dialect.whole()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_error_before_any_content_is_returned_as_an_http_error() {
    for dialect in dialects() {
        let mock =
            Mock::playing([Script::stream().header("x-request-id", "r1").send(dialect.opening).send(dialect.error)]);
        let got = dialect.ask.to(&mock.behind("").await).await;
        assert_eq!((got.verdict(), got.header("content-type")), ((503, "overloaded", "false"), "application/json"));
        assert_eq!((&got.json()["error"]["message"], got.header("x-request-id")), (&json!("Busy"), "r1"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_break_after_content_is_never_replayed_and_ends_in_an_error_event() {
    for dialect in dialects() {
        for (script, message) in [
            (dialect.begun(), "ended before"),
            (dialect.begun().then_break(), "broke"),
            (dialect.begun().send("data: {\"half an ev"), "cut"),
            (dialect.begun().send("data: [DONE]\n\n"), "Tidegate"),
            (dialect.begun().send(dialect.error), "Busy"),
        ] {
            let mock = Mock::playing([script]);
            let rig = mock.behind("").await;
            let got = dialect.ask.clone().to(&rig).await;
            assert!(
                got.body.starts_with(&[dialect.opening, dialect.content].concat()) && !got.body.contains("half an")
            );
            let body = got.body.replace("\r\n", "\n");
            assert!(final_error(&body)["message"].as_str().unwrap().contains(message), "{body}");
            assert_eq!((got.status, mock.seen().len(), rig.engine.activity()), (200, 1, Activity::default()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_output_is_the_same_wherever_the_network_splits_it() {
    for dialect in dialects() {
        let whole = dialect.whole();
        let bytes = whole.clone().into_bytes();
        let mock = Mock::new(move |split, _| Script::stream().send(&bytes[..split]).wait(0.01).send(&bytes[split..]));
        let rig = mock.behind(NO_LOOP_GUARD).await;
        for _ in 0..whole.len() {
            assert_eq!(dialect.ask.clone().to(&rig).await.body, whole);
        }
        assert_eq!(mock.connections.lock().unwrap().len(), 1, "a finished stream's connection is used again");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_with_long_silent_thinking_gets_its_headers_early_and_finishes() {
    for dialect in dialects() {
        let script =
            Script::stream().send(dialect.opening).wait(400.0).send(dialect.content).wait(200.0).send(dialect.ending);
        let got = dialect.ask.clone().to(&Mock::playing([script]).behind("").await).await;
        assert!((2.0..2.1).contains(&got.began) && got.took >= 600.0);
        assert!(
            got.body.contains(dialect.opening) && got.body.ends_with(dialect.ending) && !got.body.contains("error")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn first_content_silence_and_no_progress_each_have_a_deadline() {
    let toml = "[timeouts]\nfirst_content = 4\nsilence = 20\nno_progress = 50\n[breaker]\nenabled = false\n[profiles.standard]\njitter = 0";
    for dialect in dialects() {
        let pinging = |script: Script| (0..100).fold(script, |script, _| script.wait(1.0).send(": ping\n\n"));
        let mock = Mock::playing([
            Script::stream().wait(99.0),
            Script::stream().after(99.0),
            dialect.begun().wait(99.0),
            pinging(dialect.begun()),
        ]);
        let rig = mock.behind(toml).await;
        let silent = dialect.ask.clone().to(&rig).await;
        assert_eq!(mock.times(), [0.0, 5.0, 11.0]);
        assert!(silent.body.contains("nothing for 20 s") && (31.0..31.1).contains(&silent.took), "{silent:?}");
        let stalled = dialect.ask.clone().to(&rig).await;
        assert!(stalled.body.contains("only pings for 50 s") && (50.0..50.1).contains(&stalled.took), "{stalled:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn stream_usage_is_requested_and_hidden_from_a_caller_that_did_not_request_it() {
    let [dialect, ..] = dialects();
    let usage = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":77,\"completion_tokens\":3}}\n\n";
    let with_usage = dialect.whole().replace("data: [DONE]", &format!("{usage}data: [DONE]"));
    let mock = Mock::playing([Script::stream().send(&with_usage)]);
    let rig = mock.behind("").await;
    assert_eq!(chat_with("hi", json!({"stream": true})).to(&rig).await.body, dialect.whole());
    assert!(mock.seen()[0].body.contains(r#""stream_options":{"include_usage":true}"#));
    assert!(rig.events_starting_with("Charged")[0].contains("input: 77"));
    assert_eq!(dialect.ask.to(&rig).await.body, with_usage);
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_rejects_stream_options_gets_the_callers_original_body() {
    let whole = dialects()[0].whole();
    let mock = Mock::new(move |_, seen| match seen.body.contains("stream_options") {
        true => {
            Script::status(422, r#"{"detail":[{"loc":["stream_options"],"msg":"Extra inputs are not permitted"}]}"#)
        }
        false => Script::stream().send(&whole),
    });
    let rig = mock.behind("[profiles.standard]\nmax_retries = 0").await;
    for sends in [2, 3] {
        assert_eq!((chat_with("hi", json!({"stream": true})).to(&rig).await.status, mock.seen().len()), (200, sends));
    }
}

#[tokio::test(start_paused = true)]
async fn throttles_in_the_middle_of_streams_pause_the_pool() {
    let [dialect, ..] = dialects();
    let error = "data: {\"error\":{\"code\":\"rate_limit_exceeded\",\"message\":\"Please try again in 11s.\"}}\n\n";
    let mock = Mock::playing([dialect.begun().send(error), dialect.begun().send(error), Script::ok()]);
    let rig = mock.behind("").await;
    dialect.ask.clone().to(&rig).await;
    dialect.ask.to(&rig).await;
    assert!(chat("next").to(&rig).await.took > 0.3);
}

#[tokio::test(start_paused = true)]
async fn disconnecting_from_a_stream_closes_the_provider_connection() {
    let [dialect, ..] = dialects();
    let mock = Mock::playing([dialect.begun().wait(100.0)]);
    let rig = mock.behind("").await;
    let call = dialect.ask.spawn(&rig);
    pause(3.0).await;
    call.abort();
    pause(0.1).await;
    assert_eq!((mock.connections.lock().unwrap()[0].1, rig.engine.activity()), (Some(3.0), Activity::default()));
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_holds_back_the_provider_instead_of_filling_memory() {
    let event = format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{}\"}}}}]}}\n\n", "a".repeat(50_000));
    let mock = Mock::playing([(0..400).fold(Script::stream(), |script, _| script.send(&event))]);
    let rig = mock.behind("").await;
    let mut reader = rig.connect();
    reader
        .write_all(b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 2\r\n\r\n{}")
        .await
        .unwrap();
    pause(60.0).await;
    assert_eq!(rig.engine.activity().in_flight, 1, "the provider has not been read to its end");
    drop(reader);
    pause(1.0).await;
    assert_eq!(rig.engine.activity(), Activity::default());
}

#[tokio::test(start_paused = true)]
async fn a_nonstandard_answer_that_the_sdk_can_parse_is_relayed() {
    let chunk = |more: &str| {
        format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"a\"}},\"finish_reason\":\"stop\"{more}}}]}}\n\n")
    };
    for (streamed, script) in [
        (false, Script::status(200, r#"{"choices":[{"logprobs":-Infinity}]}"#)),
        (false, Script::status(200, "\u{feff}{\"choices\":[{}]}")),
        (true, Script::status(200, &chunk(""))),
        (true, Script::stream().send(chunk(",\"logprobs\":NaN"))),
    ] {
        let mock = Mock::playing([script]);
        let got =
            crate::client::chat_with("hi", serde_json::json!({"stream": streamed})).to(&mock.behind("").await).await;
        assert!(got.status == 200 && !got.body.contains("error") && mock.seen().len() == 1, "{got:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn done_without_a_finish_reason_is_accepted_only_from_a_provider_that_never_sends_one() {
    let bare = Script::stream().send("data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n");
    let whole = bare.clone().send("data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n");
    let bare = bare.send("data: [DONE]\n\n");
    let rig = Mock::playing([bare.clone(), bare.clone(), whole, bare]).behind("").await;
    for is_error in [true, false, false, true] {
        assert_eq!(crate::client::chat("hi").to(&rig).await.body.contains("error"), is_error);
    }
}
