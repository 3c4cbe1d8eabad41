//! A simulated provider and a simulated fleet of agents.
//!
//! It shares no code with the engine, so that it can judge it. It keeps time by the runtime's clock, so with
//! in-memory connections and a paused clock an hour of traffic takes a moment.

mod allowance;
mod api;
mod errors;
mod fleet;
mod provider;
mod replies;
mod server;
mod spec;

pub use api::Api;
pub use fleet::{Fleet, FleetReport, Progress};
pub use provider::{Provider, Stats};
pub use spec::{Charge, Fault, HeaderStyle, Refill, Spec};

use tokio::io::{AsyncRead, AsyncWrite};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}
