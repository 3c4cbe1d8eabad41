//! Lets Python wait for Rust futures. An event loop watches a socket; a blocking caller parks its thread.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::loop_waker::LoopWaker;

struct ReadyTokens {
    loop_waker: LoopWaker,
    tokens: Mutex<Vec<u64>>,
}

/// Tells one event loop which of its waits to poll again.
#[pyclass(frozen, module = "tidegate._native")]
pub struct ReadyQueue {
    ready: Arc<ReadyTokens>,
}

#[pymethods]
impl ReadyQueue {
    #[new]
    fn new() -> PyResult<ReadyQueue> {
        Ok(ReadyQueue { ready: Arc::new(ReadyTokens { loop_waker: LoopWaker::new()?, tokens: Mutex::default() }) })
    }

    fn fileno(&self) -> RawFd {
        self.ready.loop_waker.fileno()
    }

    fn rung(&self) -> Vec<u64> {
        self.ready.loop_waker.clear();
        std::mem::take(&mut self.ready.tokens.lock())
    }
}

struct TokenWaker(Arc<ReadyTokens>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<TokenWaker>) {
        let mut tokens = self.0.tokens.lock();
        tokens.push(self.1);
        let first = tokens.len() == 1;
        drop(tokens);
        if first {
            self.0.loop_waker.send();
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Unpark>) {
        self.0.unpark();
    }
}

type Source = Box<dyn FnMut(Python, &mut Context) -> Poll<PyResult<Py<PyAny>>> + Send>;

/// A future or stream that Python polls. Dropping or closing it cancels the work.
#[pyclass(frozen, module = "tidegate._native")]
pub struct Pending {
    source: Mutex<Option<Source>>,
    /// The waker of the last poll, woken on close.
    reader: Mutex<Option<Waker>>,
}

impl Pending {
    pub fn many(source: impl FnMut(Python, &mut Context) -> Poll<PyResult<Py<PyAny>>> + Send + 'static) -> Pending {
        Pending { source: Mutex::new(Some(Box::new(source))), reader: Mutex::default() }
    }

    pub fn one<T: for<'py> IntoPyObject<'py>>(
        work: impl Future<Output = Result<T, tidegate::Error>> + Send + 'static,
    ) -> Pending {
        let mut work = Box::pin(work);
        Pending::many(move |py, cx| {
            Poll::Ready(ready!(work.as_mut().poll(cx)).map_err(exception).and_then(|value| value.into_py_any(py)))
        })
    }

    /// Runs `work` on the engine's runtime, which has timers. It starts when first polled.
    pub fn on_tokio<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        work: impl Future<Output = Result<T, tidegate::Error>> + Send + 'static,
    ) -> Pending {
        Pending::one(async { tidegate::binding::spawn(work)?.await })
    }

    /// Returns the next value, or Python's `...` if none is ready.
    fn step(&self, py: Python, waker: Waker) -> PyResult<Py<PyAny>> {
        // Take the source out of the lock: building a value runs Python code, which may switch threads.
        let taken = self.source.lock().take();
        let mut source = taken.ok_or_else(|| {
            exception(tidegate::Error::Engine("this call was closed before its end, or is being read elsewhere".into()))
        })?;
        let polled = source(py, &mut Context::from_waker(&waker));
        let value = if let Poll::Ready(value) = polled { value? } else { py.Ellipsis() };
        (*self.source.lock(), *self.reader.lock()) = (Some(source), Some(waker));
        Ok(value)
    }
}

#[pymethods]
impl Pending {
    fn poll(&self, py: Python, bell: &ReadyQueue, token: u64) -> PyResult<Py<PyAny>> {
        self.step(py, Arc::new(TokenWaker(bell.ready.clone(), token)).into())
    }

    /// Polls. If nothing is ready, releases the GIL and parks until woken or until `seconds` have passed.
    fn wait(&self, py: Python, seconds: f64) -> PyResult<Py<PyAny>> {
        let value = self.step(py, Arc::new(Unpark(thread::current())).into())?;
        if value.is(py.Ellipsis()) {
            py.detach(|| thread::park_timeout(Duration::try_from_secs_f64(seconds).unwrap_or_default()));
        }
        Ok(value)
    }

    fn close(&self) {
        let (source, reader) = (self.source.lock().take(), self.reader.lock().take());
        drop(source);
        reader.into_iter().for_each(Waker::wake);
    }
}
