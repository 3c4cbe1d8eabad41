//! Who spends, and in which period.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use crate::{ResetTimeZone, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Fleet,
    Team,
    Key,
    Agent,
    Task,
}

impl Scope {
    pub const ALL: [Scope; 5] = [Scope::Fleet, Scope::Team, Scope::Key, Scope::Agent, Scope::Task];

    pub fn name(self) -> &'static str {
        ["fleet", "team", "key", "agent", "task"][self as usize]
    }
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

    pub fn name(self) -> &'static str {
        ["hour", "day", "month"][self as usize]
    }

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
