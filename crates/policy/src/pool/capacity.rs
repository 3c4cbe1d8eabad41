//! Whether a call fits, and if not, when it will.

use super::reservations::task_charges;
use super::{Blocker, Denial, Pool, Request};
use crate::meter::Meter;
use crate::metering::Charges;
use crate::{Limit, Period, Resource, Source, Time};

/// Waits up to this long count as zero, since timers are no more precise.
pub(super) const NO_WAIT_SECS: f64 = 0.0005;

/// Seconds to wait, and what is waited for.
pub(super) type Wait = (f64, Blocker);

pub(super) fn longest(waits: impl IntoIterator<Item = Wait>) -> Option<Wait> {
    waits.into_iter().filter(|(wait, _)| *wait > NO_WAIT_SECS).max_by(|a, b| a.0.total_cmp(&b.0))
}

pub(super) fn longest_wait<'a>(
    meters: impl Iterator<Item = (Limit, &'a Meter)>,
    charges: Charges,
    now: Time,
) -> Option<Wait> {
    longest(meters.map(|(limit, meter)| (meter.wait(charges[limit.resource], now), Blocker::Limit(limit))))
}

impl Pool {
    pub(super) fn charges(&self, request: &Request) -> Charges {
        self.accounts[&request.account].charges(&request.demand)
    }

    /// What the call's whole task will be charged, if this is the call that opens the task's reservation.
    pub(super) fn task_need(&self, request: &Request) -> Option<Charges> {
        let need = request.need.filter(|_| !self.reservations.has(request.task, request.account))?;
        Some(task_charges(&need, &self.charges(request)))
    }

    /// A reason to reject the call regardless of its queue position.
    pub(super) fn denial_for(&self, request: &Request, now: Time) -> Option<Denial> {
        let state = &self.accounts[&request.account];
        let pause_state = &state.learned.pause_state;
        if let Some(denial) = pause_state.parked_denial(request.demand.max_tokens(), request.demand.user, now) {
            return Some(denial);
        }
        let minimum = state.min_charges(&request.demand);
        let mut limits = self.configured.meters().map(|(limit, _)| limit).chain(state.reliable_header_limits(now));
        if let Some(limit) = limits.find(|limit| minimum[limit.resource] > limit.amount) {
            return Some(Denial::NeverFits { limit, need: self.charges(request)[limit.resource] });
        }
        if let Some(need) = self.task_need(request) {
            let daily = self.meters_and_shadows(request.account).filter(|(limit, _)| limit.period == Period::Day);
            for (limit, meter) in daily {
                let (need, wait) = (need[limit.resource], meter.wait(need[limit.resource], now));
                if need > limit.amount || now + wait > request.deadline {
                    let wait = (need <= limit.amount).then_some(wait);
                    return Some(Denial::BeyondTheDay { limit, need, left: meter.level(now).max(0.0), wait });
                }
            }
        }
        let resumes = pause_state.paused_until();
        (resumes > request.deadline).then(|| Denial::TooLong { wait: resumes.since(now), blocker: Blocker::Pause })
    }

    /// The wait imposed by the account's learned limits, pause and ramp-up.
    pub(super) fn account_wait(&self, request: &Request, now: Time) -> Option<Wait> {
        longest([self.accounts[&request.account].wait(&request.demand, now)])
    }

    /// The wait for the configured limits and, while cut off from other replicas, for this one's share of all limits.
    pub(super) fn configured_wait(&self, request: &Request, now: Time) -> Option<Wait> {
        let charges = self.charges(request);
        let (replicas, share) = self.partition.as_ref().map_or((1, None), |(replicas, share)| (*replicas, Some(share)));
        let rates =
            self.configured.meters().chain(share.into_iter().flat_map(|share| share.for_account(request.account)));
        longest_wait(rates, charges, now).or_else(|| {
            let limit = self.spec.limits.concurrency?;
            let running = if replicas == 1 { self.in_flight() } else { self.leases.len() };
            let is_full = running >= (limit / replicas).max(1) as usize;
            is_full.then_some((f64::INFINITY, Blocker::Concurrency { limit, source: Source::Configuration }))
        })
    }

    /// The wait for capacity that other tasks have not reserved.
    pub(super) fn unreserved_wait(&self, request: &Request, now: Time) -> Option<Wait> {
        match self.task_need(request) {
            Some(need) => longest_wait(self.meters_and_shadows(request.account), need, now),
            None if self.reservations.is_empty() || self.reservations.has(request.task, request.account) => None,
            None => longest_wait(self.reservations.shadow.for_account(request.account), self.charges(request), now),
        }
    }

    pub(super) fn wait(&self, request: &Request, now: Time) -> Option<Wait> {
        let waits =
            [self.account_wait(request, now), self.configured_wait(request, now), self.unreserved_wait(request, now)];
        longest(waits.into_iter().flatten())
    }

    /// Given that `blocker` delays a call past its deadline: whether that holds even if calls in flight are refunded.
    pub(super) fn is_late_despite_refunds(&self, request: &Request, blocker: Blocker, now: Time) -> bool {
        match blocker {
            Blocker::Pause => true,
            Blocker::Ramp | Blocker::Concurrency { .. } | Blocker::Held(_) => false,
            Blocker::Limit(_) if !self.reservations.is_empty() || self.partition.is_some() => false,
            Blocker::Limit(_) if self.in_flight() == 0 && now >= self.contested_until => true,
            Blocker::Limit(limit) => {
                self.configured.meters().filter(|(configured, _)| *configured == limit).any(|(_, meter)| {
                    let own_refunds = self.leases.values().map(|lease| lease.account_call.charges[limit.resource]);
                    let refunds = || own_refunds.sum::<f64>() + self.peer_calls.in_flight(limit.resource as usize);
                    let need = self.charges(request)[limit.resource].min(meter.capacity());
                    let is_late = |need| now + meter.wait_for_total(need, now) > request.deadline;
                    match limit.resource {
                        // A request is refunded only if a replica loses a race for it, which ends at `contested_until`.
                        Resource::Requests => now >= self.contested_until || !is_late(need),
                        _ => is_late(need - refunds()),
                    }
                })
            }
        }
    }

    /// Seconds until the limits allow everything queued ahead of a call, plus the call or its whole task.
    pub(super) fn backlog(&self, request: &Request, now: Time) -> Wait {
        let peer_loads = [&self.accounts[&request.account].turns.loads, &self.turns.loads];
        let (in_account, in_pool) = self.queue.ahead_of(request, peer_loads);
        let need = self.task_need(request).unwrap_or_else(|| self.charges(request));
        let waits = self.meters_and_shadows(request.account).map(|(limit, meter)| {
            let ahead = if limit.is_configured() { &in_pool } else { &in_account };
            let total = ahead[limit.resource] + need[limit.resource].min(meter.capacity());
            (meter.wait_for_total(total, now), Blocker::Limit(limit))
        });
        longest(waits).unwrap_or((0.0, Blocker::Ramp))
    }

    /// A call's weight in fair queueing: its largest share of any per-minute limit, in billionths.
    pub(super) fn fair_queue_weight(&self, request: &Request, charges: &Charges) -> u64 {
        let per_minute = self.meters(request.account).filter(|(limit, _)| limit.period == Period::Minute);
        let largest = per_minute.map(|(limit, _)| charges[limit.resource] / limit.amount).reduce(f64::max);
        (largest.unwrap_or(0.001).min(1.0) * 1e9) as u64 + 1
    }

    /// Says how long a call would wait, without queueing it.
    pub fn forecast(&mut self, request: &Request, now: Time) -> Result<Option<Wait>, Denial> {
        self.prepare_to_decide(request, now);
        if let Some(denial) = self.denial_for(request, now) {
            return Err(denial);
        }
        let own_wait = self.wait(request, now).filter(|(wait, blocker)| wait.is_finite() && *blocker != Blocker::Ramp);
        Ok(longest(own_wait.into_iter().chain([self.backlog(request, now)])))
    }
}
