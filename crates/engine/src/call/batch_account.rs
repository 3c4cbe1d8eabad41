//! Access to one model at one provider, for a program that drives the provider's batch API itself.

use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::{HeaderMap, Method, Request};
use http_body::Body;
use serde::{Deserialize, Serialize};
use tidegate_policy::{Amount, Blocker, Charge, Class, Demand, Limit, Usage};
use tidegate_wire::Endpoint;

use super::forward::Upload;
use super::{Caller, denial};
use crate::billing::{BatchBill, Biller};
use crate::config::{Kind, Provider};
use crate::keys::LocalCaller;
use crate::route::Target;
use crate::{CallTracker, Engine, Payload, Refusal, Reply};

/// A model and its provider, in a form that can be stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProviderModel {
    pub provider: String,
    /// All providers that `--upstream` creates have one name, so their kind tells them apart.
    kind: String,
    pub model: String,
}

pub struct BatchAccount {
    engine: Arc<Engine>,
    provider: usize,
    model: String,
    endpoint: Endpoint,
    /// Sent with every request. They hold the caller's API key, if it has one.
    headers: HeaderMap,
    caller: Caller,
    biller: Biller,
}

fn head_with(headers: HeaderMap) -> Parts {
    let mut head = Request::new(()).into_parts().0;
    head.headers = headers;
    head.extensions.insert(LocalCaller);
    head
}

impl Engine {
    /// Where a call for the model `requested` goes first, and that provider's kind.
    pub fn first_target(&self, endpoint: &Endpoint, requested: &str) -> Result<(ProviderModel, Kind), Refusal> {
        let (index, model) = match self.settings.named_route(requested) {
            Some(route) => (route.targets[0].provider, route.targets[0].model.clone().into()),
            None => self.router.choose_provider(endpoint, requested)?,
        };
        let Provider { name, kind, .. } = &self.settings.providers[index];
        Ok((ProviderModel { provider: name.clone(), kind: kind.name().into(), model: model.into() }, *kind))
    }

    pub fn batch_account(
        self: &Arc<Self>,
        ProviderModel { provider: name, kind, model }: &ProviderModel,
        endpoint: Endpoint,
        headers: HeaderMap,
    ) -> Result<BatchAccount, Refusal> {
        let is_named = |provider: &Provider| provider.name == *name && provider.kind.name() == kind;
        let missing = || Refusal::new(Class::NotFound, format!("there is no provider `{name}` of kind `{kind}`"));
        let provider = self.settings.providers.iter().position(is_named).ok_or_else(missing)?;
        let head = head_with(headers.clone());
        let caller = Caller::identify(&self.settings, &head)?;
        let target = self.router.target_at(provider, model, &endpoint, head, caller.credential)?;
        let price = self.settings.price_of(target.provider, model);
        let biller = Biller::new(&self.billing, &target, price, &caller, CallTracker::default());
        Ok(BatchAccount { engine: self.clone(), provider, model: model.clone(), endpoint, headers, caller, biller })
    }
}

impl BatchAccount {
    fn target(&self, mut head: Parts) -> Result<Target<'_>, Refusal> {
        head.headers.extend(self.headers.clone());
        self.engine.router.target_at(self.provider, &self.model, &self.endpoint, head, self.caller.credential)
    }

    /// A hash of the provider's address and the API key.
    pub fn identity(&self) -> u64 {
        let credential = self.target(head_with(HeaderMap::new())).map_or(0, |target| target.account.credential);
        let address = self.engine.settings.providers[self.provider].address();
        crate::hash::short_hash(address.into_iter().chain([&credential.to_le_bytes()[..]]))
    }

    /// The rate limits on ordinary calls, as far as they are configured or have been learned.
    pub fn rate_limits(&self) -> Vec<Limit> {
        let Ok(target) = self.target(head_with(HeaderMap::new())) else { return Vec::new() };
        let usage = self.engine.limiter.with_state(|state, now| state.pool(target.pool).map(|pool| pool.usage(now)));
        let learned = usage.into_iter().flat_map(|usage| usage.gauges).filter_map(|gauge| match gauge.limit {
            Blocker::Limit(limit) => Some(limit),
            _ => None,
        });
        target.pool_spec().limits.rates.into_iter().map(|(limit, _)| limit).chain(learned).collect()
    }

    /// Sends a request to the provider, without billing it. Only a GET is retried. The `bool` is whether the provider
    /// may have acted on the request.
    pub async fn send(&self, request: Request<Payload>) -> (Reply, bool) {
        let (mut head, body) = request.into_parts();
        let is_repeatable = head.method == Method::GET;
        if let Some(length) = body.size_hint().exact().filter(|_| head.method == Method::POST) {
            head.headers.insert(CONTENT_LENGTH, length.into());
        }
        let signed_in = async {
            let mut target = self.target(head)?;
            target.sign_in(f64::MAX).await.map(|()| target)
        };
        let target = match signed_in.await {
            Ok(target) => target,
            Err(refusal) => return (refusal.reply(self.endpoint.dialect), false),
        };
        let upload = if is_repeatable { Upload::Repeatable(Default::default()) } else { Upload::Once(body) };
        let (reply, may_have_acted) =
            self.engine.send_pass_through(&self.endpoint, &self.caller, &target, upload).await;
        // A provider's own server error, or a proxy's timeout, may come after the work was done.
        let is_doubtful = matches!(reply.status().as_u16(), 408 | 409 | 499..=528 | 530..);
        let is_from_provider = reply.extensions().get::<Refusal>().is_none();
        (reply, may_have_acted || (is_doubtful && is_from_provider))
    }

    pub fn price(&self, usage: Usage) -> Charge {
        self.biller.charge_for(&usage.into())
    }

    /// The most that one call can write.
    pub fn max_output(&self, demand: &Demand) -> u64 {
        let default = || self.biller.price.max_output_or_default() * (1 + demand.more_choices as u64);
        demand.output_cap.map_or_else(default, |cap| cap as u64)
    }

    /// What one call in a job holds of the budgets.
    pub fn hold_for(&self, demand: &Demand) -> Charge {
        self.biller.worst_case_in_batch(demand)
    }

    /// Holds `max_cost` against the budgets, for a job that is about to be created. `name` must be unique.
    pub async fn open_job(&self, name: &str, max_cost: Amount) -> Result<(), Refusal> {
        self.biller.open_batch(name, max_cost, &self.caller).await.map_err(|error| {
            self.engine.billing.note_spent_budget(&error);
            denial::refusal(&error, &self.model, self.caller.allowance.max_wait(), self.engine.now())
        })
    }

    /// An empty bill. `guess` is the usage of a call that reports none.
    pub fn new_bill(&self, guess: Usage) -> BatchBill {
        BatchBill::new(self.biller.clone(), guess)
    }
}
