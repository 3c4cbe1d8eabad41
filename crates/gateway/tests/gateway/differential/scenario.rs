//! What a seed stands for: a program, and what goes wrong at its provider.

use std::ops::Range;

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LimitKind {
    RequestBucket,
    RequestWindow,
    TokenBucket,
    Concurrency,
}

/// How much a provider says about its limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Voice {
    Headers,
    NamesIt,
    RetryAfter,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WrongHeaders {
    /// Plenty is left, whatever happens.
    Roomy,
    /// A small limit that is never enforced.
    TooLow,
    /// Nothing is left, ever.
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
    /// The reply ends, in good order, halfway through the answer.
    Cut,
    Stall(Stage),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// 429s that come whatever the rate.
    Noise {
        share: f64,
        retry_after: Option<u32>,
    },
    /// `room` is the share of the program's demand that fits, before and after the change.
    Limit {
        kind: LimitKind,
        voice: Voice,
        room: (f64, f64),
        changes_at: f64,
    },
    Headers(WrongHeaders),
    Odd {
        reply: OddReply,
        at: f64,
    },
    /// Requests that always draw this status.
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
    /// Mean seconds that a reply takes, and that a caller works between calls.
    pub latency: f64,
    pub work: f64,
    pub streamed: bool,
    pub max_retries: u32,
    pub timeout: f64,
    pub interactive: bool,
    pub named: bool,
    /// The gateway has the provider's key.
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
            voice: pick(random, [Voice::Headers, Voice::NamesIt, Voice::RetryAfter, Voice::Nothing]),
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
        // With few slots and long thoughts, the count of answers is luck: it depends on which calls get the slots.
        if scenario.faults.iter().any(|fault| matches!(fault, Fault::Limit { kind: LimitKind::Concurrency, .. })) {
            scenario.faults.retain(|fault| !matches!(fault, Fault::Thinking { .. }));
        }
        // A lone caller's first poison request is waited out, and an odd reply would land in that wait.
        if callers == 1 && scenario.faults.iter().any(|fault| matches!(fault, Fault::Poison { .. })) {
            scenario.faults.retain(|fault| !matches!(fault, Fault::Odd { .. }));
        }
        // A program's timeout allows for the silence that its own calls cause.
        let is_silent =
            |fault: &Fault| matches!(fault, Fault::Thinking { pings, .. } if !(*pings && scenario.streamed));
        // A stall with no way out costs each caller that it catches a whole timeout, and who is caught is luck.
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

    /// Seconds for which the program runs. It is longer where some loss is by design: a limit that has been raised may
    /// go unnoticed for a minute, and a target that is very slow from the start is taken for a stalled one.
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

    /// The status that a request always draws from the primary.
    pub fn poison(&self, request: u64) -> Option<u16> {
        self.faults.iter().find_map(|fault| match *fault {
            Fault::Poison { share, status } if self.luck([105, request, 0]) < share => Some(status),
            _ => None,
        })
    }

    /// Calls a second, when nothing goes wrong.
    pub fn demand(&self) -> f64 {
        self.callers as f64 / (self.latency + self.work)
    }

    /// A number in `0..1` that depends only on the seed and on what it is for, so that both runs have the same luck.
    pub fn luck(&self, purpose: [u64; 3]) -> f64 {
        let mix = |seed: u64, part: u64| Rng::with_seed(seed ^ part).u64(..);
        Rng::with_seed(purpose.into_iter().fold(Rng::with_seed(self.seed).u64(..), mix)).f64()
    }
}
