//! Learns a server's slots and cache capacity from each answer.

use super::latency::Sample;
use super::slot_limit::SlotLimit;
use super::{Server, ServerCall};
use crate::{Time, Usage};

/// Calls sent within this many seconds of each other may reach the server in either order.
const REORDER_SECS: f64 = 0.02;
/// Bounds the work of counting the calls that a call has overtaken.
const MAX_OVERTAKEN: usize = 1024;
/// Processing this many input tokens takes roughly as long as producing one output token.
const INPUT_TOKENS_PER_OUTPUT_TOKEN: f64 = 20.0;

impl Server {
    /// The tuple is the call's number, and the concurrency and time at which it was sent.
    pub(super) fn learn_from_answer(
        &mut self,
        call: &ServerCall,
        (number, concurrency, sent): (u64, usize, Time),
        usage: Option<&Usage>,
        now: Time,
    ) {
        if call.withdrawn_ahead > 0 {
            self.detector.record_failure(number, concurrency);
        }
        let work = usage.map_or(0.0, |usage| {
            let output = if call.started.is_some() { 0 } else { usage.output };
            usage.input as f64 / INPUT_TOKENS_PER_OUTPUT_TOKEN + output as f64
        });
        let sample = Sample {
            number,
            sent,
            concurrency: concurrency.saturating_sub(call.withdrawn_ahead).max(1),
            delay: call.started.unwrap_or(now).since(sent),
            latency: now.since(sent),
            work: work + 1.0,
            overtaken: self.in_flight.range(..number).take(MAX_OVERTAKEN).count(),
        };
        if let Some((reuse, usage)) = call.reuse.zip(usage) {
            let min_busy = self.limit.as_ref().map_or(1, |limit| limit.min_busy);
            let slowness = sample.latency * self.ordering.baseline / min_busy as f64;
            self.working_set.capacity.record(reuse, usage, call.was_ordered, slowness, min_busy);
        }
        self.slowest_reply = self.slowest_reply.max(sample.latency);
        self.withdrawal.record_answer(now);
        self.learn_slots(sample, now);
        match &self.limit {
            // Throughput says something only while calls wait, here or at the server.
            Some(limit) if self.calls.len() > self.in_flight.len().min((1.5 * limit.slots) as usize) => {
                self.ordering.record_answer(call.was_ordered, limit.min_busy, now)
            }
            _ => self.ordering.interrupt(),
        }
    }

    fn learn_slots(&mut self, sample: Sample, now: Time) {
        self.detector.record_answer(sample);
        // The first estimate improves for as long as the server works through its backlog.
        if self.limit.as_ref().is_none_or(SlotLimit::is_provisional)
            && self.in_flight.len() > 1
            && let Some(detection) = self.detector.detect(now)
            && (detection.is_certain || self.limit.is_none())
        {
            self.limit = Some(SlotLimit::new(&detection, self.in_flight.len(), now));
            self.ordering.baseline = detection.throughput;
        }
        let is_strict = self.is_strict(now);
        let Some(limit) = &mut self.limit else { return };
        // Each call that this one overtook was running too.
        let overtaken = self.in_flight.range(..sample.number).take(MAX_OVERTAKEN);
        limit.record_running(1 + overtaken.filter(|(_, (_, sent))| sample.sent - *sent > REORDER_SECS).count());
        if !limit.record_answer(&sample, is_strict, now) {
            (self.limit, self.detector) = Default::default();
        }
    }
}
