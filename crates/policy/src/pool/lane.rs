//! One credential's use of one model: what has been learned about it, and its calls in flight.

use serde::{Deserialize, Serialize};

use super::hold::Hold;
use super::room::NO_WAIT;
use super::{Blocker, Ending};
use crate::calibration::Calibration;
use crate::demand::Size;
use crate::learn::{Crowding, Ledger, Mirror, Pace, Refusals, Sent, Slots, Stated, Trust};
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
pub(super) struct Learned {
    pub sizes: Calibration,
    pub mirrors: Vec<Mirror>,
    pub stated: Vec<Stated>,
    pub pace: Pace,
    pub slots: Option<Slots>,
    #[serde(default)]
    pub trust: Trust,
    pub hold: Hold,
    pub last_sent: Time,
    pub circuit: Option<CircuitId>,
}

/// A call in flight.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Flight {
    pub sent: Sent,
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
pub(super) struct Lane {
    pub preset: Metering,
    pub learned: Learned,
    pub ledger: Ledger,
    pub refusals: Refusals,
    pub crowding: Crowding,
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

impl Learned {
    pub fn forget_others(&mut self) {
        self.mirrors.iter_mut().for_each(Mirror::forget_others);
    }

    pub fn concurrency(&self) -> Option<u32> {
        self.slots.map(|slots| slots.limit)
    }

    pub fn has_inferred(&self) -> bool {
        !self.stated.is_empty() || self.pace.meter.is_some() || self.slots.is_some()
    }

    fn knows_limits(&self) -> bool {
        !self.mirrors.is_empty() || self.has_inferred()
    }

    pub fn take_stated(&mut self, like: &Limit) -> Option<Stated> {
        let is_like = |old: &Stated| (old.limit.resource, old.limit.period) == (like.resource, like.period);
        self.stated.iter().position(is_like).map(|index| self.stated.swap_remove(index))
    }

    /// Every learned meter but the mirrors, which keep margins of their own.
    fn inferred(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let paced = self.pace.meter.iter().map(|meter| (self.pace.limit(), meter));
        self.stated.iter().map(|stated| (stated.limit, &stated.meter)).chain(paced)
    }

    pub fn meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        self.mirrors.iter().map(|mirror| (mirror.limit(), mirror.meter())).chain(self.inferred())
    }

    /// The meters that are sure enough to plan by, and to turn a call away by.
    pub fn firm_meters(&self) -> impl Iterator<Item = (Limit, &Meter)> {
        let mirrors = self.mirrors.iter().filter(|mirror| !mirror.is_doubted());
        mirrors.map(|mirror| (mirror.limit(), mirror.meter())).chain(self.inferred().filter(|_| self.trust.is_firm()))
    }
}

fn count(sums: &mut [Rolling; 4], charges: &Charges, now: Time) {
    for (sum, resource) in sums.iter_mut().zip(Resource::ALL) {
        sum.add(charges[resource], 60.0, now);
    }
}

impl Lane {
    pub fn new(preset: Metering, mut learned: Learned) -> Lane {
        learned.mirrors.iter_mut().for_each(Mirror::restart);
        learned.hold.start_cold();
        Lane {
            preset,
            window_opened: learned.last_sent,
            learned,
            ledger: Ledger::default(),
            refusals: Refusals::default(),
            crowding: Crowding::default(),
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
        self.learned =
            Learned { circuit: self.learned.circuit, last_sent: self.learned.last_sent, ..Learned::default() };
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
            let mirror = self.learned.mirrors.iter().find(|mirror| mirror.resource == resource);
            mirror.map_or(self.preset, |mirror| mirror.metering).charge(resource, size)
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
        let mut limits = self.learned.mirrors.iter().filter_map(|mirror| mirror.sure_limit(now));
        limits.find(|limit| least[limit.resource] > limit.amount)
    }

    /// The seconds that each learned limit would have a call wait, and the counter if it is a header's.
    fn learned_waits(&self, demand: &Demand, now: Time) -> impl Iterator<Item = (f64, Blocker, Option<&Mirror>)> {
        let learned = &self.learned;
        let size = learned.sizes.cautious(demand);
        let (charges, least) = (self.charges_for(&size), self.least_charges(demand));
        let mirrored = learned
            .mirrors
            .iter()
            .map(move |mirror| (mirror.wait(&size, self.streaming, now), mirror.limit(), Some(mirror)));
        let inferred =
            learned.inferred().map(move |(limit, meter)| (meter.wait(charges[limit.resource], now), limit, None));
        // No wait makes room for a call larger than the limit. It goes at once, in case the limit has been raised.
        let rates = mirrored.chain(inferred).filter(move |(_, limit, _)| least[limit.resource] <= limit.amount);
        let full = learned.slots.filter(|slots| self.in_flight >= slots.limit);
        let slots = full
            .map(|Slots { limit, .. }| (f64::INFINITY, Blocker::Concurrency { limit, source: Source::Refusals }, None));
        rates.map(|(wait, limit, mirror)| (wait, Blocker::Limit(limit), mirror)).chain(slots)
    }

    /// Seconds until a call may go, and what it waits for. Infinite while it needs a running call to end.
    pub fn wait(&self, demand: &Demand, now: Time) -> (f64, Blocker) {
        let Learned { hold, trust, .. } = &self.learned;
        let mut longest = hold.wait(now);
        if !self.learned.knows_limits() {
            return longest;
        }
        for (wait, blocker, mirror) in self.learned_waits(demand, now) {
            let wait = match trust.ends(now).filter(|_| !mirror.is_some_and(Mirror::is_doubted)) {
                Some(_) if mirror.map_or(trust.is_firm(), Mirror::is_proven) => wait,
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
        let is_test = self.learned.trust.ends(now).is_none() || self.learned.mirrors.iter().any(Mirror::is_doubted);
        let exceeds = is_test && self.learned_waits(demand, now).any(|(wait, ..)| wait > NO_WAIT);
        let last_minute = self.last_minute(Resource::Requests, now);
        let learned = &mut self.learned;
        for mirror in learned.mirrors.iter_mut().filter(|mirror| !mirror.is_proven()) {
            mirror.review_doubt(exceeds && mirror.wait(size, self.streaming, now) > NO_WAIT, now);
        }
        if exceeds {
            let excess = f64::from(learned.trust.exceed(now));
            if excess > DISPROVED.0.max(DISPROVED.1 * last_minute) && learned.trust.ends(now).is_none() {
                (learned.stated, learned.pace, learned.slots) = Default::default();
                learned.trust.forget();
            }
        } else if waited < NOT_HELD && !learned.has_inferred() && learned.mirrors.iter().all(Mirror::is_proven) {
            learned.trust.renew(now);
        }
        exceeds
    }

    pub fn send(&mut self, demand: Demand, waited: f64, now: Time) -> Flight {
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
        learned.mirrors.iter_mut().for_each(|mirror| mirror.take(&size, now));
        // A test comes on top of the usual calls, and does not take their room.
        let share =
            |meter: &Meter, charge: f64| if exceeds && meter.wait(charge, now) > NO_WAIT { 0.0 } else { charge };
        for Stated { limit, meter, .. } in &mut learned.stated {
            meter.take(share(meter, charges[limit.resource]), now);
        }
        learned.pace.take(learned.pace.meter.as_ref().map_or(1.0, |meter| share(meter, 1.0)), waited, now);
        count(&mut self.charged, &charges, now);
        let sent = self.ledger.record(demand, self.in_flight, now);
        self.refusals.sent(sent.number, now);
        self.in_flight += 1;
        Flight { sent, size, charges, streaming: 0.0, answered: false, running_before: self.in_flight - 1 }
    }

    /// Counts a call that the provider's headers have shown already, and so teaches nothing about them.
    pub fn adopt(&mut self, demand: Demand, at: Time) -> Flight {
        let size = self.learned.sizes.cautious(&demand);
        let sent = Sent { number: 0, at, demand, settled: None, crowd: 0.0 };
        self.in_flight += 1;
        Flight { sent, size, charges: self.charges_for(&size), streaming: 0.0, answered: true, running_before: 0 }
    }

    /// Charges a call that was `sent` a while ago to the counters that have had no reading since.
    pub fn charge_unless_shown(&mut self, demand: &Demand, sent: Time, now: Time) {
        let size = self.learned.sizes.cautious(demand);
        let behind = self.learned.mirrors.iter_mut().filter(|mirror| !mirror.has_shown(sent));
        behind.for_each(|mirror| mirror.take(&size, now));
    }

    /// Replaces the call's reservation with what it cost.
    pub fn settle(&mut self, flight: &mut Flight, ending: &Ending, now: Time) {
        let demand = flight.sent.demand;
        let real = match ending {
            Ending::Used(usage) => {
                let usage = demand.plausible(usage);
                self.learned.sizes.learn(&demand, &usage);
                Size::used(&demand, &usage)
            }
            Ending::Unknown => flight.size,
            Ending::Rejected => Size { requests: 1.0, ..Size::default() },
            Ending::NotSent => Size::default(),
        };
        let charges = self.charges_for(&real);
        let extra = charges.minus(&flight.charges);
        count(&mut self.charged, &extra, now);
        if let Ending::Used(_) | Ending::Unknown = ending {
            let known = if *ending == Ending::Unknown { self.least_charges(&demand) } else { charges };
            count(&mut self.served, &known, now);
        }
        for stated in &mut self.learned.stated {
            stated.meter.correct(extra[stated.limit.resource], flight.sent.at, now);
        }
        for mirror in &mut self.learned.mirrors {
            mirror.settle(&flight.sent, &flight.size, &real, now);
        }
        self.ledger.settle(flight.sent.number, real);
        (flight.size, flight.charges, flight.sent.settled) = (real, charges, Some(real));
    }

    /// Frees the call's slot.
    pub fn land(&mut self, flight: &Flight) {
        self.in_flight -= 1;
        self.streaming = if self.in_flight == 0 { 0.0 } else { self.streaming - flight.streaming };
        match self.learned.mirrors.iter().map(Mirror::anchor_number).min() {
            Some(oldest_anchor) => self.ledger.forget_through(oldest_anchor),
            None => self.ledger.forget_settled(),
        }
    }
}
