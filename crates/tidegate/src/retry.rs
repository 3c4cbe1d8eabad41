//! Retries and timeouts around any async function, which do not multiply each other or a backend's own.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tidegate_policy::RetryPolicy;

use crate::retry_class::RetryClass;
use crate::{Error, Scope, TimeoutError};

/// Runs `node` until it succeeds or `policy` is spent. It needs a Tokio runtime.
///
/// What [is final](Error::is_final) is not retried: that includes an [`Interrupt`](crate::Interrupt), and whatever a
/// backend, a tool or an inner `with_retry` has given up on. A node whose stream broke is run again as a whole, unless
/// it has begun a side effect that has no key of the caller's.
pub async fn with_retry<T, E, F>(policy: RetryPolicy, mut node: impl FnMut() -> F) -> Result<T, Error>
where
    F: IntoFuture<Output = Result<T, E>>,
    E: Into<anyhow::Error>,
{
    let mut reruns = NodeRetries::new(policy, Scope::current())?;
    loop {
        let error = match reruns.scope().run(async { node().await }).await {
            Ok(value) => {
                reruns.finish();
                return Ok(value);
            }
            Err(error) => Error::from(error.into()),
        };
        match reruns.after(error.trouble()) {
            Some(delay) => tokio::time::sleep(delay).await,
            None => return Err(error.settled()),
        }
    }
}

/// Cancels `work` and returns [`Error::Timeout`] if it takes longer than `limit`. It needs a Tokio runtime.
pub async fn with_timeout<T, E: Into<anyhow::Error>>(
    limit: Duration,
    work: impl IntoFuture<Output = Result<T, E>>,
) -> Result<T, Error> {
    match tokio::time::timeout(limit, work).await {
        Ok(result) => result.map_err(|error| Error::from(error.into())),
        Err(_) => Err(Error::Timeout(TimeoutError { limit, trouble: RetryClass::TimedOut })),
    }
}

/// The runs of one node. From its first failure until it has finished, the nodes around it know that it is retrying.
pub struct NodeRetries {
    policy: RetryPolicy,
    outer: Scope,
    inner: Scope,
    failures: u32,
    is_retrying: bool,
}

impl NodeRetries {
    /// `outer` is the scope that the node is called in.
    pub fn new(policy: RetryPolicy, outer: Scope) -> Result<NodeRetries, Error> {
        policy.validate()?;
        Ok(NodeRetries { policy, inner: outer.with_new_run(), outer, failures: 0, is_retrying: false })
    }

    /// The scope to run the node in.
    pub fn scope(&self) -> Scope {
        self.inner.clone()
    }

    /// How long to wait before the next run, unless there is to be none.
    pub fn after(&mut self, trouble: RetryClass) -> Option<Duration> {
        let ended = std::mem::replace(&mut self.inner, self.outer.with_new_run()).run?;
        let (failure, cuts_retries) =
            (trouble.failure(), trouble == RetryClass::TimedOut && ended.retrying.load(SeqCst) > 0);
        let may_rerun = !cuts_retries && failure.class.is_retryable() && self.failures < self.policy.max_retries;
        // A tool sets `acted` before it reads this, so at most one of the two goes ahead.
        ended.superseded.store(may_rerun, SeqCst);
        let reruns = may_rerun && !ended.acted.load(SeqCst);
        self.outer.note_retrying(&mut self.is_retrying, reruns);
        self.failures = self.failures.saturating_add(1);
        let delay = self.policy.delay(self.failures, failure.wait, fastrand::f64());
        reruns.then(|| Duration::try_from_secs_f64(delay).unwrap_or(Duration::MAX))
    }

    /// Says that the node has come to its own end.
    pub fn finish(&mut self) {
        self.outer.note_retrying(&mut self.is_retrying, false);
    }
}
