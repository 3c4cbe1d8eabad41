//! A pool's utilization, for display and metrics.

use super::{Blocker, Pool, Settlement};
use crate::meter::Meter;
use crate::{CallId, Charges, CircuitId, Limit, Period, Source, Time};

/// One limit, and how much of it is in use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gauge {
    /// The rate or concurrency limit.
    pub limit: Blocker,
    /// The share in use, from 0 to 1.
    pub share: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolUsage {
    /// If several API keys or models have the same kind of limit, only the most used one is listed.
    pub gauges: Vec<Gauge>,
    /// Seconds left of the longest pause.
    pub paused: f64,
    /// The provider has said that a quota or the credit is used up.
    pub exhausted: bool,
    /// The provider rejects the gateway's API key.
    pub key_rejected: bool,
}

impl Blocker {
    /// Whether both count the same thing and come from the same source, whatever their amounts.
    pub fn is_like(&self, other: &Blocker) -> bool {
        match (self, other) {
            (Blocker::Limit(one), Blocker::Limit(other)) => Limit { amount: other.amount, ..*one } == *other,
            (Blocker::Concurrency { source: one, .. }, Blocker::Concurrency { source: other, .. }) => one == other,
            _ => self == other,
        }
    }
}

impl Gauge {
    /// Takes the higher of the last minute's use and the meter's depletion. A bucket under steady use stays nearly
    /// full, while use by other clients shows only in its level.
    fn for_rate(limit: Limit, meter: &Meter, last_minute: f64, now: Time) -> Gauge {
        let used = if limit.period == Period::Minute { last_minute / limit.amount } else { 0.0 };
        let share = used.max(1.0 - meter.level(now) / meter.capacity());
        Gauge { limit: Blocker::Limit(limit), share: share.clamp(0.0, 1.0) }
    }

    pub fn for_concurrency(limit: u32, source: Source, running: f64) -> Gauge {
        Gauge { limit: Blocker::Concurrency { limit, source }, share: (running / f64::from(limit)).min(1.0) }
    }
}

impl Pool {
    pub fn usage(&self, now: Time) -> PoolUsage {
        let mut usage = PoolUsage::default();
        let mut add = |gauge: Gauge| match usage.gauges.iter_mut().find(|other| other.limit.is_like(&gauge.limit)) {
            Some(other) if other.share < gauge.share => *other = gauge,
            Some(_) => {}
            None => usage.gauges.push(gauge),
        };
        for (limit, meter) in self.configured.meters() {
            let last_minute =
                self.accounts.values().map(|state| state.charged_in_last_minute(limit.resource, now)).sum();
            add(Gauge::for_rate(limit, meter, last_minute, now));
        }
        if let Some(limit) = self.spec.limits.concurrency {
            add(Gauge::for_concurrency(limit, Source::Configuration, self.in_flight() as f64));
        }
        for (account, state) in &self.accounts {
            let shadows = self.reservations.shadow.for_account(*account);
            for (limit, meter) in shadows.filter(|_| !self.reservations.is_empty()) {
                add(Gauge::for_rate(limit, meter, 0.0, now));
            }
            for (limit, meter) in state.learned.meters() {
                add(Gauge::for_rate(limit, meter, state.charged_in_last_minute(limit.resource, now), now));
            }
            if let Some(limit) = state.learned.concurrency() {
                add(Gauge::for_concurrency(limit, Source::Refusals, f64::from(state.in_flight)));
            }
            usage.paused = usage.paused.max(state.learned.pause_state.paused_until().since(now));
            let parked_for_key = state.learned.pause_state.parked_for_key(now);
            usage.exhausted |= parked_for_key == Some(false);
            usage.key_rejected |= parked_for_key == Some(true);
        }
        usage
    }

    /// What a call in flight would count against each limit, if it ended in `settlement`.
    pub fn charges_of(&self, call: CallId, settlement: &Settlement) -> Option<Charges> {
        let lease = self.leases.get(&call)?;
        Some(self.accounts.get(&lease.request.account)?.charges_for(&lease.account_call.settled_size(settlement)))
    }

    /// The hash of the API key, if the pool has been used with only one.
    pub fn credential(&self) -> Option<u64> {
        let (first, last) = (self.accounts.first_key_value()?.0, self.accounts.last_key_value()?.0);
        Some(first.credential).filter(|credential| *credential != 0 && *credential == last.credential)
    }

    pub fn circuits(&self) -> impl Iterator<Item = CircuitId> {
        self.accounts.values().filter_map(|state| state.learned.circuit)
    }
}
