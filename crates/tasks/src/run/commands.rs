//! Opens inbox items, and applies answers and other commands from outside.

use tidegate_policy::Time;

use super::{Call, Parking, Run, Stage, truncate_error};
use crate::{
    Answer, AnswerSchema, Attribution, Choice, Command, Error, Event, Item, Json, Kind, Name, Outcome, Reason, State,
};

/// An item shows only an excerpt of a larger value.
const MAX_ITEM_VALUE_BYTES: usize = 64 << 10;
const EXCERPT_BYTES: usize = 16 << 10;
const MAX_EARLY_ANSWERS: usize = 1000;
pub(super) const WAITS_FOR_ANSWER: &str = "it waits for an answer";

/// An open item's call index (`None` for a parked run), entry number and reason.
type OpenItem = (Option<usize>, u64, Reason);

fn conflict<T>(message: String) -> Result<T, Error> {
    Err(Error::Conflict(message))
}

impl Call {
    fn choices(&self, reason: Reason) -> Vec<Choice> {
        use Choice::*;
        match (reason, self.kind.answer_schema()) {
            (Reason::Question, Some(schema)) if schema.is_boolean() => vec![Approve, Reject, Abort],
            (Reason::Question, Some(schema)) if schema.check(&true.into()).is_err() => vec![Answer, Abort],
            (Reason::Question, _) => vec![Answer, Approve, Reject, Abort],
            (Reason::UndoApproval, _) => vec![Approve, Reject],
            _ if self.undoes.is_some() => vec![Retry, Answer, Skip],
            _ => vec![Retry, Answer, Abort],
        }
    }

    fn check_answer(&self, answer: &Json) -> Result<(), String> {
        self.kind.answer_schema().map_or(Ok(()), |schema| schema.check(answer))
    }
}

impl Run {
    pub(super) fn open_item(&mut self, index: usize, reason: Reason, message: String, deadline: Option<Time>) {
        let step = self.calls[index].name.clone();
        self.record(Event::Asked { step: step.clone(), reason, message: message.clone(), deadline });
        let call = &self.calls[index];
        let large = call.input.as_ref().map(Json::as_str).filter(|input| input.len() > MAX_ITEM_VALUE_BYTES);
        let item = Item {
            step: step.clone(),
            value: call.input.clone().filter(|_| large.is_none()),
            excerpt: large.map(|input| input[..input.floor_char_boundary(EXCERPT_BYTES)].into()),
            choices: call.choices(reason),
            deadline,
            schema: call.kind.answer_schema().cloned(),
            traceback: call.traceback.clone(),
            ..Item::new(&self.id, &self.run_options.task, self.last_entry, reason, message, self.now)
        };
        self.commit.items.push((step, Some(item)));
    }

    /// Opens an inbox item. An item for a programming error has no deadline, since an automatic abort would undo valid
    /// steps because of a bug.
    pub(super) fn ask(&mut self, index: usize, reason: Reason, message: String, within: Option<f64>) {
        let within = within.or(self.run_options.answer_within).filter(|_| !self.calls[index].is_bug);
        self.open_item(index, reason, message, within.map(|seconds| self.now + seconds));
    }

    pub(super) fn ask_question(&mut self, index: usize, within: Option<f64>) {
        let call = &self.calls[index];
        let early = self.early_answers.get(&call.name).map(|answer| call.check_answer(answer).map(|()| answer.clone()));
        let message = match early {
            Some(Ok(answer)) => return self.record_with(Event::Completed { step: call.name.clone() }, Some(answer)),
            Some(Err(fault)) => truncate_error(format!("the early answer could not be used: {fault}")),
            None => WAITS_FOR_ANSWER.into(),
        };
        self.ask(index, Reason::Question, message, within);
    }

    /// Reports that the code cannot decode the result that it has just been given. If a person gave that result and no
    /// call has begun since, the person is asked again and the request stays open. Otherwise the run is parked.
    pub fn report_undecodable(&mut self, step: &str, error: &str, now: Time) {
        self.now = now;
        let can_ask_again = |index: &usize| {
            self.calls[*index].answer_reason.is_some()
                && self.calls.last().is_some_and(|last| last.first_entry < self.calls[*index].stage_entry)
        };
        match self.by_name.get(step).copied().filter(can_ask_again).zip(self.execution.as_mut()) {
            Some((index, execution)) => {
                execution.add_outstanding_request();
                let within = if let Kind::Question { within, .. } = self.calls[index].kind { within } else { None };
                let reason = self.calls[index].answer_reason.unwrap_or(Reason::Question);
                let what = if let Kind::Event { .. } = self.calls[index].kind { "event" } else { "last answer" };
                self.ask(index, reason, truncate_error(format!("the {what} could not be used: {error}")), within);
                self.process_call(index);
            }
            None => {
                let why =
                    format!("the recorded result of {step:?} does not have the type that its code expects: {error}");
                self.park_for_bug(why, None, now);
            }
        }
    }

    /// Decides an item whose deadline has passed, or else returns the deadline.
    pub(super) fn expire_item(&mut self, index: usize, deadline: Option<Time>) -> Option<Time> {
        if deadline? > self.now {
            return deadline;
        }
        let call = &self.calls[index];
        let choice = if call.undoes.is_some() { Choice::Skip } else { Choice::Abort };
        match call.kind {
            Kind::Question { .. } => self.record(Event::Unanswered { step: call.name.clone() }),
            _ => self.apply_choice(index, choice, None, Attribution::automatic("deadline")),
        }
        None
    }

    /// Applies a command. A refused command changes nothing, although timers that are due still fire.
    pub fn command(&mut self, command: Command, now: Time) -> Result<(), Error> {
        self.now = now;
        let is_in_time = matches!(command, Command::Answer(Answer { in_time: true, .. }));
        if let Command::Send(event) = &command {
            self.now = event.sent_at.min(now);
        }
        if !is_in_time {
            self.fire_due_timers();
        }
        match command {
            _ if self.is_duplicate(&command) => Ok(()),
            Command::Retry(attribution) if self.state.is_final() => self.retry_ended_run(attribution),
            Command::ChildEnded { step, outcome } => {
                self.child_ended(step, outcome);
                Ok(())
            }
            _ if self.state.is_final() => conflict(format!("the run {:?} has ended as {}", self.id, self.state)),
            Command::Answer(answer) => self.answer(answer),
            Command::Send(event) => self.receive(event),
            Command::Retry(attribution) => self.retry_items(attribution),
            Command::Cancel(attribution) => {
                let error = format!("cancelled by {}", attribution.describe());
                self.begin_closing(State::Cancelled, Some(error), Some(attribution), None);
                Ok(())
            }
        }?;
        self.make_progress();
        Ok(())
    }

    fn fire_due_timers(&mut self) {
        if !self.is_resumed() {
            self.process_all_calls();
        }
        self.tick(self.now);
    }

    /// Like [`command`](Run::command), for a sender that is no longer waiting. A refusal is recorded in the audit trail
    /// and returned.
    pub fn deliver(&mut self, command: Command, now: Time) -> Option<String> {
        let why = self.command(command, now).err()?.to_string();
        self.record(Event::Ignored { why: why.clone() });
        Some(why)
    }

    fn child_ended(&mut self, step: Name, outcome: Outcome) {
        let awaited = |index: &usize| matches!(self.calls[*index].stage, Stage::AwaitingChild { .. });
        let Some(index) = self.by_name.get(&step).copied().filter(awaited) else { return };
        match outcome {
            Outcome::Done(result) => self.record_with(Event::Completed { step }, Some(result)),
            Outcome::Failed(error) => self.record(Event::Failed { step, error }),
            Outcome::Unanswered => self.record(Event::Unanswered { step }),
        }
        self.process_call(index);
    }

    fn open_items(&self) -> impl Iterator<Item = OpenItem> {
        let calls = (0..self.calls.len()).filter_map(|index| self.item_of(index));
        self.parking.iter().map(|parking| (None, parking.entry, Reason::Parked)).chain(calls)
    }

    pub(super) fn item_of(&self, index: usize) -> Option<OpenItem> {
        let Stage::Asking { entry, reason, .. } = self.calls[index].stage else { return None };
        Some((Some(index), entry, reason))
    }

    fn answer(&mut self, Answer { step, entry, choice, value, attribution, .. }: Answer) -> Result<(), Error> {
        if value.is_some() != (choice == Choice::Answer) {
            return Err(Error::invalid("value", "goes with `answer`, and with nothing else"));
        }
        let found = match &step {
            Some(step) if !step.is_empty() => self.by_name.get(step).and_then(|index| self.item_of(*index)),
            Some(_) => self.open_items().find(|(index, ..)| index.is_none()),
            None if entry.is_none() && self.open_items().nth(1).is_some() => {
                return conflict(format!("the run {:?} has several items, so the step has to be named", self.id));
            }
            None => self.open_items().find(|item| entry.is_none_or(|entry| entry == item.1)),
        };
        let Some((index, _, reason)) = found.filter(|item| entry.is_none_or(|entry| entry == item.1)) else {
            return self.answer_early(step.filter(|_| entry.is_none()), choice, value, attribution);
        };
        let call = index.map(|index| &self.calls[index]);
        if let Some((call, answer)) = call.zip(as_answer(choice, value.clone())) {
            call.check_answer(&answer).map_err(|fault| Error::invalid("value", truncate_error(fault)))?;
        }
        let takes_boolean = reason == Reason::UndoApproval
            || call.and_then(|call| call.kind.answer_schema()).is_some_and(AnswerSchema::is_boolean);
        let choice = match value.as_ref().map(Json::as_str) {
            Some("true") if takes_boolean => Choice::Approve,
            Some("false") if takes_boolean => Choice::Reject,
            _ => choice,
        };
        let choices = call.map(|call| call.choices(reason)).or(self.parking.as_ref().map(Parking::choices));
        let choices = choices.unwrap_or_default();
        if !choices.contains(&choice) {
            let choices = choices.iter().map(Choice::to_string).collect::<Vec<_>>().join(", ");
            return conflict(format!("this item is `{reason}`, and takes one of: {choices}"));
        }
        match index {
            Some(index) => {
                self.apply_choice(index, choice, value, attribution);
                self.process_call(index);
            }
            None => self.decide_parking(choice, attribution),
        }
        Ok(())
    }

    fn answer_early(
        &mut self,
        step: Option<Name>,
        choice: Choice,
        value: Option<Json>,
        attribution: Attribution,
    ) -> Result<(), Error> {
        let may_be_asked = |step: &Name| {
            let call = self.by_name.get(step).map(|index| &self.calls[*index]);
            !step.is_empty()
                && !step.ends_with(super::replay::UNDO_SUFFIX)
                && call.is_none_or(|call| {
                    matches!(call.kind, Kind::Question { .. }) && !matches!(call.stage, Stage::Finished(_))
                })
        };
        match step.clone().filter(may_be_asked).zip(as_answer(choice, value)).filter(|_| self.closing.is_none()) {
            Some((step, _)) if self.early_answers.contains_key(&step) => {
                conflict(format!("{step:?} has been answered already"))
            }
            Some(_) if self.early_answers.len() >= MAX_EARLY_ANSWERS => {
                conflict(format!("a run keeps at most {MAX_EARLY_ANSWERS} early answers"))
            }
            Some((step, answer)) => {
                self.record_with(Event::Answered { step, choice, attribution }, Some(answer));
                Ok(())
            }
            None => {
                let which = step.map_or(String::new(), |step| format!(" for the step {step:?}"));
                let id = &self.id;
                conflict(format!("the run {id:?} has no such item open{which}; it may have been answered already"))
            }
        }
    }

    fn apply_choice(&mut self, index: usize, choice: Choice, value: Option<Json>, attribution: Attribution) {
        let Some((_, _, reason)) = self.item_of(index) else { return };
        let step = self.calls[index].name.clone();
        self.record(Event::Answered { step: step.clone(), choice, attribution: attribution.clone() });
        match (reason, choice) {
            (_, Choice::Retry) | (Reason::UndoApproval, Choice::Approve) => {}
            (Reason::UndoApproval, _) | (_, Choice::Skip) => self.record(Event::Withdrawn { step }),
            (_, Choice::Abort) => {
                let cause =
                    self.calls[index].last_failure.as_ref().map_or(String::new(), |(_, error)| format!(": {error}"));
                let error = format!("aborted at {step:?} by {}{cause}", attribution.describe());
                self.record(Event::Withdrawn { step });
                self.begin_closing(State::Failed, Some(error), Some(attribution), None);
            }
            _ => self.record_with(Event::Completed { step }, as_answer(choice, value)),
        }
    }

    fn failed_items(&self) -> Vec<OpenItem> {
        let has_failed = |reason| matches!(reason, Reason::Failed | Reason::UndoFailed | Reason::Parked);
        self.open_items().filter(|(.., reason)| has_failed(*reason)).collect()
    }

    /// `Err` says why a retry would be refused.
    pub(crate) fn check_retry(&self, by_parent: bool) -> Result<(), Error> {
        let id = &self.id;
        if !self.state.is_final() {
            let hint = if self.stage_counts.asking > 0 { "; its items have to be answered one by one" } else { "" };
            return match self.failed_items().is_empty() {
                true => conflict(format!("nothing in the run {id:?} has failed{hint}")),
                false => Ok(()),
            };
        }
        let is_done = |call: &Call| matches!(call.stage, Stage::Finished(Outcome::Done(_)));
        let attempted_calls = self.calls.iter().filter(|call| is_done(call) || call.maybe_applied_since.is_some());
        let undos = attempted_calls.filter_map(|undo| Some((&self.calls[undo.undoes?].name, is_done(undo))));
        let undone = undos.max_by_key(|(_, has_completed)| *has_completed);
        match (undone, self.run_options.parent.as_ref().filter(|_| !by_parent)) {
            _ if self.state == State::Completed => conflict(format!("the run {id:?} has completed")),
            (Some((step, true)), _) => {
                conflict(format!("the step {step:?} of the run {id:?} has been undone; start a run with a new id"))
            }
            (Some((step, false)), _) => conflict(format!(
                "the undo of {step:?} in the run {id:?} failed and was given up, so it is not known whether that step \
                 still stands; check, and start a run with a new id"
            )),
            (None, Some(parent)) => conflict(format!("the run {id:?} is a child; retry {:?}", parent.run)),
            (None, None) => Ok(()),
        }
    }

    fn retry_items(&mut self, attribution: Attribution) -> Result<(), Error> {
        self.check_retry(false)?;
        for (index, ..) in self.failed_items() {
            match index {
                Some(index) => {
                    self.apply_choice(index, Choice::Retry, None, attribution.clone());
                    self.process_call(index);
                }
                None => self.decide_parking(Choice::Retry, attribution.clone()),
            }
        }
        Ok(())
    }

    fn retry_ended_run(&mut self, attribution: Attribution) -> Result<(), Error> {
        self.check_retry(&*attribution.by == Attribution::PARENT)?;
        // The parent's retry may be delivered twice. Its `why` identifies it, so a duplicate does not reopen the run.
        if self.run_options.parent.is_some()
            && attribution.why.is_some()
            && self.reopened_by.as_ref() == Some(&attribution)
        {
            return conflict(self.error().unwrap_or_default());
        }
        self.record(Event::Reopened(attribution));
        self.record(Event::Entered { state: State::Running });
        Ok(())
    }
}

fn as_answer(choice: Choice, value: Option<Json>) -> Option<Json> {
    match choice {
        Choice::Approve | Choice::Reject => Some((choice == Choice::Approve).into()),
        _ => value,
    }
}

impl Attribution {
    const PARENT: &str = "its parent";

    pub fn of_parent() -> Attribution {
        Attribution::automatic(Attribution::PARENT)
    }

    pub(crate) fn describe(&self) -> String {
        self.why.as_ref().map_or(self.by.to_string(), |why| format!("{} ({why})", self.by))
    }
}
