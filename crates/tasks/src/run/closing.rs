//! Ends a run: waits for its unfinished steps and child tasks. Unless it has completed, undoes them, last first.

use tidegate_policy::Time;

use super::replay::UNDO_SUFFIX;
use super::{Call, Run, RunMessage, Stage, format_names};
use crate::{Attribution, Command, Effect, Entry, Event, Json, Name, Outcome, Reason, State};

pub(super) struct Closing {
    /// The final state in which the run will end.
    pub verdict: State,
    error: Option<String>,
    pub attribution: Option<Attribution>,
    result: Option<Json>,
    pub since: Time,
    /// Calls at this index and later have nothing left to undo.
    undone_from: usize,
}

impl Closing {
    pub fn new(verdict: State, error: Option<String>, attribution: Option<Attribution>, entry: &Entry) -> Closing {
        Closing { verdict, error, attribution, result: entry.value.clone(), since: entry.at, undone_from: usize::MAX }
    }
}

impl Call {
    fn may_have_taken_effect(&self) -> bool {
        self.kind.has_effect()
            && (self.maybe_applied_since.is_some() || matches!(self.stage, Stage::Finished(Outcome::Done(_))))
    }

    fn needs_approval_to_undo(&self) -> bool {
        self.options().is_some_and(|options| {
            let at_most_once = options.effect == Effect::AtMostOnce;
            options.approve_undo.unwrap_or(at_most_once)
                || ((at_most_once || self.lingering) && self.maybe_applied_since.is_some())
        })
    }
}

impl Run {
    /// Begins to end the run. A run that is already undoing its steps keeps the final state that was chosen first.
    pub(super) fn begin_closing(
        &mut self,
        verdict: State,
        error: Option<String>,
        attribution: Option<Attribution>,
        result: Option<Json>,
    ) {
        if self.closing.as_ref().is_none_or(|closing| closing.verdict == State::Completed) {
            self.drop_execution();
            self.record_with(Event::Closing { verdict, error, attribution }, result);
            if self.stage_counts.open > 0 {
                self.process_all_calls();
            }
        }
    }

    pub(super) fn cancel_child(&mut self, index: usize) {
        let step = self.calls[index].name.clone();
        let command = Command::Cancel(Attribution::of_parent());
        self.commit.messages.push(RunMessage::Tell { id: self.child_id(&step), command });
        self.record(Event::Recalled { step });
    }

    fn undo_name(&self, index: usize) -> Name {
        format!("{}{UNDO_SUFFIX}", self.calls[index].name).into()
    }

    pub(super) fn continue_closing(&mut self) {
        let Some(closing) = self.closing.as_ref().filter(|_| self.stage_counts.open == 0 && !self.state.is_final())
        else {
            return;
        };
        let (verdict, before) = (closing.verdict, closing.undone_from.min(self.calls.len()));
        let needs_undo = |index: &usize| {
            let call = &self.calls[*index];
            call.undo.is_some() && call.may_have_taken_effect() && !self.by_name.contains_key(&self.undo_name(*index))
        };
        match (0..before).rev().take_while(|_| verdict != State::Completed).find(needs_undo) {
            Some(index) => self.undo(index),
            None => {
                self.record(Event::Entered { state: verdict });
                if let Some((parent, outcome)) = self.run_options.parent.clone().zip(self.outcome()) {
                    let command = Command::ChildEnded { step: parent.step, outcome };
                    self.commit.messages.push(RunMessage::Tell { id: parent.run, command });
                }
            }
        }
    }

    fn undo(&mut self, undone: usize) {
        self.closing.iter_mut().for_each(|closing| closing.undone_from = undone);
        let (index, undoes) = (self.calls.len(), self.calls[undone].name.clone());
        self.record(Event::Undoing { step: self.undo_name(undone), undoes: undoes.clone() });
        let call = &self.calls[undone];
        if call.needs_approval_to_undo() {
            let unknown =
                if call.maybe_applied_since.is_some() { ", which may or may not have taken effect" } else { "" };
            let cause = self.closing.as_ref().and_then(|closing| closing.error.as_deref()).unwrap_or_default();
            let function = call.undo.as_ref().map_or("", |undo| &undo.0.function);
            let message = format!("run {function} to undo {undoes:?}{unknown}? The run ends with: {cause}");
            self.ask(index, Reason::UndoApproval, message, None);
        }
        self.process_call(index);
    }

    /// Why the run is being stopped. `None` once it has ended.
    pub fn stopping(&self) -> Option<String> {
        self.closing.as_ref().filter(|_| !self.state.is_final())?.error.clone()
    }

    /// Describes what cancelling the run now would do to its side effects.
    pub fn cancel_preview(&self) -> Option<String> {
        if self.state.is_final() || self.stopping().is_some() {
            return None;
        }
        let mut groups = [
            "Will be undone",
            "Will be undone if a person approves",
            "Will stay, with no undo",
            "May or may not have taken effect",
            "Children that will be cancelled, and undo their own steps",
        ]
        .map(|title| (title, Vec::new()));
        for call in self.calls.iter().rev().filter(|call| call.undoes.is_none()) {
            let (has_acted, has_undo) = (call.may_have_taken_effect(), call.undo.is_some());
            let belongs = [
                has_acted && has_undo && !call.needs_approval_to_undo(),
                has_acted && has_undo && call.needs_approval_to_undo(),
                has_acted && !has_undo,
                has_acted && call.maybe_applied_since.is_some(),
                matches!(call.stage, Stage::AwaitingChild { .. }),
            ];
            for ((_, names), _) in groups.iter_mut().zip(belongs).filter(|(_, belongs)| *belongs) {
                names.push(call.name.clone());
            }
        }
        let groups = groups.iter().filter(|(_, names)| !names.is_empty());
        let lines: Vec<String> = groups.map(|(title, names)| format!("{title}: {}.", format_names(names))).collect();
        if lines.is_empty() {
            return Some("No step has had an effect, so there is nothing to undo.".into());
        }
        Some(lines.join("\n"))
    }

    /// The run's result or error, once it has ended. An error lists the side effects that may not have been undone.
    pub fn outcome(&self) -> Option<Outcome> {
        let closing = self.closing.as_ref().filter(|_| self.state.is_final())?;
        let Some(error) = &closing.error else {
            return Some(Outcome::Done(closing.result.clone().unwrap_or_default()));
        };
        let is_undone = |index: usize| {
            let undo = self.by_name.get(&self.undo_name(index));
            undo.is_some_and(|undo| matches!(self.calls[*undo].stage, Stage::Finished(_)))
        };
        let remains_applied = |(index, call): &(usize, &Call)| {
            let is_reportable = call.undo.is_some() || call.maybe_applied_since.is_some();
            call.undoes.is_none() && is_reportable && call.may_have_taken_effect() && !is_undone(*index)
        };
        let not_undone: Vec<&str> =
            self.calls.iter().enumerate().filter(remains_applied).map(|(_, call)| &*call.name).collect();
        Some(Outcome::Failed(match not_undone.is_empty() {
            true => error.clone(),
            false => format!("{error}; not undone: {}", super::truncate_error(not_undone.join(", "))),
        }))
    }
}
