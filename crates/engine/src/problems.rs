//! What has gone wrong in the background, where no caller would hear of it.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use parking_lot::Mutex;

/// Its text is fit for anyone to read. The cause is only in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    /// It lasts until a restart.
    Panicked(&'static str),
    SnapshotFailed,
}

impl Display for Problem {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Problem::Panicked(does) => write!(f, "the task that {does} has panicked; restart this process"),
            Problem::SnapshotFailed => f.write_str("a snapshot or the trimming of the store's log has failed"),
        }
    }
}

#[derive(Default)]
pub(crate) struct Problems(Mutex<BTreeSet<Problem>>);

impl Problems {
    /// It is logged once for as long as it lasts.
    pub fn report(&self, problem: Problem, cause: &str) {
        if self.0.lock().insert(problem) {
            tracing::error!(cause, "{problem}");
        }
    }

    /// Says whether it had been reported.
    pub fn clear(&self, problem: Problem) -> bool {
        self.0.lock().remove(&problem)
    }

    pub fn list(&self) -> Vec<Problem> {
        self.0.lock().iter().copied().collect()
    }
}
