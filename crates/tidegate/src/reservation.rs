//! Reservations: checks a task's expected usage up front, then sets that capacity aside.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use tidegate_engine::ForecastRequest;

use crate::bound::ResolvedBackend;
use crate::hub::HubState;
use crate::reserved::{ReservationState, ReservedBackends};
use crate::{Backend, Error, Scope, runtime};

/// A task's expected usage of one backend. An unset field is estimated from the task's first call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Need {
    /// How many calls the task makes.
    pub calls: Option<u64>,
    /// How many tokens those calls use, input and output together.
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
        let (hub_state, resolved) = self.resolve()?;
        hub_state.profile(scope.profile_name(), None, None)?;
        let engine = hub_state.run(async |engine| Ok(engine)).await?;
        let engine = resolved.engine(&engine).clone();
        let model = &resolved.model;
        let forecast_request = ForecastRequest {
            dialect: Some(resolved.translation.to.dialect()),
            model,
            calls: need.calls,
            tokens: need.tokens,
        };
        let forecast = engine.forecast(resolved.head(scope.headers(), false), &forecast_request);
        if let Some(refusal) = forecast.map_or_else(Some, |forecast| forecast.refusal) {
            return Err(Error::from_refusal(refusal, 0));
        }
        Ok(Reservation::from_scope(scope.with_reservation(
            header,
            Some((resolved.clone(), hub_state)),
            vec![(resolved, engine)],
        )))
    }
}

impl Scope {
    fn with_reservation(
        mut self,
        need: HeaderValue,
        resolved: Option<(Arc<ResolvedBackend>, Arc<HubState>)>,
        backends: ReservedBackends,
    ) -> Scope {
        let (generation, declared, outer) = (runtime::generation(), AtomicBool::new(false), self.reserved.take());
        Scope {
            reserved: Some(Arc::new(ReservationState {
                need,
                resolved,
                generation,
                declared,
                outer,
                backends: Mutex::new(backends),
            })),
            ..self
        }
    }

    /// Adds a reservation that is made by the scope's first call, for whichever model that call uses.
    pub(crate) fn with_lazy_reservation(self, need: Need) -> Scope {
        need.header().into_iter().fold(self, |scope, header| scope.with_reservation(header, None, Vec::new()))
    }
}

impl Reservation {
    /// Returns a guard that releases the innermost reservation of `scope` on drop.
    pub(crate) fn from_scope(scope: Scope) -> Reservation {
        Reservation { scope }
    }

    /// Runs `task` in the reservation's scope, then releases the unused capacity.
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
        let mut backends = std::mem::take(&mut *reserved.backends.lock());
        match (&reserved.outer, &self.scope.task) {
            (Some(outer), _) => outer.backends.lock().append(&mut backends),
            (None, Some(task)) if reserved.generation == runtime::generation() => {
                backends.iter().for_each(|(resolved, engine)| {
                    drop(engine.release(&resolved.head(self.scope.headers(), false), task))
                });
            }
            _ => {}
        }
    }
}

impl Scope {
    /// The header that declares a reservation, for a call that goes to a gateway through another client.
    #[doc(hidden)]
    pub fn need(&self) -> Option<(HeaderName, HeaderValue)> {
        ReservationState::undeclared(self.reserved.as_deref(), None).map(ReservationState::header)
    }

    /// Records that a call with the header from `need` succeeded, so later calls omit the header.
    #[doc(hidden)]
    pub fn mark_reservation_declared(&self) {
        ReservationState::undeclared(self.reserved.as_deref(), None).inspect(|reserved| reserved.mark_declared());
    }
}
