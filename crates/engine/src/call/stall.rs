//! Watches a call in flight, and hedges it once its target has stalled: the rest of its route is tried beside it, and
//! the first answer wins.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::response::Parts;
use tidegate_policy::{MIN_OVERDUE, Time};
use tokio::time::{sleep, timeout_at};

use super::attempt::Success;
use super::chain::{Itinerary, Stop};
use super::record::Record;
use super::setback::Setback;
use super::tries::Tries;
use super::{Call, Ended};
use crate::fleet::Lease;
use crate::{Event, Observer};

/// Seconds from its sending for which an attempt that has lost is still waited for. Only its answer can show that the
/// target is merely slow, and what the attempt has cost.
const LOSER_KEPT: f64 = 330.0;
/// Seconds between looks at a silent call, and at whether a stuck one has anywhere to go.
const RECHECK: (f64, f64) = (1.0, 10.0);

/// The targets of a route that have not been tried yet.
pub(super) struct Fallbacks<'s, 'a> {
    pub itinerary: &'s Itinerary<'s, 'a>,
    /// The place of the first of them.
    pub next: usize,
}

pub(super) type Attempted = Result<(Parts, Success), Setback>;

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
        mut attempt: Pin<&mut (impl Future<Output = Attempted> + Send)>,
        (lease, sent): (&Lease, Time),
        &Fallbacks { itinerary, next }: &Fallbacks<'_, 'a>,
        record: &mut Record,
    ) -> (Attempted, Tries) {
        let (engine, step) = (self.engine, itinerary.steps[next - 1]);
        let silence = || Setback::timed_out("no answer within", (engine.clock.now() - sent).round());
        let mut other = Call { id: engine.fleet.new_call(), ..self.clone() };
        let stop = Stop::new(step, other.label(step), other.refused(&silence().into_refusal()));
        let (route, class) = (itinerary.name, stop.miss.class);
        record.audience.observe(&Event::PassedOver { route, target: &stop.label, class, why: &stop.miss.why });
        lease.is_hedged.store(true, Relaxed);
        let mut failed = None;
        let raced = {
            let mut walk = other.walk_boxed(itinerary, next, vec![stop], record);
            loop {
                tokio::select! {
                    biased;
                    attempted = attempt.as_mut(), if failed.is_none() => match attempted {
                        Ok(answer) => break Err(answer),
                        Err(setback) => failed = Some(setback),
                    },
                    ended = &mut walk => break Ok(ended),
                }
            }
        };
        let tries = other.tries;
        self.status.in_flight.store(true, Relaxed);
        let ended = match (raced, &failed) {
            (Err(answer), _) => return (Ok(answer), tries),
            (Ok(Ended::Missed(_)), None) if !self.status.is_abandoned.load(Relaxed) => {
                lease.is_hedged.store(false, Relaxed);
                return (attempt.await, tries);
            }
            (Ok(ended), _) => ended,
        };
        if !self.status.is_abandoned.load(Relaxed) {
            self.status.hand_over(other.settle(ended, record.take()));
        }
        let attempted = match failed {
            Some(setback) => Err(setback),
            None => {
                timeout_at(engine.clock.instant(sent + LOSER_KEPT), attempt).await.unwrap_or_else(|_| Err(silence()))
            }
        };
        (attempted, tries)
    }

    async fn can_move(&self, &Fallbacks { itinerary, next }: &Fallbacks<'_, 'a>) -> bool {
        let Itinerary { head, route, tie, steps, .. } = itinerary;
        for step in steps[next..].iter().filter(|step| self.unfit(step, Some(steps[0]), &[]).is_none()) {
            let Ok(leg) = self.route_leg(head, route, step, tie).await else { continue };
            let target = &leg.target;
            if self
                .engine
                .fleet
                .with_books(|books, now| books.is_available(target.pool, target.account, target.circuit, now))
            {
                return true;
            }
        }
        false
    }
}
