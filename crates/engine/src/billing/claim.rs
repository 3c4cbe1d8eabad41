//! Computes a call's claim: the amounts that are set aside in its budgets while it is in flight.

use tidegate_policy::{
    Amount, Budget, BudgetRequest, Class, Demand, Estimate, Need, TaskReservation, Usage, usual_output_hold,
};
use tidegate_wire::Scan;

use super::Billing;
use super::budgets::{BudgetRefusal, SPENT_FRACTION};
use crate::budget_text::budget_text;
use crate::caller::Caller;
use crate::config::ModelPrice;
use crate::limiter::AdmissionError;
use crate::route::Target;
use crate::{Event, Refusal};

/// The context window assumed for a model whose window is unknown.
const UNKNOWN_MAX_INPUT: u64 = 200_000;

/// The fraction of the estimated input that a call is sure to use.
const MIN_INPUT_FRACTION: f64 = 0.9;
/// If its replica dies, a call with no output cap is charged for at least this many output tokens.
const MIN_PRESUMED_OUTPUT: u64 = 4096;

pub(super) fn lift_usd_limits_if_free(mut budgets: Vec<Budget>, model_price: &ModelPrice) -> Vec<Budget> {
    if model_price.price.is_free() {
        budgets.iter_mut().for_each(|budget| budget.limit.usd = f64::INFINITY);
    }
    budgets
}

impl Billing {
    pub(crate) fn note_spent_budget(&self, admission_error: &AdmissionError) {
        let AdmissionError::OverBudget { budget, left, need } = admission_error else { return };
        let refusal = BudgetRefusal { spender: budget.spender.clone(), need: *need, at: self.limiter.now() };
        self.history.budget_refusals.lock().insert(budget.spender.clone(), refusal);
        // Refusing one oversized call or task does not mean that the budget is spent.
        if budget.limit.minus(*left).exceeds(budget.limit.times(SPENT_FRACTION)) {
            self.observer.observe(&Event::BudgetSpent { budget });
        }
    }

    pub(crate) fn check_price(&self, caller: &Caller, target: &str, model_price: &ModelPrice) -> Result<(), Refusal> {
        if model_price.is_unknown
            && self.settings.unknown_models.refuse
            && let Some(budget) = self.budgets_of(caller).iter().find(|budget| budget.limit.usd.is_finite())
        {
            let budget = budget_text(budget);
            let message = format!("{target} has no known price, so {budget} cannot count it; add it under [prices]");
            return Err(Refusal::new(Class::Budget, message));
        }
        Ok(())
    }

    /// `None` if no budget covers the call. Hidden input is what the provider stores or fetches, so is not in the body.
    pub(crate) fn claim(
        &self,
        caller: &Caller,
        target: &Target,
        model_price: &ModelPrice,
        scan: &Scan,
    ) -> Option<BudgetRequest> {
        let budgets = Some(self.budgets_of(caller)).filter(|budgets| !budgets.is_empty())?;
        let demand = &scan.demand;
        let state = self.limiter.limiter_state();
        let estimate = |hidden_input| state.estimate(target.pool, target.account, &Demand { hidden_input, ..*demand });
        let visible = scan.references.map(|_| estimate(false));
        let Estimate { mut likely, max_input, peak_output } = estimate(demand.hidden_input);
        let known_hidden = scan.references.and_then(|references_hash| state.hidden_input(references_hash));
        drop(state);

        likely.extras.is_regional = scan.is_regional;
        let input = visible.zip(known_hidden).map_or(max_input, |(visible, hidden)| visible.max_input + hidden);
        // Provider-held input of unknown size could fill the context window, so assume that it does. A nearly spent
        // budget then admits only one such call, whose usage reveals the size.
        let is_size_unknown =
            if visible.is_some() { known_hidden.is_none() } else { demand.hidden_input && peak_output.is_none() };
        let worst_input =
            if is_size_unknown { input.max(model_price.max_input.unwrap_or(UNKNOWN_MAX_INPUT)) } else { input };

        let max_output = model_price.max_output_or_default().saturating_mul(1 + demand.more_choices as u64);
        let (output, worst_output) = match demand.output_cap {
            Some(cap) => (cap as u64, cap as u64),
            None => {
                let usual = usual_output_hold(max_output, peak_output);
                let worst = if peak_output.is_none() || scan.in_background { max_output } else { usual };
                (usual.max(MIN_PRESUMED_OUTPUT).min(max_output), worst)
            }
        };
        let cost = |usage: Usage| Amount::of(&usage, &model_price.price);
        let input_only = Usage { output: 0, ..visible.map_or(likely, |visible| visible.likely) };
        let worst_usage = Usage { input: worst_input, output: worst_output, ..likely };
        let reservation = |need: Need| {
            let call_count =
                need.tokens.map_or(need.calls.unwrap_or(1.0), |tokens| tokens / cost(likely).tokens.max(1.0));
            TaskReservation { amount: cost(likely).times(call_count), calls: need.calls, idle: need.idle }
        };
        Some(BudgetRequest {
            budgets: lift_usd_limits_if_free(budgets, model_price),
            task: caller.task_hash,
            min_cost: cost(input_only).times(MIN_INPUT_FRACTION),
            cost_if_replica_dies: cost(Usage {
                input,
                output: if scan.in_background { worst_output } else { output },
                ..likely
            }),
            max_cost: cost(model_price.price.worst_case(worst_usage, demand.cacheable)),
            task_reservation: caller.need.map(reservation),
        })
    }
}
