//! A circuit breaker and a retry budget for one model at one provider.
//!
//! Failures return instantly while answers take seconds, so in completion order even a 5% failure rate looks like
//! consecutive failures. Calls are therefore evaluated in send order, and a call still in flight breaks a streak of
//! failures. Only a request's first failure counts. An open breaker is tested by one *probe* after each cooldown. A
//! few requests that have not failed themselves may test it sooner; such a call is a *trial*.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::failure_history::BadRequests;
use crate::{CallId, TargetHealth, Time};

/// The number of recent calls kept for evaluation.
const MAX_CALLS: usize = 2048;
/// Heavy traffic produces streaks of failures by chance. At this many calls in the window, and at each fourfold
/// increase, opening the breaker takes one more failure.
const BUSY_CALLS: usize = 128;
/// At a target that often fails, a streak opens the breaker only if it is this unlikely, or has `CERTAIN_STREAK` calls.
const UNLIKELY_STREAK_PROBABILITY: f64 = 1e-4;
const CERTAIN_STREAK: f64 = 20.0;
/// The number of calls over which a target's failure rate is measured.
const SAMPLE_CALLS: usize = 64;
const MAX_PROBE_SECS: f64 = 600.0;
/// An open breaker expires if it is not probed for this long, or for three cooldowns if that is longer.
const STALE_SECS: f64 = 60.0;
/// The retries allowed in a burst. Time refills this budget, and first attempts and answers earn more.
const RETRY_BUDGET: f64 = 20.0;
const RETRY_REFILL_PER_SEC: f64 = 1.0;
const RETRIES_EARNED_PER_FIRST_ATTEMPT: f64 = 0.1;
const RETRIES_EARNED_PER_ANSWER: f64 = 4.0;
/// Earned retries beyond `RETRY_BUDGET` decay over this time.
const RETRY_SURPLUS_DECAY_SECS: f64 = 10.0;
/// The trials that an open breaker allows at once.
const TRIAL_BURST: f64 = 3.0;
const TRIAL_REFILL_PER_SEC: f64 = 1.0;
/// Extra trials for requests that just arrived or cannot wait, so that an earlier group cannot use up every trial.
const EXTRA_TRIALS: f64 = 2.0;
/// A trial that has not failed within this many seconds is assumed to be succeeding.
const TRIAL_SUCCESS_SECS: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BreakerRules {
    pub enabled: bool,
    /// The consecutive failures that open the breaker.
    pub failures: u32,
    /// The breaker also opens if the last `window` seconds had at least `min_calls` calls, and this share failed.
    pub failure_rate: f64,
    pub min_calls: u32,
    pub window: f64,
    pub cooldown: f64,
}

impl Default for BreakerRules {
    fn default() -> BreakerRules {
        BreakerRules { enabled: true, failures: 5, failure_rate: 0.5, min_calls: 20, window: 30.0, cooldown: 10.0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallOutcome {
    Pending,
    Answered,
    Failed,
    /// Throttled, invalid or abandoned, which says nothing about the provider's health.
    Inconclusive,
    NotSent,
}

/// A breaker's state, ordered from healthy to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BreakerState {
    #[default]
    Closed,
    /// Half-open: the cooldown is over, and one call tests whether the provider has recovered.
    Probing,
    Open,
}

/// Why a call may not be sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BreakerError {
    /// The outage is `age` seconds old. `wait` is the seconds until the next probe, or zero if it or a trial is due.
    /// `in_doubt` means that the outage is unconfirmed: it has just begun, or a trial is in flight.
    Open { wait: f64, age: f64, in_doubt: bool },
    /// The retry budget is exhausted. `hopeful` means that the provider still answers some calls.
    NoRetryLeft { hopeful: bool },
}

/// The properties of a call that determine whether a breaker lets it through.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BreakerRequest {
    /// For a retry: the amount still to be charged to the retry budget.
    pub retries: Option<f64>,
    /// The request has not failed at this target.
    pub has_not_failed: bool,
    /// The call has a fallback, or the user configured this breaker, so rejecting it is acceptable.
    pub can_be_rejected: bool,
    /// The call is willing to wait for the next probe.
    pub can_wait: bool,
    pub just_arrived: bool,
}

/// How a call passes a breaker: normally, as an early trial, or as the probe after a cooldown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permit {
    Free,
    Trial,
    Probe,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Probe {
    call: CallId,
    expires: Time,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Outage {
    since: Time,
    /// When the cooldown ends.
    until: Time,
    probe: Option<Probe>,
    /// Consecutive probes that timed out. Each doubles the next one's timeout, so that a slow model can still recover.
    #[serde(rename = "expired")]
    timed_out_probes: i32,
    /// Some calls still succeed, so calls without a fallback are let through.
    partial: bool,
    /// The number of the call that opened the breaker. An answer to a later call closes it.
    opened_by: u64,
    trials: u32,
    /// How much of the allowance of trials was used up at the given time. The allowance refills over time.
    trials_spent: (f64, Time),
    /// When the first trial since the last call outcome was sent.
    #[serde(rename = "trial_out")]
    oldest_trial_sent: Option<Time>,
}

/// What all replicas agree on about an outage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SharedOutage {
    since: Time,
    until: Time,
    partial: bool,
}

/// A request whose attempts all failed while no other request did. It is blamed if the next request succeeds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Suspect {
    pub status: u16,
    pub gave_up: Time,
    /// The next request must be sent by this time. Any later, and an outage may have ended in between.
    pub expires: Time,
}

#[derive(Clone, Copy, Debug)]
struct SentCall {
    at: Time,
    call: CallId,
    outcome: CallOutcome,
    /// The request had not failed at this target before this call.
    has_not_failed: bool,
}

impl SentCall {
    fn is_evidence(&self) -> bool {
        self.has_not_failed && !matches!(self.outcome, CallOutcome::Inconclusive | CallOutcome::NotSent)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Breaker {
    outage: Option<Outage>,
    #[serde(skip)]
    calls: VecDeque<SentCall>,
    /// The count of calls sent, used as their sequence number.
    sent: u64,
    /// The part of the retry budget that is used. Negative if more retries were earned than spent.
    retries_spent: f64,
    pub last_used: Time,
    pub last_answer: Time,
    #[serde(skip)]
    pub last_failure: Time,
    /// When the newest answered call was sent.
    #[serde(skip)]
    newest_answered: Time,
    #[serde(skip)]
    pub bad_requests: BadRequests,
    #[serde(skip)]
    pub suspect: Option<Suspect>,
    /// Another replica has a probe in flight.
    #[serde(skip)]
    pub is_probed_by_peer: bool,
}

/// Returns `(failed, total)` over the calls that count as evidence.
fn count_failures<'a>(calls: impl Iterator<Item = &'a SentCall>) -> (f64, f64) {
    let evidence = calls.filter(|sent| sent.is_evidence());
    evidence.fold((0.0, 0.0), |(failed, total), sent| {
        (failed + f64::from(sent.outcome == CallOutcome::Failed), total + 1.0)
    })
}

impl Outage {
    fn is_stale(&self, rules: &BreakerRules, now: Time) -> bool {
        now - self.probe.map_or(self.until, |probe| probe.expires) > STALE_SECS.max(3.0 * rules.cooldown)
    }

    fn trials_spent(&self, now: Time) -> f64 {
        (self.trials_spent.0 - now.since(self.trials_spent.1) * TRIAL_REFILL_PER_SEC).max(0.0)
    }

    fn admits(
        &self,
        rules: &BreakerRules,
        call: &BreakerRequest,
        may_probe: bool,
        now: Time,
    ) -> Result<Permit, BreakerError> {
        let age = now.since(self.since);
        let last_failure = self.until + -rules.cooldown;
        // Most outages are short, so waiting calls probe more often early in one.
        let probe_due = match call.can_wait && !call.can_be_rejected {
            true => self.until.min(last_failure + (last_failure.since(self.since) / 2.0).max(1.0)),
            false => self.until,
        };
        if may_probe && now >= probe_due && self.probe.is_none_or(|probe| now >= probe.expires) {
            return Ok(Permit::Probe);
        }
        let trial_is_succeeding = self.oldest_trial_sent.is_some_and(|since| now - since > TRIAL_SUCCESS_SECS);
        let burst = if call.just_arrived || !call.can_wait { TRIAL_BURST + EXTRA_TRIALS } else { TRIAL_BURST };
        let has_trial = match call.can_be_rejected {
            true => f64::from(self.trials) + 1.0 < TRIAL_BURST,
            false => trial_is_succeeding || self.trials_spent(now) + 1.0 <= burst,
        };
        if call.has_not_failed && has_trial {
            return Ok(Permit::Trial);
        }
        if call.has_not_failed && !call.can_be_rejected {
            let in_doubt = self.oldest_trial_sent.is_some() || age < rules.cooldown / 2.0;
            return Err(BreakerError::Open { wait: 0.0, age, in_doubt });
        }
        Err(BreakerError::Open { wait: probe_due.since(now), age, in_doubt: false })
    }
}

impl Breaker {
    pub fn state(&self, rules: &BreakerRules, now: Time) -> BreakerState {
        match self.outage.filter(|outage| rules.enabled && !outage.is_stale(rules, now)) {
            None => BreakerState::Closed,
            Some(outage) if now < outage.until => BreakerState::Open,
            Some(_) => BreakerState::Probing,
        }
    }

    pub fn is_open(&self) -> bool {
        self.outage.is_some()
    }

    /// The target's health, judged by calls other than `call`.
    pub fn health(&self, call: CallId) -> TargetHealth {
        let recent = self.calls.iter().rev().take(4 * SAMPLE_CALLS);
        let mut other_calls = recent.filter(|sent| sent.call != call && sent.is_evidence());
        let (failed, total) = count_failures(other_calls.clone().take(SAMPLE_CALLS));
        let failed_lately = |sent: &SentCall| sent.outcome == CallOutcome::Failed && sent.at >= self.newest_answered;
        TargetHealth {
            is_down: self.outage.is_some_and(|outage| !outage.partial),
            others_are_failing: other_calls.next().is_some_and(failed_lately),
            newest_answered: self.newest_answered,
            last_answer: self.last_answer,
            failure_share: failed / (total + 2.0),
            bad_requests: self.bad_requests,
        }
    }

    fn refill_retry_budget(&mut self, now: Time) {
        let elapsed = now.since(self.last_used);
        self.retries_spent = match self.retries_spent {
            spent @ 0.0.. => (spent - elapsed * RETRY_REFILL_PER_SEC).max(0.0),
            surplus => surplus * (-elapsed / RETRY_SURPLUS_DECAY_SECS).exp(),
        };
        self.last_used = self.last_used.max(now);
    }

    pub fn check(&mut self, rules: &BreakerRules, call: &BreakerRequest, now: Time) -> Result<Permit, BreakerError> {
        self.outage.take_if(|outage| outage.is_stale(rules, now));
        if let Some(outage) = self.outage.filter(|outage| rules.enabled && (call.can_be_rejected || !outage.partial)) {
            return outage.admits(rules, call, !self.is_probed_by_peer, now);
        }
        self.refill_retry_budget(now);
        if call.retries.is_some_and(|retries| self.retries_spent + retries > RETRY_BUDGET) {
            return Err(BreakerError::NoRetryLeft { hopeful: now - self.last_answer < rules.window });
        }
        Ok(Permit::Free)
    }

    pub fn begin_trial(&mut self, now: Time) {
        if let Some(outage) = &mut self.outage {
            outage.trials = outage.trials.saturating_add(1);
            outage.trials_spent = ((outage.trials_spent(now) + 1.0).min(TRIAL_BURST + EXTRA_TRIALS), now);
            outage.oldest_trial_sent.get_or_insert(now);
        }
    }

    pub fn claim_probe(&mut self, rules: &BreakerRules, call: CallId, now: Time) {
        let Some(outage) = &mut self.outage else { return };
        outage.timed_out_probes += i32::from(outage.probe.is_some());
        let timeout =
            (2.0 * rules.cooldown * 2_f64.powi(outage.timed_out_probes)).min(MAX_PROBE_SECS.max(rules.cooldown));
        outage.probe = Some(Probe { call, expires: now + timeout });
    }

    pub fn is_probing(&self, now: Time) -> bool {
        self.outage.and_then(|outage| outage.probe).is_some_and(|probe| now < probe.expires)
    }

    /// Whether `call` may still be sent as the probe, once the store has shown what the others did before its claim.
    pub fn is_still_probe(&self, call: CallId) -> bool {
        self.outage.is_none_or(|outage| !self.is_probed_by_peer && outage.probe.is_some_and(|probe| probe.call == call))
    }

    pub fn shared_outage(&self) -> Option<SharedOutage> {
        self.outage.map(|Outage { since, until, partial, .. }| SharedOutage { since, until, partial })
    }

    /// Opens or closes the breaker as another replica did.
    pub fn adopt(&mut self, shared: Option<SharedOutage>) {
        let Some(SharedOutage { since, until, partial }) = shared else { return self.close() };
        let own = self.outage.unwrap_or(Outage { opened_by: self.sent, ..Outage::default() });
        // If the cooldown has begun again, another replica's probe has failed since ours was claimed.
        self.outage = Some(Outage { since, until, partial, probe: own.probe.filter(|_| until <= own.until), ..own });
    }

    /// Counts calls of other replicas that are not recorded one by one toward the retry budget.
    pub fn budget_for_peers(&mut self, first_attempts: f64, retries: f64, answers: f64, now: Time) {
        self.refill_retry_budget(now);
        self.retries_spent +=
            retries - first_attempts * RETRIES_EARNED_PER_FIRST_ATTEMPT - answers * RETRIES_EARNED_PER_ANSWER;
    }

    /// Records a call that is about to be sent, and returns its sequence number.
    pub fn record_sent(&mut self, call: CallId, retry: bool, has_not_failed: bool, now: Time) -> u64 {
        self.refill_retry_budget(now);
        self.retries_spent += if retry { 1.0 } else { -RETRIES_EARNED_PER_FIRST_ATTEMPT };
        if self.calls.len() == MAX_CALLS {
            self.calls.pop_front();
        }
        self.calls.push_back(SentCall { at: now, call, outcome: CallOutcome::Pending, has_not_failed });
        self.sent += 1;
        self.sent
    }

    fn open(&mut self, rules: &BreakerRules, partial: bool, opened_by: u64, now: Time) {
        self.outage = Some(Outage { since: now, until: now + rules.cooldown, partial, opened_by, ..Outage::default() });
    }

    pub fn close(&mut self) {
        self.outage = None;
        for sent in self.calls.iter_mut().filter(|sent| sent.outcome == CallOutcome::Failed) {
            sent.outcome = CallOutcome::Inconclusive;
        }
    }

    /// Records a call's outcome, which may open or close the breaker.
    pub fn record_outcome(
        &mut self,
        rules: &BreakerRules,
        call: CallId,
        number: u64,
        retry: bool,
        outcome: CallOutcome,
        now: Time,
    ) {
        match outcome {
            CallOutcome::Answered => {
                self.retries_spent -= RETRIES_EARNED_PER_ANSWER;
                self.last_answer = now;
            }
            CallOutcome::Failed => self.last_failure = now,
            CallOutcome::NotSent => self.retries_spent -= if retry { 1.0 } else { -RETRIES_EARNED_PER_FIRST_ATTEMPT },
            _ => {}
        }
        let index = self.calls.len().checked_sub((self.sent - number) as usize + 1);
        if let Some(sent) = index.map(|index| &mut self.calls[index]) {
            sent.outcome = outcome;
            if outcome == CallOutcome::Answered {
                self.newest_answered = self.newest_answered.max(sent.at);
            }
            if let Some(suspect) = self.suspect.take_if(|suspect| sent.has_not_failed && sent.at >= suspect.gave_up)
                && outcome == CallOutcome::Answered
                && sent.at <= suspect.expires
            {
                self.bad_requests.note(suspect.status, now);
            }
        }
        if let Some(outage) = &mut self.outage {
            let is_probe = outage.probe.take_if(|probe| probe.call == call).is_some();
            outage.oldest_trial_sent.take_if(|_| outcome != CallOutcome::Pending);
            if is_probe && outcome == CallOutcome::Failed {
                (outage.until, outage.timed_out_probes) = (now + rules.cooldown, 0);
            }
            let Outage { partial, opened_by, .. } = *outage;
            if outcome == CallOutcome::Answered
                && (is_probe || (number > opened_by && !(partial && self.fails_often(rules, now))))
            {
                return self.close();
            }
            if !partial {
                return;
            }
        }
        let Some(index) = index else { return };
        if !rules.enabled || outcome != CallOutcome::Failed || !self.calls[index].has_not_failed {
            return;
        }
        if self.is_in_long_streak(rules, index, now) {
            self.open(rules, false, number, now);
        } else if self.outage.is_none() && self.fails_often(rules, now) {
            self.open(rules, true, number, now);
        }
    }

    /// Whether the failed call at `index` is part of a streak of failures that is long enough to open the breaker.
    fn is_in_long_streak(&self, rules: &BreakerRules, index: usize, now: Time) -> bool {
        let continues_streak = |sent: &&SentCall| {
            sent.outcome != CallOutcome::Answered && !(sent.outcome == CallOutcome::Pending && sent.has_not_failed)
        };
        if self.calls.range(index..).any(|sent| sent.outcome == CallOutcome::Answered) {
            return false;
        }
        let start = index - self.calls.range(..index).rev().take_while(continues_streak).count();
        let (failures, _) = count_failures(self.calls.range(start..).take_while(continues_streak));
        let first_in_window = self.calls.partition_point(|sent| now - sent.at > rules.window);
        let traffic = (self.calls.len() - first_in_window) / BUSY_CALLS;
        let extra_for_traffic = traffic.checked_ilog2().map_or(0, |doublings| doublings / 2 + 1);
        let (failed, total) =
            count_failures(self.calls.range(first_in_window.min(start)..start).rev().take(SAMPLE_CALLS));
        let unlikely_length = UNLIKELY_STREAK_PROBABILITY.ln() / (failed / (total + 1.0)).ln();
        let min_for_failure_rate = if total < 10.0 { 0.0 } else { unlikely_length.min(CERTAIN_STREAK) };
        failures >= f64::from(rules.failures.saturating_add(extra_for_traffic)).max(min_for_failure_rate)
    }

    fn fails_often(&self, rules: &BreakerRules, now: Time) -> bool {
        let (failed, total) = count_failures(self.calls.iter().rev().take_while(|sent| now - sent.at <= rules.window));
        total >= f64::from(rules.min_calls) && failed >= rules.failure_rate * total
    }
}
