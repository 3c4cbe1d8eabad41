//! Notices that a server is queueing calls, without holding any back.

use std::collections::BTreeMap;

use super::latency::{Group, Sample};
use crate::Time;

/// Calls sent at a concurrency of up to this many serve as the baseline.
const MAX_BASELINE_CONCURRENCY: usize = 64;
const MIN_SAMPLES: usize = 4;
const MAX_SAMPLES: usize = 32;
const MIN_SPREAD: f64 = 0.15;
const MIN_SIGNIFICANCE: f64 = 3.5;
/// Latency counts as erratic if its standard deviation is above this share of a call's running time.
const ERRATIC_SPREAD: f64 = 0.5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Detection {
    pub slots: f64,
    /// The standard error of `slots`.
    pub error: f64,
    /// Calls per second.
    pub throughput: f64,
    /// The mean `work` of the calls that this was measured with.
    pub work: f64,
    pub is_erratic: bool,
    /// The slow calls were sent together with the quick ones. Otherwise the server may have slowed for all calls alike.
    pub is_certain: bool,
}

#[derive(Default)]
pub(super) struct QueueDetector {
    /// By concurrency, the latest call that was sent at it. An unanswered one has zero latency.
    baseline: BTreeMap<usize, Sample>,
    /// The answered calls that were sent last, by number.
    latest: BTreeMap<u64, Sample>,
}

impl QueueDetector {
    pub fn record_sent(&mut self, number: u64, concurrency: usize, sent: Time) {
        if concurrency <= MAX_BASELINE_CONCURRENCY {
            let sample = Sample { number, sent, concurrency, delay: 0.0, latency: 0.0, work: 0.0, overtaken: 0 };
            self.baseline.insert(concurrency, sample);
        }
    }

    pub fn record_failure(&mut self, number: u64, concurrency: usize) {
        if self.baseline.get(&concurrency).is_some_and(|sample| sample.number == number) {
            self.baseline.remove(&concurrency);
        }
    }

    pub fn record_answer(&mut self, sample: Sample) {
        if let Some(sent) = self.baseline.get_mut(&sample.concurrency).filter(|sent| sent.number == sample.number) {
            *sent = sample;
        }
        self.latest.insert(sample.number, sample);
        if self.latest.len() > 4 * MAX_SAMPLES {
            self.latest.pop_first();
        }
    }

    pub fn detect(&self, now: Time) -> Option<Detection> {
        let latest = || self.latest.values().rev().take((self.latest.len() / 4).clamp(MIN_SAMPLES, MAX_SAMPLES));
        let mut high = Group::default();
        latest().for_each(|sample| high.add(sample));
        let first_high = latest().next_back().filter(|_| self.latest.len() > MIN_SAMPLES)?;
        // Which calls ran at once depends on the result, so start from the fewest and repeat.
        let (mut max_concurrency, mut result) = (*self.baseline.first_key_value()?.0, None);
        for _ in 0..4 {
            let (mut low, mut last_low) = (Group::default(), None);
            for sample in self.baseline.range(..=max_concurrency).map(|(_, sample)| sample) {
                let unanswered = Sample { delay: now.since(sample.sent), work: high.work.mean(), ..*sample };
                low.add(if sample.latency == 0.0 { &unanswered } else { sample });
                last_low = Some(sample);
            }
            // Calls that are slower because they are larger are no sign of a queue.
            let unqueued = low.delay.mean() * (high.work.mean() / low.work.mean()).max(1.0);
            let measured = high.measure(unqueued, low.delay.count, MIN_SPREAD);
            max_concurrency = (measured.slots as usize).max(*self.baseline.first_key_value()?.0);
            result = Some((measured, low, last_low?));
        }
        let (measured, low, last_low) = result?;
        // A queue keeps calls in order, except for those that run side by side.
        let mut overtaken: Vec<_> = latest().map(|sample| sample.overtaken).collect();
        overtaken.sort_unstable();
        let side_by_side = (overtaken[overtaken.len() * 3 / 4] + 1) as f64;
        let slots = measured.slots.max(side_by_side);
        let is_queueing = measured.concurrency >= 2.0 * slots
            && measured.significance() >= MIN_SIGNIFICANCE
            && last_low.number < first_high.number
            && (side_by_side <= 1.5 * measured.slots || measured.concurrency >= 4.0 * side_by_side);
        let service_secs = slots / measured.concurrency * high.latency.mean();
        is_queueing.then(|| Detection {
            slots,
            error: slots * (low.delay.deviation() / service_secs).max(MIN_SPREAD) / low.delay.count.sqrt(),
            throughput: slots / service_secs,
            work: high.work.mean(),
            is_erratic: low.latency.deviation() > ERRATIC_SPREAD * service_secs,
            is_certain: first_high.sent - last_low.sent < high.delay.mean() / 2.0,
        })
    }
}
