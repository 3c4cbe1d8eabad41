//! Builds the refusal for a call that was not admitted.

use tidegate_policy::{Blocker, BreakerError, Class, Denial, MAX_THROTTLE_SECS, Time};

use crate::Refusal;
use crate::budget_text::{amount_text, budget_text, spender_text};
use crate::config::size_text;
use crate::limiter::AdmissionError;

/// SDKs ignore a longer `Retry-After`, or give up when they see one. A retry that comes too early is queued again.
const MAX_RETRY_AFTER_SECS: f64 = 60.0;
/// A refused call's queue position is saved for its retry. This is long enough for every replica to learn of it.
const MIN_RETRY_AFTER_SECS: f64 = 0.25;
const QUEUE_FULL_RETRY_AFTER_SECS: f64 = 5.0;

pub(crate) fn refusal(admission_error: &AdmissionError, target: &str, max_wait: f64, now: Time) -> Refusal {
    match *admission_error {
        AdmissionError::Refused(ref refusal) => refusal.clone(),
        AdmissionError::Breaker(BreakerError::Open { wait, age, .. }) => {
            let message = format!("{target} has been failing for {age:.0} s, and its breaker is open");
            Refusal::new(Class::CircuitOpen, message).retry_after(wait.max(1.0))
        }
        AdmissionError::Breaker(BreakerError::NoRetryLeft { .. }) => {
            Refusal::new(Class::Overloaded, format!("{target} has had all the retries that it can take"))
        }
        AdmissionError::QueueFull { cap } => {
            let message =
                format!("the queue is full: waiting calls already hold the {} of `max_queue`", size_text(cap));
            Refusal::new(Class::Throttled, message).retry_after(QUEUE_FULL_RETRY_AFTER_SECS)
        }
        AdmissionError::OverBudget { ref budget, left, need } => {
            let (left, needed) = (amount_text(left, budget), amount_text(need, budget));
            // If the call's size is unknown, `need` is only a placeholder of at most one token.
            let needs = if need.tokens > 1.0 { format!(", and this needs {needed}") } else { String::new() };
            let message = format!("{} has {left} left{needs}", budget_text(budget));
            let resets_in = Time(budget.spender.ends as f64).since(now);
            let retry_after = (!need.exceeds(budget.limit)).then_some(resets_in);
            Refusal { retry_after, ..Refusal::new(Class::Budget, message) }
        }
        AdmissionError::BudgetHeld(ref spender) => {
            let message = format!(
                "calls in flight or other replicas hold what is left of the budget for {}",
                spender_text(spender)
            );
            Refusal::new(Class::Deadline, message).retry_after(1.0)
        }
        AdmissionError::Denied(Denial::BeyondTheDay { limit, need, left, wait }) => {
            let resource = limit.resource.name();
            let message =
                format!("this task needs {need:.0} {resource}, and {left:.0} are left of {target}'s limit of {limit}");
            Refusal { retry_after: wait, ..Refusal::new(Class::QuotaExhausted, message) }
        }
        AdmissionError::Denied(Denial::NeverFits { limit, need }) => {
            let resource = limit.resource.name();
            let message = format!(
                "this call counts as about {need:.0} {resource}, so it can never fit {target}'s limit of {limit}; \
                 shorten the prompt or lower the output cap"
            );
            Refusal::new(Class::TooLarge, message)
        }
        AdmissionError::Denied(Denial::KeyRejected) => Refusal::new(Class::Auth, key_rejected_text(target)),
        AdmissionError::Denied(Denial::Parked { wait }) => {
            let until = wait.map_or(String::new(), |wait| format!(", and it comes back in {wait:.0} s"));
            let message = format!("the provider has said that the quota or credit for {target} is used up{until}");
            Refusal { retry_after: wait, ..Refusal::new(Class::QuotaExhausted, message) }
        }
        AdmissionError::Denied(Denial::TooLong { wait, blocker: Blocker::Limit(limit) })
            if wait > MAX_THROTTLE_SECS && limit.period.seconds() > MAX_THROTTLE_SECS =>
        {
            let message = format!("{target}'s limit of {limit} is used up; there is room again in {wait:.0} s");
            Refusal::new(Class::QuotaExhausted, message).not_before(wait)
        }
        AdmissionError::Denied(Denial::TooLong { wait, blocker }) => {
            let retry_in =
                if blocker == Blocker::Pause { wait } else { wait.clamp(MIN_RETRY_AFTER_SECS, MAX_RETRY_AFTER_SECS) };
            let message = format!(
                "{target} is held by {blocker} for longer than the {max_wait} s that this call may wait; \
                 try again in {:.0}s",
                retry_in.ceil().max(1.0)
            );
            Refusal::new(Class::Deadline, message).retry_after(retry_in)
        }
    }
}

pub(crate) fn key_rejected_text(target: &str) -> String {
    format!(
        "the provider rejects the gateway's own key for {target}, not yours; whoever runs the gateway has to replace it or give it access"
    )
}
