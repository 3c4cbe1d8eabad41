//! Runs in SQLite, shared among the processes of one machine.
//!
//! A [`Worker`] holds the runs that its process is at work on, and a thread that commits for all of them at once. A
//! [`Desk`] reads runs and takes commands for them, from any process and whether or not a worker is running.

mod audit;
mod damaged;
mod desk;
mod floor;
mod journal;
mod keeper;
mod listing;
mod outbox;
mod presence;
mod routing;
mod schema;
mod watchers;
mod worker;

pub use desk::Desk;
pub use outbox::Announcement;
pub use schema::remove_store;
pub use worker::{Settings, Worker};
