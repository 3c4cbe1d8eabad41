//! Answers "does this task fit, and when?", and ends reservations early.

use http::request::Parts;
use tidegate_policy::{BudgetError, Demand, Denial, InputMix, Need, QueuePosition, Request};
use tidegate_wire::{Dialect, Endpoint, Scan};

use super::admission::pool_request;
use super::{Caller, denial};
use crate::caller::task_hash;
use crate::limiter::AdmissionError;
use crate::{Engine, Refusal};

#[derive(Clone, Debug)]
pub struct Forecast {
    /// Seconds until the task could start. `None` if no wait would help.
    pub wait: Option<f64>,
    /// Why the task would wait or be refused.
    pub reason: Option<String>,
    /// The refusal that the task's first call would get. `None` if it would be admitted within the caller's `max_wait`.
    pub refusal: Option<Refusal>,
}

/// The task to forecast.
pub struct ForecastRequest<'a> {
    /// Defaults to the dialect of the model's provider, or else the one that the caller's headers imply.
    pub dialect: Option<Dialect>,
    pub model: &'a str,
    pub calls: Option<u64>,
    pub tokens: Option<u64>,
}

impl Engine {
    /// Predicts when a task could start, and reserves nothing. `head` has the headers that the task's calls would send.
    pub fn forecast(&self, head: Parts, query: &ForecastRequest) -> Result<Forecast, Refusal> {
        let mut caller = Caller::identify(&self.settings, &head)?;
        let (calls, tokens) = (query.calls.map(|calls| calls as f64), query.tokens.map(|tokens| tokens as f64));
        caller.need = Some(Need { calls, tokens, idle: 0.0 });
        // No existing task has this hash, so the forecast is for a new task.
        caller.task_hash = u64::MAX;
        let named_provider = self.settings.split_provider(query.model);
        let dialect =
            query.dialect.or(named_provider.map(|(index, model)| self.settings.providers[index].dialect_for(model)));
        let dialect = dialect.unwrap_or_else(|| Dialect::of_caller(&head.uri, &head.headers));
        let azure = head.headers.contains_key("api-key");
        let endpoint = Endpoint { azure, ..Endpoint::at(dialect) };
        let target = self.router.target(&endpoint, head, Some(query.model), caller.credential)?;
        caller.check(|grant| grant.check_route(query.model).and(grant.check_target(&target.label)))?;
        // The task's tokens are divided into input and output, and priced, in the same ratio as this sample call's.
        let input = InputMix { words: 3.0, ..InputMix::default() };
        let demand = Demand { input, output_cap: Some(1.0), ..Demand::default() };
        let price = self.settings.price_of(target.provider, &target.model);
        let refused = |refusal: Refusal| Forecast {
            wait: refusal.retry_after,
            reason: Some(refusal.message.clone()),
            refusal: Some(refusal),
        };
        let claim = match self.billing.check_price(&caller, &target.label, &price) {
            Ok(()) => self.billing.claim(&caller, &target, &price, &Scan::from_demand(demand)),
            Err(refusal) => return Ok(refused(refusal)),
        };
        let max_wait = caller.allowance.max_wait();
        let predicted = self.limiter.with_state(|state, now| {
            if let Some(Err(BudgetError::Spent { budget, left, need })) = claim.map(|claim| state.check(&claim, now)) {
                return Err(AdmissionError::OverBudget { budget, left, need });
            }
            let order = QueuePosition::new(caller.profile.priority, caller.agent_hash, now);
            let request = Request {
                task: caller.task_hash,
                need: caller.need,
                deadline: now + max_wait,
                ..pool_request(self.limiter.new_call(), target.account, target.circuit, demand, order)
            };
            state.open(target.pool, || target.pool_spec(), now);
            let forecast = state.with_pool(target.pool, now, |pool| pool.forecast(&request, now));
            forecast.unwrap_or(Ok(None)).map_err(AdmissionError::Denied)
        });
        let refusal = |admission_error: &AdmissionError| {
            denial::refusal(admission_error, &target.label, max_wait, self.limiter.now())
        };
        Ok(match predicted {
            Ok(None) => Forecast { wait: Some(0.0), reason: None, refusal: None },
            Ok(Some((wait, blocker))) => Forecast {
                wait: Some(wait),
                reason: Some(format!("{} is held by {blocker}", target.label)),
                refusal: (wait > max_wait).then(|| refusal(&AdmissionError::Denied(Denial::TooLong { wait, blocker }))),
            },
            Err(admission_error) => refused(refusal(&admission_error)),
        })
    }

    /// Releases what a task has reserved and not used. Returns whether there was anything to release.
    pub fn release(&self, head: &Parts, task: &str) -> Result<bool, Refusal> {
        Ok(self.limiter.release(task_hash(Caller::identify(&self.settings, head)?.tenant, task)))
    }
}
