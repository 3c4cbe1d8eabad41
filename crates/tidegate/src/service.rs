//! A named limit, breaker and retry policy around tools and other APIs.

use std::sync::Arc;
use std::time::Duration;

use tidegate_engine::{Refusal, ServiceRules, ToolCall, ToolError};
use tidegate_policy::{BreakerRules, Class, ConfiguredLimits, Limit, Period, Refill, Resource, RetryPolicy, Source};

use crate::hub::{FOREVER, HubState};
use crate::retry_class::RetryClass;
use crate::scope::checked_name;
use crate::{Error, Hub, Scope};

/// What running a tool twice would do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Nothing: it only reads. It is retried.
    None,
    /// Nothing, if it passes [`Attempt::idempotency_key`] on. It is retried with one key, made up for this call, so a
    /// node around it is not run again.
    Idempotent,
    /// The same with the caller's own key. A node around it may run again, since that brings the same key.
    Keyed(String),
    /// Harm. Neither it nor a node around it is run again.
    AtMostOnce,
}

/// One run of a tool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attempt {
    /// Counted from 1.
    pub number: u32,
    /// The same for every attempt of one call.
    pub idempotency_key: String,
}

/// An API that tools call. All services of one name share its limits and breaker, across processes too if their hub
/// has a store. Cloning it is cheap.
#[derive(Clone)]
pub struct Service {
    rules: Arc<ServiceRules>,
    retry: Option<RetryPolicy>,
    max_wait: Option<Duration>,
    hub: Option<Hub>,
}

/// The settings of a service.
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
        /// The most runs in any minute.
        rpm: u32,
        /// The most runs in any 24 hours.
        rpd: u32,
        /// Spreads `rpm` evenly, and lets at most this much of it go at once.
        burst: Duration,
        /// The most runs at one time.
        concurrency: u32,
        /// The failures in a row that open the breaker: 5 unless set.
        failures: u32,
        /// How long it then stays open: 10 s unless set.
        cooldown: Duration,
        /// Takes the place of the profile's.
        retry: RetryPolicy,
        /// The longest that a call waits for limits and between attempts. It takes the place of the profile's.
        max_wait: Duration,
        /// Takes the place of the program's own.
        hub: Hub,
    }

    /// Checks the settings.
    pub fn build(self) -> Result<Service, Error> {
        let name = checked_name("name", &self.name)?;
        self.retry.as_ref().map(RetryPolicy::validate).transpose()?;
        let seconds = |duration: Option<Duration>| duration.map(|duration| duration.min(FOREVER).as_secs_f64());
        let (burst, cooldown) = (seconds(self.burst), seconds(self.cooldown));
        let counts =
            [("rpm", self.rpm), ("rpd", self.rpd), ("concurrency", self.concurrency), ("failures", self.failures)];
        let mut amounts = counts
            .into_iter()
            .map(|(field, count)| (field, count.map(f64::from)))
            .chain([("burst", burst), ("cooldown", cooldown)]);
        if let Some((field, _)) = amounts.find(|(_, amount)| *amount == Some(0.0)) {
            return Err(Error::invalid(field, "must be above zero"));
        }
        if burst.is_some_and(|burst| burst > 60.0 || self.rpm.is_none()) {
            return Err(Error::invalid("burst", "is at most 60 s, and needs `rpm`"));
        }
        let rate = |count: Option<u32>, period, refill| {
            Some((
                Limit { resource: Resource::Requests, period, amount: count?.into(), source: Source::Configuration },
                refill,
            ))
        };
        let by_minute =
            rate(self.rpm, Period::Minute, burst.map_or(Refill::Window, |burst| Refill::Continuous { burst }));
        let rates = by_minute.into_iter().chain(rate(self.rpd, Period::Day, Refill::Window)).collect();
        let usual = BreakerRules::default();
        let failures = self.failures.unwrap_or(usual.failures);
        let breaker = BreakerRules {
            failures,
            min_calls: usual.min_calls.max(failures),
            cooldown: cooldown.unwrap_or(usual.cooldown),
            ..usual
        };
        let rules =
            Arc::new(ServiceRules::new(&name, ConfiguredLimits { rates, concurrency: self.concurrency }, breaker));
        Ok(Service { rules, retry: self.retry, max_wait: self.max_wait, hub: self.hub })
    }
}

impl Service {
    /// A service with no limits, until they are set.
    pub fn builder(name: &str) -> ServiceBuilder {
        ServiceBuilder { name: name.to_owned(), ..ServiceBuilder::default() }
    }

    /// Runs `tool` when the limits and the breaker allow, and again as far as `effect` and the retry policy do.
    ///
    /// The result is the tool's own or an error, which is final. To say that it was throttled, a tool returns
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
            match run.failed(error.trouble()).await? {
                Some(again) => run = again,
                None => return Err(error.settled()),
            }
        }
    }

    /// Waits for the tool's first turn.
    #[doc(hidden)]
    pub async fn begin(self, effect: Effect, scope: Scope) -> Result<ToolRun, Error> {
        let key = match &effect {
            Effect::Keyed(key) => checked_name("key", key)?.to_string(),
            _ => format!("tidegate-{:032x}", fastrand::u128(..)),
        };
        let site = self.hub.unwrap_or_else(Hub::global).site();
        let profile = site.profile(scope.profile_name(), self.retry, self.max_wait)?;
        let (rules, agent) = (self.rules.clone(), scope.agent.clone().or(scope.task.clone()).unwrap_or_default());
        let admission = site.run(async move |engine| {
            let mut call = ToolCall::new(engine, rules, &profile, &agent);
            match call.begin().await {
                Err(ToolError::Refused(refusal)) => Err(Error::of_refusal(refusal, 0)),
                _ => Ok(call),
            }
        });
        let call = admission.await?;
        if matches!(effect, Effect::Idempotent | Effect::AtMostOnce) {
            scope.note_effect();
            if scope.is_superseded() {
                return Err(Error::Engine(
                    "the tool was not run, because the node that called it is being run again".into(),
                ));
            }
        }
        Ok(ToolRun {
            call,
            rules: self.rules,
            site,
            may_repeat: effect != Effect::AtMostOnce,
            key,
            is_retrying: false,
            scope,
        })
    }
}

/// A tool's turn to run. Dropping it frees its slot, and counts as neither success nor failure.
pub struct ToolRun {
    call: ToolCall,
    rules: Arc<ServiceRules>,
    site: Arc<HubState>,
    scope: Scope,
    may_repeat: bool,
    key: String,
    is_retrying: bool,
}

impl ToolRun {
    /// What the tool is told.
    pub fn attempt(&self) -> Attempt {
        Attempt { number: self.call.attempts(), idempotency_key: self.key.clone() }
    }

    /// Ends the call.
    pub fn succeeded(mut self) {
        self.scope.note_retrying(&mut self.is_retrying, false);
        self.call.succeeded();
    }

    /// Waits for the next turn. `None` says that the tool's own error stands.
    pub async fn failed(mut self, trouble: RetryClass) -> Result<Option<ToolRun>, Error> {
        let (mut call, failure, may_repeat) = (self.call, trouble.failure(), self.may_repeat);
        self.scope.note_retrying(&mut self.is_retrying, true);
        let waited = self.site.run(async move |_| Ok((call.failed(failure, may_repeat).await, call))).await;
        let (ending, call) = match waited? {
            (Ok(()), call) => return Ok(Some(ToolRun { call, ..self })),
            (Err(ending), call) => (ending, call),
        };
        self.scope.note_retrying(&mut self.is_retrying, false);
        let refusal = match (ending, failure.class) {
            (ToolError::Refused(refusal), _) => refusal,
            (ToolError::Failed, class @ (Class::Throttled | Class::QuotaExhausted)) => {
                let what = if class == Class::Throttled { "is throttled" } else { "has used up its quota" };
                Refusal { retry_after: failure.wait, ..Refusal::new(class, format!("{} {what}", self.rules.name())) }
            }
            _ => return Ok(None),
        };
        Err(Error::of_refusal(refusal, call.attempts()))
    }
}
