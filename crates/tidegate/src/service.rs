//! Named rate limits, circuit breakers and retry policies for tools and other APIs.

use std::sync::Arc;
use std::time::Duration;

use tidegate_engine::{Refusal, ServiceRules, ToolCall, ToolError};
use tidegate_policy::{BreakerRules, Class, ConfiguredLimits, Limit, Period, Refill, Resource, RetryPolicy, Source};

use crate::hub::{FOREVER, HubState};
use crate::retry_class::RetryClass;
use crate::scope::checked_name;
use crate::{Error, Hub, Scope};

/// A tool's side effects, which determine whether it is safe to retry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The tool only reads, so it is retried.
    None,
    /// The tool is safe to repeat because it sends [`Attempt::idempotency_key`] to its API. That key is generated for
    /// each call, so the service retries the tool, but an enclosing [`with_retry`](crate::with_retry) does not.
    Idempotent,
    /// Like `Idempotent`, with an idempotency key that you supply, so an enclosing `with_retry` may retry too.
    Keyed(String),
    /// The tool is unsafe to repeat. It is not retried, and an enclosing `with_retry` does not retry either.
    AtMostOnce,
}

/// One attempt at a tool call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attempt {
    /// The attempt number, starting at 1.
    pub number: u32,
    /// The key to send to the API. It is the same for every attempt of one call.
    pub idempotency_key: String,
}

/// An API that tools call. Services with the same name share rate limits and a circuit breaker, across processes too if
/// their hub has a store. Cloning it is cheap.
///
/// ```
/// use tidegate::{Attempt, Effect, Service};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let search = Service::builder("search").rpm(600).concurrency(4).build()?;
/// let flaky_tool = |attempt: Attempt| async move {
///     anyhow::ensure!(attempt.number > 1, "the connection was reset");
///     Ok(attempt.number)
/// };
/// assert_eq!(search.call(Effect::None, flaky_tool).await?, 2);
/// // A tool that is unsafe to repeat gets only one attempt.
/// assert!(search.call(Effect::AtMostOnce, flaky_tool).await.is_err());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Service {
    rules: Arc<ServiceRules>,
    retry: Option<RetryPolicy>,
    max_wait: Option<Duration>,
    hub: Option<Hub>,
}

/// Configures a [`Service`].
#[derive(Default)]
pub struct ServiceBuilder {
    name: String,
    rpm: Option<u32>,
    rpd: Option<u32>,
    burst: Option<Duration>,
    concurrency: Option<u32>,
    failures: Option<u32>,
    cooldown: Option<Duration>,
    retry: Option<RetryPolicy>,
    max_wait: Option<Duration>,
    hub: Option<Hub>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $kind:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(self, $name: impl Into<Option<$kind>>) -> ServiceBuilder {
            ServiceBuilder { $name: $name.into(), ..self }
        }
    )*};
}

impl ServiceBuilder {
    setters! {
        /// The maximum number of attempts in any minute.
        rpm: u32,
        /// The maximum number of attempts in any 24 hours.
        rpd: u32,
        /// Spreads `rpm` evenly over the minute, and limits a burst to the attempts that `rpm` allows in this time.
        /// With an `rpm` of 600, a `burst` of 1 s allows 10 attempts at once.
        burst: Duration,
        /// The maximum number of concurrent attempts.
        concurrency: u32,
        /// How many consecutive failures open the breaker. Defaults to 5.
        failures: u32,
        /// How long the breaker stays open. Defaults to 10 s.
        cooldown: Duration,
        /// Overrides the profile's retry policy.
        retry: RetryPolicy,
        /// Limits how long a call waits for rate limits and between attempts. Overrides the profile's `max_wait`.
        max_wait: Duration,
        /// Uses this hub instead of the global hub.
        hub: Hub,
    }

    /// Validates the settings and builds the service.
    pub fn build(self) -> Result<Service, Error> {
        let name = checked_name("name", &self.name)?;
        self.retry.as_ref().map(RetryPolicy::validate).transpose()?;
        let seconds = |duration: Option<Duration>| duration.map(|duration| duration.min(FOREVER).as_secs_f64());
        let (burst, cooldown) = (seconds(self.burst), seconds(self.cooldown));
        let counts =
            [("rpm", self.rpm), ("rpd", self.rpd), ("concurrency", self.concurrency), ("failures", self.failures)];
        let counts = counts.into_iter().map(|(field, count)| (field, count.map(f64::from)));
        let mut amounts = counts.chain([("burst", burst), ("cooldown", cooldown)]);
        if let Some((field, _)) = amounts.find(|(_, amount)| *amount == Some(0.0)) {
            return Err(Error::invalid(field, "must be above zero"));
        }
        if burst.is_some_and(|burst| burst > 60.0 || self.rpm.is_none()) {
            return Err(Error::invalid("burst", "is at most 60 s, and needs `rpm`"));
        }
        let limit = |count: u32, period| Limit {
            resource: Resource::Requests,
            period,
            amount: count.into(),
            source: Source::Configuration,
        };
        let minute_refill = burst.map_or(Refill::Window, |burst| Refill::Continuous { burst });
        let per_minute = self.rpm.map(|rpm| (limit(rpm, Period::Minute), minute_refill));
        let per_day = self.rpd.map(|rpd| (limit(rpd, Period::Day), Refill::Window));
        let rates = per_minute.into_iter().chain(per_day).collect();
        let defaults = BreakerRules::default();
        let failures = self.failures.unwrap_or(defaults.failures);
        let breaker = BreakerRules {
            failures,
            min_calls: defaults.min_calls.max(failures),
            cooldown: cooldown.unwrap_or(defaults.cooldown),
            ..defaults
        };
        let rules = ServiceRules::new(&name, ConfiguredLimits { rates, concurrency: self.concurrency }, breaker);
        Ok(Service { rules: Arc::new(rules), retry: self.retry, max_wait: self.max_wait, hub: self.hub })
    }
}

impl Service {
    /// Starts building a service. It has no limits by default.
    pub fn builder(name: &str) -> ServiceBuilder {
        ServiceBuilder { name: name.to_owned(), ..ServiceBuilder::default() }
    }

    /// Runs `tool` once the limits and the breaker allow it, and retries it as `effect` and the retry policy permit.
    ///
    /// Returns the tool's result or a [final](Error::is_final) error. To report a rate limit, the tool returns
    /// [`Error::throttled`] or [`Error::from_http`]; every call to the service then waits.
    pub async fn call<T, E, F>(&self, effect: Effect, mut tool: impl FnMut(Attempt) -> F) -> Result<T, Error>
    where
        F: IntoFuture<Output = Result<T, E>>,
        E: Into<anyhow::Error>,
    {
        let mut run = self.clone().begin(effect, Scope::current()).await?;
        loop {
            let error = match tool(run.attempt()).await {
                Ok(value) => {
                    run.succeeded();
                    return Ok(value);
                }
                Err(error) => Error::from(error.into()),
            };
            match run.failed(error.retry_class()).await? {
                Some(next_attempt) => run = next_attempt,
                None => return Err(error.into_final()),
            }
        }
    }

    /// Waits until the first attempt is admitted.
    #[doc(hidden)]
    pub async fn begin(self, effect: Effect, scope: Scope) -> Result<ToolRun, Error> {
        let idempotency_key = match &effect {
            Effect::Keyed(key) => checked_name("key", key)?.to_string(),
            _ => format!("tidegate-{:032x}", fastrand::u128(..)),
        };
        let hub_state = self.hub.unwrap_or_else(Hub::global).state();
        let profile = hub_state.profile(scope.profile_name(), self.retry, self.max_wait)?;
        let (rules, agent) = (self.rules.clone(), scope.agent.clone().or(scope.task.clone()).unwrap_or_default());
        let admission = hub_state.run(async move |engine| {
            let mut call = ToolCall::new(engine, rules, &profile, &agent);
            match call.begin().await {
                Err(ToolError::Refused(refusal)) => Err(Error::from_refusal(refusal, 0)),
                _ => Ok(call),
            }
        });
        let call = admission.await?;
        if matches!(effect, Effect::Idempotent | Effect::AtMostOnce) {
            scope.record_side_effect();
            if scope.is_superseded() {
                let message = "the tool was not run, because the node that called it is being run again";
                return Err(Error::Engine(message.into()));
            }
        }
        let may_repeat = effect != Effect::AtMostOnce;
        Ok(ToolRun { call, rules: self.rules, hub_state, scope, may_repeat, idempotency_key, is_retrying: false })
    }
}

/// An admitted attempt at a tool call. If dropped, it frees its slot and is neither a success nor a failure.
pub struct ToolRun {
    call: ToolCall,
    rules: Arc<ServiceRules>,
    hub_state: Arc<HubState>,
    scope: Scope,
    may_repeat: bool,
    idempotency_key: String,
    is_retrying: bool,
}

impl ToolRun {
    /// The attempt number and idempotency key to pass to the tool.
    pub fn attempt(&self) -> Attempt {
        Attempt { number: self.call.attempts(), idempotency_key: self.idempotency_key.clone() }
    }

    /// Records a success and ends the call.
    pub fn succeeded(mut self) {
        self.scope.set_retrying(&mut self.is_retrying, false);
        self.call.succeeded();
    }

    /// Records a failure and waits until a retry is admitted. `None` means that the tool's own error is final.
    pub async fn failed(mut self, retry_class: RetryClass) -> Result<Option<ToolRun>, Error> {
        let (mut call, failure, may_repeat) = (self.call, retry_class.failure(), self.may_repeat);
        self.scope.set_retrying(&mut self.is_retrying, true);
        let admission = self.hub_state.run(async move |_| Ok((call.failed(failure, may_repeat).await, call))).await;
        let (stop_reason, call) = match admission? {
            (Ok(()), call) => return Ok(Some(ToolRun { call, ..self })),
            (Err(stop_reason), call) => (stop_reason, call),
        };
        self.scope.set_retrying(&mut self.is_retrying, false);
        let refusal = match (stop_reason, failure.class) {
            (ToolError::Refused(refusal), _) => refusal,
            (ToolError::Failed, class @ (Class::Throttled | Class::QuotaExhausted)) => {
                let problem = if class == Class::Throttled { "is throttled" } else { "has used up its quota" };
                Refusal { retry_after: failure.wait, ..Refusal::new(class, format!("{} {problem}", self.rules.name())) }
            }
            _ => return Ok(None),
        };
        Err(Error::from_refusal(refusal, call.attempts()))
    }
}
