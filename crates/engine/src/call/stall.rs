//! Hedges a call whose target has stalled: the rest of its route is tried in parallel, and the first answer wins.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tidegate_policy::MIN_OVERDUE;
use tokio::time::{sleep, timeout_at};

use super::attempt::{Attempt, AttemptResult};
use super::attempt_error::AttemptError;
use super::fallback::{RoutePlan, VisitedTarget};
use super::reporter::CallReporter;
use super::retry_state::RetryState;
use super::{Call, CallOutcome};
use crate::limiter::Lease;
use crate::route::Target;
use crate::{Event, Observer};

/// How long to wait for an attempt that lost the race, counted from when it was sent. Only its answer can show that the
/// target is merely slow, and what the attempt cost.
const LOSING_ATTEMPT_TIMEOUT_SECS: f64 = 330.0;
/// The longest time between checks of whether a target has stalled, for a call that has a fallback.
const STALL_RECHECK_SECS: f64 = 1.0;
/// The time between checks while the call has no available fallback.
const NO_FALLBACK_RECHECK_SECS: f64 = 10.0;

/// The targets of a route that have not been tried yet.
#[derive(Clone, Copy)]
pub(super) struct Fallbacks<'s, 'a> {
    pub plan: &'s RoutePlan<'s, 'a>,
    /// The index in `plan.ranked` of the first of them.
    pub next: usize,
}

impl<'a> Call<'a> {
    /// Returns `fallbacks` when the attempt should be hedged. Never completes if no fallback is available.
    pub(super) async fn until_stuck<'f>(
        &self,
        lease: &Lease,
        fallbacks: Option<Fallbacks<'f, 'a>>,
    ) -> Fallbacks<'f, 'a> {
        let timeout = self.caller.timeout;
        let mut wait = timeout.map_or(MIN_OVERDUE, |timeout| MIN_OVERDUE.min(0.7 * timeout));
        let recheck = STALL_RECHECK_SECS.min(wait / 8.0).max(0.05);
        loop {
            sleep(Duration::from_secs_f64(wait)).await;
            wait = match (lease.is_stuck(timeout), fallbacks) {
                (true, Some(fallbacks)) if Box::pin(self.has_available_fallback(fallbacks)).await => {
                    lease.record_failover();
                    return fallbacks;
                }
                (true, _) | (_, None) => NO_FALLBACK_RECHECK_SECS,
                (false, Some(_)) => recheck,
            };
        }
    }

    /// Races the `running` attempt against the rest of the route. Returns the attempt's result and the call's retry
    /// state. If another target answered first, the caller has already been given that answer.
    pub(super) async fn hedge(
        &self,
        &Attempt { lease, sent, .. }: &Attempt<'_, '_>,
        mut running: Pin<&mut (impl Future<Output = AttemptResult> + Send)>,
        Fallbacks { plan, next }: Fallbacks<'_, 'a>,
        reporter: &mut CallReporter,
    ) -> (AttemptResult, RetryState) {
        let (engine, entry) = (self.engine, plan.ranked[next - 1]);
        let timeout_error = || AttemptError::timed_out("no answer within", (engine.clock.now() - sent).round());
        let mut hedge_call = Call { id: engine.limiter.new_call(), ..self.clone() };
        let visit =
            VisitedTarget::new(entry, hedge_call.label(entry), hedge_call.refused(&timeout_error().into_refusal()));
        let (route, class) = (plan.name, visit.error.class);
        reporter.observers.observe(&Event::PassedOver { route, target: &visit.label, class, why: &visit.error.why });
        lease.is_hedged.store(true, Relaxed);
        let mut failed = None;
        // `Err` holds the stalled attempt's own answer, if that came first.
        let hedge_outcome = {
            let mut other_targets = hedge_call.try_targets_boxed(plan, next, vec![visit], reporter);
            loop {
                tokio::select! {
                    biased;
                    result = running.as_mut(), if failed.is_none() => match result {
                        Ok(answer) => break Err(answer),
                        Err(attempt_error) => failed = Some(attempt_error),
                    },
                    outcome = &mut other_targets => break Ok(outcome),
                }
            }
        };
        let retries = hedge_call.retries;
        self.status.in_flight.store(true, Relaxed);
        let outcome = match (hedge_outcome, &failed) {
            (Err(answer), _) => return (Ok(answer), retries),
            (Ok(CallOutcome::Failed(_)), None) if !self.status.is_abandoned.load(Relaxed) => {
                lease.is_hedged.store(false, Relaxed);
                return (running.await, retries);
            }
            (Ok(outcome), _) => outcome,
        };
        if !self.status.is_abandoned.load(Relaxed) {
            self.status.hand_over(hedge_call.relay_and_settle(outcome, reporter.take()));
        }
        let result = match failed {
            Some(attempt_error) => Err(attempt_error),
            None => timeout_at(engine.clock.instant(sent + LOSING_ATTEMPT_TIMEOUT_SECS), running)
                .await
                .unwrap_or_else(|_| Err(timeout_error())),
        };
        (result, retries)
    }

    async fn has_available_fallback(&self, Fallbacks { plan, next }: Fallbacks<'_, 'a>) -> bool {
        let ranked = &plan.ranked;
        for entry in ranked[next..].iter().filter(|entry| self.skip_reason(entry, Some(ranked[0]), &[]).is_none()) {
            let Ok(upstream) = self.route_request(plan, entry).await else { continue };
            let Target { pool, account, circuit, .. } = upstream.target;
            if self.engine.limiter.with_state(|state, now| state.is_available(pool, account, circuit, now)) {
                return true;
            }
        }
        false
    }
}
