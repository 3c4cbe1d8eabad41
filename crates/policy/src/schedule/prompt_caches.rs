//! Coalesces cache writes: of the calls that share a cold prefix, one (the *writer*) goes first and the rest wait.

use hashlink::LruCache;

use super::cache_behavior::{CacheBehavior, Timing};
use super::prefix_index::PrefixIndex;
use super::{Arrival, CacheScope, Prompt};
use crate::{CallId, CircuitId, FastHashMap, Priority, Time, Usage};

/// Vendors cache from 1,024 tokens. This is less, because the count is an estimate.
const MIN_CACHED_TOKENS: f64 = 900.0;
/// A call waits only for a prefix that is at least this share of its cold input.
const MIN_SHARED_SHARE: f64 = 0.05;
/// A call that has waited for one prefix waits for a longer one only if that adds this share of its whole prompt.
const MIN_SECOND_SHARE: f64 = 0.5;
/// A call waits for at most this many writers in turn.
const MAX_WRITERS_AWAITED: u8 = 3;
/// How long a call waits for a writer that is itself still queued.
const MAX_WAIT_FOR_UNSENT_SECS: f64 = 60.0;
/// The share of the caller's timeout for which a call waits for a writer that has been sent. A reply that is not
/// streamed may need nearly all of that timeout.
const TIMEOUT_SHARE: f64 = 0.05;
const STREAMED_TIMEOUT_SHARE: f64 = 0.25;
const UNDECLARED_TIMEOUT_SECS: f64 = 100.0;
const MAX_TARGETS: usize = 10_000;

#[derive(Clone, Copy)]
struct Writer {
    call: CallId,
    /// An earlier writer timed out. If this one does too, the prefix is taken to be cached behind slow replies.
    is_replacement: bool,
}

/// A call that has a prompt, from its arrival until the provider has processed the prompt.
pub(super) struct PromptState {
    arrived: Time,
    awaited: Option<CallId>,
    writers_awaited: u8,
    /// When it began to wait for a writer that had been sent.
    waiting_since: Option<Time>,
    /// The tokens that were warm when it began to wait.
    warm_at_first: Option<f64>,
    /// The prefix that the call may read, in estimated tokens.
    expected: Option<(Timing, f64)>,
    /// The keys of the prefixes that the call is the writer of.
    written: Vec<u64>,
}

/// A call that others may wait for.
struct Write {
    priority: Priority,
    /// Set when the call is sent.
    times_out: Option<Time>,
    waiters: Vec<CallId>,
}

pub(super) struct PromptCaches {
    pub index: PrefixIndex,
    behaviors: LruCache<CircuitId, CacheBehavior>,
    writers: FastHashMap<u64, Writer>,
    writes: FastHashMap<CallId, Write>,
}

impl PromptState {
    pub fn new(arrived: Time) -> PromptState {
        PromptState {
            arrived,
            awaited: None,
            writers_awaited: 0,
            waiting_since: None,
            warm_at_first: None,
            expected: None,
            written: Vec::new(),
        }
    }
}

impl Default for PromptCaches {
    fn default() -> PromptCaches {
        let (index, writers, writes) = Default::default();
        PromptCaches { index, behaviors: LruCache::new(MAX_TARGETS), writers, writes }
    }
}

impl PromptCaches {
    fn behavior(&self, circuit: CircuitId) -> CacheBehavior {
        self.behaviors.peek(&circuit).copied().unwrap_or_default()
    }

    pub fn forget_behavior(&mut self, circuit: CircuitId) {
        self.behaviors.remove(&circuit);
    }

    /// The writer of the longest prefix that is enough longer than the `warm` tokens to be worth a wait.
    fn writer_for(&self, scope: CacheScope, prompt: &Prompt, warm: f64) -> Option<(Writer, f64)> {
        let min_tokens = warm + MIN_CACHED_TOKENS.max(MIN_SHARED_SHARE * (prompt.tokens - warm));
        let mut prefixes = prompt.prefixes.iter().rev().take_while(|prefix| prefix.tokens >= min_tokens);
        prefixes.find_map(|prefix| Some((*self.writers.get(&scope.key(prefix))?, prefix.tokens)))
    }

    /// If the call should wait for a writer, returns when to ask again at the latest.
    pub fn wait_until(&mut self, arrival: &Arrival, state: &mut PromptState, warm: f64, now: Time) -> Option<Time> {
        let prompt = arrival.prompt.as_deref().filter(|_| arrival.priority != Priority::Interactive)?;
        let (writer, tokens) = self.writer_for(arrival.scope, prompt, warm)?;
        if warm > *state.warm_at_first.get_or_insert(warm) && tokens - warm < MIN_SECOND_SHARE * prompt.tokens {
            return None;
        }
        let is_worth_it = self.behavior(arrival.circuit).is_worth_waiting_for(tokens, arrival.expects_cache(), now);
        let write = self.writes.get_mut(&writer.call).filter(|_| is_worth_it)?;
        let until = match write.times_out {
            Some(times_out) => {
                let share = if arrival.is_streamed { STREAMED_TIMEOUT_SHARE } else { TIMEOUT_SHARE };
                let max_secs = share * arrival.timeout.unwrap_or(UNDECLARED_TIMEOUT_SECS);
                times_out.min(*state.waiting_since.get_or_insert(now) + max_secs)
            }
            None if write.priority > arrival.priority => return None,
            None => state.arrived + arrival.fallback_after.unwrap_or(f64::MAX).min(MAX_WAIT_FOR_UNSENT_SECS),
        };
        let until = Some(until.min(state.arrived + arrival.max_wait / 2.0)).filter(|until| now < *until)?;
        if state.awaited != Some(writer.call) {
            if state.writers_awaited == MAX_WRITERS_AWAITED {
                return None;
            }
            (state.awaited, state.writers_awaited) = (Some(writer.call), state.writers_awaited + 1);
            write.waiters.push(arrival.call);
        }
        Some(until)
    }

    /// Makes a call that waits no longer the writer of its cold prefixes. Returns the share of its input that it is
    /// expected to read from the cache.
    pub fn release(&mut self, arrival: &Arrival, state: &mut PromptState, warm: f64, now: Time) -> f64 {
        let Some(prompt) = arrival.prompt.as_deref() else { return 0.0 };
        let behavior = self.behavior(arrival.circuit);
        let is_likely_hit = |tokens| behavior.hit_rate(tokens, arrival.expects_cache()) > 0.5;
        let has_timed_out = |writer: &Writer| self.writes[&writer.call].times_out.is_some_and(|at| now >= at);
        state.expected = match self.writer_for(arrival.scope, prompt, warm) {
            Some((writer, tokens)) if has_timed_out(&writer) && !writer.is_replacement => {
                Some((Timing::AfterTimeout, tokens))
            }
            Some((_, tokens)) if state.awaited.is_some() => Some((Timing::Waited, tokens)),
            Some((writer, tokens)) => (!has_timed_out(&writer)).then_some((Timing::Concurrent, tokens)),
            None if warm < MIN_CACHED_TOKENS => None,
            None => Some((if state.awaited.is_some() { Timing::Waited } else { Timing::Warm }, warm)),
        };
        let cold = prompt.prefixes.iter().filter(|prefix| prefix.tokens >= warm + MIN_CACHED_TOKENS);
        for prefix in cold.filter(|prefix| prefix.is_written && is_likely_hit(prefix.tokens)) {
            let key = arrival.scope.key(prefix);
            let current = self.writers.get(&key);
            if current.is_none_or(|writer| has_timed_out(writer) && !writer.is_replacement) {
                self.writers.insert(key, Writer { call: arrival.call, is_replacement: current.is_some() });
                state.written.push(key);
            }
        }
        if !state.written.is_empty() {
            let write = Write { priority: arrival.priority, times_out: None, waiters: Vec::new() };
            self.writes.insert(arrival.call, write);
        }
        if is_likely_hit(warm) { (warm / prompt.tokens).min(1.0) } else { 0.0 }
    }

    /// Starts a writer's time. Its waiters are added to `woken`, so that they set their timers.
    pub fn record_sent(&mut self, arrival: &Arrival, woken: &mut Vec<CallId>, now: Time) {
        let tokens = arrival.prompt.as_ref().map_or(0.0, |prompt| prompt.tokens);
        // If the reply will show when the prompt has been processed, a timeout is needed only against a stall.
        let timeout = self.behavior(arrival.circuit).prefill_secs(tokens) * if arrival.shows_start { 2.0 } else { 1.0 };
        if let Some(write) = self.writes.get_mut(&arrival.call) {
            write.times_out = Some(now + timeout);
            woken.extend(&write.waiters);
        }
    }

    /// Compares the call's usage with what it was expected to read. Only the first report counts.
    pub fn record_usage(&mut self, arrival: &Arrival, state: &mut PromptState, usage: &Usage, now: Time) {
        let Some(prompt) = arrival.prompt.as_deref().filter(|_| usage.input > 0) else { return };
        let read = prompt.tokens * usage.cache_read as f64 / usage.input as f64;
        let marked = prompt.prefixes.last().filter(|_| prompt.has_marks).map_or(0.0, |prefix| prefix.tokens);
        // Marks that cause no write show at once that there is no cache, before the waiting calls count on one.
        let ignores_marks = !state.written.is_empty() && marked > 0.0 && usage.cache_write == 0 && read == 0.0;
        if let Some((timing, tokens)) = state.expected.take().or(ignores_marks.then_some((Timing::Warm, marked))) {
            let behavior = self.behaviors.entry(arrival.circuit).or_insert_with(CacheBehavior::default);
            behavior.record(timing, tokens, read >= tokens / 2.0, now);
        }
    }

    /// Ends the call's part as a writer, whether or not it succeeded, and adds its waiters to `woken`.
    pub fn end_write(&mut self, call: CallId, state: &mut PromptState, woken: &mut Vec<CallId>) {
        for key in state.written.drain(..) {
            if self.writers.get(&key).is_some_and(|writer| writer.call == call) {
                self.writers.remove(&key);
            }
        }
        woken.extend(self.writes.remove(&call).into_iter().flat_map(|write| write.waiters));
    }
}
