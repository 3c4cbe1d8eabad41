//! What can go wrong in handling runs, as opposed to in them.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("`{field}`: {problem}")]
    Invalid { field: &'static str, problem: String },
    #[error("there is no run {0:?}")]
    NoSuchRun(crate::Name),
    /// The run is not in a state to take this.
    #[error("{0}")]
    Conflict(String),
    /// The store cannot be reached, read or written. What it has taken is safe.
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
