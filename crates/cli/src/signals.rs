//! Handles signals that would otherwise kill the process.

use std::sync::Arc;

use signal_hook::consts::SIGXFSZ;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Catches `SIGXFSZ`, so that a write past `ulimit -f` fails as on a full disk. Ignoring the signal would also work,
/// but child processes would inherit that.
pub fn survive_file_size_limit() -> std::io::Result<()> {
    signal_hook::flag::register(SIGXFSZ, Arc::default()).map(drop)
}

pub struct StopSignals(Signal, Signal);

impl StopSignals {
    pub fn catch() -> std::io::Result<StopSignals> {
        Ok(StopSignals(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    /// Waits for the next Ctrl-C or `SIGTERM`.
    pub async fn requested(&mut self) {
        tokio::select! { _ = self.0.recv() => (), _ = self.1.recv() => () }
    }
}
