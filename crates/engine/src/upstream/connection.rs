//! One connection, driven by the task that uses it.
//!
//! hyper's connection and a reply's body wake each other for every chunk. Here both are in one task, where that would
//! have the whole task polled again for nothing. So only a wake that comes while the task is away reaches it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::Io;
use crate::Payload;

/// The task waits to be woken.
const AWAY: u8 = 0;
const DRIVING: u8 = 1;
/// The connection has more to do.
const RUNG: u8 = 2;
/// After this many the task yields, since the wakes may be a plea to let others run.
const MOST_ROUNDS: usize = 3;

struct WakeSignal {
    state: AtomicU8,
    task: Mutex<Waker>,
}

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        if self.state.swap(RUNG, SeqCst) == AWAY {
            self.task.lock().wake_by_ref();
        }
    }
}

pub(super) struct HttpConnection {
    pub sender: SendRequest<Payload>,
    /// `None` once the connection has closed.
    driver: Option<Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>>,
    bell: Arc<WakeSignal>,
    ringer: Waker,
}

impl HttpConnection {
    pub async fn open(io: Box<dyn Io>) -> hyper::Result<HttpConnection> {
        let (sender, connection) = handshake(TokioIo::new(io)).await?;
        let bell = Arc::new(WakeSignal { state: AtomicU8::new(RUNG), task: Mutex::new(Waker::noop().clone()) });
        Ok(HttpConnection {
            sender,
            driver: Some(Box::pin(connection.with_upgrades())),
            ringer: bell.clone().into(),
            bell,
        })
    }

    fn drive(&mut self) {
        self.bell.state.store(DRIVING, SeqCst);
        self.driver.take_if(|driver| driver.as_mut().poll(&mut Context::from_waker(&self.ringer)).is_ready());
    }

    /// Polls `fed`, which only this connection can make ready, and drives the connection for it.
    pub fn poll<T>(&mut self, cx: &mut Context, mut fed: impl FnMut(&mut Context) -> Poll<T>) -> Poll<T> {
        let unheard = &mut Context::from_waker(Waker::noop());
        if self.bell.state.load(SeqCst) != AWAY {
            if let ready @ Poll::Ready(_) = fed(unheard) {
                return ready;
            }
        } else {
            self.bell.task.lock().clone_from(cx.waker());
            if self.bell.state.load(SeqCst) == AWAY {
                return Poll::Pending;
            }
        }
        for _ in 0..MOST_ROUNDS {
            self.drive();
            if let ready @ Poll::Ready(_) = fed(unheard) {
                return ready;
            }
            self.bell.task.lock().clone_from(cx.waker());
            if self.bell.state.compare_exchange(DRIVING, AWAY, SeqCst, SeqCst).is_ok() {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    pub fn is_reusable(&mut self) -> bool {
        self.drive();
        // An idle connection must not keep its last task's memory.
        *self.bell.task.lock() = Waker::noop().clone();
        self.driver.is_some() && self.sender.is_ready()
    }
}
