//! A provider that follows a script and records the requests that it receives.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Uri};
use http_body_util::BodyExt;
use http_body_util::channel::Channel;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tidegate_engine::Dial;
use tokio::time::{Instant, sleep};

use crate::harness::{Pipes, Rig, settings};

pub async fn pause(seconds: f64) {
    sleep(Duration::from_secs_f64(seconds)).await;
}

#[derive(Clone, Debug)]
pub struct ReceivedRequest {
    pub at: f64,
    pub host: String,
    pub uri: String,
    pub headers: HeaderMap,
    pub body: String,
}

#[derive(Clone)]
enum Step {
    Send(Bytes),
    Wait(f64),
    Break,
}

#[derive(Clone)]
pub struct Script {
    delay: f64,
    /// Zero drops the connection with no reply.
    pub status: u16,
    headers: Vec<(&'static str, String)>,
    steps: Vec<Step>,
}

impl Script {
    pub fn status(status: u16, body: &str) -> Script {
        Script { delay: 0.0, status, headers: vec![("content-type", "application/json".into())], steps: Vec::new() }
            .send(body)
    }

    /// An answer that is valid in every dialect.
    pub fn ok() -> Script {
        Script::using(10, 5)
    }

    pub fn using(input: u64, output: u64) -> Script {
        let usage = json!({"prompt_tokens": input, "completion_tokens": output});
        Script::status(
            200,
            &json!({"choices": [{}], "candidates": [{}], "content": [], "output": [], "data": [1], "usage": usage})
                .to_string(),
        )
    }

    pub fn error(status: u16, code: &str) -> Script {
        Script::status(status, &json!({"error": {"code": code, "message": "As scripted."}}).to_string())
    }

    pub fn throttle(wait: &str) -> Script {
        Script::error(429, "rate_limit_exceeded").header("retry-after", wait)
    }

    /// An answer that reports two requests left, and then a 429 that reports none left.
    pub fn answer_then_throttle(answer: Script, wait: f64) -> [Script; 2] {
        let throttle = Script::throttle(&wait.to_string()).requests_left((1000.0, 0.0, 60.0));
        [answer.requests_left((1000.0, 2.0, 59.9)), throttle]
    }

    pub fn hang_up() -> Script {
        Script::status(0, "")
    }

    pub fn stream() -> Script {
        Script {
            delay: 0.0,
            status: 200,
            headers: vec![("content-type", "text/event-stream".into())],
            steps: Vec::new(),
        }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Script {
        self.headers.push((name, value.into()));
        self
    }

    /// Adds OpenAI's headers for a limit: its size, what is left, and the seconds until it is full again.
    pub fn requests_left(self, (limit, left, reset): (f64, f64, f64)) -> Script {
        self.header("x-ratelimit-limit-requests", &limit.to_string())
            .header("x-ratelimit-remaining-requests", &left.to_string())
            .header("x-ratelimit-reset-requests", &format!("{reset:.3}s"))
    }

    pub fn tokens_left(self, (limit, left, reset): (f64, f64, f64)) -> Script {
        self.header("x-ratelimit-limit-tokens", &limit.to_string())
            .header("x-ratelimit-remaining-tokens", &left.to_string())
            .header("x-ratelimit-reset-tokens", &format!("{reset:.3}s"))
    }

    pub fn after(self, delay: f64) -> Script {
        Script { delay, ..self }
    }

    fn then(mut self, step: Step) -> Script {
        self.steps.push(step);
        self
    }

    pub fn send(self, bytes: impl AsRef<[u8]>) -> Script {
        self.then(Step::Send(Bytes::copy_from_slice(bytes.as_ref())))
    }

    pub fn wait(self, seconds: f64) -> Script {
        self.then(Step::Wait(seconds))
    }

    pub fn then_break(self) -> Script {
        self.wait(0.01).then(Step::Break)
    }

    async fn play(self) -> io::Result<Response<Channel<Bytes, io::Error>>> {
        if self.delay > 0.0 {
            pause(self.delay).await;
        }
        let (mut sender, body) = Channel::new(1);
        tokio::spawn(async move {
            for step in self.steps {
                match step {
                    Step::Send(bytes) => drop(sender.send_data(bytes).await),
                    Step::Wait(seconds) => pause(seconds).await,
                    Step::Break => return sender.abort(io::ErrorKind::ConnectionReset.into()),
                }
            }
        });
        let reply = Response::builder().status(self.status);
        self.headers
            .into_iter()
            .fold(reply, |reply, (name, value)| reply.header(name, value))
            .body(body)
            .map_err(io::Error::other)
    }
}

/// When a connection was opened, and when it closed.
type Lifetime = (f64, Option<f64>);
type Playbook = dyn Fn(usize, &ReceivedRequest) -> Script + Send + Sync;

#[derive(Clone)]
pub struct Mock {
    playbook: Arc<Playbook>,
    started: Instant,
    seen: Arc<Mutex<Vec<ReceivedRequest>>>,
    pub connections: Arc<Mutex<Vec<Lifetime>>>,
}

impl Mock {
    /// `playbook` gets each request and its index, and returns the reply.
    pub fn new(playbook: impl Fn(usize, &ReceivedRequest) -> Script + Send + Sync + 'static) -> Mock {
        Mock {
            playbook: Arc::new(playbook),
            started: Instant::now(),
            seen: Arc::default(),
            connections: Arc::default(),
        }
    }

    /// Plays the scripts in order, and repeats the last.
    pub fn playing(scripts: impl Into<Vec<Script>>) -> Mock {
        let scripts = scripts.into();
        Mock::new(move |index, _| scripts[index.min(scripts.len() - 1)].clone())
    }

    pub fn seen(&self) -> Vec<ReceivedRequest> {
        self.seen.lock().unwrap().clone()
    }

    /// When each request arrived, to a tenth of a second.
    pub fn times(&self) -> Vec<f64> {
        self.seen().iter().map(|seen| (seen.at * 10.0).round() / 10.0).collect()
    }

    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    async fn answer(self, host: String, request: Request<Incoming>) -> io::Result<Response<Channel<Bytes, io::Error>>> {
        let (head, body) = request.into_parts();
        let body = String::from_utf8_lossy(&body.collect().await.map_err(io::Error::other)?.to_bytes()).into_owned();
        let seen = ReceivedRequest { at: self.now(), host, uri: head.uri.to_string(), headers: head.headers, body };
        let script = {
            let mut all = self.seen.lock().unwrap();
            all.push(seen.clone());
            self.playbook.as_ref()(all.len() - 1, &seen)
        };
        script.play().await
    }

    pub fn dial(&self) -> Arc<dyn Dial> {
        let mock = self.clone();
        Arc::new(Pipes(move |origin: &Uri, far| {
            let (mock, host) = (mock.clone(), origin.host().unwrap().to_owned());
            let index = mock.connections.lock().unwrap().len();
            mock.connections.lock().unwrap().push((mock.now(), None));
            tokio::spawn(async move {
                let service = service_fn(|request| mock.clone().answer(host.clone(), request));
                let _ = http1::Builder::new().serve_connection(TokioIo::new(far), service).await;
                mock.connections.lock().unwrap()[index].1 = Some(mock.now());
            });
            Ok(())
        }))
    }

    pub async fn behind(&self, toml: &str) -> Rig {
        Rig::new(settings(toml), self.dial()).await
    }
}
