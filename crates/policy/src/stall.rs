//! Tells a target that has stopped answering from one that is slow.
//!
//! A call's silence is judged against the longest that calls like it have lately taken there. Moving a call that was
//! only slow pays for it twice, so the margins are wide, and they widen after a false alarm.

use std::collections::BTreeMap;

use crate::{Request, Time};

/// No call is overdue before this many seconds of silence, unless its client is about to give up.
pub const MIN_OVERDUE: f64 = 20.0;
/// Answers after which a kind of call is known, and after which one such stream can be overdue among healthy ones.
const KNOWN: (u32, u32) = (3, 20);
/// The slowest answer is remembered for between one and two times this many more.
const MEMORY: u32 = 512;
/// So many overdue calls, with no answer meanwhile, are a stall.
const OVERDUE_CALLS: usize = 3;
/// So are this many that end in silence, each after at least so many seconds.
const SILENT_ENDS: (u32, f64) = (2, 3.0);
/// Seconds that a reply in one piece gets when nothing else speaks against the target.
const LONE_REPLY: f64 = 330.0;
/// Seconds for which several calls may have only pings, at a target that has always been quicker.
const ONLY_PINGS: f64 = 150.0;
/// Seconds from the end of one probe to the next.
const PROBE_AFTER: f64 = 50.0;
/// A stall that nobody has probed for this many seconds more is forgotten.
const STALE: f64 = 300.0;
const MAX_CALLS_JUDGED: usize = 256;

/// Calls that take about equally long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum CallShape {
    /// Until a stream's first content.
    Stream {
        input: u8,
        is_long: bool,
    },
    Reply {
        input: u8,
        output: u8,
        is_long: bool,
    },
    /// Between the chunks of any stream.
    Gap,
}

impl CallShape {
    fn of(request: &Request) -> CallShape {
        let size = |tokens: f64, steps: [f64; 2]| steps.iter().filter(|step| tokens > **step).count() as u8;
        let demand = &request.demand;
        let (input, output) = (
            size(demand.input.total(), [8000.0, 64_000.0]),
            size(demand.output_cap.unwrap_or(4096.0), [1024.0, 16_384.0]),
        );
        match demand.streamed {
            true => CallShape::Stream { input, is_long: request.reasons_long },
            false => CallShape::Reply { input, output, is_long: request.reasons_long || output == 2 },
        }
    }

    fn is_long(self) -> bool {
        matches!(self, CallShape::Stream { is_long: true, .. } | CallShape::Reply { is_long: true, .. })
    }

    /// Seconds of silence after which a call is overdue.
    fn patience(self, usual: Slowest) -> f64 {
        let (unknown, least, margin) = match self {
            CallShape::Stream { .. } => (55.0, MIN_OVERDUE, 4.0),
            CallShape::Reply { .. } => (90.0, 60.0, 2.0),
            CallShape::Gap => (90.0, 60.0, 4.0),
        };
        let floor = if usual.is_known() { least } else { unknown };
        f64::max(if self.is_long() { 3.0 * floor } else { floor }, margin * usual.seconds())
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Slowest {
    answers: u32,
    current: f64,
    previous: f64,
}

impl Slowest {
    fn add(&mut self, seconds: f64) {
        self.answers += 1;
        if self.answers == 2 * MEMORY {
            *self = Slowest { answers: MEMORY, current: 0.0, previous: self.current };
        }
        self.current = self.current.max(seconds);
    }

    fn seconds(self) -> f64 {
        self.current.max(self.previous)
    }

    fn is_known(self) -> bool {
        self.answers >= KNOWN.0
    }
}

#[derive(Clone, Copy, Debug)]
struct TimedCall {
    kind: CallShape,
    sent: Time,
    silent_since: Time,
    /// The longest silence that it has come out of.
    longest: f64,
    has_pinged: bool,
    first_content: Option<Time>,
    is_probe: bool,
}

#[derive(Clone, Copy, Debug)]
struct Stall {
    since: Time,
    next_probe: Time,
    /// Streams begin, and stop later.
    in_mid_stream: bool,
    /// The one call that it rests on, and for how long that was silent.
    sole_witness: Option<(CallShape, f64)>,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallResult {
    Answered,
    /// The provider sent an error, or never got the call.
    Refused,
    /// It was given up, by its caller or at a timeout, or is a stream that has told no usage.
    Unheard,
}

#[derive(Debug, Default)]
pub(crate) struct StallDetector {
    /// By the number of their sending.
    flights: BTreeMap<u64, TimedCall>,
    usual: BTreeMap<CallShape, Slowest>,
    last_content: Time,
    last_completion: Time,
    silent_ends: u32,
    /// Stalls that rested on one call and were over at the first probe.
    false_alarms: u32,
    stall: Option<Stall>,
    moved: BTreeMap<u64, TimedCall>,
    /// The longest that a call has taken to its first content, with its pings.
    thinking: Slowest,
}

impl StallDetector {
    fn usual(&self, kind: CallShape) -> Slowest {
        self.usual.get(&kind).copied().unwrap_or_default()
    }

    pub fn slowest_reply(&self) -> f64 {
        let replies = self.usual.iter().filter(|(kind, _)| matches!(kind, CallShape::Reply { .. }));
        replies.map(|(_, usual)| usual.seconds()).fold(0.0, f64::max)
    }

    pub fn is_stalled(&self, now: Time) -> bool {
        self.stall.is_some_and(|stall| now - stall.next_probe < STALE)
    }

    /// Whether calls that have another target should try that first.
    pub fn is_demoted(&self, now: Time) -> bool {
        self.stall.is_some_and(|stall| now < stall.next_probe)
    }

    pub fn reset(&mut self) {
        *self = StallDetector { flights: std::mem::take(&mut self.flights), ..StallDetector::default() };
    }

    pub fn sent(&mut self, number: u64, request: &Request, now: Time) {
        self.stall.take_if(|stall| now - stall.next_probe >= STALE);
        let probed = self.stall.as_mut().filter(|stall| now >= stall.next_probe);
        let is_probe = probed.map(|stall| stall.next_probe = now + LONE_REPLY + PROBE_AFTER).is_some();
        let kind = CallShape::of(request);
        let flight = TimedCall {
            kind,
            sent: now,
            silent_since: now,
            longest: 0.0,
            has_pinged: false,
            first_content: None,
            is_probe,
        };
        self.flights.insert(number, flight);
    }

    /// Notes headers, or with `is_ping`, any later bytes.
    pub fn alive(&mut self, number: u64, is_ping: bool, now: Time) {
        if let Some(flight) = self.flights.get_mut(&number).or(self.moved.get_mut(&number)) {
            flight.longest = flight.longest.max(now.since(flight.silent_since));
            (flight.silent_since, flight.has_pinged) = (now, flight.has_pinged || is_ping);
        }
    }

    /// Notes a stream's first content, or the whole of any other reply.
    pub fn content(&mut self, number: u64, now: Time) {
        if let Some(flight) = self.moved.remove(&number) {
            // It was only slow.
            self.flights.insert(number, TimedCall { is_probe: false, ..flight });
        }
        self.alive(number, false, now);
        let Some(flight) = self.flights.get_mut(&number).filter(|flight| flight.first_content.is_none()) else {
            return;
        };
        self.usual.entry(flight.kind).or_default().add(flight.longest);
        self.thinking.add(now.since(flight.sent));
        (flight.kind, flight.longest, flight.first_content) = (CallShape::Gap, 0.0, Some(now));
        self.last_content = now;
        if let Some(stall) = self.stall.take_if(|stall| !stall.in_mid_stream)
            && let Some((kind, silence)) = stall.sole_witness
        {
            // The call that was moved may have been merely slow, and will never say so.
            self.false_alarms += 1;
            if self.false_alarms > 1 || self.usual(kind).answers < KNOWN.1 {
                self.usual.entry(kind).or_default().add(silence);
            }
        }
    }

    pub fn ended(&mut self, number: u64, end: CallResult, now: Time) {
        self.moved.remove(&number);
        let Some(flight) = self.flights.remove(&number) else { return };
        let (silence, usual) = (now.since(flight.silent_since), self.usual(flight.kind));
        // A stream tells of its chunks only every few seconds.
        let least = if flight.kind == CallShape::Gap { MIN_OVERDUE / 2.0 } else { SILENT_ENDS.1 };
        let is_silent = end == CallResult::Unheard && silence >= least.max(2.0 * usual.seconds());
        if let Some(stall) = self.stall.as_mut().filter(|_| flight.is_probe) {
            stall.next_probe = if is_silent { now + PROBE_AFTER } else { now };
            stall.sole_witness.take_if(|_| is_silent);
        }
        if is_silent && self.last_heard(flight.kind) <= flight.silent_since + silence / 4.0 {
            self.silent_ends += 1;
            if self.silent_ends >= SILENT_ENDS.0 {
                self.declare(&flight, None, now);
            }
        } else if let Some(first_content) = flight.first_content.filter(|_| !is_silent && end != CallResult::Refused) {
            if flight.has_pinged || silence > 0.0 {
                self.usual.entry(CallShape::Gap).or_default().add(flight.longest.max(silence));
            }
            (self.last_completion, self.silent_ends) = (now, 0);
            self.stall.take_if(|stall| first_content > stall.since || flight.longest > MIN_OVERDUE);
        }
    }

    /// When the target last got a call past the stage that one of this `kind` is at.
    fn last_heard(&self, kind: CallShape) -> Time {
        if kind == CallShape::Gap { self.last_completion } else { self.last_content }
    }

    fn declare(&mut self, flight: &TimedCall, sole_witness: Option<(CallShape, f64)>, now: Time) {
        let (since, in_mid_stream) = (flight.silent_since, flight.kind == CallShape::Gap);
        let stall =
            self.stall.get_or_insert(Stall { since, next_probe: now + PROBE_AFTER, in_mid_stream, sole_witness });
        stall.in_mid_stream |= in_mid_stream;
    }

    /// Whether the target has answered nothing for most of so many `seconds`.
    fn is_quiet(&self, kind: CallShape, seconds: f64, now: Time) -> bool {
        now - self.last_heard(kind) >= 0.75 * seconds
    }

    fn is_overdue(&self, flight: &TimedCall, now: Time) -> bool {
        let patience = flight.kind.patience(self.usual(flight.kind));
        (now - flight.silent_since >= patience && self.is_quiet(flight.kind, patience, now))
            || self.only_pings(flight, now)
    }

    /// Whether a call has had nothing but pings for far longer than any has before, and no other call has had more.
    fn only_pings(&self, flight: &TimedCall, now: Time) -> bool {
        let patience = ONLY_PINGS.max(4.0 * self.thinking.seconds());
        let is_judged = self.thinking.is_known() && flight.kind != CallShape::Gap && !flight.kind.is_long();
        is_judged && flight.has_pinged && now - flight.sent >= patience && self.is_quiet(flight.kind, patience, now)
    }

    /// Looks at a call that has been silent for a while, and says whether it would do better elsewhere. Its client
    /// gives up after `client_timeout` seconds of that.
    pub fn is_stuck(&mut self, number: u64, client_timeout: Option<f64>, now: Time) -> bool {
        let Some(flight) = self.flights.get(&number).copied() else { return false };
        if self.stall.is_none() && self.is_overdue(&flight, now) {
            let judged = self.flights.values().take(MAX_CALLS_JUDGED);
            if judged.filter(|other| self.is_overdue(other, now)).nth(OVERDUE_CALLS - 1).is_some() {
                self.declare(&flight, None, now);
            }
        }
        let (kind, usual, silence) = (flight.kind, self.usual(flight.kind), now.since(flight.silent_since));
        let patience = kind.patience(usual);
        let is_last_chance = client_timeout.is_some_and(|timeout| silence >= 0.7 * timeout)
            && (self.stall.is_some() || (usual.is_known() && silence >= 4.0 * usual.seconds()))
            && self.is_quiet(kind, silence, now);
        let limit = match (self.stall, kind) {
            (_, CallShape::Gap) => return false,
            _ if is_last_chance || (self.stall.is_some() && self.only_pings(&flight, now)) => return true,
            // Probes get longer as the stall ages, in case the target has only become slow.
            (Some(stall), _) if flight.is_probe => {
                let age = flight.silent_since.since(stall.since);
                let least =
                    if usual.is_known() { MIN_OVERDUE.max(4.0 * usual.seconds()).min(patience) } else { patience };
                least.max((age / if usual.is_known() { 20.0 } else { 2.0 }).min(LONE_REPLY))
            }
            (Some(_), _) if flight.has_pinged || kind.is_long() => patience,
            (Some(_), _) => MIN_OVERDUE.max(2.0 * usual.seconds()),
            (None, CallShape::Stream { .. }) if usual.answers >= KNOWN.1 || self.is_quiet(kind, patience, now) => {
                patience
            }
            (None, _) => (LONE_REPLY * if kind.is_long() { 3.0 } else { 1.0 }).max(4.0 * usual.seconds()),
        };
        silence >= limit
    }

    /// Notes that a stuck call is being sent elsewhere too. From here only its answer says anything about the target.
    pub fn moved(&mut self, number: u64, now: Time) {
        let Some(flight) = self.flights.get(&number).copied() else { return };
        let silence = now.since(flight.silent_since);
        if self.only_pings(&flight, now) {
            self.stall.iter_mut().filter(|_| flight.is_probe).for_each(|stall| stall.next_probe = now + PROBE_AFTER);
            self.flights.remove(&number);
        } else if self.is_quiet(flight.kind, silence, now) {
            let is_alone = self.flights.values().filter(|other| other.kind != CallShape::Gap).nth(1).is_none();
            let is_unsure = is_alone || !self.usual(flight.kind).is_known();
            self.declare(&flight, is_unsure.then_some((flight.kind, silence)), now);
        } else {
            // Others are answered, so this one may be merely slow. The next gets longer.
            self.usual.entry(flight.kind).or_default().add(silence);
        }
        self.ended(number, CallResult::Unheard, now);
        self.moved.insert(number, flight);
    }
}
