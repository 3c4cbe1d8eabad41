//! A caller's connection. It notices a caller that has hung up or stopped reading, whose call would keep its slot.
//!
//! A caller that has only closed its sending half looks like one that has gone, until something is written to it. So
//! the bytes that every reply starts with are sent early, one at a time. A caller that has gone answers the first with a
//! reset, which fails the next.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_engine::Io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

const REPLY_PREFIX: &[u8; 7] = b"HTTP/1.";
/// Milliseconds before each of those bytes, in which a reset can come back.
const PROBE_DELAYS: [u64; 7] = [0, 0, 20, 80, 400, 2000, 10_000];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// No request's head has come whole yet.
    New,
    Handling,
    /// The latest request has its reply, or the start of it.
    Replied,
}

struct State<T> {
    io: T,
    phase: Phase,
    unread_timeout: Duration,
    /// Runs while a write waits.
    stuck: Option<Pin<Box<Sleep>>>,
    /// The server may have more of a reply to write.
    unflushed: bool,
    /// Read while looking for the end of the input.
    peeked: Option<u8>,
    half_closed: bool,
    /// How much of `REPLY_PREFIX` has been sent early, and how much of that the server has written since.
    probed: usize,
    skipped: usize,
    next_probe: Option<Pin<Box<Sleep>>>,
}

/// Its clones are used by one task, so the lock is never contended.
pub(crate) struct Socket<T>(Arc<Mutex<State<T>>>);

impl<T> Clone for Socket<T> {
    fn clone(&self) -> Socket<T> {
        Socket(self.0.clone())
    }
}

impl<T: Io> Socket<T> {
    pub fn new(io: T, unread_timeout: Duration) -> Socket<T> {
        Socket(Arc::new(Mutex::new(State {
            io,
            phase: Phase::New,
            unread_timeout,
            stuck: None,
            unflushed: false,
            peeked: None,
            half_closed: false,
            probed: 0,
            skipped: 0,
            next_probe: None,
        })))
    }

    pub fn phase(&self) -> Phase {
        self.0.lock().phase
    }

    pub fn enter(&self, phase: Phase) {
        self.0.lock().phase = phase;
    }

    /// Ready once the caller has gone. To be polled after the server, whenever that has nothing more to do.
    pub fn poll_hang_up(&self, cx: &mut Context) -> Poll<()> {
        let state = &mut *self.0.lock();
        // A write that waits will fail by itself.
        if state.phase == Phase::New || state.unflushed || state.peeked.is_some() {
            return Poll::Pending;
        }
        if !state.half_closed {
            let mut byte = [0];
            let mut buffer = ReadBuf::new(&mut byte);
            match (ready!(Pin::new(&mut state.io).poll_read(cx, &mut buffer)), buffer.filled().first()) {
                (Ok(()), Some(byte)) => {
                    state.peeked = Some(*byte);
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                (Ok(()), None) if state.phase == Phase::Handling => state.half_closed = true,
                // Nothing can be slipped into a reply that has begun, and a silent stream must not outlive its caller.
                _ => return Poll::Ready(()),
            }
        }
        state.poll_probes(cx).map(drop)
    }
}

impl<T: Io> State<T> {
    /// Ready only if a write fails.
    fn poll_probes(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while self.phase == Phase::Handling && self.skipped == 0 {
            ready!(Pin::new(&mut self.io).poll_flush(cx))?;
            let Some(&delay) = PROBE_DELAYS.get(self.probed) else { break };
            if delay > 0 {
                let timer = self.next_probe.get_or_insert_with(|| Box::pin(sleep(Duration::from_millis(delay))));
                ready!(timer.as_mut().poll(cx));
            }
            if ready!(Pin::new(&mut self.io).poll_write(cx, &REPLY_PREFIX[self.probed..][..1]))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            (self.probed, self.next_probe) = (self.probed + 1, None);
        }
        Poll::Pending
    }
}

impl<T: Io> AsyncRead for Socket<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let state = &mut *self.0.lock();
        match state.peeked.take_if(|_| buffer.remaining() > 0) {
            Some(byte) => {
                buffer.put_slice(&[byte]);
                // What follows comes along, or a long body would be read a byte at a time.
                let _ = Pin::new(&mut state.io).poll_read(cx, buffer)?;
                Poll::Ready(Ok(()))
            }
            None => Pin::new(&mut state.io).poll_read(cx, buffer),
        }
    }
}

impl<T: Io> AsyncWrite for Socket<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let State { io, unread_timeout, stuck, unflushed, probed, skipped, next_probe, .. } = &mut *self.0.lock();
        *unflushed = true;
        if *probed > 0 {
            let count = parts.iter().map(|part| part.len()).sum::<usize>().min(*probed - *skipped);
            *skipped += count;
            if skipped == probed {
                (*probed, *skipped, *next_probe) = (0, 0, None);
            }
            return Poll::Ready(Ok(count));
        }
        if let written @ Poll::Ready(_) = Pin::new(io).poll_write_vectored(cx, parts) {
            *stuck = None;
            return written;
        }
        ready!(stuck.get_or_insert_with(|| Box::pin(sleep(*unread_timeout))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        self.0.lock().io.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let state = &mut *self.0.lock();
        let flushed = ready!(Pin::new(&mut state.io).poll_flush(cx));
        state.unflushed = false;
        Poll::Ready(flushed)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().io).poll_shutdown(cx)
    }
}
