//! Counts the usage that a provider reports over a WebSocket.

use std::sync::Arc;

use memchr::memmem::find;
use parking_lot::Mutex;
use tidegate_policy::{Amount, BudgetRequest};
use tidegate_wire::{ReplySummary, WorkState};

use super::Biller;
use super::claim::lift_usd_limits_if_free;
use super::pass_through::MIN_HOLD;
use crate::caller::Caller;
use crate::{Refusal, denial};

/// Found in the `extensions` of a reply that opens a WebSocket. It must be shown every message, in both directions.
#[derive(Clone)]
pub struct SocketMeter(Arc<(Mutex<Biller>, Caller)>);

impl SocketMeter {
    pub(super) fn new(biller: Biller, caller: Caller) -> SocketMeter {
        SocketMeter(Arc::new((Mutex::new(biller), caller)))
    }

    fn claim(&self, biller: &Biller) -> BudgetRequest {
        let ((_, caller), zero) = (&*self.0, Amount::default());
        let budgets = lift_usd_limits_if_free(biller.billing.budgets_of(caller), &biller.price);
        BudgetRequest {
            budgets,
            task: caller.task_hash,
            min_cost: MIN_HOLD,
            cost_if_replica_dies: zero,
            max_cost: zero,
            task_reservation: None,
        }
    }

    /// Returns `Err` if a budget is spent, in which case the message must not be forwarded.
    pub fn check_client_message(&self, message: &[u8]) -> Result<(), Refusal> {
        let mut biller = self.0.0.lock();
        // Only in Gemini's protocol does the client name the model. That name never overrides a known price.
        if biller.price.is_unknown
            && find(message, b"\"setup\"").is_some()
            && let Some(model) = ReplySummary::of(message).model
        {
            biller.set_model(&model);
        }
        let limiter = &biller.billing.limiter;
        let checked = limiter.check_budgets(&self.claim(&biller));
        checked.map_err(|admission_error| denial::refusal(&admission_error, &biller.target, 0.0, limiter.now()))
    }

    pub fn record_provider_message(&self, message: &[u8]) {
        if find(message, b"\"usage").or(find(message, b"\"model\"")).is_none() {
            return;
        }
        let ReplySummary { model, report, state, .. } = ReplySummary::of(message);
        let mut biller = self.0.0.lock();
        model.inspect(|model| biller.set_model(model));
        if let Some(report) = report.filter(|_| state != Some(WorkState::Running)) {
            let (charge, claim) = (biller.charge_for(&report), self.claim(&biller));
            biller.billing.limiter.charge_budgets(&claim, charge.amount());
            biller.report(charge, &claim.budgets);
        }
    }
}
