//! Writes the engine's events as `tracing` events.

use tracing::{info, warn};

use crate::Event;

/// Logs failures, refusals, alerts and recoveries. A call that succeeds is not logged.
pub fn write(event: &Event) {
    match *event {
        Event::AttemptFailed { target, attempt, class, status, cause } => {
            let (class, status) = (class.name(), status.map(|status| status.as_u16()));
            warn!(model = %target, attempt, %class, status, cause = Some(cause).filter(|cause| !cause.is_empty()), "attempt failed");
        }
        Event::Refused { target, class, message } => {
            warn!(model = Some(target).filter(|target| !target.is_empty()), class = %class.name(), cause = message, "refused");
        }
        Event::LimitLearned { target, limit } => info!(model = %target, "learned a limit of {limit}"),
        Event::Withdrawn { target } => info!(model = %target, "took a batch call back from the server's queue"),
        Event::Alert { kind, text } => warn!(%kind, text, "alert"),
        Event::PassedOver { route, target, class, why } => {
            info!(%route, model = target, class = %class.name(), why, "passed over")
        }
        Event::CircuitClosed { target } | Event::StallEnded { target } => info!(model = %target, "recovered"),
        Event::StoreBack => info!("the store is back"),
        Event::WebhookFailed { cause, given_up } => warn!(cause, given_up, "the webhook did not take an alert"),
        _ => {}
    }
}
