//! Errors in managing runs, as opposed to errors in a run's code.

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
