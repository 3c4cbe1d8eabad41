//! Calls in flight. Each holds a *lease* on its concurrency slot, which expires unless the call renews it or ends.

use super::account::AccountCall;
use super::pool_row::units_of;
use super::{Account, CallId, Pool, PoolChange, ProviderFeedback, Request, Requeue, Settlement, Verdict};
use crate::sharing::Urgency;
use crate::{Time, Usage};

#[derive(Clone, Debug)]
pub(super) struct Lease {
    pub request: Request,
    pub account_call: AccountCall,
    pub expires: Time,
    /// The call was charged to its task's reservation.
    pub reserved: bool,
    /// The lease was granted while this replica was cut off from the others, and charged in full to its share.
    in_partition: bool,
    /// The `changes` of the account's turns and of the pool's when the lease was granted.
    pub peer_changes: [u64; 2],
}

impl Pool {
    pub(super) fn admit(&mut self, request: &Request, now: Time) {
        let waited = self.queue.get(request.call).map_or(0.0, |waiter| now.since(waiter.joined));
        let peer_agents = self.turns.loads[request.order.priority as usize].agents;
        self.queue.serve(request, self.fair_queue_weight(request, &self.charges(request)), peer_agents, now);
        self.served[request.order.priority as usize] += u32::from(self.turns.waiting() > 0);
        self.start_call(request, waited, now);
        if let (Some((_, share)), Some(lease)) = (&mut self.partition, self.leases.get_mut(&request.call)) {
            share.take(request.account, |limit, _| lease.account_call.charges[limit.resource], now);
            lease.in_partition = true;
        }
        self.changes.push(PoolChange::Admitted { request: *request });
    }

    /// Charges a call and grants its lease. `waited` is the time spent queued.
    pub(super) fn start_call(&mut self, request: &Request, waited: f64, now: Time) {
        let Request { account, task, demand, .. } = *request;
        self.open_account(account);
        self.sync_derived_meters(request, now);
        let state = self.open_account(account);
        state.learned.circuit = Some(request.circuit);
        let (account_call, account_changes) = (state.send(demand, waited, now), state.turns.changes);
        self.configured.take(&account_call.charges, now);
        self.peer_calls.record_sent(units_of(&account_call.charges));
        self.turns.record_admission();
        self.touch(account, false);
        if let Some(need) = request.need.filter(|_| !self.reservations.has(task, account)) {
            self.reservations.open(task, account, &need, &account_call.charges, now);
        }
        let reserved = self.reservations.take(task, account, &account_call.charges, now);
        self.last_admission = self.last_admission.max(now);
        let expires = now + request.lease;
        self.first_expiry = if self.leases.is_empty() { expires } else { self.first_expiry.min(expires) };
        let peer_changes = [account_changes, self.turns.changes];
        let lease = Lease { request: *request, account_call, expires, reserved, in_partition: false, peer_changes };
        self.leases.insert(request.call, lease.into());
    }

    /// Records the provider's response to a call that is still running, such as a stream that has started.
    pub fn answer(&mut self, call: CallId, answer: ProviderFeedback, now: Time) {
        self.apply_feedback(call, &answer, now);
        self.changes.push(PoolChange::Answered { call, answer });
    }

    /// Learns the tokenizer from the usage at the start of a stream, if no call has ended yet to show it.
    pub fn calibrate(&mut self, call: CallId, usage: &Usage) {
        if let Some(Request { account, demand, .. }) = self.leases.get(&call).map(|lease| lease.request)
            && let Some(state) = self.accounts.get_mut(&account)
            && !state.learned.calibration.knows_tokenizer()
        {
            state.learned.calibration.learn_input(&demand, &demand.clamp_to_plausible(usage));
        }
    }

    /// Ends a lease. `answer` is the provider's response, or `None` if there was none or it is already recorded.
    pub fn finish(&mut self, call: CallId, answer: Option<ProviderFeedback>, ending: Settlement, now: Time) -> Requeue {
        let requeue = self.end_lease(call, answer.as_ref(), &ending, now);
        self.changes.push(PoolChange::Finished { call, answer, ending });
        requeue
    }

    pub fn renew(&mut self, call: CallId, expires: Time) {
        self.changes.push(PoolChange::Renewed { call });
        if let Some(lease) = self.leases.get_mut(&call) {
            lease.expires = lease.expires.max(expires);
        }
    }

    pub(super) fn apply_feedback(&mut self, call: CallId, answer: &ProviderFeedback, now: Time) -> Requeue {
        let Some(Lease { request, account_call, .. }) = self.leases.get_mut(&call).map(Box::as_mut) else {
            return Requeue::Unchanged;
        };
        let account = request.account;
        let Some(state) = self.accounts.get_mut(&account) else { return Requeue::Unchanged };
        let (paused_before, lessons_before) = (state.learned.pause_state.paused_until(), state.learned.lessons());
        let requeue = state.record_feedback(account_call, answer, now);
        let (until, has_learned) =
            (state.learned.pause_state.paused_until(), state.learned.lessons() != lessons_before);
        if has_learned {
            state.knowledge.note_lesson(now);
        }
        self.touch(account, has_learned || matches!(answer.verdict, Verdict::Throttled { .. }));
        if until > paused_before {
            // Pause all of the pool's models for this API key. Other API keys have their own quotas.
            let same_credential = Account { model: 0, ..account }..=Account { model: u64::MAX, ..account };
            for (account, state) in self.accounts.range_mut(same_credential) {
                state.learned.pause_state.pause(until, now);
                state.knowledge.note_lesson(now);
                self.touched.push((*account, Urgency::Now));
            }
            self.newly_paused = true;
        }
        requeue
    }

    pub(super) fn end_lease(
        &mut self,
        call: CallId,
        answer: Option<&ProviderFeedback>,
        ending: &Settlement,
        now: Time,
    ) -> Requeue {
        // Settle first: a header reading is more informative once the call's actual size is known.
        if let Some(Lease { request, account_call, reserved, in_partition, .. }) =
            self.leases.get_mut(&call).map(Box::as_mut)
            && let Some(state) = self.accounts.get_mut(&request.account)
        {
            let (account, reserved_charges, sent) = (request.account, account_call.charges, account_call.sent.at);
            state.settle(account_call, ending, now);
            let extra = account_call.charges.minus(&reserved_charges);
            self.configured.correct(&extra, sent, now);
            let failed = matches!(ending, Settlement::Rejected | Settlement::NotSent);
            self.peer_calls.record_settled(units_of(&reserved_charges), units_of(&account_call.charges), failed);
            self.reservations.settle(reserved.then_some(request.task), account, &extra, failed, sent, now);
            if let Some((replicas, share)) = &mut self.partition {
                // This call was admitted before the partition and then not sent. Its charge was split among the
                // replicas' shares, and the others cannot see the withdrawal, so refund only 1/replicas of it.
                let withdrawn = !*in_partition && *ending == Settlement::NotSent;
                let part = if withdrawn { f64::from(*replicas).recip() } else { 1.0 };
                share.correct(account, |limit, _| part * extra[limit.resource], sent, now);
            }
        }
        let requeue = answer.map_or(Requeue::Unchanged, |answer| self.apply_feedback(call, answer, now));
        if let Some(lease) = self.leases.remove(&call)
            && let Some(state) = self.accounts.get_mut(&lease.request.account)
        {
            state.release_slot(&lease.account_call);
            self.touch(lease.request.account, *ending == Settlement::NotSent);
        }
        requeue
    }

    /// Extends all leases after the clock jumps forward, so that they do not expire early.
    pub(crate) fn postpone_leases(&mut self, seconds: f64) {
        self.leases.values_mut().for_each(|lease| lease.expires = lease.expires + seconds);
    }

    pub(super) fn expire_leases(&mut self, now: Time) {
        if now < self.first_expiry || self.leases.is_empty() {
            return;
        }
        let expired = self.leases.iter().filter(|(_, lease)| lease.expires <= now).map(|(call, _)| *call);
        for call in expired.collect::<Vec<_>>() {
            self.end_lease(call, None, &Settlement::Unknown, now);
        }
        self.first_expiry = self.leases.values().map(|lease| lease.expires).min().unwrap_or(now);
    }
}
