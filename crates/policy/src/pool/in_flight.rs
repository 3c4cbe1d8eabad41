//! Calls in flight, from their lease to their settlement.

use serde::{Deserialize, Serialize};

use super::account::AccountCall;
use super::{Account, CallId, Pool, PoolChange, ProviderFeedback, Request, Requeue, Settlement};
use crate::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Lease {
    pub request: Request,
    pub flight: AccountCall,
    pub expires: Time,
    /// It drew on its task's reservation.
    pub reserved: bool,
    /// It was granted while this replica was alone, and its share paid for all of it.
    from_share: bool,
    /// How many calls of other replicas had been heard of when it was granted.
    pub others_before: u64,
}

impl Pool {
    pub(super) fn admit(&mut self, request: &Request, now: Time) {
        let waited = self.queue.get(request.call).map_or(0.0, |waiter| now.since(waiter.joined));
        let turn = self.queue.turn(request, self.share_of(request, &self.charges(request)));
        self.queue.take_turn(request, turn);
        self.launch(request, Some(waited), now);
        if let (Some((_, share)), Some(lease)) = (&mut self.alone, self.leases.get_mut(&request.call)) {
            share.take(request.account, |limit, _| lease.flight.charges[limit.resource], now);
            lease.from_share = true;
        }
        self.changes.push(PoolChange::Admitted { request: *request, waited, turn });
    }

    /// Charges a call and gives it a lease. `waited` is missing for news so old that headers have shown the call.
    pub(super) fn launch(&mut self, request: &Request, waited: Option<f64>, now: Time) {
        let Request { account, task, demand, .. } = *request;
        self.open_lane(account);
        self.follow_limits(request, now);
        let account_state = self.open_lane(account);
        account_state.learned.circuit = Some(request.circuit);
        let flight = match waited {
            Some(waited) => account_state.send(demand, waited, now),
            None => account_state.adopt(demand, now),
        };
        match waited {
            Some(_) => self.ceiling.take(&flight.charges, now),
            None => self.ceiling.take_late(&flight.charges, now),
        }
        if let Some(need) = request.need.filter(|_| self.reservations.is_prepaid(task, account).is_none()) {
            self.reservations.open(task, account, &need, &flight.charges, now);
        }
        let reserved = self.reservations.take(task, account, &flight.charges, now);
        self.latest = self.latest.max(now);
        self.lease(request, flight, reserved, now);
    }

    pub(super) fn lease(&mut self, request: &Request, flight: AccountCall, reserved: bool, now: Time) {
        let expires = now + request.lease;
        self.first_expiry = if self.leases.is_empty() { expires } else { self.first_expiry.min(expires) };
        let others_before = self.admissions_by_others;
        let lease = Lease { request: *request, flight, expires, reserved, from_share: false, others_before };
        self.leases.insert(request.call, lease.into());
    }

    /// Takes in the provider's verdict on a call that goes on, such as a stream that has begun.
    pub fn answer(&mut self, call: CallId, answer: ProviderFeedback, now: Time) {
        self.hear(call, &answer, now);
        self.changes.push(PoolChange::Answered { call, answer });
    }

    /// Ends a lease. `answer` is the provider's verdict, unless there was none or it has been given.
    pub fn finish(&mut self, call: CallId, answer: Option<ProviderFeedback>, ending: Settlement, now: Time) -> Requeue {
        let requeue = self.land(call, answer.as_ref(), &ending, now);
        self.changes.push(PoolChange::Finished { call, answer, ending });
        requeue
    }

    pub fn renew(&mut self, call: CallId, expires: Time) {
        self.extend(call, expires);
        self.changes.push(PoolChange::Renewed { call, expires });
    }

    pub(super) fn extend(&mut self, call: CallId, expires: Time) {
        if let Some(lease) = self.leases.get_mut(&call) {
            lease.expires = lease.expires.max(expires);
        }
    }

    pub(super) fn hear(&mut self, call: CallId, answer: &ProviderFeedback, now: Time) -> Requeue {
        let Some(Lease { request, flight, .. }) = self.leases.get_mut(&call).map(Box::as_mut) else {
            return Requeue::Unchanged;
        };
        let account = request.account;
        let Some(account_state) = self.accounts.get_mut(&account) else { return Requeue::Unchanged };
        let paused_before = account_state.learned.hold.paused_until();
        let requeue = account_state.answer(flight, answer, now);
        let until = account_state.learned.hold.paused_until();
        if until > paused_before {
            // Models that share a pool share its pause. Another credential's quota is its own.
            let same_credential = Account { model: 0, ..account }..=Account { model: u64::MAX, ..account };
            self.accounts
                .range_mut(same_credential)
                .for_each(|(_, account_state)| account_state.learned.hold.pause(until, now));
            self.newly_held = true;
        }
        requeue
    }

    pub(super) fn land(
        &mut self,
        call: CallId,
        answer: Option<&ProviderFeedback>,
        ending: &Settlement,
        now: Time,
    ) -> Requeue {
        // Settling comes first: a reading says more once the call's real size is known.
        if let Some(Lease { request, flight, reserved, from_share, .. }) = self.leases.get_mut(&call).map(Box::as_mut)
            && let Some(account_state) = self.accounts.get_mut(&request.account)
        {
            let (account, before, sent) = (request.account, flight.charges, flight.sent.at);
            account_state.settle(flight, ending, now);
            let extra = flight.charges.minus(&before);
            self.ceiling.correct(&extra, sent, now);
            let failed = matches!(ending, Settlement::Rejected | Settlement::NotSent);
            self.reservations.settle(reserved.then_some(request.task), account, &extra, failed, sent, now);
            if let Some((ways, share)) = self.alone.as_mut().filter(|_| call.replica() == self.me) {
                // The others never heard of a call that was withdrawn at the split, so their shares paid none of it.
                let withdrawn = !*from_share && *ending == Settlement::NotSent;
                let part = if withdrawn { f64::from(*ways).recip() } else { 1.0 };
                share.correct(account, |limit, _| part * extra[limit.resource], sent, now);
            }
        }
        let requeue = answer.map_or(Requeue::Unchanged, |answer| self.hear(call, answer, now));
        if let Some(lease) = self.leases.remove(&call)
            && let Some(account_state) = self.accounts.get_mut(&lease.request.account)
        {
            account_state.land(&lease.flight);
        }
        requeue
    }

    /// The clock has jumped ahead, and the calls in flight are none the older.
    pub(crate) fn postpone_leases(&mut self, seconds: f64) {
        self.leases.values_mut().for_each(|lease| lease.expires = lease.expires + seconds);
    }

    pub(super) fn expire_leases(&mut self, now: Time) {
        if now < self.first_expiry || self.leases.is_empty() {
            return;
        }
        let expired = self.leases.iter().filter(|(_, lease)| lease.expires <= now).map(|(call, _)| *call);
        for call in expired.collect::<Vec<_>>() {
            self.land(call, None, &Settlement::Unknown, now);
        }
        self.first_expiry = self.leases.values().map(|lease| lease.expires).min().unwrap_or(now);
    }
}
