//! The charge for one attempt of a queued call.

use tidegate_policy::{
    Account, Amount, Budget, CallId, Charge, Demand, Estimate, PoolId, Settlement, Time, Unreported, Usage,
};
use tidegate_wire::{Scan, UsageSeen, reference_hash};

use super::{Biller, NewJob};
use crate::caller::Caller;
use crate::limiter::Bill;
use crate::route::Target;

pub(crate) struct AttemptBill {
    biller: Biller,
    seen: UsageSeen,
    pool_account: (PoolId, Account),
    demand: Demand,
    references: Option<u64>,
    sent: Time,
    /// Set if the provider runs the call in the background.
    job: Option<Box<NewJob>>,
}

impl AttemptBill {
    pub fn new(biller: Biller, target: &Target, scan: &Scan, caller: &Caller) -> Box<AttemptBill> {
        let mut bill = Box::new(AttemptBill {
            seen: UsageSeen::default(),
            pool_account: (target.pool, target.account),
            demand: scan.demand,
            references: scan.references,
            sent: biller.billing.clock.now(),
            job: None,
            biller,
        });
        if scan.in_background {
            let Estimate { likely, most_input, .. } = bill.estimate(&scan.demand);
            let output = scan.demand.output_cap.map_or(bill.biller.price.largest_output(), |cap| cap as u64);
            let most = Usage { input: most_input + bill.remembered_input(), output, ..likely };
            bill.job = Some(Box::new(NewJob::in_background(&bill.biller.billing, target, caller, most)));
        }
        bill
    }

    fn estimate(&self, demand: &Demand) -> Estimate {
        self.biller.billing.limiter.limiter_state().estimate(self.pool_account.0, self.pool_account.1, demand)
    }

    fn remembered_input(&self) -> u64 {
        self.references.and_then(|names| self.biller.billing.limiter.limiter_state().hidden_input(names)).unwrap_or(0)
    }

    /// Records how many input tokens a later call adds by referring to the same stored items, or to this call's answer.
    fn record_hidden_input(&self, usage: &Usage) {
        let visible =
            self.references.map(|_| self.estimate(&Demand { hidden_input: false, ..self.demand }).likely.input);
        let whole = usage.input.saturating_add(usage.output);
        let own = self.seen.id.as_ref().map(|id| (reference_hash(id.as_bytes()), whole));
        let named = self.references.zip(visible).map(|(names, visible)| (names, whole.saturating_sub(visible)));
        for (names, tokens) in own.into_iter().chain(named) {
            self.biller.billing.limiter.limiter_state().note_hidden_input(names, tokens);
        }
    }
}

impl Bill for AttemptBill {
    fn note_usage(&mut self, seen: UsageSeen) {
        self.seen = seen;
    }

    fn report(&self, charge: Charge, budgets: &[Budget]) {
        self.biller.report(charge, budgets);
    }

    fn close(&mut self, settlement: Settlement, call: CallId, budgets: &[Budget], held: Amount) -> Option<Charge> {
        let UsageSeen { report, is_final, output_shown, id } = &self.seen;
        if let Some(report) = report.as_ref().filter(|_| *is_final) {
            self.record_hidden_input(&report.usage);
            return Some(self.biller.charge_for(report));
        }
        let so_far = report.as_ref().map(|report| report.usage);
        if matches!(settlement, Settlement::Rejected | Settlement::NotSent) {
            return so_far.map(|usage| self.biller.guess(usage));
        }
        if let Some(job) = self.job.take().filter(|_| !is_final) {
            let worst = self.biller.guess(job.worst_case());
            let most = held.with(worst.amount(), f64::max);
            let is_followed = id.as_ref().is_some_and(|id| job.open(id, &self.biller, call, budgets, most));
            return (!is_followed).then_some(worst);
        }
        let cut_after = (!is_final).then(|| self.biller.billing.clock.now().since(self.sent));
        let mut estimate = self.estimate(&self.demand);
        let hidden = self.remembered_input();
        (estimate.likely.input, estimate.most_input) =
            (estimate.likely.input.max(hidden), estimate.most_input + hidden);
        let unreported = Unreported { so_far, output_shown: *output_shown, cut_after };
        Some(self.biller.guess(unreported.usage(&self.demand, &estimate, self.biller.price.largest_output())))
    }
}
