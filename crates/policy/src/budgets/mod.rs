//! Spending budgets. A call holds its maximum cost before it is sent, and is settled to its actual cost.
//!
//! A call that fits only if other calls cost less than their maximum waits for them to settle. With no other holds, a
//! call is sent as long as its input fits. So a budget can be fully used, and is overshot by at most that last call.

mod jobs;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

pub use jobs::Job;
use serde::{Deserialize, Serialize};

use crate::{Amount, CallId, Replica, ResetTimeZone, Time};

/// Above this many balances, the least recently used half of the largest scope is evicted. A flood of new task names
/// therefore does not reset the spending of an agent or a Tidegate key.
const MAX_BALANCES: usize = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Fleet,
    Key,
    Agent,
    Task,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BudgetPeriod {
    Hour,
    Day,
    Month,
}

impl BudgetPeriod {
    pub const ALL: [BudgetPeriod; 3] = [BudgetPeriod::Hour, BudgetPeriod::Day, BudgetPeriod::Month];

    /// When the period that `now` is in ends, in UTC.
    pub fn end(self, now: Time) -> Time {
        match self {
            BudgetPeriod::Hour => Time(((now.0 / 3600.0).floor() + 1.0) * 3600.0),
            BudgetPeriod::Day => ResetTimeZone::Utc.next_midnight(now),
            BudgetPeriod::Month => now.next_month(),
        }
    }
}

/// Identifies a balance: who spends, and in which period.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spender {
    pub scope: Scope,
    pub name: String,
    pub period: BudgetPeriod,
    /// When the period ends, in seconds since the epoch.
    pub ends: u64,
}

impl Ord for Spender {
    fn cmp(&self, other: &Spender) -> Ordering {
        // Compare bytewise: the fleet's name is empty, and `memcmp` on its dangling pointer is slow on x86.
        let by_name = || self.name.bytes().cmp(other.name.bytes());
        (self.scope, self.period, self.ends).cmp(&(other.scope, other.period, other.ends)).then_with(by_name)
    }
}

impl PartialOrd for Spender {
    fn partial_cmp(&self, other: &Spender) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    spenders: Vec<Spender>,
    task: u64,
    #[serde(rename = "likely")]
    cost_if_replica_dies: Amount,
    #[serde(rename = "most")]
    max_cost: Amount,
}

/// A change that a replica made to the budgets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SpendChange {
    /// A call held its maximum cost. `task_reservation` is opened if the task has no reservation yet.
    Held {
        call: CallId,
        hold: Hold,
        #[serde(rename = "promise")]
        task_reservation: Option<TaskReservation>,
    },
    /// `cost` is `None` if the provider rejected the call. `totals` is this replica's cumulative spending for each
    /// spender, so duplicates are harmless and the next change repairs a lost one.
    Settled { call: CallId, hold: Hold, cost: Option<Amount>, totals: Vec<Amount> },
    /// A task gave up its reservation.
    Released { task: u64 },
    /// A job's full state, so duplicates are harmless.
    Job { key: u64, job: Job },
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BudgetBalance {
    /// Includes the presumed cost of calls that were in flight when their replica died.
    pub spent: Amount,
    pub held: Amount,
    /// Reserved for tasks.
    #[serde(rename = "promised")]
    pub reserved: Amount,
    holds: u32,
    /// What this replica has spent since it was cut off from the others.
    #[serde(rename = "alone")]
    spent_in_partition: Amount,
    #[serde(rename = "used")]
    last_used: Time,
}

impl BudgetBalance {
    fn hold(&mut self, amount: Amount, at: Time) {
        self.holds += 1;
        self.held = self.held.plus(amount);
        self.last_used = at;
    }

    fn release_hold(&mut self, amount: Amount) {
        self.holds = self.holds.saturating_sub(1);
        self.held = if self.holds == 0 { Amount::default() } else { self.held.minus(amount) };
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct ReservedAmount {
    spenders: Vec<Spender>,
    left: TaskReservation,
    #[serde(rename = "lapses")]
    expires: Time,
    #[serde(rename = "begun")]
    has_charged_call: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BudgetLedger {
    /// Each spender's balance, and each replica's cumulative part of its spending.
    #[serde(rename = "tallies")]
    balances: BTreeMap<Spender, (BudgetBalance, Vec<(Replica, Amount)>)>,
    /// Calls of dead replicas, charged at their presumed cost until a settlement arrives.
    #[serde(rename = "presumed")]
    cost_if_replica_dies: BTreeMap<CallId, Hold>,
    /// Each hold, with the count of holds by other replicas (`holds_by_others`) at the time that it was made.
    holds: BTreeMap<CallId, (Hold, u64)>,
    #[serde(rename = "promises")]
    reservations: BTreeMap<u64, ReservedAmount>,
    holds_by_others: u64,
    /// While this replica is cut off from the others (a partition): their number. Otherwise zero.
    #[serde(rename = "others_unseen")]
    unreachable_peers: u32,
    next_sweep: Time,
    #[serde(default)]
    jobs: BTreeMap<u64, Job>,
}

/// A replica's cumulative spending among a balance's `totals`. It is added at zero if missing.
fn total_of(totals: &mut Vec<(Replica, Amount)>, replica: Replica) -> &mut Amount {
    if let Some(index) = totals.iter().position(|(id, _)| *id == replica) {
        return &mut totals[index].1;
    }
    totals.reserve_exact(1);
    &mut totals.push_mut((replica, Amount::default())).1
}

impl BudgetLedger {
    /// The balances in order, starting after the spender `last`.
    pub fn balances_after(&self, last: Option<&Spender>) -> impl Iterator<Item = (&Spender, &BudgetBalance)> {
        let start = last.map_or(Bound::Unbounded, Bound::Excluded);
        self.balances.range((start, Bound::Unbounded)).map(|(spender, (balance, _))| (spender, balance))
    }

    pub fn has_reservation(&self, task: u64) -> bool {
        self.reservations.contains_key(&task)
    }

    pub fn balance(&self, spender: &Spender) -> BudgetBalance {
        self.balances.get(spender).map(|(balance, _)| *balance).unwrap_or_default()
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
            let reservation = reservation
                .filter(|reservation| reservation.spenders.contains(&budget.spender))
                .map(|reservation| reservation.left.amount);
            // While partitioned, assume that each other replica spends as much as this one.
            let spent = balance.spent.plus(balance.spent_in_partition.times(peers));
            let reserved_by_others = balance.reserved.minus(reservation.unwrap_or_default());
            let committed = spent.plus(reserved_by_others);
            let starts_task = request.task_reservation.is_some() && reservation.is_none();
            if (if starts_task { committed } else { spent }).plus(need).exceeds(budget.limit) {
                return Err(BudgetError::Spent { budget: budget.clone(), left: budget.limit.minus(committed), need });
            }
            let max_held = balance.held.plus(request.max_cost.with(need, f64::max)).times(peers + 1.0);
            let others_reserved = reservation.is_none() && budget.counts(reserved_by_others);
            if (budget.counts(balance.held) || others_reserved) && committed.plus(max_held).exceeds(budget.limit) {
                held = Some(BudgetError::Held { spender: budget.spender.clone() });
            }
        }
        held.map_or(Ok(()), Err)
    }

    pub fn hold(&mut self, call: CallId, request: &BudgetRequest, now: Time) -> Result<SpendChange, BudgetError> {
        self.check(request, now)?;
        let spenders = request.budgets.iter().map(|budget| budget.spender.clone()).collect();
        let hold = Hold {
            spenders,
            task: request.task,
            cost_if_replica_dies: request.cost_if_replica_dies,
            max_cost: request.max_cost,
        };
        let change = SpendChange::Held { call, hold, task_reservation: request.task_reservation };
        self.apply(&change, false, now);
        Ok(change)
    }

    /// The spenders whose hold `change` releases.
    pub fn freed_by(change: &SpendChange) -> &[Spender] {
        match change {
            SpendChange::Settled { hold, .. } => &hold.spenders,
            SpendChange::Job { job, .. } => &job.spenders,
            SpendChange::Held { .. } | SpendChange::Released { .. } => &[],
        }
    }

    pub fn settle(&mut self, call: CallId, cost: Option<Amount>, now: Time) -> Option<SpendChange> {
        let hold = self.holds.get(&call)?.0.clone();
        let previous_total = |spender| {
            let totals = self.balances.get(spender).map_or(&[][..], |(_, totals)| totals);
            totals.iter().find(|(replica, _)| *replica == call.replica()).map(|(_, total)| *total).unwrap_or_default()
        };
        let totals =
            hold.spenders.iter().map(|spender| previous_total(spender).plus(cost.unwrap_or_default())).collect();
        let change = SpendChange::Settled { call, hold, cost, totals };
        self.apply(&change, false, now);
        Some(change)
    }

    pub fn release(&mut self, task: u64) -> Option<SpendChange> {
        let ReservedAmount { spenders, left, .. } = self.reservations.remove(&task)?;
        self.update_all(&spenders, |balance| balance.reserved = balance.reserved.minus(left.amount));
        Some(SpendChange::Released { task })
    }

    /// Applies `change` to each spender's balance, which is created if needed.
    fn update_all(&mut self, spenders: &[Spender], change: impl Fn(&mut BudgetBalance)) {
        for spender in spenders {
            match self.balances.get_mut(spender) {
                Some((balance, _)) => change(balance),
                None => change(&mut self.balances.entry(spender.clone()).or_default().0),
            }
        }
    }

    fn raise_total(&mut self, spender: &Spender, replica: Replica, total: Amount) {
        let (balance, totals) = self.balances.entry(spender.clone()).or_default();
        let known = total_of(totals, replica);
        let extra = total.minus(*known);
        *known = known.plus(extra);
        balance.spent = balance.spent.plus(extra);
    }

    fn charge_presumed_cost(&mut self, call: CallId, hold: Hold) {
        self.update_all(&hold.spenders, |balance| balance.spent = balance.spent.plus(hold.cost_if_replica_dies));
        self.cost_if_replica_dies.insert(call, hold);
    }

    fn drop_hold(&mut self, call: CallId) {
        if let Some((hold, _)) = self.holds.remove(&call) {
            self.update_all(&hold.spenders, |balance| balance.release_hold(hold.max_cost));
        }
    }

    pub fn apply(&mut self, change: &SpendChange, by_other: bool, at: Time) {
        match change {
            SpendChange::Held { call, hold, task_reservation } => {
                self.drop_hold(*call);
                self.holds_by_others += u64::from(by_other);
                self.update_all(&hold.spenders, |balance| balance.hold(hold.max_cost, at));
                self.holds.insert(*call, (hold.clone(), self.holds_by_others));
                if let Some(left) = task_reservation.filter(|_| !self.reservations.contains_key(&hold.task)) {
                    self.update_all(&hold.spenders, |balance| balance.reserved = balance.reserved.plus(left.amount));
                    let (spenders, expires) = (hold.spenders.clone(), at + left.idle);
                    let reservation = ReservedAmount { spenders, left, expires, has_charged_call: false };
                    self.reservations.insert(hold.task, reservation);
                }
            }
            SpendChange::Settled { call, hold, cost, totals } => {
                self.drop_hold(*call);
                let cost_if_replica_dies =
                    self.cost_if_replica_dies.remove(call).map(|hold| hold.cost_if_replica_dies).unwrap_or_default();
                let spent_in_partition = cost.filter(|_| self.unreachable_peers > 0 && !by_other).unwrap_or_default();
                self.update_all(&hold.spenders, |balance| {
                    balance.spent = balance.spent.minus(cost_if_replica_dies);
                    balance.spent_in_partition = balance.spent_in_partition.plus(spent_in_partition);
                });
                for (spender, total) in hold.spenders.iter().zip(totals) {
                    self.raise_total(spender, call.replica(), *total);
                }
                self.deduct_from_reservation(hold.task, *cost, at);
            }
            SpendChange::Released { task } => drop(self.release(*task)),
            SpendChange::Job { key, job } => self.merge_job(*key, job, at),
        }
    }

    fn deduct_from_reservation(&mut self, task: u64, cost: Option<Amount>, at: Time) {
        let Some(reservation) = self.reservations.get_mut(&task) else { return };
        let deducted = cost.unwrap_or_default().with(reservation.left.amount, f64::min);
        reservation.left.amount = reservation.left.amount.minus(deducted);
        reservation.left.calls = reservation.left.calls.map(|calls| calls - f64::from(cost.is_some()));
        reservation.expires = at + reservation.left.idle;
        reservation.has_charged_call |= cost.is_some();
        let is_finished = !reservation.has_charged_call
            || reservation.left.calls.map_or(reservation.left.amount.tokens <= 0.0, |calls| calls < 0.5);
        let spenders = reservation.spenders.clone();
        self.update_all(&spenders, |balance| balance.reserved = balance.reserved.minus(deducted));
        if is_finished {
            self.release(task);
        }
    }

    /// Expires idle reservations, and evicts the balances of periods that have ended.
    fn sweep(&mut self, now: Time) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + 1.0 + (self.balances.len() + self.jobs.len()) as f64 / 20_000.0;
        self.expire_jobs(now);
        let running: BTreeSet<u64> = self.holds.values().map(|(hold, _)| hold.task).collect();
        let expired = self.reservations.iter().filter(|(_, reservation)| reservation.expires <= now);
        let idle: Vec<u64> = expired.map(|(task, _)| *task).filter(|task| !running.contains(task)).collect();
        for task in idle {
            self.release(task);
        }
        let cutoff = self.eviction_cutoff();
        self.balances.retain(|spender, (balance, _)| {
            let keep = cutoff.is_none_or(|(scope, since)| spender.scope != scope || balance.last_used >= since);
            balance.holds > 0 || (keep && now.0 < spender.ends as f64)
        });
        self.cost_if_replica_dies
            .retain(|_, hold| hold.spenders.iter().any(|spender| self.balances.contains_key(spender)));
    }

    /// If there are too many balances: the scope that has the most, and the median time at which they were last used.
    fn eviction_cutoff(&self) -> Option<(Scope, Time)> {
        if self.balances.len() <= MAX_BALANCES {
            return None;
        }
        let by_scope = [Scope::Key, Scope::Agent, Scope::Task].map(|scope| {
            let in_scope = self.balances.iter().filter(|(spender, _)| spender.scope == scope);
            (scope, in_scope.map(|(_, (balance, _))| balance.last_used).collect::<Vec<_>>())
        });
        let (scope, last_uses) = by_scope.into_iter().max_by_key(|(_, last_uses)| last_uses.len())?;
        Some((scope, Time::median(last_uses)))
    }

    /// Charges a dead replica's calls in flight at their presumed cost.
    pub fn forget(&mut self, replica: Replica, now: Time) {
        let holds: Vec<_> = self.holds.range(replica.calls()).map(|(call, (hold, _))| (*call, hold.clone())).collect();
        for (call, hold) in holds {
            self.drop_hold(call);
            self.deduct_from_reservation(hold.task, Some(hold.cost_if_replica_dies), now);
            self.charge_presumed_cost(call, hold);
        }
    }

    /// Restricts this replica to one of `replicas` equal shares of what is left. `None` lifts the restriction.
    pub fn set_share(&mut self, replicas: Option<u32>) {
        self.unreachable_peers = replicas.map_or(0, |replicas| replicas.saturating_sub(1));
        self.balances.values_mut().for_each(|(balance, _)| balance.spent_in_partition = Amount::default());
    }

    /// Merges the spending from another replica's snapshot.
    pub fn absorb(&mut self, other: BudgetLedger) {
        let latest_sweep = self.next_sweep.max(other.next_sweep);
        self.expire_jobs(latest_sweep);
        for (key, job) in other.jobs.iter().filter(|(_, job)| job.expires > latest_sweep) {
            self.merge_job(*key, job, latest_sweep);
        }
        for (spender, (_, totals)) in other.balances {
            totals.into_iter().for_each(|(replica, total)| self.raise_total(&spender, replica, total));
        }
        for (call, hold) in other.cost_if_replica_dies {
            if !self.cost_if_replica_dies.contains_key(&call) && !self.holds.contains_key(&call) {
                self.charge_presumed_cost(call, hold);
            }
        }
    }

    fn would_exceed(&self, request: &BudgetRequest, extra: Amount) -> bool {
        request.budgets.iter().any(|budget| {
            let balance = self.balance(&budget.spender);
            balance.spent.plus(balance.held).plus(balance.reserved).plus(extra).exceeds(budget.limit)
        })
    }

    /// Whether a budget would be overshot if other replicas have made `unseen` similar holds that are not yet known.
    pub fn is_near_limit(&self, request: &BudgetRequest, unseen: usize) -> bool {
        self.would_exceed(request, request.max_cost.times(unseen as f64))
    }

    /// Whether a hold is still valid, once all earlier log entries from other replicas are applied.
    pub fn is_still_valid(&self, call: CallId, request: &BudgetRequest) -> bool {
        let contested = self.holds.get(&call).is_some_and(|(_, seen_at_hold)| *seen_at_hold != self.holds_by_others);
        !contested || !self.would_exceed(request, Amount::default())
    }
}
