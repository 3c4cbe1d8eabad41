//! Stopping at a limit, probing until the provider takes calls again, and starting gently.

use serde::{Deserialize, Serialize};

use super::{Blocker, Denial, Throttle};
use crate::learn::MAX_UNTESTED;
use crate::{Demand, Failure, Midnight, NamedLimit, Time};

/// Seconds between probes of a pause: a third of its age, within these bounds.
const PROBE_GAPS: (f64, f64) = (0.4, 5.0);
/// Seconds between probes while a minute's window seems to be used up, so that they stay a small part of it.
const WINDOW_PROBE_GAPS: [f64; 5] = [0.7, 3.5, 10.0, 20.0, 30.0];
/// The requests that a window must have taken to be suspected, and beyond which it can afford more probes.
const WINDOW_REQUESTS: (f64, f64) = (10.0, 150.0);
/// A stated wait of up to this many seconds is not worth doubting.
pub(super) const SHORT_WAIT: f64 = 2.0;
/// A pause outlasts a stated wait by this many seconds, so that the refused call is back in its place.
const REJOINING: f64 = 0.005;
/// A parked account is probed after this share of the time that it has been parked.
const PARKED_PROBE_SHARE: f64 = 1.0 / 8.0;
/// A key can be replaced at any moment, so a rejected one is probed at least this often, in seconds.
const KEY_PROBE: f64 = 5.0;
/// A call below this share of the smallest that was refused may fit what is left of a quota.
const SMALLER: f64 = 0.8;

/// Lets calls out at a doubling rate, so that a refusal can arrive before the whole crowd has gone.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Ramp {
    doubling: f64,
    /// Set by the first call.
    start: Option<Time>,
    /// Calls sent, less two for each that has been accepted.
    unproven: f64,
}

impl Ramp {
    /// A provider without limits must not be slowed, so a cold start is over in 0.64 s.
    const COLD: Ramp = Ramp { doubling: 0.08, start: None, unproven: 0.0 };
    /// The first call goes alone, as the probe.
    const AFTER_PAUSE: Ramp = Ramp { doubling: 0.2, start: None, unproven: 1.0 };
    const DOUBLINGS: f64 = 8.0;

    fn wait(&self, now: Time) -> f64 {
        let doublings = ((self.unproven + 1.0) / 2.0).max(1.0).log2().min(Ramp::DOUBLINGS);
        self.start.map_or(0.0, |start| (doublings * self.doubling - (now - start)).max(0.0))
    }
}

/// A time in which the provider refuses every call.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct RefusalPeriod {
    began: Time,
    refused_probes: usize,
    /// Requests that were taken in the minute before it.
    taken: f64,
    /// When a window that opened with the first of those would end.
    window_ends: Option<Time>,
    /// When the provider last said that it would end.
    stated_end: Option<Time>,
}

impl RefusalPeriod {
    pub fn new(taken: f64, window_opened: Time, now: Time) -> RefusalPeriod {
        let window_ends = Some(window_opened + 60.0).filter(|ends| now < *ends && taken >= WINDOW_REQUESTS.0);
        RefusalPeriod { began: now, refused_probes: 0, taken, window_ends, stated_end: None }
    }

    /// Seconds until the next probe.
    fn next_probe(&mut self, throttle: &Throttle, explained: bool, now: Time) -> f64 {
        let stated = throttle.stated.then_some(throttle.delay);
        let said_before = std::mem::replace(&mut self.stated_end, stated.map(|wait| now + wait));
        // A wait that counts down is a real one. One that is the same every time is a guess.
        let counts_down = now - self.began > SHORT_WAIT
            && said_before.zip(self.stated_end).is_some_and(|(before, end)| now < before && (end - before).abs() < 1.5);
        let gap = match self.window_ends.filter(|ends| now < *ends) {
            Some(ends) => {
                let gap = WINDOW_PROBE_GAPS[self.refused_probes.min(WINDOW_PROBE_GAPS.len() - 1)];
                (gap * (WINDOW_REQUESTS.1 / self.taken).min(1.0)).max(PROBE_GAPS.0).min(ends.since(now) + 0.25)
            }
            None => (now.since(self.began) / 3.0).clamp(PROBE_GAPS.0, PROBE_GAPS.1),
        };
        match stated {
            Some(wait) if explained || counts_down => wait,
            Some(wait) if self.refused_probes < 2 && wait <= SHORT_WAIT => wait,
            Some(wait) if self.refused_probes < 2 => wait.min(gap),
            _ => gap,
        }
    }

    /// The requests a minute that the provider allows, if a bucket of that size would have had room by now.
    pub fn window(&self, now: Time) -> Option<f64> {
        let age = now.since(self.began);
        (self.window_ends.is_some() && age > 3.0 && self.taken * age / 60.0 > 3.0).then_some(self.taken.round())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PauseState {
    paused_until: Time,
    /// Calls sent up to here were on their way when the latest pause began. Their refusals are not news.
    bout_began: Time,
    pub(super) stoppage: RefusalPeriod,
    /// When to probe a used-up quota, and when it is known to come back.
    parked: Option<(Time, Option<Time>)>,
    parked_since: Time,
    /// The tokens of the smallest call that was refused since then.
    smallest_refused: f64,
    /// The one user whose calls have been refused since then, or zero.
    only_user: u64,
    /// It is parked for its key, and not for its quota.
    key_rejected: bool,
    ramp: Option<Ramp>,
}

impl Default for PauseState {
    fn default() -> PauseState {
        PauseState {
            paused_until: Time::default(),
            bout_began: Time::default(),
            stoppage: RefusalPeriod::default(),
            parked: None,
            parked_since: Time::default(),
            smallest_refused: 0.0,
            only_user: 0,
            key_rejected: false,
            ramp: Some(Ramp::COLD),
        }
    }
}

impl PauseState {
    pub fn start_cold(&mut self) {
        self.ramp = Some(Ramp::COLD);
    }

    pub fn paused_until(&self) -> Time {
        self.paused_until.min(self.bout_began + MAX_UNTESTED)
    }

    /// Why a call of so many `tokens`, for `user`, is not to be tried yet.
    pub fn parked(&self, tokens: f64, user: u64, now: Time) -> Option<Denial> {
        let (probe, back) = self.parked.filter(|_| self.only_user == 0 || self.only_user == user)?;
        let holds = now < probe.min(self.bout_began + MAX_UNTESTED) && tokens >= SMALLER * self.smallest_refused;
        holds.then(|| match self.key_rejected {
            true => Denial::KeyRejected,
            false => Denial::Parked { wait: back.map(|back| back.since(now)) },
        })
    }

    /// For people: whether the provider's last word is recent and parked it, and if so, whether for its key.
    pub fn parked_for_key(&self, now: Time) -> Option<bool> {
        self.parked.filter(|_| now - self.bout_began < 5.0 * MAX_UNTESTED).map(|_| self.key_rejected)
    }

    pub fn wait(&self, now: Time) -> (f64, Blocker) {
        if now < self.paused_until() {
            return (self.paused_until() - now, Blocker::Pause);
        }
        (self.ramp.map_or(0.0, |ramp| ramp.wait(now)), Blocker::Ramp)
    }

    pub fn sent(&mut self, now: Time) {
        self.ramp.take_if(|ramp| {
            ramp.unproven += 1.0;
            now - *ramp.start.get_or_insert(now) > Ramp::DOUBLINGS * ramp.doubling
        });
    }

    pub fn accepted(&mut self, sent: Time) {
        if self.is_news(sent) {
            self.parked = None;
            if let Some(ramp) = &mut self.ramp {
                ramp.unproven -= 2.0;
            }
        }
    }

    /// Whether a call sent at `sent` knew of the latest refusal.
    pub fn is_news(&self, sent: Time) -> bool {
        // Another replica can send during a pause that it has not heard of yet.
        sent > self.bout_began && self.paused_until() - sent < 0.001
    }

    /// Pauses everyone until the next probe, and returns for how many seconds. `explained` says that a count shows
    /// the limit to be reached.
    pub fn throttled(&mut self, sent: Time, throttle: &Throttle, explained: bool, now: Time) -> f64 {
        // The refusal of a call that was on its way is no probe's.
        let mut stoppage = self.stoppage;
        let pause = stoppage.next_probe(throttle, explained, now);
        if self.is_news(sent) {
            self.stoppage = RefusalPeriod { refused_probes: stoppage.refused_probes + 1, ..stoppage };
        } else if !explained {
            return self.paused_until().since(now);
        }
        self.pause(now + pause + REJOINING, now);
        pause
    }

    /// The longest pause wins.
    pub fn pause(&mut self, until: Time, now: Time) {
        (self.paused_until, self.bout_began) = (self.paused_until().max(until), now);
        self.ramp = Some(Ramp::AFTER_PAUSE);
    }

    pub fn is_parked(&self) -> bool {
        self.parked.is_some()
    }

    /// Turns calls away until the next probe. `quota` is the refusal of `call`, and is missing if the key was rejected.
    pub fn park(&mut self, quota: Option<&Failure>, call: &Demand, now: Time) {
        let tokens = call.most_tokens();
        if self.parked_for_key(now).is_none() {
            (self.parked_since, self.smallest_refused, self.only_user) = (now, tokens, call.user);
        }
        if quota.is_none() || call.user != self.only_user {
            self.only_user = 0;
        }
        self.key_rejected = quota.is_none();
        self.smallest_refused = if self.key_rejected { 0.0 } else { self.smallest_refused.min(tokens) };
        let longest = if self.key_rejected { KEY_PROBE } else { MAX_UNTESTED };
        let probe = now + (now.since(self.parked_since) * PARKED_PROBE_SHARE).clamp(1.0, longest);
        let back = quota.and_then(|failure| match failure.named {
            Some(NamedLimit::PacificDay) => Some(Midnight::Pacific.after(now)),
            _ => failure.wait.map(|wait| now + wait),
        });
        self.parked = Some((back.map_or(probe, |back| probe.min(back)), back));
        self.pause(now, now);
    }
}
