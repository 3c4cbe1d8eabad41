//! The limit on the total memory of bodies in flight.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use crate::client::{CHAT, TestRequest, all, answered, chat, post};
use crate::harness::{Rig, settings};
use crate::mock::{Mock, Script, pause};

const MB: usize = 1 << 20;
/// With these settings, large bodies share 8 MB.
const CAP: &str = "[server]\nmax_body = '4MB'\nmax_body_memory = '16MB'\n[guards]\noff = ['loop', 'error_rate']";

fn body(bytes: usize) -> Vec<u8> {
    let mut body = json!({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).to_string().into_bytes();
    body.resize(bytes, b' ');
    body
}

fn sized(bytes: usize) -> TestRequest {
    post(CHAT, body(bytes))
}

fn gzipped(bytes: usize, level: u32) -> TestRequest {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(level));
    encoder.write_all(&body(bytes)).unwrap();
    post(CHAT, encoder.finish().unwrap()).header("content-encoding", "gzip")
}

async fn begin(rig: &Rig, framing: &str) -> DuplexStream {
    let mut pipe = rig.connect();
    let head = format!("POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{framing}\r\n\r\n");
    pipe.write_all(head.as_bytes()).await.unwrap();
    pipe
}

async fn reply(mut pipe: DuplexStream) -> String {
    let mut reply = String::new();
    pipe.read_to_string(&mut reply).await.unwrap();
    reply
}

fn most_in_a_second(mock: &Mock) -> usize {
    let times = mock.times();
    times.iter().map(|from| times.iter().filter(|at| (*from..from + 1.0).contains(at)).count()).max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn large_bodies_wait_for_memory_in_any_encoding_and_small_ones_do_not() {
    for ask in [sized(3 * MB), gzipped(3 * MB, 1), gzipped(3 * MB, 0)] {
        let mock = Mock::new(|_, seen| Script::ok().after(if seen.body.len() > MB { 10.0 } else { 0.0 }));
        let rig = mock.behind(CAP).await;
        let small = async {
            pause(5.0).await;
            assert!((3 * MB..=9 * MB).contains(&rig.engine.memory().used()));
            for ask in [chat("hi"), sized(MB), gzipped(MB / 2, 1)] {
                let got = ask.to(&rig).await;
                assert!(got.status == 200 && got.took < 0.1, "{got:?}");
            }
        };
        let (replies, ()) = tokio::join!(all(&rig, vec![ask; 8]), small);
        assert_eq!((answered(&replies), rig.engine.memory().used()), (8, 0));
        assert!(replies.iter().all(|got| got.took < 81.0) && replies.iter().any(|got| got.took >= 40.0));
    }
}

#[tokio::test(start_paused = true)]
async fn bodies_of_unknown_length_do_not_deadlock() {
    let mock = Mock::playing([Script::ok().after(10.0)]);
    let rig = mock.behind(CAP).await;
    let send = |rig: Rig| async move {
        // The SDKs retry after a 429.
        for _ in 0..3 {
            let mut pipe = begin(&rig, "transfer-encoding: chunked").await;
            for chunk in body(3 * MB).chunks(MB / 4).chain([&[][..]]) {
                let framed = [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat();
                pipe.write_all(&framed).await.unwrap();
                pause(0.001).await;
            }
            let reply = reply(pipe).await;
            if reply.starts_with("HTTP/1.1 200") {
                return;
            }
            assert!(reply.starts_with("HTTP/1.1 429") && reply.contains("max_body_memory"), "{reply}");
            pause(30.0).await;
        }
        panic!("never answered");
    };
    (0..8).map(|_| send(rig.clone())).collect::<tokio::task::JoinSet<_>>().join_all().await;
    assert_eq!((mock.seen().len(), most_in_a_second(&mock), rig.engine.memory().used()), (8, 2, 0));
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_memory_is_in_order_and_ends_at_max_wait_or_at_a_shutdown() {
    let mock = Mock::playing([Script::ok().after(100.0)]);
    let rig = mock.behind(CAP).await;
    let mut calls = Vec::new();
    for ask in [sized(4 * MB), sized(2 * MB), sized(4 * MB).max_wait("7"), sized(2 * MB), sized(2 * MB)] {
        calls.push(ask.spawn(&rig));
        pause(1.0).await;
    }
    let refused = calls.remove(2).await.unwrap();
    assert_eq!((refused.verdict(), refused.header("retry-after")), ((429, "throttled", ""), "5"));
    assert!(refused.body.contains("16 MB of `max_body_memory`") && (7.0..7.1).contains(&refused.took));
    pause(1.0).await;
    assert_eq!(mock.times(), [0.0, 1.0, 9.0]);
    rig.engine.begin_shutdown();
    let last = calls.pop().unwrap().await.unwrap();
    assert!(last.status == 503 && last.took < 6.1, "{last:?}");
}

#[tokio::test(start_paused = true)]
async fn stalled_uploads_release_their_memory_and_can_still_finish() {
    let rig = Mock::playing([Script::ok()]).behind(CAP).await;
    let (whole, mut stalled) = (body(4 * MB), Vec::new());
    for sent in [0, 10, 70_000, 70_000, 70_000, 70_000] {
        let mut pipe = begin(&rig, &format!("content-length: {}", whole.len())).await;
        pipe.write_all(&whole[..sent]).await.unwrap();
        stalled.push((pipe, sent));
    }
    pause(0.1).await;
    let got = sized(4 * MB).to(&rig).await;
    assert!(got.status == 200 && got.took < 1.1, "{got:?}");
    for (mut pipe, sent) in stalled {
        pipe.write_all(&whole[sent..]).await.unwrap();
        assert!(reply(pipe).await.starts_with("HTTP/1.1 200"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_very_slow_upload_is_refused_only_when_another_call_needs_its_memory() {
    let rig = Mock::playing([Script::ok()]).behind(CAP).await;
    let mut calls = Vec::new();
    for _ in 0..2 {
        let mut pipe = begin(&rig, &format!("content-length: {}", 4 * MB)).await;
        pipe.write_all(&body(4 * MB - 1000)).await.unwrap();
        let (mut reading, mut writing) = tokio::io::split(pipe);
        tokio::spawn(async move {
            while writing.write_all(b" ").await.is_ok() {
                pause(5.0).await;
            }
        });
        calls.push(tokio::spawn(async move {
            let mut status = [0; 12];
            reading.read_exact(&mut status).await.map(|_| status).unwrap()
        }));
    }
    pause(95.0).await;
    assert!(!calls.iter().any(|call| call.is_finished()));
    let got = sized(2 * MB).to(&rig).await;
    assert!(got.status == 200 && got.took < 10.5, "{got:?}");
    pause(0.1).await;
    let refused = calls.into_iter().find(|call| call.is_finished()).unwrap();
    assert_eq!(&refused.await.unwrap(), b"HTTP/1.1 429");
}

#[tokio::test(start_paused = true)]
async fn a_reply_in_memory_delays_large_requests_until_its_last_clone_is_dropped() {
    let rig = Mock::playing([Script::ok()]).behind(CAP).await;
    let slice = rig.engine.memory().count(vec![0; 9 * MB].into()).slice(..1);
    let large = sized(2 * MB).spawn(&rig);
    assert_eq!(chat("hi").to(&rig).await.took, 0.0);
    pause(5.0).await;
    drop(slice);
    assert!((5.0..5.1).contains(&large.await.unwrap().took));
}

#[tokio::test(start_paused = true)]
async fn a_body_larger_than_the_memory_limit_is_sent_alone() {
    let mock = Mock::playing([Script::ok().after(10.0)]);
    let rig = mock.behind("[server]\nmax_body_memory = '2MB'").await;
    assert_eq!((answered(&all(&rig, vec![sized(3 * MB); 3]).await), mock.times()), (3, vec![0.0, 10.0, 20.0]));
}

#[test]
fn max_body_memory_and_max_queue_default_from_each_other() {
    for (line, memory, queue) in [
        ("", 640, 512),
        ("max_queue = '1MB'", 640, 1),
        ("max_queue = '2GB'", 2560, 2048),
        ("max_body = '1GB'", 4096, 512),
        ("max_body_memory = '100MB'", 100, 80),
    ] {
        let read = settings(&format!("[server]\n{line}"));
        assert_eq!((read.max_body_memory_bytes, read.max_queue_bytes), (memory * MB, queue * MB), "{line}");
    }
}
