//! Tidegate's durable tasks on Temporal, with the same definitions and any number of workers.
//!
//! Start with [`Temporal`]. This crate only adapts Temporal's Rust SDK; the logic is in `tidegate_tasks::temporal`.
//!
//! ```no_run
//! # async fn example(builder: tidegate::tasks::TasksBuilder) -> Result<(), tidegate::Error> {
//! let tasks = tidegate_temporal::Temporal::at("temporal.internal:7233").namespace("agents").open(builder).await?;
//! tasks.serve().await
//! # }
//! ```

#![warn(missing_docs)]

mod activities;
mod client;
mod connect;
mod failure;
mod payload;
mod worker;
mod workflow;

pub use connect::Temporal;
pub use failure::activity_error;
