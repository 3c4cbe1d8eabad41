//! Bad requests get a quick error that names the cause, and never reach the provider.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::client::{CHAT, all, chat, chat_with, get, post};
use crate::mock::{Mock, Script};
use crate::queueing::limited;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test(start_paused = true)]
async fn each_bad_request_gets_an_error_that_names_its_cause() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind(&format!("[server]\nmax_body = '1MB'\n{}", limited("tpm = 5000"))).await;
    let big = format!("{{\"pad\":\"{}\"}}", " ".repeat(2 << 20));
    for (ask, status, cause) in [
        (post(CHAT, "{\"model\":"), 400, "not valid JSON"),
        (post(CHAT, ""), 400, "not valid JSON"),
        (post(CHAT, "[]"), 400, "must be a JSON object"),
        (post(CHAT, format!("{{\"a\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000))), 400, "nested more than 256"),
        (post("/api/v1/messages", "{}"), 404, "unknown route POST /api/v1/messages; the base URL is the gateway's"),
        (post("/v1/v1/messages", "{}"), 404, "remove it from the end of the base URL"),
        (get("/v1/../secrets"), 404, "unknown route"),
        (post(CHAT, big.clone()), 413, "limit of 1 MB"),
        (post(CHAT, gzip(big.as_bytes())).header("content-encoding", "gzip"), 413, "limit of 1 MB"),
        (post(CHAT, "plain").header("content-encoding", "gzip"), 400, "does not decompress"),
        (chat("hi").header("content-encoding", "compress"), 415, "Content-Encoding"),
        (chat(&"word ".repeat(9000)), 413, "never fit main/m's limit of 5000 tokens a minute"),
        (chat(&"潮".repeat(9000)), 413, "never fit"),
        (chat("hi").profile("urgent"), 400, "batch, interactive, standard"),
        (chat("hi").max_wait("-1"), 400, "x-tidegate-max-wait"),
        (chat_with("hi", json!({"model": "m".repeat(600)})), 400, "model's name"),
        (chat("hi").header("host", "rebound.example:8787"), 403, "Host"),
        (chat("hi").header("host", "localhost.example"), 403, "Host"),
        (chat("hi").header("origin", "https://page.example"), 403, "web pages"),
        (chat("hi").header("origin", "null"), 403, "web pages"),
        (get("/v1/models").header("sec-fetch-site", "cross-site"), 403, "web pages"),
    ] {
        let got = ask.to(&rig).await;
        assert_eq!((got.status, got.header("x-should-retry")), (status, "false"), "{cause}: {got:?}");
        assert!(got.json()["error"]["message"].as_str().unwrap().contains(cause) && got.took < 0.1, "{cause}: {got:?}");
    }
    assert!(mock.seen().is_empty());
}

#[tokio::test(start_paused = true)]
async fn errors_use_the_format_of_the_callers_api() {
    let rig = Mock::playing([Script::ok()]).behind("").await;
    let anthropic = post("/v1/messages", "{").to(&rig).await.json();
    assert_eq!((&anthropic["type"], &anthropic["error"]["type"]), (&json!("error"), &json!("invalid_request_error")));
    let gemini = post("/v1beta/models/m:generateContent", "{").to(&rig).await.json();
    assert_eq!((&gemini["error"]["code"], &gemini["error"]["status"]), (&json!(400), &json!("INVALID_ARGUMENT")));
    let lost = post("/nowhere", "{}").header("anthropic-version", "2023-06-01").to(&rig).await.json();
    assert_eq!(lost["error"]["type"], "not_found_error");
}

#[tokio::test(start_paused = true)]
async fn a_compressed_body_is_forwarded_decompressed() {
    let mock = Mock::playing([Script::ok()]);
    let (rig, body) = (mock.behind("").await, r#"{"model":"m"}"#);
    post(CHAT, gzip(body.as_bytes())).header("content-encoding", "GZIP").to(&rig).await;
    post(CHAT, zstd::encode_all(body.as_bytes(), 1).unwrap()).header("content-encoding", "zstd").to(&rig).await;
    assert_eq!(
        mock.seen().iter().filter(|seen| seen.body == body && !seen.headers.contains_key("content-encoding")).count(),
        2
    );
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_at_once_with_retry_after() {
    let rig = Mock::playing([Script::ok()])
        .behind(&format!("[server]\nmax_queue = '1MB'\n{}", limited("rpm = 60\nburst = 1")))
        .await;
    let replies = all(&rig, vec![chat(&" ".repeat(300_000)); 10]).await;
    let refused: Vec<_> = replies.iter().filter(|got| got.status != 200).collect();
    assert!((6..=7).contains(&refused.len()));
    assert!(
        refused
            .iter()
            .all(|got| got.verdict() == (429, "throttled", "") && got.took < 0.1 && got.body.contains("max_queue"))
    );
    assert_eq!((refused[0].header("retry-after"), rig.engine.activity().queued_bytes), ("5", 0));
}

#[tokio::test(start_paused = true)]
async fn a_model_name_cannot_inject_a_response_header() {
    let rig = Mock::playing([Script::ok()]).behind("").await;
    let got = chat_with("hi", json!({"model": "m\r\nx-evil: 1"})).to(&rig).await;
    assert_eq!((got.header("x-tidegate-served-by"), got.header("x-evil")), ("upstream/m%0D%0Ax-evil:%201", ""));
}

#[tokio::test(start_paused = true)]
async fn a_body_sent_very_slowly_is_refused_after_a_minute() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let rig = Mock::playing([Script::ok()]).behind("").await;
    let ((mut reading, mut writing), began) = (tokio::io::split(rig.connect()), tokio::time::Instant::now());
    writing.write_all(b"POST /v1/messages HTTP/1.1\r\ncontent-length: 60000000\r\n\r\n").await.unwrap();
    tokio::spawn(async move {
        while writing.write_all(b" ").await.is_ok() {
            crate::mock::pause(7.0).await;
        }
    });
    let mut status = [0; 12];
    reading.read_exact(&mut status).await.unwrap();
    assert_eq!((&status, began.elapsed().as_secs()), (b"HTTP/1.1 400", 60));
}
