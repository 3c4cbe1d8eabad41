//! Observability for the gateway: recent calls, usage by agent, pool history, Prometheus metrics and OpenTelemetry
//! traces. It only observes, and never affects how a call is handled.
//!
//! Start with [`Monitor`], which holds the data, and [`CallRecorder`], which passes each call's events to the monitor.
//! `fleet.rs` has the queries, which cover all gateways on one store.

mod agents;
mod calls;
mod failures;
mod fleet;
mod last_minute;
mod metrics;
mod peers;
mod pool_view;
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
pub use failures::{FailureGroup, FailureKind};
pub use fleet::{FleetStatus, StatusQuery, Troubles};
use metrics::Metrics;
use parking_lot::Mutex;
pub use pool_view::{AgentUsage, Bottleneck, LimitView, PoolView};
use pools::MAX_POOLS;
pub use prompt_cache::PromptCacheUse;
pub use recorder::CallRecorder;
pub use state::{Monitor, Options};
use tidegate_engine::keys::Grant;
use tidegate_engine::{BudgetStatus, Engine, Refusal};
pub use timeline::CallView;
pub use traces::Traces;

impl Monitor {
    pub fn new(engine: Arc<Engine>, options: Options) -> Arc<Monitor> {
        let monitor = Arc::new(Monitor {
            started_at: engine.now(),
            engine,
            options,
            calls: Mutex::new(calls::Calls::new()),
            failures: Mutex::default(),
            peers: peers::Peers::new(),
            agents: Mutex::default(),
            history: Mutex::default(),
            metrics: Metrics::new(),
        });
        let weak = Arc::downgrade(&monitor);
        monitor.engine.follow_jobs_with(Box::new(move || Some(CallRecorder::new(weak.upgrade()?, None))));
        monitor
    }

    /// Counts a request that was rejected before it became a call, such as one with no valid Tidegate key or from a web
    /// page. It is not listed, so that such requests cannot evict the recent calls.
    pub fn count_rejected(&self, refusal: &Refusal) {
        self.metrics.count_call("", refusal.class.name());
    }

    /// Like `count_rejected`, for a request that was meant for a model. `expired` is its key, if that has expired.
    pub fn count_rejected_call(&self, refusal: &Refusal, expired: Option<&Grant>) {
        self.count_rejected(refusal);
        let kind = FailureKind {
            outcome: refusal.class.name().into(),
            target: expired.map(|grant| format!("key {}", grant.name).into()),
            team: expired.and_then(|grant| grant.team.as_deref()).map(Into::into),
            is_unlisted: true,
        };
        self.failures.lock().add(kind, &refusal.message, self.engine.now());
    }

    /// Samples the pools and answers the other gateways, for as long as it is polled.
    pub async fn run(self: &Arc<Self>) -> Infallible {
        tokio::select! { never = self.sample() => never, never = self.answer_peers() => never }
    }

    async fn sample(&self) -> Infallible {
        let mut ticker = tokio::time::interval(Duration::from_secs(1));
        ticker.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        loop {
            ticker.tick().await;
            let (listing, waits) = (self.engine.list_pools(MAX_POOLS), self.waits());
            self.history.lock().add(&listing.pools, &waits);
        }
    }

    /// Returns the metrics in the OpenMetrics text format.
    pub fn metrics(&self, budgets: impl Iterator<Item = BudgetStatus>) -> String {
        self.metrics.encode(&self.engine, budgets)
    }
}
