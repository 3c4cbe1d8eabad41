//! The kinds of rows, and their keys in the store.

use std::fmt;

use crate::{Account, BudgetPeriod, CircuitId, PoolId, Scope, Spender, Time};

const DAY_SECS: f64 = 86_400.0;
/// How long the guards' events and saved queue positions are kept.
pub(super) const EVENT_RETENTION_SECS: f64 = 180.0;

/// Lists rows in the order in which they were last written. Each has its own cap, so that a flood of task names or API
/// keys cannot evict a pool's counters or a key's spending.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Index {
    Pools,
    /// Accounts, breakers and reservations.
    Accounts,
    /// The budgets of the fleet, of teams and of Tidegate keys.
    Budgets,
    /// Stops and jobs, which every replica reads as they change.
    Notices,
    AgentBudgets,
    TaskBudgets,
}

impl Index {
    /// Pools come first, since an account is read into its pool.
    pub const ALL: [Index; 6] =
        [Index::Pools, Index::Accounts, Index::Budgets, Index::Notices, Index::AgentBudgets, Index::TaskBudgets];
    /// Beyond this many rows, an index evicts those that were written least recently.
    pub const MAX_ROWS: usize = 200_000;

    pub fn name(self) -> &'static str {
        match self {
            Index::Pools => "pools",
            Index::Accounts => "accounts",
            Index::Budgets => "budgets",
            Index::Notices => "notices",
            Index::AgentBudgets => "agents",
            Index::TaskBudgets => "tasks",
        }
    }
}

/// How a replica follows a row. All are in seconds.
pub(crate) struct Timing {
    /// A part that is not restated for this long expires, so a dead replica's slots and holds come back.
    pub lifetime: f64,
    /// How long a view, and the lease that came with it, may be relied on.
    pub fresh: f64,
    /// How long after its last use the row is still renewed, so that the next call need not wait for the store.
    pub linger: f64,
    pub poll: f64,
    /// How long a change waits to be reported: usually, and far from any limit.
    pub report: (f64, f64),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RowId {
    /// Counts the replicas.
    Fleet,
    Pool(PoolId),
    Account(PoolId, Account),
    /// What a task has reserved in a pool.
    Reservation(PoolId, u64),
    Circuit(CircuitId),
    Job(u64),
    Balance(Spender),
    /// What a task has reserved of its budgets.
    BudgetReservation(u64),
    /// A guard's stop on a subject.
    Stop(u64),
    /// The latest calls of an agent, a task or a user.
    Subject(u64),
    /// The guards' statistics, for replicas that start later.
    Evidence,
    /// The queue positions saved for a request, by its fingerprint.
    Positions(u64),
    Affinity(u64),
}

impl RowId {
    pub(crate) fn index(&self) -> Option<Index> {
        match self {
            RowId::Pool(_) | RowId::Fleet | RowId::Evidence => Some(Index::Pools),
            RowId::Account(..) | RowId::Reservation(..) | RowId::Circuit(_) | RowId::BudgetReservation(_) => {
                Some(Index::Accounts)
            }
            RowId::Balance(Spender { scope: Scope::Agent, .. }) => Some(Index::AgentBudgets),
            RowId::Balance(Spender { scope: Scope::Task, .. }) => Some(Index::TaskBudgets),
            RowId::Balance(_) => Some(Index::Budgets),
            RowId::Job(_) | RowId::Stop(_) => Some(Index::Notices),
            RowId::Subject(_) | RowId::Positions(_) | RowId::Affinity(_) => None,
        }
    }

    /// For how many seconds the store keeps the row after a write.
    pub(super) fn retention(&self, now: Time) -> f64 {
        match self {
            RowId::Fleet | RowId::Evidence => 400.0 * DAY_SECS,
            RowId::Pool(_) | RowId::Account(..) => 30.0 * DAY_SECS,
            RowId::Balance(spender) => Time(spender.ends as f64).since(now) + 600.0,
            RowId::Circuit(_) => DAY_SECS,
            RowId::Reservation(..)
            | RowId::BudgetReservation(_)
            | RowId::Job(_)
            | RowId::Stop(_)
            | RowId::Affinity(_) => 3600.0,
            RowId::Subject(_) | RowId::Positions(_) => EVENT_RETENTION_SECS,
        }
    }

    pub(crate) fn timing(&self) -> Timing {
        const COMMON: Timing = Timing { lifetime: 5.0, fresh: 2.5, linger: 60.0, poll: 0.5, report: (0.25, 1.0) };
        // A replica may have thousands of rows for agents and tasks, so it renews those less often.
        match self {
            RowId::Balance(Spender { scope: Scope::Agent | Scope::Task, .. }) => {
                Timing { lifetime: 10.0, fresh: 6.0, linger: 30.0, poll: 2.5, report: (0.1, 0.5) }
            }
            RowId::Balance(_) => Timing { report: (0.1, 0.5), ..COMMON },
            RowId::Fleet | RowId::Account(..) => Timing { report: (0.25, 0.5), ..COMMON },
            RowId::Pool(_) | RowId::Circuit(_) => COMMON,
            _ => Timing { lifetime: 20.0, fresh: 2.5, linger: 2.0, poll: 2.0, report: (0.25, 1.0) },
        }
    }

    /// Reads the key of a listed row. Returns `None` for a kind that only a later release knows.
    pub fn parse(key: &str) -> Option<RowId> {
        let (kind, rest) = key.split_once(':').unwrap_or((key, ""));
        let mut fields = rest.splitn(4, ':');
        let mut id = || u64::from_str_radix(fields.next()?, 16).ok();
        Some(match kind {
            "pool" => RowId::Pool(PoolId(id()?)),
            "account" => RowId::Account(PoolId(id()?), Account { credential: id()?, model: id()? }),
            "reservation" => RowId::Reservation(PoolId(id()?), id()?),
            "breaker" => RowId::Circuit(CircuitId(id()?)),
            "job" => RowId::Job(id()?),
            "budget-reservation" => RowId::BudgetReservation(id()?),
            "stop" => RowId::Stop(id()?),
            "budget" => {
                let (scope, period) = (fields.next()?, fields.next()?);
                RowId::Balance(Spender {
                    scope: Scope::ALL.into_iter().find(|known| known.name() == scope)?,
                    period: BudgetPeriod::ALL.into_iter().find(|known| known.name() == period)?,
                    ends: fields.next()?.parse().ok()?,
                    name: fields.next()?.into(),
                })
            }
            _ => return None,
        })
    }
}

impl fmt::Display for RowId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            RowId::Fleet => f.write_str("fleet"),
            RowId::Pool(pool) => write!(f, "pool:{:x}", pool.0),
            RowId::Account(pool, Account { credential, model }) => {
                write!(f, "account:{:x}:{credential:x}:{model:x}", pool.0)
            }
            RowId::Reservation(pool, task) => write!(f, "reservation:{:x}:{task:x}", pool.0),
            RowId::Circuit(circuit) => write!(f, "breaker:{:x}", circuit.0),
            RowId::Job(key) => write!(f, "job:{key:x}"),
            RowId::Balance(Spender { scope, period, ends, name }) => {
                write!(f, "budget:{}:{}:{ends}:{name}", scope.name(), period.name())
            }
            RowId::BudgetReservation(task) => write!(f, "budget-reservation:{task:x}"),
            RowId::Stop(subject) => write!(f, "stop:{subject:x}"),
            RowId::Subject(subject) => write!(f, "calls:{subject:x}"),
            RowId::Evidence => f.write_str("guards"),
            RowId::Positions(fingerprint) => write!(f, "positions:{fingerprint:x}"),
            RowId::Affinity(conversation) => write!(f, "affinity:{conversation:x}"),
        }
    }
}
