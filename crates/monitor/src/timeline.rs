//! The timeline of one call: each wait, attempt and fallback, and the outcome.

use std::sync::Arc;

use serde::Serialize;
use tidegate_engine::{CallInfo, Event};
use tidegate_policy::{Blocker, Charge, Class, PoolId, Time};

/// A full timeline keeps its first half. Each new step evicts the oldest step of the second half.
const MAX_STEPS: usize = 64;
/// Model names come from the caller unvalidated, so they are truncated to this length.
pub(crate) const MAX_MODEL_NAME_BYTES: usize = 200;
/// How many bytes of a long request are kept: (from the start, from the end). The end has the newest messages.
const PROMPT_KEPT_BYTES: (usize, usize) = (4 << 10, 12 << 10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Waiting,
    #[default]
    Running,
    Answered,
    Failed,
    Abandoned,
}

/// What happened in one step. It is formatted as text only when the timeline is read.
#[derive(Clone, PartialEq)]
enum TimelineEvent {
    Queued(Option<Blocker>),
    Held(Box<str>),
    Sent(u32),
    Failed(Box<str>),
    Backoff(f64),
    TargetSkipped(Box<str>),
    Cached,
    Refused(Box<str>),
    Ended(State, Option<Class>),
}

#[derive(Clone)]
struct Step {
    at: Time,
    target: Option<Arc<str>>,
    entry: TimelineEvent,
}

/// Identifies the caller and the requested profile and model.
#[derive(Clone, Default, Serialize)]
pub(crate) struct CallLabels {
    pub key: Option<Box<str>>,
    pub agent: Option<Box<str>>,
    pub task: Option<Box<str>>,
    pub profile: Box<str>,
    pub model: Box<str>,
}

#[derive(Default)]
pub(crate) struct CallTimeline {
    pub id: u64,
    pub labels: CallLabels,
    pub started: Time,
    pub ended: Option<Time>,
    pub state: State,
    pub error: Option<Class>,
    pub target: Option<Arc<str>>,
    pub pool: Option<PoolId>,
    pub attempts: u32,
    /// Seconds spent waiting, not counting the current wait, which began at `waiting_since`.
    waited: f64,
    waiting_since: Option<Time>,
    /// The tokens and cost of all attempts together.
    pub charge: Option<Charge>,
    pub prompt: Option<String>,
    steps: Vec<Step>,
}

#[derive(Serialize)]
pub struct StepView {
    /// Seconds from the call's start.
    pub at: f64,
    pub kind: &'static str,
    pub target: Option<Arc<str>>,
    pub text: String,
}

#[derive(Serialize)]
pub struct CallView {
    id: u64,
    started_at: Time,
    seconds: f64,
    state: State,
    error: Option<Class>,
    #[serde(flatten)]
    names: CallLabels,
    target: Option<Arc<str>>,
    attempts: u32,
    waited_seconds: f64,
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    usd: Option<f64>,
    estimated: bool,
    timeline: Vec<StepView>,
    /// `None` in listings, which omit the field. `Some(None)` if the prompt was not recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) prompt: Option<Option<String>>,
}

pub(crate) fn excerpt(body: &[u8]) -> String {
    let text = String::from_utf8_lossy;
    match body.len().checked_sub(PROMPT_KEPT_BYTES.0 + PROMPT_KEPT_BYTES.1) {
        None | Some(0) => text(body).into(),
        Some(omitted) => {
            format!(
                "{} [{omitted} bytes left out] {}",
                text(&body[..PROMPT_KEPT_BYTES.0]),
                text(&body[PROMPT_KEPT_BYTES.0 + omitted..])
            )
        }
    }
}

impl CallLabels {
    pub fn from_call(info: &CallInfo) -> CallLabels {
        CallLabels {
            key: info.key.map(Into::into),
            agent: info.agent.map(Into::into),
            task: info.task.map(Into::into),
            profile: info.profile.into(),
            model: info.model[..info.model.floor_char_boundary(MAX_MODEL_NAME_BYTES)].into(),
        }
    }
}

impl TimelineEvent {
    fn describe(&self) -> (&'static str, String) {
        match self {
            TimelineEvent::Queued(Some(blocker)) => ("queued", format!("waits for {blocker}")),
            TimelineEvent::Queued(None) => ("queued", "waits for its turn".into()),
            TimelineEvent::Held(why) => ("held", format!("waits, because {why}")),
            TimelineEvent::Sent(attempt) => ("sent", format!("attempt {attempt}")),
            TimelineEvent::Failed(why) => ("failed", why.to_string()),
            TimelineEvent::Backoff(0.0) => ("backoff", "tries again when the pool lets it".into()),
            TimelineEvent::Backoff(delay) => ("backoff", format!("tries again in {delay:.2} s")),
            TimelineEvent::TargetSkipped(why) => ("passed_over", why.to_string()),
            TimelineEvent::Cached => ("cached", "no target could answer, so the cache did".into()),
            TimelineEvent::Refused(why) => ("refused", why.to_string()),
            TimelineEvent::Ended(State::Abandoned, _) => ("ended", "the caller left".into()),
            TimelineEvent::Ended(_, None) => ("ended", "answered".into()),
            TimelineEvent::Ended(_, Some(class)) => ("ended", format!("failed as {}", class.name())),
        }
    }
}

impl CallTimeline {
    pub fn new(id: u64, labels: CallLabels, now: Time) -> CallTimeline {
        CallTimeline { id, labels, started: now, steps: Vec::with_capacity(2), ..CallTimeline::default() }
    }

    pub fn waited(&self, now: Time) -> f64 {
        self.waited + self.waiting_since.map_or(0.0, |since| now.since(since))
    }

    pub fn is_estimated(&self) -> bool {
        self.charge.is_some_and(|charge| charge.is_estimated())
    }

    /// The outcome's name for metrics, logs and traces. Only meaningful once the call has ended.
    pub fn outcome(&self) -> &'static str {
        self.error.map_or(if self.state == State::Abandoned { "abandoned" } else { "answered" }, Class::name)
    }

    /// Whether the call did anything but succeed promptly: it failed, was held back, retried or abandoned, fell back to
    /// another target, or waited a second or more.
    pub fn is_troubled(&self, now: Time) -> bool {
        let is_problem = |step: &Step| {
            !matches!(
                step.entry,
                TimelineEvent::Queued(_) | TimelineEvent::Sent(_) | TimelineEvent::Ended(State::Answered, _)
            )
        };
        self.waited(now) >= 1.0 || self.steps.iter().any(is_problem)
    }

    pub fn record_event(&mut self, event: &Event, now: Time) {
        let mut target = self.target.clone();
        let (entry, state) = match *event {
            Event::Queued { blocker, .. } => (TimelineEvent::Queued(blocker), State::Waiting),
            Event::Held { why } => (TimelineEvent::Held(why.into()), State::Waiting),
            Event::Retrying { delay, .. } => (TimelineEvent::Backoff(delay), State::Waiting),
            Event::Sent { attempt, .. } => {
                self.attempts = attempt;
                (TimelineEvent::Sent(attempt), State::Running)
            }
            Event::AttemptFailed { class, status, cause, .. } => {
                let status = status.map(|status| format!(" ({})", status.as_u16())).unwrap_or_default();
                let colon = if cause.is_empty() { "" } else { ": " };
                (TimelineEvent::Failed(format!("{}{status}{colon}{cause}", class.name()).into()), State::Running)
            }
            Event::PassedOver { target: skipped, why, .. } => {
                target = Some(skipped.into());
                (TimelineEvent::TargetSkipped(why.into()), self.state)
            }
            Event::Cached => {
                (self.target, self.pool, target) = (Some("cache".into()), None, None);
                (TimelineEvent::Cached, State::Running)
            }
            Event::Refused { message, .. } => (TimelineEvent::Refused(message.into()), self.state),
            Event::Charged { target, charge } => {
                self.target.get_or_insert_with(|| target.into());
                return charge.add_to(&mut self.charge);
            }
            Event::Finished { failure, .. } => {
                self.error = failure;
                let state = if failure.is_some() { State::Failed } else { State::Answered };
                (TimelineEvent::Ended(state, failure), state)
            }
            Event::Abandoned { .. } => (TimelineEvent::Ended(State::Abandoned, None), State::Abandoned),
            _ => return,
        };
        (self.waited, self.waiting_since) = (self.waited(now), (state == State::Waiting).then_some(now));
        (self.state, self.ended) = (state, matches!(entry, TimelineEvent::Ended(..)).then_some(now));
        // The engine reports a wait again each time it rechecks, so consecutive duplicates are skipped.
        if self.steps.last().is_some_and(|last| last.entry == entry && last.target == target) {
            return;
        }
        if self.steps.len() == MAX_STEPS {
            self.steps.remove(MAX_STEPS / 2);
        }
        self.steps.push(Step { at: now, target, entry });
    }

    pub fn step_views(&self) -> impl Iterator<Item = StepView> {
        self.steps.iter().map(|Step { at, target, entry }| {
            let (kind, text) = entry.describe();
            StepView { at: at.since(self.started), kind, target: target.clone(), text }
        })
    }

    pub fn view(&self, now: Time) -> CallView {
        CallView {
            id: self.id,
            started_at: self.started,
            seconds: self.ended.unwrap_or(now).since(self.started),
            state: self.state,
            error: self.error,
            names: self.labels.clone(),
            target: self.target.clone(),
            attempts: self.attempts,
            waited_seconds: self.waited(now),
            input_tokens: self.charge.map(|charge| charge.usage.input),
            output_tokens: self.charge.map(|charge| charge.usage.output),
            usd: self.charge.map(|charge| charge.usd),
            estimated: self.is_estimated(),
            timeline: self.step_views().collect(),
            prompt: None,
        }
    }
}
