//! Tidegate's decision logic: rate limits, fair queueing, budgets, retries, circuit breakers and runaway guards.
//!
//! Start at [`LimiterState`], which holds all of it for one replica, then read [`Pool`], which admits calls against one
//! provider quota. [`Scheduler`] orders calls for prompt caches and for servers that queue.
//!
//! Nothing here does I/O, reads a clock or draws a random number. Time and randomness are arguments, so the gateway and
//! the libraries behave alike and tests run on a virtual clock.

mod breaker;
mod budgets;
mod calibration;
mod charge;
mod circuits;
mod codec;
mod demand;
mod failure;
mod failure_history;
mod guards;
mod ids;
mod learn;
mod limit;
mod limiter_state;
mod meter;
mod metering;
mod pool;
mod price;
mod profile;
mod retry;
mod rolling;
mod saved_positions;
mod schedule;
mod sharing;
mod similarity;
mod spender;
mod stall;
mod time;

pub use breaker::{BreakerError, BreakerRules, BreakerState};
pub use budgets::{Budget, BudgetBalance, BudgetError, BudgetLedger, BudgetRequest, Job, TaskReservation};
pub use charge::{Charge, Unreported, UsageReport, output_of_cut_call, usual_output_hold};
pub use codec::{DecodeError, decode, encode};
pub use demand::{Demand, Estimate, Extras, InputMix, Tier, Usage};
pub use failure::{Class, Failure, MAX_THROTTLE_SECS, NamedLimit};
pub use failure_history::{FailedAttempt, FailureHistory, RetryDecision, TargetHealth};
pub use guards::{
    CallEnd, CallStart, Culprit, GuardAction, GuardRules, Guards, Reason, RepeatedTurn, Stop, Subject, TurnKind,
};
pub use ids::{Account, CallId, CircuitId, PoolId, Replica};
pub use learn::{CounterReading, Range};
pub use limit::{Limit, Period, Refill, Resource, Source};
pub use limiter_state::{Affinity, LimiterState, Renewal, Renewed};
pub use metering::{Charges, InputBasis, Metering, TokenRule};
pub use pool::{
    Blocker, ConfiguredLimits, Decision, Denial, Dispatch, Gauge, Need, Pool, PoolSpec, PoolUsage, ProviderFeedback,
    QueuePosition, Request, Requeue, Settlement, Throttle, Verdict,
};
pub use price::{Amount, Factors, LongContext, Price};
pub use profile::{CallAllowance, Priority, Profile};
pub use retry::{InvalidSetting, RetryPolicy};
pub use rolling::Rolling;
pub use schedule::{
    Arrival, CacheScope, Candidate, Hold, PROMPT_CACHE_TTL_SECS, Prefix, Prompt, Schedule, Scheduler, WarmPrefix,
    Warmth,
};
pub use sharing::{Counts, Index, MAX_EVENTS, Part, Report, Row, RowId, Stamp, View};
pub use similarity::{DEFAULT_SIMILARITY, may_mean_the_same, similarity};
pub use spender::{BudgetPeriod, Scope, Spender};
pub use stall::MIN_OVERDUE;
pub use time::{ResetTimeZone, Time};

/// A hash map with a fast hasher, for lookups made on every call.
pub type FastHashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
