//! One HTTP connection, driven by the task that uses it.
//!
//! hyper's connection and a reply's body wake each other for every chunk. Here both run in one task, so each such wake
//! would poll the whole task again for nothing. A wake is therefore forwarded only while the task is parked.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::Io;
use crate::Payload;

/// The task is waiting to be woken.
const PARKED: u8 = 0;
const DRIVING: u8 = 1;
/// The connection has more to do.
const WOKEN: u8 = 2;
/// hyper asks to yield by waking itself, which here looks like more work to do. So the task yields after this many
/// polls of the connection in a row.
const MAX_ROUNDS: usize = 3;

struct WakeSignal {
    state: AtomicU8,
    task: Mutex<Waker>,
}

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        if self.state.swap(WOKEN, SeqCst) == PARKED {
            self.task.lock().wake_by_ref();
        }
    }
}

pub(super) struct HttpConnection {
    pub sender: SendRequest<Payload>,
    /// `None` once the connection has closed.
    driver: Option<Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>>,
    signal: Arc<WakeSignal>,
    waker: Waker,
}

impl HttpConnection {
    pub async fn open(io: Box<dyn Io>) -> hyper::Result<HttpConnection> {
        let (sender, connection) = handshake(TokioIo::new(io)).await?;
        let signal = Arc::new(WakeSignal { state: AtomicU8::new(WOKEN), task: Mutex::new(Waker::noop().clone()) });
        let waker = signal.clone().into();
        Ok(HttpConnection { sender, driver: Some(Box::pin(connection.with_upgrades())), signal, waker })
    }

    fn drive(&mut self) {
        self.signal.state.store(DRIVING, SeqCst);
        self.driver.take_if(|driver| driver.as_mut().poll(&mut Context::from_waker(&self.waker)).is_ready());
    }

    /// Polls `poll_output`, which only this connection can make ready, and drives the connection meanwhile.
    pub fn poll<T>(&mut self, cx: &mut Context, mut poll_output: impl FnMut(&mut Context) -> Poll<T>) -> Poll<T> {
        let noop_cx = &mut Context::from_waker(Waker::noop());
        if self.signal.state.load(SeqCst) != PARKED {
            if let ready @ Poll::Ready(_) = poll_output(noop_cx) {
                return ready;
            }
        } else {
            self.signal.task.lock().clone_from(cx.waker());
            if self.signal.state.load(SeqCst) == PARKED {
                return Poll::Pending;
            }
        }
        for _ in 0..MAX_ROUNDS {
            self.drive();
            if let ready @ Poll::Ready(_) = poll_output(noop_cx) {
                return ready;
            }
            self.signal.task.lock().clone_from(cx.waker());
            if self.signal.state.compare_exchange(DRIVING, PARKED, SeqCst, SeqCst).is_ok() {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    pub fn is_reusable(&mut self) -> bool {
        self.drive();
        // Drop the waker, so that an idle connection does not keep its last task allocated.
        *self.signal.task.lock() = Waker::noop().clone();
        self.driver.is_some() && self.sender.is_ready()
    }
}
