//! Tidegate's decisions: who goes next, when, and what is worth another try.
//!
//! Nothing here does I/O, reads a clock or draws a random number. Time and randomness are arguments, so every
//! door shares one behaviour and tests run on a virtual clock.

mod calibration;
mod demand;
mod failure;
mod learn;
mod limit;
mod meter;
mod metering;
mod pool;
mod profile;
mod retry;
mod time;

pub use demand::{Demand, InputMix, Usage};
pub use failure::{Class, Failure, LONGEST_THROTTLE, NamedLimit};
pub use learn::{Range, Reading};
pub use limit::{Limit, Period, Refill, Resource, Source};
pub use metering::{InputBasis, Metering, TokenRule};
pub use pool::{
    Account, Answer, Blocker, CallId, Ceiling, Comeback, Decision, Denial, Dispatch, Ending, Memory, Order, Pool,
    Request, Throttle, Verdict,
};
pub use profile::{Allowance, Priority, Profile};
pub use retry::{InvalidSetting, RetryPolicy};
pub use time::{Midnight, Time};
