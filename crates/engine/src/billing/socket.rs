//! Counts the usage that a provider reports over a WebSocket.

use std::sync::Arc;

use memchr::memmem::find;
use parking_lot::Mutex;
use tidegate_policy::{Amount, BudgetRequest};
use tidegate_wire::{ReplySummary, WorkState};

use super::Biller;
use super::claim::as_they_apply;
use super::pass_through::LEAST;
use crate::Refusal;
use crate::call::{Caller, denial};

/// Among the extensions of a reply that opens a WebSocket. Whoever relays its messages shows them to this.
#[derive(Clone)]
pub struct SocketMeter(Arc<(Mutex<Biller>, Caller)>);

impl SocketMeter {
    pub(super) fn new(biller: Biller, caller: Caller) -> SocketMeter {
        SocketMeter(Arc::new((Mutex::new(biller), caller)))
    }

    fn claim(&self, biller: &Biller) -> BudgetRequest {
        let (budgets, none) = (biller.engine.budgets_of(&self.0.1), Amount::default());
        let budgets = as_they_apply(budgets, &biller.price);
        BudgetRequest { budgets, task: self.0.1.task_hash, least: LEAST, presumed: none, most: none, promise: None }
    }

    /// `Err` if a budget is spent, and the message must not be passed on.
    pub fn hear_caller(&self, message: &[u8]) -> Result<(), Refusal> {
        let mut biller = self.0.0.lock();
        // Only Gemini's callers are the ones to name the model. A caller's word never replaces a known price.
        if biller.price.is_unknown
            && find(message, b"\"setup\"").is_some()
            && let Some(model) = ReplySummary::of(message).model
        {
            biller.name_model(&model);
        }
        let fleet = &biller.engine.fleet;
        let checked = fleet.check_budgets(&self.claim(&biller));
        checked.map_err(|admission_error| denial::refusal(&admission_error, &biller.target, 0.0, fleet.now()))
    }

    pub fn hear_provider(&self, message: &[u8]) {
        if find(message, b"\"usage").or(find(message, b"\"model\"")).is_none() {
            return;
        }
        let (ReplySummary { model, report, state, .. }, mut biller) = (ReplySummary::of(message), self.0.0.lock());
        model.inspect(|model| biller.name_model(model));
        if let Some(report) = report.filter(|_| state != Some(WorkState::Running)) {
            let (charge, claim) = (biller.charge_for(&report), self.claim(&biller));
            biller.engine.fleet.charge_budgets(&claim, charge.amount());
            biller.report(charge, &claim.budgets);
        }
    }
}
