//! Waits for the command, passing signals on to it.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::task::Poll;

use rustix::process::{Pid, Signal, getpgrp, kill_process};
use rustix::termios::tcgetpgrp;
use tokio::process::Child;
use tokio::signal::unix::{self, SignalKind};

const PASSED_ON: [Signal; 6] = [Signal::INT, Signal::QUIT, Signal::TERM, Signal::HUP, Signal::USR1, Signal::USR2];

/// To be made before the command starts, so that no signal ends the gateway under it.
pub struct Signals(Vec<(Signal, unix::Signal)>);

/// Whether Ctrl-C reaches the command straight from the terminal. A second one would cut its clean-up short.
fn shares_the_terminal() -> bool {
    std::fs::File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(&terminal).is_ok_and(|group| group == getpgrp()))
}

impl Signals {
    pub fn catch() -> io::Result<Signals> {
        let catch = |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
        PASSED_ON.into_iter().map(catch).collect::<io::Result<_>>().map(Signals)
    }

    async fn next(&mut self) -> Signal {
        std::future::poll_fn(|cx| {
            let arrived =
                self.0.iter_mut().find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub async fn wait_for(mut self, child: &mut Child) -> io::Result<ExitStatus> {
        let pid = child.id().and_then(|id| Pid::from_raw(id as i32));
        loop {
            let signal = tokio::select! {
                status = child.wait() => return status,
                signal = self.next() => signal,
            };
            let from_keyboard = matches!(signal, Signal::INT | Signal::QUIT) && shares_the_terminal();
            if let Some(pid) = pid.filter(|_| !from_keyboard) {
                // It may have just exited.
                let _ = kill_process(pid, signal);
            }
        }
    }
}

/// As a shell reports it: 128 plus the signal, for a command that one has killed.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
