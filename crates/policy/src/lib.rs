//! Tidegate's decisions: who goes next, when, and what is worth another try.
//!
//! Nothing here does I/O, reads a clock or draws a random number. Time and randomness are arguments, so every
//! door shares one behaviour and tests run on a virtual clock.

mod books;
mod breaker;
mod calibration;
mod charge;
mod circuits;
mod demand;
mod failure;
mod guards;
mod learn;
mod likeness;
mod limit;
mod meter;
mod metering;
mod peers;
mod persistence;
mod places;
mod pool;
mod price;
mod profile;
mod recent;
mod retry;
mod rolling;
mod spend;
mod stall;
mod time;

pub use books::{Books, Entry, Home, News, PoolId, Snapshot};
pub use breaker::{Barred, BreakerRules, BreakerState};
pub use charge::{Charge, Unreported, UsageReport, output_of_cut_call, usual_output_hold};
pub use circuits::CircuitId;
pub use demand::{Demand, Estimate, Extras, InputMix, Tier, Usage};
pub use failure::{Class, Failure, LONGEST_THROTTLE, NamedLimit};
pub use guards::{Advice, Arrival, Conduct, Culprit, GuardRules, Guards, Reason, Stop, Subject, Turn, TurnKind};
pub use learn::{Range, Reading};
pub use likeness::{DEFAULT_SIMILARITY, may_mean_the_same, similarity};
pub use limit::{Limit, Period, Refill, Resource, Source};
pub use metering::{InputBasis, Metering, TokenRule};
pub use peers::{Heard, Peers};
pub use persistence::{FailedAttempt, FailureHistory, RetryDecision, TargetHealth};
pub use pool::{
    Account, Answer, Blocker, CallId, Ceiling, Change, Comeback, Decision, Denial, Dispatch, Ending, Gauge, Memory,
    Need, Order, Outlook, Pool, PoolSpec, Replica, Request, Throttle, Verdict,
};
pub use price::{Amount, Factors, LongContext, Price};
pub use profile::{Allowance, Priority, Profile};
pub use retry::{InvalidSetting, RetryPolicy};
pub use rolling::Rolling;
pub use spend::{Budget, BudgetPeriod, Claim, Job, Promise, Scope, Shortfall, Spend, Spender, Tally};
pub use stall::MIN_OVERDUE;
pub use time::{Midnight, Time};

/// For maps that every call looks into.
pub type QuickMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
