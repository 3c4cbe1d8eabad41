//! Provider behaviour that this replica has observed. It is not shared with other replicas.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use bytes::Bytes;
use http::Response;
use parking_lot::{Mutex, RwLock};
use tidegate_policy::{Account, CircuitId, PoolId, Time};
use tidegate_wire::{Api, Repairs};

use crate::broken_streams::BrokenStreams;
use crate::route::Target;

const MAX_EXHAUSTED_ACCOUNTS: usize = 1000;
const MAX_FAILED_REQUESTS: usize = 10_000;
const FAILED_REQUEST_TTL_SECS: f64 = 60.0;
const MAX_REPAIRED_TARGETS: usize = 10_000;
/// After this long, a target gets an unrepaired request again, in case it has come to accept it.
const REPAIRS_TTL_SECS: f64 = 60.0;

/// A target, a tenant, and the API that the tenant calls.
type RepairsKey = (u64, u64, Api);

#[derive(Default)]
pub(crate) struct Quirks {
    pub broken_streams: Arc<BrokenStreams>,
    /// The changes after which a target accepted a request that it had rejected, and when it did.
    repairs: RwLock<HashMap<RepairsKey, (Repairs, Time)>>,
    /// The indexes of the providers that reject `stream_options`, the field that asks for a stream's usage.
    rejects_stream_options: RwLock<BTreeSet<usize>>,
    /// The provider's latest "quota used up" reply for each API key and model. Callers get it while the pool is parked.
    exhausted: Mutex<HashMap<(PoolId, Account), Response<Bytes>>>,
    /// When each request last used up its retries, by the target's breaker and a hash of the request (its fingerprint).
    failed: Mutex<HashMap<(CircuitId, u64), Time>>,
    latest_failure_at: Mutex<Option<Time>>,
    /// When each target last said that it has no flex tier.
    lacks_flex: Mutex<HashMap<CircuitId, Time>>,
    /// By the provider's index.
    finish_reasons: Mutex<HashMap<usize, FinishReasons>>,
}

/// Whether a provider's chat streams give a finish reason. Once one stream has given one, the provider is assumed to
/// always do so.
#[derive(Clone, Default)]
pub(crate) struct FinishReasons(Arc<AtomicU8>);

impl FinishReasons {
    const MISSING: u8 = 1;
    const GIVEN: u8 = 2;

    pub fn are_never_given(&self) -> bool {
        self.0.load(Relaxed) == FinishReasons::MISSING
    }

    pub fn note(&self, was_given: bool) {
        self.0.fetch_max(if was_given { FinishReasons::GIVEN } else { FinishReasons::MISSING }, Relaxed);
    }
}

impl Quirks {
    /// Whether the same request failed at this target recently. The fingerprint hashes the whole body, so it is
    /// computed only if some request failed recently.
    pub fn has_failed(&self, target: &Target, fingerprint: impl FnOnce() -> u64, now: Time) -> bool {
        let is_recent = |at: Time| now - at < FAILED_REQUEST_TTL_SECS;
        let latest_failure_at = *self.latest_failure_at.lock();
        let key = latest_failure_at.is_some_and(is_recent).then(|| (target.circuit, fingerprint()));
        key.and_then(|key| self.failed.lock().get(&key).copied()).is_some_and(is_recent)
    }

    pub fn note_failed_request(&self, target: &Target, fingerprint: u64, now: Time) {
        let mut failed = self.failed.lock();
        if failed.len() >= MAX_FAILED_REQUESTS {
            failed.clear();
        }
        failed.insert((target.circuit, fingerprint), now);
        *self.latest_failure_at.lock() = Some(now);
    }

    pub fn repairs(&self, key: RepairsKey, now: Time) -> Option<Repairs> {
        self.repairs.read().get(&key).filter(|(_, at)| now - *at < REPAIRS_TTL_SECS).map(|(repairs, _)| repairs.clone())
    }

    pub fn note_repairs(&self, key: RepairsKey, repairs: Repairs, now: Time) {
        let mut all = self.repairs.write();
        if all.len() >= MAX_REPAIRED_TARGETS {
            all.clear();
        }
        all.insert(key, (repairs, now));
    }

    pub fn lacks_flex(&self, target: CircuitId, now: Time) -> bool {
        self.lacks_flex.lock().get(&target).is_some_and(|at| now - *at < REPAIRS_TTL_SECS)
    }

    pub fn note_lacks_flex(&self, target: CircuitId, now: Time) {
        let mut all = self.lacks_flex.lock();
        all.retain(|_, at| now - *at < REPAIRS_TTL_SECS);
        all.insert(target, now);
    }

    pub fn finish_reasons(&self, target: &Target) -> FinishReasons {
        self.finish_reasons.lock().entry(target.provider_index).or_default().clone()
    }

    pub fn rejects_stream_options(&self, target: &Target) -> bool {
        self.rejects_stream_options.read().contains(&target.provider_index)
    }

    pub fn note_rejects_stream_options(&self, target: &Target) {
        self.rejects_stream_options.write().insert(target.provider_index);
    }

    pub fn exhaustion(&self, target: &Target) -> Option<Response<Bytes>> {
        self.exhausted.lock().get(&(target.pool, target.account)).cloned()
    }

    pub fn note_exhaustion(&self, target: &Target, reply: &Response<Bytes>) {
        let mut exhausted = self.exhausted.lock();
        if exhausted.len() >= MAX_EXHAUSTED_ACCOUNTS {
            exhausted.clear();
        }
        exhausted.insert((target.pool, target.account), reply.clone());
    }
}
