//! The scenario that a seed generates: a client program, and its provider's faults.

use std::ops::Range;

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LimitKind {
    RequestBucket,
    RequestWindow,
    TokenBucket,
    Concurrency,
}

/// How much a provider reveals about its limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LimitReporting {
    Headers,
    NamesIt,
    RetryAfter,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WrongHeaders {
    /// Always reports plenty of quota left.
    Roomy,
    /// Reports a small limit that is never enforced.
    TooLow,
    /// Always reports no quota left.
    AlwaysEmpty,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OddReply {
    RetryAfterADay,
    RetryAfterAYear,
    NothingLeftForADay,
    NamesThreeAMinute,
    TinyTokenLimit,
    DailyLimit,
    NoCredit,
    BadKey,
    TooManyAtOnce,
    HugeUsage,
    FinishesInError,
    Html,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    BeforeHeaders,
    AfterHeaders,
    AfterOpening,
    MidAnswer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Status(u16),
    HangUp,
    /// The response ends cleanly halfway through the answer.
    Cut,
    Stall(Stage),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// Random 429s, unrelated to the request rate.
    Noise {
        share: f64,
        retry_after: Option<u32>,
    },
    /// `room` is the share of the program's demand that the limit allows, before and after `changes_at`.
    Limit {
        kind: LimitKind,
        reporting: LimitReporting,
        room: (f64, f64),
        changes_at: f64,
    },
    Headers(WrongHeaders),
    Odd {
        reply: OddReply,
        at: f64,
    },
    /// A share of requests that fail with `status` on every attempt.
    Poison {
        share: f64,
        status: u16,
    },
    Flaky {
        share: f64,
        failure: Failure,
    },
    Outage {
        during: Range<f64>,
        failure: Failure,
    },
    Thinking {
        share: f64,
        seconds: f64,
        pings: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub callers: u64,
    /// Mean seconds per reply. `work` is the mean seconds that a caller spends between calls.
    pub latency: f64,
    pub work: f64,
    pub streamed: bool,
    pub max_retries: u32,
    pub timeout: f64,
    pub interactive: bool,
    pub named: bool,
    /// Whether the gateway is configured with the provider's API key.
    pub has_key: bool,
    pub has_fallback: bool,
    pub faults: Vec<Fault>,
}

fn pick<T: Clone, const N: usize>(random: &mut Rng, options: [T; N]) -> T {
    options[random.usize(..N)].clone()
}

fn draw_fault(kind: u8, random: &mut Rng) -> Fault {
    use {LimitKind::*, OddReply::*, Stage::*};
    let at = 20.0 + (500.0 * random.f64()).round();
    let stall = Failure::Stall(pick(random, [BeforeHeaders, AfterHeaders, AfterOpening, MidAnswer]));
    let status = Failure::Status(pick(random, [500, 502, 503, 529]));
    let failure = pick(random, [status, status, status, Failure::HangUp, Failure::Cut]);
    let during = at..at + pick(random, [3.0, 10.0, 30.0, 120.0, 300.0]);
    match kind {
        0 => Fault::Noise {
            share: pick(random, [0.01, 0.05, 0.2]),
            retry_after: pick(random, [None, None, Some(1), Some(5)]),
        },
        1 => Fault::Limit {
            kind: pick(random, [RequestBucket, RequestWindow, TokenBucket, Concurrency]),
            reporting: pick(
                random,
                [LimitReporting::Headers, LimitReporting::NamesIt, LimitReporting::RetryAfter, LimitReporting::Nothing],
            ),
            room: pick(random, [(0.5, 0.5), (0.9, 0.9), (0.2, 2.0), (0.3, 0.8), (2.0, 0.3), (0.8, 0.4)]),
            changes_at: at,
        },
        2 => Fault::Headers(pick(random, [WrongHeaders::Roomy, WrongHeaders::TooLow, WrongHeaders::AlwaysEmpty])),
        3 => {
            let replies = [
                RetryAfterADay,
                RetryAfterAYear,
                NothingLeftForADay,
                NamesThreeAMinute,
                TinyTokenLimit,
                DailyLimit,
                NoCredit,
                BadKey,
                TooManyAtOnce,
                HugeUsage,
                FinishesInError,
                Html,
            ];
            let at = pick(random, [0.0, at, at]);
            Fault::Odd { reply: pick(random, replies), at }
        }
        4 => Fault::Poison { share: pick(random, [0.01, 0.05]), status: pick(random, [500, 500, 429, 400]) },
        5 => Fault::Flaky { share: pick(random, [0.02, 0.1, 0.3]), failure },
        6 => Fault::Flaky { share: 0.005, failure: stall },
        7 => Fault::Outage { during, failure: stall },
        8 => Fault::Outage { during, failure },
        9 => Fault::Outage { during, failure: Failure::Status(pick(random, [401, 401, 402])) },
        _ => Fault::Thinking {
            share: pick(random, [0.02, 0.2, 1.0]),
            seconds: pick(random, [15.0, 60.0, 200.0]),
            pings: random.bool(),
        },
    }
}

impl Scenario {
    pub fn draw(seed: u64) -> Scenario {
        let random = &mut Rng::with_seed(seed);
        let callers = pick(random, [1, 1, 2, 5, 5, 20, 20, 50, 100, 500]);
        let latency = pick(random, [0.5, 1.0, 3.0, 10.0]);
        let calls_a_second = pick(random, [0.3, 0.5, 1.0, 1.0, 2.0, 2.0, 8.0]);
        let mut kinds: Vec<u8> = (0..=10).collect();
        random.shuffle(&mut kinds);
        let has_fallback = random.u8(..3) == 0;
        let mut scenario = Scenario {
            seed,
            callers,
            latency,
            work: (callers as f64 / calls_a_second - latency).clamp(0.0, 150.0),
            streamed: random.bool(),
            max_retries: pick(random, [2, 2, 2, 2, 10, 0]),
            timeout: pick(random, [600.0, 600.0, 600.0, 60.0, 20.0]),
            interactive: random.u8(..6) == 0,
            named: random.bool(),
            has_key: has_fallback || random.bool(),
            has_fallback,
            faults: kinds[..random.usize(1..=3)].iter().map(|kind| draw_fault(*kind, random)).collect(),
        };
        // With a concurrency limit and long thinking times, the answer count depends on which calls get the slots.
        if scenario.faults.iter().any(|fault| matches!(fault, Fault::Limit { kind: LimitKind::Concurrency, .. })) {
            scenario.faults.retain(|fault| !matches!(fault, Fault::Thinking { .. }));
        }
        // A single caller's first poison request is waited out, and an odd reply would arrive during that wait.
        if callers == 1 && scenario.faults.iter().any(|fault| matches!(fault, Fault::Poison { .. })) {
            scenario.faults.retain(|fault| !matches!(fault, Fault::Odd { .. }));
        }
        // A real program sets its timeout long enough for its model's silent thinking.
        let is_silent =
            |fault: &Fault| matches!(fault, Fault::Thinking { pings, .. } if !(*pings && scenario.streamed));
        // A stall that cannot fall back costs each affected caller a full timeout, and chance decides who is affected.
        let is_trap = |fault: &Fault| match fault {
            Fault::Outage { failure: Failure::Stall(stage), .. }
            | Fault::Flaky { failure: Failure::Stall(stage), .. } => !has_fallback || *stage == Stage::MidAnswer,
            _ => false,
        };
        if scenario.faults.iter().any(is_trap) {
            scenario.faults.retain(|fault| !is_silent(fault));
            scenario.timeout = scenario.timeout.min(20.0 + 4.0 * latency);
        } else if scenario.faults.iter().any(is_silent) {
            scenario.timeout = 600.0;
        }
        scenario
    }

    /// How long the program runs, in seconds. Runs are longer where Tidegate loses some time by design: a raised limit
    /// may go unnoticed for a minute, and a target that is very slow from the start is treated as stalled.
    pub fn duration(&self) -> f64 {
        let seconds = |fault: &Fault| match fault {
            Fault::Limit { .. } => 1800.0,
            Fault::Thinking { share: 0.2.., seconds: 60.0.., .. } => 3600.0,
            Fault::Thinking { seconds: 60.0.., .. } if self.callers <= 5 => 3600.0,
            _ => 900.0,
        };
        self.faults.iter().map(seconds).fold(0.0, f64::max)
    }

    pub fn has_limit(&self) -> bool {
        self.faults.iter().any(|fault| matches!(fault, Fault::Limit { .. }))
    }

    /// The status with which the primary always fails this request, if it is a poison request.
    pub fn poison(&self, request: u64) -> Option<u16> {
        self.faults.iter().find_map(|fault| match *fault {
            Fault::Poison { share, status } if self.random_for([105, request, 0]) < share => Some(status),
            _ => None,
        })
    }

    /// Calls per second when nothing fails.
    pub fn demand(&self) -> f64 {
        self.callers as f64 / (self.latency + self.work)
    }

    /// A random number in `0..1` that depends only on the seed and `purpose`, so that both runs draw the same one.
    pub fn random_for(&self, purpose: [u64; 3]) -> f64 {
        let mix = |seed: u64, part: u64| Rng::with_seed(seed ^ part).u64(..);
        Rng::with_seed(purpose.into_iter().fold(Rng::with_seed(self.seed).u64(..), mix)).f64()
    }
}
