//! Detects loops in which a prompt is resent and gets the same reply.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{CallEnd, Culprit, GuardAction, GuardRules, Reason};
use crate::Time;

/// The number of recent prompts compared with a new one, which is also the longest detectable cycle.
const MAX_PROMPTS: usize = 32;
/// Prompts whose lengths differ by more bytes than this are not nearly identical.
const LENGTH_SLACK: u64 = 64;
/// Identical concurrent calls (a round) are a loop only after this many rounds. One round may be deliberate sampling.
const MIN_ROUNDS: u32 = 2;
/// If rounds average more identical calls than this, the caller is assumed to be sampling several replies on purpose.
const MAX_CALLS_PER_ROUND: u32 = 16;
/// A call counts as a reaction to an answer, even amid other traffic, if it arrives within a tenth of its own duration
/// after that answer. That interval is clamped to this `(min, max)`.
const REACTION_SECS: (f64, f64) = (0.02, 0.1);

/// What is known of a prompt without its digest: its length in the low half, and its outline in the high half.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Shape(u64);

impl Shape {
    pub fn new(length: u64, outline: u32) -> Shape {
        Shape(length ^ u64::from(outline) << 32)
    }

    fn is_similar(self, other: Shape) -> bool {
        self.0.abs_diff(other.0) <= LENGTH_SLACK
    }
}

/// A prompt's shape, and its digest if computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct PromptKey(Shape, Option<u64>);

impl PromptKey {
    fn may_match(self, shape: Shape, prompt: u64) -> bool {
        self.1.map_or(self.0.is_similar(shape), |digest| digest == prompt)
    }
}

/// A prompt and its reply, both as digests.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Exchange {
    prompt: u64,
    reply: u64,
    #[serde(rename = "length")]
    shape: Shape,
    rejected: bool,
    first_end: Time,
    last_end: Time,
    /// The sequence number of its latest call among the caller's calls.
    number: u64,
    /// Consecutive calls with this prompt and reply.
    calls: u32,
    /// Sequential rounds of those calls. Calls that overlap a round's first call belong to that round.
    rounds: u32,
    round_end: Time,
}

/// The sequence number and timing of a finished call.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct CallRecord {
    number: u64,
    arrived: Time,
    ended: Time,
    /// The call's prompt, if its reply was not compared with earlier ones.
    uncompared: Option<PromptKey>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Repeats {
    #[serde(rename = "asked")]
    prompts: VecDeque<PromptKey>,
    exchanges: VecDeque<Exchange>,
    #[serde(rename = "ended")]
    finished_calls: u64,
    /// The latest call that had a new prompt or reply, or whose reply was not compared.
    #[serde(rename = "last_novel")]
    last_new: CallRecord,
    /// The sequence number of the latest call that repeated an exchange, and when that call ended.
    last_repeat: (u64, Time),
    #[serde(default)]
    last_repeat_arrived: Time,
    /// Calls in a row that repeated any exchange, and what they cost.
    #[serde(rename = "stale")]
    repeats_in_a_row: u32,
    waste: f64,
}

fn push_and_trim<T>(list: &mut VecDeque<T>, item: T) {
    if list.len() == MAX_PROMPTS {
        list.pop_front();
    }
    list.push_back(item);
}

impl Exchange {
    fn is_certain_loop(&self, limit: u32) -> bool {
        let is_concurrent_loop =
            self.rounds >= MIN_ROUNDS && self.calls <= self.rounds.saturating_mul(MAX_CALLS_PER_ROUND);
        self.rounds >= limit || (self.calls >= limit && is_concurrent_loop)
    }

    /// Resets or halves the repeat counts if the caller paused or did other work in between.
    fn reduce_counts(&mut self, other_calls: [CallRecord; 2], call_end: &CallEnd, rules: &GuardRules, now: Time) {
        let reaction_secs = (0.1 * (now - call_end.arrived)).clamp(REACTION_SECS.0, REACTION_SECS.1);
        let gap = call_end.arrived - self.last_end;
        // Among concurrent calls, one often arrives just after another's answer by chance.
        let is_sequential = self.calls <= self.rounds + 1;
        let is_reaction = is_sequential && call_end.follows(self.last_end) && gap < reaction_secs;
        let is_newer = |other: &CallRecord| other.number > self.number;
        let is_between = |other: &CallRecord| other.arrived >= self.last_end && other.ended <= call_end.arrived;
        if other_calls.iter().any(|other| is_newer(other) && is_between(other)) || !rules.is_tight(gap) {
            (self.calls, self.rounds) = (0, 0);
        } else if other_calls.iter().any(is_newer) && !is_reaction {
            // The other call overlapped this one, and may belong to another user.
            (self.calls, self.rounds) = (self.calls / 2, self.rounds / 2);
        }
    }
}

impl Repeats {
    pub fn has_similar(&self, shape: Shape) -> bool {
        self.prompts.iter().any(|key| key.0.is_similar(shape))
    }

    /// Records a prompt. Returns whether it may have been sent before.
    pub fn record_prompt(&mut self, shape: Shape, prompt: Option<u64>) -> bool {
        let may_be_repeat = prompt.is_some_and(|prompt| self.prompts.iter().any(|key| key.may_match(shape, prompt)));
        if let Some(index) = self.prompts.iter().rposition(|key| *key == PromptKey(shape, prompt)) {
            self.prompts.remove(index);
        }
        push_and_trim(&mut self.prompts, PromptKey(shape, prompt));
        may_be_repeat
    }

    /// Records a finished call. Returns whether it repeated a known exchange, in a streak of at most `MAX_PROMPTS`.
    pub fn add(&mut self, call_end: &CallEnd, rules: &GuardRules, now: Time) -> bool {
        let Some((length, digests)) = call_end.loop_fingerprint else { return false };
        let shape = Shape::new(length, call_end.outline);
        let key = PromptKey(shape, call_end.prompt);
        self.record_prompt(shape, call_end.prompt);
        self.finished_calls += 1;
        let Some((prompt, reply)) = digests else {
            // The first of several concurrent calls has no reply digest, since nothing yet suggested a repeat.
            let is_first_call_of =
                |known: &&mut Exchange| key.may_match(known.shape, known.prompt) && !call_end.follows(known.first_end);
            match self.exchanges.back_mut().filter(is_first_call_of) {
                Some(exchange) => exchange.calls += 1,
                None => self.end_repeat_streak(Some(key), call_end, now),
            }
            return false;
        };
        let index = self.exchanges.iter().position(|known| (known.prompt, known.reply) == (prompt, reply));
        let Some(mut exchange) = index.and_then(|index| self.exchanges.remove(index)) else {
            self.add_exchange(prompt, reply, shape, call_end, now);
            return false;
        };
        let ((number, ended), arrived) = (self.last_repeat, self.last_repeat_arrived);
        let last_repeat = CallRecord { number, arrived, ended, uncompared: None };
        exchange.reduce_counts([self.last_new, last_repeat], call_end, rules, now);
        if exchange.rounds == 0 || call_end.follows(exchange.round_end) {
            (exchange.rounds, exchange.round_end) = (exchange.rounds + 1, now);
        }
        exchange.calls += 1;
        exchange.last_end = now;
        exchange.number = self.finished_calls;
        self.exchanges.push_back(exchange);
        if call_end.arrived - self.last_repeat.1 > rules.polling_gap {
            (self.repeats_in_a_row, self.waste) = (0, 0.0);
        }
        // A call sent before the first answer arrived is parallel sampling, so it does not count as waste.
        if call_end.follows(exchange.first_end) {
            (self.repeats_in_a_row, self.waste) = (self.repeats_in_a_row.saturating_add(1), self.waste + call_end.cost);
        }
        (self.last_repeat, self.last_repeat_arrived) = ((self.finished_calls, now), call_end.arrived);
        self.repeats_in_a_row as usize <= MAX_PROMPTS
    }

    fn end_repeat_streak(&mut self, uncompared: Option<PromptKey>, call_end: &CallEnd, now: Time) {
        self.last_new = CallRecord { number: self.finished_calls, arrived: call_end.arrived, ended: now, uncompared };
        (self.repeats_in_a_row, self.waste) = (0, 0.0);
    }

    fn add_exchange(&mut self, prompt: u64, reply: u64, shape: Shape, call_end: &CallEnd, now: Time) {
        // A different reply to the same prompt indicates sampling, not a loop.
        for other in self.exchanges.iter_mut().filter(|other| other.prompt == prompt) {
            (other.calls, other.rounds) = (0, 0);
        }
        // The previous call may have had this prompt too, with a reply that was not compared.
        let first_call = self.last_new.uncompared.filter(|key| key.may_match(shape, prompt)).map(|_| self.last_new);
        let exchange = Exchange {
            prompt,
            reply,
            shape,
            rejected: call_end.is_caller_error || call_end.overflowed,
            first_end: now,
            last_end: now,
            number: self.finished_calls,
            calls: 1 + u32::from(first_call.is_some()),
            rounds: 1 + u32::from(first_call.is_some_and(|first| call_end.follows(first.ended))),
            round_end: now,
        };
        push_and_trim(&mut self.exchanges, exchange);
        self.end_repeat_streak(None, call_end, now);
    }

    pub fn advise(&self, prompt: u64, rules: &GuardRules, now: Time) -> Option<GuardAction> {
        let exchange = self.exchanges.iter().rfind(|known| known.prompt == prompt)?;
        let paused_secs = now.since(self.last_repeat.1.max(exchange.last_end));
        let limit = rules.loop_calls.filter(|_| paused_secs <= rules.polling_gap)?;
        let repeats_back_to_back = exchange.rounds > 1
            && (exchange.number >= self.last_repeat.0 || self.last_repeat_arrived < exchange.last_end);
        let seen_since_new_exchange = exchange.number >= self.last_new.number;
        let (repeats_in_a_row, waste) =
            if seen_since_new_exchange { (self.repeats_in_a_row, self.waste) } else { (0, 0.0) };
        let calls = repeats_in_a_row.max(if repeats_back_to_back { exchange.calls } else { 0 });
        let paced = rules.paced_repeats(calls)?;
        let reason = if exchange.rejected { Reason::SameRejection { calls } } else { Reason::SamePrompt { calls } };
        Some(if repeats_back_to_back && exchange.is_certain_loop(limit) && rules.is_tight(paused_secs) {
            GuardAction::Stop(reason, Culprit::Prompt(prompt))
        } else if waste > rules.waste_usd && rules.paced_repeats(calls - 1).is_some() {
            GuardAction::Stop(Reason::Waste { calls, usd: waste }, Culprit::Prompt(prompt))
        } else {
            GuardAction::Pace(reason, rules.delay(paced, waste, paused_secs))
        })
    }
}
