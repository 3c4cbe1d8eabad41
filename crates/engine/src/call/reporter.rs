//! Tells the observer, the guards and the cache how a call ended, exactly once.

use std::sync::Arc;

use http::StatusCode;
use parking_lot::Mutex;
use tidegate_policy::{Charge, Class};

use super::attempt_error::AttemptError;
use crate::cache::{CacheKey, CacheWriter};
use crate::event::Observers;
use crate::guards::GuardedCall;
use crate::route::Target;
use crate::{Event, Observer};

/// A longer answer is neither cached nor compared.
const LARGEST_KEPT: usize = 512 << 10;

/// Put among a request's extensions, it shows what the reply cannot, or cannot yet. A stream then keeps the usage
/// that was asked for on its behalf.
#[derive(Clone, Default)]
pub struct CallTracker(Arc<Mutex<(CallProgress, Option<OnCharge>)>>);

type OnCharge = Box<dyn Fn(&Charge) + Send>;

#[derive(Clone, Copy, Debug, Default)]
pub struct CallProgress {
    pub failed_attempts: u32,
    /// Sending it again could do more than cost money.
    pub once_only: bool,
    /// Of all its attempts that have ended.
    pub charge: Option<Charge>,
    /// Of the latest, unless that failed.
    pub(super) last_charge: Option<Charge>,
}

impl CallTracker {
    pub fn progress(&self) -> CallProgress {
        self.0.lock().0
    }

    /// One that also tells `on_charge` of each charge, which may come after the caller has left.
    pub fn telling(on_charge: impl Fn(&Charge) + Send + 'static) -> CallTracker {
        CallTracker(Arc::new(Mutex::new((CallProgress::default(), Some(Box::new(on_charge))))))
    }

    pub(crate) fn add(&self, charge: Charge) {
        let (progress, on_charge) = &mut *self.0.lock();
        charge.add_to(&mut progress.charge);
        progress.last_charge = Some(charge);
        on_charge.iter().for_each(|on_charge| on_charge(&charge));
    }
}

pub(crate) struct CallReporter {
    pub tracker: CallTracker,
    pub observers: Observers,
    /// The latest target. Empty until there is one.
    pub target: Arc<str>,
    /// Missing once the call has ended.
    pub watched: Option<GuardedCall>,
    pub cache: Option<(CacheWriter, CacheKey)>,
    /// The answer so far, while someone wants it.
    answer: Option<Vec<u8>>,
}

impl CallReporter {
    pub fn new(observers: Observers, watched: GuardedCall, tracker: CallTracker) -> CallReporter {
        CallReporter {
            tracker,
            observers,
            target: Arc::default(),
            watched: Some(watched),
            cache: None,
            answer: Some(Vec::new()),
        }
    }

    /// Leaves one that tells nobody of anything, for an attempt that goes on after the call has its answer.
    pub(super) fn take(&mut self) -> CallReporter {
        let nobody = Observers { observer: Arc::new(|_: &Event| ()), call_observer: None };
        CallReporter {
            tracker: self.tracker.clone(),
            observers: std::mem::replace(&mut self.observers, nobody),
            target: self.target.clone(),
            watched: self.watched.take(),
            cache: self.cache.take(),
            answer: self.answer.take(),
        }
    }

    /// The call's failure would be no fault of its caller's.
    pub(super) fn excuse(&mut self, is_blameless: bool) {
        self.watched.iter_mut().for_each(|watched| watched.blameless |= is_blameless);
    }

    pub(super) fn aim(&mut self, target: &Target) {
        self.target = target.label.clone();
        if let Some(call_observer) = &self.observers.call_observer {
            call_observer.aim(&target.label, Some(target.pool), target.provider);
        }
    }

    pub fn track(&self, change: impl FnOnce(&mut CallProgress)) {
        change(&mut self.tracker.0.lock().0);
    }

    pub(super) fn attempt_failed(&self, attempt: u32, attempt_error: &AttemptError) {
        self.track(|progress| progress.failed_attempts += 1);
        let status: Option<StatusCode> = attempt_error.provider_reply().map(|reply| reply.status());
        let (target, class) = (&*self.target, attempt_error.failure.class);
        self.observers.observe(&Event::AttemptFailed {
            target,
            attempt,
            class,
            status,
            cause: &attempt_error.cause_for_log(),
        });
    }

    /// Notes a part of the answer, as the caller gets it.
    pub fn saw(&mut self, bytes: &[u8]) {
        let wanted = self.cache.is_some() || self.watched.as_ref().is_some_and(GuardedCall::wants_answer);
        self.answer.take_if(|answer| !wanted || answer.len() + bytes.len() > LARGEST_KEPT);
        self.answer.iter_mut().for_each(|answer| answer.extend_from_slice(bytes));
    }

    /// What it has seen is no answer.
    pub fn forget_answer(&mut self) {
        self.answer = None;
    }

    /// Returns what the call has cost.
    pub fn finish(mut self, failure: Option<Class>, waited: f64) -> Option<Charge> {
        let progress = self.tracker.progress();
        let answer = self.answer.take().filter(|answer| failure.is_none() && !answer.is_empty());
        self.watched.take()?.end(failure, progress.last_charge, answer.as_deref());
        if let Some(((keeper, asked), answer)) = self.cache.take().zip(answer) {
            let _ = keeper.try_send((asked, answer));
        }
        self.observers.observe(&Event::Finished { target: &self.target, failure, waited });
        progress.charge
    }
}

impl Drop for CallReporter {
    fn drop(&mut self) {
        let Some(watched) = &self.watched else { return };
        if let Some(charge) = self.tracker.progress().last_charge {
            watched.abandon(charge, self.answer.as_deref().filter(|answer| !answer.is_empty()));
        }
        self.observers.observe(&Event::Abandoned { target: &self.target });
    }
}
