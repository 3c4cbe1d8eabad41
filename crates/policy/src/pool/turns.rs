//! Taking turns with other replicas when quota is short.
//!
//! Queues are local. Each replica posts the rank of its first waiting call, and the store says how many replicas are
//! ahead. A call goes once there is room for the calls ahead of it, for the others' leases, and for itself.

use super::capacity::{NO_WAIT_SECS, Wait, longest};
use super::queue::Load;
use super::{Account, Blocker, CallId, Pool, Request};
use crate::meter::Meter;
use crate::metering::Charges;
use crate::sharing::{Incoming, Outgoing};
use crate::{Counts, Limit, Resource, Source, Time};

/// How long another replica may leave its turn unused before local calls pass it, in case it has died.
const TURN_TIMEOUT_SECS: f64 = 0.5;
/// The bounds of the time between renewals while calls wait.
const MIN_POLL_SECS: f64 = 0.004;
const MAX_POLL_SECS: f64 = 0.25;
pub(super) const RESOURCES: [&str; 4] = ["requests", "tokens", "input", "output"];
const CLASSES: [&str; 3] = ["interactive", "standard", "batch"];

/// The first waiting call, as the other replicas see it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Head {
    /// The group (priority, and whether the call skips ahead) and when its turn is due.
    pub rank: (u8, Time),
    pub charges: Charges,
}

/// The other replicas' claims on a pool's configured limits, or on an account's learned ones.
#[derive(Debug, Default)]
pub(super) struct Turns {
    pub head: Option<Head>,
    /// The rank in the last report, and in the report that brought `position`.
    reported: Option<(u8, Time)>,
    posted: Option<(u8, Time)>,
    position: u32,
    /// This replica's admissions since each of those reports.
    admitted: (f64, f64),
    pub loads: [Load; 3],
    contenders: u32,
    /// The charges of the call whose turn it is.
    first: Charges,
    pub lease: f64,
    /// Since when a local call has waited only for another replica to use its turn.
    unused_since: Option<Time>,
    /// Counts the views that showed new calls or leases of other replicas.
    pub changes: u64,
}

impl Turns {
    pub fn waiting(&self) -> usize {
        self.loads.iter().map(|load| load.calls).sum()
    }

    /// Whether calls wait at any replica.
    pub fn is_contested(&self) -> bool {
        self.head.is_some() || self.contenders > 0
    }

    pub fn record_admission(&mut self) {
        self.admitted = (self.admitted.0 + 1.0, self.admitted.1 + 1.0);
    }

    pub fn has_new_rank(&self) -> bool {
        self.head.map(|head| head.rank) != self.reported
    }

    /// Forgets the others' calls and leases, which cannot be followed while the store is unreachable.
    pub fn clear(&mut self) {
        *self = Turns { head: self.head, ..Turns::default() };
    }

    pub fn report(&mut self, loads: &[Load; 3], next_check: Option<(Time, Blocker)>, outgoing: &mut Outgoing) {
        for (class, load) in CLASSES.iter().zip(loads) {
            outgoing.gauges.add_in("waiting", class, load.calls as f64);
            outgoing.gauges.add_in("agents", class, load.agents as f64);
            load.total.add_to(&mut outgoing.gauges, "queued");
        }
        (self.reported, self.admitted.0) = (self.head.map(|head| head.rank), 0.0);
        outgoing.wants_lease = self.head.is_none() && self.contenders == 0;
        let Some(Head { rank: (group, since), charges }) = self.head else { return };
        outgoing.rank = Some(f64::from(group) * 1e10 + since.0);
        if self.position == 0 && self.posted == self.reported {
            charges.add_to(&mut outgoing.gauges, "first");
        }
        let poll_secs = match next_check {
            // Nothing says when another replica's call will end.
            Some((_, Blocker::Concurrency { .. })) => MIN_POLL_SECS * f64::from(self.position + 1),
            Some((at, _)) if at - outgoing.now > 2.0 * MIN_POLL_SECS => at - outgoing.now - MIN_POLL_SECS,
            _ => 4.0 * MIN_POLL_SECS,
        };
        outgoing.poll_at = Some(outgoing.now + poll_secs.min(MAX_POLL_SECS));
    }

    /// `sent` is the number of calls that the others have sent since the last view.
    pub fn absorb(&mut self, incoming: &Incoming, sent: f64) {
        let gauges = &incoming.gauges;
        let calls = CLASSES.map(|class| gauges.get_in("waiting", class).round().max(0.0));
        let (queued, all_calls) = (Charges::read(gauges, "queued"), calls.iter().sum::<f64>().max(1.0));
        self.loads = std::array::from_fn(|class| Load {
            calls: calls[class] as usize,
            agents: gauges.get_in("agents", CLASSES[class]).round() as usize,
            total: Charges::from_fn(|resource| queued[resource] * calls[class] / all_calls),
        });
        let lease = gauges.get("lease").max(0.0);
        self.changes += u64::from(sent > 0.0 || lease > self.lease);
        self.unused_since.take_if(|_| sent > 0.0);
        (self.lease, self.contenders) = (lease, gauges.count("contenders"));
        self.first = Charges::read(gauges, "first");
        (self.posted, self.position, self.admitted.1) = (self.reported, incoming.position, self.admitted.0);
    }

    /// Roughly how many of the others' calls go before a call of `rank`. `agents` counts the local ones that wait.
    fn calls_ahead(&self, request: &Request, rank: (u8, Time), agents: usize) -> f64 {
        let rivals = &self.loads[..=request.order.priority as usize];
        let rival_agents = rivals.iter().map(|load| load.agents as f64).sum::<f64>();
        match self.posted {
            _ if self.contenders == 0 => 0.0,
            Some(posted) if posted == rank && self.admitted.1 == 0.0 => f64::from(self.position),
            _ if request.order.ahead => 0.0,
            // For each local call, the others send as many as keeps all agents equal.
            Some((group, _)) if group == rank.0 => {
                let passed = f64::from(self.position) + self.admitted.1 * rival_agents / agents.max(1) as f64;
                passed.min(rivals.iter().map(|load| load.calls as f64).sum())
            }
            _ => rival_agents,
        }
    }

    /// What `calls` of the others' waiting calls cost.
    fn charges_of(&self, calls: f64) -> Charges {
        let total = self.loads.iter().fold(Charges::default(), |sum, load| sum.plus(&load.total));
        Charges::from_fn(|resource| {
            let mean = total[resource] / self.waiting().max(1) as f64;
            calls * mean + calls.min(1.0) * (self.first[resource] - mean).max(0.0)
        })
    }
}

/// The limits that one row shares.
struct SharedLimits<'a> {
    turns: &'a Turns,
    meters: Vec<(Limit, &'a Meter)>,
    /// The concurrency limit and its source, and the calls in flight.
    slots: Option<(u32, Source, u32)>,
}

impl SharedLimits<'_> {
    /// The fraction of the tightest limit that is not in use.
    fn room(&self, now: Time) -> f64 {
        let slots = self.slots.map(|(limit, _, running)| 1.0 - f64::from(running) / f64::from(limit));
        self.meters.iter().map(|(_, meter)| meter.level(now) / meter.capacity()).chain(slots).fold(1.0, f64::min)
    }

    /// The wait for room behind `calls` calls that cost `ahead`, and the wait for those calls to use room that there is.
    fn waits(&self, calls: f64, ahead: Charges, charges: Charges, now: Time) -> (Option<Wait>, Option<Wait>) {
        let lease = self.turns.lease;
        let wait_for_slots = |calls: f64| {
            let (limit, source, running) = self.slots?;
            let taken = f64::from(running) + calls.floor() + (lease * f64::from(limit)).floor();
            (taken >= f64::from(limit)).then_some((f64::INFINITY, Blocker::Concurrency { limit, source }))
        };
        let taken = |limit: &Limit, meter: &Meter| ahead[limit.resource] + lease * meter.capacity();
        let for_room = self.meters.iter().map(|(limit, meter)| {
            (meter.wait_behind(taken(limit, meter), charges[limit.resource], now), Blocker::Limit(*limit))
        });
        let for_turn = self.meters.iter().map(|(limit, meter)| {
            (meter.wait_for_total(taken(limit, meter) + charges[limit.resource], now), Blocker::Limit(*limit))
        });
        (longest(for_room.chain(wait_for_slots(0.0))), longest(for_turn.chain(wait_for_slots(calls))))
    }
}

impl Pool {
    /// The account's learned limits, or with `None` the configured ones. `has_shadows` adds the copies from which
    /// reservations are deducted.
    fn shared_limits(&self, account: Option<Account>, has_shadows: bool, now: Time) -> SharedLimits<'_> {
        let shadows = self.reservations.shadow.of_owner(account).filter(|_| has_shadows);
        let Some(state) = account.map(|account| &self.accounts[&account]) else {
            let slots =
                self.spec.limits.concurrency.map(|limit| (limit, Source::Configuration, self.in_flight() as u32));
            return SharedLimits {
                turns: &self.turns,
                meters: self.configured.meters().chain(shadows).collect(),
                slots,
            };
        };
        let is_enforced = !state.learned.confidence.is_disproved(now);
        let slots = state.learned.concurrency().map(|limit| (limit, Source::Refusals, state.in_flight));
        let meters = state.learned.enforced_meters().filter(|_| is_enforced).chain(shadows).collect();
        SharedLimits { turns: &state.turns, meters, slots: slots.filter(|_| is_enforced) }
    }

    pub(super) fn room(&self, account: Option<Account>, now: Time) -> f64 {
        self.shared_limits(account, true, now).room(now)
    }

    fn turns_mut(&mut self, account: Option<Account>) -> &mut Turns {
        match account {
            Some(account) => &mut self.open_account(account).turns,
            None => &mut self.turns,
        }
    }

    /// The wait for other replicas' calls and leases, at the account's limits or with `None` at the configured ones.
    pub(super) fn turn_wait(&mut self, account: Option<Account>, request: &Request, now: Time) -> Option<Wait> {
        let turns = self.turns_mut(account);
        if turns.contenders == 0 && turns.lease == 0.0 {
            return None;
        }
        let (need, rank) = (self.task_need(request), self.queue.fleet_rank(request, now));
        let limits = self.shared_limits(account, !request.order.continuing, now);
        let calls = limits.turns.calls_ahead(request, rank, self.queue.loads()[request.order.priority as usize].agents);
        let ahead = match need {
            Some(need) => Charges::from_fn(|resource| calls * need[resource]),
            None => limits.turns.charges_of(calls),
        };
        let (for_room, for_turn) = limits.waits(calls, ahead, need.unwrap_or_else(|| self.charges(request)), now);
        let ramp = account
            .filter(|_| calls > 0.0)
            .map(|account| (self.accounts[&account].learned.pause_state.ramp_wait_behind(calls, now), Blocker::Ramp));
        let (turns, for_turn) = (self.turns_mut(account), longest(for_turn.into_iter().chain(ramp)));
        let Some((seconds, blocker)) = for_turn.filter(|_| for_room.is_none() && (calls > 0.0 || turns.lease > 0.0))
        else {
            turns.unused_since = None;
            return for_room;
        };
        let left = *turns.unused_since.get_or_insert(now) + TURN_TIMEOUT_SECS - now;
        (left > NO_WAIT_SECS).then_some((seconds.min(left), blocker))
    }

    /// The fractions of the account's limits and of the configured ones that an admitted call uses.
    pub(crate) fn fractions_used(&self, call: CallId, now: Time) -> [f64; 2] {
        let Some(lease) = self.leases.get(&call) else { return [0.0; 2] };
        // Two replicas could each find room for a whole task.
        if lease.request.need.is_some() && !lease.request.order.continuing {
            return [1.0; 2];
        }
        [Some(lease.request.account), None].map(|account| {
            let SharedLimits { meters, slots, .. } = self.shared_limits(account, false, now);
            let rates =
                meters.iter().map(|(limit, meter)| lease.account_call.charges[limit.resource] / meter.capacity());
            rates.chain(slots.map(|(limit, ..)| f64::from(limit).recip())).fold(0.0, f64::max)
        })
    }

    /// Whether an admission is still valid, once the store has shown what the others did before it.
    pub fn is_still_valid(&self, call: CallId, now: Time) -> bool {
        let Some(lease) = self.leases.get(&call) else { return true };
        let is_paused = self.accounts[&lease.request.account].learned.pause_state.paused_until() > now;
        let is_valid = |(account, changes): (Option<Account>, u64)| {
            let limits = self.shared_limits(account, !lease.request.order.continuing, now);
            limits.turns.changes == changes || limits.room(now) - limits.turns.lease > -1e-9
        };
        !is_paused && [Some(lease.request.account), None].into_iter().zip(lease.peer_changes).all(is_valid)
    }
}

impl Charges {
    fn read(counts: &Counts, name: &str) -> Charges {
        Charges::from_fn(|resource| counts.get_in(name, RESOURCES[resource as usize]).max(0.0))
    }

    fn add_to(&self, counts: &mut Counts, name: &str) {
        RESOURCES.iter().zip(Resource::ALL).for_each(|(unit, resource)| counts.add_in(name, unit, self[resource]));
    }
}
