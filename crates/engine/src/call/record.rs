//! Tells the observer, the guards and the cache how a call ended, exactly once.

use std::sync::Arc;

use http::StatusCode;
use parking_lot::Mutex;
use tidegate_policy::{Class, Usage};

use super::setback::Setback;
use crate::cache::{Asked, Keeper};
use crate::event::Audience;
use crate::guarding::Watched;
use crate::{Event, Observer};

/// A longer answer is neither cached nor compared.
const LARGEST_KEPT: usize = 512 << 10;

/// Put among a request's extensions, it shows what the reply cannot, or cannot yet. A stream then keeps the usage
/// that was asked for on its behalf.
#[derive(Clone, Default)]
pub struct Tracker(Arc<Mutex<Progress>>);

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub failed_attempts: u32,
    /// Sending it again could do more than cost money.
    pub once_only: bool,
    /// In US dollars, once it has ended.
    pub cost: Option<f64>,
}

impl Tracker {
    pub fn progress(&self) -> Progress {
        *self.0.lock()
    }
}

pub(crate) struct Record {
    tracker: Option<Tracker>,
    pub audience: Audience,
    /// The latest target. Empty until there is one.
    pub target: Arc<str>,
    pub watched: Watched,
    pub cache: Option<(Keeper, Asked)>,
    /// The answer so far, while someone wants it.
    answer: Option<Vec<u8>>,
    /// What the call has used and cost, should no usage come. Set while a provider has it.
    pub guess: Option<(Usage, Option<f64>)>,
    open: bool,
}

impl Record {
    pub fn new(audience: Audience, watched: Watched, tracker: Option<Tracker>) -> Record {
        Record {
            tracker,
            audience,
            target: Arc::default(),
            watched,
            cache: None,
            answer: Some(Vec::new()),
            guess: None,
            open: true,
        }
    }

    pub fn track(&self, change: impl FnOnce(&mut Progress)) {
        if let Some(tracker) = &self.tracker {
            change(&mut tracker.0.lock());
        }
    }

    pub(super) fn attempt_failed(&self, attempt: u32, setback: &Setback) {
        self.track(|progress| progress.failed_attempts += 1);
        let status: Option<StatusCode> = setback.provider_reply().map(|reply| reply.status());
        let (target, class) = (&*self.target, setback.failure.class);
        self.audience.observe(&Event::AttemptFailed { target, attempt, class, status, cause: setback.cause_for_log() });
    }

    /// Notes a part of the answer, as the caller gets it.
    pub fn saw(&mut self, bytes: &[u8]) {
        let wanted = self.cache.is_some() || self.watched.wants_answer();
        self.answer.take_if(|answer| !wanted || answer.len() + bytes.len() > LARGEST_KEPT);
        self.answer.iter_mut().for_each(|answer| answer.extend_from_slice(bytes));
    }

    /// What it has seen is no answer.
    pub fn forget_answer(&mut self) {
        self.answer = None;
    }

    /// `usage` and `cost`, or else the guess at them.
    fn spent(&self, usage: Option<Usage>, cost: Option<f64>) -> (Option<Usage>, Option<f64>) {
        let Some((usage, cost)) = self.guess.filter(|_| usage.is_none()) else { return (usage, cost) };
        self.audience.observe(&Event::Estimated { usage, cost });
        (Some(usage), cost)
    }

    pub fn finish(mut self, failure: Option<Class>, usage: Option<Usage>, cost: Option<f64>, waited: f64) {
        self.open = false;
        self.track(|progress| progress.cost = cost);
        let answer = self.answer.take().filter(|answer| failure.is_none() && !answer.is_empty());
        self.watched.end(failure, self.spent(usage, cost), answer.as_deref());
        if let Some(((keeper, asked), answer)) = self.cache.take().zip(answer) {
            let _ = keeper.try_send((asked, answer));
        }
        self.audience.observe(&Event::Finished { target: &self.target, failure, usage, cost, waited });
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if self.open {
            if self.guess.is_some() {
                self.watched
                    .abandon(self.spent(None, None), self.answer.as_deref().filter(|answer| !answer.is_empty()));
            }
            self.audience.observe(&Event::Abandoned { target: &self.target });
        }
    }
}
