//! Applies journal events to a run's state.

use std::sync::Arc;

use tidegate_policy::Time;

use super::{Call, ClosedItem, Closing, Parking, RetryCounts, Run, Stage};
use crate::{Choice, Entry, Event, FailureKind, Kind, Name, Outcome, Reason};

impl Event {
    /// The name of the call that the event is about.
    pub fn step(&self) -> Option<&Name> {
        match self {
            Event::Called { step, .. }
            | Event::Amended { step, .. }
            | Event::Undoing { step, .. }
            | Event::Attempting { step, .. }
            | Event::AttemptFailed { step, .. }
            | Event::Spent { step, .. }
            | Event::Scheduled { step, .. }
            | Event::Doubted { step, .. }
            | Event::Reconciling { step }
            | Event::Reconciled { step, .. }
            | Event::Completed { step }
            | Event::Failed { step, .. }
            | Event::Unanswered { step }
            | Event::Withdrawn { step }
            | Event::Recalled { step }
            | Event::Revived { step }
            | Event::Asked { step, .. }
            | Event::Answered { step, .. } => Some(step).filter(|step| !step.is_empty()),
            _ => None,
        }
    }
}

impl Call {
    fn new(name: &Name, kind: Kind, entry: &Entry) -> Call {
        Call {
            name: name.clone(),
            digest: String::new(),
            input: entry.value.clone(),
            delta: None,
            undo: None,
            undoes: None,
            called_at: entry.at,
            first_entry: entry.number,
            stage_entry: 0,
            stage: Stage::Withdrawn,
            attempts: 0,
            counts: RetryCounts::default(),
            maybe_applied_since: None,
            last_failure: None,
            traceback: None,
            is_bug: false,
            lingering: false,
            acted: false,
            answer_reason: matches!(kind, Kind::Question { .. }).then_some(Reason::Question),
            kind,
            cost: None,
            mismatch_allowed: false,
            requested: false,
            abandoned: false,
            interrupt_cause: None,
            timer: None,
        }
    }

    /// Frees a completed call's input, unless it is still needed: for an undo, to ask again, or to show how edited code
    /// differs.
    pub(super) fn release_input(&mut self) {
        self.input.take_if(|_| self.requested && self.undo.is_none() && self.answer_reason.is_none());
    }

    /// The stage in which the call starts, or starts again, at `now`.
    fn first_stage(&self, now: Time) -> Stage {
        match self.kind {
            Kind::Sleep { seconds } => Stage::Due(self.called_at + seconds),
            Kind::Child(_) => Stage::AwaitingChild { cancel_sent: false },
            Kind::Event { within, .. } => Stage::AwaitingEvent { deadline: within.map(|seconds| now + seconds) },
            Kind::Step(_) | Kind::Question { .. } => Stage::Due(Time::default()),
        }
    }

    fn count_failure(&mut self, how: FailureKind, at: Time) {
        let counts = &mut self.counts;
        match how {
            FailureKind::Limit => {
                // Hitting a limit does not count as an attempt, so the next one has the same number.
                self.attempts -= 1;
                counts.postponements += 1;
                counts.first_postponed.get_or_insert(at);
            }
            FailureKind::NotStarted => {
                self.attempts -= 1;
                counts.not_started += 1;
            }
            FailureKind::Error | FailureKind::Timeout => counts.failures += 1,
            FailureKind::Crash => (counts.failures, counts.crashes) = (counts.failures + 1, counts.crashes + 1),
            FailureKind::Refused | FailureKind::Stopped => {}
        }
        // This attempt had no effect, but that does not clear the doubt about an earlier one.
        if matches!(how, FailureKind::Refused | FailureKind::NotStarted) {
            self.maybe_applied_since
                .take_if(|first| matches!(self.stage, Stage::Attempting { since, .. } if since == *first));
        }
    }

    /// Applies an event to the call. Returns its next stage, if that changes.
    fn fold(&mut self, entry: &Entry) -> Option<Stage> {
        let attempting = |reconciling| Stage::Attempting { entry: entry.number, since: entry.at, reconciling };
        let due = Stage::Due(Time::default());
        Some(match &entry.event {
            Event::Attempting { attempt, .. } => {
                (self.attempts, self.counts.reconcile_attempts) = (*attempt, 0);
                self.maybe_applied_since.get_or_insert(entry.at);
                attempting(false)
            }
            Event::AttemptFailed { how, error, lingering, acted, is_bug, traceback, .. } => {
                (self.is_bug, self.traceback) = (*is_bug, traceback.clone());
                self.count_failure(*how, entry.at);
                (self.last_failure, self.lingering, self.acted) = (Some((*how, error.clone())), *lingering, *acted);
                due
            }
            Event::Amended { kind, digest, .. } => {
                (self.kind, self.digest, self.input) = (kind.clone(), digest.clone(), entry.value.clone());
                return None;
            }
            Event::Spent { cost, .. } => {
                self.cost = cost.iter().chain(&self.cost).copied().reduce(|sum, cost| sum + cost);
                return None;
            }
            Event::Scheduled { due, .. } => Stage::Due(*due),
            Event::Doubted { due, .. } => Stage::Doubted(*due),
            Event::Reconciling { .. } => {
                self.counts.reconcile_attempts += 1;
                attempting(true)
            }
            Event::Reconciled { took_effect, .. } => {
                self.maybe_applied_since.take_if(|_| *took_effect == Some(false));
                due
            }
            Event::Completed { .. } => {
                self.maybe_applied_since = None;
                self.traceback = None;
                // If the code cannot read the event's value, a person is shown it. It may also go back to the queue.
                if let Kind::Event { .. } = self.kind {
                    (self.input, self.answer_reason) = (entry.value.clone(), Some(Reason::Failed));
                }
                self.release_input();
                Stage::Finished(Outcome::Done(entry.value.clone().unwrap_or_default()))
            }
            Event::Failed { error, .. } => Stage::Finished(Outcome::Failed(error.clone())),
            Event::Unanswered { .. } => Stage::Finished(Outcome::Unanswered),
            Event::Withdrawn { .. } => Stage::Withdrawn,
            Event::Recalled { .. } => Stage::AwaitingChild { cancel_sent: true },
            Event::Revived { .. } => {
                self.counts = RetryCounts::default();
                self.first_stage(entry.at)
            }
            Event::Asked { reason, deadline, .. } => {
                if *reason == Reason::InDoubt {
                    self.maybe_applied_since.get_or_insert(entry.at);
                }
                Stage::Asking { entry: entry.number, reason: *reason, deadline: *deadline }
            }
            Event::Answered { choice, .. } => {
                let Stage::Asking { reason, .. } = self.stage else { return None };
                self.maybe_applied_since.take_if(|_| (reason, *choice) == (Reason::InDoubt, Choice::Retry));
                self.answer_reason = (*choice != Choice::Retry).then_some(reason);
                self.counts = RetryCounts::default();
                if *choice == Choice::Retry { self.first_stage(entry.at) } else { due }
            }
            _ => return None,
        })
    }
}

impl Run {
    pub(super) fn fold(&mut self, entry: &Entry) {
        self.last_entry = entry.number;
        let index = entry.event.step().and_then(|step| self.by_name.get(step).copied());
        let items_before = self.open_item_entries(index);
        let has_item = items_before[0].is_some();
        if !matches!(entry.event, Event::Recovered | Event::Entered { .. } | Event::Parked(_)) {
            self.recoveries_in_a_row = 0;
        }
        self.events.fold(entry, index.map(|index| &self.calls[index]));
        match &entry.event {
            Event::Configured { need, answer_within } => {
                let options = Arc::make_mut(&mut self.run_options);
                (options.need, options.answer_within, options.by_name) = (*need, *answer_within, false);
            }
            Event::Created(run_options) => {
                (self.run_options, self.created_at) = (Arc::new(run_options.clone()), entry.at);
                self.input = entry.value.clone().unwrap_or_default();
            }
            Event::Called { step, kind, digest, undo, delta } => {
                let call = Call::new(step, kind.clone(), entry);
                self.add_call(Call { digest: digest.clone(), undo: undo.clone(), delta: delta.clone(), ..call });
            }
            Event::Undoing { step, undoes } => {
                let undoes = self.by_name.get(undoes).copied();
                if let Some(Call { undo: Some(undo), input, .. }) = undoes.map(|index| &self.calls[index]) {
                    let call = Call::new(step, Kind::Step(undo.0.clone()), entry);
                    self.add_call(Call { undoes, input: input.clone(), requested: true, ..call });
                }
            }
            Event::Parked(cause) => {
                let (message, steps) = (cause.message.clone(), cause.steps.clone());
                self.parking = Some(Parking { entry: entry.number, message, steps });
            }
            Event::Completed { step } | Event::Asked { step, .. } if !self.early_answers.is_empty() => {
                self.early_answers.remove(step);
            }
            Event::Unparked => (self.parking, self.code_cannot_continue) = (None, false),
            Event::Answered { step, choice, .. } if step.is_empty() => {
                self.code_cannot_continue = false;
                let parking = self.parking.take().filter(|_| *choice == Choice::Skip);
                for step in parking.iter().flat_map(|parking| &parking.steps) {
                    self.by_name.get(step).into_iter().for_each(|index| self.calls[*index].mismatch_allowed = true);
                }
            }
            Event::Answered { step, .. } if !has_item => {
                self.early_answers.insert(step.clone(), entry.value.clone().unwrap_or_default());
            }
            Event::Closing { verdict, error, attribution } => {
                self.closing = Some(Closing::new(*verdict, error.clone(), attribution.clone(), entry));
                (self.parking, self.declined, self.code_cannot_continue) = (None, None, false);
            }
            Event::Entered { state } => self.state = *state,
            Event::Recovered => self.recoveries_in_a_row += 1,
            Event::Reopened(attribution) => {
                self.reopened_by = Some(attribution.clone());
                self.reopen();
            }
            Event::Spent { .. } => self.has_called_a_model = true,
            _ => {}
        }
        if let Some(index) = index
            && let Some(stage) = self.calls[index].fold(entry)
        {
            self.calls[index].stage_entry = entry.number;
            self.set_stage(index, stage);
        }
        for (before, after) in items_before.into_iter().zip(self.open_item_entries(index)) {
            let closed = before.filter(|_| before != after);
            self.closed_items.extend(closed.map(|opened| ClosedItem::new(opened, entry, self.closing.as_ref())));
        }
    }

    /// The numbers of the entries that opened the call's inbox item and the parked run's item, if they are open.
    fn open_item_entries(&self, index: Option<usize>) -> [Option<u64>; 2] {
        let call_item = index.and_then(|index| self.item_of(index)).map(|(_, entry, _)| entry);
        [call_item, self.parking.as_ref().map(|parking| parking.entry)]
    }

    fn add_call(&mut self, call: Call) {
        let (index, stage) = (self.calls.len(), call.first_stage(call.called_at));
        self.by_name.insert(call.name.clone(), index);
        self.calls.push(call);
        self.set_stage(index, stage);
    }

    fn set_stage(&mut self, index: usize, stage: Stage) {
        let old = std::mem::replace(&mut self.calls[index].stage, stage);
        let (call, stage_counts) = (&self.calls[index], &mut self.stage_counts);
        for (stage, change) in [(&call.stage, 1), (&old, -1)] {
            let count = |count: &mut usize| *count = count.wrapping_add_signed(change);
            match stage {
                Stage::Asking { .. } => count(&mut stage_counts.asking),
                Stage::AwaitingChild { .. } | Stage::AwaitingEvent { deadline: None } => {
                    count(&mut stage_counts.untimed_waits)
                }
                _ => {}
            }
            if stage.is_open() {
                count(&mut stage_counts.open);
            }
        }
        match old {
            Stage::Attempting { entry, .. } => drop(self.in_flight.remove(&entry)),
            Stage::AwaitingEvent { .. } => drop(self.events.waits.remove(&index)),
            _ => {}
        }
        match (&call.stage, &mut self.execution) {
            (Stage::Attempting { entry, .. }, _) => drop(self.in_flight.insert(*entry, index)),
            (Stage::AwaitingEvent { .. }, _) => drop(self.events.waits.insert(index)),
            (Stage::Finished(_), Some(execution)) => execution.note_outcome(index, call),
            _ => {}
        }
    }

    /// Prepares an ended run for a retry by clearing its trailing failures. If another call began after a failure, the
    /// code handled that failure, so it is kept.
    fn reopen(&mut self) {
        self.closing = None;
        self.by_name.retain(|_, index| self.calls[*index].undoes.is_none());
        let last_call_entry = self.calls.iter().rfind(|call| call.undoes.is_none()).map_or(0, |call| call.first_entry);
        for call in self.calls.iter_mut().filter(|call| call.stage_entry > last_call_entry) {
            if matches!(call.stage, Stage::Finished(Outcome::Failed(_) | Outcome::Unanswered)) {
                call.stage = Stage::Withdrawn;
            }
        }
    }

    /// Returns a finished call's outcome. Its result is moved out of memory, unless an undo may need it.
    pub(super) fn take_outcome(&mut self, index: usize) -> Option<Outcome> {
        let call = &mut self.calls[index];
        match &mut call.stage {
            Stage::Finished(Outcome::Done(result)) if call.undo.is_none() => {
                Some(Outcome::Done(std::mem::take(result)))
            }
            Stage::Finished(outcome) => Some(outcome.clone()),
            _ => None,
        }
    }
}
