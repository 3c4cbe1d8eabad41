//! What a call asks of its budgets before it is sent.

use tidegate_policy::{
    Amount, Budget, BudgetRequest, Class, Estimate, Need, TaskReservation, Usage, usual_output_hold,
};
use tidegate_wire::Scan;

use crate::budgets::budget_text;
use crate::call::Caller;
use crate::config::ModelPrice;
use crate::limiter::AdmissionError;
use crate::route::Target;
use crate::{Engine, Event, Refusal};

/// The context window of a model whose own is not known.
const UNKNOWN_MAX_INPUT: u64 = 200_000;

/// How far an estimate of input may be too high.
const SURELY_AT_LEAST: f64 = 0.9;
/// Of a call with no output cap whose replica dies.
const MIN_PRESUMED_OUTPUT: u64 = 4096;

/// Dollars do not limit a model that costs none.
pub(super) fn as_they_apply(mut budgets: Vec<Budget>, known: &ModelPrice) -> Vec<Budget> {
    if known.price.is_free() {
        budgets.iter_mut().for_each(|budget| budget.limit.usd = f64::INFINITY);
    }
    budgets
}

impl Engine {
    pub(crate) fn note_spent_budget(&self, admission_error: &AdmissionError) {
        // One call or task that is too large for it says nothing about the budget.
        if let AdmissionError::OverBudget { budget, left, .. } = admission_error
            && budget.limit.minus(*left).exceeds(budget.limit.times(0.9))
        {
            self.observer.observe(&Event::BudgetSpent { budget });
        }
    }

    pub(crate) fn check_price(&self, caller: &Caller, target: &str, known: &ModelPrice) -> Result<(), Refusal> {
        let budgets =
            if known.is_unknown && self.settings.unknown_models.refuse { self.budgets_of(caller) } else { vec![] };
        budgets.iter().find(|budget| budget.limit.usd.is_finite()).map_or(Ok(()), |budget| {
            let budget = budget_text(budget);
            let message = format!("{target} has no known price, so {budget} cannot count it; add it under [prices]");
            Err(Refusal::new(Class::Budget, message))
        })
    }

    /// `None` if no budget covers the call.
    pub(crate) fn claim(
        &self,
        caller: &Caller,
        target: &Target,
        known: &ModelPrice,
        scan: &Scan,
    ) -> Option<BudgetRequest> {
        let budgets = Some(self.budgets_of(caller)).filter(|budgets| !budgets.is_empty())?;
        let demand = &scan.demand;
        let (Estimate { mut likely, most_input, peak_output }, visible, remembered) = {
            let limiter_state = self.fleet.limiter_state();
            let estimate = |hidden_input| {
                limiter_state.estimate(
                    target.pool,
                    target.account,
                    &tidegate_policy::Demand { hidden_input, ..*demand },
                )
            };
            let visible = scan.references.map(|_| estimate(false));
            (
                estimate(demand.hidden_input),
                visible,
                scan.references.and_then(|names| limiter_state.hidden_input(names)),
            )
        };
        likely.extras.is_regional = scan.is_regional;
        let input = visible.zip(remembered).map_or(most_input, |(visible, hidden)| visible.most_input + hidden);
        // Input that has never been seen could fill the context. Near its limit, a budget lets one such call find out.
        let is_unseen =
            if visible.is_some() { remembered.is_none() } else { demand.hidden_input && peak_output.is_none() };
        let worst_input = if is_unseen { input.max(known.max_input.unwrap_or(UNKNOWN_MAX_INPUT)) } else { input };

        let largest = known.largest_output().saturating_mul(1 + demand.more_choices as u64);
        let (output, worst_output) = match demand.output_cap {
            Some(cap) => (cap as u64, cap as u64),
            None => {
                let usual = usual_output_hold(largest, peak_output);
                (
                    usual.max(MIN_PRESUMED_OUTPUT).min(largest),
                    if peak_output.is_none() || scan.in_background { largest } else { usual },
                )
            }
        };
        let cost = |usage: Usage| Amount::of(&usage, &known.price);
        let most =
            cost(known.price.dearest(Usage { input: worst_input, output: worst_output, ..likely }, demand.cacheable));
        let promise = |need: Need| {
            let calls_like_this =
                need.tokens.map_or(need.calls.unwrap_or(1.0), |tokens| tokens / cost(likely).tokens.max(1.0));
            TaskReservation { amount: cost(likely).times(calls_like_this), calls: need.calls, idle: need.idle }
        };
        Some(BudgetRequest {
            budgets: as_they_apply(budgets, known),
            task: caller.task_hash,
            least: cost(Usage { output: 0, ..visible.map_or(likely, |visible| visible.likely) }).times(SURELY_AT_LEAST),
            presumed: cost(Usage { input, output: if scan.in_background { worst_output } else { output }, ..likely }),
            most,
            promise: caller.need.map(promise),
        })
    }
}
