//! An HTTP client for the gateway under test.

use bytes::Bytes;
use http::{HeaderMap, Method, Request};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::harness::Rig;

pub const CHAT: &str = "/v1/chat/completions";

#[derive(Clone)]
pub struct TestRequest(Request<Bytes>);

#[derive(Debug)]
pub struct TestResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
    /// Seconds until the response headers arrived. `took` is the seconds until the body ended.
    pub began: f64,
    pub took: f64,
    /// The longest time without data, in seconds.
    pub longest_silence: f64,
}

pub fn post(path: &str, body: impl Into<Bytes>) -> TestRequest {
    TestRequest(Request::post(path).header("host", "localhost:8787").body(body.into()).unwrap())
        .header("authorization", "Bearer sk-callers-own")
}

pub fn get(path: &str) -> TestRequest {
    post(path, "").method(Method::GET)
}

/// A chat request with `fields` added to its body.
pub fn chat_with(text: &str, fields: Value) -> TestRequest {
    let mut body = json!({"model": "m", "messages": [{"role": "user", "content": text}]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    post(CHAT, body.to_string())
}

pub fn chat(text: &str) -> TestRequest {
    chat_with(text, json!({}))
}

impl TestRequest {
    pub fn header(mut self, name: &'static str, value: &str) -> TestRequest {
        self.0.headers_mut().insert(name, value.parse().unwrap());
        self
    }

    pub fn without(mut self, name: &str) -> TestRequest {
        self.0.headers_mut().remove(name);
        self
    }

    pub fn key(self, key: &str) -> TestRequest {
        self.header("authorization", &format!("Bearer {key}"))
    }

    pub fn profile(self, name: &str) -> TestRequest {
        self.header("x-tidegate-profile", name)
    }

    pub fn agent(self, name: &str) -> TestRequest {
        self.header("x-tidegate-agent", name)
    }

    pub fn task(self, name: &str) -> TestRequest {
        self.header("x-tidegate-task", name)
    }

    pub fn method(mut self, method: Method) -> TestRequest {
        *self.0.method_mut() = method;
        self
    }

    pub fn max_wait(self, seconds: &str) -> TestRequest {
        self.header("x-tidegate-max-wait", seconds)
    }

    /// Sends the request and reads the whole response. Dropping the future closes the connection.
    pub async fn to(self, rig: &Rig) -> TestResponse {
        let started = Instant::now();
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(rig.connect())).await.unwrap();
        let exchange = async {
            let (head, mut body) = sender.send_request(self.0.map(Full::new)).await.unwrap().into_parts();
            let began = started.elapsed().as_secs_f64();
            let (mut bytes, mut took, mut longest_silence) = (Vec::new(), began, began);
            while let Some(frame) = body.frame().await {
                bytes.extend(frame.unwrap().into_data().unwrap_or_default());
                let now = started.elapsed().as_secs_f64();
                (longest_silence, took) = (longest_silence.max(now - took), now);
            }
            let (body, took) = (String::from_utf8(bytes).unwrap(), started.elapsed().as_secs_f64());
            TestResponse { status: head.status.as_u16(), headers: head.headers, body, began, took, longest_silence }
        };
        let drive = async {
            let _ = connection.await;
            std::future::pending().await
        };
        tokio::select! { got = exchange => got, never = drive => never }
    }

    pub fn spawn(self, rig: &Rig) -> JoinHandle<TestResponse> {
        let rig = rig.clone();
        tokio::spawn(async move { self.to(&rig).await })
    }
}

pub async fn all(rig: &Rig, asks: impl IntoIterator<Item = TestRequest>) -> Vec<TestResponse> {
    spread(std::slice::from_ref(rig), asks).await
}

pub fn answered(replies: &[TestResponse]) -> usize {
    replies.iter().filter(|got| got.status == 200).count()
}

/// Sends all the requests at once, round-robin across the replicas.
pub async fn spread(rigs: &[Rig], asks: impl IntoIterator<Item = TestRequest>) -> Vec<TestResponse> {
    let mut replies = Vec::new();
    for call in asks.into_iter().zip(rigs.iter().cycle()).map(|(ask, rig)| ask.spawn(rig)).collect::<Vec<_>>() {
        replies.push(call.await.unwrap());
    }
    replies
}

impl TestResponse {
    /// Returns an empty string if the header is missing.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// Returns the status and the `x-tidegate-error` and `x-should-retry` headers.
    pub fn verdict(&self) -> (u16, &str, &str) {
        (self.status, self.header("x-tidegate-error"), self.header("x-should-retry"))
    }
}
