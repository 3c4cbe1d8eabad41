//! Signals that would end the process.

use std::sync::Arc;

use signal_hook::consts::SIGXFSZ;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Makes a write past `ulimit -f` fail as on a full disk. Unlike ignoring the signal, this does not pass to children.
pub fn survive_file_size_limit() -> std::io::Result<()> {
    signal_hook::flag::register(SIGXFSZ, Arc::default()).map(drop)
}

pub struct Stop(Signal, Signal);

impl Stop {
    pub fn catch() -> std::io::Result<Stop> {
        Ok(Stop(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    /// Ends at the next Ctrl-C or `SIGTERM`.
    pub async fn asked(&mut self) {
        tokio::select! { _ = self.0.recv() => (), _ = self.1.recv() => () }
    }
}
