//! Counts a message against `max_body_memory` while it arrives. The WebSocket library buffers it until it is whole.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_engine::BodyReservation;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::{Sleep, sleep};

use crate::state::Shared;

/// Less than this is neither counted nor timed.
const FREE_BYTES: usize = 64 << 10;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);
/// The bytes in a client's control frame besides its payload.
const CONTROL_HEADER_BYTES: usize = 6;

#[derive(Default)]
struct Progress {
    bytes: usize,
    /// Set once more than `FREE_BYTES` have arrived.
    counted: Option<(BodyReservation, Pin<Box<Sleep>>)>,
}

/// The message that is arriving. One task uses all the clones, so the lock is never contended.
#[derive(Clone, Default)]
pub struct Upload(Arc<Mutex<Progress>>);

impl Upload {
    pub fn end(&self) {
        *self.0.lock() = Progress::default();
    }

    /// Leaves out a ping or a pong, which may come between the parts of a message.
    pub fn skip_control_frame(&self, payload_bytes: usize) {
        let mut progress = self.0.lock();
        progress.bytes = progress.bytes.saturating_sub(CONTROL_HEADER_BYTES + payload_bytes);
    }
}

/// Fails with `OutOfMemory` if a message does not fit, and with `TimedOut` if it holds its memory for too long.
pub struct CountingReader<R> {
    pub reader: R,
    pub upload: Upload,
    pub shared: Arc<Shared>,
}

impl<R: AsyncRead + Unpin> AsyncRead for CountingReader<R> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let CountingReader { reader, upload, shared } = self.get_mut();
        let Progress { bytes, counted } = &mut *upload.0.lock();
        if counted.as_mut().is_some_and(|(_, timer)| timer.as_mut().poll(cx).is_ready()) {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        let before = buffer.filled().len();
        ready!(Pin::new(reader).poll_read(cx, buffer))?;
        *bytes += buffer.filled().len() - before;
        if *bytes > FREE_BYTES {
            let engine = &shared.state().engine;
            let start = || (engine.memory().reservation(), Box::pin(sleep(UPLOAD_TIMEOUT)));
            counted.get_or_insert_with(start).0.resize(*bytes);
            if engine.memory().used() > engine.settings().max_body_memory_bytes {
                return Poll::Ready(Err(io::ErrorKind::OutOfMemory.into()));
            }
        }
        Poll::Ready(Ok(()))
    }
}
