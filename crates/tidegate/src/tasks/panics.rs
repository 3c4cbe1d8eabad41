//! Turns a panic in a task or a step into a message and a backtrace for the inbox.

use std::backtrace::Backtrace;
use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, PanicHookInfo, catch_unwind, set_hook, take_hook};
use std::pin::pin;
use std::sync::Once;
use std::task::Poll;

/// A programming error.
pub(super) struct Bug {
    pub message: String,
    pub traceback: Option<String>,
}

impl From<String> for Bug {
    fn from(message: String) -> Bug {
        Bug { message, traceback: None }
    }
}

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
    static CAUGHT: Cell<Option<Bug>> = const { Cell::new(None) };
}

fn describe(panic: &PanicHookInfo) -> Bug {
    let location = panic.location().map_or(String::new(), |location| format!(" at {location}"));
    let cause = panic.payload_as_str().map_or(String::new(), |cause| format!(": {cause}"));
    Bug { message: format!("panicked{location}{cause}"), traceback: Some(Backtrace::force_capture().to_string()) }
}

/// Installs a panic hook, the only way to get a panic's location. The program's own hook still runs.
fn install_hook() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous = take_hook();
        set_hook(Box::new(move |panic| {
            if IS_CATCHING.get() {
                CAUGHT.set(Some(describe(panic)));
            }
            previous(panic);
        }));
    });
}

/// Runs `work`, turning a panic into a `Bug` whose message starts with `subject`.
pub(super) async fn catch<T>(subject: &str, work: impl Future<Output = T>) -> Result<T, Bug> {
    install_hook();
    let mut work = pin!(work);
    poll_fn(|cx| {
        let was_catching = IS_CATCHING.replace(true);
        let polled = catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(cx)));
        IS_CATCHING.set(was_catching);
        polled.map(|polled| polled.map(Ok)).unwrap_or_else(|_| {
            let Bug { message, traceback } = CAUGHT.take().unwrap_or_else(|| "panicked".to_owned().into());
            Poll::Ready(Err(Bug { message: format!("{subject} {message}"), traceback }))
        })
    })
    .await
}
