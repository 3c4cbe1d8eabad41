//! The context that a call inherits: its agent, task and profile, its reservations, and the enclosing retry layers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use tidegate_engine::MAX_NAME_BYTES;

use crate::Error;
use crate::reservation_state::ReservationState;
use crate::resolved::ResolvedBackend;

tokio::task_local! {
    static CURRENT: Scope;
}

/// Sets the agent, task and profile of the calls made inside [`run`](Scope::run).
///
/// A spawned Tokio task does not inherit the scope. Pass it on with `tokio::spawn(Scope::current().run(work))`.
///
/// ```
/// use tidegate::Scope;
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let scope = Scope::current().agent("planner")?.task("order-17")?;
/// let headers: http::HeaderMap = scope.run(async { Scope::current().headers().collect() }).await;
/// assert_eq!(headers["x-tidegate-agent"], "planner");
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Scope {
    pub(crate) agent: Option<Arc<str>>,
    pub(crate) task: Option<Arc<str>>,
    pub(crate) profile: Option<Arc<str>>,
    /// The innermost of the task's reservations.
    pub(crate) reservation: Option<Arc<ReservationState>>,
    pub(crate) attempt: Option<Arc<NodeAttempt>>,
}

/// One attempt of a node (a function run by `with_retry`). Tracks its usage, and anything that makes a retry unsafe.
#[derive(Default)]
pub(crate) struct NodeAttempt {
    outer: Option<Arc<NodeAttempt>>,
    /// A side effect has started that a retry of the node would repeat, since it has no stable idempotency key.
    pub has_side_effect: AtomicBool,
    /// The node is being retried, so work left over from this attempt must not start a side effect.
    pub superseded: AtomicBool,
    /// How many inner calls, tools and nodes are in the middle of their own retries.
    pub retrying_count: AtomicI32,
    pub answered_model_calls: Mutex<u32>,
    pub cost_usd: Mutex<Option<f64>>,
}

pub(crate) fn checked_name(field: &str, name: &str) -> Result<Arc<str>, Error> {
    match name.trim() {
        "" => Err(Error::invalid(field, "must not be empty")),
        name if name.len() > MAX_NAME_BYTES => {
            Err(Error::invalid(field, format!("must have at most {MAX_NAME_BYTES} bytes")))
        }
        name if name.contains(char::is_control) => Err(Error::invalid(field, "must not hold a control character")),
        name => Ok(name.into()),
    }
}

impl Scope {
    /// The scope that the caller is in, or an empty one.
    pub fn current() -> Scope {
        CURRENT.try_with(Scope::clone).unwrap_or_default()
    }

    /// Sets the calling agent. Agents share a rate limit fairly, and each has its own budgets and guards.
    pub fn agent(self, name: &str) -> Result<Scope, Error> {
        Ok(Scope { agent: Some(checked_name("agent", name)?), ..self })
    }

    /// Sets the task: the unit of work that the calls belong to.
    pub fn task(self, name: &str) -> Result<Scope, Error> {
        let task = Some(checked_name("task", name)?);
        Ok(Scope { reservation: self.reservation.filter(|_| task == self.task), task, ..self })
    }

    /// Sets the profile: `interactive`, `standard`, `batch` or a configured one.
    pub fn profile(self, name: &str) -> Result<Scope, Error> {
        Ok(Scope { profile: Some(checked_name("profile", name)?), ..self })
    }

    /// Runs `work` in this scope.
    pub fn run<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// Calls the synchronous function `work` in this scope.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self, work)
    }

    /// The agent, task and profile as headers, for calling a gateway with another HTTP client.
    pub fn headers(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        let names =
            [("x-tidegate-agent", &self.agent), ("x-tidegate-task", &self.task), ("x-tidegate-profile", &self.profile)];
        names.into_iter().filter_map(|(header, name)| {
            Some((HeaderName::from_static(header), HeaderValue::from_bytes(name.as_ref()?.as_bytes()).ok()?))
        })
    }

    /// The header that asks for the scope's reservation, for calling a gateway with another HTTP client.
    #[doc(hidden)]
    pub fn reservation_header(&self) -> Option<(HeaderName, HeaderValue)> {
        self.unsent_reservation(None).map(ReservationState::header)
    }

    /// Records that a call with the `reservation_header` succeeded, so later calls omit the header.
    #[doc(hidden)]
    pub fn mark_reservation_declared(&self) {
        self.unsent_reservation(None).inspect(|reservation| reservation.stop_sending_header());
    }

    /// The innermost reservation whose header has yet to be sent. If `backend` is given, skips those for other quotas.
    pub(crate) fn unsent_reservation(&self, backend: Option<&ResolvedBackend>) -> Option<&ReservationState> {
        std::iter::successors(self.reservation.as_deref(), |reservation| reservation.outer.as_deref())
            .find(|reservation| reservation.should_send_header(backend))
    }

    pub(crate) fn profile_name(&self) -> &str {
        self.profile.as_deref().unwrap_or("standard")
    }

    pub(crate) fn with_new_attempt(&self) -> Scope {
        let attempt = NodeAttempt { outer: self.attempt.clone(), ..NodeAttempt::default() };
        Scope { attempt: Some(Arc::new(attempt)), ..self.clone() }
    }

    fn enclosing_attempts(&self) -> impl Iterator<Item = &NodeAttempt> {
        std::iter::successors(self.attempt.as_deref(), |attempt| attempt.outer.as_deref())
    }

    pub(crate) fn record_side_effect(&self) {
        self.enclosing_attempts().for_each(|attempt| attempt.has_side_effect.store(true, SeqCst));
    }

    pub(crate) fn record_reply(&self) {
        self.enclosing_attempts().for_each(|attempt| *attempt.answered_model_calls.lock() += 1);
    }

    pub(crate) fn record_cost(&self, usd: f64) {
        self.enclosing_attempts().for_each(|attempt| *attempt.cost_usd.lock().get_or_insert_default() += usd);
    }

    pub(crate) fn is_superseded(&self) -> bool {
        self.enclosing_attempts().any(|attempt| attempt.superseded.load(SeqCst))
    }

    /// Sets an inner retry layer's own `is_retrying` flag, and keeps each enclosing `retrying_count` in step with it.
    pub(crate) fn set_retrying(&self, is_retrying: &mut bool, value: bool) {
        if std::mem::replace(is_retrying, value) != value {
            self.add_to_retrying_count(if value { 1 } else { -1 });
        }
    }

    pub(crate) fn add_to_retrying_count(&self, change: i32) {
        self.enclosing_attempts().for_each(|attempt| _ = attempt.retrying_count.fetch_add(change, SeqCst));
    }
}
