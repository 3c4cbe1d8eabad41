//! Admission: decides which calls are sent, queued or rejected.

use std::collections::BTreeSet;

use super::capacity::Wait;
use super::turns::Head;
use super::warm_first::WarmFirst;
use super::{Blocker, CallId, Decision, Denial, Dispatch, Pool, Request};
use crate::{Priority, Time};

/// Every call may wait at least this long, so that the meters' safety margins never cause a rejection.
const MIN_WAIT_SECS: f64 = 0.1;
/// A call keeps its turn at the configured limits while its account delays it by no more than this.
const SHORT_ACCOUNT_WAIT_SECS: f64 = 1.0;

/// The result of examining the head of the queue.
enum QueueHead {
    Decided(CallId, Decision),
    /// No call can be decided yet. Holds when to check again, and what blocks the queue.
    Waits(Option<(Time, Blocker)>),
}

impl Pool {
    /// Creates the request's account if needed, expires idle reservations, and updates the copies of its meters.
    pub(super) fn prepare_to_decide(&mut self, request: &Request, now: Time) {
        self.open_account(request.account);
        self.reservations.expire(now);
        self.sync_derived_meters(request, now);
    }

    /// Decides a call at once, or queues it and returns `None`.
    pub fn request(&mut self, mut request: Request, now: Time) -> Option<Decision> {
        request.deadline = request.deadline.max(now + MIN_WAIT_SECS);
        self.prepare_to_decide(&request, now);
        if let Some(prepaid) = self.reservations.is_prepaid(request.task, request.account) {
            request.order.continuing = true;
            request.order.ahead |= prepaid;
        }
        if let Some(denial) = self.denial_for(&request, now) {
            return Some(Decision::Deny(denial));
        }
        if self.queue.len() == 0
            && self.wait(&request, now).is_none()
            && [Some(request.account), None].into_iter().all(|limits| self.turn_wait(limits, &request, now).is_none())
        {
            self.admit(&request, now);
            return Some(Decision::Go);
        }
        if (request.order.priority == Priority::Interactive || request.has_fallback) && !request.order.ahead {
            // Fail fast if the deadline will be missed, unless refunds from calls in flight could still make room.
            let (wait, blocker) = self.backlog(&request, now);
            if now + wait > request.deadline
                && (self.is_late_despite_refunds(&request, blocker, now) || self.waiting() > self.in_flight())
            {
                return Some(Decision::Deny(Denial::TooLong { wait, blocker }));
            }
        }
        self.queue.push(request, self.charges(&request), now);
        self.touch(request.account, false);
        None
    }

    /// Decides every queued call that can be decided.
    pub fn dispatch(&mut self, now: Time) -> Dispatch {
        let mut dispatch = Dispatch::default();
        self.expire_leases(now);
        self.reservations.expire(now);
        if std::mem::take(&mut self.newly_paused) {
            let waiters = self.queue.waiters();
            let denied = waiters.filter_map(|waiter| Some((waiter.request, self.denial_for(&waiter.request, now)?)));
            for (request, denial) in denied.collect::<Vec<_>>() {
                self.decide(request.call, Decision::Deny(denial), &mut dispatch, now);
            }
        }
        let were_ranked = self.ranked.clone();
        self.next_check = loop {
            match self.examine_head(now) {
                QueueHead::Decided(call, decision) => self.decide(call, decision, &mut dispatch, now),
                QueueHead::Waits(next) => break next,
            }
        };
        let oldest = self.queue.waiters().next().map(|waiter| waiter.request.call);
        dispatch.next = self.next_check.zip(oldest).map(|((at, blocker), oldest)| (at, oldest, blocker));
        for account in were_ranked.into_iter().chain(self.ranked.clone()) {
            if self.turns.has_new_rank() || self.accounts.get(&account).is_some_and(|state| state.turns.has_new_rank())
            {
                self.touch(account, true);
            }
        }
        dispatch
    }

    pub fn cancel(&mut self, call: CallId) {
        if let Some(waiter) = self.queue.remove(call) {
            self.touch(waiter.request.account, false);
        }
    }

    /// When a queued call stops waiting.
    pub fn deadline(&self, call: CallId) -> Option<Time> {
        self.queue.get(call).map(|waiter| waiter.request.deadline)
    }

    /// Dequeues a call at its deadline. Admits it if at most the gradual start (`Ramp`) delays it; else denies it.
    pub fn give_up(&mut self, call: CallId, now: Time) -> Option<Decision> {
        let request = self.queue.get(call)?.request;
        self.cancel(call);
        let (backlog, blocker) = self.backlog(&request, now);
        let (wait, blocker) = match self.wait(&request, now) {
            // The ramp-up is Tidegate's own precaution, not a provider limit, so it never causes a rejection.
            None | Some((_, Blocker::Ramp)) if backlog == 0.0 => {
                self.admit(&request, now);
                return Some(Decision::Go);
            }
            // A retry keeps its queue position, so report only the call's own wait, without the backlog.
            Some((_, call_blocker @ Blocker::Concurrency { .. })) => (1.0, call_blocker),
            Some((wait, call_blocker)) if call_blocker != Blocker::Ramp => {
                (if wait.is_finite() { wait } else { 1.0 }, call_blocker)
            }
            _ => (backlog.min(1.0), blocker),
        };
        Some(Decision::Deny(Denial::TooLong { wait, blocker }))
    }

    fn decide(&mut self, call: CallId, decision: Decision, dispatch: &mut Dispatch, now: Time) {
        match self.queue.get(call).map(|waiter| waiter.request) {
            Some(request) if decision == Decision::Go => self.admit(&request, now),
            _ => self.cancel(call),
        }
        dispatch.decided.push((call, decision));
    }

    /// When to recheck a call that has to `wait`.
    fn next_check(&self, request: &Request, (wait, blocker): Wait, now: Time) -> (Time, Blocker) {
        let at = if wait.is_finite() { now + wait } else { self.first_expiry.max(now + MIN_WAIT_SECS) };
        let next_probe = self.accounts[&request.account].learned.confidence.next_probe(now);
        (self.reservations.first_expiry().into_iter().chain(next_probe).fold(at, Time::min), blocker)
    }

    /// Finds the first queued call, in order of rank, that can be admitted or rejected.
    fn examine_head(&mut self, now: Time) -> QueueHead {
        let mut next: Option<(Time, Blocker)> = None;
        let mut blocked_accounts = BTreeSet::new();
        let mut last_rank = None;
        let mut only_reserved_may_go = false;
        self.turns.head = None;
        for account in self.ranked.drain(..) {
            self.accounts.get_mut(&account).into_iter().for_each(|state| state.turns.head = None);
        }
        while let Some((rank, request)) = self.queue.head_after(last_rank) {
            last_rank = Some(rank);
            let decided = |decision| QueueHead::Decided(request.call, decision);
            // Once a call waits for capacity that tasks have reserved, only those tasks' calls may pass it.
            if blocked_accounts.contains(&request.account) || (only_reserved_may_go && !request.order.continuing) {
                continue;
            }
            let room_wait = match self.warm_first(&request, now) {
                Some(WarmFirst::Yield) => continue,
                Some(WarmFirst::LeaveRoom(wait)) => Some(wait),
                None => None,
            };
            self.sync_derived_meters(&request, now);
            if let Some(denial) = self.denial_for(&request, now) {
                return decided(Decision::Deny(denial));
            }
            // A wait for an account's own limits blocks only that account. A wait for a configured limit blocks all.
            let (mut blocks_all, mut is_for_turn) = (false, false);
            let wait = if let Some(wait) = self.unreserved_wait(&request, now) {
                only_reserved_may_go = true;
                wait
            } else if let Some(wait) = self.account_wait(&request, now) {
                blocked_accounts.insert(request.account);
                wait
            } else if let Some(wait) = self.configured_wait(&request, now) {
                blocks_all = true;
                wait
            } else if let Some(wait) = room_wait {
                blocked_accounts.insert(request.account);
                wait
            } else if let Some(wait) = self.turn_wait(Some(request.account), &request, now) {
                blocked_accounts.insert(request.account);
                is_for_turn = true;
                wait
            } else if let Some(wait) = self.turn_wait(None, &request, now) {
                (blocks_all, is_for_turn) = (true, true);
                wait
            } else {
                return decided(Decision::Go);
            };
            let (seconds, blocker) = wait;
            self.rank(&request, blocks_all || only_reserved_may_go || seconds <= SHORT_ACCOUNT_WAIT_SECS, now);
            // A wait for a turn is only a guess, so it never causes a rejection.
            let is_late = !is_for_turn && now + seconds > request.deadline;
            if is_late && self.is_late_despite_refunds(&request, blocker, now) {
                return decided(Decision::Deny(Denial::TooLong { wait: seconds, blocker }));
            }
            // Another replica may yet give back an admission that lost a race, so check again after that.
            let after_withdrawals = (is_late && now < self.contested_until).then_some((self.contested_until, blocker));
            let checks = [next, Some(self.next_check(&request, wait, now)), after_withdrawals];
            next = checks.into_iter().flatten().min_by_key(|(at, _)| *at);
            if blocks_all {
                break;
            }
        }
        QueueHead::Waits(next)
    }

    /// Makes a waiting call the one that other replicas see first, unless an earlier call is.
    fn rank(&mut self, request: &Request, waits_for_pool: bool, now: Time) {
        let charges = self.task_need(request).unwrap_or_else(|| self.charges(request));
        let head = Head { rank: self.queue.fleet_rank(request, now), charges };
        if waits_for_pool && self.has_configured_limits() {
            self.turns.head.get_or_insert(head);
        }
        let turns = &mut self.open_account(request.account).turns;
        if turns.head.is_none() {
            turns.head = Some(head);
            self.ranked.push(request.account);
        }
    }
}
