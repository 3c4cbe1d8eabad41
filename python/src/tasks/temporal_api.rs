//! Forwards Temporal API calls to Python, which makes them through Temporal's SDK.

use std::sync::Arc;
use std::task::{Poll, ready};

use async_trait::async_trait;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tidegate_tasks::temporal::{self, Execution, Record, StartWorkflow};
use tokio::sync::{mpsc, oneshot};

use crate::pending::Pending;

const CLIENT_CLOSED: &str = "its client has been closed";

pub struct PythonTemporalApi(mpsc::UnboundedSender<Call>);

/// Asks Python to call `method`. `arguments` is a JSON list, and the answer is JSON too.
#[pyclass(module = "tidegate._native", name = "PortCall")]
pub struct Call {
    #[pyo3(get)]
    method: &'static str,
    #[pyo3(get)]
    arguments: String,
    reply: Option<oneshot::Sender<Result<String, String>>>,
}

#[pymethods]
impl Call {
    fn answer(&mut self, json: String) {
        self.reply.take().map(|reply| reply.send(Ok(json)));
    }

    fn fail(&mut self, cause: String) {
        self.reply.take().map(|reply| reply.send(Err(cause)));
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct TemporalApi {
    pub bridge: Arc<PythonTemporalApi>,
    calls: Mutex<Option<mpsc::UnboundedReceiver<Call>>>,
}

#[pymethods]
impl TemporalApi {
    #[new]
    fn new() -> TemporalApi {
        let (sender, calls) = mpsc::unbounded_channel();
        TemporalApi { bridge: Arc::new(PythonTemporalApi(sender)), calls: Mutex::new(Some(calls)) }
    }

    /// Yields each call, and finally `None`.
    fn calls(&self) -> Pending {
        let mut calls = self.calls.lock().take();
        Pending::from_poll_fn(move |py, cx| {
            Poll::Ready(ready!(calls.as_mut().map_or(Poll::Ready(None), |calls| calls.poll_recv(cx))).into_py_any(py))
        })
    }
}

impl PythonTemporalApi {
    async fn call<T: DeserializeOwned>(&self, method: &'static str, arguments: Value) -> Result<T, String> {
        let (reply, answer) = oneshot::channel();
        self.0
            .send(Call { method, arguments: arguments.to_string(), reply: Some(reply) })
            .map_err(|_| CLIENT_CLOSED)?;
        serde_json::from_str(&answer.await.map_err(|_| CLIENT_CLOSED)??).map_err(|error| error.to_string())
    }
}

#[async_trait]
impl temporal::TemporalApi for PythonTemporalApi {
    async fn launch(&self, launch: StartWorkflow) -> Result<bool, String> {
        self.call("launch", json!([launch])).await
    }

    async fn signal(&self, id: &str, payload: String) -> Result<bool, String> {
        self.call("signal", json!([id, payload])).await
    }

    async fn terminate(&self, id: &str) -> Result<bool, String> {
        self.call("terminate", json!([id])).await
    }

    async fn describe(&self, id: &str) -> Result<Option<Execution>, String> {
        self.call("describe", json!([id])).await
    }

    async fn history(&self, id: &str, all_pages: bool) -> Result<Option<Vec<Record>>, String> {
        self.call("history", json!([id, all_pages])).await
    }

    async fn result(&self, id: &str, seconds: f64) -> Result<Option<String>, String> {
        self.call("result", json!([id, seconds])).await
    }

    async fn heartbeat(&self, task_token: Vec<u8>) -> Result<bool, String> {
        self.call("heartbeat", json!([task_token])).await
    }

    async fn reset_sticky_queue(&self, id: &str) -> Result<bool, String> {
        self.call("reset_sticky_queue", json!([id])).await
    }

    async fn pollers(&self, task_queue: &str) -> Result<Vec<f64>, String> {
        self.call("pollers", json!([task_queue])).await
    }

    async fn list(&self, query: &str, token: Vec<u8>) -> Result<(Vec<Execution>, Vec<u8>), String> {
        self.call("page", json!([query, token])).await
    }
}
