//! Who waits, and whose turn it is.
//!
//! Classes go in order, but each is owed a turn now and then. Within a class, every agent carries a tag that grows by
//! the share of the pool that it has been served, and the lowest tag goes next (start-time fair queueing). Tags only
//! ever rise, so replicas that hear of the same turns in any order come to agree.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{Account, CallId, Replica, Request};
use crate::Time;
use crate::metering::Charges;

/// How many calls in a row may go ahead of each class before it is owed a turn.
const PATIENCE: [u32; 3] = [u32::MAX, 4, 9];

/// A share of the pool, in billionths of a period's limit.
pub(super) type VirtualTime = u64;

/// Calls that wait behind each other, whatever their agent: none passes another within its line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct LineId {
    account: Account,
    class: usize,
    /// Later calls of tasks that hold a reservation.
    continuing: bool,
}

/// One agent's calls in a line.
type FlowId = (LineId, u64);

/// Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Rank {
    in_turn: bool,
    tag: VirtualTime,
    started: Time,
    call: CallId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Flow {
    tag: VirtualTime,
    calls: BTreeSet<(bool, Time, CallId)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Line {
    /// The first call of each agent.
    heads: BTreeSet<Rank>,
    load: Load,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Load {
    calls: usize,
    agents: usize,
    total: Charges,
}

impl Load {
    fn add(&mut self, charges: &Charges) {
        (self.calls, self.total) = (self.calls + 1, self.total.plus(charges));
    }

    fn remove(&mut self, charges: &Charges) {
        self.calls -= 1;
        self.total = if self.calls == 0 { Charges::default() } else { self.total.minus(charges) };
    }

    /// About what goes while each agent has `rounds` turns.
    fn within(&self, rounds: usize) -> Charges {
        let share = self.calls.min(rounds * self.agents) as f64 / self.calls.max(1) as f64;
        Charges::by(|resource| self.total[resource] * share)
    }
}

/// Where a line's next call stands among those of all lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LineRank {
    in_turn: bool,
    can_wait: bool,
    class: usize,
    rank: Rank,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Waiter {
    pub request: Request,
    pub joined: Time,
    charges: Charges,
}

/// What serving a call did to the order, for other replicas to take over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueAdvance {
    tag: VirtualTime,
    round: VirtualTime,
    passed_over: [u32; 3],
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Queue {
    waiters: BTreeMap<CallId, Box<Waiter>>,
    lines: BTreeMap<LineId, Line>,
    flows: BTreeMap<FlowId, Flow>,
    /// By class: the next call of each line, and all that waits. With a key for each caller, lines are many.
    fronts: [BTreeSet<Rank>; 3],
    loads: [Load; 3],
    /// By class: the tag at which an agent joins, and what has been served to each agent since it last moved.
    round: [VirtualTime; 3],
    progress: [VirtualTime; 3],
    passed_over: [u32; 3],
    flows_after_pruning: usize,
}

fn flow_of(request: &Request) -> FlowId {
    let Request { account, order, .. } = *request;
    (LineId { account, class: order.priority as usize, continuing: order.continuing }, order.agent)
}

fn place_of(request: &Request) -> (bool, Time, CallId) {
    (!request.order.ahead, request.order.since, request.call)
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn get(&self, call: CallId) -> Option<&Waiter> {
        self.waiters.get(&call).map(Box::as_ref)
    }

    pub fn among(&self, calls: RangeInclusive<CallId>) -> impl Iterator<Item = &Waiter> {
        self.waiters.range(calls).map(|(_, waiter)| &**waiter)
    }

    pub fn has(&self, account: Account) -> bool {
        self.lines_of(account).next().is_some()
    }

    fn lines_of(&self, account: Account) -> impl Iterator<Item = (&LineId, &Line)> {
        self.lines
            .range(LineId { account, class: 0, continuing: false }..)
            .take_while(move |(id, _)| id.account == account)
    }

    fn head(&self, id: FlowId) -> Option<Rank> {
        let flow = self.flows.get(&id)?;
        let &(in_turn, _, call) = flow.calls.first()?;
        Some(Rank { in_turn, tag: flow.tag, started: self.waiters[&call].request.order.started, call })
    }

    /// Changes a flow, and keeps its line's heads in step.
    fn edit(&mut self, id: FlowId, change: impl FnOnce(&mut Flow)) {
        let before = self.head(id);
        change(self.flows.entry(id).or_default());
        let after = self.head(id);
        if let Some(line) = self.lines.get_mut(&id.0).filter(|_| before != after) {
            let fronts = &mut self.fronts[id.0.class];
            line.heads.first().map(|rank| fronts.remove(rank));
            before.map(|rank| line.heads.remove(&rank));
            line.heads.extend(after);
            fronts.extend(line.heads.first());
            let agents = &mut self.loads[id.0.class].agents;
            *agents = *agents + line.heads.len() - std::mem::replace(&mut line.load.agents, line.heads.len());
        }
    }

    /// The tag that the agent of `request` waits with.
    pub fn tag_for(&self, request: &Request) -> VirtualTime {
        let id = flow_of(request);
        let (flow, round) = (self.flows.get(&id), self.round[id.0.class]);
        let own = flow.map_or(0, |flow| flow.tag);
        if flow.is_some_and(|flow| !flow.calls.is_empty()) {
            return own;
        }
        // An idle agent saves up no credit. One that was sent away rejoins those it stood among.
        let front = self.lines.get(&id.0).and_then(|line| line.heads.first()).map_or(round, |rank| rank.tag.min(round));
        own.max(if request.order.returning { front } else { round })
    }

    pub fn push(&mut self, request: Request, tag: VirtualTime, charges: Charges, now: Time) {
        self.remove(request.call);
        let id = flow_of(&request);
        self.lines.entry(id.0).or_default().load.add(&charges);
        self.loads[id.0.class].add(&charges);
        self.waiters.insert(request.call, Waiter { request, joined: now, charges }.into());
        self.edit(id, |flow| {
            flow.tag = flow.tag.max(tag);
            flow.calls.insert(place_of(&request));
        });
    }

    pub fn remove(&mut self, call: CallId) -> Option<Waiter> {
        let request = self.waiters.get(&call)?.request;
        let id = flow_of(&request);
        self.edit(id, |flow| {
            flow.calls.remove(&place_of(&request));
        });
        let (waiter, line) = (self.waiters.remove(&call)?, self.lines.get_mut(&id.0)?);
        line.load.remove(&waiter.charges);
        self.loads[id.0.class].remove(&waiter.charges);
        if line.load.calls == 0 {
            self.lines.remove(&id.0);
        }
        self.prune();
        Some(*waiter)
    }

    /// Forgets idle agents whose use the round has caught up with.
    fn prune(&mut self) {
        if self.flows.len() > 2 * self.flows_after_pruning + 64 {
            let (round, empty) = (self.round, self.waiters.is_empty());
            self.flows.retain(|(line, _), flow| !flow.calls.is_empty() || (!empty && flow.tag > round[line.class]));
            self.flows_after_pruning = self.flows.len();
        }
    }

    /// The turn that serves `request` a `share` of the pool. It is still in the queue, if it had to wait.
    pub fn turn(&mut self, request: &Request, share: VirtualTime) -> QueueAdvance {
        let served = request.order.priority as usize;
        let (start, agents) = (self.tag_for(request), self.loads[served].agents as VirtualTime);
        // The round also moves on by itself, or a stream of new agents would keep the others waiting for ever.
        self.progress[served] += share.div_ceil(agents.max(1));
        let mut round = self.round[served];
        if start > round || self.progress[served] >= share {
            round = start.max(round.saturating_add(std::mem::take(&mut self.progress[served])));
        }
        let passed_over = std::array::from_fn(|class| {
            if class != served && self.loads[class].calls > 0 { self.passed_over[class].saturating_add(1) } else { 0 }
        });
        QueueAdvance { tag: start.saturating_add(share), round, passed_over }
    }

    pub fn take_turn(&mut self, request: &Request, turn: QueueAdvance) {
        let id = flow_of(request);
        self.remove(request.call);
        self.round[id.0.class] = self.round[id.0.class].max(turn.round);
        self.passed_over = turn.passed_over;
        if !self.waiters.is_empty() {
            self.edit(id, |flow| flow.tag = flow.tag.max(turn.tag));
        }
    }

    /// The next call of the line that should go after the one at `last`.
    pub fn head_after(&self, last: Option<LineRank>) -> Option<(LineRank, Request)> {
        let first_of = |(class, in_turn): (usize, bool)| {
            let group = (in_turn, self.passed_over[class] < PATIENCE[class], class);
            let from = match last.map(|last| (group.cmp(&(last.in_turn, last.can_wait, last.class)), last.rank)) {
                Some((Ordering::Less, _)) => return None,
                Some((Ordering::Equal, rank)) => Excluded(rank),
                _ => Included(Rank { in_turn, tag: 0, started: Time(f64::MIN), call: Replica(0).call(0) }),
            };
            let rank = *self.fronts[class].range((from, Unbounded)).next().filter(|rank| rank.in_turn == in_turn)?;
            Some(LineRank { in_turn, can_wait: group.1, class, rank })
        };
        let next = (0..3).flat_map(|class| [(class, false), (class, true)]).filter_map(first_of).min()?;
        Some((next, self.waiters[&next.rank.call].request))
    }

    /// Everything that waits.
    pub fn total(&self) -> Charges {
        self.loads.iter().fold(Charges::default(), |sum, load| sum.plus(&load.total))
    }

    /// About what would go before `request`: from its own account, and from all accounts.
    pub fn ahead_of(&self, request: &Request) -> (Charges, Charges) {
        let own_flow = flow_of(request);
        // Within its class, it waits one round of the agents for each of its own agent's calls.
        let rounds = self.flows.get(&own_flow).map_or(0, |flow| flow.calls.len()) + 1;
        let add = |sum: Charges, (class, load): (usize, &Load)| match class.cmp(&own_flow.0.class) {
            Ordering::Less => sum.plus(&load.total),
            Ordering::Equal => sum.plus(&load.within(rounds)),
            Ordering::Greater => sum,
        };
        let by_line = |lines: &mut dyn Iterator<Item = (&LineId, &Line)>| {
            lines.map(|(id, line)| (id.class, &line.load)).fold(Charges::default(), add)
        };
        let all = match rounds {
            // Every agent has a call for the first round, so the sums say as much as the lines would.
            1 => self.loads.iter().enumerate().fold(Charges::default(), add),
            _ => by_line(&mut self.lines.iter()),
        };
        (by_line(&mut self.lines_of(request.account)), all)
    }
}
