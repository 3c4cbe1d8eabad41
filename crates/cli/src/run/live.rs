//! A status line on standard error that shows why the calls of `tidegate run`'s child process are waiting.

use std::convert::Infallible;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use tidegate_engine::{Activity, Engine};

const TICK: Duration = Duration::from_millis(250);
/// The line appears once calls have been waiting for this many ticks.
const TICKS_BEFORE_SHOWING: u32 = 4;
/// When standard error is not a terminal, the line is printed once in this many ticks.
const TICKS_BETWEEN_LINES: u32 = 60;

/// Clears the line when dropped.
struct StatusLine {
    shown: bool,
}

impl StatusLine {
    /// Draws the line and returns the cursor to its start, so that the child process's output overwrites it.
    fn show(&mut self, text: &str) {
        let columns = rustix::termios::tcgetwinsize(std::io::stderr()).map_or(0, |size| usize::from(size.ws_col));
        let width = if columns == 0 { 79 } else { columns - 1 };
        let _ = write!(std::io::stderr(), "\r\x1b[2m{text:.width$}\x1b[0m\x1b[K\r");
        self.shown = true;
    }

    fn clear(&mut self) {
        if std::mem::take(&mut self.shown) {
            let _ = write!(std::io::stderr(), "\x1b[K");
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.clear();
    }
}

fn describe(activity: &Activity) -> String {
    let reason = activity.blocker.map_or(String::new(), |blocker| format!(" for {blocker}"));
    format!("tidegate: {} running, {} waiting{reason}", activity.in_flight, activity.waiting)
}

pub async fn show(engine: &Engine) -> Infallible {
    let on_terminal = std::io::stderr().is_terminal();
    let mut line = StatusLine { shown: false };
    let mut waiting_ticks = 0_u32;
    loop {
        tokio::time::sleep(TICK).await;
        let activity = engine.activity();
        waiting_ticks = if activity.waiting == 0 { 0 } else { waiting_ticks + 1 };
        match waiting_ticks.checked_sub(TICKS_BEFORE_SHOWING) {
            None => line.clear(),
            Some(_) if on_terminal => line.show(&describe(&activity)),
            Some(ticks) if ticks % TICKS_BETWEEN_LINES == 0 => {
                drop(writeln!(std::io::stderr(), "{}", describe(&activity)))
            }
            Some(_) => {}
        }
    }
}
