//! Prompts that are sent again and get the same reply.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{CallEnd, Culprit, GuardAction, GuardRules, Reason};
use crate::Time;

/// How many recent prompts a new one is compared with, and so the longest cycle that is seen.
const MAX_PROMPTS: usize = 32;
/// Prompts whose lengths differ by more bytes than this are not nearly identical.
const LENGTH_SLACK: u64 = 64;
/// Threads in a loop have seen the same answer this many times each. Fewer rounds may be sampling.
const MIN_ROUNDS: u32 = 2;
/// More calls at once than this are a wave of samples.
const MAX_THREADS: u32 = 16;
/// A call that arrives soon after an answer is a reaction to it, whatever else is going on. Soon is a tenth of the
/// time that an answer takes, within these bounds in seconds.
const REACTION: (f64, f64) = (0.02, 0.1);

/// A prompt's length, and its digest if that was worked out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct PromptKey(u64, Option<u64>);

impl PromptKey {
    fn may_be(self, length: u64, prompt: u64) -> bool {
        self.1.map_or(self.0.abs_diff(length) <= LENGTH_SLACK, |own| own == prompt)
    }
}

/// A prompt with its reply.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Exchange {
    prompt: u64,
    reply: u64,
    length: u64,
    rejected: bool,
    first_end: Time,
    last_end: Time,
    /// The number of its latest call among the caller's.
    number: u64,
    /// Its calls in a row, and how many of them waited for the one before.
    calls: u32,
    rounds: u32,
    round_end: Time,
}

/// A call that brought something new, or whose reply was not compared.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct NewExchange {
    number: u64,
    arrived: Time,
    ended: Time,
    uncompared: Option<PromptKey>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Repeats {
    asked: VecDeque<PromptKey>,
    exchanges: VecDeque<Exchange>,
    ended: u64,
    last_novel: NewExchange,
    /// The number of the latest call that repeated an exchange, and when it ended.
    last_repeat: (u64, Time),
    #[serde(default)]
    last_repeat_arrived: Time,
    /// Calls in a row that repeated any exchange, and what they cost.
    stale: u32,
    waste: f64,
}

fn push_recent<T>(list: &mut VecDeque<T>, item: T) {
    if list.len() == MAX_PROMPTS {
        list.pop_front();
    }
    list.push_back(item);
}

impl Exchange {
    fn is_sure_loop(&self, limit: u32) -> bool {
        let from_threads = self.rounds >= MIN_ROUNDS && self.calls <= self.rounds.saturating_mul(MAX_THREADS);
        self.rounds >= limit || (self.calls >= limit && from_threads)
    }

    /// Takes from its run of calls whatever the caller's other work explains.
    fn discount(&mut self, others: [NewExchange; 2], conduct: &CallEnd, rules: &GuardRules, now: Time) {
        let soon = (0.1 * (now - conduct.arrived)).clamp(REACTION.0, REACTION.1);
        let (gap, since) = (conduct.arrived - self.last_end, others.map(|other| other.number > self.number));
        let is_between = |other: &NewExchange| other.arrived >= self.last_end && other.ended <= conduct.arrived;
        if others.iter().zip(since).any(|(other, since)| since && is_between(other)) || !rules.is_tight(gap) {
            (self.calls, self.rounds) = (0, 0);
        } else if since.contains(&true) && !(conduct.follows(self.last_end) && gap < soon) {
            // It ran beside this one, and may or may not be another user's.
            (self.calls, self.rounds) = (self.calls / 2, self.rounds / 2);
        }
    }
}

impl Repeats {
    pub fn has_one_like(&self, length: u64) -> bool {
        self.asked.iter().any(|asked| asked.0.abs_diff(length) <= LENGTH_SLACK)
    }

    /// Says whether it may have been asked before.
    pub fn note_asked(&mut self, length: u64, prompt: Option<u64>) -> bool {
        let seen = prompt.is_some_and(|prompt| self.asked.iter().any(|asked| asked.may_be(length, prompt)));
        if let Some(index) = self.asked.iter().rposition(|asked| *asked == PromptKey(length, prompt)) {
            self.asked.remove(index);
        }
        push_recent(&mut self.asked, PromptKey(length, prompt));
        seen
    }

    /// Says whether the call brings a tight loop nearer to its stop.
    pub fn add(&mut self, conduct: &CallEnd, rules: &GuardRules, now: Time) -> bool {
        let Some((length, digests)) = conduct.exchange else { return false };
        let asked = PromptKey(length, conduct.prompt);
        self.note_asked(length, conduct.prompt);
        self.ended += 1;
        let Some((prompt, reply)) = digests else {
            // The first of several threads is sent before anything says that it is worth comparing.
            let is_first_of =
                |known: &&mut Exchange| asked.may_be(known.length, known.prompt) && !conduct.follows(known.first_end);
            match self.exchanges.back_mut().filter(is_first_of) {
                Some(exchange) => exchange.calls += 1,
                None => self.note_novel(Some(asked), conduct, now),
            }
            return false;
        };
        let index = self.exchanges.iter().position(|known| (known.prompt, known.reply) == (prompt, reply));
        let Some(mut exchange) = index.and_then(|index| self.exchanges.remove(index)) else {
            self.add_exchange(prompt, reply, length, conduct, now);
            return false;
        };
        let ((number, ended), arrived) = (self.last_repeat, self.last_repeat_arrived);
        exchange.discount(
            [self.last_novel, NewExchange { number, arrived, ended, uncompared: None }],
            conduct,
            rules,
            now,
        );
        if exchange.rounds == 0 || conduct.follows(exchange.round_end) {
            (exchange.rounds, exchange.round_end) = (exchange.rounds + 1, now);
        }
        (exchange.calls, exchange.last_end, exchange.number) = (exchange.calls + 1, now, self.ended);
        self.exchanges.push_back(exchange);
        if conduct.arrived - self.last_repeat.1 > rules.polling_gap {
            (self.stale, self.waste) = (0, 0.0);
        }
        // A sample that was sent before the first answer came is no waste.
        if conduct.follows(exchange.first_end) {
            (self.stale, self.waste) = (self.stale.saturating_add(1), self.waste + conduct.cost);
        }
        (self.last_repeat, self.last_repeat_arrived) = ((self.ended, now), conduct.arrived);
        self.stale as usize <= MAX_PROMPTS
    }

    fn note_novel(&mut self, uncompared: Option<PromptKey>, conduct: &CallEnd, now: Time) {
        self.last_novel = NewExchange { number: self.ended, arrived: conduct.arrived, ended: now, uncompared };
        (self.stale, self.waste) = (0, 0.0);
    }

    fn add_exchange(&mut self, prompt: u64, reply: u64, length: u64, conduct: &CallEnd, now: Time) {
        // Another answer to one prompt shows that it is being sampled.
        for other in self.exchanges.iter_mut().filter(|other| other.prompt == prompt) {
            (other.calls, other.rounds) = (0, 0);
        }
        let first = Some(self.last_novel).filter(|novel| novel.uncompared.is_some_and(|it| it.may_be(length, prompt)));
        let exchange = Exchange {
            prompt,
            reply,
            length,
            rejected: conduct.mistake || conduct.overflowed,
            first_end: now,
            last_end: now,
            number: self.ended,
            calls: 1 + u32::from(first.is_some()),
            rounds: 1 + u32::from(first.is_some_and(|first| conduct.follows(first.ended))),
            round_end: now,
        };
        push_recent(&mut self.exchanges, exchange);
        self.note_novel(None, conduct, now);
    }

    pub fn advise(&self, prompt: u64, rules: &GuardRules, now: Time) -> Option<GuardAction> {
        let exchange = self.exchanges.iter().rfind(|known| known.prompt == prompt)?;
        let paused = now.since(self.last_repeat.1.max(exchange.last_end));
        let limit = rules.loop_calls.filter(|_| paused <= rules.polling_gap)?;
        let in_a_run = exchange.rounds > 1
            && (exchange.number >= self.last_repeat.0 || self.last_repeat_arrived < exchange.last_end);
        let in_the_cycle = exchange.number >= self.last_novel.number;
        let (stale, waste) = if in_the_cycle { (self.stale, self.waste) } else { (0, 0.0) };
        let calls = stale.max(if in_a_run { exchange.calls } else { 0 });
        let paced = rules.paced_repeats(calls)?;
        let reason = if exchange.rejected { Reason::SameRejection { calls } } else { Reason::SamePrompt { calls } };
        Some(if in_a_run && exchange.is_sure_loop(limit) && rules.is_tight(paused) {
            GuardAction::Stop(reason, Culprit::Prompt(prompt))
        } else if waste > rules.waste_usd && rules.paced_repeats(calls - 1).is_some() {
            GuardAction::Stop(Reason::Waste { calls, usd: waste }, Culprit::Prompt(prompt))
        } else {
            GuardAction::Pace(reason, rules.delay(paced, waste, paused))
        })
    }
}
