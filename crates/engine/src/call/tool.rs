//! A call that the program makes itself, to a tool or another API, under a named limit and breaker.

use std::sync::Arc;

use tidegate_policy::{
    Account, Allowance, Answer, Barred, BreakerRules, CallId, Ceiling, CircuitId, Class, Demand, Ending, Failure,
    Order, PoolId, PoolSpec, Profile, Request, Usage, Verdict,
};

use super::vigil::Vigil;
use super::{Tries, denial};
use crate::config::Kind;
use crate::fleet::{Lease, Ticket, Turned};
use crate::route::short_hash;
use crate::{Engine, Event, Refusal};

/// A tool may run for any time. Its lease still ends when it is dropped, or when its replica dies.
const LEASE: f64 = 30.0 * 86_400.0;

/// Everything under one name shares a pool and a breaker.
#[derive(Debug)]
pub struct ServiceRules {
    name: Arc<str>,
    id: u64,
    pool: PoolSpec,
    breaker: BreakerRules,
}

impl ServiceRules {
    pub fn new(name: &str, ceiling: Ceiling, breaker: BreakerRules) -> ServiceRules {
        let pool = PoolSpec { name: name.into(), ceiling, preset: Kind::OpenaiCompatible.metering() };
        ServiceRules { name: name.into(), id: short_hash([b"service", name.as_bytes()]), pool, breaker }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

/// Why a tool is not run, or not run again.
#[derive(Debug)]
pub enum ToolEnding {
    Refused(Refusal),
    /// Its last failure stands.
    Failed,
}

/// Call [`begin`](ToolCall::begin), run the tool, and report by [`succeeded`](ToolCall::succeeded) or
/// [`failed`](ToolCall::failed). Dropping it leaves the queue, or frees the tool's slot.
pub struct ToolCall {
    engine: Arc<Engine>,
    service: Arc<ServiceRules>,
    id: CallId,
    profile: Profile,
    order: Order,
    tries: Tries,
    lease: Option<Lease>,
    last: Option<Class>,
}

impl ToolCall {
    /// `agent` is who shares the limit fairly with others.
    pub fn new(engine: Arc<Engine>, service: Arc<ServiceRules>, profile: &Profile, agent: &str) -> ToolCall {
        let fleet = &engine.fleet;
        fleet.with_books(|books, now| {
            books.configure(PoolId(service.id), &service.pool, now);
            books.set_breaker_rules(CircuitId(service.id), service.breaker);
        });
        let (id, order) = (fleet.new_call(), Order::new(profile.priority, short_hash([agent.as_bytes()]), fleet.now()));
        let tries = Tries::new(Allowance::new(profile, None, None), profile.retry);
        ToolCall {
            engine,
            service,
            id,
            profile: Profile { fixed_attempts: true, ..*profile },
            order,
            tries,
            lease: None,
            last: None,
        }
    }

    pub fn attempts(&self) -> u32 {
        self.tries.allowance.attempts
    }

    /// Waits until the tool may run.
    pub async fn begin(&mut self) -> Result<(), ToolEnding> {
        let (engine, service) = (&*self.engine, &*self.service);
        let mut vigil = Vigil::new(&self.profile, self.last.is_some_and(Class::is_outage));
        let turned = loop {
            let request = Request {
                call: self.id,
                account: Account { credential: 0, model: 0 },
                circuit: CircuitId(service.id),
                demand: Demand { output_cap: Some(0.0), ..Demand::default() },
                order: self.order,
                task: 0,
                need: None,
                retry: vigil.retry,
                has_fallback: false,
                deadline: engine.fleet.now() + self.tries.allowance.wait_left(),
                lease: LEASE,
                has_failed: false,
                reasons_long: false,
            };
            let (label, pool, spec) = (&service.name, PoolId(service.id), &|| service.pool.clone());
            let asked = engine.clock.now();
            let audience = &*engine.observer;
            let ticket =
                Ticket { label, audience, pool, spec, request, claim: None, renewed_claim: &|| None, body_bytes: 0 };
            let admitted = engine.fleet.admit(ticket).await;
            self.tries.allowance.waited += engine.clock.now() - asked;
            match admitted {
                Ok(lease) => {
                    self.lease.insert(lease).mark_sent();
                    self.tries.allowance.attempts += 1;
                    engine.observer.observe(&Event::Sent { target: label, attempt: self.attempts() });
                    return Ok(());
                }
                Err(Turned::Barred(barred)) if vigil.outwait(barred, engine, audience, &mut self.tries, 0).await => {}
                Err(Turned::Barred(Barred::NoRetryLeft { .. })) => return Err(ToolEnding::Failed),
                Err(turned) => break turned,
            }
        };
        let refusal = denial::refusal(&turned, &service.name, self.tries.allowance.max_wait(), engine.fleet.now());
        let (target, class, message) = (&*service.name, refusal.class, &*refusal.message);
        engine.observer.observe(&Event::Refused { target, class, message });
        Err(ToolEnding::Refused(refusal))
    }

    pub fn succeeded(&mut self) {
        let answer = Answer { readings: Vec::new(), verdict: Verdict::Accepted };
        self.lease.take().map(|lease| lease.finish(Some(answer), Ending::Used(Usage::default())));
    }

    /// Tells the pool and the breaker of a failure, and waits until the tool may run again.
    pub async fn failed(&mut self, failure: Failure, may_repeat: bool) -> Result<(), ToolEnding> {
        let (engine, attempt, target) = (&*self.engine, self.attempts(), &*self.service.name);
        let Failure { class, .. } = failure;
        self.last = Some(class);
        // The tool's own words could hold anything.
        engine.observer.observe(&Event::AttemptFailed { target, attempt, class, status: None, cause: "" });
        let delay = self.tries.delay(&failure, attempt, engine.random());
        let mut verdict = self.tries.verdict(&failure, delay);
        if let Verdict::Throttled { throttle, .. } = &mut verdict {
            throttle.is_certain = true;
        }
        let settled =
            self.lease.take().map(|lease| lease.fail(verdict, Vec::new(), Ending::Rejected, delay, &mut self.order));
        let worth_it = may_repeat && class.is_retryable() && self.tries.allowance.attempts_left() > 0;
        if settled.is_some() && worth_it && delay <= self.tries.allowance.wait_left() {
            engine.observer.observe(&Event::Retrying { target, delay });
            if engine.wait(&mut self.tries, delay, 0).await {
                return self.begin().await;
            }
        }
        Err(ToolEnding::Failed)
    }
}
