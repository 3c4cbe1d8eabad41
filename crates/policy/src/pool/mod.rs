//! One provider quota: a queue in front of its meters.

mod ceiling;
mod hold;
mod lane;
mod protocol;
mod queue;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use ceiling::Ceiling;
use ceiling::CeilingMeters;
use lane::{Flight, Lane, Learned};
pub use protocol::*;
use queue::Queue;

use crate::metering::Charges;
use crate::{Limit, Metering, Priority, Resource, Source, Time};

/// Timers are no finer than this many seconds, so a shorter wait is none.
const NO_WAIT: f64 = 0.0005;
/// Margins against jitter are our own caution and never a reason to refuse, so every call may wait this long.
const GRACE: f64 = 0.1;
/// Beyond this many accounts in one pool, the idle ones are forgotten.
const MOST_ACCOUNTS: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Lease {
    account: Account,
    flight: Flight,
    expires: Time,
}

/// The part of a pool that outlives a restart: what it has spent, and what it has learned.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Memory {
    ceiling: CeilingMeters,
    accounts: Vec<(Account, Learned)>,
}

/// A pool's whole state, as a value.
///
/// A call enters by [`request`](Pool::request), which decides at once or queues it. Queued calls are decided by
/// [`dispatch`](Pool::dispatch), to be called after every change and at the time that it names; a call that stops
/// waiting leaves by [`cancel`](Pool::cancel) or [`give_up`](Pool::give_up). An admitted call holds a lease until
/// [`finish`](Pool::finish). A stream reports its start earlier, by [`answer`](Pool::answer).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pool {
    preset: Metering,
    ceiling: CeilingMeters,
    lanes: BTreeMap<Account, Lane>,
    queue: Queue,
    leases: BTreeMap<CallId, Lease>,
    /// No lease expires before this.
    first_expiry: Time,
    /// Accounts that were paused or parked since the last dispatch.
    newly_held: Vec<Account>,
}

impl Pool {
    pub fn new(ceiling: &Ceiling, preset: Metering, memory: Memory, now: Time) -> Pool {
        let lanes = memory.accounts.into_iter().map(|(account, learned)| (account, Lane::new(preset, learned)));
        Pool {
            preset,
            ceiling: CeilingMeters::new(ceiling, &memory.ceiling, now),
            lanes: lanes.collect(),
            queue: Queue::default(),
            leases: BTreeMap::new(),
            first_expiry: now,
            newly_held: Vec::new(),
        }
    }

    pub fn memory(&self) -> Memory {
        let accounts = self.lanes.iter().map(|(account, lane)| (*account, lane.learned.clone()));
        Memory { ceiling: self.ceiling.clone(), accounts: accounts.collect() }
    }

    /// Whether a restart would lose anything about `account` that matters.
    pub fn is_worth_saving(&self, account: Account, now: Time) -> bool {
        let held = |learned: &Learned| learned.hold.paused_until() > now || learned.hold.parked(now).is_some();
        self.ceiling.meters().next().is_some()
            || self.lanes.get(&account).is_some_and(|lane| lane.learned.knows_limits() || held(&lane.learned))
    }

    /// The limits that the provider has shown for `account`.
    pub fn learned_limits(&self, account: Account) -> impl Iterator<Item = Limit> {
        self.lanes.get(&account).into_iter().flat_map(|lane| lane.learned.meters()).map(|(limit, _)| limit)
    }

    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    pub fn in_flight(&self) -> usize {
        self.leases.len()
    }

    /// Decides a call at once, or queues it and returns `None`.
    pub fn request(&mut self, mut request: Request, now: Time) -> Option<Decision> {
        request.deadline = request.deadline.max(now + GRACE);
        self.open_lane(request.account);
        if let Some(denial) = self.rules_out(&request, now) {
            return Some(Decision::Deny(denial));
        }
        if self.queue.len() == 0 && self.wait(&request, now).is_none() {
            self.admit(&request, 0.0, now);
            return Some(Decision::Go);
        }
        let charges = self.lanes[&request.account].charges(&request.demand);
        if request.order.priority == Priority::Interactive {
            // Someone is watching, and would rather hear now. Calls in flight may yet hand tokens back, though.
            let (wait, blocker) = self.backlog(&request, &charges, now);
            if now + wait > request.deadline && (self.is_firm(blocker) || self.queue.len() > self.in_flight()) {
                return Some(Decision::Deny(Denial::TooLong { wait, blocker }));
            }
        }
        self.queue.push(request, charges, now);
        None
    }

    /// Decides every queued call that can be decided.
    pub fn dispatch(&mut self, now: Time) -> Dispatch {
        let mut dispatch = Dispatch::default();
        self.expire_leases(now);
        for account in std::mem::take(&mut self.newly_held) {
            let ruled_out = |waiter: &queue::Waiter| Some((waiter.request.call, self.rules_out(&waiter.request, now)?));
            for (call, denial) in self.queue.of(account).filter_map(ruled_out).collect::<Vec<_>>() {
                self.queue.remove(call);
                dispatch.decided.push((call, Decision::Deny(denial)));
            }
        }
        while let Some((request, decision)) = self.decide_next(&mut dispatch.next, now) {
            let waited = self.queue.remove(request.call).map_or(0.0, |waiter| now.since(waiter.joined));
            if decision == Decision::Go {
                self.queue.note_turn(request.order.priority);
                self.admit(&request, waited, now);
            }
            dispatch.decided.push((request.call, decision));
        }
        dispatch
    }

    /// Takes a call out of the queue.
    pub fn cancel(&mut self, call: CallId) {
        self.queue.remove(call);
    }

    /// When a queued call stops waiting.
    pub fn deadline(&self, call: CallId) -> Option<Time> {
        self.queue.get(call).map(|waiter| waiter.request.deadline)
    }

    /// Takes a call whose deadline has come out of the queue, and says what it was waiting for.
    pub fn give_up(&mut self, call: CallId, now: Time) -> Option<Decision> {
        let request = self.queue.remove(call)?.request;
        let charges = self.lanes[&request.account].charges(&request.demand);
        let (backlog, blocker) = self.backlog(&request, &charges, now);
        let (wait, blocker) = match self.wait(&request, now) {
            // A gradual start is our own caution, not the provider's limit.
            None | Some((_, Blocker::Ramp)) if backlog == 0.0 => {
                self.admit(&request, 0.0, now);
                return Some(Decision::Go);
            }
            // It will keep its place, so only its own need stands between it and its turn.
            Some((wait, own)) if own != Blocker::Ramp => (if wait.is_finite() { wait } else { 1.0 }, own),
            _ => (backlog.min(1.0), blocker),
        };
        Some(Decision::Deny(Denial::TooLong { wait, blocker }))
    }

    /// Takes in the provider's verdict on a call that goes on, such as a stream that has begun.
    pub fn answer(&mut self, call: CallId, answer: &Answer, now: Time) -> Comeback {
        let Some(Lease { account, flight, .. }) = self.leases.get_mut(&call) else { return Comeback::Unchanged };
        let account = *account;
        let Some(lane) = self.lanes.get_mut(&account) else { return Comeback::Unchanged };
        let paused_before = lane.learned.hold.paused_until();
        let comeback = lane.answer(call, flight, answer, now);
        let until = lane.learned.hold.paused_until();
        if until > paused_before {
            // Models that share a pool share its pause. Another credential's quota is its own.
            let same_credential = Account { model: 0, ..account }..=Account { model: u64::MAX, ..account };
            for (sibling, lane) in self.lanes.range_mut(same_credential) {
                lane.learned.hold.pause(until, now);
                self.newly_held.push(*sibling);
            }
        }
        match comeback {
            Comeback::InPlace { after, .. } if self.queue.len() == 0 => Comeback::InPlace { after, step_aside: 0.0 },
            other => other,
        }
    }

    /// Ends a lease. `answer` is the provider's verdict, unless there was none or it has been given.
    pub fn finish(&mut self, call: CallId, answer: Option<&Answer>, ending: &Ending, now: Time) -> Comeback {
        // Settling comes first: a reading says more once the call's real size is known.
        if let Some(Lease { account, flight, .. }) = self.leases.get_mut(&call)
            && let Some(lane) = self.lanes.get_mut(account)
        {
            let reserved = flight.charges;
            lane.settle(flight, ending, now);
            self.ceiling.correct(&flight.charges.minus(&reserved), flight.sent.at, now);
        }
        let comeback = answer.map_or(Comeback::Unchanged, |answer| self.answer(call, answer, now));
        if let Some(lease) = self.leases.remove(&call)
            && let Some(lane) = self.lanes.get_mut(&lease.account)
        {
            lane.land(&lease.flight);
        }
        comeback
    }

    pub fn renew(&mut self, call: CallId, expires: Time) {
        if let Some(lease) = self.leases.get_mut(&call) {
            lease.expires = lease.expires.max(expires);
        }
    }

    fn open_lane(&mut self, account: Account) {
        if self.lanes.contains_key(&account) {
            return;
        }
        if self.lanes.len() >= MOST_ACCOUNTS && self.lanes.len().is_power_of_two() {
            let mut last_uses: Vec<Time> = self.lanes.values().map(|lane| lane.learned.last_sent).collect();
            let median = *last_uses.select_nth_unstable(self.lanes.len() / 2).1;
            self.lanes.retain(|account, lane| {
                lane.learned.last_sent > median || lane.in_flight > 0 || self.queue.of(*account).next().is_some()
            });
        }
        self.lanes.insert(account, Lane::new(self.preset, Learned::default()));
    }

    /// A reason to refuse the call wherever it stands in the queue.
    fn rules_out(&self, request: &Request, now: Time) -> Option<Denial> {
        let lane = &self.lanes[&request.account];
        if let Some(wait) = lane.learned.hold.parked(now) {
            return Some(Denial::Parked { wait });
        }
        let least = lane.least_charges(&request.demand);
        if let Some(limit) = self.ceiling.too_small(&least).or_else(|| lane.too_small(&least, now)) {
            return Some(Denial::NeverFits { limit, need: lane.charges(&request.demand)[limit.resource] });
        }
        let resumes = lane.learned.hold.paused_until();
        (resumes > request.deadline).then(|| Denial::TooLong { wait: resumes.since(now), blocker: Blocker::Pause })
    }

    fn lane_wait(&self, request: &Request, now: Time) -> Option<(f64, Blocker)> {
        Some(self.lanes[&request.account].wait(&request.demand, now)).filter(|(wait, _)| *wait > NO_WAIT)
    }

    fn ceiling_wait(&self, request: &Request, now: Time) -> Option<(f64, Blocker)> {
        let charges = self.lanes[&request.account].charges(&request.demand);
        self.ceiling.wait(&charges, self.leases.len(), now).filter(|(wait, _)| *wait > NO_WAIT)
    }

    fn wait(&self, request: &Request, now: Time) -> Option<(f64, Blocker)> {
        let waits = [self.lane_wait(request, now), self.ceiling_wait(request, now)];
        waits.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Whether nothing that is in flight can shorten a wait for `blocker`.
    fn is_firm(&self, blocker: Blocker) -> bool {
        match blocker {
            Blocker::Pause => true,
            Blocker::Ramp | Blocker::Concurrency { .. } => false,
            Blocker::Limit(Limit { resource: Resource::Requests, source: Source::Configuration, .. }) => true,
            Blocker::Limit(_) => self.leases.is_empty(),
        }
    }

    /// Seconds until all that waits ahead of a call, and the call itself, can have gone.
    fn backlog(&self, request: &Request, charges: &Charges, now: Time) -> (f64, Blocker) {
        let (own, all) = self.queue.ahead_of(request);
        let learned = self.lanes[&request.account].learned.meters().map(|(limit, meter)| (limit, meter, &own));
        let configured = self.ceiling.meters().map(|(limit, meter)| (limit, meter, &all));
        let waits = learned.chain(configured).map(|(limit, meter, ahead)| {
            let total = ahead[limit.resource] + charges[limit.resource].min(meter.capacity());
            (meter.wait_for_total(total, now), Blocker::Limit(limit))
        });
        waits.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((0.0, Blocker::Ramp))
    }

    /// The next queued call that can be decided. If there is none, sets `next` to when there may be.
    fn decide_next(&self, next: &mut Option<(Time, CallId, Blocker)>, now: Time) -> Option<(Request, Decision)> {
        *next = None;
        let mut ceiling_is_spoken_for = false;
        for request in self.queue.heads() {
            if let Some(denial) = self.rules_out(&request, now) {
                return Some((request, Decision::Deny(denial)));
            }
            // An account that must wait for itself holds up nobody. One that waits for the ceiling is next at it.
            let (wait, blocker) = match self.lane_wait(&request, now) {
                Some(own) => own,
                None if ceiling_is_spoken_for => continue,
                None => {
                    let Some(shared) = self.ceiling_wait(&request, now) else { return Some((request, Decision::Go)) };
                    ceiling_is_spoken_for = true;
                    shared
                }
            };
            if now + wait > request.deadline && self.is_firm(blocker) {
                return Some((request, Decision::Deny(Denial::TooLong { wait, blocker })));
            }
            let at = if wait.is_finite() { now + wait } else { self.first_expiry };
            if next.is_none_or(|(sooner, ..)| at < sooner) {
                *next = Some((at, request.call, blocker));
            }
        }
        None
    }

    fn admit(&mut self, request: &Request, waited: f64, now: Time) {
        let Some(lane) = self.lanes.get_mut(&request.account) else { return };
        let flight = lane.send(request.demand, waited, now);
        self.ceiling.take(&flight.charges, now);
        let expires = now + request.lease;
        self.first_expiry = if self.leases.is_empty() { expires } else { self.first_expiry.min(expires) };
        self.leases.insert(request.call, Lease { account: request.account, flight, expires });
    }

    fn expire_leases(&mut self, now: Time) {
        if now < self.first_expiry || self.leases.is_empty() {
            return;
        }
        let expired = self.leases.iter().filter(|(_, lease)| lease.expires <= now).map(|(call, _)| *call);
        for call in expired.collect::<Vec<_>>() {
            self.finish(call, None, &Ending::Unknown, now);
        }
        self.first_expiry = self.leases.values().map(|lease| lease.expires).min().unwrap_or(now);
    }
}
