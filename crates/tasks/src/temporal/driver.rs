//! The logic of the workflow that every run uses. It is deterministic, and independent of any task's code.
//!
//! Histories are replayed against it, so every release must give the same instructions for the same inputs.

use std::collections::{BTreeMap, VecDeque};

use serde::Serialize;
use tidegate_policy::Time;

use super::messages::{Activity, ActivityKind, End, TurnInput, TurnOutput, to_json};

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Instruction {
    /// Run the local activity with this input. Pass its result to `turn_completed` before calling any other method.
    Turn(String),
    Start(Activity),
    Cancel(String),
    /// Cancel the timer and, if `Some`, set it again to this many seconds.
    Timer(Option<f64>),
    Memo(String),
    ContinueAsNew(String),
    Complete(String),
    Fail {
        kind: String,
        message: String,
    },
}

#[derive(Default)]
pub struct WorkflowDriver {
    workflow_input: String,
    turns: Vec<String>,
    /// The events collected for the next turn.
    next_input: TurnInput,
    is_turn_due: bool,
    /// The input of the turn that is being taken.
    current_input: TurnInput,
    running: BTreeMap<String, Activity>,
    timer: Option<Time>,
    instructions: VecDeque<Instruction>,
    end: Option<End>,
    /// The activity that releases the run's blob pages, just before the workflow ends.
    release_blobs: Option<Activity>,
}

impl WorkflowDriver {
    pub fn new(run: &str, workflow_input: String) -> WorkflowDriver {
        let next_input = TurnInput { run: run.into(), ..TurnInput::default() };
        WorkflowDriver { workflow_input, next_input, is_turn_due: true, ..WorkflowDriver::default() }
    }

    /// Queues a signal's payload for the next turn.
    pub fn signalled(&mut self, mail: String) {
        self.next_input.mail.push(mail);
        self.is_turn_due = true;
    }

    /// Cancellation has been requested through Temporal itself.
    pub fn cancelled(&mut self) {
        (self.next_input.cancelled, self.is_turn_due) = (true, true);
    }

    pub fn timer_fired(&mut self) {
        (self.timer, self.is_turn_due) = (None, true);
    }

    /// `report` is the activity's result, or the details of its failure.
    pub fn activity_ended(&mut self, id: &str, report: Option<String>) {
        if self.running.remove(id).is_some_and(|activity| activity.kind == ActivityKind::Step) {
            self.next_input.ended.push((id.into(), report));
            self.is_turn_due = true;
        }
    }

    fn is_running(&self, kind: ActivityKind) -> bool {
        self.running.values().any(|activity| activity.kind == kind)
    }

    fn turn_instruction(&mut self, with_history: bool) -> Instruction {
        self.current_input.history = with_history.then(|| (self.workflow_input.clone(), self.turns.clone()));
        let input = to_json(&self.current_input);
        self.current_input.history = None;
        Instruction::Turn(input)
    }

    fn start(&mut self, activity: Activity) {
        self.running.insert(activity.id.clone(), activity.clone());
        self.instructions.push_back(Instruction::Start(activity));
    }

    /// The next instruction, or `None` to wait for an event. `history_is_long` is Temporal's hint to continue as new.
    pub fn next(&mut self, history_is_long: bool) -> Option<Instruction> {
        if let Some(instruction) = self.instructions.pop_front() {
            return Some(instruction);
        }
        if std::mem::take(&mut self.is_turn_due) {
            let empty = TurnInput { run: self.next_input.run.clone(), ..TurnInput::default() };
            let can_continue_as_new = history_is_long && !self.is_running(ActivityKind::Step);
            let handover = can_continue_as_new.then(|| self.running.values().cloned().collect());
            self.current_input =
                TurnInput { draining: history_is_long, handover, ..std::mem::replace(&mut self.next_input, empty) };
            return Some(self.turn_instruction(can_continue_as_new || self.current_input.token.is_none()));
        }
        let continues = matches!(self.end, Some(End::Continue(_)));
        if self.end.is_none() || (!continues && self.is_running(ActivityKind::FollowUp)) {
            return None;
        }
        if let Some(release) = self.release_blobs.take() {
            self.start(release);
            return self.instructions.pop_front();
        }
        Some(match self.end.take()? {
            End::Continue(workflow_input) => Instruction::ContinueAsNew(workflow_input),
            End::Complete(result) => Instruction::Complete(result),
            End::Fail { kind, message } => Instruction::Fail { kind, message },
        })
    }

    pub fn turn_completed(&mut self, result: String) -> Result<(), serde_json::Error> {
        let TurnOutput { segment, token, start, cancel, wake, memo, end, release } = serde_json::from_str(&result)?;
        if segment.is_none() {
            // The worker needs the history, so repeat the turn with it.
            let retry = self.turn_instruction(true);
            self.instructions.push_back(retry);
            return Ok(());
        }
        self.turns.push(result);
        (self.next_input.token, self.end, self.release_blobs) = (token, end, release);
        self.instructions.extend(memo.map(Instruction::Memo));
        start.into_iter().for_each(|activity| self.start(activity));
        self.instructions
            .extend(cancel.into_iter().filter(|id| self.running.contains_key(id)).map(Instruction::Cancel));
        self.is_turn_due |= wake.is_some_and(|(_, seconds)| seconds <= 0.0);
        let wake = wake.filter(|(_, seconds)| *seconds > 0.0);
        if std::mem::replace(&mut self.timer, wake.map(|(due, _)| due)) != self.timer {
            self.instructions.push_back(Instruction::Timer(wake.map(|(_, seconds)| seconds)));
        }
        Ok(())
    }
}
