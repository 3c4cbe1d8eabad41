//! The SQLite backend, shared among the processes of one machine.
//!
//! A [`Worker`] holds the runs that its process is executing, and a thread that commits their changes in batches. A
//! [`SqliteClient`] reads runs and sends them commands, from any process and whether or not a worker is running.
//! Commands that wait for a run's worker are called its mail. All SQL is in the `journal` module.

mod audit;
mod client;
mod committer;
mod journal;
mod listing;
mod membership;
mod run_cache;
mod watchers;
mod worker;

pub use client::SqliteClient;
pub use journal::{PendingNotification, remove_store};
pub use worker::{Settings, Worker};
