//! Retries and timeouts for any async function. Nested retry layers do not multiply attempts.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tidegate_policy::RetryPolicy;

use crate::retry_class::RetryClass;
use crate::{Error, Scope, TimeoutError};

/// Runs the async function `node` until it succeeds or `policy` allows no more retries. Requires a Tokio runtime.
///
/// [Final](Error::is_final) errors are not retried. They include an [`Interrupt`](crate::Interrupt), and any error that
/// a backend, a tool or an inner `with_retry` has given up on. If a stream breaks, the whole node runs again, unless it
/// has started a side effect that has no caller-supplied idempotency key.
///
/// ```
/// use std::cell::Cell;
/// use tidegate::{RetryPolicy, with_retry};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let attempts = Cell::new(0);
/// let node = || async {
///     attempts.set(attempts.get() + 1);
///     anyhow::ensure!(attempts.get() > 1, "the connection was reset");
///     Ok("done")
/// };
/// assert_eq!(with_retry(RetryPolicy::default(), node).await?, "done");
/// assert_eq!(attempts.get(), 2);
/// # Ok(()) }
/// ```
pub async fn with_retry<T, E, F>(policy: RetryPolicy, mut node: impl FnMut() -> F) -> Result<T, Error>
where
    F: IntoFuture<Output = Result<T, E>>,
    E: Into<anyhow::Error>,
{
    let mut retries = NodeRetries::new(policy, Scope::current())?;
    loop {
        let error = match retries.scope().run(async { node().await }).await {
            Ok(value) => {
                retries.finish();
                return Ok(value);
            }
            Err(error) => Error::from(error.into()),
        };
        match retries.next_delay(error.retry_class()) {
            Some(delay) => tokio::time::sleep(delay).await,
            None => return Err(error.into_final()),
        }
    }
}

/// Cancels `work` and returns [`Error::Timeout`] if it takes longer than `limit`. Requires a Tokio runtime.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Error, with_timeout};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let never_ends = std::future::pending::<Result<(), Error>>();
/// let outcome = with_timeout(Duration::from_millis(10), never_ends).await;
/// assert!(matches!(outcome, Err(Error::Timeout(_))));
/// # Ok(()) }
/// ```
pub async fn with_timeout<T, E: Into<anyhow::Error>>(
    limit: Duration,
    work: impl IntoFuture<Output = Result<T, E>>,
) -> Result<T, Error> {
    match tokio::time::timeout(limit, work).await {
        Ok(result) => result.map_err(|error| Error::from(error.into())),
        Err(_) => Err(Error::Timeout(TimeoutError { limit, retry_class: RetryClass::TimedOut })),
    }
}

/// The retry state of a node (a function run by `with_retry`). Enclosing nodes can see whether it is retrying.
pub struct NodeRetries {
    policy: RetryPolicy,
    outer: Scope,
    attempt_scope: Scope,
    failures: u32,
    is_retrying: bool,
}

impl NodeRetries {
    /// `outer` is the scope that the node is called in.
    pub fn new(policy: RetryPolicy, outer: Scope) -> Result<NodeRetries, Error> {
        policy.validate()?;
        Ok(NodeRetries { policy, attempt_scope: outer.with_new_attempt(), outer, failures: 0, is_retrying: false })
    }

    /// The scope to run the node in.
    pub fn scope(&self) -> Scope {
        self.attempt_scope.clone()
    }

    /// Records a failure. Returns the delay before the next attempt, or `None` to give up.
    pub fn next_delay(&mut self, retry_class: RetryClass) -> Option<Duration> {
        let failed_attempt = std::mem::replace(&mut self.attempt_scope, self.outer.with_new_attempt()).attempt?;
        let failure = retry_class.failure();
        // If a timeout cut an inner layer's retries short, retrying here would multiply the attempts.
        let timed_out_mid_retry = retry_class == RetryClass::TimedOut && failed_attempt.retrying_count.load(SeqCst) > 0;
        let may_retry = !timed_out_mid_retry && failure.class.is_retryable() && self.failures < self.policy.max_retries;
        // A tool sets `has_side_effect` and then reads `superseded`; this code sets `superseded` and then reads the
        // other. So either a tool left over from the failed attempt does not start, or the node is not retried.
        failed_attempt.superseded.store(may_retry, SeqCst);
        let will_retry = may_retry && !failed_attempt.has_side_effect.load(SeqCst);
        self.outer.set_retrying(&mut self.is_retrying, will_retry);
        self.failures = self.failures.saturating_add(1);
        let delay = self.policy.delay(self.failures, failure.wait, fastrand::f64());
        will_retry.then(|| Duration::try_from_secs_f64(delay).unwrap_or(Duration::MAX))
    }

    /// Records that the node has finished, so it no longer counts as retrying.
    pub fn finish(&mut self) {
        self.outer.set_retrying(&mut self.is_retrying, false);
    }
}
