//! What one attempt of a governed call is charged.

use tidegate_policy::{
    Account, Amount, Budget, CallId, Charge, Demand, Estimate, PoolId, Settlement, Time, Unreported, Usage,
};
use tidegate_wire::{Scan, UsageSeen, reference_hash};

use super::{Biller, NewJob};
use crate::call::Caller;
use crate::route::Target;

pub(crate) struct AttemptBill {
    pub biller: Biller,
    pub seen: UsageSeen,
    lane: (PoolId, Account),
    demand: Demand,
    references: Option<u64>,
    sent: Time,
    /// Set if the provider goes on with the call by itself.
    job: Option<Box<NewJob>>,
}

impl AttemptBill {
    pub fn new(biller: Biller, target: &Target, scan: &Scan, caller: &Caller) -> Box<AttemptBill> {
        let mut bill = Box::new(AttemptBill {
            seen: UsageSeen::default(),
            lane: (target.pool, target.account),
            demand: scan.demand,
            references: scan.references,
            sent: biller.engine.clock.now(),
            job: None,
            biller,
        });
        if scan.in_background {
            let Estimate { likely, most_input, .. } = bill.estimate(&scan.demand);
            let output = scan.demand.output_cap.map_or(bill.biller.price.largest_output(), |cap| cap as u64);
            let most = Usage { input: most_input + bill.remembered_input(), output, ..likely };
            bill.job = Some(Box::new(NewJob::in_background(&bill.biller.engine, target, caller, most)));
        }
        bill
    }

    fn estimate(&self, demand: &Demand) -> Estimate {
        self.biller.engine.fleet.limiter_state().estimate(self.lane.0, self.lane.1, demand)
    }

    fn remembered_input(&self) -> u64 {
        self.references.and_then(|names| self.biller.engine.fleet.limiter_state().hidden_input(names)).unwrap_or(0)
    }

    /// Keeps how much input a later call will bring in by naming the same things, or this call's answer.
    fn remember(&self, usage: &Usage) {
        let visible =
            self.references.map(|_| self.estimate(&Demand { hidden_input: false, ..self.demand }).likely.input);
        let whole = usage.input.saturating_add(usage.output);
        let own = self.seen.id.as_ref().map(|id| (reference_hash(id.as_bytes()), whole));
        let named = self.references.zip(visible).map(|(names, visible)| (names, whole.saturating_sub(visible)));
        for (names, tokens) in own.into_iter().chain(named) {
            self.biller.engine.fleet.limiter_state().note_hidden_input(names, tokens);
        }
    }

    /// `None` if it has cost nothing, or has become a job that holds `held` in the place of `call`.
    pub fn close(&mut self, ending: Settlement, call: CallId, budgets: &[Budget], held: Amount) -> Option<Charge> {
        let UsageSeen { report, is_final, output_shown, id } = &self.seen;
        if let Some(report) = report.as_ref().filter(|_| *is_final) {
            self.remember(&report.usage);
            return Some(self.biller.charge_for(report));
        }
        let so_far = report.as_ref().map(|report| report.usage);
        if matches!(ending, Settlement::Rejected | Settlement::NotSent) {
            return so_far.map(|usage| self.biller.guess(usage));
        }
        if let Some(job) = self.job.take().filter(|_| !is_final) {
            let worst = self.biller.guess(job.worst_case());
            let most = held.with(worst.amount(), f64::max);
            let is_followed = id.as_ref().is_some_and(|id| job.open(id, &self.biller, call, budgets, most));
            return (!is_followed).then_some(worst);
        }
        let cut_after = (!is_final).then(|| self.biller.engine.clock.now().since(self.sent));
        let mut estimate = self.estimate(&self.demand);
        let hidden = self.remembered_input();
        (estimate.likely.input, estimate.most_input) =
            (estimate.likely.input.max(hidden), estimate.most_input + hidden);
        let unreported = Unreported { so_far, output_shown: *output_shown, cut_after };
        Some(self.biller.guess(unreported.usage(&self.demand, &estimate, self.biller.price.largest_output())))
    }
}
