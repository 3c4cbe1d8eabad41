//! Durable tasks: ordinary async code that resumes after a crash, a long rate limit or a wait for a person, and never
//! repeats a side effect silently.
//!
//! ```
//! use tidegate::tasks::{Effect, Step, Task, Tasks};
//!
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! # let dir = tempfile::tempdir()?;
//! let charge = Step::new("charge", Effect::AtMostOnce, async |_, cents: u64| anyhow::Ok(format!("paid {cents}")));
//! let tasks = Tasks::builder().data_dir(dir.path()).step(&charge);
//! let invoice = Task::new("invoice", async move |ctx, cents: u64| ctx.step("pay", &charge, &cents).await);
//! let tasks = tasks.task(&invoice).open().await?;
//! let run = tasks.start(&invoice, &1200, "order-17").await?;
//! assert_eq!(run.result().await?, "paid 1200");
//! tasks.close().await?;
//! # Ok(()) }
//! ```

mod attempt;
mod backend;
mod batch;
mod batch_driver;
mod blocking;
mod client;
mod ctx;
mod definitions;
mod host;
mod model;
mod notify;
mod panics;
mod run;
mod scheduler;
mod sql;
mod temporal;

pub use batch::{Batch, Finished, Summary};
pub use blocking::{BlockingClient, BlockingRun};
pub use client::{Tasks, TasksBuilder, Transitions};
pub use ctx::{Ctx, Pending};
pub use definitions::{Finding, Step, StepInfo, Task};
pub use run::{Decision, Events, Run};
pub use tidegate_tasks::{
    Choice, ClosedItem, Effect, Error as TasksError, Filter, Item, Json, Progress, Reason, Receipt, RunDetail, RunView,
    ScheduleView, State, StepView, Transition,
};

/// Internals for language bindings and other task backends. Not a stable API.
#[doc(hidden)]
pub mod binding {
    pub use super::attempt::{Attempt, Reservations};
    pub use super::backend::TaskBackend;
    pub use super::batch_driver::{BatchDriver, BatchOptions, HaltedItem};
    pub use super::client::{Options, new_run_id};
    pub use super::definitions::Program;
    pub use super::host::host;
    pub use super::sql::SqlBackend;
    pub use super::temporal::TemporalBackend;
}
