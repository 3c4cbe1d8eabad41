//! The priority queue of waiting calls, with fair sharing between agents.
//!
//! Priority classes are served in order, but lower classes get an occasional turn so that they do not starve. Within a
//! class, each agent has a *tag*: a counter. Serving one of the agent's calls adds the fraction of the pool's limit
//! that the call uses. The lowest tag goes next (start-time fair queueing).
//!
//! Among replicas, tags cannot be compared, so agents take turns by the time at which each turn is due.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Included, Unbounded};

use super::{Account, CallId, Replica, Request};
use crate::Time;
use crate::metering::Charges;

/// For each priority class: how many calls of other classes may be served in a row before it gets a turn.
const MAX_PASSED_OVER: [u32; 3] = [u32::MAX, 4, 9];

/// A share of the pool, in billionths of a period's limit.
pub(super) type VirtualTime = u64;

/// Identifies a line: the calls of one account and class, from any agent. If its first call must wait, all of them do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct LineId {
    account: Account,
    class: usize,
    /// The calls belong to tasks that already hold a reservation.
    continuing: bool,
    warm: bool,
}

/// Identifies a flow, which is one agent's calls in a line.
type FlowId = (LineId, u64);

/// The sort key of a call. Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// False for a call that skips ahead.
    waits_its_turn: bool,
    tag: VirtualTime,
    started: Time,
    call: CallId,
}

#[derive(Clone, Debug, Default)]
struct Flow {
    tag: VirtualTime,
    /// Sorted by [`position_in_flow`].
    calls: BTreeSet<(bool, Time, CallId)>,
}

#[derive(Clone, Debug, Default)]
struct Line {
    /// The first call of each agent.
    heads: BTreeSet<Rank>,
    load: Load,
    /// For a cold line: the share of the pool that warm calls have used since it was last served.
    passed_by: VirtualTime,
}

/// The totals of a set of queued calls.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub calls: usize,
    pub agents: usize,
    pub total: Charges,
}

impl Load {
    fn add(&mut self, charges: &Charges) {
        self.calls += 1;
        self.total = self.total.plus(charges);
    }

    fn remove(&mut self, charges: &Charges) {
        self.calls -= 1;
        self.total = if self.calls == 0 { Charges::default() } else { self.total.minus(charges) };
    }

    /// Roughly the charges served while each agent takes `rounds` turns.
    fn charges_in_rounds(&self, rounds: usize) -> Charges {
        let share = self.calls.min(rounds * self.agents) as f64 / self.calls.max(1) as f64;
        Charges::from_fn(|resource| self.total[resource] * share)
    }
}

/// The sort key of a line's next call among all lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LineRank {
    waits_its_turn: bool,
    /// False once the class has been passed over too often.
    can_wait: bool,
    class: usize,
    rank: Rank,
}

#[derive(Clone, Debug)]
pub(super) struct Waiter {
    pub request: Request,
    pub joined: Time,
    pub charges: Charges,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Queue {
    waiters: BTreeMap<CallId, Box<Waiter>>,
    lines: BTreeMap<LineId, Line>,
    flows: BTreeMap<FlowId, Flow>,
    /// By class: the next call of each line. Scanning the lines would be slow when every caller has its own API key.
    fronts: [BTreeSet<Rank>; 3],
    loads: [Load; 3],
    /// By class: the tag given to a newly queued agent.
    virtual_now: [VirtualTime; 3],
    /// By class: the share of the pool used per waiting agent since `virtual_now` last advanced.
    service_since_advance: [VirtualTime; 3],
    passed_over: [u32; 3],
    /// By class: for each waiting agent, when its next turn is due. A call of any agent uses the earliest.
    tickets: [VecDeque<Time>; 3],
    flows_after_pruning: usize,
}

fn flow_of(request: &Request) -> FlowId {
    let Request { account, order, demand, .. } = *request;
    (
        LineId { account, class: order.priority as usize, continuing: order.continuing, warm: demand.is_warm() },
        order.agent,
    )
}

fn position_in_flow(request: &Request) -> (bool, Time, CallId) {
    (!request.order.ahead, request.order.since, request.call)
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn get(&self, call: CallId) -> Option<&Waiter> {
        self.waiters.get(&call).map(Box::as_ref)
    }

    pub fn waiters(&self) -> impl Iterator<Item = &Waiter> {
        self.waiters.values().map(Box::as_ref)
    }

    pub fn loads(&self) -> &[Load; 3] {
        &self.loads
    }

    pub fn loads_of(&self, account: Account) -> [Load; 3] {
        let mut loads = [Load::default(); 3];
        for (id, Line { load, .. }) in self.lines_of(account) {
            let Load { calls, agents, total } = loads[id.class];
            loads[id.class] =
                Load { calls: calls + load.calls, agents: agents + load.agents, total: total.plus(&load.total) };
        }
        loads
    }

    /// Orders a call among other replicas' calls.
    pub fn fleet_rank(&self, request: &Request, now: Time) -> (u8, Time) {
        let (order, class) = (request.order, request.order.priority as usize);
        let can_wait = self.passed_over[class] < MAX_PASSED_OVER[class];
        let ticket = self.tickets[class].front().copied().unwrap_or(now);
        let since = if order.ahead || order.returning { order.since.min(ticket) } else { ticket };
        (6 * u8::from(!order.ahead) + 3 * u8::from(can_wait) + class as u8, since)
    }

    /// Counts the calls of each class that other replicas have served toward the waiting classes' next turns.
    pub fn note_served_elsewhere(&mut self, served: [u32; 3]) {
        for (class, passed_over) in self.passed_over.iter_mut().enumerate() {
            let is_passed_over = served[class] == 0 && self.loads[class].calls > 0;
            *passed_over = if is_passed_over { passed_over.saturating_add(served.iter().sum()) } else { 0 };
        }
    }

    pub fn has(&self, account: Account) -> bool {
        self.lines_of(account).next().is_some()
    }

    fn lines_of(&self, account: Account) -> impl Iterator<Item = (&LineId, &Line)> {
        let first = LineId { account, class: 0, continuing: false, warm: false };
        self.lines.range(first..).take_while(move |(id, _)| id.account == account)
    }

    fn head(&self, id: FlowId) -> Option<Rank> {
        let flow = self.flows.get(&id)?;
        let &(waits_its_turn, _, call) = flow.calls.first()?;
        Some(Rank { waits_its_turn, tag: flow.tag, started: self.waiters[&call].request.order.started, call })
    }

    /// Changes a flow, and updates the `heads` and `fronts` indexes.
    fn edit_flow(&mut self, id: FlowId, change: impl FnOnce(&mut Flow)) {
        let before = self.head(id);
        change(self.flows.entry(id).or_default());
        let after = self.head(id);
        if let Some(line) = self.lines.get_mut(&id.0).filter(|_| before != after) {
            let fronts = &mut self.fronts[id.0.class];
            line.heads.first().map(|rank| fronts.remove(rank));
            before.map(|rank| line.heads.remove(&rank));
            line.heads.extend(after);
            fronts.extend(line.heads.first());
            let class_load = &mut self.loads[id.0.class];
            class_load.agents = class_load.agents + line.heads.len() - line.load.agents;
            line.load.agents = line.heads.len();
        }
    }

    /// The tag with which the request's agent is queued.
    fn tag_for(&self, request: &Request) -> VirtualTime {
        let id = flow_of(request);
        let (flow, virtual_now) = (self.flows.get(&id), self.virtual_now[id.0.class]);
        let flow_tag = flow.map_or(0, |flow| flow.tag);
        if flow.is_some_and(|flow| !flow.calls.is_empty()) {
            return flow_tag;
        }
        // An idle agent builds up no credit. A call that returns after a rejection may rejoin at the front of its line.
        let front = self
            .lines
            .get(&id.0)
            .and_then(|line| line.heads.first())
            .map_or(virtual_now, |rank| rank.tag.min(virtual_now));
        flow_tag.max(if request.order.returning { front } else { virtual_now })
    }

    pub fn push(&mut self, request: Request, charges: Charges, now: Time) {
        let (id, tag) = (flow_of(&request), self.tag_for(&request));
        self.remove(request.call);
        self.lines.entry(id.0).or_default().load.add(&charges);
        self.loads[id.0.class].add(&charges);
        self.waiters.insert(request.call, Waiter { request, joined: now, charges }.into());
        self.edit_flow(id, |flow| {
            flow.tag = flow.tag.max(tag);
            flow.calls.insert(position_in_flow(&request));
        });
        self.issue_ticket(id.0.class, now);
    }

    /// Adds a ticket if some waiting agent lacks one.
    fn issue_ticket(&mut self, class: usize, due: Time) {
        let tickets = &mut self.tickets[class];
        if tickets.len() < self.loads[class].agents {
            tickets.insert(tickets.partition_point(|other| *other <= due), due);
        }
    }

    pub fn remove(&mut self, call: CallId) -> Option<Waiter> {
        let request = self.waiters.get(&call)?.request;
        let id = flow_of(&request);
        self.edit_flow(id, |flow| {
            flow.calls.remove(&position_in_flow(&request));
        });
        let (waiter, line) = (self.waiters.remove(&call)?, self.lines.get_mut(&id.0)?);
        line.load.remove(&waiter.charges);
        self.loads[id.0.class].remove(&waiter.charges);
        if line.load.calls == 0 {
            self.lines.remove(&id.0);
        }
        self.tickets[id.0.class].truncate(self.loads[id.0.class].agents);
        self.prune();
        Some(*waiter)
    }

    /// Drops idle agents whose tag is no higher than a newly queued agent's would be.
    fn prune(&mut self) {
        if self.flows.len() > 2 * self.flows_after_pruning + 64 {
            let (virtual_now, empty) = (self.virtual_now, self.waiters.is_empty());
            self.flows
                .retain(|(line, _), flow| !flow.calls.is_empty() || (!empty && flow.tag > virtual_now[line.class]));
            self.flows_after_pruning = self.flows.len();
        }
    }

    /// Dequeues `request` if it is queued, and charges its agent `share` of the pool.
    /// `peer_agents` counts the agents of its class that wait at other replicas.
    pub fn serve(&mut self, request: &Request, share: VirtualTime, peer_agents: usize, now: Time) {
        let served = request.order.priority as usize;
        let (start, agents) = (self.tag_for(request), self.loads[served].agents as VirtualTime);
        // `virtual_now` also rises as calls are served. Otherwise new agents would keep getting the lowest tag.
        self.service_since_advance[served] += share.div_ceil(agents.max(1));
        let mut virtual_now = self.virtual_now[served];
        if start > virtual_now || self.service_since_advance[served] >= share {
            virtual_now =
                start.max(virtual_now.saturating_add(std::mem::take(&mut self.service_since_advance[served])));
        }
        self.passed_over = std::array::from_fn(|class| {
            if class != served && self.loads[class].calls > 0 { self.passed_over[class].saturating_add(1) } else { 0 }
        });
        let id = flow_of(request);
        if let Some(cold) = self.lines.get_mut(&LineId { warm: false, ..id.0 }) {
            cold.passed_by = if id.0.warm { cold.passed_by.saturating_add(share) } else { 0 };
        }
        self.tickets[served].pop_front();
        self.remove(request.call);
        // The agent's next turn is due once all agents could have used as much. Newcomers go before that.
        let round_secs = share as f64 * 1e-9 * 60.0 * (self.loads[served].agents + peer_agents) as f64;
        self.issue_ticket(served, now + round_secs);
        self.virtual_now[served] = virtual_now;
        if !self.waiters.is_empty() {
            self.edit_flow(id, |flow| flow.tag = flow.tag.max(start.saturating_add(share)));
        }
    }

    /// For a queued cold call: the next warm call of its account and class, and the share of the pool that such calls
    /// have used since a cold one was served.
    pub fn warm_rival(&self, request: &Request) -> (Option<&Waiter>, VirtualTime) {
        let (cold, _) = flow_of(request);
        let head = self.lines.get(&LineId { warm: true, ..cold }).and_then(|line| line.heads.first());
        (head.and_then(|rank| self.get(rank.call)), self.lines.get(&cold).map_or(0, |line| line.passed_by))
    }

    /// The first call of the line ranked next after `last`.
    pub fn head_after(&self, last: Option<LineRank>) -> Option<(LineRank, Request)> {
        let first_of = |(class, waits_its_turn): (usize, bool)| {
            let group = (waits_its_turn, self.passed_over[class] < MAX_PASSED_OVER[class], class);
            let from = match last.map(|last| (group.cmp(&(last.waits_its_turn, last.can_wait, last.class)), last.rank))
            {
                Some((Ordering::Less, _)) => return None,
                Some((Ordering::Equal, rank)) => Excluded(rank),
                _ => Included(Rank { waits_its_turn, tag: 0, started: Time(f64::MIN), call: Replica(0).call(0) }),
            };
            let rank = *self.fronts[class]
                .range((from, Unbounded))
                .next()
                .filter(|rank| rank.waits_its_turn == waits_its_turn)?;
            Some(LineRank { waits_its_turn, can_wait: group.1, class, rank })
        };
        let next = (0..3).flat_map(|class| [(class, false), (class, true)]).filter_map(first_of).min()?;
        Some((next, self.waiters[&next.rank.call].request))
    }

    pub fn total_charges(&self) -> Charges {
        self.loads.iter().fold(Charges::default(), |sum, load| sum.plus(&load.total))
    }

    /// Estimates the charges queued ahead of `request`: from its own account, and from all accounts. `peer_loads` are
    /// the other replicas' queues, in the same order.
    pub fn ahead_of(&self, request: &Request, peer_loads: [&[Load; 3]; 2]) -> (Charges, Charges) {
        let own_flow = flow_of(request);
        // Within a class, agents take turns. The call needs one round, plus one for each queued call of its agent.
        let rounds = self.flows.get(&own_flow).map_or(0, |flow| flow.calls.len()) + 1;
        let add = |sum: Charges, (class, load): (usize, &Load)| match class.cmp(&own_flow.0.class) {
            Ordering::Less => sum.plus(&load.total),
            Ordering::Equal => sum.plus(&load.charges_in_rounds(rounds)),
            Ordering::Greater => sum,
        };
        let by_line = |lines: &mut dyn Iterator<Item = (&LineId, &Line)>| {
            lines.map(|(id, line)| (id.class, &line.load)).fold(Charges::default(), add)
        };
        let all = match rounds {
            // Every agent has a call in the first round, so the class totals give the same result as the lines.
            1 => self.loads.iter().enumerate().fold(Charges::default(), add),
            _ => by_line(&mut self.lines.iter()),
        };
        let with_peers = |own: Charges, loads: &[Load; 3]| loads.iter().enumerate().fold(own, add);
        (with_peers(by_line(&mut self.lines_of(request.account)), peer_loads[0]), with_peers(all, peer_loads[1]))
    }
}
