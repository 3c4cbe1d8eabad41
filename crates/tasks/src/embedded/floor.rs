//! The runs that a worker has in memory: what its host has to do for them, and what has to be stored first.

use std::collections::{BTreeSet, HashMap};

use tidegate_policy::Time;

use super::journal::Change;
use crate::{Action, Command, Ending, Loss, Order, Run, Slot};

/// Seconds that an idle run stays in memory. A long one stays longer, so that replay is a small part of its time.
const LINGER: f64 = 5.0;
const LINGER_PER_ENTRY: f64 = 0.01;
/// A run that goes on within this many seconds does not make room for others.
const SOON: f64 = 0.25;
/// Nor does one with more entries, or a parent would be replayed for each of its children.
const LONG: u64 = 300;

struct Resident {
    number: i64,
    run: Run,
    timer: Option<Time>,
    idle_since: Option<Time>,
    probing: bool,
    mail_read: i64,
    dirty: bool,
    /// Its code gets nothing until this commit is stored.
    held_until: u64,
    /// It is let go as soon as it is not working.
    leaving: bool,
    /// When it had to be woken, as of before its code was dropped.
    wake: Option<Option<Time>>,
}

#[derive(Default)]
pub(super) struct Floor {
    residents: HashMap<Slot, Resident>,
    slots: HashMap<i64, Slot>,
    last_slot: Slot,
    timers: BTreeSet<(Time, Slot)>,
    dirty: Vec<Slot>,
    /// Orders that wait for the next commit.
    gated: Vec<Order>,
    /// How many commits have been taken, and how many of them are stored.
    taken: u64,
    stored: u64,
    pub ready: Vec<Order>,
    /// Something waits for the next commit. A step's result alone can share one with the next step's intent.
    pub urgent: bool,
}

impl Floor {
    pub fn len(&self) -> usize {
        self.residents.len()
    }

    pub fn is_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn admit(&mut self, number: i64, mut run: Run, loss: Loss, mail: Vec<(i64, Command)>, now: Time) {
        let mut mail_read = 0;
        for (position, command) in mail {
            run.deliver(command, now);
            mail_read = position;
        }
        run.resume(loss, now);
        self.last_slot += 1;
        let resident = Resident {
            number,
            run,
            timer: None,
            idle_since: None,
            probing: false,
            mail_read,
            dirty: false,
            // Code that kills its worker is counted only if the recovery is stored first.
            held_until: if loss == Loss::None { 0 } else { self.taken + 1 },
            leaving: false,
            wake: None,
        };
        self.residents.insert(self.last_slot, resident);
        self.slots.insert(number, self.last_slot);
        self.attend(self.last_slot, now);
    }

    /// Does nothing if the run has left.
    pub fn with_run<T>(&mut self, slot: Slot, now: Time, change: impl FnOnce(&mut Run) -> T) -> Option<T> {
        let value = change(&mut self.residents.get_mut(&slot)?.run);
        self.attend(slot, now);
        Some(value)
    }

    pub fn settle(&mut self, slot: Slot, probe: u64, now: Time) {
        self.residents.get_mut(&slot).into_iter().for_each(|resident| resident.probing = false);
        self.with_run(slot, now, |run| run.settle(probe, now));
    }

    pub fn deliver(&mut self, number: i64, position: i64, command: Command, now: Time) {
        let Some(&slot) = self.slots.get(&number) else { return };
        if let Some(resident) = self.residents.get_mut(&slot).filter(|resident| resident.mail_read < position) {
            (resident.mail_read, resident.wake) = (position, None);
            self.with_run(slot, now, |run| run.deliver(command, now));
        }
    }

    fn attend(&mut self, slot: Slot, now: Time) {
        let Some(resident) = self.residents.get_mut(&slot) else { return };
        let run = &mut resident.run;
        let mut orders = Vec::new();
        for action in run.actions() {
            if matches!(action, Action::Sync) {
                resident.held_until = self.taken + 1;
            }
            orders.extend(Order::of(action, slot, run));
        }
        if let Some(probe) = run.probe().filter(|_| !resident.probing) {
            resident.probing = true;
            orders.push(Order::Probe { slot, probe });
        }
        for order in orders {
            match order {
                Order::Execute { .. } | Order::Interrupt { .. } => self.gated.push(order),
                Order::Start { .. } | Order::Resolve { .. } | Order::Probe { .. }
                    if resident.held_until > self.stored =>
                {
                    // Later orders must not overtake this one.
                    resident.held_until = self.taken + 1;
                    self.gated.push(order);
                }
                _ => self.ready.push(order),
            }
        }
        resident.idle_since = run.is_idle().then(|| resident.idle_since.unwrap_or(now));
        let leaves_at = resident.idle_since.map(|since| since + (LINGER + LINGER_PER_ENTRY * run.length() as f64));
        if !resident.leaving && run.is_idle() && (!run.has_code() || leaves_at <= Some(now)) {
            return self.send_away(slot, now);
        }
        let timer = run.next_timer().into_iter().chain(leaves_at.filter(|_| !resident.leaving)).min();
        if let Some(old) = std::mem::replace(&mut resident.timer, timer) {
            self.timers.remove(&(old, slot));
        }
        self.timers.extend(timer.map(|timer| (timer, slot)));
        let is_done = resident.leaving && !run.is_working();
        if (run.has_news() || resident.mail_read > 0 || is_done) && !std::mem::replace(&mut resident.dirty, true) {
            self.dirty.push(slot);
        }
        self.urgent |= is_done || !self.gated.is_empty();
    }

    fn send_away(&mut self, slot: Slot, now: Time) {
        if let Some(resident) = self.residents.get_mut(&slot).filter(|resident| !resident.leaving) {
            (resident.leaving, resident.wake) = (true, resident.run.is_idle().then(|| resident.run.wake_at()));
            self.with_run(slot, now, Run::wind_down);
        }
    }

    fn slots_where(&self, wanted: impl Fn(&Run) -> bool) -> Vec<Slot> {
        self.residents.iter().filter(|(_, resident)| wanted(&resident.run)).map(|(slot, _)| *slot).collect()
    }

    /// Lets go of the runs that only wait.
    pub fn make_room(&mut self, now: Time) {
        let idle = self.slots_where(|run| {
            run.is_idle() && run.length() <= LONG && run.next_timer().is_none_or(|due| due > now + SOON)
        });
        idle.into_iter().for_each(|slot| self.send_away(slot, now));
    }

    pub fn wind_down(&mut self, now: Time) {
        self.slots_where(|_| true).into_iter().for_each(|slot| self.send_away(slot, now));
    }

    pub fn jobs(&self) -> Vec<(Slot, u64)> {
        self.residents
            .iter()
            .flat_map(|(slot, resident)| resident.run.jobs().into_iter().map(|entry| (*slot, entry)))
            .collect()
    }

    pub fn interrupt_all(&mut self) {
        let jobs = self.jobs();
        self.gated.extend(jobs.into_iter().map(|(slot, entry)| Order::Interrupt { slot, entry }));
    }

    /// Stops waiting for attempts that an interruption has not ended.
    pub fn write_off_all(&mut self, now: Time) {
        for (slot, entry) in self.jobs() {
            self.with_run(slot, now, |run| run.ended(entry, Ending::Cut { lingering: true }.into(), now));
        }
    }

    /// Forgets every run, because nothing more can be stored for it.
    pub fn clear(&mut self) {
        let mut ready = std::mem::take(&mut self.ready);
        ready.retain(|order| !matches!(order, Order::Execute { .. }));
        ready.extend(self.jobs().into_iter().map(|(slot, entry)| Order::Interrupt { slot, entry }));
        ready.extend(self.residents.keys().map(|slot| Order::Drop { slot: *slot }));
        *self = Floor { ready, last_slot: self.last_slot, ..Floor::default() };
    }

    pub fn tick(&mut self, now: Time) {
        while let Some(&(_, slot)) = self.timers.first().filter(|(due, _)| *due <= now) {
            // One that is about to leave may now have something to do.
            self.residents.get_mut(&slot).into_iter().for_each(|resident| resident.wake = None);
            self.with_run(slot, now, |run| run.tick(now));
        }
    }

    /// What has to be stored, and the orders that wait for that.
    pub fn take(&mut self) -> (Vec<Change>, Vec<Order>) {
        (self.urgent, self.taken) = (false, self.taken + 1);
        let mut changes = Vec::with_capacity(self.dirty.len());
        for slot in std::mem::take(&mut self.dirty) {
            let Some(resident) = self.residents.get_mut(&slot) else { continue };
            let mut change = Change::take(resident.number, &mut resident.run);
            (resident.dirty, change.mail_read) = (false, std::mem::take(&mut resident.mail_read));
            if resident.leaving && !resident.run.is_working() {
                change.release =
                    Some(resident.wake.filter(|_| !resident.run.state().is_final()).unwrap_or(resident.run.wake_at()));
                self.timers.remove(&(resident.timer.unwrap_or_default(), slot));
                self.slots.remove(&resident.number);
                self.residents.remove(&slot);
            }
            changes.push(change);
        }
        (changes, std::mem::take(&mut self.gated))
    }

    /// Passes on the orders whose commit is stored.
    pub fn release(&mut self, mut orders: Vec<Order>) {
        let has_code = |slot: &Slot| self.residents.get(slot).is_some_and(|resident| resident.run.has_code());
        orders.retain(|order| if let Order::Start { slot, .. } = order { has_code(slot) } else { true });
        self.stored = self.taken;
        self.ready.append(&mut orders);
    }
}
