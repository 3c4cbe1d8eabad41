//! Runaway guards: loops, high error rates and spending bursts.
//!
//! A suspect caller is *paced*: its calls are delayed. It is stopped once there is no doubt, or it has wasted too much.
//! Every replica records finished calls as evidence, and checks new calls against it. A *subject* is whatever evidence
//! or a stop applies to: an agent, a task, a user, a conversation or a prompt.

mod errors;
mod repeats;
mod row;
mod rules;
mod spending;
mod stop;
mod turns;

use std::collections::BTreeMap;

use errors::{ErrorStats, Overflows};
use hashlink::LruCache;
use repeats::{Repeats, Shape};
pub(crate) use row::GuardEvent;
pub use rules::GuardRules;
use serde::{Deserialize, Serialize};
use spending::{BurstShare, SpendRate};
pub use stop::{Reason, Stop, Subject};
use turns::TurnStats;
pub use turns::{RepeatedTurn, TurnKind};

use crate::Time;

/// Seconds by which replicas may disagree about the time.
const CLOCK_SKEW_SECS: f64 = 0.005;
const MAX_SUBJECTS: usize = 40_000;
const MAX_CONVERSATIONS: usize = 10_000;
const MAX_STOPS: usize = 10_000;
/// The store keeps up to this many subjects, and as many conversations.
const MAX_SAVED: usize = 2000;

/// A call that is about to be sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallStart {
    pub agent: u64,
    /// The ID of the call's task, or else of its user, or else of its agent.
    pub caller: u64,
    /// The most specific identity to which the call's cost can be attributed.
    pub spender: u64,
    /// The agent is a single program, not a Tidegate key or a service that many people share.
    pub is_single_agent: bool,
    /// The request's length in bytes.
    pub length: u64,
    /// A cheap digest of part of the prompt. Prompts with different outlines are not nearly identical.
    pub outline: u32,
    /// The digests `prompt` and `conversation` are computed only if [`Guards::digests_needed`] asks for them.
    pub prompt: Option<u64>,
    pub conversation: Option<u64>,
    pub turn: Option<RepeatedTurn>,
}

/// A call that has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallEnd {
    pub agent: u64,
    pub caller: u64,
    pub arrived: Time,
    pub cost: f64,
    #[serde(rename = "mistake")]
    pub is_caller_error: bool,
    /// `(request length, (request digest, reply digest))`, if the call was answered or rejected.
    #[serde(rename = "exchange")]
    pub loop_fingerprint: Option<(u64, Option<(u64, u64)>)>,
    #[serde(default)]
    pub outline: u32,
    #[serde(default)]
    pub prompt: Option<u64>,
    #[serde(default)]
    pub conversation: Option<u64>,
    #[serde(default)]
    pub spender: u64,
    #[serde(default)]
    pub turn: Option<RepeatedTurn>,
    /// The request was rejected for exceeding the context length.
    #[serde(default)]
    pub overflowed: bool,
    /// The API key was rejected. That never causes a stop, since the key can be replaced at any moment.
    #[serde(default)]
    pub unauthorized: bool,
}

impl CallEnd {
    /// Whether this call arrived after `end`, and so could be a reaction to the call that ended then.
    fn follows(&self, end: Time) -> bool {
        self.arrived + CLOCK_SKEW_SECS >= end
    }
}

/// The most specific subject responsible for what a guard detected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Culprit {
    Prompt(u64),
    Conversation(u64),
    Caller,
    Spender,
    Agent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GuardAction {
    /// Warn, and delay the call by this many seconds.
    Pace(Reason, f64),
    Stop(Reason, Culprit),
}

impl GuardAction {
    /// The longest pacing delay in seconds, reached just before a caller is stopped.
    pub const MAX_DELAY: f64 = 2.0;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct SubjectState {
    spending: SpendRate,
    share: BurstShare,
    errors: ErrorStats,
    overflows: Overflows,
    repeats: Repeats,
    last_end: Time,
    /// Until this time, one of the subject's prompts or conversations is stopped.
    partly_stopped: Option<Time>,
    #[serde(skip)]
    running: u32,
    /// When a call last looked like part of a loop or a run of errors.
    #[serde(skip)]
    last_suspect: Time,
}

/// The guards' statistics that are saved for replicas that start later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Evidence {
    #[serde(rename = "watches")]
    subjects: Vec<(u64, SubjectState)>,
    turns: Vec<(u64, TurnStats)>,
}

pub struct Guards {
    pub rules: GuardRules,
    subjects: LruCache<u64, SubjectState>,
    turns: LruCache<u64, TurnStats>,
    stops: BTreeMap<u64, Stop>,
}

/// Copies the `MAX_SAVED` entries that were seen last.
fn most_recent<V: Clone>(mut entries: Vec<(&u64, &V)>, last_seen: impl Fn(&V) -> Time) -> Vec<(u64, V)> {
    if entries.len() > MAX_SAVED {
        entries.select_nth_unstable_by_key(MAX_SAVED, |(_, value)| std::cmp::Reverse(last_seen(value)));
    }
    entries.into_iter().take(MAX_SAVED).map(|(id, value)| (*id, value.clone())).collect()
}

impl Default for Guards {
    fn default() -> Guards {
        let (subjects, turns) = (LruCache::new(MAX_SUBJECTS), LruCache::new(MAX_CONVERSATIONS));
        Guards { rules: GuardRules::default(), subjects, turns, stops: BTreeMap::new() }
    }
}

impl Guards {
    pub(crate) fn restore(&mut self, stops: Vec<Stop>, evidence: Evidence) {
        self.stops.extend(stops.into_iter().map(|stop| (stop.subject.id, stop)));
        self.subjects.extend(evidence.subjects);
        self.turns.extend(evidence.turns);
    }

    pub(crate) fn evidence(&self, now: Time) -> Evidence {
        let relevant = self.subjects.iter().filter(|(_, state)| {
            state.spending.has_baseline() || state.is_partly_stopped(now) || now - state.last_end < self.rules.window
        });
        Evidence {
            subjects: most_recent(relevant.collect(), |state| state.partly_stopped.unwrap_or(state.last_end)),
            turns: most_recent(self.turns.iter().collect(), |stats| stats.last_end),
        }
    }

    fn state(&mut self, id: u64) -> &mut SubjectState {
        self.subjects.entry(id).or_insert_with(SubjectState::default)
    }

    pub fn stops(&self, now: Time) -> impl Iterator<Item = &Stop> {
        self.stops.values().filter(move |stop| now < stop.until)
    }

    pub fn stop_by_subject(&self, id: u64, now: Time) -> Option<&Stop> {
        self.stops.get(&id).filter(|stop| now < stop.until)
    }

    /// The active stop on this call that ends last, if any.
    pub fn stop_blocking_call(&self, call: &CallStart, now: Time) -> Option<&Stop> {
        let content_ids = [call.prompt, call.conversation, call.turn.map(|turn| turn.id)];
        let ids = [call.agent, call.caller, call.spender].into_iter().chain(content_ids.into_iter().flatten());
        ids.filter_map(|id| self.stop_by_subject(id, now))
            .filter(|stop| stop.blocks(call.length))
            .max_by_key(|stop| stop.until)
    }

    /// Whether the guards need the call's `(prompt, conversation)` digests. Most calls need neither.
    pub fn digests_needed(&self, call: &CallStart, now: Time) -> (bool, bool) {
        let (caller, agent) = (self.subjects.peek(&call.caller), self.subjects.peek(&call.agent));
        let has_stop = caller.into_iter().chain(agent).any(|state| state.is_partly_stopped(now));
        let caller = caller.filter(|_| self.rules.loop_calls.is_some());
        let has_similar_prompt =
            caller.is_some_and(|state| state.repeats.has_similar(Shape::new(call.length, call.outline)));
        let overflowing = caller.is_some_and(|state| state.overflows.is_recent(&self.rules, now));
        let bursting = agent.is_some_and(|state| state.spending.in_burst());
        (has_stop || has_similar_prompt, has_stop || overflowing || bursting)
    }

    /// Records a call being sent. Returns whether its reply should be compared with earlier ones.
    pub fn note_sent(&mut self, call: &CallStart) -> bool {
        self.rules.loop_calls.is_some()
            && self.state(call.caller).repeats.record_prompt(Shape::new(call.length, call.outline), call.prompt)
    }

    /// The strictest action that any guard requires. The call must already be counted as running.
    pub fn advise(&mut self, call: &CallStart, replicas: usize, now: Time) -> Option<GuardAction> {
        self.state(call.caller).end_expired_stop(now);
        let (rules, caller, agent) = (&self.rules, self.subjects.peek(&call.caller), self.subjects.peek(&call.agent));
        let running = agent.map_or(0.0, |state| f64::from(state.running.saturating_sub(1)) * replicas as f64);
        let share = || self.subjects.peek(&call.spender).map(|state| state.share).unwrap_or_default();
        let single_agent = agent.filter(|_| call.is_single_agent && call.agent != call.caller);
        let actions = [
            call.turn.and_then(|turn| TurnStats::advise(self.turns.peek(&turn.id), turn, rules, now)),
            caller.and_then(|state| state.overflows.advise(call, rules, now)),
            caller.and_then(|state| state.repeats.advise(call.prompt?, rules, now)),
            caller.and_then(|state| state.errors.advise(Culprit::Caller, running, rules, now)),
            single_agent.and_then(|state| state.errors.advise(Culprit::Agent, running, rules, now)),
            agent.and_then(|state| state.spending.advise(call, share, rules, now)),
        ];
        let severity = |action: &GuardAction| if let GuardAction::Pace(_, delay) = action { *delay } else { f64::MAX };
        actions.into_iter().flatten().rev().max_by(|a, b| severity(a).total_cmp(&severity(b)))
    }

    /// Increments the agent's count of local running calls if `begun`, and otherwise decrements it.
    pub fn update_running_count(&mut self, agent: u64, begun: bool) {
        let running = &mut self.state(agent).running;
        *running = if begun { *running + 1 } else { running.saturating_sub(1) };
    }

    /// Records a finished call. Returns whether it is suspect, so that other replicas must hear of it soon.
    pub(crate) fn observe(&mut self, call_end: &CallEnd, now: Time) -> bool {
        self.observe_agent(call_end, now);
        self.observe_caller(call_end, now)
    }

    fn observe_agent(&mut self, call_end: &CallEnd, now: Time) {
        let rules = self.rules;
        let agent = self.state(call_end.agent);
        agent.last_end = agent.last_end.max(now);
        agent.errors.add(call_end, &rules, now);
        if let Some(burst) = agent.spending.add(call_end, &rules, now) {
            let spender = self.state(call_end.spender);
            spender.last_end = now;
            let usd = spender.share.add(burst, call_end.cost);
            self.state(call_end.agent).spending.note_share(call_end.spender, usd);
        }
    }

    fn observe_caller(&mut self, call_end: &CallEnd, now: Time) -> bool {
        let rules = self.rules;
        if let Some(turn) = call_end.turn {
            let turns = TurnStats::after(self.turns.peek(&turn.id), turn, call_end, &rules, now);
            self.turns.insert(turn.id, turns);
        }
        let caller = self.state(call_end.caller);
        caller.end_expired_stop(now);
        if call_end.caller != call_end.agent {
            caller.last_end = now;
            caller.errors.add(call_end, &rules, now);
        }
        let is_repeat = rules.loop_calls.is_some() && {
            caller.overflows.add(call_end, &rules, now);
            caller.repeats.add(call_end, &rules, now) || call_end.turn.is_some() || call_end.overflowed
        };
        if is_repeat || call_end.is_caller_error {
            caller.last_suspect = now;
        }
        is_repeat || call_end.is_caller_error
    }

    /// Makes the loop guard ignore a conversation's first `repeats` repeated turns.
    pub(crate) fn reset_repeat_count(&mut self, id: u64, repeats: u32, now: Time) {
        self.turns.insert(id, TurnStats::ignoring_repeats(repeats, now));
    }

    pub(crate) fn stop(&mut self, stop: Stop, now: Time) {
        if self.stops.len() >= MAX_STOPS {
            self.stops.retain(|_, stop| now < stop.until);
        }
        if self.stops.len() >= MAX_STOPS {
            self.stops.pop_first();
        }
        let rules = self.rules;
        let state = self.state(stop.evidence_from.unwrap_or(stop.subject.id));
        if matches!(stop.reason, Reason::Spending { .. }) {
            state.spending.accept_burst(&rules, now);
        }
        match stop.evidence_from {
            // Keep the evidence, so that the other prompts in the same cycle are stopped too.
            Some(_) => state.partly_stopped = state.partly_stopped.max(Some(stop.until)),
            None if stop.subject.name.is_some() => state.clear_evidence(),
            None => {}
        }
        self.stops.insert(stop.subject.id, stop);
    }

    pub(crate) fn reset(&mut self, id: u64) {
        let evidence_from = self.stops.remove(&id).and_then(|stop| stop.evidence_from);
        self.state(evidence_from.unwrap_or(id)).clear_evidence();
    }
}

impl SubjectState {
    fn is_partly_stopped(&self, now: Time) -> bool {
        self.partly_stopped.is_some_and(|until| now < until)
    }

    fn end_expired_stop(&mut self, now: Time) {
        if self.partly_stopped.take_if(|until| now >= *until).is_some() {
            self.clear_evidence();
        }
    }

    fn clear_evidence(&mut self) {
        (self.errors, self.overflows, self.repeats) = Default::default();
    }
}
