//! The state of an account, which is one API key with one model: its learned limits and its calls in flight.

use serde::{Deserialize, Serialize};

use super::account_row::{Knowledge, units_of};
use super::capacity::NO_WAIT_SECS;
use super::pause::PauseState;
use super::peer_calls::PeerCalls;
use super::turns::Turns;
use super::{Blocker, Settlement};
use crate::calibration::Calibration;
use crate::demand::Size;
use crate::learn::{
    ConcurrencyDetector, ConcurrencyLimit, Confidence, HeaderlessLimit, InferredRate, QuotaEstimator, RefusalStats,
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
/// Limits learned from refusals are dropped once enough calls have exceeded them without being refused: more than
/// `DISPROOF_CALLS`, and more than `DISPROOF_SHARE` of the last minute's calls.
const DISPROOF_CALLS: f64 = 32.0;
const DISPROOF_SHARE: f64 = 0.25;

/// The persisted part of an account's state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LearnedLimits {
    #[serde(rename = "sizes")]
    pub calibration: Calibration,
    #[serde(rename = "mirrors")]
    pub estimators: Vec<QuotaEstimator>,
    #[serde(rename = "stated")]
    pub headerless: Vec<HeaderlessLimit>,
    #[serde(rename = "pace")]
    pub inferred_rate: InferredRate,
    pub slots: Option<ConcurrencyLimit>,
    #[serde(default, rename = "trust")]
    pub confidence: Confidence,
    #[serde(rename = "hold")]
    pub pause_state: PauseState,
    pub last_sent: Time,
    pub circuit: Option<CircuitId>,
}

/// A call in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct AccountCall {
    pub sent: UnconfirmedCall,
    /// The size currently charged: the estimate at first, and the actual size once settled.
    pub size: Size,
    pub charges: Charges,
    /// Output tokens that the call's open stream is still expected to produce.
    pub streaming: f64,
    pub answered: bool,
    /// The number of calls in flight when this one was sent.
    pub running_before: u32,
}

#[derive(Debug, Default)]
pub(super) struct AccountState {
    pub preset: Metering,
    pub learned: LearnedLimits,
    pub unconfirmed: UnconfirmedCalls,
    pub refusals: RefusalStats,
    pub concurrency_detector: ConcurrencyDetector,
    /// The provider has named a limit in a refusal, so a refusal that names none has another cause.
    pub refusals_name_limits: bool,
    /// The calls in flight on all replicas.
    pub in_flight: u32,
    /// The sum of `streaming` over the calls in flight.
    pub streaming: f64,
    /// Charges in the last minute, by resource.
    pub charged: [Rolling; 4],
    /// The part of `charged` that the provider served.
    served: [Rolling; 4],
    /// The calls that the provider throttled in the last minute.
    pub refused: Rolling,
    /// When the provider's window would have started, if it uses fixed windows.
    pub window_opened: Time,
    pub peer_calls: PeerCalls,
    pub turns: Turns,
    pub knowledge: Knowledge,
}

impl LearnedLimits {
    pub fn concurrency(&self) -> Option<u32> {
        self.slots.map(|slots| slots.limit)
    }

    pub fn has_limit_from_refusals(&self) -> bool {
        !self.headerless.is_empty() || self.inferred_rate.meter.is_some() || self.slots.is_some()
    }

    fn knows_limits(&self) -> bool {
        !self.estimators.is_empty() || self.has_limit_from_refusals()
    }

    pub fn remove_headerless(&mut self, limit: &Limit) -> Option<HeaderlessLimit> {
        let index = self.headerless.iter().position(|old| old.limit.is_same_kind(limit))?;
        Some(self.headerless.swap_remove(index))
    }

    /// The meters learned from refusals. Header estimators are excluded, since they apply their own margins.
    fn meters_from_refusals(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let rate = self.inferred_rate.meter.iter().map(|meter| (self.inferred_rate.limit(), meter));
        self.headerless.iter().map(|headerless| (headerless.limit, &headerless.meter)).chain(rate)
    }

    pub fn meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let from_headers = self.estimators.iter().map(|estimator| (estimator.limit(), estimator.meter()));
        from_headers.chain(self.meters_from_refusals())
    }

    pub fn enforced_meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let estimators = self.estimators.iter().filter(|estimator| !estimator.is_doubted());
        estimators.map(|estimator| (estimator.limit(), estimator.meter())).chain(self.meters_from_refusals())
    }

    /// When the call that brought the latest reading was sent.
    pub fn latest_reading(&self) -> Option<Time> {
        self.estimators.iter().map(QuotaEstimator::anchor_time).max()
    }

    /// Changes when something is learned that the other replicas must hear of at once.
    pub fn lessons(&self) -> impl PartialEq + use<> {
        let pause = (self.pause_state.paused_until(), self.pause_state.is_parked());
        (pause, self.concurrency(), self.estimators.len(), self.headerless.len())
    }

    /// The meters that are reliable enough for forecasting waits and rejecting calls.
    pub fn reliable_meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let estimators = self.estimators.iter().filter(|estimator| !estimator.is_doubted());
        let from_refusals = self.meters_from_refusals().filter(|_| self.confidence.is_confirmed());
        estimators.map(|estimator| (estimator.limit(), estimator.meter())).chain(from_refusals)
    }
}

impl AccountCall {
    pub fn settled_size(&self, settlement: &Settlement) -> Size {
        let demand = &self.sent.demand;
        match settlement {
            Settlement::Used(usage) => Size::used(demand, &demand.clamp_to_plausible(usage)),
            Settlement::Unknown => self.size,
            Settlement::Rejected => Size { requests: 1.0, ..Size::default() },
            Settlement::NotSent => Size::default(),
        }
    }
}

fn add_charges(sums: &mut [Rolling; 4], charges: &Charges, now: Time) {
    for (sum, resource) in sums.iter_mut().zip(Resource::ALL) {
        sum.add(charges[resource], 60.0, now);
    }
}

impl AccountState {
    pub fn new(preset: Metering, mut learned: LearnedLimits) -> AccountState {
        learned.pause_state.restart_ramp_up();
        AccountState { preset, window_opened: learned.last_sent, learned, ..AccountState::default() }
    }

    /// Clears what was learned. Calls in flight keep their concurrency slots.
    pub fn reset(&mut self, now: Time) {
        self.knowledge.reset_at = now;
        self.knowledge.note_lesson(now);
        let LearnedLimits { circuit, last_sent, .. } = self.learned;
        self.learned = LearnedLimits { circuit, last_sent, ..LearnedLimits::default() };
        self.learned.pause_state.restart_ramp_up();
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

    /// What a call would be charged against each limit when it is sent.
    pub fn charges(&self, demand: &Demand) -> Charges {
        self.charges_for(&self.learned.calibration.cautious_size(demand))
    }

    /// The least that a call could cost.
    pub fn min_charges(&self, demand: &Demand) -> Charges {
        self.charges_for(&self.learned.calibration.minimum_size(demand))
    }

    pub fn reliable_header_limits(&self, now: Time) -> impl Iterator<Item = Limit> {
        self.learned.estimators.iter().filter_map(move |estimator| estimator.reliable_limit(now))
    }

    /// The wait in seconds for each learned limit, with its estimator if the limit comes from headers.
    fn learned_waits(
        &self,
        size: Size,
        minimum: Charges,
        now: Time,
    ) -> impl Iterator<Item = (f64, Blocker, Option<&QuotaEstimator>)> {
        let (learned, charges) = (&self.learned, self.charges_for(&size));
        let from_headers = learned
            .estimators
            .iter()
            .map(move |estimator| (estimator.wait(&size, self.streaming, now), estimator.limit(), Some(estimator)));
        let meter_wait = move |(limit, meter): (Limit, &Meter)| (meter.wait(charges[limit.resource], now), limit, None);
        let rates = from_headers.chain(learned.meters_from_refusals().map(meter_wait));
        // Waiting cannot help a call larger than the limit. Send it at once, in case the limit has been raised.
        let rates = rates.filter(move |(_, limit, _)| minimum[limit.resource] <= limit.amount);
        let reached = learned.concurrency().filter(|limit| self.in_flight >= *limit);
        let slot = reached.map(|limit| (f64::INFINITY, Blocker::Concurrency { limit, source: Source::Refusals }, None));
        rates.map(|(wait, limit, estimator)| (wait, Blocker::Limit(limit), estimator)).chain(slot)
    }

    /// Seconds until a call may be sent, and what blocks it. Infinite if it must wait for a running call to end.
    pub fn wait(&self, demand: &Demand, now: Time) -> (f64, Blocker) {
        let LearnedLimits { pause_state, confidence, .. } = &self.learned;
        let mut longest = pause_state.wait(now);
        if !self.learned.knows_limits() {
            return longest;
        }
        let size = self.learned.calibration.cautious_size(demand);
        for (wait, blocker, estimator) in self.learned_waits(size, self.min_charges(demand), now) {
            let is_doubted = estimator.is_some_and(QuotaEstimator::is_doubted);
            // A limit that is not yet trusted delays a call only until the next probe.
            let wait = match confidence.next_probe(now).filter(|_| !is_doubted) {
                Some(_) if estimator.map_or(confidence.is_confirmed(), QuotaEstimator::is_trusted) => wait,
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
    fn update_confidence(&mut self, size: &Size, minimum: Charges, waited: f64, now: Time) -> bool {
        if !self.learned.knows_limits() {
            return false;
        }
        let is_probe = self.learned.confidence.next_probe(now).is_none()
            || self.learned.estimators.iter().any(QuotaEstimator::is_doubted);
        let is_excess = is_probe && self.learned_waits(*size, minimum, now).any(|(wait, ..)| wait > NO_WAIT_SECS);
        let calls_in_last_minute = self.charged_in_last_minute(Resource::Requests, now);
        let learned = &mut self.learned;
        for estimator in learned.estimators.iter_mut().filter(|estimator| !estimator.is_trusted()) {
            estimator.update_doubt(is_excess && estimator.wait(size, self.streaming, now) > NO_WAIT_SECS, now);
        }
        if is_excess {
            let excess = f64::from(learned.confidence.record_excess_call(now));
            if excess > DISPROOF_CALLS.max(DISPROOF_SHARE * calls_in_last_minute)
                && learned.confidence.next_probe(now).is_none()
            {
                (learned.headerless, learned.inferred_rate, learned.slots) = Default::default();
                learned.confidence.clear_confirmations();
            }
        } else if waited < NEGLIGIBLE_WAIT_SECS
            && !learned.has_limit_from_refusals()
            && learned.estimators.iter().all(QuotaEstimator::is_trusted)
        {
            learned.confidence.postpone_probe(now);
        }
        is_excess
    }

    pub fn count_charges(&mut self, size: &Size, now: Time) {
        let charges = self.charges_for(size);
        add_charges(&mut self.charged, &charges, now);
    }

    /// Charges one or more calls of `size` altogether.
    fn charge(&mut self, size: Size, is_excess: bool, waited: f64, now: Time) {
        let charges = self.charges_for(&size);
        let learned = &mut self.learned;
        if now - learned.last_sent > COLD_AFTER_SECS + waited {
            self.window_opened = now;
            if learned.knows_limits() {
                learned.pause_state.restart_ramp_up();
            }
        }
        learned.last_sent = learned.last_sent.max(now);
        learned.pause_state.record_sent(size.requests, now);
        learned.estimators.iter_mut().for_each(|estimator| estimator.take(&size, now));
        // A probe is sent in addition to normal traffic, so it is not charged to a meter that it exceeds.
        let charge_for = |meter: &Meter, charge: f64| {
            if is_excess && meter.wait(charge, now) > NO_WAIT_SECS { 0.0 } else { charge }
        };
        for HeaderlessLimit { limit, meter, .. } in &mut learned.headerless {
            meter.take(charge_for(meter, charges[limit.resource]), now);
        }
        let calls = size.requests;
        let rate_charge = learned.inferred_rate.meter.as_ref().map_or(calls, |meter| charge_for(meter, calls));
        learned.inferred_rate.take(calls, rate_charge, waited, now);
        add_charges(&mut self.charged, &charges, now);
    }

    pub fn send(&mut self, demand: Demand, waited: f64, now: Time) -> AccountCall {
        let size = self.learned.calibration.cautious_size(&demand);
        let charges = self.charges_for(&size);
        let is_excess = self.update_confidence(&size, self.min_charges(&demand), waited, now);
        self.charge(size, is_excess, waited, now);
        self.peer_calls.record_sent(units_of(&size));
        self.turns.record_admission();
        let sent = self.unconfirmed.record(demand, self.in_flight, now);
        self.refusals.record_sent(sent.number, now);
        self.in_flight += 1;
        AccountCall { sent, size, charges, streaming: 0.0, answered: false, running_before: self.in_flight - 1 }
    }

    /// Charges a group of other replicas' calls, and returns its number.
    pub fn send_for_peers(&mut self, total: &Size, each: &Size, waited: f64, now: Time) -> u64 {
        let number = if self.learned.pause_state.covers_peer_calls(now) {
            self.count_charges(total, now);
            self.unconfirmed.record_group(Size::default(), now)
        } else {
            let is_excess = self.update_confidence(each, self.charges_for(each), waited, now);
            self.charge(*total, is_excess, waited, now);
            self.unconfirmed.record_group(*total, now)
        };
        self.refusals.record_sent(number, now);
        number
    }

    /// Corrects the charge for other replicas' calls that were sent at `at`. Returns the correction.
    pub fn settle_for_peers(&mut self, number: u64, at: Time, estimate: &Size, actual: &Size, now: Time) -> Charges {
        let sent = UnconfirmedCall { number, at, demand: Demand::default(), settled: None, overtaken: 0.0 };
        if actual.input > 0.0 {
            let served = self.charges_for(actual);
            add_charges(&mut self.served, &served, now);
        } else if self.learned.pause_state.covers_peer_calls(at) {
            let refund = self.charges_for(actual).minus(&self.charges_for(estimate));
            add_charges(&mut self.charged, &refund, now);
            return refund;
        }
        self.unconfirmed.correct_group(number, estimate, actual);
        self.correct(&sent, estimate, actual, self.charges_for(estimate), now).1
    }

    /// Charges the learned limits for what was used at an unknown time. `is_late` means that it may be long ago.
    pub fn adjust(&mut self, size: &Size, is_late: bool, now: Time) {
        let (charges, learned) = (self.charges_for(size), &mut self.learned);
        let from_headers = learned.estimators.iter_mut().map(|estimator| (estimator.resource, estimator.meter_mut()));
        let headerless = learned.headerless.iter_mut().map(|known| (known.limit.resource, &mut known.meter));
        let rate = learned.inferred_rate.meter.iter_mut().map(|meter| (Resource::Requests, meter));
        for (resource, meter) in from_headers.chain(headerless).chain(rate) {
            match meter {
                // It has refilled since, or the next reading will show it.
                Meter::Bucket { .. } if is_late => {}
                _ => meter.adjust(charges[resource], now),
            }
        }
    }

    /// Corrects a call's charge, and returns its actual charges and their difference from `charged`.
    fn correct(
        &mut self,
        sent: &UnconfirmedCall,
        estimate: &Size,
        actual: &Size,
        charged: Charges,
        now: Time,
    ) -> (Charges, Charges) {
        let charges = self.charges_for(actual);
        let extra = charges.minus(&charged);
        add_charges(&mut self.charged, &extra, now);
        for headerless in &mut self.learned.headerless {
            headerless.meter.correct(extra[headerless.limit.resource], sent.at, now);
        }
        self.learned.estimators.iter_mut().for_each(|estimator| estimator.settle(sent, estimate, actual, now));
        (charges, extra)
    }

    /// Replaces the call's estimated charges with its actual ones.
    pub fn settle(&mut self, call: &mut AccountCall, settlement: &Settlement, now: Time) {
        let demand = call.sent.demand;
        let actual = call.settled_size(settlement);
        if let Settlement::Used(usage) = settlement {
            self.learned.calibration.learn(&demand, &demand.clamp_to_plausible(usage));
        }
        let (charges, _) = self.correct(&call.sent, &call.size, &actual, call.charges, now);
        let is_refund = matches!(settlement, Settlement::Rejected | Settlement::NotSent);
        self.peer_calls.record_settled(units_of(&call.size), units_of(&actual), is_refund);
        if let Settlement::Used(_) | Settlement::Unknown = settlement {
            let served = if *settlement == Settlement::Unknown { self.min_charges(&demand) } else { charges };
            add_charges(&mut self.served, &served, now);
        }
        self.unconfirmed.settle(call.sent.number, actual);
        call.size = actual;
        call.charges = charges;
        call.sent.settled = Some(actual);
    }

    /// Frees the call's concurrency slot, and forgets the sent calls that every estimator's reading includes.
    pub fn release_slot(&mut self, call: &AccountCall) {
        self.in_flight -= 1;
        self.streaming = if self.in_flight == 0 { 0.0 } else { self.streaming - call.streaming };
        match self.learned.estimators.iter().map(QuotaEstimator::anchor_number).min() {
            Some(oldest_anchor) => self.unconfirmed.forget_through(oldest_anchor),
            None => self.unconfirmed.forget_settled(),
        }
    }
}
