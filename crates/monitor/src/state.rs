//! The data that the monitor holds.

use crate::agents::Agents;
use crate::calls::Calls;
use crate::metrics::Metrics;
use crate::pools::History;
use crate::traces::Traces;
use parking_lot::Mutex;
use std::sync::Arc;
use tidegate_engine::Engine;
use tidegate_policy::Time;

#[derive(Default)]
pub struct Options {
    /// Keeps each recent call's request in memory.
    pub record_prompts: bool,
    /// Logs a line for each call.
    pub log_calls: bool,
    pub traces: Option<Traces>,
}

/// Collects what the admin API, the dashboard and `/metrics` show.
pub struct Monitor {
    pub(crate) engine: Arc<Engine>,
    pub options: Options,
    pub started_at: Time,
    pub(crate) calls: Mutex<Calls>,
    pub(crate) agents: Mutex<Agents>,
    pub(crate) history: Mutex<History>,
    pub(crate) metrics: Metrics,
}
