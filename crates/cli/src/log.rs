//! Writes the log to standard error.

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

/// Lines are dropped beyond this many, so that a stuck reader neither blocks calls nor fills memory.
const BUFFERED_LINES: usize = 4096;

/// Dropping the guard flushes the log.
pub fn start() -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(std::io::stderr());
    tracing_subscriber::fmt().with_writer(writer).with_target(false).init();
    guard
}
