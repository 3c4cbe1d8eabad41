//! The state that request handlers share.

use std::sync::Arc;

use tidegate_engine::Engine;
use tidegate_monitor::Monitor;
use tidegate_tasks::temporal::TemporalClient;

use crate::ListenerSecurity;

/// Everything needed to serve a request. A configuration reload builds a new one, which only later requests use.
pub struct GatewayState {
    pub engine: Arc<Engine>,
    pub security: ListenerSecurity,
    pub monitor: Arc<Monitor>,
    /// Set if tasks are stored on Temporal rather than in the data directory.
    pub temporal: Option<TemporalClient>,
}
