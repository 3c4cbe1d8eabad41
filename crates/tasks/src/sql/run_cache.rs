//! The runs that a worker has in memory, with their pending host commands and uncommitted changes.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tidegate_policy::Time;

use super::journal::{Change, deliver_mail};
use crate::progress::Emitted;
use crate::{Action, AttemptOutcome, Command, HostCommand, Name, Run, Slot, State, WorkerLoss};

/// How long an idle run stays in memory. A run with more entries stays longer, since replaying it costs more.
const LINGER_SECS: f64 = 5.0;
const LINGER_SECS_PER_ENTRY: f64 = 0.01;
/// A run whose next timer is this close is not unloaded to make room for others.
const MIN_WAIT_TO_UNLOAD_SECS: f64 = 0.25;
/// A run with more entries is not unloaded to make room. Otherwise a large parent would be replayed every time one of
/// its children ends.
const MAX_ENTRIES_TO_UNLOAD: u64 = 300;
/// How long a step's result is held, so that it can share a commit with the start of the next step.
const RESULT_FLUSH_DELAY: Duration = Duration::from_millis(2);
/// How long emitted values are collected, so that a stream of tokens does not cost a commit for each.
const PROGRESS_FLUSH_DELAY: Duration = Duration::from_millis(25);

struct CachedRun {
    /// The run's key in the `runs` table.
    run_number: i64,
    run: Run,
    timer: Option<Time>,
    idle_since: Option<Time>,
    /// The host has been asked to report when the run's code blocks.
    awaiting_blocked_report: bool,
    mail_position: i64,
    dirty: bool,
    progress: Vec<Emitted>,
    /// The run's code is not started or resumed until `commits_stored` reaches this number.
    held_until_commit: u64,
    /// The run is released as soon as no attempt is running.
    unloading: bool,
    /// When the run must be loaded again (`Some(None)`: only on a command). Saved when an idle run starts to unload,
    /// since stopping its code changes what `Run::wake_at` returns.
    wake: Option<Option<Time>>,
}

#[derive(Default)]
pub(super) struct RunCache {
    cached_runs: HashMap<Slot, CachedRun>,
    slots: HashMap<i64, Slot>,
    slots_by_id: HashMap<Name, Slot>,
    last_slot: Slot,
    timers: BTreeSet<(Time, Slot)>,
    dirty: Vec<Slot>,
    /// The runs with emitted values to store.
    emitting: Vec<Slot>,
    /// Host commands that wait for the next commit.
    after_commit: Vec<HostCommand>,
    /// How many commits have been handed to the committer, and how many of them it has stored.
    commits_taken: u64,
    commits_stored: u64,
    /// Commands that the host can execute at once.
    pub ready: Vec<HostCommand>,
    /// The next commit must not be delayed. A step's result alone is not urgent: it can share a commit with the start
    /// of the next step.
    pub urgent: bool,
}

impl RunCache {
    pub fn len(&self) -> usize {
        self.cached_runs.len()
    }

    pub fn state_of(&self, id: &str) -> Option<State> {
        Some(self.cached_runs.get(self.slots_by_id.get(id)?)?.run.state())
    }

    /// How long the uncommitted changes may wait, if there are any.
    pub fn flush_delay(&self) -> Option<Duration> {
        (!self.dirty.is_empty())
            .then_some(RESULT_FLUSH_DELAY)
            .or((!self.emitting.is_empty()).then_some(PROGRESS_FLUSH_DELAY))
    }

    pub fn emit(&mut self, slot: Slot, emitted: Emitted) {
        if let Some(cached) = self.cached_runs.get_mut(&slot) {
            self.emitting.extend(cached.progress.is_empty().then_some(slot));
            cached.progress.push(emitted);
        }
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn warn(&mut self, text: String) {
        self.ready.push(HostCommand::Warn(text));
    }

    pub fn admit(&mut self, run_number: i64, mut run: Run, loss: WorkerLoss, mail: Vec<(i64, Command)>, now: Time) {
        let mail_position = deliver_mail(&mut run, mail, now);
        run.resume(loss, now);
        self.last_slot += 1;
        self.slots_by_id.insert(run.id().clone(), self.last_slot);
        let cached = CachedRun {
            run_number,
            run,
            timer: None,
            idle_since: None,
            awaiting_blocked_report: false,
            mail_position,
            dirty: false,
            progress: Vec::new(),
            // Commit the loss of the previous worker before the code starts, so that the loss is counted even if the
            // code crashes this worker too.
            held_until_commit: if loss == WorkerLoss::None { 0 } else { self.commits_taken + 1 },
            unloading: false,
            wake: None,
        };
        self.cached_runs.insert(self.last_slot, cached);
        self.slots.insert(run_number, self.last_slot);
        self.process_actions(self.last_slot, now);
    }

    /// Applies `change` to the run. Does nothing if the run has been unloaded.
    pub fn with_run<T>(&mut self, slot: Slot, now: Time, change: impl FnOnce(&mut Run) -> T) -> Option<T> {
        let value = change(&mut self.cached_runs.get_mut(&slot)?.run);
        self.process_actions(slot, now);
        Some(value)
    }

    pub fn report_blocked(&mut self, slot: Slot, probe: u64, now: Time) {
        self.cached_runs.get_mut(&slot).into_iter().for_each(|cached| cached.awaiting_blocked_report = false);
        self.with_run(slot, now, |run| run.report_blocked(probe, now));
    }

    pub fn deliver(&mut self, run_number: i64, position: i64, command: Command, now: Time) {
        let Some(&slot) = self.slots.get(&run_number) else { return };
        if let Some(cached) = self.cached_runs.get_mut(&slot).filter(|cached| cached.mail_position < position) {
            (cached.mail_position, cached.wake) = (position, None);
            self.with_run(slot, now, |run| run.deliver(command, now));
        }
    }

    fn process_actions(&mut self, slot: Slot, now: Time) {
        let Some(cached) = self.cached_runs.get_mut(&slot) else { return };
        let run = &mut cached.run;
        let mut commands = Vec::new();
        for action in run.take_actions() {
            if matches!(action, Action::Sync) {
                cached.held_until_commit = self.commits_taken + 1;
            }
            commands.extend(HostCommand::from_action(action, slot, run));
        }
        if let Some(probe) = run.needed_probe_token().filter(|_| !cached.awaiting_blocked_report) {
            cached.awaiting_blocked_report = true;
            commands.push(HostCommand::Probe { slot, probe });
        }
        for command in commands {
            match command {
                HostCommand::Execute { .. } | HostCommand::Interrupt { .. } => self.after_commit.push(command),
                HostCommand::Start { .. } | HostCommand::Resolve { .. } | HostCommand::Probe { .. }
                    if cached.held_until_commit > self.commits_stored =>
                {
                    // Later commands must not overtake this one.
                    cached.held_until_commit = self.commits_taken + 1;
                    self.after_commit.push(command);
                }
                _ => self.ready.push(command),
            }
        }
        cached.idle_since = run.is_idle().then(|| cached.idle_since.unwrap_or(now));
        let unload_at =
            cached.idle_since.map(|since| since + (LINGER_SECS + LINGER_SECS_PER_ENTRY * run.entry_count() as f64));
        if !cached.unloading && run.is_idle() && (!run.is_executing() || unload_at <= Some(now)) {
            return self.unload(slot, now);
        }
        let timer = run.next_timer().into_iter().chain(unload_at.filter(|_| !cached.unloading)).min();
        if let Some(old) = std::mem::replace(&mut cached.timer, timer) {
            self.timers.remove(&(old, slot));
        }
        self.timers.extend(timer.map(|timer| (timer, slot)));
        let can_release = cached.unloading && !run.has_running_attempts();
        if (run.has_uncommitted_entries() || cached.mail_position > 0 || can_release)
            && !std::mem::replace(&mut cached.dirty, true)
        {
            self.dirty.push(slot);
        }
        self.urgent |= can_release || !self.after_commit.is_empty();
    }

    fn unload(&mut self, slot: Slot, now: Time) {
        if let Some(cached) = self.cached_runs.get_mut(&slot).filter(|cached| !cached.unloading) {
            (cached.unloading, cached.wake) = (true, cached.run.is_idle().then(|| cached.run.wake_at()));
            self.with_run(slot, now, Run::wind_down);
        }
    }

    fn slots_where(&self, wanted: impl Fn(&Run) -> bool) -> Vec<Slot> {
        self.cached_runs.iter().filter(|(_, cached)| wanted(&cached.run)).map(|(slot, _)| *slot).collect()
    }

    /// Releases idle runs, to make room for others.
    pub fn make_room(&mut self, now: Time) {
        let idle = self.slots_where(|run| {
            run.is_idle()
                && run.entry_count() <= MAX_ENTRIES_TO_UNLOAD
                && run.next_timer().is_none_or(|due| due > now + MIN_WAIT_TO_UNLOAD_SECS)
        });
        idle.into_iter().for_each(|slot| self.unload(slot, now));
    }

    pub fn wind_down(&mut self, now: Time) {
        self.slots_where(|_| true).into_iter().for_each(|slot| self.unload(slot, now));
    }

    pub fn running_attempts(&self) -> Vec<(Slot, u64)> {
        let runs = self.cached_runs.iter();
        runs.flat_map(|(slot, cached)| cached.run.running_attempts().into_iter().map(|entry| (*slot, entry))).collect()
    }

    pub fn interrupt_all(&mut self) {
        let attempts = self.running_attempts();
        self.after_commit.extend(attempts.into_iter().map(|(slot, entry)| HostCommand::Interrupt { slot, entry }));
    }

    /// Reports as lost the attempts that did not stop when interrupted.
    pub fn abandon_attempts(&mut self, now: Time) {
        for (slot, entry) in self.running_attempts() {
            let report = AttemptOutcome::Interrupted { lingering: true }.into();
            self.with_run(slot, now, |run| run.report_attempt(entry, report, now));
        }
    }

    /// Drops every run, because its changes can no longer be stored.
    pub fn clear(&mut self) {
        let mut ready = std::mem::take(&mut self.ready);
        ready.retain(|command| !matches!(command, HostCommand::Execute { .. }));
        ready.extend(self.running_attempts().into_iter().map(|(slot, entry)| HostCommand::Interrupt { slot, entry }));
        ready.extend(self.cached_runs.keys().map(|slot| HostCommand::Drop { slot: *slot }));
        *self = RunCache { ready, last_slot: self.last_slot, ..RunCache::default() };
    }

    pub fn tick(&mut self, now: Time) {
        while let Some(&(_, slot)) = self.timers.first().filter(|(due, _)| *due <= now) {
            // The timer may give the run work, so its saved wake time is stale.
            self.cached_runs.get_mut(&slot).into_iter().for_each(|cached| cached.wake = None);
            self.with_run(slot, now, |run| run.tick(now));
        }
    }

    /// Takes the changes to store, and the host commands that wait for them.
    pub fn take_changes(&mut self) -> (Vec<Change>, Vec<HostCommand>) {
        (self.urgent, self.commits_taken) = (false, self.commits_taken + 1);
        let is_clean = |slot: &Slot| self.cached_runs.get(slot).is_some_and(|cached| !cached.dirty);
        self.dirty.extend(self.emitting.drain(..).filter(is_clean));
        let mut changes = Vec::with_capacity(self.dirty.len());
        for slot in std::mem::take(&mut self.dirty) {
            let Some(cached) = self.cached_runs.get_mut(&slot) else { continue };
            let mut change = Change::take(cached.run_number, &mut cached.run);
            (cached.dirty, change.mail_position) = (false, std::mem::take(&mut cached.mail_position));
            change.progress = std::mem::take(&mut cached.progress);
            if cached.unloading && !cached.run.has_running_attempts() {
                change.release =
                    Some(cached.wake.filter(|_| !cached.run.state().is_final()).unwrap_or(cached.run.wake_at()));
                self.timers.remove(&(cached.timer.unwrap_or_default(), slot));
                self.slots.remove(&cached.run_number);
                self.slots_by_id.remove(&change.id);
                self.cached_runs.remove(&slot);
            }
            changes.push(change);
        }
        (changes, std::mem::take(&mut self.after_commit))
    }

    /// Hands the host the commands whose commit has been stored.
    pub fn mark_commit_stored(&mut self, mut commands: Vec<HostCommand>) {
        let is_executing = |slot: &Slot| self.cached_runs.get(slot).is_some_and(|cached| cached.run.is_executing());
        commands.retain(|command| !matches!(command, HostCommand::Start { slot, .. } if !is_executing(slot)));
        self.commits_stored = self.commits_taken;
        self.ready.append(&mut commands);
    }
}
