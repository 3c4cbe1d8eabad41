//! Durable tasks.
//!
//! [`Run`] decides everything about one run, with no I/O: it is told what the task's code asks for and what became of
//! each attempt, and gives out [`Commit`]s to store and [`Action`]s to take. [`embedded`] stores those in SQLite and
//! schedules runs among the processes of one machine, and [`remote`] leaves both to Temporal.
//! The code itself is run by a host, in Rust or in Python.

mod answer_schema;
mod archive;
mod audit;
mod batch;
mod call;
pub mod chain;
mod command;
mod delta;
pub mod embedded;
mod error;
mod event;
mod json;
mod order;
mod pace;
pub mod remote;
mod run;
mod view;

pub use answer_schema::AnswerSchema;
pub use archive::Archive;
pub use audit::Verdict;
pub use batch::{Progress, Repeats, batch_run_id};
pub use call::{
    Effect, Ending, Job, Kind, Need, Origin, Outcome, Parent, Report, Request, Rules, Undo, Undone, checked_name,
    checked_run_id,
};
pub use command::{Answer, Choice, Command, Item, Reason, Signature};
pub use delta::Delta;
pub use error::Error;
pub use event::{Entry, Event, ParkCause, Setback, State};
pub use json::{Json, LARGEST_VALUE, present};
pub use order::{Foreman, Order, Slot};
pub use pace::Pace;
pub use run::{Action, ClosedItem, Commit, Letter, Loss, Run, StepView};
pub use view::{Ended, Filter, Inbox, ItemFilter, Receipt, RunDetail, RunView, Start, Transition, Until};

/// The name of a task, a step or a function, or the id of a run.
pub type Name = std::sync::Arc<str>;
