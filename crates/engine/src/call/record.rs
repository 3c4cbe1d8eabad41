//! Tells the observer, the guards and the cache how a call ended, exactly once.

use std::sync::Arc;

use http::StatusCode;
use tidegate_policy::{Class, Usage};

use super::setback::Setback;
use crate::cache::{Asked, Keeper};
use crate::guarding::Watched;
use crate::{Event, Observer};

/// A longer answer is neither cached nor compared.
const LARGEST_KEPT: usize = 512 << 10;

pub(super) struct Record {
    observer: Arc<dyn Observer>,
    /// The latest target. Empty until there is one.
    pub target: Arc<str>,
    pub watched: Watched,
    pub cache: Option<(Keeper, Asked)>,
    /// The answer so far, while someone wants it.
    answer: Option<Vec<u8>>,
    open: bool,
}

impl Record {
    pub fn new(observer: &Arc<dyn Observer>, watched: Watched) -> Record {
        Record {
            observer: observer.clone(),
            target: Arc::default(),
            watched,
            cache: None,
            answer: Some(Vec::new()),
            open: true,
        }
    }

    pub fn attempt_failed(&self, attempt: u32, setback: &Setback) {
        let status: Option<StatusCode> = setback.provider_reply().map(|reply| reply.status());
        let (target, class) = (&*self.target, setback.failure.class);
        self.observer.observe(&Event::AttemptFailed { target, attempt, class, status, cause: setback.cause_for_log() });
    }

    /// Notes a part of the answer, as the caller gets it.
    pub fn saw(&mut self, bytes: &[u8]) {
        let wanted = self.cache.is_some() || self.watched.wants_answer();
        self.answer.take_if(|answer| !wanted || answer.len() + bytes.len() > LARGEST_KEPT);
        self.answer.iter_mut().for_each(|answer| answer.extend_from_slice(bytes));
    }

    pub fn finish(mut self, failure: Option<Class>, usage: Option<Usage>, cost: Option<f64>, waited: f64) {
        self.open = false;
        let answer = self.answer.take().filter(|answer| failure.is_none() && !answer.is_empty());
        self.watched.end(failure, usage, cost, answer.as_deref());
        if let Some(((keeper, asked), answer)) = self.cache.take().zip(answer) {
            let _ = keeper.try_send((asked, answer));
        }
        self.observer.observe(&Event::Finished { target: &self.target, failure, usage, cost, waited });
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if self.open {
            self.observer.observe(&Event::Abandoned { target: &self.target });
        }
    }
}
