//! Matches what the task's code asks for against the journal, by name.

use std::collections::{BTreeMap, HashMap, HashSet};

use tidegate_policy::Time;

use super::commands::WAITS_FOR_ANSWER;
use super::{Action, Call, Run, RunMessage, Stage, listed, shortened};
use crate::call::MAX_RUN_ID_BYTES;
use crate::delta::diff;
use crate::{
    Delta, Effect, Error, Event, Json, Kind, Name, Outcome, Parent, ParkCause, Reason, Request, RunOptions, State,
};

/// The suffix of an undo's name.
pub(super) const UNDO_SUFFIX: &str = ":undo";
const MAX_CALLS: usize = 100_000;

/// The replay state of the task's code, while that is running.
#[derive(Default)]
pub(super) struct Code {
    /// Calls whose outcomes the code has requested but not yet received, by the entry that recorded each outcome.
    undelivered: BTreeMap<u64, usize>,
    /// The index of the first call that the code has not requested yet.
    frontier: usize,
    /// The code has been edited, so outcomes are delivered without regard to the journal's order.
    unordered: bool,
    unvisited_effects: usize,
    /// New requests that wait, as does the code's result, until all recorded side effects have been replayed.
    held: Vec<Request>,
    held_names: HashSet<Name>,
    /// The latest input of each function with no effect. The next one is recorded as a delta against it.
    last_inputs: HashMap<Name, Json>,
    ending: Option<Result<Json, String>>,
    /// Withdrawn calls that the code has requested again. It may abandon them at once, as it did the first time.
    revivals: Vec<usize>,
    /// How many requests the code is waiting for.
    outstanding: usize,
    /// The code is blocked until it gets another outcome.
    settled: bool,
    swept: bool,
    /// Counts deliveries to the code, so that a stale probe can be recognised.
    given: u64,
}

impl Code {
    pub fn is_waiting(&self) -> bool {
        self.settled && self.awaits_calls()
    }

    fn awaits_calls(&self) -> bool {
        self.outstanding > 0 || self.ending.is_some()
    }

    pub fn expect_again(&mut self) {
        (self.outstanding, self.settled) = (self.outstanding + 1, false);
    }

    pub fn note_outcome(&mut self, index: usize, call: &Call) {
        if call.visited && !call.abandoned && call.undoes.is_none() {
            self.undelivered.insert(call.ended, index);
        }
    }
}

impl Call {
    fn must_be_visited(&self) -> bool {
        let has_begun = self.attempts > 0 || self.unsure_since.is_some() || self.options().is_none();
        self.kind.has_effect() && has_begun && !self.visited && !self.mismatch_allowed
    }

    fn difference_from(&self, request: &Request) -> Option<String> {
        let (recorded, wanted) = (self.kind.describe(), request.kind.describe());
        if let (Some(old), Some(new), Stage::Over(Outcome::Done(answer))) =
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
            old.effect.max(new.effect) == Effect::None || (self.mismatch_allowed && self.unsure_since.is_none());
        is_harmless && !matches!(self.stage, Stage::Over(_) | Stage::Working { .. })
    }

    /// Whether edited code expects another type of answer to a question that is still unanswered.
    fn changes_answer_type(&self, kind: &Kind) -> bool {
        self.kind.answer_schema().zip(kind.answer_schema()).is_some_and(|(old, new)| old != new)
            && !matches!(self.stage, Stage::Over(_))
    }

    /// The recorded input, if it can be recovered. `base` is what its delta was made against.
    fn recorded_input(&self, base: Option<&Json>) -> Option<Json> {
        let restored = || Json::parse(self.delta.as_ref()?.apply(base?.as_str())?).ok();
        self.input.clone().or_else(restored).filter(|input| input.digest() == self.digest)
    }

    /// Whether edited code declares the unfinished step less safe to repeat than the journal does.
    fn is_riskier_as(&self, kind: &Kind) -> bool {
        matches!((&self.kind, kind), (Kind::Step(old), Kind::Step(new)) if new.effect > old.effect)
            && !matches!(self.stage, Stage::Over(_))
    }
}

/// The cause of parking for code that has moved on without requesting every recorded side effect.
fn skipped_steps_cause(calls: &[Call], code: &Code) -> ParkCause {
    let next = code.held.iter().find(|held| held.kind.has_effect());
    let passed: Vec<&Call> = calls.iter().filter(|call| call.must_be_visited()).collect();
    let steps: Vec<Name> = passed.iter().map(|call| call.name.clone()).collect();
    let (does, now): (String, String) = match (&code.ending, next) {
        (Some(Err(error)), _) => (format!("fails with {}", shortened(error.clone())), "a failure".into()),
        (_, Some(next)) => {
            (format!("goes on to {:?}", next.step), format!("{:?}, {}", next.step, next.kind.describe()))
        }
        _ => ("ends".into(), "the end".into()),
    };
    let renamed = next.and_then(|next| {
        let old = passed.iter().find(|call| call.kind.function() == next.kind.function())?;
        let (new, function) = (&next.step, old.kind.describe());
        Some(format!("{new:?} will run {function} again, which has already run as {:?}.", old.name))
    });
    let any_renamed = format!("Each of these happens again if the code has renamed it: {}.", listed(&steps));
    let warning = match (&code.ending, renamed) {
        (Some(Err(_)), _) => Some("The run will fail, and its steps that have an undo will be undone.".into()),
        (_, Some(renamed)) if steps.len() == 1 => Some(renamed),
        (_, Some(renamed)) => Some(format!("{renamed} {any_renamed}")),
        (_, None) => next.map(|_| any_renamed),
    };
    let recorded = passed.first().map(|call| format!("{:?}, {}", call.name, call.kind.describe()));
    ParkCause {
        message: format!("its code passes over the recorded steps {} and {does}", listed(&steps)),
        diff: recorded.map(|recorded| format!("- {recorded}\n+ {now}")),
        steps,
        traceback: None,
        warning,
    }
}

impl Run {
    pub(super) fn start_code(&mut self) {
        let unvisited_effects = self.calls.iter().filter(|call| call.must_be_visited()).count();
        self.code = Some(Code { unvisited_effects, ..Code::default() });
        self.actions.push(Action::Start(self.input.clone()));
    }

    pub(super) fn drop_code(&mut self) {
        if self.code.take().is_some() {
            self.actions.push(Action::Drop);
        }
    }

    pub(super) fn child_id(&self, step: &str) -> Name {
        format!("{}/{step}", self.id).into()
    }

    fn check(&self, request: &Request, code: &Code) -> Result<(), Error> {
        let (step, known) = (&request.step, self.by_name.get(&request.step));
        if step.ends_with(UNDO_SUFFIX) {
            Err(Error::invalid("name", format!("must not end in {UNDO_SUFFIX:?}")))
        } else if known.is_some_and(|index| self.calls[*index].visited) || code.held_names.contains(step) {
            Err(Error::invalid("name", format!("this run has a step {step:?} already; each needs a name of its own")))
        } else if known.is_none() && self.calls.len() + code.held.len() >= MAX_CALLS {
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
        self.code.as_ref().map_or(Ok(()), |code| self.check(&request, code))?;
        let Some(code) = &mut self.code else { return Ok(()) };
        code.expect_again();
        match self.by_name.get(&request.step) {
            Some(&index) => self.revisit(index, request),
            None if self.parking.is_some() || (request.kind.has_effect() && code.unvisited_effects > 0) => {
                code.held_names.insert(request.step.clone());
                code.held.push(request);
            }
            None => self.admit(request),
        }
        self.proceed();
        Ok(())
    }

    /// For a step with no effect, returns the base of its input's delta, and makes `input` the next base.
    fn replace_base(&mut self, kind: &Kind, input: &Json) -> Option<Json> {
        let function = kind.function().filter(|_| !kind.has_effect())?;
        let previous = self.code.as_mut()?.last_inputs.insert(function.clone(), input.clone());
        Some(previous.unwrap_or_else(|| self.input.clone()))
    }

    fn revisit(&mut self, index: usize, request: Request) {
        let base = self.replace_base(&request.kind, &request.input);
        let (call, step) = (&self.calls[index], request.step.clone());
        let was_awaited = call.must_be_visited();
        let amends = match call.difference_from(&request) {
            Some(difference) if !call.mismatch_allowed && !call.can_become(&request.kind) => {
                let has_other_input = call.digest != request.input.digest();
                let recorded = call.recorded_input(base.as_ref());
                let diff = has_other_input.then(|| diff(recorded.as_ref().map(Json::as_str), request.input.as_str()));
                let message = shortened(format!("its code contradicts its journal: the step {step:?} {difference}"));
                self.drop_code();
                return self.park(ParkCause { message, steps: vec![step], diff, ..ParkCause::default() });
            }
            Some(_) => call.can_become(&request.kind),
            None => call.is_riskier_as(&request.kind) || call.changes_answer_type(&request.kind),
        };
        if amends {
            let stored = base.is_none().then(|| request.input.clone());
            self.record_with(
                Event::Amended { step, kind: request.kind.clone(), digest: request.input.digest() },
                stored,
            );
            if let Stage::Asking { reason: Reason::Question, deadline, .. } = self.calls[index].stage {
                self.open_item(index, Reason::Question, WAITS_FOR_ANSWER.into(), deadline);
            }
        }
        let (call, Some(code)) = (&mut self.calls[index], &mut self.code) else { return };
        code.unvisited_effects -= usize::from(was_awaited);
        (call.visited, call.delta) = (true, None);
        if let (Kind::Step(recorded), Kind::Step(options)) = (&mut call.kind, request.kind)
            && !matches!(call.stage, Stage::Over(_))
        {
            // Retries and timeouts follow the new code. The recorded effect stays, since an attempt may have run.
            if recorded.effect == options.effect && recorded.function == options.function {
                *recorded = options;
            }
            call.input.get_or_insert(request.input);
        }
        match call.stage {
            Stage::Over(_) => {
                call.release_input();
                code.note_outcome(index, call);
            }
            Stage::Withdrawn => code.revivals.push(index),
            _ => self.review(index),
        }
    }

    fn admit(&mut self, Request { step, kind, input, undo }: Request) {
        let stored = (kind.has_effect() || matches!(kind, Kind::Question { .. })).then(|| input.clone());
        let delta = self.replace_base(&kind, &input).and_then(|base| Delta::between(base.as_str(), input.as_str()));
        let index = self.calls.len();
        self.record_with(Event::Called { step, kind, digest: input.digest(), undo, delta }, stored);
        let call = &mut self.calls[index];
        (call.input, call.delta, call.visited) = (Some(input), None, true);
        self.send_child(index, None);
        self.review(index);
    }

    fn send_child(&mut self, index: usize, again: Option<u64>) {
        let Call { kind: Kind::Child(origin), name, input, .. } = &self.calls[index] else { return };
        let origin = RunOptions {
            parent: Some(Parent { run: self.id.clone(), step: name.clone() }),
            agent: self.origin.agent.clone(),
            profile: self.origin.profile.clone(),
            ..(**origin).clone()
        };
        self.commit.messages.push(RunMessage::Start {
            id: self.child_id(name),
            origin,
            again,
            input: input.clone().unwrap_or_default(),
        });
    }

    /// Reports that the code has stopped waiting for a request before it got the outcome.
    pub fn abandon(&mut self, step: &str, now: Time) {
        self.now = now;
        let Some(code) = &mut self.code else { return };
        if code.held_names.remove(step) {
            code.held.retain(|request| &*request.step != step);
        } else if let Some(&index) = self.by_name.get(step) {
            let call = &mut self.calls[index];
            let is_undelivered =
                !matches!(call.stage, Stage::Over(_)) || code.undelivered.remove(&call.ended).is_some();
            if !is_undelivered || !call.visited || std::mem::replace(&mut call.abandoned, true) {
                return;
            }
            self.review(index);
        } else {
            return;
        }
        self.code.iter_mut().for_each(|code| (code.outstanding, code.settled) = (code.outstanding - 1, false));
        self.proceed();
    }

    /// Reports that the code has returned or raised.
    pub fn finish(&mut self, result: Result<Json, String>, now: Time) {
        self.now = now;
        self.code.iter_mut().for_each(|code| (code.ending, code.settled) = (Some(result.clone()), false));
        self.proceed();
    }

    /// `Some` if the run needs to know whether its code is blocked. The host then runs the code until it blocks, and
    /// passes this value to [`settle`](Run::settle).
    pub fn probe(&self) -> Option<u64> {
        let code = self.code.as_ref().filter(|code| !code.settled)?;
        let is_stuck = !code.undelivered.is_empty() || (!code.revivals.is_empty() && self.parking.is_none());
        (is_stuck || (!self.is_working() && code.awaits_calls())).then_some(code.given)
    }

    /// The value to pass to [`settle`](Run::settle), even when [`probe`](Run::probe) does not ask for it.
    pub fn given(&self) -> Option<u64> {
        self.code.as_ref().map(|code| code.given)
    }

    pub fn code_awaits_calls(&self) -> bool {
        self.code.as_ref().is_some_and(Code::awaits_calls)
    }

    pub fn settle(&mut self, probe: u64, now: Time) {
        self.now = now;
        let Some(code) = self.code.as_mut().filter(|code| code.given == probe) else { return };
        if !code.undelivered.is_empty() {
            code.unordered = true;
        } else if self.parking.is_none() && !code.revivals.is_empty() {
            code.given += 1;
            std::mem::take(&mut code.revivals).into_iter().for_each(|index| self.revive(index));
        } else if self.working.is_empty() {
            code.settled = true;
            self.handle_removed_steps();
        }
        self.proceed();
    }

    fn revive(&mut self, index: usize) {
        if !self.calls[index].abandoned {
            self.record(Event::Revived { step: self.calls[index].name.clone() });
            self.send_child(index, Some(self.entries));
            self.review(index);
        }
    }

    /// Replay is idle. Recorded steps that it never requested were removed from the code.
    fn handle_removed_steps(&mut self) {
        let Some(code) = &mut self.code else { return };
        if code.unvisited_effects > 0 && (code.held.iter().any(|held| held.kind.has_effect()) || code.ending.is_some())
        {
            let cause = skipped_steps_cause(&self.calls, code);
            self.park(cause);
        } else if self.parking.is_none() && !std::mem::replace(&mut code.swept, true) {
            for index in code.frontier..self.calls.len() {
                let call = &self.calls[index];
                let is_pending = matches!(call.stage, Stage::Due(_) | Stage::Asking { .. });
                if is_pending && !call.visited && !call.kind.has_effect() {
                    self.record(Event::Withdrawn { step: call.name.clone() });
                    self.review(index);
                }
            }
        }
    }

    pub(super) fn deliver_outcomes(&mut self) {
        let Some(code) = &mut self.code else { return };
        while self.calls.get(code.frontier).is_some_and(|call| call.visited || call.mismatch_allowed) {
            code.frontier += 1;
        }
        // Hold an outcome back until the code has made every call that preceded it in the journal, so that races have
        // the same winner on replay.
        let unvisited_from =
            self.calls.get(code.frontier).filter(|_| !code.unordered).map_or(u64::MAX, |call| call.began);
        let later = code.undelivered.split_off(&unvisited_from);
        let ready = std::mem::replace(&mut code.undelivered, later);
        if !ready.is_empty() {
            (code.outstanding, code.given, code.settled) = (code.outstanding - ready.len(), code.given + 1, false);
        }
        let has_caught_up = code.unvisited_effects == 0;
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
            let is_visited = |step: &Name| self.by_name.get(step).is_some_and(|index| self.calls[*index].visited);
            let has_gone_on = |code: &Code| code.ending.is_some() || !code.held.is_empty() || code.is_waiting();
            if !parking.steps.iter().all(is_visited)
                || (parking.steps.is_empty() && !self.code.as_ref().is_some_and(has_gone_on))
            {
                return;
            }
            self.record(Event::Unparked);
            self.code.iter_mut().for_each(|code| code.settled = false);
            self.review_all();
        }
        let Some(code) = &mut self.code else { return };
        code.held_names.clear();
        match (code.ending.take(), std::mem::take(&mut code.held)) {
            (Some(Ok(result)), _) => self.begin_closing(State::Completed, None, None, Some(result)),
            (Some(Err(error)), _) => self.begin_closing(State::Failed, Some(shortened(error)), None, None),
            (None, held) => held.into_iter().for_each(|request| self.admit(request)),
        }
    }
}
