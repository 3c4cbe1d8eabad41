//! Checks each call against the guards. `call/guard.rs` acts on the result.

mod guarded_call;
mod subjects;

use std::fmt;

pub(crate) use guarded_call::GuardedCall;
pub(crate) use subjects::subject_text;
use tidegate_policy::Reason;

/// What a caller is told in `x-tidegate-warning`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Warning {
    reason: Reason,
    pub delay: f64,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.delay {
            0.01.. => write!(f, "{}; this call was slowed by {:.2} s", self.reason, self.delay),
            _ => self.reason.fmt(f),
        }
    }
}
