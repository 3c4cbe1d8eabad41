//! When quota is short, calls whose prompt is mostly cached (*warm* calls) go before cold ones, within bounds.
//! Conversations that have begun then finish while their cache lasts.

use super::capacity::{Wait, longest_wait};
use super::{Pool, Request};
use crate::Time;
use crate::demand::Size;

/// Warm calls pass a cold one until they have used a multiple of its share of the pool. The multiple is how much cheaper
/// they are, within these bounds.
const MIN_PASSED_BY: u64 = 2;
const MAX_PASSED_BY: u64 = 16;
/// A cold call leaves this share of its own input unused for each call in flight, whose conversation may go on.
const NEXT_TURN_SHARE: f64 = 0.03;

pub(super) enum WarmFirst {
    /// A warm call is queued, and goes first.
    Yield,
    /// The call waits until there is also room for the warm calls that are expected.
    LeaveRoom(Wait),
}

impl Pool {
    /// How warm calls delay a queued call, if they do. They never do once it has used half of its time.
    pub(super) fn warm_first(&self, request: &Request, now: Time) -> Option<WarmFirst> {
        let (Request { demand, order, deadline, .. }, waiter) = (request, self.queue.get(request.call)?);
        let patience = (*deadline - now - (now - waiter.joined)) / 2.0;
        if demand.is_warm() || order.ahead || order.returning || patience <= 0.0 {
            return None;
        }
        let (charges, (rival, passed_by)) = (self.charges(request), self.queue.warm_rival(request));
        let share = self.fair_queue_weight(request, &charges);
        if let Some(rival) = rival {
            let multiple =
                (share / self.fair_queue_weight(request, &rival.charges)).clamp(MIN_PASSED_BY, MAX_PASSED_BY);
            return (passed_by < multiple * share).then_some(WarmFirst::Yield);
        }
        if !demand.cacheable || request.has_fallback {
            return None;
        }
        let state = &self.accounts[&request.account];
        // This is zero for a limit that counts cached input too.
        let uncached = (NEXT_TURN_SHARE * f64::from(state.in_flight)).min(1.0) * demand.input.total();
        let room = state.charges_for(&Size { uncached, ..Size::default() });
        let meters = self.meters(request.account).filter(|(limit, _)| room[limit.resource] > 0.0);
        let wait = longest_wait(meters, charges.plus(&room), now);
        wait.filter(|(seconds, _)| *seconds < patience && passed_by < MAX_PASSED_BY * share).map(WarmFirst::LeaveRoom)
    }
}
