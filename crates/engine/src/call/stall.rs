//! Watches a call in flight, and has it moved once its target has stalled and another can take it.

use std::time::Duration;

use http::request::Parts;
use tidegate_policy::MIN_OVERDUE;
use tidegate_wire::Tie;
use tokio::time::sleep;

use super::Call;
use crate::config::{Route, Step};
use crate::fleet::Lease;

/// Seconds between looks at a silent call, and at whether a stuck one has anywhere to go.
const RECHECK: (f64, f64) = (1.0, 10.0);

/// The targets of a route that have not been tried yet.
pub(super) struct Fallbacks<'s, 'a> {
    pub head: &'s Parts,
    pub route: &'a Route,
    pub tie: &'s Tie,
    pub first: &'a Step,
    pub rest: &'s [&'a Step],
}

impl<'a> Call<'a> {
    /// Ends when the attempt should be given up. With nowhere else to go it never does, since the answer may yet come.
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

    async fn can_move(&self, Fallbacks { head, route, tie, first, rest }: &Fallbacks<'_, 'a>) -> bool {
        for step in rest.iter().filter(|step| self.unfit(step, Some(first), &[]).is_none()) {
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
