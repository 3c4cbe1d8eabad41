//! Decides how long learned limits are enforced before they are probed.
//!
//! When trust in a limit expires, calls that it would delay are sent anyway, at a doubling rate. A refusal confirms the
//! limit and ends the probe. Without a refusal the limit is not enforced again, so a wrong limit cannot persist.

use serde::{Deserialize, Serialize};

use crate::Time;

/// The longest that a learned limit or a pause is enforced without a probe.
pub(crate) const MAX_UNTESTED_SECS: f64 = 60.0;
/// How long limits are trusted after the first, second and third consecutive confirmation.
const TRUST_SECS: [f64; 3] = [5.0, 15.0, MAX_UNTESTED_SECS];
/// Confirmations further apart than this are not consecutive.
const MAX_CONFIRMATION_GAP_SECS: f64 = 300.0;
/// How long a provider's headers are trusted after it refused a call that they showed to be over the limit.
const HEADER_TRUST_SECS: f64 = 1800.0;
const DOUBLING_SECS: f64 = 0.2;
const MAX_DOUBLINGS: f64 = 8.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct LimitProbe {
    began: Time,
    latest: Time,
    /// The number of calls sent in excess of the limits.
    excess: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Confidence {
    #[serde(rename = "until")]
    trusted_until: Time,
    confirmations: usize,
    #[serde(rename = "confirmed")]
    last_confirmed: Time,
    #[serde(rename = "enforced_until")]
    headers_enforced_until: Time,
    #[serde(rename = "test")]
    probe: Option<LimitProbe>,
}

impl Confidence {
    /// When the next probe is due, or `None` if it is due already.
    pub fn next_probe(&self, now: Time) -> Option<Time> {
        (now < self.trusted_until).then_some(self.trusted_until)
    }

    /// Whether inferred limits are reliable enough to reject a call.
    pub fn is_confirmed(&self) -> bool {
        self.confirmations == TRUST_SECS.len() && self.probe.is_none()
    }

    pub fn was_confirmed_recently(&self, now: Time) -> bool {
        now - self.last_confirmed < MAX_UNTESTED_SECS
    }

    fn active_probe(&self, now: Time) -> Option<LimitProbe> {
        self.probe.filter(|probe| now - probe.latest < MAX_UNTESTED_SECS)
    }

    /// Whether so many calls have exceeded the limits with no refusal that replicas need not take turns at them.
    pub fn is_disproved(&self, now: Time) -> bool {
        self.active_probe(now).is_some_and(|probe| probe.excess > 16)
    }

    /// Seconds until one more call may go beyond the limits.
    pub fn probe_wait(&self, now: Time) -> f64 {
        self.active_probe(now).map_or(0.0, |probe| {
            let doublings = f64::from(probe.excess + 1).log2().min(MAX_DOUBLINGS);
            (probe.began + doublings * DOUBLING_SECS).since(now)
        })
    }

    /// Records a call that exceeds the limits, and returns the count of such calls in this probe.
    pub fn record_excess_call(&mut self, now: Time) -> u32 {
        let probe = self.active_probe(now).unwrap_or(LimitProbe { began: now, latest: now, excess: 0 });
        self.probe.insert(LimitProbe { latest: now, excess: probe.excess.saturating_add(1), ..probe }).excess
    }

    /// Whether a refusal is expected, because a probe has just begun to exceed a limit that was confirmed before.
    pub fn predicts_refusal(&self, now: Time) -> bool {
        self.confirmations > 0 && self.active_probe(now).is_some_and(|probe| probe.excess <= 2)
    }

    /// Records that a refusal confirmed a limit. `proven` gives full trust at once, as when our own count agrees.
    pub fn confirm(&mut self, proven: bool, now: Time) {
        let previous = if now - self.last_confirmed < MAX_CONFIRMATION_GAP_SECS { self.confirmations } else { 0 };
        self.confirmations = if proven { TRUST_SECS.len() } else { TRUST_SECS.len().min(previous + 1) };
        (self.trusted_until, self.last_confirmed, self.probe) = (now + TRUST_SECS[self.confirmations - 1], now, None);
    }

    pub fn note_headers_enforced(&mut self, now: Time) {
        self.headers_enforced_until = now + HEADER_TRUST_SECS;
    }

    pub fn are_headers_enforced(&self, now: Time) -> bool {
        now < self.headers_enforced_until
    }

    /// Trusts the limits for another `MAX_UNTESTED_SECS`, unless a probe is in progress.
    pub fn postpone_probe(&mut self, now: Time) {
        if self.active_probe(now).is_none() {
            (self.trusted_until, self.probe) = (now + MAX_UNTESTED_SECS, None);
        }
    }

    /// Expires trust, so that the limits are probed as soon as they would delay a call.
    pub fn probe_now(&mut self, now: Time) {
        self.trusted_until = self.trusted_until.min(now);
    }

    /// Called after the limits proved too low.
    pub fn clear_confirmations(&mut self) {
        self.confirmations = 0;
    }
}
