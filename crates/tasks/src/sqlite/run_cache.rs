//! The runs that a worker has in memory: what its host has to do for them, and what has to be stored first.

use std::collections::{BTreeSet, HashMap};

use tidegate_policy::Time;

use super::journal::Change;
use crate::{Action, AttemptOutcome, Command, HostCommand, Run, Slot, WorkerLoss};

/// Seconds that an idle run stays in memory. A long one stays longer, so that replay is a small part of its time.
const LINGER: f64 = 5.0;
const LINGER_PER_ENTRY: f64 = 0.01;
/// A run that goes on within this many seconds does not make room for others.
const SOON: f64 = 0.25;
/// Nor does one with more entries, or a parent would be replayed for each of its children.
const LONG: u64 = 300;

struct CachedRun {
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
pub(super) struct RunCache {
    cached_runs: HashMap<Slot, CachedRun>,
    slots: HashMap<i64, Slot>,
    last_slot: Slot,
    timers: BTreeSet<(Time, Slot)>,
    dirty: Vec<Slot>,
    /// Orders that wait for the next commit.
    gated: Vec<HostCommand>,
    /// How many commits have been taken, and how many of them are stored.
    taken: u64,
    stored: u64,
    pub ready: Vec<HostCommand>,
    /// Something waits for the next commit. A step's result alone can share one with the next step's intent.
    pub urgent: bool,
}

impl RunCache {
    pub fn len(&self) -> usize {
        self.cached_runs.len()
    }

    pub fn is_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn admit(&mut self, number: i64, mut run: Run, loss: WorkerLoss, mail: Vec<(i64, Command)>, now: Time) {
        let mut mail_read = 0;
        for (position, command) in mail {
            run.deliver(command, now);
            mail_read = position;
        }
        run.resume(loss, now);
        self.last_slot += 1;
        let cached = CachedRun {
            number,
            run,
            timer: None,
            idle_since: None,
            probing: false,
            mail_read,
            dirty: false,
            // Code that kills its worker is counted only if the recovery is stored first.
            held_until: if loss == WorkerLoss::None { 0 } else { self.taken + 1 },
            leaving: false,
            wake: None,
        };
        self.cached_runs.insert(self.last_slot, cached);
        self.slots.insert(number, self.last_slot);
        self.attend(self.last_slot, now);
    }

    /// Does nothing if the run has left.
    pub fn with_run<T>(&mut self, slot: Slot, now: Time, change: impl FnOnce(&mut Run) -> T) -> Option<T> {
        let value = change(&mut self.cached_runs.get_mut(&slot)?.run);
        self.attend(slot, now);
        Some(value)
    }

    pub fn settle(&mut self, slot: Slot, probe: u64, now: Time) {
        self.cached_runs.get_mut(&slot).into_iter().for_each(|cached| cached.probing = false);
        self.with_run(slot, now, |run| run.settle(probe, now));
    }

    pub fn deliver(&mut self, number: i64, position: i64, command: Command, now: Time) {
        let Some(&slot) = self.slots.get(&number) else { return };
        if let Some(cached) = self.cached_runs.get_mut(&slot).filter(|cached| cached.mail_read < position) {
            (cached.mail_read, cached.wake) = (position, None);
            self.with_run(slot, now, |run| run.deliver(command, now));
        }
    }

    fn attend(&mut self, slot: Slot, now: Time) {
        let Some(cached) = self.cached_runs.get_mut(&slot) else { return };
        let run = &mut cached.run;
        let mut orders = Vec::new();
        for action in run.actions() {
            if matches!(action, Action::Sync) {
                cached.held_until = self.taken + 1;
            }
            orders.extend(HostCommand::of(action, slot, run));
        }
        if let Some(probe) = run.probe().filter(|_| !cached.probing) {
            cached.probing = true;
            orders.push(HostCommand::Probe { slot, probe });
        }
        for order in orders {
            match order {
                HostCommand::Execute { .. } | HostCommand::Interrupt { .. } => self.gated.push(order),
                HostCommand::Start { .. } | HostCommand::Resolve { .. } | HostCommand::Probe { .. }
                    if cached.held_until > self.stored =>
                {
                    // Later orders must not overtake this one.
                    cached.held_until = self.taken + 1;
                    self.gated.push(order);
                }
                _ => self.ready.push(order),
            }
        }
        cached.idle_since = run.is_idle().then(|| cached.idle_since.unwrap_or(now));
        let leaves_at = cached.idle_since.map(|since| since + (LINGER + LINGER_PER_ENTRY * run.length() as f64));
        if !cached.leaving && run.is_idle() && (!run.has_code() || leaves_at <= Some(now)) {
            return self.send_away(slot, now);
        }
        let timer = run.next_timer().into_iter().chain(leaves_at.filter(|_| !cached.leaving)).min();
        if let Some(old) = std::mem::replace(&mut cached.timer, timer) {
            self.timers.remove(&(old, slot));
        }
        self.timers.extend(timer.map(|timer| (timer, slot)));
        let is_done = cached.leaving && !run.is_working();
        if (run.has_news() || cached.mail_read > 0 || is_done) && !std::mem::replace(&mut cached.dirty, true) {
            self.dirty.push(slot);
        }
        self.urgent |= is_done || !self.gated.is_empty();
    }

    fn send_away(&mut self, slot: Slot, now: Time) {
        if let Some(cached) = self.cached_runs.get_mut(&slot).filter(|cached| !cached.leaving) {
            (cached.leaving, cached.wake) = (true, cached.run.is_idle().then(|| cached.run.wake_at()));
            self.with_run(slot, now, Run::wind_down);
        }
    }

    fn slots_where(&self, wanted: impl Fn(&Run) -> bool) -> Vec<Slot> {
        self.cached_runs.iter().filter(|(_, cached)| wanted(&cached.run)).map(|(slot, _)| *slot).collect()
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
        self.cached_runs
            .iter()
            .flat_map(|(slot, cached)| cached.run.jobs().into_iter().map(|entry| (*slot, entry)))
            .collect()
    }

    pub fn interrupt_all(&mut self) {
        let jobs = self.jobs();
        self.gated.extend(jobs.into_iter().map(|(slot, entry)| HostCommand::Interrupt { slot, entry }));
    }

    /// Stops waiting for attempts that an interruption has not ended.
    pub fn write_off_all(&mut self, now: Time) {
        for (slot, entry) in self.jobs() {
            self.with_run(slot, now, |run| run.ended(entry, AttemptOutcome::Cut { lingering: true }.into(), now));
        }
    }

    /// Forgets every run, because nothing more can be stored for it.
    pub fn clear(&mut self) {
        let mut ready = std::mem::take(&mut self.ready);
        ready.retain(|order| !matches!(order, HostCommand::Execute { .. }));
        ready.extend(self.jobs().into_iter().map(|(slot, entry)| HostCommand::Interrupt { slot, entry }));
        ready.extend(self.cached_runs.keys().map(|slot| HostCommand::Drop { slot: *slot }));
        *self = RunCache { ready, last_slot: self.last_slot, ..RunCache::default() };
    }

    pub fn tick(&mut self, now: Time) {
        while let Some(&(_, slot)) = self.timers.first().filter(|(due, _)| *due <= now) {
            // One that is about to leave may now have something to do.
            self.cached_runs.get_mut(&slot).into_iter().for_each(|cached| cached.wake = None);
            self.with_run(slot, now, |run| run.tick(now));
        }
    }

    /// What has to be stored, and the orders that wait for that.
    pub fn take(&mut self) -> (Vec<Change>, Vec<HostCommand>) {
        (self.urgent, self.taken) = (false, self.taken + 1);
        let mut changes = Vec::with_capacity(self.dirty.len());
        for slot in std::mem::take(&mut self.dirty) {
            let Some(cached) = self.cached_runs.get_mut(&slot) else { continue };
            let mut change = Change::take(cached.number, &mut cached.run);
            (cached.dirty, change.mail_read) = (false, std::mem::take(&mut cached.mail_read));
            if cached.leaving && !cached.run.is_working() {
                change.release =
                    Some(cached.wake.filter(|_| !cached.run.state().is_final()).unwrap_or(cached.run.wake_at()));
                self.timers.remove(&(cached.timer.unwrap_or_default(), slot));
                self.slots.remove(&cached.number);
                self.cached_runs.remove(&slot);
            }
            changes.push(change);
        }
        (changes, std::mem::take(&mut self.gated))
    }

    /// Passes on the orders whose commit is stored.
    pub fn release(&mut self, mut orders: Vec<HostCommand>) {
        let has_code = |slot: &Slot| self.cached_runs.get(slot).is_some_and(|cached| cached.run.has_code());
        orders.retain(|order| if let HostCommand::Start { slot, .. } = order { has_code(slot) } else { true });
        self.stored = self.taken;
        self.ready.append(&mut orders);
    }
}
