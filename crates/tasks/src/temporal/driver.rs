//! The code of the one workflow. It is deterministic, and knows nothing of any task.
//!
//! Histories are replayed against it, so from the same inputs it has to give the same instructions in every release.

use std::collections::{BTreeMap, VecDeque};

use serde::Serialize;
use tidegate_policy::Time;

use super::messages::{Activity, ActivityKind, End, TurnInput, TurnOutput, text};

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Instruction {
    /// Run the local activity with this input, and pass its result to [`turned`](WorkflowDriver::turned) before anything else.
    Turn(String),
    Start(Activity),
    Cancel(String),
    /// Cancel the timer, and set it to so many seconds.
    Timer(Option<f64>),
    Memo(String),
    ContinueAsNew(String),
    Complete(String),
    Fail {
        kind: String,
        message: String,
    },
}

pub struct WorkflowDriver {
    opening: String,
    turns: Vec<String>,
    /// For the next turn.
    news: TurnInput,
    is_due: bool,
    /// The input of the turn that is being taken.
    asked: TurnInput,
    running: BTreeMap<String, Activity>,
    timer: Option<Time>,
    instructions: VecDeque<Instruction>,
    end: Option<End>,
    release: Option<Activity>,
}

impl WorkflowDriver {
    pub fn new(run: &str, opening: String) -> WorkflowDriver {
        let news = TurnInput { run: run.into(), ..TurnInput::default() };
        let (turns, asked, running, instructions) = Default::default();
        WorkflowDriver {
            opening,
            turns,
            news,
            is_due: true,
            asked,
            running,
            timer: None,
            instructions,
            end: None,
            release: None,
        }
    }

    pub fn signalled(&mut self, mail: String) {
        self.news.mail.push(mail);
        self.is_due = true;
    }

    /// Cancellation has been requested through Temporal itself.
    pub fn cancelled(&mut self) {
        (self.news.cancelled, self.is_due) = (true, true);
    }

    pub fn timer_fired(&mut self) {
        (self.timer, self.is_due) = (None, true);
    }

    /// `report` is the activity's result, or the details of its failure.
    pub fn ended(&mut self, id: &str, report: Option<String>) {
        if self.running.remove(id).is_some_and(|activity| activity.kind == ActivityKind::Step) {
            self.news.ended.push((id.into(), report));
            self.is_due = true;
        }
    }

    fn is_running(&self, kind: ActivityKind) -> bool {
        self.running.values().any(|activity| activity.kind == kind)
    }

    fn ask(&mut self, with_history: bool) -> Instruction {
        self.asked.history = with_history.then(|| (self.opening.clone(), self.turns.clone()));
        let input = text(&self.asked);
        self.asked.history = None;
        Instruction::Turn(input)
    }

    fn start(&mut self, activity: Activity) {
        self.running.insert(activity.id.clone(), activity.clone());
        self.instructions.push_back(Instruction::Start(activity));
    }

    /// `None` says to wait for something to happen. `is_long` is Temporal's suggestion to continue as new.
    pub fn next(&mut self, is_long: bool) -> Option<Instruction> {
        if let Some(instruction) = self.instructions.pop_front() {
            return Some(instruction);
        }
        if std::mem::take(&mut self.is_due) {
            let fresh = TurnInput { run: self.news.run.clone(), ..TurnInput::default() };
            let has_drained = is_long && !self.is_running(ActivityKind::Step);
            let handover = has_drained.then(|| self.running.values().cloned().collect());
            self.asked = TurnInput { draining: is_long, handover, ..std::mem::replace(&mut self.news, fresh) };
            return Some(self.ask(has_drained || self.asked.token.is_none()));
        }
        let continues = matches!(self.end, Some(End::Continue(_)));
        if self.end.is_none() || (!continues && self.is_running(ActivityKind::Errand)) {
            return None;
        }
        if let Some(release) = self.release.take() {
            self.start(release);
            return self.instructions.pop_front();
        }
        Some(match self.end.take()? {
            End::Continue(opening) => Instruction::ContinueAsNew(opening),
            End::Complete(result) => Instruction::Complete(result),
            End::Fail { kind, message } => Instruction::Fail { kind, message },
        })
    }

    pub fn turned(&mut self, result: String) -> Result<(), serde_json::Error> {
        let TurnOutput { leaf, token, start, cancel, wake, memo, end, release } = serde_json::from_str(&result)?;
        if leaf.is_none() {
            let again = self.ask(true);
            self.instructions.push_back(again);
            return Ok(());
        }
        self.turns.push(result);
        (self.news.token, self.end, self.release) = (token, end, release);
        self.instructions.extend(memo.map(Instruction::Memo));
        start.into_iter().for_each(|activity| self.start(activity));
        self.instructions
            .extend(cancel.into_iter().filter(|id| self.running.contains_key(id)).map(Instruction::Cancel));
        self.is_due |= wake.is_some_and(|(_, seconds)| seconds <= 0.0);
        let wake = wake.filter(|(_, seconds)| *seconds > 0.0);
        if std::mem::replace(&mut self.timer, wake.map(|(due, _)| due)) != self.timer {
            self.instructions.push_back(Instruction::Timer(wake.map(|(_, seconds)| seconds)));
        }
        Ok(())
    }
}
