//! Errors in managing runs, as opposed to errors in a run's code.

use std::time::Duration;

/// How long callers wait for a database that cannot be reached, before they get its error.
pub(crate) const OUTAGE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("`{field}`: {problem}")]
    Invalid { field: &'static str, problem: String },
    #[error("there is no run {0:?}")]
    NoSuchRun(crate::Name),
    /// The run's state does not allow this operation.
    #[error("{0}")]
    Conflict(String),
    /// The store cannot be reached, read or written. Committed data is safe.
    #[error("{0}")]
    Store(String),
    /// The store holds something that Tidegate did not write.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Closed(&'static str),
    #[error("cannot write the export: {0}")]
    Output(std::io::ErrorKind),
}

impl Error {
    pub fn invalid(field: &'static str, problem: impl ToString) -> Error {
        Error::Invalid { field, problem: problem.to_string() }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        Error::Damaged(format!("a record cannot be read: {error}"))
    }
}
