//! Learns a server's slots and cache capacity from each answer.

use super::latency::Sample;
use super::slot_limit::SlotLimit;
use super::withdrawal::Withdrawal;
use super::{Server, ServerCall};
use crate::{Priority, Time, Usage};

/// Calls sent within this many seconds of each other may reach the server in either order.
const REORDER_SECS: f64 = 0.02;
/// Bounds the work of counting the calls that a call has overtaken.
pub(super) const MAX_OVERTAKEN: usize = 1024;
/// Processing this many input tokens takes roughly as long as producing one output token.
const INPUT_TOKENS_PER_OUTPUT_TOKEN: f64 = 20.0;
/// When other clients fill the server's queue, nothing is held for this many seconds or latencies, whichever is longer.
const MIN_NO_LIMIT_SECS: f64 = 60.0;
const NO_LIMIT_LATENCIES: f64 = 20.0;
/// The limit is out of date once it has held nothing back for this long.
const STALE_SECS: f64 = 60.0;
/// The factor by which `Server::longest_lag` decays with each answer.
const LAG_DECAY: f64 = 0.998;

impl Server {
    /// Forgets the limit between backlogs, because the server may have changed, and the next backlog will show it again.
    /// It is kept if it is people's only protection, because calls cannot be taken back.
    pub(super) fn forget_stale_limit(&mut self, can_withdraw: bool, now: Time) {
        let protects_people =
            self.has_calls_above(Priority::Batch, now) && (!can_withdraw || self.withdrawal == Withdrawal::Fails);
        let Some(limit) = &mut self.limit else { return };
        let is_unused = now - self.last_hold > STALE_SECS && self.calls.len() as f64 <= limit.slots;
        if self.calls.is_empty() || is_unused {
            limit.probe_next();
            self.working_set.capacity.forget_misses();
            if !protects_people {
                (self.limit, self.detector) = Default::default();
            }
        }
    }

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
        self.working_set.capacity.reports_reads |= usage.is_some_and(|usage| usage.cache_read > 0);
        let reports_reads = self.working_set.capacity.reports_reads;
        if let Some((reuse, usage)) = call.reuse.zip(usage) {
            let min_busy = self.limit.as_ref().map_or(1, |limit| limit.min_busy);
            let slowness = sample.latency * self.ordering.baseline / min_busy as f64;
            self.working_set.capacity.record(reuse, usage, call.was_ordered, slowness, min_busy);
            let ran_among_few = call.was_ordered && concurrency <= self.ordering.min_running(min_busy);
            if ran_among_few && reuse.had_place && reports_reads {
                self.ordering.record_turn(reuse.is_hit(usage), min_busy);
            }
        }
        self.latest_answered = self.latest_answered.max((number, sent));
        self.longest_lag = (LAG_DECAY * self.longest_lag).max(self.latest_answered.1 - sent);
        self.slowest_reply = self.slowest_reply.max(sample.latency);
        self.withdrawal.record_answer(now);
        self.learn_slots(sample, now);
        if !call.was_ordered && self.limit.as_mut().is_some_and(|limit| limit.is_crowded_out(&sample)) {
            (self.limit, self.withdrawal) = (None, Withdrawal::Fails);
            self.no_limit_until = now + MIN_NO_LIMIT_SECS.max(NO_LIMIT_LATENCIES * sample.latency);
        }
        match &self.limit {
            // Throughput says something only while calls wait, here or at the server.
            Some(limit) if self.calls.len() > self.in_flight.len().min((1.5 * limit.slots) as usize) => {
                self.ordering.record_answer(call.was_ordered, reports_reads.then_some(sample.work), limit.min_busy, now)
            }
            _ => self.ordering.interrupt(),
        }
    }

    fn learn_slots(&mut self, sample: Sample, now: Time) {
        self.detector.record_answer(sample);
        // The first estimate improves for as long as the server works through its backlog.
        if self.limit.as_ref().is_none_or(SlotLimit::is_provisional)
            && self.in_flight.len() > 1
            && now >= self.no_limit_until
            && let Some(detection) = self.detector.detect(now)
            && (detection.is_certain || self.limit.is_none())
        {
            self.limit = Some(SlotLimit::new(&detection, self.in_flight.len(), now));
            (self.ordering.baseline, self.ordering.baseline_work) = (detection.throughput, detection.work);
        }
        let (is_strict, orders_by_cache) = (self.is_strict(now), self.orders_by_cache(now));
        let stragglers = self.stragglers();
        let Some(limit) = &mut self.limit else { return };
        // Each call that this one overtook was running too.
        let overtaken = self.in_flight.range(..sample.number).take(MAX_OVERTAKEN).skip(stragglers);
        limit.record_running(1 + overtaken.filter(|(_, (_, sent))| sample.sent - *sent > REORDER_SECS).count());
        // Sending everything finds the new slots sooner than raising the limit, but would flush the cache.
        if !limit.record_answer(&sample, is_strict, now) || (limit.has_found_room() && !orders_by_cache) {
            (self.limit, self.detector) = Default::default();
        }
    }
}
