//! Computes what requests cost. Budgets, headers, metrics and tasks all take their figures from here.

mod attempt;
mod batch;
mod batch_bill;
mod budgets;
mod claim;
mod history;
mod job;
mod pass_through;
mod poll;
mod socket;

use std::sync::Arc;

pub(crate) use attempt::AttemptBill;
pub use batch_bill::BatchBill;
pub use budgets::{BudgetRefusal, BudgetStatus};
pub(crate) use history::BillingHistory;
use history::Payer;
pub use job::CallObserverFactory;
pub(crate) use job::{JobTracker, NamedJob};
pub(crate) use pass_through::{EventTap, PassThroughBill};
pub use socket::SocketMeter;
use tidegate_ledger::Totals;
use tidegate_policy::{Budget, Charge, Usage, UsageReport};
use tokio_util::sync::CancellationToken;

use crate::caller::Caller;
use crate::clock::Clock;
use crate::config::{ModelPrice, Settings};
use crate::event::Observers;
use crate::limiter::Limiter;
use crate::route::Target;
use crate::tracker::CallTracker;
use crate::upstream::Origin;
use crate::{Event, Observer};

/// What pricing, budgets and job tracking need, under one version of the settings.
pub(crate) struct Billing {
    pub settings: Arc<Settings>,
    /// In the order of `settings.providers`.
    pub origins: Arc<[Arc<Origin>]>,
    pub limiter: Arc<Limiter>,
    pub jobs: Arc<JobTracker>,
    pub history: Arc<BillingHistory>,
    pub shutdown: CancellationToken,
    pub observer: Arc<dyn Observer>,
    pub clock: Clock,
}

/// Prices one request's usage at one target, and reports the charge to the ledger, the tracker and the observers.
#[derive(Clone)]
pub(crate) struct Biller {
    billing: Arc<Billing>,
    provider: usize,
    target: Arc<str>,
    pub price: ModelPrice,
    payer: Payer,
    observers: Observers,
    tracker: CallTracker,
}

impl Biller {
    pub fn new(
        billing: &Arc<Billing>,
        target: &Target,
        price: ModelPrice,
        caller: &Caller,
        tracker: CallTracker,
    ) -> Biller {
        let observers = Observers { observer: billing.observer.clone(), call_observer: caller.call_observer.clone() };
        let (provider, target) = (target.provider_index, target.label.clone());
        Biller { billing: billing.clone(), provider, target, price, payer: Payer::of(caller), observers, tracker }
    }

    fn price_of(&self, model: Option<&str>) -> ModelPrice {
        let settings = &self.billing.settings;
        let named_price = model.map(|model| settings.price_of(&settings.providers[self.provider], model));
        // A reply may give the requested model a longer name that has no price.
        named_price.filter(|named_price| !named_price.is_unknown || self.price.is_unknown).unwrap_or(self.price)
    }

    /// Switches to the price and label of a model that is named only in a reply or a request body.
    fn set_model(&mut self, model: &str) {
        self.price = self.price_of(Some(model));
        self.target = crate::route::label(&self.billing.settings.providers[self.provider].name, model);
    }

    pub fn charge_for(&self, report: &UsageReport) -> Charge {
        let priced = |model: Option<&str>, usage: Usage| {
            // A request may leave its model to a stored prompt, or name it by an alias.
            let model_price = self.price_of(model.or(report.model.as_deref().filter(|_| self.price.is_unknown)));
            let usd = model_price.price.of(&usage);
            let cache_saved_usd = (!model_price.is_guess).then(|| model_price.price.cache_saving(&usage));
            Charge { usage, usd, cache_saved_usd, lacks_usage: report.is_estimate, lacks_price: model_price.is_guess }
        };
        let usage_by_model = report.usage_by_model.iter().map(|(model, usage)| priced(model.as_deref(), *usage));
        let charge = usage_by_model.reduce(Charge::plus).unwrap_or_else(|| priced(None, report.usage));
        // Some proxies report a cost of zero when they do not know it.
        let reported_usd = report.stated_usd.filter(|usd| *usd > 0.0 || charge.lacks_price);
        reported_usd.map_or(charge, |usd| Charge { usd, lacks_price: false, ..charge })
    }

    /// The charge for usage that was estimated, because the provider did not report it.
    pub fn guess(&self, usage: Usage) -> Charge {
        Charge { lacks_usage: true, ..self.charge_for(&usage.into()) }
    }

    /// Reports a charge. `budgets` are the budgets that it was charged to.
    pub fn report(&self, charge: Charge, budgets: &[Budget]) {
        self.report_calls(1, charge, budgets);
    }

    /// `calls` is zero for a further charge for a request that has already been counted.
    fn report_calls(&self, calls: u64, charge: Charge, budgets: &[Budget]) {
        let Billing { history, limiter, .. } = &*self.billing;
        history.record(&self.payer, &self.target, &Totals { calls, ..Totals::of_call(&charge) }, limiter.now());
        self.notify_observers(charge, budgets);
    }

    fn notify_observers(&self, charge: Charge, budgets: &[Budget]) {
        self.tracker.add(charge);
        self.observers.observe(&Event::Charged { target: &self.target, charge });
        if charge.lacks_price && self.price.is_unknown && budgets.iter().any(|budget| budget.limit.usd.is_finite()) {
            let (input, output) = (self.price.price.input, self.price.price.output);
            self.billing.observer.observe(&Event::PriceUnknown { target: &self.target, input, output });
        }
    }
}
