//! Step attempt handling shared by Rust and Python: sets up the scope and classifies the error.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tidegate_engine::MAX_NAME_BYTES;
use tidegate_policy::Class;
use tidegate_tasks::chain::sha256;
use tidegate_tasks::{AttemptOutcome, AttemptReport, AttemptSpec, Slot};

use crate::retry_class::RetryClass;
use crate::{Need, Reservation, Scope};

/// The reservations of the runs in memory. Each is released when its run is unloaded.
pub type Reservations = HashMap<Slot, Reservation>;

/// The scope of one step attempt. It labels the attempt's model and tool calls, and tracks their cost and effects.
pub struct Attempt(Scope);

impl Attempt {
    /// Creates the scope for `job`, with the run's id as its task name. An id that is too long is cut, and ends in
    /// `#` and 16 digits of its hash. If the task reserves capacity, the run's first model call makes the reservation.
    pub fn begin(job: &AttemptSpec, slot: Slot, reservations: &mut Reservations) -> Attempt {
        let task = match job.run.len() > MAX_NAME_BYTES {
            true => {
                let prefix = &job.run[..job.run.floor_char_boundary(MAX_NAME_BYTES - 17)];
                format!("{prefix}#{:.16}", sha256(&[&job.run])).into()
            }
            false => job.run.clone(),
        };
        let (agent, profile) = (job.run_options.agent.clone(), job.run_options.profile.clone());
        let scope = Scope { agent, profile, task: Some(task), ..Scope::default() };
        let need = job.need.map(|need| Need { calls: need.calls, tokens: need.tokens });
        let scope = if let Some(need) = need { scope.with_lazy_reservation(need) } else { scope };
        if need.is_some() && !job.may_change_worker {
            reservations.entry(slot).or_insert_with(|| Reservation::from_scope(scope.clone()));
        }
        Attempt(reservations.get(&slot).map_or(scope, Reservation::scope).with_new_attempt())
    }

    /// The scope to run the step in.
    pub fn scope(&self) -> Scope {
        self.0.clone()
    }

    /// Adds the attempt's model call count, cost and side-effect flag to `report`.
    pub fn add_usage_to(&self, report: AttemptReport) -> AttemptReport {
        let Some(attempt) = &self.0.attempt else { return report };
        let (calls, cost) = (*attempt.answered_model_calls.lock(), *attempt.cost_usd.lock());
        AttemptReport { calls, cost, acted: attempt.has_side_effect.load(SeqCst), ..report }
    }
}

impl RetryClass {
    /// Tells an external retry system, such as Temporal, whether a retry can succeed and how long to wait first.
    pub fn retry_advice(self) -> (bool, Option<Duration>) {
        let (may_succeed, wait) = match self.into_outcome(String::new()) {
            AttemptOutcome::Postponed { wait, .. } => (true, Some(wait)),
            AttemptOutcome::Failed { retryable: true, wait, .. } => (true, wait),
            _ => (false, None),
        };
        (may_succeed, wait.and_then(|wait| Duration::try_from_secs_f64(wait).ok()).filter(|wait| !wait.is_zero()))
    }

    /// The outcome of a step attempt that failed with `error`.
    pub fn into_outcome(self, error: String) -> AttemptOutcome {
        let failure = self.failure();
        match (self, failure.class, failure.wait) {
            (RetryClass::Later(wait), ..) | (_, Class::Throttled | Class::QuotaExhausted, Some(wait)) => {
                AttemptOutcome::Postponed { error, wait }
            }
            (_, class, wait) => AttemptOutcome::Failed { error, retryable: class.is_retryable(), wait },
        }
    }
}

impl Scope {
    /// Copies this scope's agent and profile into the options of a new run.
    #[doc(hidden)]
    pub fn apply_to(&self, options: tidegate_tasks::RunOptions) -> tidegate_tasks::RunOptions {
        tidegate_tasks::RunOptions { agent: self.agent.clone(), profile: self.profile.clone(), ..options }
    }
}
