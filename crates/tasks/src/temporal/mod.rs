//! The Temporal backend. It uses no Temporal SDK, so that the Rust and Python adapters are only glue.
//!
//! A run is one workflow, whose code is the [`WorkflowDriver`] and does not depend on the task's code. After every
//! event, the workflow has a [`TemporalWorker`] take a *turn* in a local activity: the run's state machine and its code
//! advance until they block, and the turn's result is the commit. Each attempt at a step is an activity, and so is each
//! *follow-up* to a commit, such as a message to another run. Commands arrive as signals, called *mail*. A
//! [`TemporalClient`] starts runs, reads their histories and sends commands, with or without a worker.

mod activity;
mod api;
mod blob_store;
mod client;
mod commands;
mod driver;
mod history;
mod listing;
mod messages;
mod progress;
mod routing;
mod schedules;
mod turn;
mod turn_output;
mod worker;

use std::time::Duration;

pub use activity::{Delivery, Failure};
pub use api::{Execution, Record, StartWorkflow, Status, TemporalApi};
pub use client::TemporalClient;
pub use driver::{Instruction, WorkflowDriver};
pub use messages::Activity;
pub use worker::{NotifyFn, Settings, TemporalWorker};

/// The names that both adapters register.
pub const WORKFLOW: &str = "tidegate.run";
pub const TURN: &str = "tidegate.turn";
pub const PERFORM: &str = "tidegate.perform";
pub const SIGNAL: &str = "tidegate.mail";
pub const MEMO: &str = "tidegate";

/// Temporal requires timeouts for turns and activities. The state machine enforces a step's own timeout.
pub const TURN_TIMEOUT: Duration = Duration::from_secs(600);
pub const ACTIVITY_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);
/// The longest delay between retries of a turn or a follow-up.
pub const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// Each task has its own queue, so that a worker gets only runs that it has the code for.
pub fn task_queue(task: &str) -> String {
    format!("tidegate.{task}")
}
