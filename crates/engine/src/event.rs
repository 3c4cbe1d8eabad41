//! The events that the engine emits, one per decision. Logs, summaries and alerts are built from them.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use tidegate_policy::{Amount, Blocker, Budget, Charge, Charges, Class, Limit, PoolId, Stop};
use tidegate_wire::Api;

use crate::config::Provider;

use crate::Problem;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AuthFailure {
    /// The provider rejected the API key in the configuration, or a new token.
    ConfiguredKey,
    /// The provider answered that key with a 403, which may concern only one request or model.
    Forbidden,
    CallersKey,
    /// A cloud refused to give a token.
    SignIn,
}

/// `target` is `provider/model`. No event holds an API key, a Tidegate key or a prompt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event<'a> {
    /// The call joined a pool's queue. `blocker` is what the first call in that queue waits for.
    Queued {
        target: &'a str,
        pool: PoolId,
        blocker: Option<Blocker>,
    },
    /// The call waits for a guard, a budget, a breaker or the scheduler, not in a pool's queue.
    Held {
        why: &'a str,
    },
    Sent {
        target: &'a str,
        attempt: u32,
    },
    /// The attempt was taken back from the server's queue, and will be sent again.
    Withdrawn {
        target: &'a str,
    },
    /// `status` is `None` if the provider never answered. `cause` never contains text from the provider's reply.
    AttemptFailed {
        target: &'a str,
        attempt: u32,
        class: Class,
        status: Option<StatusCode>,
        cause: &'a str,
    },
    /// A credential for the target was refused, and no new token is at hand.
    AuthFailed {
        target: &'a str,
        kind: AuthFailure,
    },
    /// The call will be tried again after `delay` seconds.
    Retrying {
        target: &'a str,
        delay: f64,
    },
    /// A route skipped a target, or fell back from it.
    PassedOver {
        route: &'a str,
        target: &'a str,
        class: Class,
        why: &'a str,
    },
    /// Every target of a route failed. `account` is a summary, in words, of what happened at each target.
    ChainExhausted {
        route: &'a str,
        summary: &'a str,
    },
    /// The target has failed so often that its breaker holds calls back.
    CircuitOpened {
        target: &'a str,
    },
    CircuitClosed {
        target: &'a str,
    },
    /// The target accepts calls but answers none.
    Stalled {
        target: &'a str,
    },
    StallEnded {
        target: &'a str,
    },
    /// A guard found that a caller is looping, failing or overspending.
    GuardTripped {
        stop: &'a Stop,
    },
    /// Tidegate refused the call with `message`.
    Refused {
        target: &'a str,
        class: Class,
        message: &'a str,
    },
    /// The cost of an attempt, successful or not. A job or a WebSocket is charged after its call has finished.
    Charged {
        target: &'a str,
        charge: Charge,
    },
    /// The model has no known price, so a dollar budget was charged at these prices per million tokens.
    PriceUnknown {
        target: &'a str,
        input: f64,
        output: f64,
    },
    /// The caller got its answer or its error. `failure` is `None` for an answer. `waited` is in seconds.
    Finished {
        target: &'a str,
        failure: Option<Class>,
        waited: f64,
    },
    /// The caller disconnected before the call finished.
    Abandoned {
        target: &'a str,
    },
    /// No target could answer, so the reply came from the cache.
    Cached,
    /// A repeated request with an idempotency key got the stored result.
    Replayed,
    LimitLearned {
        target: &'a str,
        limit: Limit,
    },
    /// Less than a tenth of a daily limit is left. Repeats each time a call ends, while that is true.
    QuotaLow {
        target: &'a str,
        limit: Limit,
        left: f64,
    },
    /// Less than a tenth of a budget is left. Repeats each time a call ends, while that is true.
    BudgetLow {
        budget: &'a Budget,
        spent: Amount,
    },
    /// Calls have been queueing at a per-minute limit for `seconds` without a break. Repeats each time a call ends.
    Saturated {
        target: &'a str,
        seconds: f64,
    },
    /// A call was refused by a budget that is over 90% used.
    BudgetSpent {
        budget: &'a Budget,
    },
    /// The store is unreachable, so this replica uses only its share of each limit.
    StoreDown {
        cause: &'a str,
    },
    StoreBack,
    /// The store is reachable, but has lost data. `epoch` is an id that changes with each such loss.
    StoreEmptied {
        epoch: u64,
    },
    /// The store answers, but is full, evicts keys or denies a command. This is repeated for as long as it lasts.
    StoreDegraded {
        problem: Problem,
        cause: &'a str,
    },
    /// Some entries that an earlier release left in the store could not be read.
    EntriesMissed,
    /// Something that an operator should know. Only one replica in the fleet emits each alert.
    Alert {
        kind: &'a str,
        text: &'a str,
    },
    /// An alert was not delivered. Unless `given_up` is set, it will be sent again.
    WebhookFailed {
        cause: &'a str,
        given_up: bool,
    },
}

/// Receives events. It is called on the request path, so it must not block.
pub trait Observer: Send + Sync {
    fn observe(&self, event: &Event);
}

impl<F: Fn(&Event) + Send + Sync> Observer for F {
    fn observe(&self, event: &Event) {
        self(event);
    }
}

/// What a `CallObserver` is told about a call when it begins.
pub struct CallInfo<'a> {
    /// The name of the Tidegate key.
    pub key: Option<&'a str>,
    pub team: Option<&'a str>,
    pub agent: Option<&'a str>,
    pub task: Option<&'a str>,
    pub profile: &'a str,
    /// `None` for a pass-through request.
    pub api: Option<Api>,
    /// The model name as the caller wrote it.
    pub model: &'a str,
    pub output_cap: Option<f64>,
    pub body: &'a Bytes,
}

/// Observes one call. Add it to the request's extensions as an `Arc<dyn CallObserver>` to receive that call's events.
pub trait CallObserver: Observer {
    fn begin(&self, info: &CallInfo);

    /// Sets the target that the following events refer to.
    fn set_target(&self, target: &Arc<str>, pool: Option<PoolId>, provider: &Provider);

    /// Gives the provider's own words for the failure that is reported next, without any that quote the request.
    fn set_provider_message(&self, message: String);

    /// Tells what an attempt counts against a pool's limits: an estimate when it is sent, and later a correction.
    fn count_against(&self, pool: PoolId, charges: &Charges);

    /// Ends a call that was refused before it had a target.
    fn end_with_refusal(&self, class: Class, message: &str) {
        self.observe(&Event::Refused { target: "", class, message });
        self.observe(&Event::Finished { target: "", failure: Some(class), waited: 0.0 });
    }
}

/// Sends one call's events to the engine's observer and to the call's own.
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
