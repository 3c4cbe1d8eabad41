//! Failures in background work, which no caller would see.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use parking_lot::Mutex;
use tidegate_store::StoreWarning;

/// A background failure. Its text is safe to show to anyone: the cause goes only to the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    /// A background task panicked. Only a restart clears this.
    Panicked(&'static str),
    Store(StoreWarning),
    Ledger,
}

impl Display for Problem {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Problem::Panicked(description) => {
                write!(f, "the task that {description} has panicked; restart this process")
            }
            Problem::Ledger => f.write_str("the usage ledger cannot be written, so new usage waits in memory"),
            Problem::Store(StoreWarning::Full) => f.write_str("the store is full, so answers are not stored"),
            Problem::Store(StoreWarning::Evicting) => {
                f.write_str("the store is evicting keys, so a call with an idempotency key may be sent twice")
            }
            Problem::Store(StoreWarning::Denying) => f.write_str("the store denies a command that Tidegate needs"),
        }
    }
}

#[derive(Default)]
pub(crate) struct Problems(Mutex<BTreeSet<Problem>>);

impl Problems {
    /// Records a problem, and logs it unless it is already recorded.
    pub fn report(&self, problem: Problem, cause: &str) {
        if self.0.lock().insert(problem) {
            tracing::error!(cause, "{problem}");
        }
    }

    /// Returns whether the problem had been reported.
    pub fn clear(&self, problem: Problem) -> bool {
        self.0.lock().remove(&problem)
    }

    pub fn list(&self) -> Vec<Problem> {
        self.0.lock().iter().copied().collect()
    }
}
