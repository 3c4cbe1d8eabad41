//! The rate limits of a Tidegate key. They form a pool of their own, which a call passes once, before any provider's.

use tidegate_policy::{
    Account, CircuitId, Demand, Metering, PoolId, PoolSpec, ProviderFeedback, QueuePosition, Request, Settlement,
    Verdict,
};

use super::admission::{AdmissionWait, TargetLimits, pool_request};
use super::{Caller, RetryState, denial};
use crate::event::Observers;
use crate::hash::short_hash;
use crate::limiter::{AdmissionRequest, Lease};
use crate::tracker::CallTracker;
use crate::{Engine, Refusal};

/// Longer than any call. The lease still ends when it is dropped or its replica dies.
const LEASE_SECS: f64 = 86_400.0;

/// Dropping it corrects the key's count of tokens to what the call was charged.
pub(super) struct KeyLease {
    lease: Option<Lease>,
    tracker: CallTracker,
}

impl Drop for KeyLease {
    fn drop(&mut self) {
        let settlement =
            self.tracker.progress().charge.map_or(Settlement::Rejected, |charge| Settlement::Used(charge.usage));
        self.lease.take().map(|lease| lease.finish(None, settlement));
    }
}

/// A call that is about to wait for its key's limits.
pub(super) struct KeyAdmission<'a> {
    pub caller: &'a Caller,
    pub demand: Demand,
    pub order: QueuePosition,
    pub body_bytes: usize,
    pub observers: &'a Observers,
    pub tracker: &'a CallTracker,
}

impl KeyAdmission<'_> {
    /// Waits until the limits have room. Returns `None` at once if the caller's key has none.
    pub async fn admit(self, engine: &Engine, retries: &mut RetryState) -> Result<Option<KeyLease>, Refusal> {
        let KeyAdmission { caller, demand, order, body_bytes, observers, tracker } = self;
        let Some(grant) = caller.grant.as_ref().filter(|grant| grant.has_rate_limits()) else { return Ok(None) };
        let id = short_hash([b"key", grant.name.as_bytes()]);
        let (pool, circuit) = (PoolId(id), CircuitId(id));
        let spec =
            PoolSpec { name: format!("key {}", grant.name), limits: grant.limits.clone(), preset: Metering::default() };
        engine.limiter.configure_own_pool(pool, &spec, circuit, engine.settings.breaker);
        let (label, spec) = (spec.name.as_str().into(), || spec.clone());
        let request =
            pool_request(engine.limiter.new_call(), Account { credential: 0, model: 0 }, circuit, demand, order);
        let new_request = || AdmissionRequest {
            label: &label,
            observers,
            pool,
            spec: &spec,
            request: Request { lease: LEASE_SECS, ..request },
            claim: None,
            recompute_claim: &|| None,
            body_bytes,
        };
        let admitted =
            AdmissionWait::new(&caller.profile, TargetLimits::default(), None).admit(engine, retries, new_request);
        let mut lease = admitted
            .await
            .map_err(|error| denial::refusal(&error, &label, retries.allowance.max_wait(), engine.limiter.now()))?;
        lease.leave_out_of_activity();
        lease.report_charges_to(caller.call_observer.as_ref());
        // No provider stands behind this pool, so there is no answer to wait for.
        lease.answer(ProviderFeedback { readings: Vec::new(), verdict: Verdict::Accepted });
        Ok(Some(KeyLease { lease: Some(lease), tracker: tracker.clone() }))
    }
}
