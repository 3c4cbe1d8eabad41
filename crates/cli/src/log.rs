//! Writes the log to standard error.

use std::io::IsTerminal;

use clap::ValueEnum;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

/// When this many lines are buffered, new ones are dropped, so that a stuck log reader neither blocks calls nor fills
/// memory.
const BUFFERED_LINES: usize = 4096;

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    /// One JSON object per line
    Json,
}

/// Dropping the guard flushes the log.
pub fn start(format: Format) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(std::io::stderr());
    let builder =
        tracing_subscriber::fmt().with_writer(writer).with_target(false).with_ansi(std::io::stderr().is_terminal());
    match format {
        Format::Text => builder.init(),
        Format::Json => builder.json().flatten_event(true).init(),
    }
    guard
}
