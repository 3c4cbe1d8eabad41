//! The state of one API key and model: its learned limits and its calls in flight.

use serde::{Deserialize, Serialize};

use super::capacity::NO_WAIT_SECS;
use super::pause::PauseState;
use super::{Blocker, Settlement};
use crate::calibration::Calibration;
use crate::demand::Size;
use crate::learn::{
    ConcurrencyDetector, ConcurrencyLimit, Confidence, InferredRate, QuotaEstimator, RefusalStats, StatedLimit,
    UnconfirmedCall, UnconfirmedCalls,
};
use crate::meter::Meter;
use crate::metering::Charges;
use crate::rolling::Rolling;
use crate::{CircuitId, Demand, Limit, Metering, Resource, Source, Time};

/// After this long idle, sending ramps up again, since other clients may have used the quota meanwhile.
const COLD_AFTER_SECS: f64 = 60.0;
/// A call that waited less than this is treated as not delayed by any limit.
const NEGLIGIBLE_WAIT_SECS: f64 = 0.05;
/// `(calls, share of the last minute's calls)`: inferred limits are dropped once the calls that exceeded them without a
/// refusal pass both thresholds.
const DISPROOF_THRESHOLDS: (f64, f64) = (32.0, 0.25);

/// The persisted part of an account's state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LearnedLimits {
    #[serde(rename = "sizes")]
    pub calibration: Calibration,
    #[serde(rename = "mirrors")]
    pub estimators: Vec<QuotaEstimator>,
    pub stated: Vec<StatedLimit>,
    #[serde(rename = "pace")]
    pub inferred_rate: InferredRate,
    pub slots: Option<ConcurrencyLimit>,
    #[serde(default)]
    #[serde(rename = "trust")]
    pub confidence: Confidence,
    #[serde(rename = "hold")]
    pub pause_state: PauseState,
    pub last_sent: Time,
    pub circuit: Option<CircuitId>,
}

/// A call in flight.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct AccountCall {
    pub sent: UnconfirmedCall,
    /// The size currently charged: the estimate at first, and the actual size once settled.
    pub size: Size,
    pub charges: Charges,
    /// Output tokens that the call's open stream is still expected to produce.
    pub streaming: f64,
    pub answered: bool,
    /// The number of calls in flight when this one was sent.
    #[serde(default)]
    pub running_before: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct AccountState {
    pub preset: Metering,
    pub learned: LearnedLimits,
    #[serde(rename = "ledger")]
    pub unconfirmed: UnconfirmedCalls,
    pub refusals: RefusalStats,
    #[serde(rename = "crowding")]
    pub concurrency_detector: ConcurrencyDetector,
    /// The provider has named a limit in a refusal, so a refusal that names none has another cause.
    #[serde(rename = "names_limits")]
    pub refusals_name_limits: bool,
    pub in_flight: u32,
    pub streaming: f64,
    /// Charges in the last minute, by resource.
    charged: [Rolling; 4],
    /// The part of `charged` that the provider served. `refused` counts the calls that it refused.
    served: [Rolling; 4],
    pub refused: Rolling,
    /// When the provider's window would have started, if it uses fixed windows.
    pub window_opened: Time,
}

impl LearnedLimits {
    pub fn clear_foreign_usage(&mut self) {
        self.estimators.iter_mut().for_each(QuotaEstimator::clear_foreign_usage);
    }

    pub fn concurrency(&self) -> Option<u32> {
        self.slots.map(|slots| slots.limit)
    }

    pub fn has_inferred(&self) -> bool {
        !self.stated.is_empty() || self.inferred_rate.meter.is_some() || self.slots.is_some()
    }

    fn knows_limits(&self) -> bool {
        !self.estimators.is_empty() || self.has_inferred()
    }

    pub fn take_stated(&mut self, limit: &Limit) -> Option<StatedLimit> {
        let is_same_kind = |old: &StatedLimit| (old.limit.resource, old.limit.period) == (limit.resource, limit.period);
        self.stated.iter().position(is_same_kind).map(|index| self.stated.swap_remove(index))
    }

    /// The meters learned from refusals. Header estimators are excluded, since they apply their own margins.
    fn inferred(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let rate = self.inferred_rate.meter.iter().map(|meter| (self.inferred_rate.limit(), meter));
        self.stated.iter().map(|stated| (stated.limit, &stated.meter)).chain(rate)
    }

    pub fn meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        self.estimators.iter().map(|estimator| (estimator.limit(), estimator.meter())).chain(self.inferred())
    }

    /// The meters that are reliable enough for forecasting waits and rejecting calls.
    pub fn firm_meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let estimators = self.estimators.iter().filter(|estimator| !estimator.is_doubted());
        estimators
            .map(|estimator| (estimator.limit(), estimator.meter()))
            .chain(self.inferred().filter(|_| self.confidence.is_firm()))
    }
}

fn add_charges(sums: &mut [Rolling; 4], charges: &Charges, now: Time) {
    for (sum, resource) in sums.iter_mut().zip(Resource::ALL) {
        sum.add(charges[resource], 60.0, now);
    }
}

impl AccountState {
    pub fn new(preset: Metering, mut learned: LearnedLimits) -> AccountState {
        learned.estimators.iter_mut().for_each(QuotaEstimator::restart);
        learned.pause_state.start_cold();
        AccountState {
            preset,
            window_opened: learned.last_sent,
            learned,
            unconfirmed: UnconfirmedCalls::default(),
            refusals: RefusalStats::default(),
            concurrency_detector: ConcurrencyDetector::default(),
            refusals_name_limits: false,
            in_flight: 0,
            streaming: 0.0,
            charged: Default::default(),
            served: Default::default(),
            refused: Rolling::default(),
        }
    }

    /// Clears what was learned. Calls in flight keep their concurrency slots.
    pub fn reset(&mut self) {
        self.learned = LearnedLimits {
            circuit: self.learned.circuit,
            last_sent: self.learned.last_sent,
            ..LearnedLimits::default()
        };
        (self.refusals, self.concurrency_detector, self.refusals_name_limits) = Default::default();
    }

    pub fn served_in_last_minute(&self, resource: Resource, now: Time) -> f64 {
        self.served[resource as usize].sum(60.0, now)
    }

    pub fn charged_in_last_minute(&self, resource: Resource, now: Time) -> f64 {
        self.charged[resource as usize].sum(60.0, now)
    }

    pub fn charges_for(&self, size: &Size) -> Charges {
        Charges::from_fn(|resource| {
            let estimator = self.learned.estimators.iter().find(|estimator| estimator.resource == resource);
            estimator.map_or(self.preset, |estimator| estimator.metering).charge(resource, size)
        })
    }

    /// What a call would reserve.
    pub fn charges(&self, demand: &Demand) -> Charges {
        self.charges_for(&self.learned.calibration.cautious(demand))
    }

    /// The least that a call could cost.
    pub fn min_charges(&self, demand: &Demand) -> Charges {
        self.charges_for(&self.learned.calibration.minimum(demand))
    }

    /// A limit from recent headers that is smaller than `minimum`.
    pub fn limit_smaller_than(&self, minimum: &Charges, now: Time) -> Option<Limit> {
        let mut limits = self.learned.estimators.iter().filter_map(|estimator| estimator.reliable_limit(now));
        limits.find(|limit| minimum[limit.resource] > limit.amount)
    }

    /// The wait in seconds for each learned limit, with its estimator if the limit comes from headers.
    fn learned_waits(
        &self,
        demand: &Demand,
        now: Time,
    ) -> impl Iterator<Item = (f64, Blocker, Option<&QuotaEstimator>)> {
        let learned = &self.learned;
        let size = learned.calibration.cautious(demand);
        let (charges, minimum) = (self.charges_for(&size), self.min_charges(demand));
        let from_headers = learned
            .estimators
            .iter()
            .map(move |estimator| (estimator.wait(&size, self.streaming, now), estimator.limit(), Some(estimator)));
        let inferred =
            learned.inferred().map(move |(limit, meter)| (meter.wait(charges[limit.resource], now), limit, None));
        // Waiting cannot help a call larger than the limit. Send it at once, in case the limit has been raised.
        let rates = from_headers.chain(inferred).filter(move |(_, limit, _)| minimum[limit.resource] <= limit.amount);
        let full = learned.slots.filter(|slots| self.in_flight >= slots.limit);
        let slots = full.map(|ConcurrencyLimit { limit, .. }| {
            (f64::INFINITY, Blocker::Concurrency { limit, source: Source::Refusals }, None)
        });
        rates.map(|(wait, limit, estimator)| (wait, Blocker::Limit(limit), estimator)).chain(slots)
    }

    /// Seconds until a call may be sent, and what blocks it. Infinite if it must wait for a running call to end.
    pub fn wait(&self, demand: &Demand, now: Time) -> (f64, Blocker) {
        let LearnedLimits { pause_state, confidence, .. } = &self.learned;
        let mut longest = pause_state.wait(now);
        if !self.learned.knows_limits() {
            return longest;
        }
        for (wait, blocker, estimator) in self.learned_waits(demand, now) {
            let wait = match confidence.ends(now).filter(|_| !estimator.is_some_and(QuotaEstimator::is_doubted)) {
                Some(_) if estimator.map_or(confidence.is_firm(), QuotaEstimator::is_proven) => wait,
                Some(next_probe) => wait.min(next_probe - now),
                None => wait.min(confidence.probe_wait(now)),
            };
            if wait > longest.0 && (wait.is_finite() || longest.1 != Blocker::Pause) {
                longest = (wait, blocker);
            }
        }
        longest
    }

    /// Updates confidence in the learned limits as a call is sent. Returns whether the call exceeds them as a probe.
    fn update_confidence(&mut self, demand: &Demand, size: &Size, waited: f64, now: Time) -> bool {
        if !self.learned.knows_limits() {
            return false;
        }
        let is_probe = self.learned.confidence.ends(now).is_none()
            || self.learned.estimators.iter().any(QuotaEstimator::is_doubted);
        let exceeds = is_probe && self.learned_waits(demand, now).any(|(wait, ..)| wait > NO_WAIT_SECS);
        let last_minute = self.charged_in_last_minute(Resource::Requests, now);
        let learned = &mut self.learned;
        for estimator in learned.estimators.iter_mut().filter(|estimator| !estimator.is_proven()) {
            estimator.review_doubt(exceeds && estimator.wait(size, self.streaming, now) > NO_WAIT_SECS, now);
        }
        if exceeds {
            let excess = f64::from(learned.confidence.exceed(now));
            if excess > DISPROOF_THRESHOLDS.0.max(DISPROOF_THRESHOLDS.1 * last_minute)
                && learned.confidence.ends(now).is_none()
            {
                (learned.stated, learned.inferred_rate, learned.slots) = Default::default();
                learned.confidence.forget();
            }
        } else if waited < NEGLIGIBLE_WAIT_SECS
            && !learned.has_inferred()
            && learned.estimators.iter().all(QuotaEstimator::is_proven)
        {
            learned.confidence.renew(now);
        }
        exceeds
    }

    pub fn send(&mut self, demand: Demand, waited: f64, now: Time) -> AccountCall {
        let size = self.learned.calibration.cautious(&demand);
        let charges = self.charges_for(&size);
        let exceeds = self.update_confidence(&demand, &size, waited, now);
        let learned = &mut self.learned;
        if now - learned.last_sent > COLD_AFTER_SECS + waited {
            self.window_opened = now;
            if learned.knows_limits() {
                learned.pause_state.start_cold();
            }
        }
        learned.last_sent = now;
        learned.pause_state.sent(now);
        learned.estimators.iter_mut().for_each(|estimator| estimator.take(&size, now));
        // A probe is sent in addition to normal traffic, so it is not charged to a meter that it exceeds.
        let charge_for =
            |meter: &Meter, charge: f64| if exceeds && meter.wait(charge, now) > NO_WAIT_SECS { 0.0 } else { charge };
        for StatedLimit { limit, meter, .. } in &mut learned.stated {
            meter.take(charge_for(meter, charges[limit.resource]), now);
        }
        learned.inferred_rate.take(
            learned.inferred_rate.meter.as_ref().map_or(1.0, |meter| charge_for(meter, 1.0)),
            waited,
            now,
        );
        add_charges(&mut self.charged, &charges, now);
        let sent = self.unconfirmed.record(demand, self.in_flight, now);
        self.refusals.sent(sent.number, now);
        self.in_flight += 1;
        AccountCall { sent, size, charges, streaming: 0.0, answered: false, running_before: self.in_flight - 1 }
    }

    /// Tracks a call reported late by another replica, without charging the meters or learning from its headers.
    pub fn adopt(&mut self, demand: Demand, at: Time) -> AccountCall {
        let size = self.learned.calibration.cautious(&demand);
        let sent = UnconfirmedCall { number: 0, at, demand, settled: None, overtaken: 0.0 };
        self.in_flight += 1;
        AccountCall { sent, size, charges: self.charges_for(&size), streaming: 0.0, answered: true, running_before: 0 }
    }

    /// Charges a call `sent` earlier to the estimators whose latest reading does not include it.
    pub fn charge_unless_in_headers(&mut self, demand: &Demand, sent: Time, now: Time) {
        let size = self.learned.calibration.cautious(demand);
        let not_included = self.learned.estimators.iter_mut().filter(|estimator| !estimator.reading_includes(sent));
        not_included.for_each(|estimator| estimator.take(&size, now));
    }

    /// Replaces the call's reservation with what it cost.
    pub fn settle(&mut self, call: &mut AccountCall, settlement: &Settlement, now: Time) {
        let demand = call.sent.demand;
        let actual = match settlement {
            Settlement::Used(usage) => {
                let usage = demand.plausible(usage);
                self.learned.calibration.learn(&demand, &usage);
                Size::used(&demand, &usage)
            }
            Settlement::Unknown => call.size,
            Settlement::Rejected => Size { requests: 1.0, ..Size::default() },
            Settlement::NotSent => Size::default(),
        };
        let charges = self.charges_for(&actual);
        let extra = charges.minus(&call.charges);
        add_charges(&mut self.charged, &extra, now);
        if let Settlement::Used(_) | Settlement::Unknown = settlement {
            let known = if *settlement == Settlement::Unknown { self.min_charges(&demand) } else { charges };
            add_charges(&mut self.served, &known, now);
        }
        for stated in &mut self.learned.stated {
            stated.meter.correct(extra[stated.limit.resource], call.sent.at, now);
        }
        for estimator in &mut self.learned.estimators {
            estimator.settle(&call.sent, &call.size, &actual, now);
        }
        self.unconfirmed.settle(call.sent.number, actual);
        (call.size, call.charges, call.sent.settled) = (actual, charges, Some(actual));
    }

    /// Frees the call's concurrency slot.
    pub fn release_slot(&mut self, call: &AccountCall) {
        self.in_flight -= 1;
        self.streaming = if self.in_flight == 0 { 0.0 } else { self.streaming - call.streaming };
        match self.learned.estimators.iter().map(QuotaEstimator::anchor_number).min() {
            Some(oldest_anchor) => self.unconfirmed.forget_through(oldest_anchor),
            None => self.unconfirmed.forget_settled(),
        }
    }
}
