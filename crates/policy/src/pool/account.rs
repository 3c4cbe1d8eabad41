//! One credential's use of one model: what has been learned about it, and its calls in flight.

use serde::{Deserialize, Serialize};

use super::capacity::NO_WAIT;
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

/// After this many idle seconds others may have drawn on the quota unseen, so the start is gradual again.
const COLD_AFTER: f64 = 60.0;
/// A call that has waited no more seconds than this has not been held by anything.
const NOT_HELD: f64 = 0.05;
/// Inferred limits are forgotten once so many calls, and this share of a minute's, have gone beyond them unrefused.
const DISPROVED: (f64, f64) = (32.0, 0.25);

/// The part of a lane that outlives a restart.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LearnedLimits {
    pub sizes: Calibration,
    #[serde(rename = "mirrors")]
    pub estimators: Vec<QuotaEstimator>,
    pub stated: Vec<StatedLimit>,
    pub pace: InferredRate,
    pub slots: Option<ConcurrencyLimit>,
    #[serde(default)]
    pub trust: Confidence,
    pub hold: PauseState,
    pub last_sent: Time,
    pub circuit: Option<CircuitId>,
}

/// A call in flight.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct AccountCall {
    pub sent: UnconfirmedCall,
    /// What it is charged for at present: its reservation, and its real size once settled.
    pub size: Size,
    pub charges: Charges,
    /// Output that its open stream is still expected to produce.
    pub streaming: f64,
    pub answered: bool,
    /// Calls that were in flight when it was sent.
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
    pub crowding: ConcurrencyDetector,
    /// The provider has named a limit in a refusal, so one that names none is about something else.
    pub names_limits: bool,
    pub in_flight: u32,
    pub streaming: f64,
    /// What it was charged in the last minute, by resource.
    charged: [Rolling; 4],
    /// The part of that which the provider has served, and the calls that it has refused.
    served: [Rolling; 4],
    pub refused: Rolling,
    /// When a window of the provider's would have opened, if it has such.
    pub window_opened: Time,
}

impl LearnedLimits {
    pub fn forget_others(&mut self) {
        self.estimators.iter_mut().for_each(QuotaEstimator::forget_others);
    }

    pub fn concurrency(&self) -> Option<u32> {
        self.slots.map(|slots| slots.limit)
    }

    pub fn has_inferred(&self) -> bool {
        !self.stated.is_empty() || self.pace.meter.is_some() || self.slots.is_some()
    }

    fn knows_limits(&self) -> bool {
        !self.estimators.is_empty() || self.has_inferred()
    }

    pub fn take_stated(&mut self, like: &Limit) -> Option<StatedLimit> {
        let is_like = |old: &StatedLimit| (old.limit.resource, old.limit.period) == (like.resource, like.period);
        self.stated.iter().position(is_like).map(|index| self.stated.swap_remove(index))
    }

    /// Every learned meter but the mirrors, which keep margins of their own.
    fn inferred(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let paced = self.pace.meter.iter().map(|meter| (self.pace.limit(), meter));
        self.stated.iter().map(|stated| (stated.limit, &stated.meter)).chain(paced)
    }

    pub fn meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        self.estimators.iter().map(|estimator| (estimator.limit(), estimator.meter())).chain(self.inferred())
    }

    /// The meters that are sure enough to plan by, and to turn a call away by.
    pub fn firm_meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let estimators = self.estimators.iter().filter(|estimator| !estimator.is_doubted());
        estimators
            .map(|estimator| (estimator.limit(), estimator.meter()))
            .chain(self.inferred().filter(|_| self.trust.is_firm()))
    }
}

fn count(sums: &mut [Rolling; 4], charges: &Charges, now: Time) {
    for (sum, resource) in sums.iter_mut().zip(Resource::ALL) {
        sum.add(charges[resource], 60.0, now);
    }
}

impl AccountState {
    pub fn new(preset: Metering, mut learned: LearnedLimits) -> AccountState {
        learned.estimators.iter_mut().for_each(QuotaEstimator::restart);
        learned.hold.start_cold();
        AccountState {
            preset,
            window_opened: learned.last_sent,
            learned,
            unconfirmed: UnconfirmedCalls::default(),
            refusals: RefusalStats::default(),
            crowding: ConcurrencyDetector::default(),
            names_limits: false,
            in_flight: 0,
            streaming: 0.0,
            charged: Default::default(),
            served: Default::default(),
            refused: Rolling::default(),
        }
    }

    /// Forgets what was learned. Calls in flight keep their slots.
    pub fn reset(&mut self) {
        self.learned = LearnedLimits {
            circuit: self.learned.circuit,
            last_sent: self.learned.last_sent,
            ..LearnedLimits::default()
        };
        (self.refusals, self.crowding, self.names_limits) = Default::default();
    }

    pub fn used_in_last_minute(&self, resource: Resource, now: Time) -> f64 {
        self.served[resource as usize].sum(60.0, now)
    }

    pub fn last_minute(&self, resource: Resource, now: Time) -> f64 {
        self.charged[resource as usize].sum(60.0, now)
    }

    pub fn charges_for(&self, size: &Size) -> Charges {
        Charges::by(|resource| {
            let estimator = self.learned.estimators.iter().find(|estimator| estimator.resource == resource);
            estimator.map_or(self.preset, |estimator| estimator.metering).charge(resource, size)
        })
    }

    /// What a call would reserve.
    pub fn charges(&self, demand: &Demand) -> Charges {
        self.charges_for(&self.learned.sizes.cautious(demand))
    }

    /// The least that a call could cost.
    pub fn least_charges(&self, demand: &Demand) -> Charges {
        self.charges_for(&self.learned.sizes.least(demand))
    }

    /// A limit that the provider has shown lately and that is smaller than `least`.
    pub fn too_small(&self, least: &Charges, now: Time) -> Option<Limit> {
        let mut limits = self.learned.estimators.iter().filter_map(|estimator| estimator.sure_limit(now));
        limits.find(|limit| least[limit.resource] > limit.amount)
    }

    /// The seconds that each learned limit would have a call wait, and the counter if it is a header's.
    fn learned_waits(
        &self,
        demand: &Demand,
        now: Time,
    ) -> impl Iterator<Item = (f64, Blocker, Option<&QuotaEstimator>)> {
        let learned = &self.learned;
        let size = learned.sizes.cautious(demand);
        let (charges, least) = (self.charges_for(&size), self.least_charges(demand));
        let mirrored = learned
            .estimators
            .iter()
            .map(move |estimator| (estimator.wait(&size, self.streaming, now), estimator.limit(), Some(estimator)));
        let inferred =
            learned.inferred().map(move |(limit, meter)| (meter.wait(charges[limit.resource], now), limit, None));
        // No wait makes room for a call larger than the limit. It goes at once, in case the limit has been raised.
        let rates = mirrored.chain(inferred).filter(move |(_, limit, _)| least[limit.resource] <= limit.amount);
        let full = learned.slots.filter(|slots| self.in_flight >= slots.limit);
        let slots = full.map(|ConcurrencyLimit { limit, .. }| {
            (f64::INFINITY, Blocker::Concurrency { limit, source: Source::Refusals }, None)
        });
        rates.map(|(wait, limit, estimator)| (wait, Blocker::Limit(limit), estimator)).chain(slots)
    }

    /// Seconds until a call may go, and what it waits for. Infinite while it needs a running call to end.
    pub fn wait(&self, demand: &Demand, now: Time) -> (f64, Blocker) {
        let LearnedLimits { hold, trust, .. } = &self.learned;
        let mut longest = hold.wait(now);
        if !self.learned.knows_limits() {
            return longest;
        }
        for (wait, blocker, estimator) in self.learned_waits(demand, now) {
            let wait = match trust.ends(now).filter(|_| !estimator.is_some_and(QuotaEstimator::is_doubted)) {
                Some(_) if estimator.map_or(trust.is_firm(), QuotaEstimator::is_proven) => wait,
                Some(test) => wait.min(test - now),
                None => wait.min(trust.test_wait(now)),
            };
            if wait > longest.0 && (wait.is_finite() || longest.1 != Blocker::Pause) {
                longest = (wait, blocker);
            }
        }
        longest
    }

    /// Notes whether a call that is being sent goes beyond what was learned, and says so.
    fn review_trust(&mut self, demand: &Demand, size: &Size, waited: f64, now: Time) -> bool {
        if !self.learned.knows_limits() {
            return false;
        }
        let is_test =
            self.learned.trust.ends(now).is_none() || self.learned.estimators.iter().any(QuotaEstimator::is_doubted);
        let exceeds = is_test && self.learned_waits(demand, now).any(|(wait, ..)| wait > NO_WAIT);
        let last_minute = self.last_minute(Resource::Requests, now);
        let learned = &mut self.learned;
        for estimator in learned.estimators.iter_mut().filter(|estimator| !estimator.is_proven()) {
            estimator.review_doubt(exceeds && estimator.wait(size, self.streaming, now) > NO_WAIT, now);
        }
        if exceeds {
            let excess = f64::from(learned.trust.exceed(now));
            if excess > DISPROVED.0.max(DISPROVED.1 * last_minute) && learned.trust.ends(now).is_none() {
                (learned.stated, learned.pace, learned.slots) = Default::default();
                learned.trust.forget();
            }
        } else if waited < NOT_HELD
            && !learned.has_inferred()
            && learned.estimators.iter().all(QuotaEstimator::is_proven)
        {
            learned.trust.renew(now);
        }
        exceeds
    }

    pub fn send(&mut self, demand: Demand, waited: f64, now: Time) -> AccountCall {
        let size = self.learned.sizes.cautious(&demand);
        let charges = self.charges_for(&size);
        let exceeds = self.review_trust(&demand, &size, waited, now);
        let learned = &mut self.learned;
        if now - learned.last_sent > COLD_AFTER + waited {
            self.window_opened = now;
            if learned.knows_limits() {
                learned.hold.start_cold();
            }
        }
        learned.last_sent = now;
        learned.hold.sent(now);
        learned.estimators.iter_mut().for_each(|estimator| estimator.take(&size, now));
        // A test comes on top of the usual calls, and does not take their room.
        let share =
            |meter: &Meter, charge: f64| if exceeds && meter.wait(charge, now) > NO_WAIT { 0.0 } else { charge };
        for StatedLimit { limit, meter, .. } in &mut learned.stated {
            meter.take(share(meter, charges[limit.resource]), now);
        }
        learned.pace.take(learned.pace.meter.as_ref().map_or(1.0, |meter| share(meter, 1.0)), waited, now);
        count(&mut self.charged, &charges, now);
        let sent = self.unconfirmed.record(demand, self.in_flight, now);
        self.refusals.sent(sent.number, now);
        self.in_flight += 1;
        AccountCall { sent, size, charges, streaming: 0.0, answered: false, running_before: self.in_flight - 1 }
    }

    /// Counts a call that the provider's headers have shown already, and so teaches nothing about them.
    pub fn adopt(&mut self, demand: Demand, at: Time) -> AccountCall {
        let size = self.learned.sizes.cautious(&demand);
        let sent = UnconfirmedCall { number: 0, at, demand, settled: None, crowd: 0.0 };
        self.in_flight += 1;
        AccountCall { sent, size, charges: self.charges_for(&size), streaming: 0.0, answered: true, running_before: 0 }
    }

    /// Charges a call that was `sent` a while ago to the counters that have had no reading since.
    pub fn charge_unless_shown(&mut self, demand: &Demand, sent: Time, now: Time) {
        let size = self.learned.sizes.cautious(demand);
        let behind = self.learned.estimators.iter_mut().filter(|estimator| !estimator.has_shown(sent));
        behind.for_each(|estimator| estimator.take(&size, now));
    }

    /// Replaces the call's reservation with what it cost.
    pub fn settle(&mut self, flight: &mut AccountCall, ending: &Settlement, now: Time) {
        let demand = flight.sent.demand;
        let real = match ending {
            Settlement::Used(usage) => {
                let usage = demand.plausible(usage);
                self.learned.sizes.learn(&demand, &usage);
                Size::used(&demand, &usage)
            }
            Settlement::Unknown => flight.size,
            Settlement::Rejected => Size { requests: 1.0, ..Size::default() },
            Settlement::NotSent => Size::default(),
        };
        let charges = self.charges_for(&real);
        let extra = charges.minus(&flight.charges);
        count(&mut self.charged, &extra, now);
        if let Settlement::Used(_) | Settlement::Unknown = ending {
            let known = if *ending == Settlement::Unknown { self.least_charges(&demand) } else { charges };
            count(&mut self.served, &known, now);
        }
        for stated in &mut self.learned.stated {
            stated.meter.correct(extra[stated.limit.resource], flight.sent.at, now);
        }
        for estimator in &mut self.learned.estimators {
            estimator.settle(&flight.sent, &flight.size, &real, now);
        }
        self.unconfirmed.settle(flight.sent.number, real);
        (flight.size, flight.charges, flight.sent.settled) = (real, charges, Some(real));
    }

    /// Frees the call's slot.
    pub fn land(&mut self, flight: &AccountCall) {
        self.in_flight -= 1;
        self.streaming = if self.in_flight == 0 { 0.0 } else { self.streaming - flight.streaming };
        match self.learned.estimators.iter().map(QuotaEstimator::anchor_number).min() {
            Some(oldest_anchor) => self.unconfirmed.forget_through(oldest_anchor),
            None => self.unconfirmed.forget_settled(),
        }
    }
}
