//! Runs in SQLite, shared among the processes of one machine.
//!
//! A [`Worker`] holds the runs that its process is at work on, and a thread that commits for all of them at once. A
//! [`SqliteClient`] reads runs and takes commands for them, from any process and whether or not a worker is running.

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
