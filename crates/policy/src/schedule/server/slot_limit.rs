//! The limit on calls in flight at a server that queues, and the measurements that keep it right.
//!
//! The limit works in rounds. A round starts by letting concurrency fall below the server's slots, and then refills it
//! at once. The first calls of the refill wait in no queue, so they are the baseline for the rest of the round. A
//! server that slows all its running calls alike shows no difference, and its limit rises.

use super::latency::{Group, Sample};
use super::queue_detector::Detection;
use crate::Time;

/// A strict limit is above the slots by this share, so that a slot that frees up finds a call waiting.
const STRICT_HEADROOM: f64 = 0.125;
/// The limit as a multiple of the slots, if no call of a higher priority needs a short queue.
const LOOSE_FACTOR: f64 = 2.0;
/// A strict limit is raised to this multiple for one round at this interval, to test for more slots.
const PROBE_FACTOR: f64 = 1.5;
const PROBE_INTERVAL_SECS: f64 = 50.0;
/// So is one whose throughput has risen by this factor since the last round.
const SPEEDUP_TO_PROBE: f64 = 1.3;
/// A round lasts for this many answers for each call that the limit allows.
const ROUND_LENGTH: f64 = 2.25;
const MIN_ROUND_ANSWERS: f64 = 16.0;
/// The share by which the slots are assumed to change in a round.
const DRIFT: f64 = 0.02;
/// A measurement this many standard errors from the estimate replaces it.
const SURPRISE: f64 = 3.0;
const MIN_SPREAD: f64 = 0.05;
/// If calls take this many times as long as the limit explains, other clients are probably filling the server's queue.
const MAX_SLOWNESS: f64 = 3.0;
/// The number of answers over which that is averaged.
const SLOWNESS_ANSWERS: f64 = 20.0;

/// Where concurrency falls to at the start of a round, and up to where calls are its baseline, as shares of the slots.
#[derive(Clone, Copy)]
struct Dip {
    floor: f64,
    baseline: f64,
}

const SHALLOW: Dip = Dip { floor: 0.7, baseline: 0.87 };
/// For an estimate that may be far too high.
const DEEP: Dip = Dip { floor: 0.3, baseline: 0.5 };

enum Phase {
    /// No round is under way, because no call was waiting or the server still has an earlier backlog.
    Idle,
    /// `answers` counts up to a timeout, since calls that are not held can keep concurrency high.
    Draining {
        answers: f64,
    },
    Measuring(Box<Round>),
}

#[derive(Default)]
struct Round {
    /// The numbers of the baseline calls that have not ended.
    unanswered: Vec<u64>,
    is_refilled: bool,
    low: Group,
    high: Group,
}

pub(super) struct SlotLimit {
    pub slots: f64,
    variance: f64,
    /// The fewest calls that keep the server busy if none of them reads from its cache.
    pub min_busy: usize,
    pub throughput: f64,
    pub is_certain: bool,
    /// At least one round has been measured.
    is_measured: bool,
    phase: Phase,
    dip: Dip,
    is_probing: bool,
    last_probe: Time,
    rounds_without_queue: u32,
    /// The mean `work` of the calls that `throughput` was measured with.
    work: f64,
    /// Replies differ widely in length, so that a few of them say little.
    pub is_erratic: bool,
    /// Recent latency, over what the last measurement predicts.
    slowness: f64,
}

impl SlotLimit {
    /// An uncertain detection holds nothing back at first: the limit starts at the calls `in_flight`.
    pub fn new(detection: &Detection, in_flight: usize, now: Time) -> SlotLimit {
        let Detection { is_certain, throughput, error, .. } = *detection;
        let slots = if is_certain { detection.slots } else { detection.slots.max(in_flight as f64) };
        SlotLimit {
            slots,
            variance: if is_certain { error * error } else { 0.0 },
            min_busy: slots.round() as usize,
            throughput,
            is_certain,
            is_measured: false,
            phase: Phase::Idle,
            dip: if is_certain { SHALLOW } else { DEEP },
            is_probing: false,
            last_probe: now,
            rounds_without_queue: 0,
            work: detection.work,
            is_erratic: detection.is_erratic,
            slowness: 1.0,
        }
    }

    /// Whether no round has begun yet.
    pub fn is_provisional(&self) -> bool {
        matches!(self.phase, Phase::Idle) && !self.is_measured
    }

    /// Seconds that a call takes once it runs.
    pub fn service_secs(&self) -> f64 {
        self.slots / self.throughput
    }

    fn usual_limit(&self, is_strict: bool) -> usize {
        let limit = match (is_strict, self.is_probing) {
            _ if !self.is_certain => self.slots,
            (false, _) => LOOSE_FACTOR * self.slots,
            (true, true) => (PROBE_FACTOR * self.slots).ceil(),
            (true, false) => self.slots + (STRICT_HEADROOM * self.slots).max(self.variance.sqrt() / 2.0),
        };
        limit.round() as usize
    }

    /// The most calls to have in flight now.
    pub fn limit(&self, is_strict: bool) -> usize {
        match self.phase {
            Phase::Draining { .. } => (self.dip.floor * self.slots) as usize + 1,
            _ => self.usual_limit(is_strict),
        }
    }

    /// Starts a round, unless one is under way. Call this when the limit holds a call back.
    pub fn start_round(&mut self, in_flight: usize, is_strict: bool) {
        if matches!(self.phase, Phase::Idle) && in_flight <= self.usual_limit(is_strict) {
            self.phase = Phase::Draining { answers: 0.0 };
        }
    }

    pub fn record_sent(&mut self, number: u64, concurrency: usize) {
        if matches!(self.phase, Phase::Draining { .. }) && concurrency <= self.limit(true) {
            self.phase = Phase::Measuring(Box::default());
        }
        if let Phase::Measuring(round) = &mut self.phase {
            let max_baseline = (self.dip.baseline * self.slots).round().max(1.0) as usize;
            round.is_refilled |= concurrency > max_baseline || round.unanswered.len() >= max_baseline;
            round.unanswered.extend((!round.is_refilled).then_some(number));
        }
    }

    pub fn record_failure(&mut self, number: u64) {
        if let Phase::Measuring(round) = &mut self.phase {
            round.unanswered.retain(|unanswered| *unanswered != number);
        }
    }

    /// Raises the estimate, because this many calls were seen to run at once.
    pub fn record_running(&mut self, calls: usize) {
        self.slots = self.slots.max(calls as f64);
    }

    /// Records an answer, and returns whether the server's queue seems to be other clients'. Holding calls back would
    /// then help nobody, and would give those clients our share of the server.
    pub fn is_crowded_out(&mut self, sample: &Sample) -> bool {
        let expected = self.slots.max(sample.concurrency as f64) / self.throughput * (sample.work / self.work).max(1.0);
        // One long reply must not be enough.
        self.slowness += ((sample.delay / expected).min(2.0 * MAX_SLOWNESS) - self.slowness) / SLOWNESS_ANSWERS;
        self.slowness > MAX_SLOWNESS
    }

    /// Makes the next round test for more slots.
    pub fn probe_next(&mut self) {
        self.is_probing = true;
    }

    /// Whether the last two rounds raised the limit and found no queue.
    pub fn has_found_room(&self) -> bool {
        self.rounds_without_queue >= 2
    }

    /// Returns whether the server still seems to queue.
    pub fn record_answer(&mut self, sample: &Sample, is_strict: bool, now: Time) -> bool {
        let length = (ROUND_LENGTH * self.usual_limit(is_strict) as f64).max(MIN_ROUND_ANSWERS);
        // A probe must settle the matter in one round.
        let length = if self.is_probing { 1.5 * length } else { length };
        let round = match &mut self.phase {
            Phase::Draining { answers } if *answers < length => {
                *answers += 1.0;
                return true;
            }
            Phase::Draining { .. } => {
                self.phase = Phase::Measuring(Round { is_refilled: true, ..Round::default() }.into());
                return true;
            }
            Phase::Measuring(round) => round,
            Phase::Idle => return true,
        };
        if let Some(index) = round.unanswered.iter().position(|number| *number == sample.number) {
            round.unanswered.swap_remove(index);
            round.low.add(sample);
        } else if sample.concurrency as f64 >= 0.9 * self.slots {
            round.high.add(sample);
        }
        if round.high.delay.count < length || !round.unanswered.is_empty() {
            return true;
        }
        let Round { low, high, .. } = **round;
        self.phase = Phase::Idle;
        low.delay.count == 0.0 || self.update(&low, &high, now)
    }

    /// One step of a Kalman filter.
    fn update(&mut self, low: &Group, high: &Group, now: Time) -> bool {
        let min_spread = MIN_SPREAD.max(low.delay.deviation() / high.delay.mean());
        let measured = high.measure(low.delay.mean(), low.delay.count, min_spread);
        let (difference, noise) = (measured.slots - self.slots, measured.error.powi(2));
        if !self.is_certain && measured.significance() < SURPRISE {
            return false;
        }
        self.variance += (DRIFT * self.slots).powi(2);
        let is_surprise = !self.is_certain || difference.abs() > SURPRISE * (self.variance + noise).sqrt();
        let is_above_slots = measured.concurrency > 1.25 * self.slots;
        // Either the baseline was no quicker, or more calls at once got more done.
        let max_latency = high.latency.mean() + 2.0 * high.latency.deviation() / high.latency.count.sqrt();
        let shows_no_queue = is_above_slots
            && ((measured.significance() < 1.0 && measured.concurrency - self.slots > 2.0 * measured.error)
                || 1.05 * max_latency < measured.concurrency / self.throughput);
        let gain = if is_surprise { 1.0 } else { self.variance / (self.variance + noise) };
        let gain = if shows_no_queue { gain.max(0.5) } else { gain };
        let (throughput, has_fallen) = (measured.concurrency / high.latency.mean(), difference < -0.1 * self.slots);
        // Calls that have become cheaper, such as by hitting the cache, may fit more at a time.
        let has_sped_up = throughput > SPEEDUP_TO_PROBE * self.throughput;
        self.slots = (self.slots + gain * difference).max(1.0);
        self.variance = (gain * noise).min(self.slots.powi(2) / 4.0);
        self.min_busy = self.min_busy.min(self.slots.round() as usize);
        // With erratic replies, one round says little about throughput.
        let weight = if is_surprise {
            1.0
        } else {
            (0.05 * high.latency.count.sqrt() * high.latency.mean() / high.latency.deviation()).min(1.0)
        };
        self.throughput += weight * (throughput - self.throughput);
        (self.is_certain, self.is_measured) = (true, true);
        self.work = high.work.mean();
        self.dip = if is_surprise && has_fallen { DEEP } else { SHALLOW };
        self.rounds_without_queue = if shows_no_queue { self.rounds_without_queue + 1 } else { 0 };
        self.is_probing = shows_no_queue || has_sped_up || now - self.last_probe >= PROBE_INTERVAL_SECS;
        if self.is_probing {
            self.last_probe = now;
        }
        true
    }
}
