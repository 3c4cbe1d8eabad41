//! A rate inferred from refusals that say nothing about the limit.
//!
//! The provider's allowance was empty at two refusals, so the calls that it took in between give its rate. One
//! refusal alone shows nothing. The pace starts just under that rate and climbs, the faster the thinner the evidence,
//! until it is refused again or has plainly outgrown any limit.

use serde::{Deserialize, Serialize};

use crate::meter::Meter;
use crate::{Limit, Period, Resource, Source, Time};

/// Refusals further apart than this many seconds are not about one limit.
const RELATED: f64 = 180.0;
/// A lull says nothing about the provider, so it counts for no more than this many seconds.
const LULL: f64 = 0.5;
/// Calls that must have been taken between refusals before they are believed to show a rate.
const LEAST_EVIDENCE: f64 = 1.9;
const OUTGROWN: f64 = 16.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct InferredRate {
    pub meter: Option<Meter>,
    /// Calls taken between refusals, and the seconds that took. Older spans fade.
    evidence: (f64, f64),
    last_refusal: Option<Time>,
    /// Calls sent since the last refusal, and the seconds for which there was demand.
    span: (f64, f64),
    last_sent: Time,
    paused: f64,
}

impl InferredRate {
    fn measured_rate(&self) -> f64 {
        self.evidence.0 / self.evidence.1.max(0.01)
    }

    pub fn limit(&self) -> Limit {
        let amount = (self.measured_rate() * 60.0).ceil();
        Limit { resource: Resource::Requests, period: Period::Minute, amount, source: Source::Refusals }
    }

    /// Notes a call that goes out after `waited` seconds in the queue. One that tests the pace has no `charge`.
    pub fn take(&mut self, charge: f64, waited: f64, now: Time) {
        if now - self.last_sent > RELATED + waited.max(self.paused) {
            *self = InferredRate::default();
        }
        let busy = now.since(self.last_sent).min(waited.max(self.paused) + LULL);
        self.span = (self.span.0 + 1.0, self.span.1 + busy);
        (self.last_sent, self.paused) = (now, 0.0);
        let measured = self.measured_rate();
        let Some(meter) = &mut self.meter else { return };
        meter.take(charge, now);
        let patience = self.evidence.0.clamp(2.0, (20.0 * measured).max(60.0));
        let growth = 0.95 + 0.25 * (self.span.0 / patience).powi(2);
        match meter {
            Meter::Bucket { rate, .. } if growth < OUTGROWN => *rate = measured * growth,
            _ => *self = InferredRate::default(),
        }
    }

    /// A stray refusal has used nothing of the limit.
    pub fn give_back(&mut self, now: Time) {
        self.span.0 = (self.span.0 - 1.0).max(0.0);
        self.meter.iter_mut().for_each(|meter| meter.correct(-1.0, now, now));
    }

    /// Notes the first refusal of a bout. `too_late` calls were sent from the refused one on.
    pub fn refused(&mut self, too_late: u64, wait: f64, now: Time) {
        let taken = (self.span.0 - too_late as f64).max(0.0);
        match self.last_refusal {
            Some(last) if now - last < RELATED + wait => {
                if taken == 0.0 {
                    // The same bout goes on, and its time counts toward the next measurement.
                    (self.span.0, self.paused) = (0.0, wait);
                    if let Some(Meter::Bucket { capacity, rate, .. }) = &mut self.meter {
                        *capacity += *rate * wait;
                    }
                    return;
                }
                self.evidence = (self.evidence.0 * 0.6 + taken, self.evidence.1 * 0.6 + self.span.1);
                let rate = self.measured_rate() * 0.95;
                let meter = Meter::Bucket { capacity: 1.0 + rate * wait.max(1.0), rate, level: 0.0, at: now };
                self.meter = (self.evidence.0 >= LEAST_EVIDENCE).then_some(meter);
            }
            _ => self.evidence = if self.meter.is_some() { self.evidence } else { (0.0, 0.0) },
        }
        (self.last_refusal, self.span, self.paused) = (Some(now), (0.0, 0.0), wait);
    }
}
