//! One run, as a state machine.
//!
//! Every decision is an [`Event`], and only `fold`, which applies events, changes durable state. Loading a journal
//! therefore restores the run exactly. The task's code calls [`request`](Run::request), [`abandon`](Run::abandon),
//! [`finish`](Run::finish) and [`report_blocked`](Run::report_blocked). The other inputs are
//! [`report_attempt`](Run::report_attempt), [`command`](Run::command) and [`tick`](Run::tick). After each input,
//! [`take_actions`](Run::take_actions) returns what to do, and [`take_commit`](Run::take_commit) what to store.

mod attempts;
mod closing;
mod commands;
mod events;
mod fold;
mod parking;
mod replay;
mod view;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use closing::Closing;
use events::EventQueues;
use parking::Parking;
use replay::ExecutionState;
use serde::{Deserialize, Serialize};
use tidegate_policy::Time;
pub use view::{ClosedItem, StepView};

use crate::{
    AttemptOutcome, AttemptSpec, Attribution, Command, Delta, Entry, Error, Event, FailureKind, Item, Json, Kind, Name,
    Outcome, ParkCause, Reason, RunOptions, State, StepOptions, Undo,
};

/// A run is parked after losing this many workers with no progress in between, since its code may be crashing them.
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
    /// Stops the task's code. Anything that it does afterwards is ignored.
    Drop,
    /// Runs an attempt, but only after the next commit is stored.
    Execute(Box<AttemptSpec>),
    /// Interrupts the job whose [`AttemptSpec::entry`] this is. The job must still be reported as ended.
    Interrupt(u64),
}

/// A message to another run. The SQL backend sends it in the commit's transaction, and Temporal at least once.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunMessage {
    /// Starts a child. If the child has already failed, it is retried when `retry_entry` is set: the number of the
    /// entry in the parent's journal that asks for the retry.
    Start {
        id: Name,
        #[serde(rename = "origin")]
        run_options: RunOptions,
        input: Json,
        #[serde(rename = "again")]
        retry_entry: Option<u64>,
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

impl Commit {
    pub(crate) fn opened_items(&self) -> impl Iterator<Item = &Item> {
        self.items.iter().filter_map(|(_, item)| item.as_ref())
    }
}

/// Whether and how the run's previous worker was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerLoss {
    /// No worker was lost, or (on Temporal) each lost attempt is reported by itself.
    None,
    Died,
    /// The worker stopped responding, and may still resume its attempts.
    Froze,
}

#[derive(Clone, Debug, PartialEq)]
enum Stage {
    /// The call's next attempt, its question or the end of its sleep is due at this time.
    Due(Time),
    Attempting {
        entry: u64,
        since: Time,
        reconciling: bool,
    },
    /// The step is in doubt, and its `reconcile` function is due at this time.
    Doubted(Time),
    /// The call has an open inbox item, which the journal entry `entry` opened.
    Asking {
        entry: u64,
        reason: Reason,
        deadline: Option<Time>,
    },
    AwaitingChild {
        cancel_sent: bool,
    },
    AwaitingEvent {
        deadline: Option<Time>,
    },
    /// Nothing waits for the call any more, so it is not attempted again unless the code requests it again.
    Withdrawn,
    Finished(Outcome),
}

impl Stage {
    fn is_open(&self) -> bool {
        !matches!(self, Stage::Withdrawn | Stage::Finished(_))
    }
}

/// A call's retry counters. They are reset when a person decides its item, or when a withdrawn call is requested again.
#[derive(Clone, Copy, Default)]
struct RetryCounts {
    failures: u32,
    crashes: u32,
    reconcile_attempts: u32,
    not_started: u32,
    postponements: u32,
    first_postponed: Option<Time>,
}

/// A step, a sleep, a question, a wait for an event, or a child.
struct Call {
    name: Name,
    kind: Kind,
    digest: String,
    input: Option<Json>,
    delta: Option<Delta>,
    undo: Option<Undo>,
    undoes: Option<usize>,
    called_at: Time,
    /// The numbers of the call's first journal entry, and of the last one that set its stage.
    first_entry: u64,
    stage_entry: u64,
    stage: Stage,
    attempts: u32,
    counts: RetryCounts,
    /// When the first attempt that may have taken effect started.
    maybe_applied_since: Option<Time>,
    last_failure: Option<(FailureKind, String)>,
    traceback: Option<String>,
    /// `is_bug`, `lingering` and `acted` are copied from the latest [`Event::AttemptFailed`].
    is_bug: bool,
    lingering: bool,
    acted: bool,
    /// Why a person was asked, if the result comes from a person.
    answer_reason: Option<Reason>,
    cost: Option<f64>,
    /// A person has allowed the code to contradict or skip this call.
    mismatch_allowed: bool,
    // The remaining fields are in memory only, and are not in the journal.
    requested: bool,
    abandoned: bool,
    interrupt_cause: Option<FailureKind>,
    timer: Option<Time>,
}

impl Call {
    fn options(&self) -> Option<&Arc<StepOptions>> {
        if let Kind::Step(options) = &self.kind { Some(options) } else { None }
    }
}

#[derive(Default)]
struct StageCounts {
    open: usize,
    asking: usize,
    /// The waits for a child, and the waits for an event that have no deadline.
    untimed_waits: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WorkerMode {
    /// No worker owns the run, so nothing can start.
    Unowned,
    Active,
    /// The worker lets running attempts finish, and starts no more.
    Draining,
}

pub struct Run {
    id: Name,
    run_options: Arc<RunOptions>,
    input: Json,
    created_at: Time,
    state: State,
    last_entry: u64,
    calls: Vec<Call>,
    by_name: HashMap<Name, usize>,
    stage_counts: StageCounts,
    /// The calls that are being attempted, by the number of the journal entry that started each attempt.
    in_flight: BTreeMap<u64, usize>,
    early_answers: HashMap<Name, Json>,
    events: EventQueues,
    closed_items: Vec<ClosedItem>,
    parking: Option<Parking>,
    /// Another worker's code may match the journal, so a mismatch is kept in `declined` and does not park the run.
    has_other_workers: bool,
    declined: Option<ParkCause>,
    /// This worker's code has a bug or does not match the journal.
    code_cannot_continue: bool,
    closing: Option<Closing>,
    recoveries_in_a_row: u32,
    reopened_by: Option<Attribution>,
    has_called_a_model: bool,
    mode: WorkerMode,
    /// The limit on concurrent attempts. Calls over it wait in `over_capacity`.
    capacity: usize,
    over_capacity: BTreeSet<usize>,
    /// `None` unless the task's code is running.
    execution: Option<ExecutionState>,
    timers: BTreeSet<(Time, usize)>,
    random: fastrand::Rng,
    now: Time,
    commit: Commit,
    actions: Vec<Action>,
}

pub(crate) fn truncate_error(mut text: String) -> String {
    if text.len() > MAX_ERROR_BYTES {
        text.truncate(text.floor_char_boundary(MAX_ERROR_BYTES));
        text.push_str("...");
    }
    text
}

/// The first few names in quotes, and how many more there are.
fn format_names(names: &[Name]) -> String {
    let shown: Vec<String> = names.iter().take(MAX_LISTED_NAMES).map(|name| format!("{name:?}")).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Keeps both ends, since the frame that matters is last in Python and first in Rust.
fn truncate_traceback(text: String) -> String {
    if text.len() <= MAX_TRACEBACK_BYTES {
        return text;
    }
    let half = MAX_TRACEBACK_BYTES / 2;
    format!("{}\n...\n{}", &text[..text.floor_char_boundary(half)], &text[text.ceil_char_boundary(text.len() - half)..])
}

impl Run {
    fn empty(id: Name, seed: u64, now: Time) -> Run {
        Run {
            id,
            run_options: Arc::default(),
            input: Json::default(),
            created_at: now,
            state: State::Running,
            last_entry: 0,
            calls: Vec::new(),
            by_name: HashMap::new(),
            stage_counts: StageCounts::default(),
            in_flight: BTreeMap::new(),
            early_answers: HashMap::new(),
            events: EventQueues::default(),
            closed_items: Vec::new(),
            parking: None,
            has_other_workers: false,
            declined: None,
            code_cannot_continue: false,
            closing: None,
            recoveries_in_a_row: 0,
            reopened_by: None,
            has_called_a_model: false,
            mode: WorkerMode::Unowned,
            capacity: usize::MAX,
            over_capacity: BTreeSet::new(),
            execution: None,
            timers: BTreeSet::new(),
            random: fastrand::Rng::with_seed(seed),
            now,
            commit: Commit::default(),
            actions: Vec::new(),
        }
    }

    /// `seed` determines the jitter of the run's retries.
    pub fn create(id: Name, run_options: RunOptions, input: Json, seed: u64, now: Time) -> Run {
        let mut run = Run::empty(id, seed, now);
        run.record_with(Event::Created(run_options), Some(input));
        run.record(Event::Entered { state: State::Running });
        run
    }

    pub fn load(id: Name, journal: impl IntoIterator<Item = Result<Entry, Error>>, seed: u64) -> Result<Run, Error> {
        let mut run = Run::empty(id, seed, Time::default());
        for entry in journal {
            run.fold(&entry?);
        }
        Ok(run)
    }

    /// Starts executing the run. Call it once, after `create` or `load`.
    pub fn resume(&mut self, loss: WorkerLoss, now: Time) {
        (self.now, self.mode) = (now, WorkerMode::Active);
        if self.state.is_final() {
            return;
        }
        if loss != WorkerLoss::None {
            self.record(Event::Recovered);
            for entry in self.running_attempts() {
                let outcome = AttemptOutcome::Interrupted { lingering: loss == WorkerLoss::Froze };
                self.report_attempt(entry, outcome.into(), now);
            }
        }
        if self.recoveries_in_a_row >= MAX_RECOVERIES && self.closing.is_none() {
            let message = format!("its worker was lost {} times while its code was running", self.recoveries_in_a_row);
            self.record_parking(ParkCause { message, ..ParkCause::default() });
        } else if self.closing.is_none() {
            self.start_execution();
        }
        self.process_all_calls();
        self.make_progress();
    }

    /// Gives a run that was started by name the settings of its task.
    pub fn adopt_options(&mut self, task: &RunOptions, now: Time) {
        self.now = now;
        if self.run_options.by_name && self.execution.is_some() {
            self.record(Event::Configured { need: task.need, answer_within: task.answer_within });
        }
    }

    /// Stops the code and starts no more attempts, because the worker is about to release the run.
    pub fn wind_down(&mut self) {
        self.mode = WorkerMode::Draining;
        self.drop_execution();
    }

    /// Limits concurrent attempts. The limit takes effect when the run next processes an event.
    pub fn limit_attempts(&mut self, max: usize) {
        self.capacity = max;
    }

    pub fn tick(&mut self, now: Time) {
        self.now = now;
        while let Some(&(_, index)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.process_call(index);
        }
        self.make_progress();
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Takes the changes since the last commit. A state that was entered and left in between is not recorded.
    pub fn take_commit(&mut self) -> Commit {
        let state = self.current_state();
        if state != self.state && !self.commit.entries.is_empty() {
            self.record(Event::Entered { state });
        }
        std::mem::take(&mut self.commit)
    }

    fn current_state(&self) -> State {
        let StageCounts { open, asking, untimed_waits } = self.stage_counts;
        match &self.closing {
            _ if self.state.is_final() => self.state,
            _ if asking > 0 || self.parking.is_some() => State::NeedsPerson,
            Some(closing) if closing.verdict != State::Completed => State::Compensating,
            _ if open > 0 && !self.has_running_attempts() && open == self.timers.len() + untimed_waits => {
                State::Sleeping
            }
            _ => State::Running,
        }
    }

    pub fn created_at(&self) -> Time {
        self.created_at
    }

    pub fn id(&self) -> &Name {
        &self.id
    }

    pub fn run_options(&self) -> &Arc<RunOptions> {
        &self.run_options
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn entry_count(&self) -> u64 {
        self.last_entry
    }

    pub fn has_uncommitted_entries(&self) -> bool {
        !self.commit.entries.is_empty()
    }

    pub fn is_resumed(&self) -> bool {
        self.mode != WorkerMode::Unowned
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn is_executing(&self) -> bool {
        self.execution.is_some()
    }

    pub fn has_running_attempts(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// When [`tick`](Run::tick) is next needed.
    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Whether the run can be unloaded: it only waits for a time, a person, an event or a child, or for its code to start.
    pub fn is_idle(&self) -> bool {
        !self.has_running_attempts() && self.execution.as_ref().is_none_or(ExecutionState::is_waiting)
    }

    /// When a worker must load the run again if it is released now. `None` means that only a command wakes it.
    pub fn wake_at(&self) -> Option<Time> {
        let waits = match &self.execution {
            Some(execution) => execution.is_waiting(),
            None => self.parking.is_some() || self.closing.is_some(),
        };
        match self.state.is_final() {
            true => None,
            false if waits && self.mode == WorkerMode::Active && !self.has_running_attempts() => self.next_timer(),
            false => Some(self.now),
        }
    }

    /// The entries of the attempts that have not been reported as ended.
    pub fn running_attempts(&self) -> Vec<u64> {
        self.in_flight.keys().copied().collect()
    }

    fn record(&mut self, event: Event) {
        self.record_with(event, None);
    }

    fn record_with(&mut self, event: Event, value: Option<Json>) {
        let at = Time((self.now.0 * 1e6).floor() / 1e6);
        let entry = Entry { number: self.last_entry + 1, at, event, value };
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

    fn process_all_calls(&mut self) {
        (0..self.calls.len()).for_each(|index| self.process_call(index));
    }

    /// Whether nothing waits for the call any more.
    fn is_abandoned_or_closing(&self, index: usize) -> bool {
        let call = &self.calls[index];
        call.undoes.is_none() && (call.abandoned || self.closing.is_some())
    }

    /// Does whatever is due for one call, and sets its timer.
    fn process_call(&mut self, index: usize) {
        let timer = loop {
            let before = self.last_entry;
            let timer = self.advance(index);
            if self.last_entry == before {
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
        let (call, unwanted) = (&self.calls[index], self.is_abandoned_or_closing(index));
        let (step, is_active) = (call.name.clone(), self.mode == WorkerMode::Active);
        let can_start = call.undoes.is_some() || (call.requested && self.execution.is_some() && self.parking.is_none());
        match (&call.stage, &call.kind) {
            (Stage::Asking { reason: Reason::InDoubt, deadline, .. }, _) => return self.expire_item(index, *deadline),
            (Stage::Due(_) | Stage::Asking { .. } | Stage::AwaitingEvent { .. }, _) if unwanted => {
                self.record(Event::Withdrawn { step })
            }
            (Stage::AwaitingEvent { deadline }, _) => return self.advance_event_wait(index, *deadline),
            (Stage::Asking { deadline, .. }, _) => return self.expire_item(index, *deadline),
            (Stage::Due(due) | Stage::Doubted(due), _) if *due > self.now => return Some(*due),
            (Stage::Due(_), Kind::Sleep { .. }) => self.record(Event::Completed { step }),
            (Stage::Due(_), Kind::Question { within, .. }) if can_start => self.ask_question(index, *within),
            (Stage::Due(_) | Stage::Doubted(_), Kind::Step(_)) if self.in_flight.len() >= self.capacity => {
                self.over_capacity.insert(index);
            }
            (Stage::Due(_), Kind::Step(_)) if can_start && is_active => self.attempt(index),
            (Stage::Doubted(_), _) if is_active => self.execute(index, Event::Reconciling { step }),
            (Stage::Attempting { entry, since, .. }, _) if self.mode != WorkerMode::Unowned => {
                return self.enforce_deadline(index, *entry, *since);
            }
            (Stage::AwaitingChild { cancel_sent: false }, _) if unwanted => self.cancel_child(index),
            _ => {}
        }
        None
    }

    /// Runs after every input: starts held-back attempts, delivers outcomes to the code, and continues closing.
    fn make_progress(&mut self) {
        while self.in_flight.len() < self.capacity
            && let Some(index) = self.over_capacity.pop_first()
        {
            self.process_call(index);
        }
        self.deliver_outcomes();
        self.continue_closing();
    }
}
