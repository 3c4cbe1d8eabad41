//! Stopping after a refusal, and starting again gently.

use serde::{Deserialize, Serialize};

use super::{Blocker, CallId, Comeback, Throttle};
use crate::{Failure, Midnight, NamedLimit, Time};

/// Without a stated wait, pauses double while nothing gets through, up to this many seconds.
const LONGEST_GUESSED_PAUSE: f64 = 8.0;
/// Seconds between probes of exhausted credit: doubling from the first to the second.
const CREDIT_PROBES: (f64, f64) = (5.0, 60.0);
/// Seconds between probes of a used-up daily quota, in case the account is upgraded.
const DAILY_PROBE: f64 = 900.0;
/// Seconds by which a call that is refused again lets others go first, to see whether they fare better.
const STEP_ASIDE: f64 = 0.3;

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
    const AFTER_PAUSE: Ramp = Ramp { doubling: 0.2, start: None, unproven: 0.0 };
    const DOUBLINGS: f64 = 8.0;

    fn wait(&self, now: Time) -> f64 {
        let doublings = ((self.unproven + 1.0) / 2.0).max(1.0).log2().min(Ramp::DOUBLINGS);
        self.start.map_or(0.0, |start| (doublings * self.doubling - (now - start)).max(0.0))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hold {
    paused_until: Time,
    /// Calls sent up to here were on their way when the latest pause began. Their refusals are not news.
    bout_began: Time,
    /// Pauses, or parkings, since a call last got through.
    fruitless: u32,
    /// When to probe a used-up quota, and when it is known to come back.
    parked: Option<(Time, Option<Time>)>,
    ramp: Option<Ramp>,
    last_refused: Option<CallId>,
    /// When the newest accepted call was sent.
    last_accepted: Time,
    /// The pause may be about one request. It is lifted if a call sent after this time is accepted.
    lifted_by_success_after: Option<Time>,
}

impl Default for Hold {
    fn default() -> Hold {
        Hold {
            paused_until: Time::default(),
            bout_began: Time::default(),
            fruitless: 0,
            parked: None,
            ramp: Some(Ramp::COLD),
            last_refused: None,
            last_accepted: Time::default(),
            lifted_by_success_after: None,
        }
    }
}

impl Hold {
    pub fn start_cold(&mut self) {
        self.ramp = Some(Ramp::COLD);
    }

    pub fn paused_until(&self) -> Time {
        self.paused_until
    }

    /// If a used-up quota is not to be tried yet: the seconds until it is known to come back, if that is known.
    pub fn parked(&self, now: Time) -> Option<Option<f64>> {
        self.parked.filter(|(probe, _)| now < *probe).map(|(_, back)| back.map(|back| back.since(now)))
    }

    pub fn wait(&self, now: Time) -> (f64, Blocker) {
        if now < self.paused_until {
            return (self.paused_until - now, Blocker::Pause);
        }
        (self.ramp.map_or(0.0, |ramp| ramp.wait(now)), Blocker::Ramp)
    }

    pub fn sent(&mut self, now: Time) {
        self.ramp.take_if(|ramp| {
            ramp.unproven += 1.0;
            now - *ramp.start.get_or_insert(now) > Ramp::DOUBLINGS * ramp.doubling
        });
    }

    /// Notes an accepted call, and says whether it shows that the current pause was about one request.
    pub fn accepted(&mut self, sent: Time) -> bool {
        self.last_accepted = self.last_accepted.max(sent);
        if self.is_news(sent) {
            (self.fruitless, self.parked) = (0, None);
            if let Some(ramp) = &mut self.ramp {
                ramp.unproven -= 2.0;
            }
        }
        let lifted = self.lifted_by_success_after.take_if(|after| sent > *after).is_some();
        if lifted {
            (self.paused_until, self.fruitless) = (self.bout_began, 0);
        }
        lifted
    }

    /// Whether a call sent at `sent` knew of the latest refusal.
    pub fn is_news(&self, sent: Time) -> bool {
        // Another replica can send during a pause that it has not heard of yet.
        sent > self.bout_began && self.paused_until - sent < 0.001
    }

    /// When this call was last refused, if it alone is being refused.
    fn suspect_since(&self, call: CallId, throttle: &Throttle) -> Option<Time> {
        throttle.previous.filter(|_| self.last_refused == Some(call) || throttle.count > 2)
    }

    /// Whether a throttle is about this one request: it keeps being refused while others get through.
    pub fn is_personal(&self, call: CallId, throttle: &Throttle) -> bool {
        self.suspect_since(call, throttle).is_some_and(|since| self.last_accepted > since)
    }

    /// Pauses everyone. `explained` says that the provider's headers show a counter at its end.
    pub fn throttled(&mut self, call: CallId, sent: Time, throttle: &Throttle, explained: bool, now: Time) -> Comeback {
        let suspect_since = self.suspect_since(call, throttle).filter(|_| !explained);
        let fresh_bout = self.is_news(sent);
        self.fruitless += u32::from(fresh_bout);
        let mut pause = throttle.delay;
        // A stated wait that has run out twice with nothing getting through is no better than a guess.
        let guessing = !throttle.stated || (self.fruitless > 2 && !explained);
        if guessing {
            let doublings = self.fruitless.saturating_sub(if throttle.stated { 2 } else { throttle.count }).min(16);
            pause = pause.max((pause * f64::from(1 << doublings)).min(LONGEST_GUESSED_PAUSE));
        }
        self.pause(now + pause, now);
        self.last_refused = Some(call);
        self.lifted_by_success_after = suspect_since.filter(|_| fresh_bout);
        match (suspect_since, guessing) {
            // Probing a provider that gives no true wait costs attempts, so callers take turns at it.
            (_, true) => Comeback::AtTheBack { after: throttle.delay },
            (Some(_), false) => Comeback::InPlace { after: throttle.delay, step_aside: STEP_ASIDE },
            (None, false) => Comeback::InPlace { after: 0.0, step_aside: 0.0 },
        }
    }

    /// The longest stated wait wins.
    pub fn pause(&mut self, until: Time, now: Time) {
        (self.paused_until, self.bout_began) = (self.paused_until.max(until), now);
        // Two go first, so that one request that is always refused can be told from a full pool. After that, one will do.
        self.ramp = Some(Ramp { unproven: if self.fruitless > 2 { 1.0 } else { 0.0 }, ..Ramp::AFTER_PAUSE });
    }

    pub fn park(&mut self, failure: &Failure, sent: Time, now: Time) {
        self.fruitless += u32::from(self.is_news(sent));
        self.parked = Some(match (failure.named, failure.wait) {
            (Some(NamedLimit::PacificDay), _) => {
                let midnight = Midnight::Pacific.after(now);
                (midnight.min(now + DAILY_PROBE), Some(midnight))
            }
            (_, Some(wait)) => (now + wait, Some(now + wait)),
            (_, None) => {
                let doubled = CREDIT_PROBES.0 * f64::from(1 << self.fruitless.saturating_sub(1).min(16));
                (now + doubled.min(CREDIT_PROBES.1), None)
            }
        });
        self.pause(now, now);
    }
}
