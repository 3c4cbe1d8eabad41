//! Distinguishes a target that has stopped responding from one that is slow.
//!
//! A call's time without data (its silence) is compared with the longest recently seen for similar calls to that
//! target. Failing over a call that was only slow pays for it twice, so margins are wide. A false alarm widens them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Request, Time};

/// No call is overdue before this many seconds of silence, unless its client is about to give up.
pub const MIN_OVERDUE: f64 = 20.0;
/// The answers needed to know a call shape's latency.
const MIN_ANSWERS: u32 = 3;
/// The answers needed before one silent stream can be failed over while other calls are being answered.
const MIN_ANSWERS_FOR_LONE_STREAM: u32 = 20;
/// The longest latency is forgotten after at least this many answers, and at most twice as many.
const HISTORY_ANSWERS: u32 = 512;
/// This many overdue calls, with no answer meanwhile, indicate a stall.
const OVERDUE_CALLS: usize = 3;
/// This many calls that were abandoned after `MIN_ABANDON_SILENCE_SECS` of silence also indicate a stall.
const SILENT_ABANDONS: u32 = 2;
const MIN_ABANDON_SILENCE_SECS: f64 = 3.0;
/// The timeout for a non-streamed reply when there is no other sign of a stall.
const REPLY_TIMEOUT_SECS: f64 = 330.0;
/// The minimum time that a stream must receive only pings (keep-alive bytes, with no content) before it is overdue.
const PINGS_ONLY_TIMEOUT_SECS: f64 = 150.0;
/// Seconds from the end of one probe to the next.
const PROBE_INTERVAL_SECS: f64 = 50.0;
/// A stall expires if its probe is overdue by this long.
const STALE_SECS: f64 = 300.0;
const MAX_CALLS_CHECKED: usize = 256;

/// A group of calls with similar expected latency. `input` and `output` are size classes, from 0 to 2. `is_long` means
/// that long reasoning or a very long reply is expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum CallShape {
    /// Until a stream's first content.
    Stream { input: u8, is_long: bool },
    /// Until the whole of a non-streamed reply.
    Reply { input: u8, output: u8, is_long: bool },
    /// Between the chunks of any stream.
    Gap,
}

impl CallShape {
    fn for_request(request: &Request) -> CallShape {
        let size_class = |tokens: f64, steps: [f64; 2]| steps.iter().filter(|step| tokens > **step).count() as u8;
        let demand = &request.demand;
        let input = size_class(demand.input.total(), [8000.0, 64_000.0]);
        let output = size_class(demand.output_cap.unwrap_or(4096.0), [1024.0, 16_384.0]);
        match demand.streamed {
            true => CallShape::Stream { input, is_long: request.expects_long_reasoning },
            false => CallShape::Reply { input, output, is_long: request.expects_long_reasoning || output == 2 },
        }
    }

    fn is_long(self) -> bool {
        matches!(self, CallShape::Stream { is_long: true, .. } | CallShape::Reply { is_long: true, .. })
    }

    /// Seconds of silence after which a call is overdue.
    fn timeout(self, slowest: MaxLatency) -> f64 {
        let (if_unknown, minimum, margin) = match self {
            CallShape::Stream { .. } => (55.0, MIN_OVERDUE, 4.0),
            CallShape::Reply { .. } => (90.0, 60.0, 2.0),
            CallShape::Gap => (90.0, 60.0, 4.0),
        };
        let floor = if slowest.is_known() { minimum } else { if_unknown };
        f64::max(if self.is_long() { 3.0 * floor } else { floor }, margin * slowest.seconds())
    }
}

/// The longest recent latency, kept as the maxima of two batches of answers.
#[derive(Clone, Copy, Debug, Default)]
struct MaxLatency {
    answers: u32,
    current: f64,
    previous: f64,
}

impl MaxLatency {
    fn add(&mut self, seconds: f64) {
        self.answers += 1;
        if self.answers == 2 * HISTORY_ANSWERS {
            *self = MaxLatency { answers: HISTORY_ANSWERS, current: 0.0, previous: self.current };
        }
        self.current = self.current.max(seconds);
    }

    fn seconds(self) -> f64 {
        self.current.max(self.previous)
    }

    fn is_known(self) -> bool {
        self.answers >= MIN_ANSWERS
    }
}

#[derive(Clone, Copy, Debug)]
struct TimedCall {
    shape: CallShape,
    sent: Time,
    silent_since: Time,
    /// The longest silence that ended with data arriving.
    longest_silence: f64,
    has_pinged: bool,
    first_content: Option<Time>,
    is_probe: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stall {
    since: Time,
    next_probe: Time,
    /// Streams start normally, then stall partway through.
    in_mid_stream: bool,
    /// If the stall was inferred from a single call: its shape and its seconds of silence.
    #[serde(skip)]
    sole_evidence: Option<(CallShape, f64)>,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallResult {
    Answered,
    /// The provider sent an error, or never got the call.
    Refused,
    /// The call was cancelled or timed out, or is a stream that reported no usage.
    Abandoned,
}

#[derive(Debug, Default)]
pub(crate) struct StallDetector {
    /// Calls in flight, by sequence number.
    calls: BTreeMap<u64, TimedCall>,
    slowest: BTreeMap<CallShape, MaxLatency>,
    last_content: Time,
    last_completion: Time,
    silent_abandons: u32,
    /// The number of stalls that were inferred from a single call and then disproved by the next answer.
    false_alarms: u32,
    pub stall: Option<Stall>,
    /// Calls that were also sent to another target, and may still be answered here.
    failed_over: BTreeMap<u64, TimedCall>,
    /// The longest time to first content, including time with only pings.
    time_to_content: MaxLatency,
}

impl StallDetector {
    fn slowest(&self, shape: CallShape) -> MaxLatency {
        self.slowest.get(&shape).copied().unwrap_or_default()
    }

    pub fn slowest_reply(&self) -> f64 {
        let replies = self.slowest.iter().filter(|(shape, _)| matches!(shape, CallShape::Reply { .. }));
        replies.map(|(_, slowest)| slowest.seconds()).fold(0.0, f64::max)
    }

    pub fn is_stalled(&self, now: Time) -> bool {
        self.stall.is_some_and(|stall| now - stall.next_probe < STALE_SECS)
    }

    /// Whether calls that have another target should try that first.
    pub fn is_demoted(&self, now: Time) -> bool {
        self.stall.is_some_and(|stall| now < stall.next_probe)
    }

    /// Records that another replica's call was answered, so the target is not silent.
    pub fn note_peer_answer(&mut self, now: Time) {
        self.last_content = now;
    }

    pub fn reset(&mut self) {
        *self = StallDetector { calls: std::mem::take(&mut self.calls), ..StallDetector::default() };
    }

    pub fn record_sent(&mut self, number: u64, request: &Request, now: Time) {
        self.stall.take_if(|stall| now - stall.next_probe >= STALE_SECS);
        let mut is_probe = false;
        if let Some(stall) = self.stall.as_mut().filter(|stall| now >= stall.next_probe) {
            stall.next_probe = now + REPLY_TIMEOUT_SECS + PROBE_INTERVAL_SECS;
            is_probe = true;
        }
        let call = TimedCall {
            shape: CallShape::for_request(request),
            sent: now,
            silent_since: now,
            longest_silence: 0.0,
            has_pinged: false,
            first_content: None,
            is_probe,
        };
        self.calls.insert(number, call);
    }

    /// Records that data arrived. `is_ping` is false for the response headers, and true for later bytes.
    pub fn record_activity(&mut self, number: u64, is_ping: bool, now: Time) {
        if let Some(call) = self.calls.get_mut(&number).or(self.failed_over.get_mut(&number)) {
            call.longest_silence = call.longest_silence.max(now.since(call.silent_since));
            (call.silent_since, call.has_pinged) = (now, call.has_pinged || is_ping);
        }
    }

    /// Notes a stream's first content, or the whole of any other reply.
    pub fn record_content(&mut self, number: u64, now: Time) {
        if let Some(call) = self.failed_over.remove(&number) {
            // The call was failed over, but was only slow.
            self.calls.insert(number, TimedCall { is_probe: false, ..call });
        }
        self.record_activity(number, false, now);
        let Some(call) = self.calls.get_mut(&number).filter(|call| call.first_content.is_none()) else {
            return;
        };
        self.slowest.entry(call.shape).or_default().add(call.longest_silence);
        self.time_to_content.add(now.since(call.sent));
        (call.shape, call.longest_silence, call.first_content) = (CallShape::Gap, 0.0, Some(now));
        self.last_content = now;
        if let Some(stall) = self.stall.take_if(|stall| !stall.in_mid_stream)
            && let Some((shape, silence)) = stall.sole_evidence
        {
            // The call that was failed over may only have been slow, but its latency will never be known.
            self.false_alarms += 1;
            if self.false_alarms > 1 || self.slowest(shape).answers < MIN_ANSWERS_FOR_LONE_STREAM {
                self.slowest.entry(shape).or_default().add(silence);
            }
        }
    }

    pub fn record_end(&mut self, number: u64, end: CallResult, now: Time) {
        self.failed_over.remove(&number);
        let Some(call) = self.calls.remove(&number) else { return };
        let (silence, slowest) = (now.since(call.silent_since), self.slowest(call.shape));
        // A stream reports its activity only every few seconds.
        let minimum = if call.shape == CallShape::Gap { MIN_OVERDUE / 2.0 } else { MIN_ABANDON_SILENCE_SECS };
        let is_silent = end == CallResult::Abandoned && silence >= minimum.max(2.0 * slowest.seconds());
        if let Some(stall) = self.stall.as_mut().filter(|_| call.is_probe) {
            stall.next_probe = if is_silent { now + PROBE_INTERVAL_SECS } else { now };
            stall.sole_evidence.take_if(|_| is_silent);
        }
        if is_silent && self.last_progress(call.shape) <= call.silent_since + silence / 4.0 {
            self.silent_abandons += 1;
            if self.silent_abandons >= SILENT_ABANDONS {
                self.declare_stall(&call, None, now);
            }
        } else if let Some(first_content) = call.first_content.filter(|_| !is_silent && end != CallResult::Refused) {
            if call.has_pinged || silence > 0.0 {
                self.slowest.entry(CallShape::Gap).or_default().add(call.longest_silence.max(silence));
            }
            (self.last_completion, self.silent_abandons) = (now, 0);
            self.stall.take_if(|stall| first_content > stall.since || call.longest_silence > MIN_OVERDUE);
        }
    }

    /// When any call last completed the stage that a call of this `shape` is waiting on.
    fn last_progress(&self, shape: CallShape) -> Time {
        if shape == CallShape::Gap { self.last_completion } else { self.last_content }
    }

    fn declare_stall(&mut self, call: &TimedCall, sole_evidence: Option<(CallShape, f64)>, now: Time) {
        let (since, in_mid_stream) = (call.silent_since, call.shape == CallShape::Gap);
        let next_probe = now + PROBE_INTERVAL_SECS;
        let stall = self.stall.get_or_insert(Stall { since, next_probe, in_mid_stream, sole_evidence });
        stall.in_mid_stream |= in_mid_stream;
    }

    /// Whether no call has completed the stage of `shape` for most of the last `seconds`.
    fn is_quiet(&self, shape: CallShape, seconds: f64, now: Time) -> bool {
        now - self.last_progress(shape) >= 0.75 * seconds
    }

    fn is_overdue(&self, call: &TimedCall, now: Time) -> bool {
        let timeout = call.shape.timeout(self.slowest(call.shape));
        (now - call.silent_since >= timeout && self.is_quiet(call.shape, timeout, now))
            || self.gets_only_pings(call, now)
    }

    /// Whether a call has received only pings for far longer than usual, while no other call received content.
    fn gets_only_pings(&self, call: &TimedCall, now: Time) -> bool {
        let timeout = PINGS_ONLY_TIMEOUT_SECS.max(4.0 * self.time_to_content.seconds());
        let can_be_judged = self.time_to_content.is_known() && call.shape != CallShape::Gap && !call.shape.is_long();
        can_be_judged && call.has_pinged && now - call.sent >= timeout && self.is_quiet(call.shape, timeout, now)
    }

    /// Whether a silent call should fail over. Its client gives up after `client_timeout` seconds of silence.
    pub fn is_stuck(&mut self, number: u64, client_timeout: Option<f64>, now: Time) -> bool {
        let Some(call) = self.calls.get(&number).copied() else { return false };
        if self.stall.is_none() && self.is_overdue(&call, now) {
            let checked = self.calls.values().take(MAX_CALLS_CHECKED);
            if checked.filter(|other| self.is_overdue(other, now)).nth(OVERDUE_CALLS - 1).is_some() {
                self.declare_stall(&call, None, now);
            }
        }
        let (shape, slowest, silence) = (call.shape, self.slowest(call.shape), now.since(call.silent_since));
        let timeout = shape.timeout(slowest);
        let is_near_client_timeout = client_timeout.is_some_and(|seconds| silence >= 0.7 * seconds)
            && (self.stall.is_some() || (slowest.is_known() && silence >= 4.0 * slowest.seconds()))
            && self.is_quiet(shape, silence, now);
        let max_silence = match (self.stall, shape) {
            (_, CallShape::Gap) => return false,
            _ if is_near_client_timeout || (self.stall.is_some() && self.gets_only_pings(&call, now)) => return true,
            // Probes get longer as the stall ages, in case the target has only become slow.
            (Some(stall), _) if call.is_probe => {
                let age = call.silent_since.since(stall.since);
                if slowest.is_known() {
                    let minimum = MIN_OVERDUE.max(4.0 * slowest.seconds()).min(timeout);
                    minimum.max((age / 20.0).min(REPLY_TIMEOUT_SECS))
                } else {
                    timeout.max((age / 2.0).min(REPLY_TIMEOUT_SECS))
                }
            }
            (Some(_), _) if call.has_pinged || shape.is_long() => timeout,
            (Some(_), _) => MIN_OVERDUE.max(2.0 * slowest.seconds()),
            (None, CallShape::Stream { .. })
                if slowest.answers >= MIN_ANSWERS_FOR_LONE_STREAM || self.is_quiet(shape, timeout, now) =>
            {
                timeout
            }
            (None, _) => (REPLY_TIMEOUT_SECS * if shape.is_long() { 3.0 } else { 1.0 }).max(4.0 * slowest.seconds()),
        };
        silence >= max_silence
    }

    /// Records that a stuck call is also being sent to another target. Only a late answer from it still counts.
    pub fn record_failover(&mut self, number: u64, now: Time) {
        let Some(call) = self.calls.get(&number).copied() else { return };
        let silence = now.since(call.silent_since);
        if self.gets_only_pings(&call, now) {
            if let Some(stall) = self.stall.as_mut().filter(|_| call.is_probe) {
                stall.next_probe = now + PROBE_INTERVAL_SECS;
            }
            self.calls.remove(&number);
        } else if self.is_quiet(call.shape, silence, now) {
            let mut unanswered = self.calls.values().filter(|other| other.shape != CallShape::Gap);
            let is_unsure = unanswered.nth(1).is_none() || !self.slowest(call.shape).is_known();
            self.declare_stall(&call, is_unsure.then_some((call.shape, silence)), now);
        } else {
            // Other calls are answered, so this one may only be slow. Give later calls longer.
            self.slowest.entry(call.shape).or_default().add(silence);
        }
        self.record_end(number, CallResult::Abandoned, now);
        self.failed_over.insert(number, call);
    }
}
