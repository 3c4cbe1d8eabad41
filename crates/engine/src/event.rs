//! One typed event for each decision. Logs, summaries and alerts only listen.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use tidegate_policy::{Amount, Blocker, Budget, Charge, Class, Limit, PoolId, Stop};
use tidegate_wire::Api;

use crate::config::Provider;

/// `target` is `provider/model`. No event holds a key or a prompt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event<'a> {
    /// `blocker` is what the front of the queue waits for.
    Queued {
        target: &'a str,
        blocker: Option<Blocker>,
    },
    /// The call waits outside the queue: at a guard, a budget or a breaker.
    Held {
        why: &'a str,
    },
    Sent {
        target: &'a str,
        attempt: u32,
    },
    /// `status` is missing if the provider never answered. `cause` is never in the provider's words.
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
    /// The target takes calls and answers none.
    Stalled {
        target: &'a str,
    },
    StallEnded {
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
    /// An attempt has cost this, whatever came of it. A job or a WebSocket is charged after its call has finished.
    Charged {
        target: &'a str,
        charge: Charge,
    },
    /// A dollar budget has been charged at these prices for a million tokens, for want of the model's own.
    PriceUnknown {
        target: &'a str,
        input: f64,
        output: f64,
    },
    /// The caller has its answer or its error. `failure` is missing for an answer.
    Finished {
        target: &'a str,
        failure: Option<Class>,
        waited: f64,
    },
    /// The caller left first.
    Abandoned {
        target: &'a str,
    },
    /// No target could answer, and the cache has.
    Cached,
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

/// What a call is, once its body has been read.
pub struct CallInfo<'a> {
    /// The name of the Tidegate key.
    pub key: Option<&'a str>,
    pub agent: Option<&'a str>,
    pub task: Option<&'a str>,
    pub profile: &'a str,
    /// Missing for a request that is only passed through.
    pub api: Option<Api>,
    /// As the caller wrote it.
    pub model: &'a str,
    pub output_cap: Option<f64>,
    pub body: &'a Bytes,
}

/// Follows one call. Put among its request's extensions as an `Arc<dyn Witness>`, it hears that call's events.
pub trait CallObserver: Observer {
    fn begin(&self, opening: &CallInfo);

    /// The events from here on are about this target.
    fn aim(&self, target: &Arc<str>, pool: Option<PoolId>, provider: &Provider);
}

/// Whoever hears of one call.
#[derive(Clone)]
pub(crate) struct Observers {
    pub observer: Arc<dyn Observer>,
    pub call_observer: Option<Arc<dyn CallObserver>>,
}

impl Observer for Observers {
    fn observe(&self, event: &Event) {
        self.observer.observe(event);
        if let Some(call_observer) = &self.call_observer {
            call_observer.observe(event);
        }
    }
}
