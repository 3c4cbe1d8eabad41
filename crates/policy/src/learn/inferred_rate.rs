//! A request rate inferred from refusals that do not state the limit.
//!
//! The provider's capacity was exhausted at each of two refusals, so the calls accepted between them give its rate. One
//! refusal alone shows nothing. Calls are then sent just under that rate, and ever faster (the less evidence, the
//! sooner). That ends at the next refusal, or at `MAX_GROWTH` times the rate, when the limit is dropped.

use serde::{Deserialize, Serialize};

use crate::meter::Meter;
use crate::{Limit, Period, Resource, Source, Time};

/// Refusals further apart than this are treated as unrelated.
const MAX_REFUSAL_GAP_SECS: f64 = 180.0;
/// Idle time says nothing about the limit, so each gap between calls counts for at most this long.
const MAX_IDLE_SECS: f64 = 0.5;
/// The accepted calls between refusals needed to infer a rate.
const MIN_EVIDENCE_CALLS: f64 = 1.9;
/// The limit is dropped once the rate reaches this multiple of the measured one.
const MAX_GROWTH: f64 = 16.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct InferredRate {
    pub meter: Option<Meter>,
    /// Calls accepted between refusals, and the seconds that they spanned. Older measurements decay.
    evidence: (f64, f64),
    last_refusal: Option<Time>,
    /// Calls sent since the last refusal, and the seconds since then, not counting idle time.
    #[serde(rename = "span")]
    since_refusal: (f64, f64),
    last_sent: Time,
    #[serde(rename = "paused")]
    pause_secs: f64,
}

impl InferredRate {
    fn measured_rate(&self) -> f64 {
        self.evidence.0 / self.evidence.1.max(0.01)
    }

    pub fn limit(&self) -> Limit {
        let amount = (self.measured_rate() * 60.0).ceil();
        Limit { resource: Resource::Requests, period: Period::Minute, amount, source: Source::Refusals }
    }

    /// Records `calls` sent after `waited` seconds in the queue. `charge` is zero for a probe.
    pub fn take(&mut self, calls: f64, charge: f64, waited: f64, now: Time) {
        if now - self.last_sent > MAX_REFUSAL_GAP_SECS + waited.max(self.pause_secs) {
            *self = InferredRate::default();
        }
        let busy_secs = now.since(self.last_sent).min(waited.max(self.pause_secs) + MAX_IDLE_SECS);
        self.since_refusal = (self.since_refusal.0 + calls, self.since_refusal.1 + busy_secs);
        (self.last_sent, self.pause_secs) = (now.max(self.last_sent), 0.0);
        let measured = self.measured_rate();
        let Some(meter) = &mut self.meter else { return };
        meter.take(charge, now);
        let ramp_calls = self.evidence.0.clamp(2.0, (20.0 * measured).max(60.0));
        let growth = 0.95 + 0.25 * (self.since_refusal.0 / ramp_calls).powi(2);
        match meter {
            Meter::Bucket { rate, .. } if growth < MAX_GROWTH => *rate = measured * growth,
            _ => *self = InferredRate::default(),
        }
    }

    /// Refunds a call whose refusal no limit explains, since it used none of the limit.
    pub fn refund(&mut self, now: Time) {
        self.since_refusal.0 = (self.since_refusal.0 - 1.0).max(0.0);
        self.meter.iter_mut().for_each(|meter| meter.correct(-1.0, now, now));
    }

    /// Records a streak's first refusal. `refused_calls` counts the refused call and those sent after it.
    pub fn record_refusal(&mut self, refused_calls: u64, wait: f64, now: Time) {
        let accepted = (self.since_refusal.0 - refused_calls as f64).max(0.0);
        match self.last_refusal {
            Some(last) if now - last < MAX_REFUSAL_GAP_SECS + wait => {
                if accepted == 0.0 {
                    // The same streak of refusals continues, and its duration counts toward the next measurement.
                    (self.since_refusal.0, self.pause_secs) = (0.0, wait);
                    if let Some(Meter::Bucket { capacity, rate, .. }) = &mut self.meter {
                        *capacity += *rate * wait;
                    }
                    return;
                }
                self.evidence = (self.evidence.0 * 0.6 + accepted, self.evidence.1 * 0.6 + self.since_refusal.1);
                let rate = self.measured_rate() * 0.95;
                let meter = Meter::Bucket { capacity: 1.0 + rate * wait.max(1.0), rate, level: 0.0, at: now };
                self.meter = (self.evidence.0 >= MIN_EVIDENCE_CALLS).then_some(meter);
            }
            _ if self.meter.is_none() => self.evidence = (0.0, 0.0),
            _ => {}
        }
        (self.last_refusal, self.since_refusal, self.pause_secs) = (Some(now), (0.0, 0.0), wait);
    }
}
