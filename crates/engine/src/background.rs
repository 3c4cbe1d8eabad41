//! The engine's background tasks. A panic in one is logged and reported as a [`Problem`].

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::problems::{Problem, Problems};

/// Runs `work`, and returns the message as `Err` if it panics.
pub(crate) async fn catch_panic<T>(work: impl Future<Output = T>) -> Result<T, String> {
    AssertUnwindSafe(work).catch_unwind().await.map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or("a panic").to_owned(),
    })
}

/// Dropping this aborts the tasks.
#[derive(Default)]
pub(crate) struct BackgroundTasks {
    running: JoinSet<()>,
    closing: CancellationToken,
}

impl BackgroundTasks {
    /// `description` completes "the task that ..." in error messages. The token tells the task when to finish.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        description: &'static str,
        problems: &Arc<Problems>,
        task: impl FnOnce(CancellationToken) -> F,
    ) {
        let (task, problems) = (task(self.closing.clone()), problems.clone());
        self.running.spawn(async move {
            if let Err(cause) = catch_panic(task).await {
                problems.report(Problem::Panicked(description), &cause);
            }
        });
    }

    /// Tells the tasks to finish, and aborts those that are still running after `time_limit`.
    pub async fn finish(self, time_limit: Duration) {
        self.closing.cancel();
        let _ = tokio::time::timeout(time_limit, self.running.join_all()).await;
    }
}
