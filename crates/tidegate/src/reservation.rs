//! Reservations: checks a task's expected usage up front, then sets that capacity aside.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use tidegate_engine::ForecastRequest;

use crate::bound::Bound;
use crate::hub::HubState;
use crate::reserved::{Holders, Reserved};
use crate::{Backend, Error, Scope, runtime};

/// A task's expected usage of one backend. An unset field is estimated from the task's first call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Need {
    /// How many calls it makes.
    pub calls: Option<u64>,
    /// How many tokens they take, input and output together.
    pub tokens: Option<u64>,
}

/// Capacity reserved for a task. Dropping it releases what is unused.
#[must_use = "calls draw on a reservation only inside its scope"]
pub struct Reservation {
    scope: Scope,
}

impl Need {
    fn header(self) -> Result<HeaderValue, Error> {
        let parts = [("calls", self.calls), ("tokens", self.tokens)].into_iter();
        let parts: Vec<_> = parts.filter_map(|(name, count)| Some((name, count?))).collect();
        if let Some((name, _)) = parts.iter().find(|(_, count)| *count == 0) {
            return Err(Error::invalid(*name, "must be above zero"));
        }
        let text = parts.iter().map(|(name, count)| format!("{name}={count}")).collect::<Vec<_>>().join(", ");
        let header = HeaderValue::try_from(text).ok().filter(|header| !header.is_empty());
        header.ok_or_else(|| Error::invalid("calls", "give `calls`, `tokens` or both"))
    }
}

impl Backend {
    /// Reserves capacity for a task. Fails immediately if a budget or the daily quota cannot cover `need`, or if the
    /// task could not start within its maximum wait. Otherwise the task's first call waits until all of `need` is
    /// available, and its later calls go ahead of other work.
    pub async fn reserve(&self, need: Need) -> Result<Reservation, Error> {
        let header = need.header()?;
        let mut scope = Scope::current();
        scope.task.get_or_insert_with(|| format!("task-{:016x}", fastrand::u64(..)).into());
        let (hub_state, bound) = self.bind()?;
        hub_state.profile(scope.profile_name(), None, None)?;
        let engine = hub_state.run(async |engine| Ok(engine)).await?;
        let engine = bound.engine(&engine).clone();
        let model = &bound.model;
        let forecast_request =
            ForecastRequest { dialect: Some(bound.plan.to.dialect()), model, calls: need.calls, tokens: need.tokens };
        let forecast = engine.forecast(bound.head(scope.headers(), false), &forecast_request);
        if let Some(refusal) = forecast.map_or_else(Some, |forecast| forecast.refusal) {
            return Err(Error::from_refusal(refusal, 0));
        }
        Ok(Reservation::from_scope(scope.with_reservation(
            header,
            Some((bound.clone(), hub_state)),
            vec![(bound, engine)],
        )))
    }
}

impl Scope {
    fn with_reservation(
        mut self,
        need: HeaderValue,
        bound: Option<(Arc<Bound>, Arc<HubState>)>,
        held_at: Holders,
    ) -> Scope {
        let (generation, declared, outer) = (runtime::generation(), AtomicBool::new(false), self.reserved.take());
        Scope {
            reserved: Some(Arc::new(Reserved {
                need,
                bound,
                generation,
                declared,
                outer,
                held_at: Mutex::new(held_at),
            })),
            ..self
        }
    }

    /// Adds a reservation that the scope's first call declares, whichever model it goes to.
    pub(crate) fn with_need(self, need: Need) -> Scope {
        need.header().into_iter().fold(self, |scope, header| scope.with_reservation(header, None, Vec::new()))
    }
}

impl Reservation {
    /// Returns a guard that releases the innermost reservation of `scope` on drop.
    pub(crate) fn from_scope(scope: Scope) -> Reservation {
        Reservation { scope }
    }

    /// Runs `task` in the reservation's scope, then releases what it did not use.
    pub async fn run<F: Future>(self, task: F) -> F::Output {
        self.scope().run(task).await
    }

    /// The scope in which calls use this reservation.
    pub fn scope(&self) -> Scope {
        self.scope.clone()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Some(reserved) = &self.scope.reserved else { return };
        reserved.mark_declared();
        let mut ended = std::mem::take(&mut *reserved.held_at.lock());
        match (&reserved.outer, &self.scope.task) {
            (Some(outer), _) => outer.held_at.lock().append(&mut ended),
            (None, Some(task)) if reserved.generation == runtime::generation() => {
                ended
                    .iter()
                    .for_each(|(bound, engine)| drop(engine.release(&bound.head(self.scope.headers(), false), task)));
            }
            _ => {}
        }
    }
}

impl Scope {
    /// The header that declares a reservation, for a call that goes to a gateway through another client.
    #[doc(hidden)]
    pub fn need(&self) -> Option<(HeaderName, HeaderValue)> {
        Reserved::undeclared(self.reserved.as_deref(), None).map(Reserved::header)
    }

    /// Records that a call with the header from `need` succeeded, so later calls omit it.
    #[doc(hidden)]
    pub fn note_reserved(&self) {
        Reserved::undeclared(self.reserved.as_deref(), None).inspect(|reserved| reserved.mark_declared());
    }
}
