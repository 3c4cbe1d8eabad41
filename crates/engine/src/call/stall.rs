//! Watches a call in flight, and hedges it once its target has stalled: the rest of its route is tried beside it, and
//! the first answer wins.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::response::Parts;
use tidegate_policy::{MIN_OVERDUE, Time};
use tokio::time::{sleep, timeout_at};

use super::attempt::Success;
use super::attempt_error::AttemptError;
use super::fallback::{RoutePlan, VisitedTarget};
use super::reporter::CallReporter;
use super::retry_state::RetryState;
use super::{Call, CallOutcome};
use crate::limiter::Lease;
use crate::{Event, Observer};

/// Seconds from its sending for which an attempt that has lost is still waited for. Only its answer can show that the
/// target is merely slow, and what the attempt has cost.
const LOSER_KEPT: f64 = 330.0;
/// Seconds between looks at a silent call, and at whether a stuck one has anywhere to go.
const RECHECK: (f64, f64) = (1.0, 10.0);

/// The targets of a route that have not been tried yet.
pub(super) struct Fallbacks<'s, 'a> {
    pub plan: &'s RoutePlan<'s, 'a>,
    /// The place of the first of them.
    pub next: usize,
}

pub(super) type AttemptResult = Result<(Parts, Success), AttemptError>;

impl<'a> Call<'a> {
    /// Ends when the attempt should be hedged. With nowhere else to go it never does.
    pub(super) async fn until_stuck(&self, lease: &Lease, fallbacks: Option<&Fallbacks<'_, 'a>>) {
        let timeout = self.caller.timeout;
        let mut wait = timeout.map_or(MIN_OVERDUE, |timeout| MIN_OVERDUE.min(0.7 * timeout));
        let recheck = RECHECK.0.min(wait / 8.0).max(0.05);
        loop {
            sleep(Duration::from_secs_f64(wait)).await;
            wait = match (lease.is_stuck(timeout), fallbacks) {
                (true, Some(fallbacks)) if Box::pin(self.can_move(fallbacks)).await => return lease.note_moved(),
                (true, _) | (_, None) => RECHECK.1,
                (false, Some(_)) => recheck,
            };
        }
    }

    /// Returns what came of `attempt`, and the call's tries so far. If another target has answered first, the caller
    /// has been given that answer.
    pub(super) async fn hedge(
        &self,
        mut attempt: Pin<&mut (impl Future<Output = AttemptResult> + Send)>,
        (lease, sent): (&Lease, Time),
        &Fallbacks { plan, next }: &Fallbacks<'_, 'a>,
        record: &mut CallReporter,
    ) -> (AttemptResult, RetryState) {
        let (engine, step) = (self.engine, plan.steps[next - 1]);
        let silence = || AttemptError::timed_out("no answer within", (engine.clock.now() - sent).round());
        let mut other = Call { id: engine.fleet.new_call(), ..self.clone() };
        let stop = VisitedTarget::new(step, other.label(step), other.refused(&silence().into_refusal()));
        let (route, class) = (plan.name, stop.miss.class);
        record.observers.observe(&Event::PassedOver { route, target: &stop.label, class, why: &stop.miss.why });
        lease.is_hedged.store(true, Relaxed);
        let mut failed = None;
        let raced = {
            let mut walk = other.walk_boxed(plan, next, vec![stop], record);
            loop {
                tokio::select! {
                    biased;
                    attempted = attempt.as_mut(), if failed.is_none() => match attempted {
                        Ok(answer) => break Err(answer),
                        Err(attempt_error) => failed = Some(attempt_error),
                    },
                    ended = &mut walk => break Ok(ended),
                }
            }
        };
        let retries = other.retries;
        self.status.in_flight.store(true, Relaxed);
        let ended = match (raced, &failed) {
            (Err(answer), _) => return (Ok(answer), retries),
            (Ok(CallOutcome::Missed(_)), None) if !self.status.is_abandoned.load(Relaxed) => {
                lease.is_hedged.store(false, Relaxed);
                return (attempt.await, retries);
            }
            (Ok(ended), _) => ended,
        };
        if !self.status.is_abandoned.load(Relaxed) {
            self.status.hand_over(other.settle(ended, record.take()));
        }
        let attempted = match failed {
            Some(attempt_error) => Err(attempt_error),
            None => {
                timeout_at(engine.clock.instant(sent + LOSER_KEPT), attempt).await.unwrap_or_else(|_| Err(silence()))
            }
        };
        (attempted, retries)
    }

    async fn can_move(&self, &Fallbacks { plan, next }: &Fallbacks<'_, 'a>) -> bool {
        let RoutePlan { head, route, tie, steps, .. } = plan;
        for step in steps[next..].iter().filter(|step| self.unfit(step, Some(steps[0]), &[]).is_none()) {
            let Ok(upstream) = self.route_leg(head, route, step, tie).await else { continue };
            let target = &upstream.target;
            if self.engine.fleet.with_state(|limiter_state, now| {
                limiter_state.is_available(target.pool, target.account, target.circuit, now)
            }) {
                return true;
            }
        }
        false
    }
}
