//! The timeline of one call: each wait, attempt and fallback, and the outcome.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidegate_engine::{CallInfo, Event};
use tidegate_policy::{Blocker, Charge, Class, PoolId, Time};

use crate::PromptCacheUse;

/// Once a timeline has this many steps, each new step evicts the one in the middle, so the first and the latest remain.
const MAX_STEPS: usize = 64;
/// Model names come from the caller unvalidated, so they are truncated to this length.
pub(crate) const MAX_MODEL_NAME_BYTES: usize = 200;
/// Only the head and the tail of a long prompt are kept. The tail is longer, as it has the newest messages.
const PROMPT_HEAD_BYTES: usize = 4 << 10;
const PROMPT_TAIL_BYTES: usize = 12 << 10;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Waiting,
    #[default]
    Running,
    Answered,
    Failed,
    Abandoned,
}

impl State {
    pub const NAMES: [&str; 5] = ["waiting", "running", "answered", "failed", "abandoned"];
}

/// What happened in one step. It is formatted as text only when the timeline is read.
#[derive(PartialEq)]
enum StepKind {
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

struct Step {
    at: Time,
    target: Option<Arc<str>>,
    kind: StepKind,
    provider_message: Option<Box<str>>,
}

/// Who made the call, and with which profile and model. `key` is the name of the Tidegate key.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct CallLabels {
    pub key: Option<Box<str>>,
    pub team: Option<Box<str>>,
    pub agent: Option<Box<str>>,
    pub task: Option<Box<str>>,
    pub profile: Box<str>,
    pub model: Box<str>,
}

#[derive(Default)]
pub(crate) struct CallTimeline {
    pub id: u64,
    pub labels: CallLabels,
    pub started_at: Time,
    pub ended_at: Option<Time>,
    pub state: State,
    pub error: Option<Class>,
    pub target: Option<Arc<str>>,
    pub pool: Option<PoolId>,
    pub attempts: u32,
    /// Seconds spent waiting, not counting the current wait, which began at `waiting_since`.
    earlier_wait_secs: f64,
    waiting_since: Option<Time>,
    /// The tokens and cost of all attempts together.
    pub charge: Option<Charge>,
    pub prompt: Option<String>,
    /// The provider's words for the failure that the next step will record.
    pub provider_message: Option<Box<str>>,
    steps: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
pub struct StepView {
    /// Seconds from the call's start.
    pub at: f64,
    pub kind: Cow<'static, str>,
    pub target: Option<Arc<str>>,
    pub text: String,
    /// Kept apart from `text`, since traces must not have it.
    provider_message: Option<Box<str>>,
}

#[derive(Serialize, Deserialize)]
pub struct CallView {
    pub(crate) id: u64,
    pub(crate) started_at: Time,
    seconds: f64,
    state: State,
    error: Option<Class>,
    #[serde(flatten)]
    labels: CallLabels,
    target: Option<Arc<str>>,
    attempts: u32,
    waited_seconds: f64,
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    usd: Option<f64>,
    estimated: bool,
    prompt_cache: Option<PromptCacheUse>,
    timeline: Vec<StepView>,
    /// `None` in listings, which omit the field. `Some(None)` if the prompt was not recorded.
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub(crate) prompt: Option<Option<String>>,
}

pub(crate) fn prompt_excerpt(body: &[u8]) -> String {
    let text = String::from_utf8_lossy;
    let omitted = body.len().saturating_sub(PROMPT_HEAD_BYTES + PROMPT_TAIL_BYTES);
    if omitted == 0 {
        return text(body).into();
    }
    let (head, tail) = (&body[..PROMPT_HEAD_BYTES], &body[PROMPT_HEAD_BYTES + omitted..]);
    format!("{} [{omitted} bytes left out] {}", text(head), text(tail))
}

impl CallLabels {
    pub fn from_call(info: &CallInfo) -> CallLabels {
        CallLabels {
            key: info.key.map(Into::into),
            team: info.team.map(Into::into),
            agent: info.agent.map(Into::into),
            task: info.task.map(Into::into),
            profile: info.profile.into(),
            model: info.model[..info.model.floor_char_boundary(MAX_MODEL_NAME_BYTES)].into(),
        }
    }
}

impl StepKind {
    /// Returns the kind's name in the admin API, and a description of the step.
    fn describe(&self) -> (&'static str, String) {
        match self {
            StepKind::Queued(Some(blocker)) => ("queued", format!("waits for {blocker}")),
            StepKind::Queued(None) => ("queued", "waits for its turn".into()),
            StepKind::Held(why) => ("held", why.to_string()),
            StepKind::Sent(attempt) => ("sent", format!("attempt {attempt}")),
            StepKind::Failed(why) => ("failed", why.to_string()),
            StepKind::Backoff(0.0) => ("backoff", "tries again when the pool lets it".into()),
            StepKind::Backoff(delay) => ("backoff", format!("tries again in {delay:.2} s")),
            StepKind::TargetSkipped(why) => ("passed_over", why.to_string()),
            StepKind::Cached => ("cached", "no target could answer, so the cache did".into()),
            StepKind::Refused(why) => ("refused", why.to_string()),
            StepKind::Ended(State::Abandoned, _) => ("ended", "the caller left".into()),
            StepKind::Ended(_, None) => ("ended", "answered".into()),
            StepKind::Ended(_, Some(class)) => ("ended", format!("failed as {}", class.name())),
        }
    }
}

impl CallTimeline {
    pub fn new(id: u64, labels: CallLabels, now: Time) -> CallTimeline {
        CallTimeline { id, labels, started_at: now, steps: Vec::with_capacity(2), ..CallTimeline::default() }
    }

    pub fn waited(&self, now: Time) -> f64 {
        self.earlier_wait_secs + self.waiting_since.map_or(0.0, |since| now.since(since))
    }

    pub fn is_estimated(&self) -> bool {
        self.charge.is_some_and(|charge| charge.is_estimated())
    }

    /// The outcome's name for metrics, logs and traces. Only meaningful once the call has ended.
    pub fn outcome(&self) -> &'static str {
        self.error.map_or(if self.state == State::Abandoned { "abandoned" } else { "answered" }, Class::name)
    }

    /// Why the call got no answer, in the provider's words or else in Tidegate's.
    pub fn failure_reason(&self, now: Time) -> String {
        if self.state == State::Abandoned {
            let (seconds, waited) = (now.since(self.started_at), self.waited(now));
            return format!("the caller timed out or cancelled after {seconds:.1} s, of which it waited {waited:.1} s");
        }
        let reason = self.steps.iter().rev().find_map(|step| match &step.kind {
            StepKind::Failed(why) | StepKind::Refused(why) => Some(step.provider_message.as_deref().unwrap_or(why)),
            _ => step.provider_message.as_deref(),
        });
        reason.unwrap_or_default().into()
    }

    /// Whether `name` is the call's state, or the class of its error.
    pub fn has_outcome(&self, name: &str) -> bool {
        name == State::NAMES[self.state as usize] || self.error.is_some_and(|class| class.name() == name)
    }

    /// Whether the call did anything but succeed promptly: it failed, was retried or abandoned, fell back to another
    /// target, or waited a second or more.
    pub fn is_troubled(&self, now: Time) -> bool {
        let is_problem = |step: &Step| {
            !matches!(
                step.kind,
                StepKind::Queued(_) | StepKind::Held(_) | StepKind::Sent(_) | StepKind::Ended(State::Answered, _)
            )
        };
        self.waited(now) >= 1.0 || self.steps.iter().any(is_problem)
    }

    pub fn record_event(&mut self, event: &Event, now: Time) {
        let mut target = self.target.clone();
        let (kind, state) = match *event {
            Event::Queued { target: queue, pool, blocker } => {
                // A Tidegate key's own pool comes before any target.
                (self.pool, target) = (Some(pool), target.or_else(|| Some(queue.into())));
                (StepKind::Queued(blocker), State::Waiting)
            }
            Event::Held { why } => (StepKind::Held(why.into()), State::Waiting),
            Event::Withdrawn { .. } => (StepKind::Held("taken back from the server's queue".into()), State::Waiting),
            Event::Retrying { delay, .. } => (StepKind::Backoff(delay), State::Waiting),
            Event::Sent { attempt, .. } => {
                self.attempts = attempt;
                (StepKind::Sent(attempt), State::Running)
            }
            Event::AttemptFailed { class, status, cause, .. } => {
                let status = status.map(|status| format!(" ({})", status.as_u16())).unwrap_or_default();
                let colon = if cause.is_empty() { "" } else { ": " };
                (StepKind::Failed(format!("{}{status}{colon}{cause}", class.name()).into()), State::Running)
            }
            Event::PassedOver { target: skipped, why, .. } => {
                target = Some(skipped.into());
                (StepKind::TargetSkipped(why.into()), self.state)
            }
            Event::Cached => {
                (self.target, self.pool, target) = (Some("cache".into()), None, None);
                (StepKind::Cached, State::Running)
            }
            Event::Refused { message, .. } => (StepKind::Refused(message.into()), self.state),
            Event::Charged { target, charge } => {
                self.target.get_or_insert_with(|| target.into());
                return charge.add_to(&mut self.charge);
            }
            Event::Finished { failure, .. } => {
                self.error = failure;
                let state = if failure.is_some() { State::Failed } else { State::Answered };
                (StepKind::Ended(state, failure), state)
            }
            Event::Abandoned { .. } => (StepKind::Ended(State::Abandoned, None), State::Abandoned),
            _ => return,
        };
        self.earlier_wait_secs = self.waited(now);
        self.waiting_since = (state == State::Waiting).then_some(now);
        self.state = state;
        self.ended_at = matches!(kind, StepKind::Ended(..)).then_some(now);
        let provider_message = self.provider_message.take();
        // The engine reports a wait again each time it rechecks, so consecutive duplicates are skipped.
        if self.steps.last().is_some_and(|last| last.kind == kind && last.target == target) {
            return;
        }
        if self.steps.len() == MAX_STEPS {
            self.steps.remove(MAX_STEPS / 2);
        }
        self.steps.push(Step { at: now, target, kind, provider_message });
    }

    pub fn step_views(&self) -> impl Iterator<Item = StepView> {
        self.steps.iter().map(|Step { at, target, kind, provider_message }| {
            let (name, text) = kind.describe();
            let (at, provider_message) = (at.since(self.started_at), provider_message.clone());
            StepView { at, kind: name.into(), target: target.clone(), text, provider_message }
        })
    }

    pub fn view(&self, now: Time) -> CallView {
        CallView {
            id: self.id,
            started_at: self.started_at,
            seconds: self.ended_at.unwrap_or(now).since(self.started_at),
            state: self.state,
            error: self.error,
            labels: self.labels.clone(),
            target: self.target.clone(),
            attempts: self.attempts,
            waited_seconds: self.waited(now),
            input_tokens: self.charge.map(|charge| charge.usage.input),
            output_tokens: self.charge.map(|charge| charge.usage.output),
            usd: self.charge.map(|charge| charge.usd),
            estimated: self.is_estimated(),
            prompt_cache: self.charge.as_ref().map(PromptCacheUse::of),
            timeline: self.step_views().collect(),
            prompt: None,
        }
    }
}
