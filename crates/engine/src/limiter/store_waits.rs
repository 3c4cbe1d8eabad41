//! Waiting for the store: to read rows before a call is decided, to confirm an admission, or to refresh a listing.

use std::time::Duration;

use tidegate_policy::{BudgetRequest, CallId, CircuitId, Class, Index, PoolId, Request, RowId, Time};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{AdmissionError, Limiter, State};
use crate::Refusal;

/// How long a call waits for one renewal. It is longer than the store's own timeout.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);
/// A listing that is not refreshed in this time shows what this replica knows.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(2);

/// An admission that no lease covers.
pub(super) struct TentativeAdmission {
    pub call: CallId,
    /// `None` if the call holds only budgets.
    pub pool: Option<PoolId>,
    /// Set if the call is the probe of an open breaker.
    pub probed: Option<CircuitId>,
    pub claim: Option<BudgetRequest>,
}

pub(super) struct StoreWaiter {
    pub rows: Vec<RowId>,
    pub not_before: Time,
    pub admission: Option<TentativeAdmission>,
    /// Learns whether the rows were renewed and the admission is still valid. Dropped if the store fails.
    pub reply: oneshot::Sender<bool>,
}

pub(super) struct Refresh {
    pub indexes: &'static [Index],
    /// Dropped once the rows are read.
    _done: oneshot::Sender<()>,
}

impl State {
    /// Returns `None` if there are no `rows`.
    pub(super) fn wait_for_rows(
        &mut self,
        rows: Vec<RowId>,
        admission: impl FnOnce() -> Option<TentativeAdmission>,
        now: Time,
    ) -> Option<oneshot::Receiver<bool>> {
        if rows.is_empty() || self.is_closed || self.limiter_state.is_partitioned() {
            return None;
        }
        let (not_before, (reply, receiver)) = (self.limiter_state.earliest_renewal(&rows, now), oneshot::channel());
        self.store_waiters.push(StoreWaiter { rows, not_before, admission: admission(), reply });
        Some(receiver)
    }

    pub(super) fn is_still_valid(&mut self, admission: &TentativeAdmission, now: Time) -> bool {
        let (TentativeAdmission { call, pool, probed, claim }, state) = (admission, &mut self.limiter_state);
        pool.and_then(|pool| state.pool(pool)).is_none_or(|pool| pool.is_still_valid(*call, now))
            && probed.is_none_or(|circuit| state.is_still_probe(circuit, *call))
            && claim.as_ref().is_none_or(|claim| state.spend().is_still_valid(*call, claim))
    }
}

impl Limiter {
    /// Returns whether the rows were renewed and the admission, if any, is still valid. If the store goes down, the
    /// call tries again under this replica's share of the limits.
    pub(super) async fn await_renewal(
        &self,
        reply: oneshot::Receiver<bool>,
        deadline: Time,
    ) -> Result<bool, AdmissionError> {
        self.wake_renewer.notify_one();
        match Box::pin(timeout(RENEWAL_TIMEOUT, reply)).await {
            Err(_) if self.now() >= deadline => {
                let message = "the store did not confirm in time that there is room for this call";
                Err(AdmissionError::Refused(Refusal::new(Class::Deadline, message).retry_after(1.0)))
            }
            result => Ok(result == Ok(Ok(true))),
        }
    }

    /// Waits until this replica knows enough of the others to decide a call. Usually it does already.
    pub(super) async fn catch_up(
        &self,
        call: Option<(PoolId, &Request)>,
        claim: Option<&BudgetRequest>,
        deadline: Time,
    ) -> Result<(), AdmissionError> {
        let mut since = None;
        while let Some(reply) = self.change(|state, now| {
            let rows = state.limiter_state.rows_to_fetch(call, claim, *since.get_or_insert(now), now);
            state.wait_for_rows(rows, || None, now)
        }) {
            self.await_renewal(reply, deadline).await?;
        }
        Ok(())
    }

    /// Reads what other replicas have written to `rows`, if there are any and the store is reachable.
    pub async fn fetch(&self, rows: Vec<RowId>) {
        let reply = self.change(|state, now| {
            state.limiter_state.has_peers(now).then(|| state.wait_for_rows(rows, || None, now)).flatten()
        });
        if let Some(reply) = reply {
            let _ = self.await_renewal(reply, Time::default()).await;
        }
    }

    /// Reads all rows of `indexes` that other replicas have changed.
    pub async fn refresh(&self, indexes: &'static [Index]) {
        let (_done, receiver) = oneshot::channel();
        let is_needed = self.change(|state, now| {
            let is_needed = state.limiter_state.has_peers(now) && !state.is_closed;
            state.refreshes.extend(is_needed.then_some(Refresh { indexes, _done }));
            is_needed
        });
        if is_needed {
            self.wake_renewer.notify_one();
            let _ = timeout(REFRESH_TIMEOUT, receiver).await;
        }
    }
}
