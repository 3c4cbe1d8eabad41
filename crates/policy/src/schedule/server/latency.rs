//! Estimates a server's slots (how many calls it runs at once) by comparing latency at low and at high concurrency.
//!
//! If `n` calls are in flight and each spends a share `q` of its latency in the server's queue, then `n * (1 - q)` of
//! them are running (Little's law).

use super::moments::Moments;
use crate::Time;

/// One answered call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    /// Calls are numbered in the order in which they are sent.
    pub number: u64,
    pub sent: Time,
    /// The calls in flight when it was sent, itself included.
    pub concurrency: usize,
    /// Seconds until its first output, which is all of `latency` if it was not streamed.
    pub delay: f64,
    pub latency: f64,
    /// A rough measure of the computing that `delay` includes.
    pub work: f64,
    /// The calls that were sent before it and ended after it.
    pub overtaken: usize,
}

/// The totals of calls that were sent at similar concurrency.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Group {
    pub concurrency: Moments,
    pub delay: Moments,
    pub latency: Moments,
    pub work: Moments,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Measurement {
    pub slots: f64,
    /// The standard error of `slots`.
    pub error: f64,
    /// The mean concurrency of the high group.
    pub concurrency: f64,
}

impl Group {
    pub fn add(&mut self, sample: &Sample) {
        self.concurrency.add(sample.concurrency as f64);
        self.delay.add(sample.delay);
        self.latency.add(sample.latency);
        self.work.add(sample.work);
    }

    /// Compares this group with `unqueued` calls. A small group's spread is taken to be at least `min_spread` of its
    /// delay.
    pub fn measure(&self, unqueued: f64, unqueued_count: f64, min_spread: f64) -> Measurement {
        let (concurrency, latency) = (self.concurrency.mean(), self.latency.mean().max(f64::MIN_POSITIVE));
        let queued_share = ((self.delay.mean() - unqueued) / latency).clamp(-1.0, 1.0);
        let spread = self.delay.deviation().max(min_spread * self.delay.mean());
        let error = spread / latency * (unqueued_count.recip() + self.delay.count.recip()).sqrt();
        Measurement { slots: concurrency * (1.0 - queued_share), error: concurrency * error, concurrency }
    }
}

impl Measurement {
    /// How many standard errors lie between this result and no queueing.
    pub fn significance(&self) -> f64 {
        (self.concurrency - self.slots) / self.error.max(f64::MIN_POSITIVE)
    }
}
