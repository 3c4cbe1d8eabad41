//! Simulated agents that run multi-call tasks, and retry as the official SDKs do by default.

mod conversation;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use self::conversation::{Conversation, random_text};
use crate::{Api, Io};

const SDK_RETRIES: u32 = 2;
const SDK_MAX_WAIT_SECS: f64 = 60.0;

#[derive(Clone, Debug)]
pub struct Fleet {
    pub api: Api,
    pub model: &'static str,
    pub agents: u64,
    /// Whether each agent sends its name in `x-tidegate-agent`.
    pub named: bool,
    /// An agent's name is this and its number.
    pub name: &'static str,
    /// The value of `x-tidegate-profile`.
    pub profile: Option<&'static str>,
    /// Whether each call declares a timeout of ten minutes, as the official SDKs do.
    pub declares_timeout: bool,
    /// Calls per task. Each call sends the whole conversation so far.
    pub calls: u64,
    /// Tasks that each agent does, one after another.
    pub tasks: u64,
    /// The mean length, in characters, of the user message that each call adds to the conversation.
    pub step_chars: usize,
    /// The length of a system prompt that all the agents have. Its text depends on `seed`.
    pub shared_chars: usize,
    /// The length of extra text in a task's first message, different for each task.
    pub opening_chars: usize,
    pub max_tokens: u64,
    pub streamed: bool,
    /// Mean seconds that an agent spends between calls.
    pub think_time_secs: f64,
    pub seed: u64,
}

#[derive(Debug, Default)]
pub struct Progress {
    pub calls_done: AtomicU64,
    pub tasks_done: AtomicU64,
    pub tasks_failed: AtomicU64,
    /// Calls that were answered, and paid for, in tasks that went on to fail.
    pub calls_wasted: AtomicU64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FleetReport {
    pub tasks_done: u64,
    pub tasks_failed: u64,
    pub calls_wasted: u64,
    pub seconds: f64,
    /// Over the tasks that were done; zero if none was.
    pub mean_task_seconds: f64,
    /// Each call's duration, with its retries, shortest first.
    pub call_seconds: Vec<f64>,
}

struct Agent<C> {
    fleet: Fleet,
    number: u64,
    connect: C,
    sender: Option<SendRequest<Full<Bytes>>>,
    rng: fastrand::Rng,
    task_seconds: Vec<f64>,
    call_seconds: Vec<f64>,
}

impl Fleet {
    pub const DEFAULT: Fleet = Fleet {
        api: Api::Chat,
        model: "sim",
        agents: 50,
        named: false,
        name: "researcher",
        profile: None,
        declares_timeout: false,
        calls: 5,
        tasks: 1,
        step_chars: 1600,
        shared_chars: 0,
        opening_chars: 0,
        max_tokens: 200,
        streamed: false,
        think_time_secs: 0.0,
        seed: 1,
    };

    /// Runs every agent, each on a connection from `connect`. A task ends at its first failed call.
    pub async fn run<C, F, I>(&self, connect: C, progress: Arc<Progress>) -> FleetReport
    where
        C: Fn() -> F + Clone + Send + Sync + 'static,
        F: Future<Output = std::io::Result<I>> + Send,
        I: Io,
    {
        let (started, mut seeds) = (Instant::now(), fastrand::Rng::with_seed(self.seed));
        let system: Arc<str> = random_text(&mut fastrand::Rng::with_seed(!self.seed), self.shared_chars).into();
        let mut agents = JoinSet::new();
        for number in 1..=self.agents {
            let mut agent = Agent {
                fleet: self.clone(),
                number,
                connect: connect.clone(),
                sender: None,
                rng: seeds.fork(),
                task_seconds: Vec::new(),
                call_seconds: Vec::new(),
            };
            let (progress, system) = (progress.clone(), system.clone());
            agents.spawn(async move {
                for _ in 0..agent.fleet.tasks {
                    agent.run_task(&system, &progress).await;
                }
                (agent.task_seconds, agent.call_seconds)
            });
        }
        let (tasks, calls): (Vec<_>, Vec<_>) = agents.join_all().await.into_iter().unzip();
        let (task_seconds, mut call_seconds) = (tasks.concat(), calls.concat());
        call_seconds.sort_by(f64::total_cmp);
        FleetReport {
            tasks_done: progress.tasks_done.load(Relaxed),
            tasks_failed: progress.tasks_failed.load(Relaxed),
            calls_wasted: progress.calls_wasted.load(Relaxed),
            seconds: started.elapsed().as_secs_f64(),
            mean_task_seconds: task_seconds.iter().sum::<f64>() / task_seconds.len().max(1) as f64,
            call_seconds,
        }
    }
}

fn retry_after_secs(headers: &HeaderMap) -> Option<f64> {
    let number = |name: &str| headers.get(name)?.to_str().ok()?.parse::<f64>().ok();
    number("retry-after-ms").map(|ms| ms / 1000.0).or(number("retry-after"))
}

impl<C: Fn() -> F, F: Future<Output = std::io::Result<I>>, I: Io> Agent<C> {
    async fn run_task(&mut self, system: &str, progress: &Progress) {
        // A separate generator, so that the task's text does not depend on how many retries drew random numbers.
        let mut text_rng = self.rng.fork();
        let (fleet, started) = (self.fleet.clone(), Instant::now());
        let mut conversation = Conversation { fleet: &fleet, system, messages: Vec::new() };
        for calls_done in 0..self.fleet.calls {
            conversation.extend(&mut text_rng);
            let ((path, body), sent) = (conversation.request(), Instant::now());
            let succeeded = self.call_succeeds(path, body).await;
            self.call_seconds.push(sent.elapsed().as_secs_f64());
            if !succeeded {
                progress.tasks_failed.fetch_add(1, Relaxed);
                progress.calls_wasted.fetch_add(calls_done, Relaxed);
                return;
            }
            progress.calls_done.fetch_add(1, Relaxed);
            if self.fleet.think_time_secs > 0.0 {
                sleep(Duration::from_secs_f64(2.0 * self.fleet.think_time_secs * text_rng.f64())).await;
            }
        }
        self.task_seconds.push(started.elapsed().as_secs_f64());
        progress.tasks_done.fetch_add(1, Relaxed);
    }

    async fn call_succeeds(&mut self, path: &str, body: Bytes) -> bool {
        for retry in 0..=SDK_RETRIES {
            let mut retry_after = None;
            if let Some(reply) = self.send(path, body.clone()).await {
                let (status, headers) = (reply.status().as_u16(), reply.headers());
                if status == 200 {
                    let has_error_event = reply.body().windows(8).any(|window| window == b"\"error\":");
                    return !has_error_event;
                }
                let is_retry_forbidden = headers.get("x-should-retry").is_some_and(|value| value == "false");
                if is_retry_forbidden || !matches!(status, 408 | 409 | 429 | 500..) {
                    return false;
                }
                retry_after = retry_after_secs(headers).filter(|wait| (0.0..=SDK_MAX_WAIT_SECS).contains(wait));
            }
            if retry < SDK_RETRIES {
                let backoff = 0.5 * f64::from(1 << retry) * (1.0 - 0.25 * self.rng.f64());
                sleep(Duration::from_secs_f64(retry_after.unwrap_or(backoff))).await;
            }
        }
        false
    }

    async fn send(&mut self, path: &str, body: Bytes) -> Option<Response<Bytes>> {
        let mut sender = match self.sender.take().filter(|sender| !sender.is_closed()) {
            Some(sender) => sender,
            None => {
                let (sender, connection) = handshake(TokioIo::new((self.connect)().await.ok()?)).await.ok()?;
                tokio::spawn(connection);
                sender
            }
        };
        let mut request = Request::post(path).header("host", "localhost").header("authorization", "Bearer simulated");
        if self.fleet.named {
            request = request.header("x-tidegate-agent", format!("{}-{}", self.fleet.name, self.number));
        }
        if let Some(profile) = self.fleet.profile {
            request = request.header("x-tidegate-profile", profile);
        }
        if self.fleet.declares_timeout {
            request = request.header("x-stainless-read-timeout", "600");
        }
        sender.ready().await.ok()?;
        let (head, body) = sender.send_request(request.body(Full::new(body)).ok()?).await.ok()?.into_parts();
        let body = body.collect().await.ok()?.to_bytes();
        self.sender = Some(sender);
        Some(Response::from_parts(head, body))
    }
}
