//! Durable tasks: runs that record their steps in a journal, and resume after a crash by replaying it.
//!
//! Start with [`Run`], the state machine of one run. It does no I/O: it takes the requests of the task's code and the
//! outcomes of attempts, and produces [`Commit`]s to store and [`Action`]s to take. The [`sqlite`] backend stores
//! commits and schedules runs among the processes of one machine, and the [`temporal`] backend leaves both to Temporal.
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
mod run;
mod run_store;
mod spin_wait;
pub mod sqlite;
pub mod temporal;
mod view;

pub use answer_schema::AnswerSchema;
pub use audit::AuditReport;
pub use batch::{KeyCounter, Progress, batch_run_id};
pub use call::{
    AttemptOutcome, AttemptReport, AttemptSpec, Effect, Kind, Need, Outcome, Parent, Request, RunOptions, StepOptions,
    Undo, Undone, checked_name, checked_run_id,
};
pub use command::{Answer, Attribution, Choice, Command, Item, Reason};
pub use delta::Delta;
pub use error::Error;
pub use event::{Entry, Event, FailureKind, ParkCause, State};
pub use host::{HostCommand, Slot, WorkerHandle};
pub use json::{Json, MAX_VALUE_BYTES, present};
pub use run::{Action, ClosedItem, Commit, Run, RunMessage, StepView, WorkerLoss};
pub use run_store::RunStore;
pub use spin_wait::SpinWait;
pub use view::{Filter, Inbox, ItemFilter, Receipt, RunDetail, RunView, RunWithResult, Start, Transition, Until};

/// The name of a task, a step or a function, or the id of a run.
pub type Name = std::sync::Arc<str>;
