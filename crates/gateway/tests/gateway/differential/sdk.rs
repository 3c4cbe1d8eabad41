//! A client that retries, times out and reads replies as OpenAI's Python SDK does.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, Request, Uri};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tidegate_engine::Dial;
use tokio::time::timeout;

use super::scenario::Scenario;
use crate::client::CHAT;
use crate::mock::pause;

/// The SDK stops retrying if `Retry-After` exceeds this many seconds.
const MAX_RETRY_AFTER: f64 = 120.0;

pub struct Sdk {
    scenario: Arc<Scenario>,
    dial: Arc<dyn Dial>,
    agent: String,
    connection: Option<SendRequest<Full<Bytes>>>,
}

fn stated_wait(headers: &HeaderMap) -> Option<f64> {
    let number = |name: &str| headers.get(name)?.to_str().ok()?.parse::<f64>().ok();
    number("retry-after-ms").map(|ms| ms / 1000.0).or(number("retry-after")).filter(|wait| *wait > 0.0)
}

fn is_retried(head: &Parts) -> bool {
    let is_too_long = stated_wait(&head.headers).is_some_and(|wait| wait > MAX_RETRY_AFTER);
    let is_forbidden = head.headers.get("x-should-retry").is_some_and(|value| value == "false");
    matches!(head.status.as_u16(), 408 | 409 | 429 | 500..) && !is_too_long && !is_forbidden
}

/// Returns the answer's text, or `None` if the SDK would raise an error.
fn text_of(body: &str, streamed: bool) -> Option<String> {
    let text = |part: &Value| part["content"].as_str().unwrap_or_default().to_owned();
    if !streamed {
        return Some(text(&serde_json::from_str::<Value>(body).ok()?["choices"][0]["message"]));
    }
    let events = body.lines().filter_map(|line| line.strip_prefix("data: ")).take_while(|data| *data != "[DONE]");
    let read = |data| serde_json::from_str::<Value>(data).ok().filter(|event| event.get("error").is_none());
    events.map(|data| Some(text(&read(data)?["choices"][0]["delta"]))).collect()
}

impl Sdk {
    pub fn new(scenario: Arc<Scenario>, dial: Arc<dyn Dial>, caller: u64) -> Sdk {
        Sdk { scenario, dial, agent: format!("agent-{caller}"), connection: None }
    }

    /// Returns the answer's text, or `None` if the SDK would raise an error.
    pub async fn complete(&mut self, request: u64, prompt: &str) -> Option<String> {
        let scenario = self.scenario.clone();
        let messages = json!([{"role": "user", "content": prompt}]);
        let body = json!({"model": "m", "messages": messages, "max_tokens": 20, "stream": scenario.streamed});
        for retry in 0..=scenario.max_retries {
            let mut stated = None;
            match self.send(body.to_string(), retry).await {
                // A stream is not retried once it has begun.
                Some((head, body)) if head.status.is_success() && (scenario.streamed || body.is_some()) => {
                    return text_of(&body?, scenario.streamed);
                }
                Some((head, Some(_))) if !is_retried(&head) => return None,
                Some((head, _)) => stated = stated_wait(&head.headers),
                None => {}
            }
            if retry < scenario.max_retries {
                let jitter = 1.0 - 0.25 * scenario.random_for([101, request, retry.into()]);
                pause(stated.unwrap_or((0.5 * f64::from(1 << retry)).min(8.0) * jitter)).await;
            } else if retry == 0 {
                // A program that does its own retries also honours `Retry-After`.
                pause(stated.unwrap_or(0.0)).await;
            }
        }
        None
    }

    /// Makes one attempt. The timeout applies to each read. The body is `None` if reading it failed or timed out.
    async fn send(&mut self, body: String, retry: u32) -> Option<(Parts, Option<String>)> {
        let (scenario, patience) = (&self.scenario, Duration::from_secs_f64(self.scenario.timeout));
        let mut sender = match self.connection.take().filter(|sender| !sender.is_closed()) {
            Some(sender) => sender,
            None => {
                let io = self.dial.dial(&Uri::from_static("http://primary.test")).await.ok()?;
                let (sender, connection) = handshake(TokioIo::new(io)).await.ok()?;
                tokio::spawn(connection);
                sender
            }
        };
        let request = Request::post(CHAT)
            .header("host", "localhost")
            .header("authorization", "Bearer sk-callers-own")
            .header("x-stainless-retry-count", retry)
            .header("x-stainless-read-timeout", scenario.timeout.to_string())
            .header("x-tidegate-agent", if scenario.named { &self.agent } else { "" })
            .header("x-tidegate-profile", if scenario.interactive { "interactive" } else { "standard" });
        sender.ready().await.ok()?;
        let reply = timeout(patience, sender.send_request(request.body(Full::from(body)).unwrap())).await;
        let (head, mut body) = reply.ok()?.ok()?.into_parts();
        let mut bytes = Vec::new();
        loop {
            match timeout(patience, body.frame()).await {
                Ok(Some(Ok(frame))) => bytes.extend(frame.into_data().unwrap_or_default()),
                Ok(None) => break,
                _ => return Some((head, None)),
            }
        }
        self.connection = Some(sender);
        Some((head, String::from_utf8(bytes).ok()))
    }
}
