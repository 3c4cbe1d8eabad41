//! Observability for the gateway: recent calls, usage by agent, pool history, Prometheus metrics and OpenTelemetry
//! traces. It only observes, and never affects how a call is handled.
//!
//! Start with [`Monitor`], which holds the data, and [`CallRecorder`], which passes each call's events to the monitor.

mod agents;
mod calls;
mod metrics;
mod pools;
mod prompt_cache;
mod recorder;
mod state;
mod timeline;
mod traces;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

pub use agents::{Agent, Ranking, Totals};
pub use calls::CallFilter;
use metrics::Metrics;
use parking_lot::Mutex;
use pools::MAX_POOLS;
pub use pools::{AgentUsage, Bottleneck, LimitView, PoolView};
pub use prompt_cache::PromptCacheUse;
pub use recorder::CallRecorder;
pub use state::{Monitor, Options};
use tidegate_engine::{BudgetStatus, Engine, Refusal};
pub use timeline::CallView;
pub use traces::Traces;

impl Monitor {
    pub fn new(engine: Arc<Engine>, options: Options) -> Arc<Monitor> {
        let monitor = Arc::new(Monitor {
            started_at: engine.now(),
            engine,
            options,
            calls: Mutex::default(),
            agents: Mutex::default(),
            history: Mutex::default(),
            metrics: Metrics::new(),
        });
        let weak = Arc::downgrade(&monitor);
        monitor.engine.follow_jobs_with(Box::new(move || Some(CallRecorder::new(weak.upgrade()?, None))));
        monitor
    }

    /// Counts a request that was rejected before it became a call, such as one with no valid Tidegate key or from a web
    /// page. It goes only into the metrics, so that such requests cannot evict the recent calls.
    pub fn count_rejected(&self, refusal: &Refusal) {
        self.metrics.count_call("", refusal.class.name());
    }

    /// Samples the pools every second, for as long as it is polled.
    pub async fn sample(&self) -> Infallible {
        let mut ticker = tokio::time::interval(Duration::from_secs(1));
        ticker.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        loop {
            ticker.tick().await;
            let (listing, waits) = (self.engine.list_pools(MAX_POOLS), self.longest_waits());
            self.history.lock().add(&listing.pools, &waits);
        }
    }

    /// Returns the metrics in the OpenMetrics text format.
    pub fn metrics(&self, budgets: impl Iterator<Item = BudgetStatus>) -> String {
        self.metrics.encode(&self.engine, budgets)
    }
}
