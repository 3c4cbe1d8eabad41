//! Tells the observer, the guards and the cache how a call ended, exactly once.

use std::sync::Arc;

use tidegate_policy::{Charge, Class};

use super::attempt_error::AttemptError;
use super::key_limits::KeyLease;
use crate::cache::{CacheKey, CacheWriter};
use crate::event::Observers;
use crate::guards::GuardedCall;
use crate::route::Target;
use crate::tracker::{CallProgress, CallTracker};
use crate::{Event, Observer};

/// A longer answer is neither cached nor compared for loop detection.
const MAX_ANSWER_BYTES: usize = 512 << 10;

pub(super) struct CallReporter {
    pub tracker: CallTracker,
    pub observers: Observers,
    /// The latest target. Empty until there is one.
    pub target: Arc<str>,
    /// `None` once the call has ended.
    pub guarded: Option<GuardedCall>,
    pub cache: Option<(CacheWriter, CacheKey)>,
    /// The call's place in the rate limits of its Tidegate key.
    pub key_lease: Option<KeyLease>,
    /// The answer so far, kept only while the cache or the guards need it.
    answer: Option<Vec<u8>>,
}

impl CallReporter {
    pub fn new(observers: Observers, guarded: GuardedCall, tracker: CallTracker) -> CallReporter {
        let answer = Some(Vec::new());
        CallReporter {
            tracker,
            observers,
            target: Arc::default(),
            guarded: Some(guarded),
            cache: None,
            key_lease: None,
            answer,
        }
    }

    /// Moves the reporter out. The silent one left behind serves an attempt that runs on after another has answered.
    pub fn take(&mut self) -> CallReporter {
        let silent = Observers { observer: Arc::new(|_: &Event| ()), call_observer: None };
        CallReporter {
            tracker: self.tracker.clone(),
            observers: std::mem::replace(&mut self.observers, silent),
            target: self.target.clone(),
            guarded: self.guarded.take(),
            cache: self.cache.take(),
            key_lease: self.key_lease.take(),
            answer: self.answer.take(),
        }
    }

    /// If `is_blameless`, the guards will not count this call's failure against its caller.
    pub fn mark_blameless(&mut self, is_blameless: bool) {
        self.guarded.iter_mut().for_each(|guarded| guarded.blameless |= is_blameless);
    }

    pub fn set_target(&mut self, target: &Target) {
        self.target = target.label.clone();
        if let Some(call_observer) = &self.observers.call_observer {
            call_observer.set_target(&target.label, Some(target.pool), target.provider);
        }
    }

    pub fn track(&self, change: impl FnOnce(&mut CallProgress)) {
        change(&mut self.tracker.0.lock().0);
    }

    pub fn attempt_failed(&self, attempt: u32, attempt_error: &AttemptError) {
        self.track(|progress| progress.failed_attempts += 1);
        let status = attempt_error.provider_reply().map(|reply| reply.status());
        let (target, class) = (&*self.target, attempt_error.failure.class);
        let cause = &attempt_error.cause_for_log();
        self.observers.observe(&Event::AttemptFailed { target, attempt, class, status, cause });
    }

    /// Buffers the next part of the answer, as the caller receives it.
    pub fn append_answer(&mut self, bytes: &[u8]) {
        let wanted = self.cache.is_some() || self.guarded.as_ref().is_some_and(GuardedCall::wants_answer);
        self.answer.take_if(|answer| !wanted || answer.len() + bytes.len() > MAX_ANSWER_BYTES);
        self.answer.iter_mut().for_each(|answer| answer.extend_from_slice(bytes));
    }

    /// Discards the buffered answer, so that it is neither cached nor compared for loop detection.
    pub fn forget_answer(&mut self) {
        self.answer = None;
    }

    /// Reports the end of the call, and returns its total charge.
    pub fn finish(mut self, failure: Option<Class>, waited: f64) -> Option<Charge> {
        let progress = self.tracker.progress();
        let answer = self.answer.take().filter(|answer| failure.is_none() && !answer.is_empty());
        self.guarded.take()?.end(failure, progress.last_charge, answer.as_deref());
        if let Some(((writer, cache_key), answer)) = self.cache.take().zip(answer) {
            let _ = writer.try_send((cache_key, answer));
        }
        self.observers.observe(&Event::Finished { target: &self.target, failure, waited });
        progress.charge
    }
}

impl Drop for CallReporter {
    fn drop(&mut self) {
        let Some(guarded) = &self.guarded else { return };
        if let Some(charge) = self.tracker.progress().last_charge {
            guarded.abandon(charge, self.answer.as_deref().filter(|answer| !answer.is_empty()));
        }
        self.observers.observe(&Event::Abandoned { target: &self.target });
    }
}
