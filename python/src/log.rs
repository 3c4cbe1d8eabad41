//! Buffers the engine's log until a Python thread fetches it.

use std::io::{self, Write};
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::pending::Pending;

/// Lines are dropped beyond this many, so that a stuck Python log handler neither blocks calls nor fills memory.
const MAX_BUFFERED_LINES: usize = 4096;

/// Whether a log line is a warning, and its text.
type Line = (bool, String);

/// The lines that Python has not fetched, and the waker of the thread that waits for them.
static LINES: Mutex<(Vec<Line>, Option<Waker>)> = Mutex::new((Vec::new(), None));

#[derive(Default)]
struct LineWriter {
    is_warning: bool,
}

impl MakeWriter<'_> for LineWriter {
    type Writer = LineWriter;

    fn make_writer(&self) -> LineWriter {
        LineWriter::default()
    }

    fn make_writer_for(&self, event: &Metadata) -> LineWriter {
        LineWriter { is_warning: *event.level() <= Level::WARN }
    }
}

impl Write for LineWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let (lines, waker) = &mut *LINES.lock();
        if lines.len() < MAX_BUFFERED_LINES {
            lines.push((self.is_warning, String::from_utf8_lossy(line.trim_ascii()).into()));
        }
        waker.take().into_iter().for_each(Waker::wake);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn clear_buffer() {
    *LINES.lock() = (Vec::new(), None);
}

#[pyfunction]
pub fn log_lines() -> Pending {
    let log = tracing_subscriber::fmt().with_ansi(false).without_time().with_level(false).with_target(false);
    // After a fork, the subscriber is already installed.
    let _ = log.with_writer(LineWriter::default()).finish().with(tidegate_cli::own_events()).try_init();
    Pending::from_poll_fn(|py, cx| {
        let (lines, _) = std::mem::replace(&mut *LINES.lock(), (Vec::new(), Some(cx.waker().clone())));
        if lines.is_empty() { Poll::Pending } else { Poll::Ready(lines.into_py_any(py)) }
    })
}
