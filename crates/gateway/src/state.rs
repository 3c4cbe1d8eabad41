//! The state that request handlers share.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::future::Either;
use http::Request;
use http::request::Parts;
use parking_lot::RwLock;
use tidegate_engine::keys::{ExpiredKey, Grant};
use tidegate_engine::{Engine, Refusal, Reply};
use tidegate_monitor::Monitor;
use tidegate_tasks::RunStore;
use tidegate_wire::{Api, Endpoint};
use tokio::sync::watch;

use crate::ListenerSecurity;
use crate::access::{self, Permission};
use crate::histories::Histories;
use crate::resume::{self, AnswerStore};

/// What outlives a configuration reload.
pub struct Shared {
    pub current: RwLock<Arc<GatewayState>>,
    /// Each connection holds a receiver, so the sender also knows when all connections have closed.
    pub draining: watch::Sender<bool>,
    pub histories: Arc<Histories>,
    /// Set under `tidegate run --resume`.
    pub answers: OnceLock<Arc<AnswerStore>>,
}

impl Shared {
    pub fn state(&self) -> Arc<GatewayState> {
        self.current.read().clone()
    }

    /// Runs a governed call. This is not an `async fn`, which would enlarge the future that every queued call holds.
    pub fn call(
        &self,
        engine: &Arc<Engine>,
        endpoint: &Endpoint,
        api: Api,
        request: Request<Bytes>,
    ) -> impl Future<Output = Reply> {
        match self.answers.get() {
            None => Either::Left(engine.call(endpoint, api, request)),
            Some(answers) => Either::Right(Box::pin(resume::call(answers, engine, endpoint, api, request))),
        }
    }
}

/// Everything needed to serve a request. A configuration reload builds a new one, which only later requests use.
pub struct GatewayState {
    pub engine: Arc<Engine>,
    pub security: ListenerSecurity,
    pub monitor: Arc<Monitor>,
    /// Set if tasks are stored in Postgres or on Temporal, rather than in the data directory.
    pub run_store: Option<RunStore>,
}

impl GatewayState {
    /// Authorizes a request to a provider's path, and counts it if it is refused. Returns the `Grant` of its Tidegate
    /// key, if it needs one.
    pub fn authorize_call(&self, head: &mut Parts) -> Result<Option<Arc<Grant>>, Refusal> {
        let grant = access::check(self.security.keys().as_deref(), head, Permission::Call).inspect_err(|refusal| {
            self.monitor.count_rejected_call(refusal, head.extensions.get().map(|ExpiredKey(grant)| &**grant));
        })?;
        // The caller's SDK sends this call again, so nobody needs to act on it.
        let draining = self.engine.is_shutting_down().then(Refusal::shutting_down);
        draining.inspect(|refusal| self.monitor.count_rejected(refusal)).map_or(Ok(grant), Err)
    }
}
