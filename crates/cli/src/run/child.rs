//! Waits for the child process, and forwards signals to it.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use tokio::process::Child;
use tokio::sync::mpsc;

const FORWARDED_SIGNALS: [Signal; 6] =
    [Signal::INT, Signal::QUIT, Signal::TERM, Signal::HUP, Signal::USR1, Signal::USR2];

/// Catches the signals to forward. Create it before starting the child, or a signal could kill the gateway first.
pub struct Signals(mpsc::UnboundedReceiver<Signal>);

/// A bit mask of the signals that this process ignores, as under `nohup`. Do not catch these: a child inherits an
/// ignored signal, but a caught one is reset to its default action.
fn ignored_signals() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?.trim(), 16).ok()
}

impl Signals {
    pub fn catch() -> io::Result<Signals> {
        let ignored = ignored_signals().unwrap_or(0);
        let is_ignored = |signal: &i32| ignored >> (signal - 1) & 1 == 1;
        let to_catch = FORWARDED_SIGNALS.map(Signal::as_raw).into_iter().filter(|signal| !is_ignored(signal));
        let mut caught = SignalsInfo::<WithOrigin>::new(to_catch)?;
        let (sender, receiver) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            for origin in caught.forever() {
                let Some(signal) = Signal::from_named_raw(origin.signal) else { continue };
                // The terminal already sends Ctrl-C to the child, and a second signal would interrupt its cleanup.
                let is_from_keyboard = matches!(signal, Signal::INT | Signal::QUIT) && origin.process.is_none();
                if !is_from_keyboard {
                    let _ = sender.send(signal);
                }
            }
        });
        Ok(Signals(receiver))
    }

    pub async fn wait_for(mut self, child: &mut Child) -> io::Result<ExitStatus> {
        let pid = child.id().and_then(|id| Pid::from_raw(id as i32));
        loop {
            tokio::select! {
                status = child.wait() => return status,
                // Errors are ignored, because the child may have just exited.
                Some(signal) = self.0.recv() => drop(pid.map(|pid| kill_process(pid, signal))),
            }
        }
    }
}

/// The exit code as a shell reports it: 128 plus the signal's number if a signal killed the child.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
