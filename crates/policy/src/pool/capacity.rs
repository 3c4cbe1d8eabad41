//! Whether a call fits, and if not, when it will.

use super::reservations::task_charges;
use super::{Blocker, Denial, Pool, Request, meters};
use crate::meter::Meter;
use crate::metering::Charges;
use crate::{Limit, Period, Resource, Source, Time};

/// Waits up to this long count as zero, since timers are no more precise.
pub(super) const NO_WAIT_SECS: f64 = 0.0005;

pub(super) type Wait = (f64, Blocker);

pub(super) fn longest(waits: impl IntoIterator<Item = Wait>) -> Option<Wait> {
    waits.into_iter().filter(|(wait, _)| *wait > NO_WAIT_SECS).max_by(|a, b| a.0.total_cmp(&b.0))
}

fn waits_for<'a>(
    meters: impl Iterator<Item = (Limit, &'a Meter)>,
    charges: Charges,
    now: Time,
) -> impl Iterator<Item = Wait> {
    meters.map(move |(limit, meter)| (meter.wait(charges[limit.resource], now), Blocker::Limit(limit)))
}

impl Pool {
    pub(super) fn charges(&self, request: &Request) -> Charges {
        self.accounts[&request.account].charges(&request.demand)
    }

    /// The whole task's need, if this call starts its reservation.
    fn task_need(&self, request: &Request) -> Option<Charges> {
        let need = request.need.filter(|_| self.reservations.is_prepaid(request.task, request.account).is_none())?;
        Some(task_charges(&need, &self.charges(request)))
    }

    /// A reason to reject the call regardless of its queue position.
    pub(super) fn denial_for(&self, request: &Request, now: Time) -> Option<Denial> {
        let state = &self.accounts[&request.account];
        if let Some(denial) =
            state.learned.pause_state.parked_denial(request.demand.max_tokens(), request.demand.user, now)
        {
            return Some(denial);
        }
        let minimum = state.min_charges(&request.demand);
        if let Some(limit) =
            self.ceiling.limit_smaller_than(&minimum).or_else(|| state.limit_smaller_than(&minimum, now))
        {
            return Some(Denial::NeverFits { limit, need: self.charges(request)[limit.resource] });
        }
        if let Some(need) = self.task_need(request) {
            let all = meters(&self.ceiling, &self.accounts, request.account)
                .chain(self.reservations.shadow.for_account(request.account));
            for (limit, meter) in all.filter(|(limit, _)| limit.period == Period::Day) {
                let (need, wait) = (need[limit.resource], meter.wait(need[limit.resource], now));
                if need > limit.amount || now + wait > request.deadline {
                    let wait = (need <= limit.amount).then_some(wait);
                    return Some(Denial::BeyondTheDay { limit, need, left: meter.level(now).max(0.0), wait });
                }
            }
        }
        let resumes = state.learned.pause_state.paused_until();
        (resumes > request.deadline).then(|| Denial::TooLong { wait: resumes.since(now), blocker: Blocker::Pause })
    }

    /// The wait imposed by the account's learned limits, pause and ramp-up.
    pub(super) fn account_wait(&self, request: &Request, now: Time) -> Option<Wait> {
        longest([self.accounts[&request.account].wait(&request.demand, now)])
    }

    /// The wait for the configured limits and, while partitioned, for this replica's share of all limits.
    pub(super) fn configured_wait(&self, request: &Request, now: Time) -> Option<Wait> {
        let charges = self.charges(request);
        let (replicas, share) = self.partition.as_ref().map_or((1, None), |(replicas, share)| (*replicas, Some(share)));
        let rates = self.ceiling.meters().chain(share.into_iter().flat_map(|share| share.for_account(request.account)));
        longest(waits_for(rates, charges, now)).or_else(|| {
            let limit = self.spec.ceiling.concurrency?;
            let running = if replicas == 1 { self.leases.len() } else { self.leases.range(self.me.calls()).count() };
            let full = running >= (limit / replicas).max(1) as usize;
            full.then_some((f64::INFINITY, Blocker::Concurrency { limit, source: Source::Configuration }))
        })
    }

    /// The wait for capacity that other tasks have not reserved.
    pub(super) fn reserved_wait(&self, request: &Request, now: Time) -> Option<Wait> {
        let shadow = self.reservations.shadow.for_account(request.account);
        match self.task_need(request) {
            Some(need) => {
                longest(waits_for(meters(&self.ceiling, &self.accounts, request.account).chain(shadow), need, now))
            }
            None if self.reservations.is_empty() => None,
            None if self.reservations.is_prepaid(request.task, request.account).is_some() => None,
            None => longest(waits_for(shadow, self.charges(request), now)),
        }
    }

    pub(super) fn wait(&self, request: &Request, now: Time) -> Option<Wait> {
        let waits =
            [self.account_wait(request, now), self.configured_wait(request, now), self.reserved_wait(request, now)];
        longest(waits.into_iter().flatten())
    }

    /// Whether a wait for `blocker` will miss the deadline regardless of refunds from calls in flight.
    pub(super) fn is_firm(&self, request: &Request, blocker: Blocker, now: Time) -> bool {
        match blocker {
            Blocker::Pause => true,
            Blocker::Ramp | Blocker::Concurrency { .. } => false,
            Blocker::Limit(_) if !self.reservations.is_empty() || self.partition.is_some() => false,
            Blocker::Limit(_) if self.leases.is_empty() => true,
            Blocker::Limit(limit) => {
                self.ceiling.meters().filter(|(configured, _)| *configured == limit).any(|(_, meter)| {
                    let refunds =
                        || self.leases.values().map(|lease| lease.account_call.charges[limit.resource]).sum::<f64>();
                    let need = self.charges(request)[limit.resource].min(meter.capacity());
                    let is_late = |need| now + meter.wait_for_total(need, now) > request.deadline;
                    match limit.resource {
                        // A request is refunded only if its admission is withdrawn.
                        Resource::Requests => now >= self.contested_until || !is_late(need),
                        _ => is_late(need - refunds()),
                    }
                })
            }
        }
    }

    /// Seconds until the limits allow everything queued ahead of a call, plus the call or its whole task.
    pub(super) fn backlog(&self, request: &Request, now: Time) -> Wait {
        let (same_account, all) = self.queue.ahead_of(request);
        let need = self.task_need(request).unwrap_or_else(|| self.charges(request));
        let all_meters = meters(&self.ceiling, &self.accounts, request.account)
            .chain(self.reservations.shadow.for_account(request.account));
        let waits = all_meters.map(|(limit, meter)| {
            let ahead = if limit.is_configured() { &all } else { &same_account };
            let total = ahead[limit.resource] + need[limit.resource].min(meter.capacity());
            (meter.wait_for_total(total, now), Blocker::Limit(limit))
        });
        longest(waits).unwrap_or((0.0, Blocker::Ramp))
    }

    /// Whether `amount` more, over `calls` more calls, would fit right now.
    pub(super) fn has_room(&self, request: &Request, amount: &Charges, calls: usize, now: Time) -> bool {
        let state = &self.accounts[&request.account];
        let mut all_meters = meters(&self.ceiling, &self.accounts, request.account)
            .chain(self.reservations.shadow.for_account(request.account));
        let fits = |running: usize, limit: Option<u32>| limit.is_none_or(|limit| running + calls <= limit as usize);
        all_meters.all(|(limit, meter)| meter.level(now) - amount[limit.resource] > -1e-6)
            && fits(self.leases.len(), self.spec.ceiling.concurrency)
            && fits(
                state.in_flight as usize,
                state.learned.concurrency().filter(|_| state.learned.confidence.is_firm()),
            )
    }

    /// A call's weight in fair queueing: its largest share of any per-minute limit, in billionths.
    pub(super) fn share_of(&self, request: &Request, charges: &Charges) -> u64 {
        let all_meters =
            meters(&self.ceiling, &self.accounts, request.account).filter(|(limit, _)| limit.period == Period::Minute);
        let largest = all_meters.map(|(limit, _)| charges[limit.resource] / limit.amount).reduce(f64::max);
        (largest.unwrap_or(0.001).min(1.0) * 1e9) as u64 + 1
    }

    /// Says how long a call would wait, without queueing it.
    pub fn forecast(&mut self, request: &Request, now: Time) -> Result<Option<Wait>, Denial> {
        self.open_account(request.account);
        self.reservations.expire(now);
        self.sync_derived_meters(request, now);
        if let Some(denial) = self.denial_for(request, now) {
            return Err(denial);
        }
        let timed = self.wait(request, now).filter(|(wait, blocker)| wait.is_finite() && *blocker != Blocker::Ramp);
        Ok(longest(timed.into_iter().chain([self.backlog(request, now)])))
    }
}
