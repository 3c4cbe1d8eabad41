//! Matches what the task's code asks for against the journal, by name.

use std::collections::{BTreeMap, HashMap, HashSet};

use tidegate_policy::Time;

use super::commands::WAITS_FOR_ANSWER;
use super::{Action, Call, Run, RunMessage, Stage, format_names, truncate_error};
use crate::call::MAX_RUN_ID_BYTES;
use crate::delta::diff;
use crate::{
    Delta, Effect, Error, Event, Json, Kind, Name, Outcome, Parent, ParkCause, Reason, Request, RunOptions, State,
};

pub(super) const UNDO_SUFFIX: &str = ":undo";
const MAX_CALLS: usize = 100_000;

/// The state of one execution of the task's code, which starts by replaying the journal.
#[derive(Default)]
pub(super) struct ExecutionState {
    /// Finished calls whose outcomes the code is still waiting for. Maps the outcome's journal entry number to the
    /// call's index.
    undelivered: BTreeMap<u64, usize>,
    /// The index of the first call that the code has not requested yet.
    first_unrequested: usize,
    /// The code has been edited, so outcomes are delivered without regard to the journal's order.
    unordered: bool,
    unreplayed_effects: usize,
    /// New requests that are held until all recorded side effects have been replayed. The task's `result` is also held
    /// until then.
    held: Vec<Request>,
    held_names: HashSet<Name>,
    /// For each step function with no side effect, its latest input. The next input is recorded as a delta against it.
    last_inputs: HashMap<Name, Json>,
    result: Option<Result<Json, String>>,
    /// Calls that were withdrawn because nothing waited for them, and that the code has requested again. They are
    /// restarted only once the code blocks, since it may abandon them again at once.
    to_revive: Vec<usize>,
    /// How many requests the code is waiting for.
    outstanding: usize,
    /// The code is blocked until it gets another outcome.
    blocked: bool,
    withdrew_removed_calls: bool,
    /// How many times outcomes were delivered to the code. When the run asks the host whether the code is blocked, the
    /// host sends this count back, so that a report from before the latest delivery is ignored.
    delivery_count: u64,
}

impl ExecutionState {
    pub fn is_waiting(&self) -> bool {
        self.blocked && self.has_requests_or_result()
    }

    fn has_requests_or_result(&self) -> bool {
        self.outstanding > 0 || self.result.is_some()
    }

    pub fn add_outstanding_request(&mut self) {
        (self.outstanding, self.blocked) = (self.outstanding + 1, false);
    }

    pub fn note_outcome(&mut self, index: usize, call: &Call) {
        if call.requested && !call.abandoned && call.undoes.is_none() {
            self.undelivered.insert(call.stage_entry, index);
        }
    }
}

impl Call {
    /// Whether this is a side effect that has begun, and that the replaying code has yet to request.
    fn awaits_replay(&self) -> bool {
        let is_child = matches!(self.kind, Kind::Child(_));
        let has_begun = self.attempts > 0 || self.maybe_applied_since.is_some() || is_child;
        self.kind.has_effect() && has_begun && !self.requested && !self.mismatch_allowed
    }

    fn difference_from(&self, request: &Request) -> Option<String> {
        let (recorded, wanted) = (self.kind.describe(), request.kind.describe());
        if let (Some(old), Some(new), Stage::Finished(Outcome::Done(answer))) =
            (self.kind.answer_schema(), request.kind.answer_schema(), &self.stage)
            && old != new
            && let Err(fault) = new.check(answer)
        {
            return Some(format!("has an answer that no longer fits: {fault}"));
        }
        match recorded == wanted {
            true => (self.digest != request.input.digest()).then(|| "now has another input".into()),
            false => Some(format!("was {recorded}, and is now {wanted}")),
        }
    }

    /// Whether edited code may redefine the step, because nothing depends on the old definition. For a step with an
    /// effect, a person has to agree.
    fn can_become(&self, kind: &Kind) -> bool {
        let (Kind::Step(old), Kind::Step(new)) = (&self.kind, kind) else { return false };
        let is_harmless =
            old.effect.max(new.effect) == Effect::None || (self.mismatch_allowed && self.maybe_applied_since.is_none());
        is_harmless && !matches!(self.stage, Stage::Finished(_) | Stage::Attempting { .. })
    }

    /// Whether edited code expects another type of answer to a question that is still unanswered.
    fn changes_answer_type(&self, kind: &Kind) -> bool {
        self.kind.answer_schema().zip(kind.answer_schema()).is_some_and(|(old, new)| old != new)
            && !matches!(self.stage, Stage::Finished(_))
    }

    /// The recorded input, if it can be recovered. `base` is what its delta was made against.
    fn recorded_input(&self, base: Option<&Json>) -> Option<Json> {
        let restored = || Json::parse(self.delta.as_ref()?.apply(base?.as_str())?).ok();
        self.input.clone().or_else(restored).filter(|input| input.digest() == self.digest)
    }

    /// Whether edited code gives the unfinished step a riskier `Effect` than the journal has recorded.
    fn is_riskier_as(&self, kind: &Kind) -> bool {
        matches!((&self.kind, kind), (Kind::Step(old), Kind::Step(new)) if new.effect > old.effect)
            && !matches!(self.stage, Stage::Finished(_))
    }
}

/// Explains why the run is parked when its code skips a step with a side effect that the journal has recorded.
fn skipped_steps_cause(calls: &[Call], execution: &ExecutionState) -> ParkCause {
    let next = execution.held.iter().find(|held| held.kind.has_effect());
    let skipped: Vec<&Call> = calls.iter().filter(|call| call.awaits_replay()).collect();
    let steps: Vec<Name> = skipped.iter().map(|call| call.name.clone()).collect();
    let (next_action, current): (String, String) = match (&execution.result, next) {
        (Some(Err(error)), _) => (format!("fails with {}", truncate_error(error.clone())), "a failure".into()),
        (_, Some(next)) => {
            (format!("goes on to {:?}", next.step), format!("{:?}, {}", next.step, next.kind.describe()))
        }
        _ => ("ends".into(), "the end".into()),
    };
    let renamed = next.and_then(|next| {
        let old = skipped.iter().find(|call| call.kind.function() == next.kind.function())?;
        let (new, function) = (&next.step, old.kind.describe());
        Some(format!("{new:?} will run {function} again, which has already run as {:?}.", old.name))
    });
    let any_renamed = format!("Each of these happens again if the code has renamed it: {}.", format_names(&steps));
    let warning = match (&execution.result, renamed) {
        (Some(Err(_)), _) => Some("The run will fail, and its steps that have an undo will be undone.".into()),
        (_, Some(renamed)) if steps.len() == 1 => Some(renamed),
        (_, Some(renamed)) => Some(format!("{renamed} {any_renamed}")),
        (_, None) => next.map(|_| any_renamed),
    };
    let recorded = skipped.first().map(|call| format!("{:?}, {}", call.name, call.kind.describe()));
    ParkCause {
        message: format!("its code passes over the recorded steps {} and {next_action}", format_names(&steps)),
        diff: recorded.map(|recorded| format!("- {recorded}\n+ {current}")),
        steps,
        traceback: None,
        warning,
    }
}

impl Run {
    pub(super) fn start_execution(&mut self) {
        let unreplayed_effects = self.calls.iter().filter(|call| call.awaits_replay()).count();
        self.execution = Some(ExecutionState { unreplayed_effects, ..ExecutionState::default() });
        self.actions.push(Action::Start(self.input.clone()));
    }

    pub(super) fn drop_execution(&mut self) {
        if self.execution.take().is_some() {
            self.actions.push(Action::Drop);
        }
    }

    pub(super) fn child_id(&self, step: &str) -> Name {
        format!("{}/{step}", self.id).into()
    }

    fn check_request(&self, request: &Request, execution: &ExecutionState) -> Result<(), Error> {
        let (step, known) = (&request.step, self.by_name.get(&request.step));
        if step.ends_with(UNDO_SUFFIX) {
            Err(Error::invalid("name", format!("must not end in {UNDO_SUFFIX:?}")))
        } else if known.is_some_and(|index| self.calls[*index].requested) || execution.held_names.contains(step) {
            Err(Error::invalid("name", format!("this run has a step {step:?} already; each needs a name of its own")))
        } else if known.is_none() && self.calls.len() + execution.held.len() >= MAX_CALLS {
            Err(Error::invalid("name", format!("a run has at most {MAX_CALLS} steps; use child tasks or a batch")))
        } else if request.undo.is_some() && !request.kind.has_effect() {
            Err(Error::invalid("undo", "is for a step that has an effect"))
        } else if matches!(request.kind, Kind::Child(_)) && self.child_id(step).len() > MAX_RUN_ID_BYTES {
            Err(Error::invalid("name", format!("would make the child's id longer than {MAX_RUN_ID_BYTES} bytes")))
        } else {
            Ok(())
        }
    }

    /// Takes a request from the code. Its outcome comes as an [`Action::Resolve`], unless the code is dropped first.
    pub fn request(&mut self, request: Request, now: Time) -> Result<(), Error> {
        self.now = now;
        self.execution.as_ref().map_or(Ok(()), |execution| self.check_request(&request, execution))?;
        let Some(execution) = &mut self.execution else { return Ok(()) };
        execution.add_outstanding_request();
        match self.by_name.get(&request.step) {
            Some(&index) => self.replay_call(index, request),
            None if self.parking.is_some() || (request.kind.has_effect() && execution.unreplayed_effects > 0) => {
                execution.held_names.insert(request.step.clone());
                execution.held.push(request);
            }
            None => self.record_new_call(request),
        }
        self.make_progress();
        Ok(())
    }

    /// For a step with no effect, returns the input to compute its delta against, and saves `input` for the function's
    /// next call.
    fn swap_delta_base(&mut self, kind: &Kind, input: &Json) -> Option<Json> {
        let function = kind.function().filter(|_| !kind.has_effect())?;
        let previous = self.execution.as_mut()?.last_inputs.insert(function.clone(), input.clone());
        Some(previous.unwrap_or_else(|| self.input.clone()))
    }

    fn replay_call(&mut self, index: usize, request: Request) {
        let base = self.swap_delta_base(&request.kind, &request.input);
        let (call, step) = (&self.calls[index], request.step.clone());
        let awaited_replay = call.awaits_replay();
        let amends = match call.difference_from(&request) {
            Some(difference) if !call.mismatch_allowed && !call.can_become(&request.kind) => {
                let has_other_input = call.digest != request.input.digest();
                let recorded = call.recorded_input(base.as_ref());
                let diff = has_other_input.then(|| diff(recorded.as_ref().map(Json::as_str), request.input.as_str()));
                let message =
                    truncate_error(format!("its code contradicts its journal: the step {step:?} {difference}"));
                self.drop_execution();
                return self.park(ParkCause { message, steps: vec![step], diff, ..ParkCause::default() });
            }
            Some(_) => call.can_become(&request.kind),
            None => call.is_riskier_as(&request.kind) || call.changes_answer_type(&request.kind),
        };
        if amends {
            let stored = base.is_none().then(|| request.input.clone());
            let (kind, digest) = (request.kind.clone(), request.input.digest());
            self.record_with(Event::Amended { step, kind, digest }, stored);
            if let Stage::Asking { reason: Reason::Question, deadline, .. } = self.calls[index].stage {
                self.open_item(index, Reason::Question, WAITS_FOR_ANSWER.into(), deadline);
            }
        }
        let (call, Some(execution)) = (&mut self.calls[index], &mut self.execution) else { return };
        execution.unreplayed_effects -= usize::from(awaited_replay);
        (call.requested, call.delta) = (true, None);
        if let (Kind::Step(recorded), Kind::Step(options)) = (&mut call.kind, request.kind)
            && !matches!(call.stage, Stage::Finished(_))
        {
            // Retries and timeouts follow the new code. The recorded effect stays, since an attempt may have run.
            if recorded.effect == options.effect && recorded.function == options.function {
                *recorded = options;
            }
            call.input.get_or_insert(request.input);
        }
        match call.stage {
            Stage::Finished(_) => {
                call.release_input();
                execution.note_outcome(index, call);
            }
            Stage::Withdrawn => execution.to_revive.push(index),
            _ => self.process_call(index),
        }
    }

    fn record_new_call(&mut self, Request { step, kind, input, undo }: Request) {
        let stored = (kind.has_effect() || matches!(kind, Kind::Question { .. })).then(|| input.clone());
        let delta = self.swap_delta_base(&kind, &input).and_then(|base| Delta::between(base.as_str(), input.as_str()));
        let index = self.calls.len();
        self.record_with(Event::Called { step, kind, digest: input.digest(), undo, delta }, stored);
        let call = &mut self.calls[index];
        (call.input, call.delta, call.requested) = (Some(input), None, true);
        self.start_if_child(index, None);
        self.process_call(index);
    }

    fn start_if_child(&mut self, index: usize, retry_entry: Option<u64>) {
        let Call { kind: Kind::Child(run_options), name, input, .. } = &self.calls[index] else { return };
        let run_options = RunOptions {
            parent: Some(Parent { run: self.id.clone(), step: name.clone() }),
            agent: self.run_options.agent.clone(),
            profile: self.run_options.profile.clone(),
            ..(**run_options).clone()
        };
        let (id, input) = (self.child_id(name), input.clone().unwrap_or_default());
        self.commit.messages.push(RunMessage::Start { id, run_options, input, retry_entry });
    }

    /// Reports that the code has stopped waiting for a request before it got the outcome.
    pub fn abandon(&mut self, step: &str, now: Time) {
        self.now = now;
        let Some(execution) = &mut self.execution else { return };
        if execution.held_names.remove(step) {
            execution.held.retain(|request| &*request.step != step);
        } else if let Some(&index) = self.by_name.get(step) {
            let call = &mut self.calls[index];
            let is_undelivered =
                !matches!(call.stage, Stage::Finished(_)) || execution.undelivered.remove(&call.stage_entry).is_some();
            if !call.requested || std::mem::replace(&mut call.abandoned, true) {
                return;
            }
            self.return_unseen_event(index);
            if !is_undelivered {
                return self.make_progress();
            }
            self.process_call(index);
        } else {
            return;
        }
        if let Some(execution) = &mut self.execution {
            execution.outstanding -= 1;
            execution.blocked = false;
        }
        self.make_progress();
    }

    /// Reports that the code has returned or raised.
    pub fn finish(&mut self, result: Result<Json, String>, now: Time) {
        self.now = now;
        if let Some(execution) = &mut self.execution {
            execution.result = Some(result);
            execution.blocked = false;
        }
        self.make_progress();
    }

    /// `Some` if the run needs to know whether its code is blocked. The host then runs the code until it blocks, and
    /// passes this value to [`report_blocked`](Run::report_blocked).
    pub fn needed_probe_token(&self) -> Option<u64> {
        let execution = self.execution.as_ref().filter(|execution| !execution.blocked)?;
        let is_stuck = !execution.undelivered.is_empty() || (!execution.to_revive.is_empty() && self.parking.is_none());
        let may_be_idle = !self.has_running_attempts() && execution.has_requests_or_result();
        (is_stuck || may_be_idle).then_some(execution.delivery_count)
    }

    /// The value to pass to [`report_blocked`](Run::report_blocked), whether or not the run needs that report.
    pub fn delivery_count(&self) -> Option<u64> {
        self.execution.as_ref().map(|execution| execution.delivery_count)
    }

    pub fn code_has_requests_or_result(&self) -> bool {
        self.execution.as_ref().is_some_and(ExecutionState::has_requests_or_result)
    }

    pub fn report_blocked(&mut self, probe_token: u64, now: Time) {
        self.now = now;
        let is_current = self.delivery_count() == Some(probe_token);
        let Some(execution) = self.execution.as_mut().filter(|_| is_current) else { return };
        if !execution.undelivered.is_empty() {
            execution.unordered = true;
        } else if self.parking.is_none() && !execution.to_revive.is_empty() {
            execution.delivery_count += 1;
            std::mem::take(&mut execution.to_revive).into_iter().for_each(|index| self.revive(index));
        } else if self.in_flight.is_empty() {
            execution.blocked = true;
            self.handle_removed_steps();
        }
        self.make_progress();
    }

    fn revive(&mut self, index: usize) {
        if !self.calls[index].abandoned {
            self.record(Event::Revived { step: self.calls[index].name.clone() });
            self.start_if_child(index, Some(self.last_entry));
            self.process_call(index);
        }
    }

    /// Called when the code is blocked. Treats recorded steps that it never requested as removed from the code.
    fn handle_removed_steps(&mut self) {
        let Some(execution) = &mut self.execution else { return };
        let has_moved_on = execution.held.iter().any(|held| held.kind.has_effect()) || execution.result.is_some();
        if execution.unreplayed_effects > 0 && has_moved_on {
            let cause = skipped_steps_cause(&self.calls, execution);
            self.park(cause);
        } else if self.parking.is_none() && !std::mem::replace(&mut execution.withdrew_removed_calls, true) {
            for index in execution.first_unrequested..self.calls.len() {
                let call = &self.calls[index];
                let is_pending =
                    matches!(call.stage, Stage::Due(_) | Stage::Asking { .. } | Stage::AwaitingEvent { .. });
                if is_pending && !call.requested && !call.kind.has_effect() {
                    self.record(Event::Withdrawn { step: call.name.clone() });
                    self.process_call(index);
                }
            }
        }
    }

    pub(super) fn deliver_outcomes(&mut self) {
        let Some(execution) = &mut self.execution else { return };
        while self.calls.get(execution.first_unrequested).is_some_and(|call| call.requested || call.mismatch_allowed) {
            execution.first_unrequested += 1;
        }
        // Hold an outcome back until the code has made every call that preceded it in the journal, so that races have
        // the same winner on replay.
        let first_unrequested = self.calls.get(execution.first_unrequested).filter(|_| !execution.unordered);
        let first_unrequested_entry = first_unrequested.map_or(u64::MAX, |call| call.first_entry);
        let later = execution.undelivered.split_off(&first_unrequested_entry);
        let ready = std::mem::replace(&mut execution.undelivered, later);
        if !ready.is_empty() {
            execution.outstanding -= ready.len();
            execution.delivery_count += 1;
            execution.blocked = false;
        }
        let has_caught_up = execution.unreplayed_effects == 0;
        for index in ready.into_values() {
            let outcome = self.take_outcome(index);
            self.actions.extend(outcome.map(|outcome| Action::Resolve(self.calls[index].name.clone(), outcome)));
        }
        if has_caught_up {
            self.finish_replay();
        }
    }

    fn finish_replay(&mut self) {
        if let Some(parking) = &self.parking {
            let is_requested = |step: &Name| self.by_name.get(step).is_some_and(|index| self.calls[*index].requested);
            let has_progressed = self.execution.as_ref().is_some_and(|execution| {
                execution.result.is_some() || !execution.held.is_empty() || execution.is_waiting()
            });
            if !parking.steps.iter().all(is_requested) || (parking.steps.is_empty() && !has_progressed) {
                return;
            }
            self.record(Event::Unparked);
            self.execution.iter_mut().for_each(|execution| execution.blocked = false);
            self.process_all_calls();
        }
        let Some(execution) = &mut self.execution else { return };
        execution.held_names.clear();
        match (execution.result.take(), std::mem::take(&mut execution.held)) {
            (Some(Ok(result)), _) => self.begin_closing(State::Completed, None, None, Some(result)),
            (Some(Err(error)), _) => self.begin_closing(State::Failed, Some(truncate_error(error)), None, None),
            (None, held) => held.into_iter().for_each(|request| self.record_new_call(request)),
        }
    }
}
