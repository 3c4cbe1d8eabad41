//! Durable tasks: runs that record their steps in a journal, and resume after a crash by replaying it.
//!
//! Start with [`Run`], the state machine of one run. It does no I/O: it takes the requests of the task's code and the
//! outcomes of attempts, and produces [`Commit`]s to store and [`Action`]s to take. The [`sql`] backend stores commits
//! in SQLite or Postgres and shares runs among workers, and the [`temporal`] backend leaves both to Temporal.
//! A host, in Rust or in Python, runs the task's code and talks to either backend through [`WorkerHandle`].

mod answer_schema;
mod audit;
mod batch;
mod call;
pub mod chain;
mod command;
mod delta;
mod display;
mod error;
mod event;
mod host;
mod json;
mod progress;
mod run;
mod run_store;
mod schedule;
mod spin_wait;
pub mod sql;
pub mod temporal;
mod view;

pub use answer_schema::AnswerSchema;
pub use audit::AuditReport;
pub use batch::{BatchProgress, KeyCounter, batch_run_id};
pub use call::{
    AttemptOutcome, AttemptReport, AttemptSpec, Effect, Kind, Need, Outcome, Parent, Request, RunOptions, StepOptions,
    Undo, Undone, checked_name, checked_run_id,
};
pub use command::{Answer, Attribution, Choice, Command, Item, Reason, SentEvent};
pub use delta::Delta;
pub use error::Error;
pub use event::{Entry, Event, FailureKind, ParkCause, State};
pub use host::{Emitter, HostCommand, Slot, WorkerHandle};
pub use json::{Json, MAX_VALUE_BYTES, present};
pub use progress::{Emitted, Progress, ProgressCursor, ProgressPage};
pub use run::{Action, ClosedItem, Commit, Run, RunMessage, StepView, WorkerLoss};
pub use run_store::RunStore;
pub use schedule::{Schedule, ScheduleView};
pub use spin_wait::SpinWait;
pub use view::{Filter, Inbox, ItemFilter, Receipt, RunDetail, RunView, RunWithResult, Start, Transition, Until};

/// The name of a task, a step or a function, or the id of a run.
pub type Name = std::sync::Arc<str>;
