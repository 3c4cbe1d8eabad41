//! Pauses an account after throttling, probes until the provider accepts calls, then ramps up.
//!
//! An account whose quota is exhausted or whose API key is rejected is parked: between probes, its calls are rejected
//! instead of queued.

use serde::{Deserialize, Serialize};

use super::{Blocker, Denial, Throttle};
use crate::learn::MAX_UNTESTED_SECS;
use crate::{Demand, Failure, NamedLimit, ResetTimeZone, Time};

/// The gap between probes of a pause is a third of the pause's age, within these bounds.
const MIN_PROBE_GAP_SECS: f64 = 0.4;
const MAX_PROBE_GAP_SECS: f64 = 5.0;
const MAX_FREQUENT_PROBE_GAP_SECS: f64 = 1.0;
/// Seconds between probes while a one-minute window seems exhausted, spaced so that probes use little of its quota.
const WINDOW_PROBE_GAPS: [f64; 5] = [0.7, 3.5, 10.0, 20.0, 30.0];
/// A one-minute window is suspected only if the provider accepted this many requests in the last minute.
const MIN_WINDOW_REQUESTS: f64 = 10.0;
/// A window with more requests than this is probed more often, in proportion.
const LARGE_WINDOW_REQUESTS: f64 = 150.0;
/// A provider's stated wait of up to this many seconds is too short to be worth probing early.
pub(super) const SHORT_WAIT_SECS: f64 = 2.0;
/// A pause exceeds the stated wait by this much, so that the refused call has time to rejoin the queue.
const REQUEUE_MARGIN_SECS: f64 = 0.005;
/// Another replica's call is heard of within about this time.
const REPORT_DELAY_SECS: f64 = 0.3;
/// A parked account is probed after this share of the time that it has been parked.
const PARKED_PROBE_SHARE: f64 = 1.0 / 8.0;
/// The longest interval between probes of a rejected API key, which can be replaced at any moment.
const MAX_KEY_PROBE_GAP_SECS: f64 = 5.0;
/// A parked account still sends a call smaller than this share of the smallest refused one: it may fit what is left.
const SMALLER_CALL_SHARE: f64 = 0.8;

/// Releases calls at a doubling rate, so that a refusal can arrive before the whole backlog is sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Ramp {
    #[serde(rename = "doubling")]
    doubling_secs: f64,
    /// Set by the first call.
    start: Option<Time>,
    /// Calls sent, less two for each that has been accepted, so that each success lets two more calls go.
    #[serde(rename = "unproven")]
    outstanding: f64,
}

impl Ramp {
    /// For a start after idle time. It lasts only 0.64 s, since the provider may have no limits.
    const COLD: Ramp = Ramp { doubling_secs: 0.08, start: None, outstanding: 0.0 };
    /// After a pause, the first call is sent alone as a probe.
    const AFTER_PAUSE: Ramp = Ramp { doubling_secs: 0.2, start: None, outstanding: 1.0 };
    const DOUBLINGS: f64 = 8.0;

    fn wait(&self, now: Time) -> f64 {
        let doublings = ((self.outstanding + 1.0) / 2.0).max(1.0).log2().min(Ramp::DOUBLINGS);
        self.start.map_or(0.0, |start| (doublings * self.doubling_secs - (now - start)).max(0.0))
    }
}

/// A time in which the provider refuses every call.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct RefusalPeriod {
    began: Time,
    refused_probes: usize,
    /// Requests accepted in the minute before the period began.
    #[serde(rename = "taken")]
    accepted: f64,
    /// When a one-minute window that opened with the first of those requests would end.
    window_ends: Option<Time>,
    /// When the wait that the provider last asked for ends.
    stated_end: Option<Time>,
    #[serde(default)]
    probes_often: bool,
}

impl RefusalPeriod {
    pub fn new(accepted: f64, window_opened: Time, now: Time) -> RefusalPeriod {
        let window_ends = Some(window_opened + 60.0).filter(|ends| now < *ends && accepted >= MIN_WINDOW_REQUESTS);
        RefusalPeriod { began: now, refused_probes: 0, accepted, window_ends, stated_end: None, probes_often: false }
    }

    pub fn with_frequent_probes(now: Time) -> RefusalPeriod {
        RefusalPeriod { began: now, probes_often: true, ..RefusalPeriod::default() }
    }

    /// Records a refusal's stated wait, and returns the seconds until the next probe.
    fn schedule_probe(&mut self, throttle: &Throttle, explained: bool, now: Time) -> f64 {
        let stated = throttle.stated.then_some(throttle.delay);
        let previous_end = std::mem::replace(&mut self.stated_end, stated.map(|wait| now + wait));
        // Trust a stated wait that counts down to a fixed time. One that is the same every time is only a guess.
        let ends_agree = |(previous, end): (Time, Time)| now < previous && (end - previous).abs() < 1.5;
        let counts_down =
            now - self.began > SHORT_WAIT_SECS && previous_end.zip(self.stated_end).is_some_and(ends_agree);
        let gap = match self.window_ends.filter(|ends| now < *ends) {
            Some(ends) => {
                let gap = WINDOW_PROBE_GAPS[self.refused_probes.min(WINDOW_PROBE_GAPS.len() - 1)];
                let scale = (LARGE_WINDOW_REQUESTS / self.accepted).min(1.0);
                (gap * scale).max(MIN_PROBE_GAP_SECS).min(ends.since(now) + 0.25)
            }
            None => {
                let max_gap = if self.probes_often { MAX_FREQUENT_PROBE_GAP_SECS } else { MAX_PROBE_GAP_SECS };
                (now.since(self.began) / 3.0).clamp(MIN_PROBE_GAP_SECS, max_gap)
            }
        };
        match stated {
            Some(wait) if explained || counts_down => wait,
            Some(wait) if self.refused_probes < 2 && wait <= SHORT_WAIT_SECS => wait,
            Some(wait) if self.refused_probes < 2 => wait.min(gap),
            _ => gap,
        }
    }

    /// The requests per minute of a window limit, if the refusals have lasted too long for a token bucket of that size.
    pub fn inferred_window_limit(&self, now: Time) -> Option<f64> {
        let age = now.since(self.began);
        (self.window_ends.is_some() && age > 3.0 && self.accepted * age / 60.0 > 3.0).then_some(self.accepted.round())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PauseState {
    paused_until: Time,
    /// When the latest pause began. Refusals of calls sent before then carry no new information.
    #[serde(rename = "bout_began")]
    pause_began: Time,
    #[serde(rename = "stoppage")]
    pub(super) refusal_period: RefusalPeriod,
    /// While parked: when to probe next, and when the quota resets, if known.
    parked: Option<(Time, Option<Time>)>,
    parked_since: Time,
    /// The token size of the smallest call refused since parking.
    smallest_refused: f64,
    /// If every call refused since parking came from one end user: that user, who alone is rejected. Otherwise zero.
    only_user: u64,
    /// The account is parked for a rejected API key, not an exhausted quota.
    key_rejected: bool,
    ramp: Option<Ramp>,
}

impl PauseState {
    pub fn restart_ramp_up(&mut self) {
        self.ramp = Some(Ramp::COLD);
    }

    pub fn paused_until(&self) -> Time {
        self.paused_until.min(self.pause_began + MAX_UNTESTED_SECS)
    }

    /// The denial for a call of `tokens` from `user`, if parking applies to it.
    pub fn parked_denial(&self, tokens: f64, user: u64, now: Time) -> Option<Denial> {
        let (probe, resets) = self.parked.filter(|_| self.only_user == 0 || self.only_user == user)?;
        let applies = now < probe.min(self.pause_began + MAX_UNTESTED_SECS)
            && tokens >= SMALLER_CALL_SHARE * self.smallest_refused;
        applies.then(|| match self.key_rejected {
            true => Denial::KeyRejected,
            false => Denial::Parked { wait: resets.map(|resets| resets.since(now)) },
        })
    }

    /// For display: `Some` if the account was recently parked, holding whether the cause was a rejected API key.
    pub fn parked_for_key(&self, now: Time) -> Option<bool> {
        self.parked.filter(|_| now - self.pause_began < 5.0 * MAX_UNTESTED_SECS).map(|_| self.key_rejected)
    }

    pub fn wait(&self, now: Time) -> (f64, Blocker) {
        if now < self.paused_until() {
            return (self.paused_until() - now, Blocker::Pause);
        }
        (self.ramp.map_or(0.0, |ramp| ramp.wait(now)), Blocker::Ramp)
    }

    /// Whether the refusal that began this pause already accounts for other replicas' calls that are seen at `seen_at`.
    /// They were either sent before it and reported late, or refused too.
    pub fn covers_peer_calls(&self, seen_at: Time) -> bool {
        seen_at < self.paused_until().min(self.pause_began + 1.0).max(self.pause_began + REPORT_DELAY_SECS)
    }

    /// The wait for the gradual start, if other replicas send `calls` first.
    pub fn ramp_wait_behind(&self, calls: f64, now: Time) -> f64 {
        let behind =
            |ramp: Ramp| Ramp { start: ramp.start.or(Some(now)), outstanding: ramp.outstanding + calls, ..ramp };
        self.ramp.map_or(0.0, |ramp| behind(ramp).wait(now))
    }

    pub fn record_sent(&mut self, calls: f64, now: Time) {
        let Some(ramp) = &mut self.ramp else { return };
        ramp.outstanding += calls;
        if now - *ramp.start.get_or_insert(now) > Ramp::DOUBLINGS * ramp.doubling_secs {
            self.ramp = None;
        }
    }

    /// Returns whether the call advanced the gradual start.
    pub fn record_accepted(&mut self, sent: Time) -> bool {
        if !self.is_new_evidence(sent) {
            return false;
        }
        self.parked = None;
        self.advance_ramp(1.0);
        self.ramp.is_some()
    }

    pub fn advance_ramp(&mut self, accepted: f64) {
        self.ramp.iter_mut().for_each(|ramp| ramp.outstanding -= 2.0 * accepted);
    }

    /// Whether this pause still runs and ends after `other`'s, and began after the account was reset.
    pub fn outlasts(&self, other: &PauseState, reset_at: Time, now: Time) -> bool {
        self.paused_until() > other.paused_until().max(now) && self.pause_began > reset_at
    }

    /// Whether the call was sent after the latest pause, so that its outcome is new information.
    pub fn is_new_evidence(&self, sent: Time) -> bool {
        // Another replica may send during a pause that has not reached it yet.
        sent > self.pause_began && self.paused_until() - sent < 0.001
    }

    /// Pauses the account until the next probe, and returns the pause in seconds. `explained` means that a usage count
    /// confirms the limit was reached.
    pub fn record_throttled(&mut self, sent: Time, throttle: &Throttle, explained: bool, now: Time) -> f64 {
        // A call that was already in flight does not count as a refused probe.
        let mut refusal_period = self.refusal_period;
        let pause = refusal_period.schedule_probe(throttle, explained, now);
        if self.is_new_evidence(sent) {
            self.refusal_period = RefusalPeriod { refused_probes: refusal_period.refused_probes + 1, ..refusal_period };
        } else if !explained {
            return self.paused_until().since(now);
        }
        self.pause(now + pause + REQUEUE_MARGIN_SECS, now);
        pause
    }

    /// Pauses the account until `until`, or until its current pause ends if that is later.
    pub fn pause(&mut self, until: Time, now: Time) {
        (self.paused_until, self.pause_began) = (self.paused_until().max(until), now);
        self.ramp = Some(Ramp::AFTER_PAUSE);
    }

    pub fn is_parked(&self) -> bool {
        self.parked.is_some()
    }

    /// Rejects calls until the next probe. `quota` is the call's quota error, or `None` if the API key was rejected.
    pub fn park(&mut self, quota: Option<&Failure>, call: &Demand, now: Time) {
        let tokens = call.max_tokens();
        if self.parked_for_key(now).is_none() {
            (self.parked_since, self.smallest_refused, self.only_user) = (now, tokens, call.user);
        }
        if quota.is_none() || call.user != self.only_user {
            self.only_user = 0;
        }
        self.key_rejected = quota.is_none();
        self.smallest_refused = if self.key_rejected { 0.0 } else { self.smallest_refused.min(tokens) };
        let max_gap = if self.key_rejected { MAX_KEY_PROBE_GAP_SECS } else { MAX_UNTESTED_SECS };
        let probe = now + (now.since(self.parked_since) * PARKED_PROBE_SHARE).clamp(1.0, max_gap);
        let resets = quota.and_then(|failure| match failure.named {
            Some(NamedLimit::PacificDay) => Some(ResetTimeZone::Pacific.next_midnight(now)),
            _ => failure.wait.map(|wait| now + wait),
        });
        self.parked = Some((resets.map_or(probe, |resets| probe.min(resets)), resets));
        self.pause(now, now);
    }
}
