//! The engine's own tasks. A panic in one is logged, and shown in its health.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::problems::{Problem, Problems};

/// `Err` has the panic's message.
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

/// The tasks, and what tells each to finish. Dropping them stops them where they are.
#[derive(Default)]
pub(crate) struct BackgroundTasks {
    running: JoinSet<()>,
    closers: Vec<oneshot::Sender<()>>,
}

impl BackgroundTasks {
    /// `does` ends the phrase "the task that".
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        does: &'static str,
        problems: &Arc<Problems>,
        task: impl FnOnce(oneshot::Receiver<()>) -> F,
    ) {
        let (closer, closing) = oneshot::channel();
        let (task, problems) = (task(closing), problems.clone());
        self.closers.push(closer);
        self.running.spawn(async move {
            if let Err(cause) = catch_panic(task).await {
                problems.report(Problem::Panicked(does), &cause);
            }
        });
    }

    pub async fn finish(self, within: Duration) {
        drop(self.closers);
        let _ = tokio::time::timeout(within, self.running.join_all()).await;
    }
}
