//! The charge for one attempt of a queued call.

use tidegate_policy::{
    Account, Amount, Budget, CallId, Charge, Demand, Estimate, PoolId, Settlement, Time, Unreported, Usage,
};
use tidegate_wire::{Scan, UsageSeen, reference_hash};

use super::Biller;
use super::job::{JobKind, NewJob};
use crate::caller::Caller;
use crate::limiter::Bill;
use crate::route::Target;

pub(crate) struct AttemptBill {
    biller: Biller,
    usage_seen: UsageSeen,
    pool: PoolId,
    account: Account,
    demand: Demand,
    /// A hash of the ids by which the call refers to input that the provider stores.
    references: Option<u64>,
    sent_at: Time,
    /// Set if the provider runs the call in the background.
    job: Option<Box<NewJob>>,
}

impl AttemptBill {
    pub fn new(biller: Biller, target: &Target, scan: &Scan, caller: &Caller) -> Box<AttemptBill> {
        let mut bill = Box::new(AttemptBill {
            usage_seen: UsageSeen::default(),
            pool: target.pool,
            account: target.account,
            demand: scan.demand,
            references: scan.references,
            sent_at: biller.billing.clock.now(),
            job: None,
            biller,
        });
        if scan.in_background {
            let Estimate { likely, max_input, .. } = bill.estimate(&scan.demand);
            let output = scan.demand.output_cap.map_or(bill.biller.price.max_output_or_default(), |cap| cap as u64);
            let worst_case = Usage { input: max_input + bill.known_hidden_input(), output, ..likely };
            let job = NewJob::new(&bill.biller.billing, JobKind::Background, target, caller, worst_case);
            bill.job = Some(Box::new(job));
        }
        bill
    }

    fn estimate(&self, demand: &Demand) -> Estimate {
        self.biller.billing.limiter.limiter_state().estimate(self.pool, self.account, demand)
    }

    fn known_hidden_input(&self) -> u64 {
        let limiter = &self.biller.billing.limiter;
        self.references.and_then(|references| limiter.limiter_state().hidden_input(references)).unwrap_or(0)
    }

    /// Hidden input is content that the provider stores and a request names only by id. Records its size, for later
    /// estimates: that of the items that this call names, and that of this call with its answer.
    fn record_hidden_input(&self, usage: &Usage) {
        let total_tokens = usage.input.saturating_add(usage.output);
        let own_answer = self.usage_seen.id.as_ref().map(|id| (reference_hash(id.as_bytes()), total_tokens));
        let referenced = self.references.map(|references_hash| {
            let visible = self.estimate(&Demand { hidden_input: false, ..self.demand }).likely.input;
            (references_hash, total_tokens.saturating_sub(visible))
        });
        for (references_hash, tokens) in own_answer.into_iter().chain(referenced) {
            self.biller.billing.limiter.limiter_state().note_hidden_input(references_hash, tokens);
        }
    }
}

impl Bill for AttemptBill {
    fn note_usage(&mut self, seen: UsageSeen) {
        self.usage_seen = seen;
    }

    fn report(&self, charge: Charge, budgets: &[Budget]) {
        self.biller.report(charge, budgets);
    }

    fn close(&mut self, settlement: Settlement, call: CallId, budgets: &[Budget], held: Amount) -> Option<Charge> {
        let UsageSeen { report, is_final, streamed_output_tokens, id } = &self.usage_seen;
        if let Some(report) = report.as_ref().filter(|_| *is_final) {
            self.record_hidden_input(&report.usage);
            return Some(self.biller.charge_for(report));
        }
        let so_far = report.as_ref().map(|report| report.usage);
        if matches!(settlement, Settlement::Rejected | Settlement::NotSent) {
            return so_far.map(|usage| self.biller.guess(usage));
        }
        if let Some(job) = self.job.take().filter(|_| !is_final) {
            let worst_charge = self.biller.guess(job.worst_case());
            let worst_case = held.with(worst_charge.amount(), f64::max);
            let is_tracked = id.as_ref().is_some_and(|id| job.open(id, &self.biller, call, budgets, worst_case));
            return (!is_tracked).then_some(worst_charge);
        }
        let cut_after = (!is_final).then(|| self.biller.billing.clock.now().since(self.sent_at));
        let mut estimate = self.estimate(&self.demand);
        let hidden = self.known_hidden_input();
        estimate.likely.input = estimate.likely.input.max(hidden);
        estimate.max_input += hidden;
        let unreported = Unreported { so_far, streamed_output_tokens: *streamed_output_tokens, cut_after };
        Some(self.biller.guess(unreported.usage(&self.demand, &estimate, self.biller.price.max_output_or_default())))
    }
}
