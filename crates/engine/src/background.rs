//! The engine's background tasks. A panic in one is logged and reported as a [`Problem`].

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::problems::{Problem, Problems};

/// Runs `work`, and returns the message as `Err` if it panics.
pub(crate) async fn catch_panic<T>(work: impl Future<Output = T>) -> Result<T, String> {
    let mut work = pin!(work);
    let caught = poll_fn(|cx| match catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(cx))) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    });
    caught.await.map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or("a panic").to_owned(),
    })
}

/// The running tasks and their shutdown signals. Dropping this aborts them.
#[derive(Default)]
pub(crate) struct BackgroundTasks {
    running: JoinSet<()>,
    shutdown_senders: Vec<oneshot::Sender<()>>,
}

impl BackgroundTasks {
    /// `description` describes the task in error messages, after the words "the task that".
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        description: &'static str,
        problems: &Arc<Problems>,
        task: impl FnOnce(oneshot::Receiver<()>) -> F,
    ) {
        let (sender, closing) = oneshot::channel();
        let (task, problems) = (task(closing), problems.clone());
        self.shutdown_senders.push(sender);
        self.running.spawn(async move {
            if let Err(cause) = catch_panic(task).await {
                problems.report(Problem::Panicked(description), &cause);
            }
        });
    }

    pub async fn finish(self, timeout_after: Duration) {
        drop(self.shutdown_senders);
        let _ = tokio::time::timeout(timeout_after, self.running.join_all()).await;
    }
}
