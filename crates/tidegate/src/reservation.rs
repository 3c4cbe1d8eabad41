//! Reservations: checks a task's expected usage up front, then sets that capacity aside.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use http::HeaderValue;
use parking_lot::Mutex;
use tidegate_engine::{Engine, ForecastRequest};

use crate::hub::HubState;
use crate::reservation_state::ReservationState;
use crate::resolved::ResolvedBackend;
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
        let mut parts = Vec::new();
        for (name, count) in [("calls", self.calls), ("tokens", self.tokens)] {
            if count == Some(0) {
                return Err(Error::invalid(name, "must be above zero"));
            }
            parts.extend(count.map(|count| format!("{name}={count}")));
        }
        let header = HeaderValue::try_from(parts.join(", ")).ok().filter(|header| !header.is_empty());
        header.ok_or_else(|| Error::invalid("calls", "give `calls`, `tokens` or both"))
    }
}

impl Backend {
    /// Reserves capacity for a task. Fails immediately if a budget or the daily quota cannot cover `need`, or if the
    /// task could not start within the profile's `max_wait`. Otherwise its first call waits until all of `need` is
    /// available, and its later calls go ahead of other work.
    ///
    /// ```
    /// use tidegate::{Message, Need};
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let url = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/doctest_provider.rs"));
    /// # let llm = tidegate::OpenAIBackend::builder("gpt-5.4-mini").base_url(url).api_key("sk-example").build()?;
    /// let reservation = llm.reserve(Need { calls: Some(4), tokens: Some(20_000) }).await?;
    /// let reply = reservation.run(llm.complete([Message::user("Hello")])).await?;
    /// assert_eq!(reply.text, "Hi");
    /// # Ok(()) }
    /// ```
    pub async fn reserve(&self, need: Need) -> Result<Reservation, Error> {
        let header = need.header()?;
        let mut scope = Scope::current();
        scope.task.get_or_insert_with(|| format!("task-{:016x}", fastrand::u64(..)).into());
        let (hub_state, resolved) = self.resolve()?;
        hub_state.profile(scope.profile_name(), None, None)?;
        let refreshed = async |engine: Arc<Engine>| {
            engine.refresh().await;
            Ok(engine)
        };
        let engine = hub_state.run(refreshed).await?;
        let engine = resolved.engine(&engine).clone();
        let dialect = Some(resolved.translation.to.dialect());
        let forecast_request =
            ForecastRequest { dialect, model: &resolved.model, calls: need.calls, tokens: need.tokens };
        let forecast = engine.forecast(resolved.head(scope.headers(), false), &forecast_request);
        if let Some(refusal) = forecast.map_or_else(Some, |forecast| forecast.refusal) {
            return Err(Error::from_refusal(refusal, 0));
        }
        let target = Some((resolved.clone(), hub_state));
        Ok(Reservation { scope: scope.with_reservation(header, target, vec![(resolved, engine)]) })
    }
}

impl Scope {
    fn with_reservation(
        self,
        need_header: HeaderValue,
        target: Option<(Arc<ResolvedBackend>, Arc<HubState>)>,
        backends: Vec<(Arc<ResolvedBackend>, Arc<Engine>)>,
    ) -> Scope {
        let reservation = ReservationState {
            need_header,
            target,
            fork_count: runtime::fork_count(),
            is_header_done: AtomicBool::new(false),
            outer: self.reservation,
            backends: Mutex::new(backends),
        };
        Scope { reservation: Some(Arc::new(reservation)), ..self }
    }

    /// Adds a reservation that is made by the scope's first call, for whichever model that call uses.
    pub(crate) fn with_lazy_reservation(self, need: Need) -> Scope {
        let Ok(header) = need.header() else { return self };
        self.with_reservation(header, None, Vec::new())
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
        let Some(reservation) = &self.scope.reservation else { return };
        reservation.stop_sending_header();
        let mut backends = std::mem::take(&mut *reservation.backends.lock());
        if let Some(outer) = &reservation.outer {
            outer.backends.lock().append(&mut backends);
        } else if let Some(task) = &self.scope.task
            && reservation.fork_count == runtime::fork_count()
        {
            for (resolved, engine) in &backends {
                let _ = engine.release(&resolved.head(self.scope.headers(), false), task);
            }
        }
    }
}
