//! Wraps a caller's connection to detect that the caller has disconnected or stopped reading. Without this, an
//! abandoned call would keep its concurrency slot.
//!
//! A half-closed connection looks the same as a closed one until something is written to it. So `Socket` sends probes:
//! it writes the bytes that start every reply (`HTTP/1.`) early, one at a time. A closed connection answers the first
//! byte with a TCP reset, which makes the next write fail.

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
/// The delay before each probe byte. It allows time for a TCP reset caused by the previous byte to arrive.
const PROBE_DELAYS_MS: [u64; 7] = [0, 0, 20, 80, 400, 2000, 10_000];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// No complete request head has arrived yet.
    New,
    Handling,
    /// The reply to the latest request has started or finished.
    Replied,
}

struct State<T> {
    io: T,
    phase: Phase,
    unread_timeout: Duration,
    /// Counts down `unread_timeout` while a write is blocked.
    write_timer: Option<Pin<Box<Sleep>>>,
    /// True between a write and the next flush, when hyper may still have part of a reply to write.
    unflushed: bool,
    /// A byte that was read while checking for the end of the input. The next read returns it.
    peeked: Option<u8>,
    half_closed: bool,
    /// How many bytes of `REPLY_PREFIX` have been sent as probes.
    probes_sent: usize,
    /// How many bytes have been skipped at the start of hyper's reply, because they were already sent as probes.
    bytes_skipped: usize,
    next_probe: Option<Pin<Box<Sleep>>>,
}

/// A shared handle to the connection. One task uses all the clones, so the lock is never contended.
pub struct Socket<T>(Arc<Mutex<State<T>>>);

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
            write_timer: None,
            unflushed: false,
            peeked: None,
            half_closed: false,
            probes_sent: 0,
            bytes_skipped: 0,
            next_probe: None,
        })))
    }

    pub fn phase(&self) -> Phase {
        self.0.lock().phase
    }

    pub fn set_phase(&self, phase: Phase) {
        self.0.lock().phase = phase;
    }

    /// Ready once the caller has disconnected. Poll this each time that polling hyper's connection returns `Pending`.
    pub fn poll_disconnect(&self, cx: &mut Context) -> Poll<()> {
        let state = &mut *self.0.lock();
        // A blocked write needs no check here, because it fails or times out by itself.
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
                // Probes cannot be inserted into a reply that has started, so the end of the input counts as a
                // disconnect. Otherwise an idle stream would outlive its caller.
                _ => return Poll::Ready(()),
            }
        }
        state.poll_probes(cx).map(drop)
    }
}

impl<T: Io> State<T> {
    /// Sends the probe bytes on schedule. Ready only if a write fails.
    fn poll_probes(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while self.phase == Phase::Handling && self.bytes_skipped == 0 {
            ready!(Pin::new(&mut self.io).poll_flush(cx))?;
            let Some(&delay) = PROBE_DELAYS_MS.get(self.probes_sent) else { break };
            if delay > 0 {
                let timer = self.next_probe.get_or_insert_with(|| Box::pin(sleep(Duration::from_millis(delay))));
                ready!(timer.as_mut().poll(cx));
            }
            if ready!(Pin::new(&mut self.io).poll_write(cx, &REPLY_PREFIX[self.probes_sent..][..1]))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            (self.probes_sent, self.next_probe) = (self.probes_sent + 1, None);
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
                // Also read what follows, or a long body would be read one byte at a time.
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
        let State { io, unread_timeout, write_timer, unflushed, probes_sent, bytes_skipped, next_probe, .. } =
            &mut *self.0.lock();
        *unflushed = true;
        if *probes_sent > 0 {
            let count = parts.iter().map(|part| part.len()).sum::<usize>().min(*probes_sent - *bytes_skipped);
            *bytes_skipped += count;
            if bytes_skipped == probes_sent {
                (*probes_sent, *bytes_skipped, *next_probe) = (0, 0, None);
            }
            return Poll::Ready(Ok(count));
        }
        if let written @ Poll::Ready(_) = Pin::new(io).poll_write_vectored(cx, parts) {
            *write_timer = None;
            return written;
        }
        ready!(write_timer.get_or_insert_with(|| Box::pin(sleep(*unread_timeout))).as_mut().poll(cx));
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
