//! Deciding who goes.

use std::collections::BTreeSet;

use super::capacity::Wait;
use super::{Blocker, CallId, Decision, Denial, Dispatch, Pool, PoolChange, Request};
use crate::{Priority, Time};

/// Margins against jitter are our own caution and never a reason to refuse, so every call may wait this long.
const GRACE: f64 = 0.1;
/// Seconds that another replica may leave its turn unused before this one's calls pass it. It may be dead.
const OTHERS_DELAY: f64 = 0.5;

/// What the front of the queue comes to.
enum QueueHead {
    Decided(CallId, Decision),
    /// Another replica's call could go.
    Theirs,
    Waits(Option<(Time, Blocker)>),
}

impl Pool {
    /// Decides a call at once, or queues it and returns `None`.
    pub fn request(&mut self, mut request: Request, now: Time) -> Option<Decision> {
        request.deadline = request.deadline.max(now + GRACE);
        self.open_lane(request.account);
        self.reservations.lapse(now);
        self.follow_limits(&request, now);
        if let Some(prepaid) = self.reservations.is_prepaid(request.task, request.account) {
            request.order.continuing = true;
            request.order.ahead |= prepaid;
        }
        if let Some(denial) = self.rules_out(&request, now) {
            return Some(Decision::Deny(denial));
        }
        if self.queue.len() == 0 && self.wait(&request, now).is_none() {
            self.admit(&request, now);
            return Some(Decision::Go);
        }
        if (request.order.priority == Priority::Interactive || request.has_fallback) && !request.order.ahead {
            // Someone is watching, and would rather hear now. Calls in flight may yet hand tokens back, though.
            let (wait, blocker) = self.backlog(&request, now);
            if now + wait > request.deadline
                && (self.is_firm(&request, blocker, now) || self.queue.len() > self.in_flight())
            {
                return Some(Decision::Deny(Denial::TooLong { wait, blocker }));
            }
        }
        let tag = self.queue.tag_for(&request);
        self.queue.push(request, tag, self.charges(&request), now);
        self.changes.push(PoolChange::Queued { request, tag });
        None
    }

    /// Decides every queued call of this replica that can be decided.
    pub fn dispatch(&mut self, now: Time) -> Dispatch {
        let mut dispatch = Dispatch::default();
        self.expire_leases(now);
        self.reservations.lapse(now);
        if std::mem::take(&mut self.newly_held) {
            let own = self.queue.among(self.me.calls());
            let ruled_out = own.filter_map(|waiter| Some((waiter.request, self.rules_out(&waiter.request, now)?)));
            for (request, denial) in ruled_out.collect::<Vec<_>>() {
                self.decide(request.call, Decision::Deny(denial), &mut dispatch, now);
            }
        }
        while let Some(oldest) = self.oldest_own_waiter() {
            let front = match self.front(now) {
                QueueHead::Theirs => self.pass_theirs(&oldest, now),
                front => {
                    self.their_turn = None;
                    front
                }
            };
            match front {
                QueueHead::Decided(call, decision) => self.decide(call, decision, &mut dispatch, now),
                QueueHead::Waits(next) => {
                    dispatch.next = next.map(|(at, blocker)| (at, oldest.call, blocker));
                    break;
                }
                QueueHead::Theirs => break,
            }
        }
        dispatch
    }

    /// Takes a call out of the queue.
    pub fn cancel(&mut self, call: CallId) {
        if self.queue.remove(call).is_some() {
            self.changes.push(PoolChange::Left { call });
        }
    }

    /// When a queued call stops waiting.
    pub fn deadline(&self, call: CallId) -> Option<Time> {
        self.queue.get(call).map(|waiter| waiter.request.deadline)
    }

    /// Takes a call whose deadline has come out of the queue, and says what it was waiting for.
    pub fn give_up(&mut self, call: CallId, now: Time) -> Option<Decision> {
        let request = self.queue.get(call)?.request;
        self.cancel(call);
        let (backlog, blocker) = self.backlog(&request, now);
        let (wait, blocker) = match self.wait(&request, now) {
            // A gradual start is our own caution, not the provider's limit.
            None | Some((_, Blocker::Ramp)) if backlog == 0.0 => {
                self.admit(&request, now);
                return Some(Decision::Go);
            }
            // It will keep its place, so only its own need stands between it and its turn.
            Some((_, own @ Blocker::Concurrency { .. })) => (1.0, own),
            Some((wait, own)) if own != Blocker::Ramp => (if wait.is_finite() { wait } else { 1.0 }, own),
            _ => (backlog.min(1.0), blocker),
        };
        Some(Decision::Deny(Denial::TooLong { wait, blocker }))
    }

    fn oldest_own_waiter(&self) -> Option<Request> {
        self.queue.among(self.me.calls()).next().map(|waiter| waiter.request)
    }

    fn decide(&mut self, call: CallId, decision: Decision, dispatch: &mut Dispatch, now: Time) {
        match self.queue.get(call).map(|waiter| waiter.request) {
            Some(request) if decision == Decision::Go => self.admit(&request, now),
            _ => self.cancel(call),
        }
        dispatch.decided.push((call, decision));
    }

    /// When to look again at a call that has to `wait`.
    fn due(&self, request: &Request, (wait, blocker): Wait, now: Time) -> (Time, Blocker) {
        let at = if wait.is_finite() { now + wait } else { self.first_expiry.max(now + GRACE) };
        let test = self.accounts[&request.account].learned.trust.ends(now);
        (self.reservations.first_lapse().into_iter().chain(test).fold(at, Time::min), blocker)
    }

    fn front(&mut self, now: Time) -> QueueHead {
        let mut next: Option<(Time, Blocker)> = None;
        let (mut blocked, mut last) = (BTreeSet::new(), None);
        let mut new_work_waits = false;
        while let Some((standing, request)) = self.queue.head_after(last) {
            last = Some(standing);
            let own = request.call.replica() == self.me;
            // A call that waits for room beside reservations does not hold up the tasks that have them.
            if blocked.contains(&request.account) || (new_work_waits && !request.order.continuing) {
                continue;
            }
            self.follow_limits(&request, now);
            if let Some(denial) = self.rules_out(&request, now) {
                return if own { QueueHead::Decided(request.call, Decision::Deny(denial)) } else { QueueHead::Theirs };
            }
            // An account that must wait for itself holds up no other. One that waits for the ceiling is next at it.
            let (wait, holds_all) = if let Some(wait) = self.reserved_wait(&request, now) {
                new_work_waits = true;
                (wait, false)
            } else if let Some(wait) = self.lane_wait(&request, now) {
                blocked.insert(request.account);
                (wait, false)
            } else if let Some(wait) = self.ceiling_wait(&request, now) {
                (wait, true)
            } else {
                return if own { QueueHead::Decided(request.call, Decision::Go) } else { QueueHead::Theirs };
            };
            let is_late = own && now + wait.0 > request.deadline;
            if is_late && self.is_firm(&request, wait.1, now) {
                return QueueHead::Decided(
                    request.call,
                    Decision::Deny(Denial::TooLong { wait: wait.0, blocker: wait.1 }),
                );
            }
            let may_be_firm = (is_late && now < self.contested_until).then_some((self.contested_until, wait.1));
            next = next.into_iter().chain([self.due(&request, wait, now)]).chain(may_be_firm).min_by_key(|(at, _)| *at);
            if holds_all {
                break;
            }
        }
        QueueHead::Waits(next)
    }

    /// Lets a call go out of turn if that costs nobody anything, or if the other replica does not take its turn.
    fn pass_theirs(&mut self, request: &Request, now: Time) -> QueueHead {
        let overdue = *self.their_turn.get_or_insert(now) + OTHERS_DELAY;
        if now < overdue && !self.has_room(request, &self.queue.total(), self.queue.len(), now) {
            return QueueHead::Waits(Some((overdue, self.backlog(request, now).1)));
        }
        self.follow_limits(request, now);
        match (self.rules_out(request, now), self.wait(request, now)) {
            (Some(denial), _) => QueueHead::Decided(request.call, Decision::Deny(denial)),
            (None, Some(wait)) => QueueHead::Waits(Some(self.due(request, wait, now))),
            (None, None) => QueueHead::Decided(request.call, Decision::Go),
        }
    }
}
