//! Writes the log to standard error.

use std::io::IsTerminal;

use clap::ValueEnum;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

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

/// Leaves out the events of the clouds' sign-in libraries, which describe credentials and their sources.
pub fn own_events() -> Targets {
    let libraries = ["aws", "azure", "google", "typespec"].map(|prefix| (prefix, LevelFilter::OFF));
    Targets::new().with_default(LevelFilter::INFO).with_targets(libraries)
}

/// Dropping the guard flushes the log.
pub fn start(format: Format) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(std::io::stderr());
    let builder =
        tracing_subscriber::fmt().with_writer(writer).with_target(false).with_ansi(std::io::stderr().is_terminal());
    match format {
        Format::Text => builder.finish().with(own_events()).init(),
        Format::Json => builder.json().flatten_event(true).finish().with(own_events()).init(),
    }
    guard
}
