//! Converts Tidegate's errors for use in the program's own Temporal activities.

use temporalio_sdk::ApplicationFailure;
use temporalio_sdk::activities::ActivityError;
use tidegate::Error;

/// Converts an error, for `map_err` in an activity. Temporal does not retry an error that is permanent or has used up
/// its retries. It retries a rate limit or an outage after the wait that the error gives. The failure's type is the
/// error's class, such as `throttled`.
pub fn activity_error(error: Error) -> ActivityError {
    let (may_succeed, wait) = error.retry_class().retry_advice();
    let kind = error.transport().map_or("tidegate", |failure| failure.class.name()).to_owned();
    let failure = ApplicationFailure::builder(error.to_string()).type_name(kind).non_retryable(!may_succeed);
    ActivityError::Application(failure.maybe_next_retry_delay(wait).build().into())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_final_error_is_not_retried_and_a_stated_wait_is_kept() {
        let retry_settings = |error| match activity_error(error) {
            ActivityError::Application(failure) => (failure.is_non_retryable(), failure.next_retry_delay()),
            other => panic!("{other:?}"),
        };
        let hour = Some(Duration::from_secs(3600));
        assert_eq!(retry_settings(Error::throttled(hour)), (false, hour));
        assert_eq!(retry_settings(Error::permanent(anyhow::anyhow!("no"))), (true, None));
        assert_eq!(retry_settings(anyhow::anyhow!("perhaps").into()), (false, None));
    }
}
