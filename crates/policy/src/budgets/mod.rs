//! Spending budgets. A call holds its maximum cost before it is sent, and is settled to its actual cost.
//!
//! A call that fits only if other calls cost less than their maximum waits for them to settle. With no other holds, a
//! call is sent as long as its input fits. So a budget can be fully used, and is overshot by at most that last call.

mod balance;
mod format_1;
mod jobs;
mod reservations;

use std::collections::BTreeMap;
use std::ops::Bound;

pub use balance::BudgetBalance;
pub(crate) use format_1::{LedgerSnapshot, LoggedSpend};
pub use jobs::Job;
use jobs::JobCharge;
use reservations::ReservedAmount;
use serde::{Deserialize, Serialize};

use crate::{Amount, CallId, Replica, Scope, Spender, Time};

/// Above this many balances, the least recently used half of the largest scope is evicted. A flood of new task names
/// therefore does not reset the spending of an agent or a Tidegate key.
const MAX_BALANCES: usize = 200_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub spender: Spender,
    /// Infinite in a unit that is not limited.
    pub limit: Amount,
}

impl Budget {
    /// Whether `amount` matters to this budget: it is more than a rounding error, in a unit that the budget limits.
    pub fn counts(&self, amount: Amount) -> bool {
        (self.limit.tokens.is_finite() && amount.tokens > 0.5) || (self.limit.usd.is_finite() && amount.usd > 1e-9)
    }
}

/// The budget reserved for a whole task.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskReservation {
    pub amount: Amount,
    pub calls: Option<f64>,
    /// Seconds without a call after which the reservation expires.
    pub idle: f64,
}

/// The budgets that a call must fit, and the bounds of its cost.
#[derive(Clone, Debug, PartialEq)]
pub struct BudgetRequest {
    pub budgets: Vec<Budget>,
    pub task: u64,
    /// The least that the call can cost.
    pub min_cost: Amount,
    /// The amount charged if the call's replica dies.
    pub cost_if_replica_dies: Amount,
    /// The most that the call can cost, which is the amount held.
    pub max_cost: Amount,
    /// What the call's task asks to reserve, if it has no reservation yet.
    pub task_reservation: Option<TaskReservation>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum BudgetError {
    /// The call, or the task that it starts, needs more than is left.
    Spent { budget: Budget, left: Amount, need: Amount },
    /// The call may fit once calls in flight settle or other tasks release their reservations.
    Held { spender: Spender },
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(crate) struct Hold {
    spenders: Vec<Spender>,
    task: u64,
    #[serde(rename = "likely")]
    cost_if_replica_dies: Amount,
    #[serde(rename = "most")]
    max_cost: Amount,
}

/// What has changed in a ledger, and must be reported to the store.
#[derive(Debug, Default)]
pub(crate) struct LedgerChanges {
    pub balances: Vec<Spender>,
    pub reservations: Vec<u64>,
    pub jobs: Vec<u64>,
}

#[derive(Debug, Default)]
pub struct BudgetLedger {
    me: Replica,
    balances: BTreeMap<Spender, BudgetBalance>,
    /// This replica's holds, each with its balances' count of the others' changes at the time that it was made.
    holds: BTreeMap<CallId, (Hold, u64)>,
    reservations: BTreeMap<u64, ReservedAmount>,
    /// While this replica is cut off from the others (a partition): their number. Otherwise zero.
    unreachable_peers: u32,
    next_sweep: Time,
    jobs: BTreeMap<u64, Job>,
    /// The jobs' charges that the store has not confirmed.
    job_charges: BTreeMap<Spender, Vec<JobCharge>>,
    pub(crate) changes: LedgerChanges,
}

impl BudgetLedger {
    pub(crate) fn new(me: Replica) -> BudgetLedger {
        BudgetLedger { me, ..BudgetLedger::default() }
    }

    /// The balances in order, starting after the spender `last`.
    pub fn balances_after(&self, last: Option<&Spender>) -> impl Iterator<Item = (&Spender, &BudgetBalance)> {
        self.balances.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    pub fn balance(&self, spender: &Spender) -> &BudgetBalance {
        self.balances.get(spender).unwrap_or(&BudgetBalance::EMPTY)
    }

    pub(crate) fn has_balance(&self, spender: &Spender) -> bool {
        self.balances.contains_key(spender)
    }

    /// Checks a call against its budgets. `Spent` takes precedence over `Held`, which is temporary.
    pub fn check(&mut self, request: &BudgetRequest, now: Time) -> Result<(), BudgetError> {
        self.sweep(now);
        let reservation = self.reservations.get(&request.task);
        let need = match request.task_reservation {
            Some(task_reservation) if reservation.is_none() => task_reservation.amount.with(request.min_cost, f64::max),
            _ => request.min_cost,
        };
        let peers = f64::from(self.unreachable_peers);
        let mut held = None;
        for budget in &request.budgets {
            let balance = self.balance(&budget.spender);
            let reservation = reservation.and_then(|reservation| reservation.left_in(&budget.spender));
            let spent = balance.spent;
            let reserved_by_others = balance.all_reserved().minus(reservation.unwrap_or_default());
            let committed = spent.plus(reserved_by_others);
            let starts_task = request.task_reservation.is_some() && reservation.is_none();
            if (if starts_task { committed } else { spent }).plus(need).exceeds(budget.limit) {
                return Err(BudgetError::Spent { budget: budget.clone(), left: budget.limit.minus(committed), need });
            }
            // While partitioned, assume that each other replica spends as much as this one. The call may yet fit.
            let unseen = balance.spent_in_partition.times(peers);
            let is_over_share = spent.plus(unseen).plus(need).exceeds(budget.limit);
            let own_held = balance.held.plus(request.max_cost.with(need, f64::max));
            let max_held = own_held.times(peers + 1.0).plus(balance.peers.held).plus(unseen);
            let others_reserved = reservation.is_none() && budget.counts(reserved_by_others);
            let may_be_freed = budget.counts(balance.all_held()) || others_reserved || balance.peers.lease > 0.0;
            let is_taken = committed.plus(max_held).exceeds(budget.limit.times(1.0 - balance.peers.lease));
            if is_over_share || (may_be_freed && is_taken) {
                held = Some(BudgetError::Held { spender: budget.spender.clone() });
            }
        }
        held.map_or(Ok(()), Err)
    }

    pub fn hold(&mut self, call: CallId, request: &BudgetRequest, now: Time) -> Result<(), BudgetError> {
        self.check(request, now)?;
        let spenders = request.budgets.iter().map(|budget| budget.spender.clone()).collect();
        let BudgetRequest { task, cost_if_replica_dies, max_cost, .. } = *request;
        self.insert_hold(call, Hold { spenders, task, cost_if_replica_dies, max_cost }, request.task_reservation, now);
        Ok(())
    }

    fn insert_hold(&mut self, call: CallId, hold: Hold, reservation: Option<TaskReservation>, now: Time) {
        self.drop_hold(call);
        self.update_all(&hold.spenders, |balance| balance.hold_for_call(&hold, now));
        if let Some(reservation) = reservation {
            self.reserve(hold.task, &hold.spenders, reservation, now);
        }
        self.note_reservation_used(hold.task);
        let peer_changes = self.peer_changes(&hold.spenders);
        self.holds.insert(call, (hold, peer_changes));
    }

    fn drop_hold(&mut self, call: CallId) -> Option<Hold> {
        let (hold, _) = self.holds.remove(&call)?;
        self.update_all(&hold.spenders, |balance| balance.release_for_call(&hold));
        Some(hold)
    }

    /// Settles a call's hold. `cost` is `None` if the provider rejected the call.
    pub fn settle(&mut self, call: CallId, cost: Option<Amount>, now: Time) {
        let Some(hold) = self.drop_hold(call) else { return };
        self.update_all(&hold.spenders, |balance| balance.charge(cost.unwrap_or_default()));
        self.deduct_from_reservation(hold.task, cost, now);
    }

    /// Applies `change` to each spender's balance, which is created if needed.
    fn update_all(&mut self, spenders: &[Spender], change: impl Fn(&mut BudgetBalance)) {
        for spender in spenders {
            change(self.open_balance(spender));
            if !self.changes.balances.iter().rev().take(16).any(|changed| changed == spender) {
                self.changes.balances.push(spender.clone());
            }
        }
    }

    fn open_balance(&mut self, spender: &Spender) -> &mut BudgetBalance {
        if !self.balances.contains_key(spender) {
            self.balances.insert(spender.clone(), BudgetBalance::EMPTY);
        }
        self.balances.get_mut(spender).expect("just inserted")
    }

    /// Expires idle reservations, and evicts the balances of periods that have ended.
    pub(crate) fn sweep(&mut self, now: Time) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + 1.0 + (self.balances.len() + self.jobs.len()) as f64 / 20_000.0;
        self.expire_jobs(now);
        self.expire_reservations(now);
        let cutoff = self.eviction_cutoff();
        self.balances.retain(|spender, balance| {
            let keep = cutoff.is_none_or(|(scope, since)| spender.scope != scope || balance.last_used >= since);
            balance.holds > 0 || (keep && now.0 < spender.ends as f64)
        });
    }

    /// If there are too many balances: the scope that has the most, and the median time at which they were last used.
    fn eviction_cutoff(&self) -> Option<(Scope, Time)> {
        if self.balances.len() <= MAX_BALANCES {
            return None;
        }
        let by_scope = [Scope::Key, Scope::Agent, Scope::Task].map(|scope| {
            let in_scope = self.balances.iter().filter(|(spender, _)| spender.scope == scope);
            (scope, in_scope.map(|(_, balance)| balance.last_used).collect::<Vec<_>>())
        });
        let (scope, last_uses) = by_scope.into_iter().max_by_key(|(_, last_uses)| last_uses.len())?;
        Some((scope, Time::median(last_uses)))
    }

    /// Restricts this replica to one of `replicas` equal shares of what is left. `None` lifts the restriction.
    pub fn set_share(&mut self, replicas: Option<u32>) {
        self.unreachable_peers = replicas.map_or(0, |replicas| replicas.saturating_sub(1));
        self.balances.values_mut().for_each(|balance| balance.begin_partition(self.unreachable_peers));
    }

    fn peer_changes(&self, spenders: &[Spender]) -> u64 {
        spenders.iter().map(|spender| self.balance(spender).peers.changes).sum()
    }

    /// Whether a hold is still valid, once the store has shown what the others did before it.
    pub fn is_still_valid(&self, call: CallId, request: &BudgetRequest) -> bool {
        let is_contested = |(hold, changes): &(Hold, u64)| self.peer_changes(&hold.spenders) != *changes;
        let fits = |budget: &Budget| {
            let balance = self.balance(&budget.spender);
            // A call is covered by its task's reservation, so the two are not added.
            let reservation = self.reservations.get(&request.task).and_then(|known| known.left_in(&budget.spender));
            let covered = reservation.unwrap_or_default().with(request.max_cost, f64::min);
            let committed = balance.spent.plus(balance.set_aside()).minus(covered);
            !committed.exceeds(budget.limit.times(1.0 - balance.peers.lease))
        };
        !self.holds.get(&call).is_some_and(is_contested) || request.budgets.iter().all(fits)
    }
}
