//! One typed event for each decision. Logs and summaries only listen.

use http::StatusCode;
use tidegate_policy::{Class, Limit, Usage};

/// `target` is `provider/model`. No event holds a key or a prompt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event<'a> {
    Queued {
        target: &'a str,
    },
    Sent {
        target: &'a str,
        attempt: u32,
    },
    /// `status` is missing if the provider never answered; `cause` then says why.
    AttemptFailed {
        target: &'a str,
        attempt: u32,
        class: Class,
        status: Option<StatusCode>,
        cause: &'a str,
    },
    Retrying {
        target: &'a str,
        delay: f64,
    },
    /// Tidegate answered the call itself, with `message`.
    Refused {
        target: &'a str,
        class: Class,
        message: &'a str,
    },
    /// The caller has its answer or its error. `failure` is missing for an answer.
    Finished {
        target: &'a str,
        failure: Option<Class>,
        usage: Option<Usage>,
        waited: f64,
    },
    /// The caller left first.
    Abandoned {
        target: &'a str,
    },
    LimitLearned {
        target: &'a str,
        limit: Limit,
    },
    StoreFailed {
        cause: &'a str,
    },
}

/// Called on the path of the request, so it must not block.
pub trait Observer: Send + Sync {
    fn observe(&self, event: &Event);
}

impl<F: Fn(&Event) + Send + Sync> Observer for F {
    fn observe(&self, event: &Event) {
        self(event);
    }
}
