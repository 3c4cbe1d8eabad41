//! Lets Python wait for Rust futures. An event loop watches a socket; a blocking caller parks its thread.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::errors::to_exception;
use crate::loop_waker::LoopWaker;

struct ReadyTokens {
    loop_waker: LoopWaker,
    tokens: Mutex<Vec<u64>>,
}

/// Tells one event loop which `Pending` values to poll again. Each is identified by a token.
#[pyclass(frozen, module = "tidegate._native")]
pub struct ReadyQueue(Arc<ReadyTokens>);

#[pymethods]
impl ReadyQueue {
    #[new]
    fn new() -> PyResult<ReadyQueue> {
        Ok(ReadyQueue(Arc::new(ReadyTokens { loop_waker: LoopWaker::new()?, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.loop_waker.fileno()
    }

    fn take_ready(&self) -> Vec<u64> {
        self.0.loop_waker.clear();
        std::mem::take(&mut self.0.tokens.lock())
    }
}

struct TokenWaker(Arc<ReadyTokens>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<TokenWaker>) {
        let mut tokens = self.0.tokens.lock();
        tokens.push(self.1);
        let was_empty = tokens.len() == 1;
        drop(tokens);
        if was_empty {
            self.0.loop_waker.send();
        }
    }
}

struct ThreadWaker(Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<ThreadWaker>) {
        self.0.unpark();
    }
}

type PollFn = Box<dyn FnMut(Python, &mut Context) -> Poll<PyResult<Py<PyAny>>> + Send>;

/// A future or stream that Python polls. Dropping or closing it cancels the work.
#[pyclass(frozen, module = "tidegate._native")]
pub struct Pending {
    poll_fn: Mutex<Option<PollFn>>,
    /// The waker of the last poll. `close` wakes it, so that whoever is waiting does not hang.
    last_waker: Mutex<Option<Waker>>,
}

impl Pending {
    pub fn from_poll_fn(
        poll_fn: impl FnMut(Python, &mut Context) -> Poll<PyResult<Py<PyAny>>> + Send + 'static,
    ) -> Pending {
        Pending { poll_fn: Mutex::new(Some(Box::new(poll_fn))), last_waker: Mutex::default() }
    }

    pub fn from_future<T: for<'py> IntoPyObject<'py>>(
        work: impl Future<Output = Result<T, tidegate::Error>> + Send + 'static,
    ) -> Pending {
        let mut work = Box::pin(work);
        Pending::from_poll_fn(move |py, cx| {
            Poll::Ready(ready!(work.as_mut().poll(cx)).map_err(to_exception).and_then(|value| value.into_py_any(py)))
        })
    }

    /// Runs `work` on the engine's Tokio runtime, for futures that need Tokio's timers. It starts when first polled.
    pub fn on_tokio<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        work: impl Future<Output = Result<T, tidegate::Error>> + Send + 'static,
    ) -> Pending {
        Pending::from_future(async { tidegate::binding::spawn(work)?.await })
    }

    /// Returns the next value, or Python's `...` if none is ready.
    fn poll_once(&self, py: Python, waker: Waker) -> PyResult<Py<PyAny>> {
        // Call `poll_fn` outside the lock: building a value runs Python code, which may switch threads.
        let taken = self.poll_fn.lock().take();
        let message = "this call was closed before its end, or is being read elsewhere";
        let mut poll_fn = taken.ok_or_else(|| to_exception(tidegate::Error::Engine(message.into())))?;
        let polled = poll_fn(py, &mut Context::from_waker(&waker));
        let value = if let Poll::Ready(value) = polled { value? } else { py.Ellipsis() };
        *self.poll_fn.lock() = Some(poll_fn);
        *self.last_waker.lock() = Some(waker);
        Ok(value)
    }
}

#[pymethods]
impl Pending {
    fn poll(&self, py: Python, ready_queue: &ReadyQueue, token: u64) -> PyResult<Py<PyAny>> {
        self.poll_once(py, Arc::new(TokenWaker(ready_queue.0.clone(), token)).into())
    }

    /// Polls. If nothing is ready, releases the GIL and parks until woken or until `seconds` have passed.
    fn wait(&self, py: Python, seconds: f64) -> PyResult<Py<PyAny>> {
        let value = self.poll_once(py, Arc::new(ThreadWaker(thread::current())).into())?;
        if value.is(py.Ellipsis()) {
            py.detach(|| thread::park_timeout(Duration::try_from_secs_f64(seconds).unwrap_or_default()));
        }
        Ok(value)
    }

    fn close(&self) {
        let (poll_fn, last_waker) = (self.poll_fn.lock().take(), self.last_waker.lock().take());
        drop(poll_fn);
        last_waker.into_iter().for_each(Waker::wake);
    }
}
