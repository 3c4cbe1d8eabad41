//! Wakes a Python event loop from any thread, through a socket that the loop watches.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

pub struct LoopWaker {
    watched: UnixStream,
    written: UnixStream,
}

impl LoopWaker {
    pub fn new() -> io::Result<LoopWaker> {
        let (watched, written) = UnixStream::pair()?;
        watched.set_nonblocking(true)?;
        written.set_nonblocking(true)?;
        Ok(LoopWaker { watched, written })
    }

    pub fn fileno(&self) -> RawFd {
        self.watched.as_raw_fd()
    }

    /// Makes the socket readable. A failed write is harmless, since a full socket is already readable.
    pub fn send(&self) {
        let _ = (&self.written).write(&[0]);
    }

    pub fn clear(&self) {
        let _ = (&self.watched).read(&mut [0; 64]);
    }
}
