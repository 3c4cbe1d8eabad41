//! The calls to Temporal that an SDK makes for us. Every payload is JSON, and goes as it is.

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
    /// An earlier workflow with this id may have failed or been terminated. Otherwise there must have been none.
    pub replaces: bool,
    /// Seconds before its first task.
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
    /// It has a workflow task or an activity that no worker has begun. Only `describe` tells.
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

/// Ids name the latest execution. `false` and `None` say that there is no such workflow, or for `launch` that there is.
#[async_trait]
pub trait TemporalApi: Send + Sync {
    async fn launch(&self, launch: StartWorkflow) -> Result<bool, String>;

    async fn signal(&self, id: &str, payload: String) -> Result<bool, String>;

    async fn terminate(&self, id: &str) -> Result<bool, String>;

    async fn describe(&self, id: &str) -> Result<Option<Execution>, String>;

    /// With `whole` unset, only its input is needed.
    async fn history(&self, id: &str, whole: bool) -> Result<Option<Vec<Record>>, String>;

    /// Waits up to `seconds` for it to close, and gives its result if it has completed.
    async fn result(&self, id: &str, seconds: f64) -> Result<Option<String>, String>;

    /// Records a heartbeat that has details, and waits for the answer. `false` says that the activity is no longer ours.
    async fn heartbeat(&self, task_token: Vec<u8>) -> Result<bool, String>;

    /// Lets any worker have its next workflow task, not only the one that had the last.
    async fn reset_sticky_queue(&self, id: &str) -> Result<bool, String>;

    /// When each worker last polled for workflow tasks, in seconds since the Unix epoch.
    async fn pollers(&self, task_queue: &str) -> Result<Vec<f64>, String>;

    /// A page, and the token of the next.
    async fn list(&self, query: &str, token: Vec<u8>) -> Result<(Vec<Execution>, Vec<u8>), String>;
}
