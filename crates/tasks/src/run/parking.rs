//! Parking: a run whose code has a bug or does not match its journal waits for fixed code, and nothing is undone.

use tidegate_policy::Time;

use super::{Run, truncate_error, truncate_traceback};
use crate::{Attribution, Choice, Event, Item, Name, ParkCause, Reason, State};

pub(super) struct Parking {
    pub entry: u64,
    pub message: String,
    /// The recorded steps that the code contradicts or skips.
    pub steps: Vec<Name>,
}

impl Parking {
    pub fn choices(&self) -> Vec<Choice> {
        match self.steps.is_empty() {
            true => vec![Choice::Retry, Choice::Abort],
            false => vec![Choice::Retry, Choice::Skip, Choice::Abort],
        }
    }
}

impl Run {
    pub fn park_for_bug(&mut self, why: String, traceback: Option<String>, now: Time) {
        self.now = now;
        if self.execution.is_some() {
            self.drop_execution();
            let traceback = traceback.map(truncate_traceback);
            self.park(ParkCause { message: truncate_error(why), traceback, ..ParkCause::default() });
        }
    }

    /// Sets whether other workers might have code that matches the journal. If so, a mismatch does not park the run
    /// until [`park_after_all_workers_tried`](Run::park_after_all_workers_tried) is called.
    pub fn set_other_workers(&mut self, exist: bool) {
        self.has_other_workers = exist;
    }

    /// Whether this worker's code has a bug or does not match the journal.
    pub fn code_cannot_continue(&self) -> bool {
        self.code_cannot_continue
    }

    pub fn is_parked(&self) -> bool {
        self.parking.is_some()
    }

    /// Parks a run that this worker's code does not match. Call it once no other worker is left to try.
    pub fn park_after_all_workers_tried(&mut self) {
        self.declined.take().into_iter().for_each(|cause| self.record_parking(cause));
    }

    pub(super) fn park(&mut self, cause: ParkCause) {
        self.code_cannot_continue = true;
        if self.has_other_workers {
            self.drop_execution();
            self.declined = Some(cause);
        } else {
            self.record_parking(cause);
        }
    }

    /// Parks the run: no attempt starts until the code matches the journal or a person decides. The inbox item has no
    /// deadline, since an automatic abort would undo valid steps because of a bug.
    pub(super) fn record_parking(&mut self, cause: ParkCause) {
        if self.parking.as_ref().is_some_and(|parking| parking.steps == cause.steps && parking.message == cause.message)
        {
            return;
        }
        self.record(Event::Parked(cause.clone()));
        let ParkCause { message, traceback, diff, warning, .. } = cause;
        let item = Item::new(&self.id, &self.run_options.task, self.last_entry, Reason::Parked, message, self.now);
        let choices = self.parking.as_ref().map(Parking::choices).unwrap_or_default();
        self.commit.items.push((Name::default(), Some(Item { choices, traceback, diff, warning, ..item })));
    }

    pub(super) fn decide_parking(&mut self, choice: Choice, attribution: Attribution) {
        self.record(Event::Answered { step: Name::default(), choice, attribution: attribution.clone() });
        // Stop executing the task's code. The run is then unloaded, and replayed from its journal.
        self.drop_execution();
        if choice == Choice::Abort {
            let error = format!("aborted by {} while it was parked", attribution.describe());
            self.begin_closing(State::Failed, Some(error), Some(attribution), None);
        }
    }
}
