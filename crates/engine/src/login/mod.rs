//! Signs in to a cloud, and keeps its short-lived credentials fresh in the background.

pub(crate) mod aws;
pub(crate) mod entra;
pub(crate) mod google;
mod source;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use source::Fetched;
pub(crate) use source::{Credentials, Hidden, LoginError};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::error_chain::{Cause, causes, describe};

const FETCH_TIMEOUT: Duration = Duration::from_secs(15);
/// After a failure, calls do not ask for another try for this long.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// However many calls are rejected, the cloud is asked for new credentials at most this often.
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_CAUSE_BYTES: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    Aws(aws::Source),
    Google(google::Source),
    Entra(entra::Source),
}

impl Source {
    fn explain(&self, error: &Cause) -> LoginError {
        // Redact before cutting the text, which could leave part of a secret.
        let text = if let Source::Entra(source) = self { source.redact(describe(error)) } else { describe(error) };
        let mut cause = text.split_whitespace().collect::<Vec<_>>().join(" ");
        cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
        let is_transient =
            |cause| aws::is_transient(cause) || google::is_transient(cause) || entra::is_transient(cause);
        LoginError { cause, is_transient: causes(error).any(is_transient) }
    }
}

#[derive(Debug, Default)]
struct State {
    /// With the time at which they expire.
    credentials: Option<(Arc<Credentials>, SystemTime)>,
    /// Why the latest try failed, and when.
    failure: Option<(LoginError, Instant)>,
    /// When the cloud last gave the very credentials that a provider had just rejected.
    renewed_in_vain_at: Option<Instant>,
}

impl State {
    fn valid(&self) -> Option<Arc<Credentials>> {
        self.credentials.clone().filter(|(_, expires)| SystemTime::now() < *expires).map(|(credentials, _)| credentials)
    }
}

#[derive(Debug)]
pub(crate) struct Login {
    pub source: Source,
    state: watch::Sender<State>,
    /// Asks the refresher to sign in now. Dropping it ends the refresher.
    requests: watch::Sender<()>,
    /// The process in which the refresher runs, or zero. A forked process needs its own.
    refresher: Arc<AtomicU32>,
}

/// Clears `Login::refresher` when the refresher's runtime drops it.
struct Running(Arc<AtomicU32>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.store(0, SeqCst);
    }
}

impl Login {
    pub fn new(source: Source) -> Login {
        Login { source, state: watch::Sender::default(), requests: watch::Sender::default(), refresher: Arc::default() }
    }

    /// Starts the refresher on the current runtime, unless it is running.
    pub fn start(&self) {
        let process = std::process::id();
        if self.refresher.swap(process, SeqCst) != process {
            let running = Running(self.refresher.clone());
            tokio::spawn(refresh(self.source.clone(), self.state.clone(), self.requests.subscribe(), running));
        }
    }

    pub fn current(&self) -> Option<Arc<Credentials>> {
        self.state.borrow().valid()
    }

    /// Why there are no valid credentials.
    pub fn error(&self) -> LoginError {
        let still_waiting =
            || LoginError { cause: "the sign-in service has not answered yet".into(), is_transient: true };
        self.state.borrow().failure.as_ref().map_or_else(still_waiting, |(error, _)| error.clone())
    }

    /// Waits only if there are no valid credentials, and for at most `max_wait`.
    pub async fn ready(&self, max_wait: Duration) -> Result<(), LoginError> {
        self.start();
        let mut state = self.state.subscribe();
        let failed_at = match &*state.borrow_and_update() {
            state if state.valid().is_some() => return Ok(()),
            state => state.failure.as_ref().map(|(_, at)| *at),
        };
        if failed_at.is_none_or(|at| at.elapsed() >= RETRY_INTERVAL) {
            self.requests.send_replace(());
            let _ = timeout(max_wait, state.changed()).await;
        }
        self.current().map(drop).ok_or_else(|| self.error())
    }

    /// Signs in again because a provider has `rejected` these credentials. Returns whether there are others now.
    pub async fn renew(&self, rejected: &Arc<Credentials>) -> bool {
        let has_others = || self.current().is_some_and(|current| current != *rejected);
        let mut state = self.state.subscribe();
        let is_too_soon = state.borrow().renewed_in_vain_at.is_some_and(|at| at.elapsed() < MIN_RENEWAL_INTERVAL);
        if !has_others() && !is_too_soon {
            self.requests.send_replace(());
            let _ = timeout(FETCH_TIMEOUT, state.changed()).await;
            // The waiting calls need not hear of this.
            self.state.send_if_modified(|state| {
                state.renewed_in_vain_at = state.valid().is_none_or(|new| new == *rejected).then(Instant::now);
                false
            });
        }
        has_others()
    }
}

async fn refresh(source: Source, state: watch::Sender<State>, mut requests: watch::Receiver<()>, _: Running) {
    let (mut google_client, mut backoff) = (None, MIN_BACKOFF);
    loop {
        let fetch = async {
            match &source {
                Source::Aws(source) => source.fetch().await,
                Source::Google(source) => source.fetch(&mut google_client).await,
                Source::Entra(source) => source.fetch().await,
            }
        };
        let fetched = match timeout(FETCH_TIMEOUT, fetch).await {
            Ok(fetched) => fetched.map_err(|error| source.explain(&*error)),
            Err(_) => {
                Err(LoginError { cause: format!("no credentials came within {FETCH_TIMEOUT:?}"), is_transient: true })
            }
        };
        requests.mark_unchanged();
        let wait = match fetched {
            Ok(Fetched { credentials, expires, refresh_after }) => {
                state.send_modify(|state| {
                    (state.credentials, state.failure) = (Some((credentials.into(), expires)), None)
                });
                backoff = MIN_BACKOFF;
                refresh_after
            }
            Err(error) => {
                if state.borrow().failure.is_none() {
                    tracing::warn!(cause = error.cause, "could not sign in to a cloud");
                }
                state.send_modify(|state| state.failure = Some((error, Instant::now())));
                google_client = None;
                let next = MAX_BACKOFF.min(2 * backoff);
                // With nothing to keep alive, the next call asks for another try.
                if state.borrow().credentials.is_none() { Duration::MAX } else { std::mem::replace(&mut backoff, next) }
            }
        };
        tokio::select! {
            () = sleep(wait) => {}
            requested = requests.changed() => match requested {
                Ok(()) => google_client = None,
                Err(_) => return,
            },
        }
    }
}
