//! The SQLite backend, shared among the processes of one machine.
//!
//! A [`Worker`] holds the runs that its process is executing, and a thread that commits their changes in batches. A
//! [`SqliteClient`] reads runs and sends them commands, from any process and whether or not a worker is running.
//! Commands that wait for a run's worker are called its mail.

mod audit;
mod client;
mod committer;
mod damaged;
mod journal;
mod listing;
mod membership;
mod outbox;
mod routing;
mod run_cache;
mod schema;
mod watchers;
mod worker;

pub use client::SqliteClient;
pub use outbox::PendingNotification;
pub use schema::remove_store;
pub use worker::{Settings, Worker};
