//! One typed event for each decision. Logs, summaries and alerts only listen.

use http::StatusCode;
use tidegate_policy::{Amount, Budget, Class, Limit, Stop, Usage};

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
    /// A route went on from a target, or skipped it.
    PassedOver {
        route: &'a str,
        target: &'a str,
        class: Class,
        why: &'a str,
    },
    ChainExhausted {
        route: &'a str,
        account: &'a str,
    },
    CircuitOpened {
        target: &'a str,
    },
    CircuitClosed {
        target: &'a str,
    },
    GuardTripped {
        stop: &'a Stop,
    },
    /// Tidegate answered the call itself, with `message`.
    Refused {
        target: &'a str,
        class: Class,
        message: &'a str,
    },
    /// The caller has its answer or its error. `failure` is missing for an answer. `cost` is in US dollars.
    Finished {
        target: &'a str,
        failure: Option<Class>,
        usage: Option<Usage>,
        cost: Option<f64>,
        waited: f64,
    },
    /// The caller left first.
    Abandoned {
        target: &'a str,
    },
    /// A repeat under an idempotency key got the first result.
    Replayed,
    LimitLearned {
        target: &'a str,
        limit: Limit,
    },
    /// This and the next two are told at every settlement for as long as they hold.
    QuotaLow {
        target: &'a str,
        limit: Limit,
        left: f64,
    },
    BudgetLow {
        budget: &'a Budget,
        spent: Amount,
    },
    /// Calls have been waiting for a minute limit for `seconds` on end.
    Saturated {
        target: &'a str,
        seconds: f64,
    },
    BudgetSpent {
        budget: &'a Budget,
    },
    StoreDown {
        cause: &'a str,
    },
    StoreBack,
    /// The store has come back without its data.
    StoreEmptied {
        epoch: u64,
    },
    /// Part of another replica's journal never arrived.
    EntriesMissed,
    /// Something that a person should know. It is told once in the whole fleet.
    Alert {
        kind: &'a str,
        text: &'a str,
    },
    WebhookFailed {
        cause: &'a str,
        given_up: bool,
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
