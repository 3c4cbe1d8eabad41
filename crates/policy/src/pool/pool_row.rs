//! A pool's row in the store, which shares its configured limits and its queue.

use serde::{Deserialize, Serialize};

use super::configured::ConfiguredMeters;
use super::derived::DerivedMeters;
use super::peer_calls::{CHECKPOINT_SECS, Checkpoint, Group, PeerMeters, Units};
use super::turns::RESOURCES;
use super::{Account, Pool, PoolSpec, Replica};
use crate::meter::Meter;
use crate::metering::Charges;
use crate::sharing::{Incoming, Outgoing, Urgency, passes_milestone};
use crate::{Counts, Limit, Part, Period, Stamp, Time};

/// If a replica loses a race for capacity, it withdraws its admission within this time: its longest wait for the store.
const WITHDRAW_TIMEOUT_SECS: f64 = 1.0;
const SERVED: [&str; 3] = ["served.interactive", "served.standard", "served.batch"];

#[derive(Serialize, Deserialize)]
struct StoredPool {
    spec: PoolSpec,
    meters: ConfiguredMeters,
}

pub(super) fn units_of(charges: &Charges) -> Units {
    std::array::from_fn(|unit| crate::Resource::ALL.get(unit).map_or(0.0, |resource| charges[*resource]))
}

struct PoolMeters<'a> {
    configured: &'a mut ConfiguredMeters,
    shadow: &'a mut DerivedMeters,
}

impl PoolMeters<'_> {
    fn each(&mut self, mut change: impl FnMut(usize, &mut Meter)) {
        let meters = self.configured.meters_mut().chain(self.shadow.of_owner_mut(None));
        meters.for_each(|(limit, meter): (Limit, _)| change(limit.resource as usize, meter));
    }
}

impl PeerMeters for PoolMeters<'_> {
    fn send(&mut self, estimate: Units, at: Time) -> u64 {
        self.each(|unit, meter| meter.take(estimate[unit], at));
        0
    }

    fn settle(&mut self, group: Group, actual: Units, now: Time) {
        self.each(|unit, meter| meter.correct(actual[unit] - group.estimate[unit], group.at, now));
    }

    fn adjust(&mut self, amount: Units, is_late: bool, now: Time) {
        self.each(|unit, meter| match amount[unit] {
            -1e-6..1e-6 => {}
            amount if is_late => meter.take_late(amount, now),
            amount => meter.adjust(amount, now),
        });
    }
}

impl Pool {
    /// Creates a pool that only other replicas have used, from its row.
    pub(crate) fn from_row(me: Replica, incoming: &Incoming) -> Option<Pool> {
        let checkpoint: Checkpoint<StoredPool> = incoming.value()?;
        Some(Pool::new(me, checkpoint.state.spec, checkpoint.at))
    }

    /// Notes that an account's row and the pool's have changed.
    pub(super) fn touch(&mut self, account: Account, is_urgent: bool) {
        let others_wait = self.turns.waiting() > 0;
        let urgency = Urgency::now_if(is_urgent || others_wait);
        match self.touched.iter_mut().find(|(touched, _)| *touched == account) {
            Some((_, known)) => *known = urgency.max(*known),
            None => self.touched.push((account, urgency)),
        }
    }

    pub(crate) fn take_touched(&mut self) -> impl Iterator<Item = (Account, Urgency)> {
        self.touched.drain(..)
    }

    /// Prepares to merge this replica's meters into a row that the store has lost.
    pub(crate) fn restore(&mut self) {
        self.is_restoring = true;
    }

    pub(crate) fn has_configured_limits(&self) -> bool {
        !self.spec.limits.rates.is_empty() || self.spec.limits.concurrency.is_some()
    }

    pub(super) fn note_contest(&mut self, calls: f64, now: Time) {
        if calls > 0.0 {
            self.contested_until = now + WITHDRAW_TIMEOUT_SECS;
            self.last_admission = self.last_admission.max(now);
        }
    }

    /// Whether this replica's last report took an hourly or daily limit past a milestone.
    pub(crate) fn has_passed_milestone(&self, now: Time) -> bool {
        self.configured.meters().filter(|(limit, _)| limit.period != Period::Minute).any(|(limit, meter)| {
            let unit = limit.resource as usize;
            let used = meter.capacity() - meter.level(now) - self.peer_calls.unreported()[unit];
            passes_milestone((used - self.last_reported[unit]) / meter.capacity(), used / meter.capacity())
        })
    }

    /// Reports format 1's daily counters as parts, so that a later import adds only what was used since.
    fn report_imported_usage(&self, outgoing: &mut Outgoing) {
        for (limit, meter) in self.configured.meters().filter(|_| self.is_imported) {
            let Meter::Window { capacity, level, ends, .. } = *meter else { continue };
            let (unit, mut totals) = (RESOURCES[limit.resource as usize], Counts::default());
            totals.add_in("late", unit, capacity - level);
            outgoing.totals.add_all(&totals, 1.0);
            let (id, sequence) = (format!("format-1.{unit}.{}", ends.0), self.last_admission.0);
            let keep = ends.since(outgoing.now) + outgoing.report.keep;
            outgoing.report.parts.push(Part { id, sequence, totals, expires: outgoing.now, keep, ..Part::default() });
        }
    }

    pub(crate) fn report(&mut self, outgoing: &mut Outgoing) {
        self.last_reported = self.peer_calls.unreported();
        self.report_imported_usage(outgoing);
        self.needs_checkpoint |= self.peer_calls.report(&RESOURCES, outgoing);
        SERVED.iter().zip(std::mem::take(&mut self.served)).for_each(|(name, calls)| outgoing.totals.add(name, calls));
        outgoing.gauges.add("running", self.leases.len() as f64);
        self.turns.report(self.queue.loads(), self.next_check, outgoing);
        outgoing.wants_lease &= self.has_configured_limits();
        self.reservations.report(None, self.configured.meters(), &mut outgoing.gauges);
        // A stamp is the time at which the row was last restored, and then the time up to which its meters are complete.
        let stamp = Stamp(self.restored_at.0, outgoing.as_of.0 + 1e-3);
        outgoing.report.after = if self.is_restoring {
            Stamp::default()
        } else if outgoing.is_stale {
            Stamp(stamp.0, outgoing.as_of.0)
        } else if self.turns.is_contested() {
            // Replicas keep taking each other's meters, since one whose copy drifted low would lose every race.
            outgoing.stored
        } else {
            Stamp(stamp.0, Stamp::MAX.0)
        };
        let is_missing = outgoing.stored == Stamp::default() && (self.is_configured_here || outgoing.as_of.0 > 0.0);
        let is_due = self.needs_checkpoint && stamp.1 - outgoing.stored.1 >= CHECKPOINT_SECS;
        if is_missing || is_due || stamp.0 > outgoing.stored.0 {
            let state = StoredPool { spec: self.spec.clone(), meters: self.configured.clone() };
            outgoing.publish(stamp, &Checkpoint::new(state, outgoing));
            self.needs_checkpoint = false;
        }
    }

    /// Returns the fraction of the configured limits that is left.
    pub(crate) fn absorb(&mut self, incoming: &Incoming) -> f64 {
        let now = incoming.now;
        let mut meters = PoolMeters { configured: &mut self.configured, shadow: &mut self.reservations.shadow };
        let calls = self.peer_calls.absorb(&RESOURCES, incoming, &mut meters);
        self.note_contest(calls, now);
        self.turns.absorb(incoming, calls);
        self.queue.note_served_elsewhere(SERVED.map(|name| incoming.added.count(name)));
        self.reservations.absorb(None, &incoming.gauges, now);
        if let Some(checkpoint) = incoming.value::<Checkpoint<StoredPool>>() {
            let (used, late) = self.peer_calls.used_since(&checkpoint.totals, &RESOURCES, incoming);
            let later = checkpoint.spread(used, now);
            let StoredPool { spec, mut meters } = checkpoint.state;
            for (at, used) in later {
                meters.meters_mut().for_each(|(limit, meter)| meter.adjust(used[limit.resource as usize], at));
            }
            // The pool may have been idle since, so this is not charged to a later day or minute.
            let at = now.min(checkpoint.at + 1.5 * CHECKPOINT_SECS);
            for (limit, meter) in meters.meters_mut().filter(|(limit, _)| late[limit.resource as usize] != 0.0) {
                meter.take_late(late[limit.resource as usize], at);
            }
            if !self.is_configured_here {
                self.configure(spec, now);
            }
            if self.is_restoring {
                self.configured.keep_higher_usage(&meters, now);
            } else {
                self.configured.adopt(meters, now);
            }
        }
        self.restored_at = self.restored_at.max(Time(incoming.stamp.0));
        if std::mem::take(&mut self.is_restoring) {
            self.restored_at = now.max(self.restored_at + 1e-6);
        }
        self.room(None, now)
    }
}
