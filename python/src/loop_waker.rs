//! Wakes a Python event loop from any thread, through a socket that the loop watches.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

pub struct LoopWaker {
    reader: UnixStream,
    writer: UnixStream,
}

impl LoopWaker {
    pub fn new() -> io::Result<LoopWaker> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(LoopWaker { reader, writer })
    }

    pub fn fileno(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    /// Makes the socket readable. A failed write is harmless, since a full socket is already readable.
    pub fn send(&self) {
        let _ = (&self.writer).write(&[0]);
    }

    pub fn clear(&self) {
        let _ = (&self.reader).read(&mut [0; 64]);
    }
}
