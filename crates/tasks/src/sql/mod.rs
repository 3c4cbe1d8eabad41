//! The SQL backend: SQLite for the processes of one machine, or Postgres for many machines.
//!
//! A [`Worker`] holds the runs that its process is executing, and a thread that commits their changes in batches. A
//! [`SqlClient`] reads runs and sends them commands, from any process and whether or not a worker is running.
//! Commands that wait for a run's worker are called its mail. The queries are in the `journal` module, written once for
//! both databases. The `driver` module has what differs between them.

mod audit;
mod client;
mod committer;
mod driver;
mod journal;
mod listing;
mod membership;
mod run_cache;
mod watchers;
mod worker;

pub use client::SqlClient;
pub use driver::{Location, PostgresUrl, remove_store};
pub use journal::PendingNotification;
pub use worker::{Settings, Worker};
