//! The Temporal calls that an adapter implements with its SDK. Every payload is JSON, and is passed unchanged.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize)]
pub struct StartWorkflow {
    pub id: String,
    pub workflow: &'static str,
    pub task_queue: String,
    pub input: String,
    pub memo: Option<String>,
    pub summary: String,
    /// Allows reusing the id of a failed or terminated workflow. Otherwise the id must be new.
    pub replaces: bool,
    /// The delay before the first workflow task, in seconds.
    pub delay: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Running,
    Completed,
    Failed,
    /// Terminated, or in any other way ended from outside.
    Other,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Execution {
    pub id: String,
    pub status: Status,
    pub memo: Option<String>,
    /// A workflow task or an activity is waiting for a worker. Only `describe` sets this.
    #[serde(default)]
    pub waiting_for_worker: bool,
}

/// The payload of an event in a history.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Input(String),
    Signal(String),
    /// The result of a local activity.
    Marker(String),
}

/// An `id` is a workflow id, and refers to its latest execution. `false` and `None` mean that there is no such
/// workflow, except that `launch` returns `false` if there already is one.
#[async_trait]
pub trait TemporalApi: Send + Sync {
    async fn launch(&self, launch: StartWorkflow) -> Result<bool, String>;

    async fn signal(&self, id: &str, payload: String) -> Result<bool, String>;

    async fn terminate(&self, id: &str) -> Result<bool, String>;

    async fn describe(&self, id: &str) -> Result<Option<Execution>, String>;

    /// The workflow's history. Unless `all_events` is set, only its input is needed.
    async fn history(&self, id: &str, all_events: bool) -> Result<Option<Vec<Record>>, String>;

    /// Waits up to `seconds` for the workflow to close, and returns its result if it has completed.
    async fn result(&self, id: &str, seconds: f64) -> Result<Option<String>, String>;

    /// Records a heartbeat with details and awaits the reply. `false` means that the activity is no longer ours.
    async fn heartbeat(&self, task_token: Vec<u8>) -> Result<bool, String>;

    /// Lets any worker take the next workflow task, not only the one that took the last.
    async fn reset_sticky_queue(&self, id: &str) -> Result<bool, String>;

    /// When each worker last polled for workflow tasks, in seconds since the Unix epoch.
    async fn pollers(&self, task_queue: &str) -> Result<Vec<f64>, String>;

    /// A page, and the token of the next.
    async fn list(&self, query: &str, token: Vec<u8>) -> Result<(Vec<Execution>, Vec<u8>), String>;
}
