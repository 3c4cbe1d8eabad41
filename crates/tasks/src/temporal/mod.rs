//! Runs on Temporal. Everything here is free of its SDKs, so that the Rust and the Python adapter are only glue.
//!
//! A run is one workflow, whose code is the [`WorkflowDriver`] and never changes with a task's. Whenever something has
//! happened, it has a [`TemporalWorker`] take a turn in a local activity: the run's state machine and its code go on as far as
//! they can, and the turn's result is the commit. Each attempt at a step is an activity. An [`TemporalClient`] starts, reads
//! and answers runs from their histories, with or without a worker.

mod activity;
mod api;
mod blob_store;
mod client;
mod commands;
mod driver;
mod history;
mod listing;
mod messages;
mod routing;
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

/// Temporal wants limits on these. A step's own timeout is its state machine's matter.
pub const LONGEST_TURN: Duration = Duration::from_secs(600);
pub const LONGEST_ACTIVITY: Duration = Duration::from_secs(365 * 86_400);
/// Between tries of a turn or an errand.
pub const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// Each task has its own, so that a worker gets only runs that it has the code for.
pub fn task_queue(task: &str) -> String {
    format!("tidegate.{task}")
}
