//! What surrounds one attempt at a step, in either language: its scope, and what is made of its error.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;

use tidegate_engine::LONGEST_NAME;
use tidegate_policy::Class;
use tidegate_tasks::chain::sha256;
use tidegate_tasks::embedded::Slot;
use tidegate_tasks::{Ending, Job, Report};

use crate::trouble::Trouble;
use crate::{Need, Reservation, Scope};

/// The reservations of the runs in memory. Each is given back when its run's code is dropped.
pub type Reservations = HashMap<Slot, Reservation>;

/// Names an attempt's model calls and tools, and hears what they did.
pub struct Attempt(Scope);

impl Attempt {
    /// The run's need is reserved by its first model call.
    pub fn begin(job: &Job, slot: Slot, reservations: &mut Reservations) -> Attempt {
        let task = match job.run.len() > LONGEST_NAME {
            true => {
                format!("{}#{:.16}", &job.run[..job.run.floor_char_boundary(LONGEST_NAME - 17)], sha256(&[&job.run]))
                    .into()
            }
            false => job.run.clone(),
        };
        let (agent, profile) = (job.origin.agent.clone(), job.origin.profile.clone());
        let scope = Scope { agent, profile, task: Some(task), ..Scope::default() };
        if let Some(need) = job.need.filter(|_| !reservations.contains_key(&slot)) {
            let reservation =
                Reservation::with_first_model(Need { calls: need.calls, tokens: need.tokens }, scope.clone());
            reservations.extend(reservation.map(|reservation| (slot, reservation)));
        }
        Attempt(reservations.get(&slot).map_or(scope, Reservation::scope).with_new_run())
    }

    /// The scope to run the step in.
    pub fn scope(&self) -> Scope {
        self.0.clone()
    }

    /// What its run is told.
    pub fn report(&self, ending: Ending) -> Report {
        let Some(run) = &self.0.run else { return ending.into() };
        let (calls, cost) = *run.spent.lock();
        Report { ending, calls, cost, acted: run.acted.load(SeqCst) }
    }
}

impl Trouble {
    /// For a step that failed with `error`.
    pub fn ending(self, error: String) -> Ending {
        let failure = self.failure();
        match (self, failure.class, failure.wait) {
            (Trouble::Later(wait), ..) | (_, Class::Throttled | Class::QuotaExhausted, Some(wait)) => {
                Ending::Postponed { error, wait }
            }
            (_, class, wait) => Ending::Failed { error, retryable: class.is_retryable(), wait },
        }
    }
}

impl Scope {
    /// Gives a run that is started in this scope its agent and its profile.
    #[doc(hidden)]
    pub fn stamp(&self, origin: tidegate_tasks::Origin) -> tidegate_tasks::Origin {
        tidegate_tasks::Origin { agent: self.agent.clone(), profile: self.profile.clone(), ..origin }
    }
}
