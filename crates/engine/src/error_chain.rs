//! Walks and formats an error's chain of causes.

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type Cause = dyn std::error::Error + 'static;

/// An error, and then each of its causes.
pub(crate) fn causes(error: &Cause) -> impl Iterator<Item = &Cause> {
    std::iter::successors(Some(error), |error| error.source())
}

/// Formats an error with its chain of causes.
pub(crate) fn describe(error: &Cause) -> String {
    let mut messages: Vec<_> = causes(error).map(ToString::to_string).collect();
    // Many errors repeat their cause's message.
    messages.dedup_by(|cause, outer| outer.contains(cause.as_str()));
    messages.join(": ")
}
