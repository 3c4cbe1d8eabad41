//! What a request is served with.

use crate::ListenerSecurity;
use std::sync::Arc;
use tidegate_engine::Engine;
use tidegate_monitor::Monitor;
use tidegate_tasks::temporal::TemporalClient;

/// Everything needed to serve a request. A reload replaces it for later requests.
pub(crate) struct GatewayState {
    pub engine: Arc<Engine>,
    pub security: ListenerSecurity,
    pub monitor: Arc<Monitor>,
    /// Set if tasks are stored on Temporal rather than in the data directory.
    pub temporal: Option<TemporalClient>,
}
