//! Tells the observer how a call ended, exactly once.

use std::sync::Arc;

use http::StatusCode;
use tidegate_policy::{Class, Usage};

use super::setback::Setback;
use crate::{Event, Observer};

pub(super) struct Record {
    observer: Arc<dyn Observer>,
    pub target: Arc<str>,
    open: bool,
}

impl Record {
    pub fn new(observer: &Arc<dyn Observer>, target: &Arc<str>) -> Record {
        Record { observer: observer.clone(), target: target.clone(), open: true }
    }

    pub fn attempt_failed(&self, attempt: u32, setback: &Setback) {
        let status: Option<StatusCode> = setback.provider_reply().map(|reply| reply.status());
        let (target, class) = (&*self.target, setback.failure.class);
        // A provider's other messages can quote the prompt.
        let about_account = matches!(class, Class::QuotaExhausted | Class::Throttled | Class::Overloaded);
        let cause = if status.is_none() || about_account { &setback.cause } else { "" };
        self.observer.observe(&Event::AttemptFailed { target, attempt, class, status, cause });
    }

    pub fn finish(mut self, failure: Option<Class>, usage: Option<Usage>, cost: Option<f64>, waited: f64) {
        self.open = false;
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
