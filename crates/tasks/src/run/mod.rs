//! One run, as a state machine.
//!
//! Every decision is an [`Event`], and only `fold` changes what is durable, so a run that is loaded from its journal is
//! the run that wrote it. Inputs come through [`request`](Run::request), [`abandon`](Run::abandon),
//! [`finish`](Run::finish) and [`settle`](Run::settle) from the code, [`ended`](Run::ended) from an attempt,
//! [`command`](Run::command) from outside and [`tick`](Run::tick) from the clock. After each,
//! [`actions`](Run::actions) has what to do, and [`commit`](Run::commit) what to store.

mod attempts;
mod closing;
mod commands;
mod fold;
mod parking;
mod replay;
mod view;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use closing::Closing;
use parking::Parking;
use replay::Code;
use serde::{Deserialize, Serialize};
use tidegate_policy::Time;
pub use view::{ClosedItem, StepView};

use crate::{
    AttemptOutcome, Command, Delta, Entry, Error, Event, FailureKind, Item, Job, Json, Kind, Name, Outcome, ParkCause,
    Reason, RunOptions, Signature, State, StepOptions, Undo,
};

/// A run is parked after this many lost workers with no progress in between, since it may be what kills them.
const MAX_RECOVERIES: u32 = 20;
const MAX_ERROR_BYTES: usize = 2000;
const MAX_LISTED_NAMES: usize = 10;
const MAX_TRACEBACK_BYTES: usize = 8000;

#[derive(Debug)]
pub enum Action {
    /// Runs the task's code from its beginning.
    Start(Json),
    Resolve(Name, Outcome),
    /// Holds back further results from the code until the next commit is stored.
    Sync,
    /// Stops the code. Nothing that it does afterwards counts.
    Drop,
    /// To be taken only once the next commit is stored.
    Execute(Box<Job>),
    /// Interrupts the job that this entry began. The job must still be reported as ended.
    Interrupt(u64),
}

/// A message to another run. It is sent in the commit's transaction, or else at least once.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunMessage {
    /// Starts a child. If `again` is set, to the entry that asks for the retry, a failed child is retried.
    Start {
        id: Name,
        origin: RunOptions,
        input: Json,
        again: Option<u64>,
    },
    Tell {
        id: Name,
        command: Command,
    },
}

#[derive(Debug, Default)]
pub struct Commit {
    pub entries: Vec<Entry>,
    /// Changes to the inbox, by step and in order. `None` closes the step's item.
    pub items: Vec<(Name, Option<Item>)>,
    pub messages: Vec<RunMessage>,
}

/// Whether and how the run's previous worker was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerLoss {
    /// The worker released the run, or lost attempts are reported individually.
    None,
    Died,
    /// The worker stopped responding, and may still resume its attempts.
    Froze,
}

#[derive(Clone, Debug, PartialEq)]
enum Stage {
    /// The call's next attempt, its question or the end of its sleep is due at this time.
    Due(Time),
    Working {
        entry: u64,
        since: Time,
        reconciling: bool,
    },
    Doubted(Time),
    Asking {
        entry: u64,
        reason: Reason,
        deadline: Option<Time>,
    },
    Awaiting {
        recalled: bool,
    },
    Withdrawn,
    Over(Outcome),
}

impl Stage {
    fn is_open(&self) -> bool {
        !matches!(self, Stage::Withdrawn | Stage::Over(_))
    }
}

/// Counted since a person last said to retry.
#[derive(Clone, Copy, Default)]
struct RetryCounts {
    failures: u32,
    crashes: u32,
    checks: u32,
    not_started: u32,
    postponements: u32,
    first_postponed: Option<Time>,
}

/// A step, a sleep, a question or a child.
struct Call {
    name: Name,
    kind: Kind,
    digest: String,
    input: Option<Json>,
    delta: Option<Delta>,
    undo: Option<Undo>,
    undoes: Option<usize>,
    called_at: Time,
    /// The entries that began and ended it.
    began: u64,
    ended: u64,
    stage: Stage,
    attempts: u32,
    counts: RetryCounts,
    /// When the first attempt that may have taken effect started.
    unsure_since: Option<Time>,
    last_failure: Option<(FailureKind, String)>,
    traceback: Option<String>,
    is_bug: bool,
    lingering: bool,
    acted: bool,
    /// Set if the result comes from a person, with the reason why they were asked.
    answered_for: Option<Reason>,
    cost: Option<f64>,
    /// A person has allowed the code to contradict or skip this call.
    mismatch_allowed: bool,
    // The remaining fields are in memory only, and are not in the journal.
    visited: bool,
    abandoned: bool,
    interrupted: Option<FailureKind>,
    timer: Option<Time>,
}

impl Call {
    fn options(&self) -> Option<&Arc<StepOptions>> {
        if let Kind::Step(options) = &self.kind { Some(options) } else { None }
    }
}

/// Counts of calls by stage.
#[derive(Default)]
struct StageCounts {
    open: usize,
    asking: usize,
    awaiting: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WorkerMode {
    /// No worker owns the run, so nothing can start.
    Off,
    On,
    /// The worker lets running attempts finish, and starts no more.
    Ending,
}

pub struct Run {
    id: Name,
    origin: Arc<RunOptions>,
    input: Json,
    state: State,
    entries: u64,
    calls: Vec<Call>,
    by_name: HashMap<Name, usize>,
    stage_counts: StageCounts,
    /// The calls that are being attempted, by the entry of their intent.
    working: BTreeMap<u64, usize>,
    early_answers: HashMap<Name, Json>,
    closed_items: Vec<ClosedItem>,
    parking: Option<Parking>,
    /// Other workers may have other code, so a mismatch with the journal is kept in `declined`, not recorded.
    has_other_workers: bool,
    declined: Option<ParkCause>,
    /// This worker's code does not match the journal.
    disagrees: bool,
    closing: Option<Closing>,
    recoveries: u32,
    reopened_by: Option<Signature>,
    has_called_a_model: bool,
    mode: WorkerMode,
    /// The limit on concurrent attempts. Calls over it wait in `held_back`.
    capacity: usize,
    held_back: BTreeSet<usize>,
    code: Option<Code>,
    timers: BTreeSet<(Time, usize)>,
    random: fastrand::Rng,
    now: Time,
    commit: Commit,
    actions: Vec<Action>,
}

pub(crate) fn shortened(mut text: String) -> String {
    if text.len() > MAX_ERROR_BYTES {
        text.truncate(text.floor_char_boundary(MAX_ERROR_BYTES));
        text.push_str("...");
    }
    text
}

/// The first few names in quotes, and how many more there are.
fn listed(names: &[Name]) -> String {
    let shown: Vec<String> = names.iter().take(MAX_LISTED_NAMES).map(|name| format!("{name:?}")).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Keeps both ends, since the frame that matters is last in Python and first in Rust.
fn shortened_traceback(text: String) -> String {
    if text.len() <= MAX_TRACEBACK_BYTES {
        return text;
    }
    let half = MAX_TRACEBACK_BYTES / 2;
    format!("{}\n...\n{}", &text[..text.floor_char_boundary(half)], &text[text.ceil_char_boundary(text.len() - half)..])
}

impl Run {
    fn blank(id: Name, seed: u64, now: Time) -> Run {
        Run {
            id,
            origin: Arc::default(),
            input: Json::default(),
            state: State::Running,
            entries: 0,
            calls: Vec::new(),
            by_name: HashMap::new(),
            stage_counts: StageCounts::default(),
            working: BTreeMap::new(),
            early_answers: HashMap::new(),
            closed_items: Vec::new(),
            parking: None,
            has_other_workers: false,
            declined: None,
            disagrees: false,
            closing: None,
            recoveries: 0,
            reopened_by: None,
            has_called_a_model: false,
            mode: WorkerMode::Off,
            capacity: usize::MAX,
            held_back: BTreeSet::new(),
            code: None,
            timers: BTreeSet::new(),
            random: fastrand::Rng::with_seed(seed),
            now,
            commit: Commit::default(),
            actions: Vec::new(),
        }
    }

    /// `seed` is for the jitter of its retries.
    pub fn create(id: Name, origin: RunOptions, input: Json, seed: u64, now: Time) -> Run {
        let mut run = Run::blank(id, seed, now);
        run.record_with(Event::Created(origin), Some(input));
        run.record(Event::Entered { state: State::Running });
        run
    }

    pub fn load(id: Name, journal: impl IntoIterator<Item = Result<Entry, Error>>, seed: u64) -> Result<Run, Error> {
        let mut run = Run::blank(id, seed, Time::default());
        for entry in journal {
            run.fold(&entry?);
        }
        Ok(run)
    }

    /// Starts executing the run. Call it once, after `create` or `load`.
    pub fn resume(&mut self, loss: WorkerLoss, now: Time) {
        (self.now, self.mode) = (now, WorkerMode::On);
        if self.state.is_final() {
            return;
        }
        if loss != WorkerLoss::None {
            self.record(Event::Recovered);
            for entry in self.jobs() {
                self.ended(entry, AttemptOutcome::Cut { lingering: loss == WorkerLoss::Froze }.into(), now);
            }
        }
        if self.recoveries >= MAX_RECOVERIES && self.closing.is_none() {
            let message = format!("its worker was lost {} times while its code was running", self.recoveries);
            self.record_parking(ParkCause { message, ..ParkCause::default() });
        } else if self.closing.is_none() {
            self.start_code();
        }
        self.review_all();
        self.proceed();
    }

    /// Stops the code and starts no more attempts, because the worker is about to release the run.
    pub fn wind_down(&mut self) {
        self.mode = WorkerMode::Ending;
        self.drop_code();
    }

    /// Limits concurrent attempts, starting with the next input.
    pub fn limit_attempts(&mut self, max: usize) {
        self.capacity = max;
    }

    pub fn tick(&mut self, now: Time) {
        self.now = now;
        while let Some(&(_, index)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.review(index);
        }
        self.proceed();
    }

    pub fn actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Takes the changes since the last commit. A state that was entered and left in between is not recorded.
    pub fn commit(&mut self) -> Commit {
        let state = self.present_state();
        if state != self.state && !self.commit.entries.is_empty() {
            self.record(Event::Entered { state });
        }
        std::mem::take(&mut self.commit)
    }

    fn present_state(&self) -> State {
        let StageCounts { open, asking, awaiting } = self.stage_counts;
        match &self.closing {
            _ if self.state.is_final() => self.state,
            _ if asking > 0 || self.parking.is_some() => State::NeedsPerson,
            Some(closing) if closing.verdict != State::Completed => State::Compensating,
            _ if open > 0 && !self.is_working() && open == self.timers.len() + awaiting => State::Sleeping,
            _ => State::Running,
        }
    }

    pub fn id(&self) -> &Name {
        &self.id
    }

    pub fn origin(&self) -> &Arc<RunOptions> {
        &self.origin
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn length(&self) -> u64 {
        self.entries
    }

    pub fn has_uncommitted_entries(&self) -> bool {
        !self.commit.entries.is_empty()
    }

    pub fn is_resumed(&self) -> bool {
        self.mode != WorkerMode::Off
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn has_code(&self) -> bool {
        self.code.is_some()
    }

    pub fn is_working(&self) -> bool {
        !self.working.is_empty()
    }

    /// When [`tick`](Run::tick) is next needed.
    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Whether the run can be unloaded: it only waits for a time, a person or a child, or for its code to start.
    pub fn is_idle(&self) -> bool {
        !self.is_working() && self.code.as_ref().is_none_or(Code::is_waiting)
    }

    /// When a worker must load the run again if it is released now. `None` means that only a command wakes it.
    pub fn wake_at(&self) -> Option<Time> {
        let waits = match &self.code {
            Some(code) => code.is_waiting(),
            None => self.parking.is_some() || self.closing.is_some(),
        };
        match self.state.is_final() {
            true => None,
            false if waits && self.mode == WorkerMode::On && !self.is_working() => self.next_timer(),
            false => Some(self.now),
        }
    }

    /// The entries of the attempts that have not been reported as ended.
    pub fn jobs(&self) -> Vec<u64> {
        self.working.keys().copied().collect()
    }

    fn record(&mut self, event: Event) {
        self.record_with(event, None);
    }

    fn record_with(&mut self, event: Event, value: Option<Json>) {
        let at = Time((self.now.0 * 1e6).floor() / 1e6);
        let entry = Entry { number: self.entries + 1, at, event, value };
        let index = entry.event.step().and_then(|step| self.by_name.get(step).copied());
        let is_asking = |run: &Run| index.is_some_and(|index| matches!(run.calls[index].stage, Stage::Asking { .. }));
        let (was_asking, was_parked) = (is_asking(self), self.parking.is_some());
        self.fold(&entry);
        if let Some(index) = index.filter(|_| was_asking && !is_asking(self)) {
            self.commit.items.push((self.calls[index].name.clone(), None));
        }
        if was_parked && self.parking.is_none() {
            self.commit.items.push((Name::default(), None));
        }
        self.commit.entries.push(entry);
    }

    fn review_all(&mut self) {
        (0..self.calls.len()).for_each(|index| self.review(index));
    }

    /// Whether nothing waits for the call any more.
    fn is_unwanted(&self, index: usize) -> bool {
        let call = &self.calls[index];
        call.undoes.is_none() && (call.abandoned || self.closing.is_some())
    }

    /// Does whatever is due for one call, and sets its timer.
    fn review(&mut self, index: usize) {
        let timer = loop {
            let before = self.entries;
            let timer = self.advance(index);
            if self.entries == before {
                break timer;
            }
        };
        if let Some(old) = std::mem::replace(&mut self.calls[index].timer, timer) {
            self.timers.remove(&(old, index));
        }
        self.timers.extend(timer.map(|timer| (timer, index)));
    }

    /// Advances one call by a stage, or returns the time at which it can advance.
    fn advance(&mut self, index: usize) -> Option<Time> {
        let (call, unwanted) = (&self.calls[index], self.is_unwanted(index));
        let (step, is_active) = (call.name.clone(), self.mode == WorkerMode::On);
        let may_go = call.undoes.is_some() || (call.visited && self.code.is_some() && self.parking.is_none());
        match (&call.stage, &call.kind) {
            (Stage::Asking { reason: Reason::InDoubt, deadline, .. }, _) => return self.expire(index, *deadline),
            (Stage::Due(_) | Stage::Asking { .. }, _) if unwanted => self.record(Event::Withdrawn { step }),
            (Stage::Asking { deadline, .. }, _) => return self.expire(index, *deadline),
            (Stage::Due(due) | Stage::Doubted(due), _) if *due > self.now => return Some(*due),
            (Stage::Due(_), Kind::Sleep { .. }) => self.record(Event::Completed { step }),
            (Stage::Due(_), Kind::Question { within, .. }) if may_go => self.ask_question(index, *within),
            (Stage::Due(_) | Stage::Doubted(_), Kind::Step(_)) if self.working.len() >= self.capacity => {
                self.held_back.insert(index);
            }
            (Stage::Due(_), Kind::Step(_)) if may_go && is_active => self.attempt(index),
            (Stage::Doubted(_), _) if is_active => self.execute(index, Event::Reconciling { step }),
            (Stage::Working { entry, since, .. }, _) if self.mode != WorkerMode::Off => {
                return self.supervise(index, *entry, *since);
            }
            (Stage::Awaiting { recalled: false }, _) if unwanted => self.recall(index),
            _ => {}
        }
        None
    }

    /// Runs after every input: starts held-back attempts, delivers outcomes to the code, and continues closing.
    fn proceed(&mut self) {
        while self.working.len() < self.capacity
            && let Some(index) = self.held_back.pop_first()
        {
            self.review(index);
        }
        self.deliver_outcomes();
        self.close();
    }
}
