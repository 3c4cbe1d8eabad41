//! A simulated provider and a simulated fleet of agents.
//!
//! The crate shares no code with the engine, so that it can check the engine independently. It uses Tokio's
//! clock, so with in-memory connections and paused time an hour of traffic runs in moments.
//!
//! Start with [`Spec`], which sets a [`Provider`]'s limits and faults, and [`Fleet`], which generates the load.

mod allowance;
mod api;
mod cache;
mod compute;
mod errors;
mod fleet;
mod prompt;
mod provider;
mod replies;
mod server;
mod spec;

pub use api::Api;
pub use fleet::{Fleet, FleetReport, Progress};
pub use provider::{Provider, Stats};
pub use spec::{Charge, Fault, HeaderStyle, PromptCache, Refill, Spec};

use tokio::io::{AsyncRead, AsyncWrite};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}
