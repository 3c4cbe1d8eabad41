//! Finds the budgets that apply to a call.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tidegate_policy::{Amount, Budget, BudgetPeriod, Scope, Spender, Time};

use super::Billing;
use crate::budget_text::tenant_name;
use crate::caller::Caller;
use crate::keys::{Grant, Keyring};

/// A listing unlocks the limiter after reading this many balances, because calls wait while it is locked.
const LISTING_PAGE_SIZE: usize = 1000;

/// A budget counts as spent once it refuses a call with more than this fraction used.
pub(super) const SPENT_FRACTION: f64 = 0.9;
/// A budget with more left than that counts as refusing calls for this long after it last did.
const REFUSING_SECS: f64 = 60.0;

/// The last call that a budget refused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BudgetRefusal {
    pub spender: Spender,
    pub need: Amount,
    pub at: Time,
}

/// A budget that has been used in the current period.
#[derive(Clone, Debug)]
pub struct BudgetStatus {
    pub budget: Budget,
    pub spent: Amount,
    /// The amount held by calls in flight and reserved by tasks.
    pub set_aside: Amount,
    /// Whether this is the budget of a Tidegate key, rather than of an API key or of any other scope.
    pub is_of_own_key: bool,
    /// The team that the budget belongs to, itself or through a Tidegate key.
    pub team: Option<String>,
}

impl BudgetStatus {
    /// The fraction spent, in tokens or in dollars, whichever is higher.
    pub fn share(&self) -> f64 {
        (self.spent.tokens / self.budget.limit.tokens).max(self.spent.usd / self.budget.limit.usd)
    }

    /// Whether the budget is used up, or would refuse the call that it refused last.
    pub fn is_refusing(&self, last: Option<&BudgetRefusal>, now: Time) -> bool {
        let would_refuse = |last: &BudgetRefusal| {
            self.spent.plus(last.need).exceeds(self.budget.limit)
                && (self.share() > SPENT_FRACTION || now - last.at < REFUSING_SECS)
        };
        self.share() >= 1.0 || last.is_some_and(would_refuse)
    }
}

impl Billing {
    /// The lowest limit among the budget rules that cover a spender.
    fn limit_for(&self, scope: Scope, name: &str, period: BudgetPeriod, grant: Option<&Grant>) -> Option<Amount> {
        let granted = grant.and_then(|grant| grant.budget).filter(|budget| scope == Scope::Key && budget.0 == period);
        let rules = self.settings.budgets.iter().filter(|rule| rule.period == period && rule.covers(scope, name));
        let limits = rules.map(|rule| rule.limit).chain(granted.map(|(_, limit)| limit));
        limits.reduce(|a, b| a.with(b, f64::min))
    }

    pub(crate) fn budgets_of(&self, caller: &Caller) -> Vec<Budget> {
        let caller = caller.paying_caller();
        let grant = caller.grant.as_deref();
        if self.settings.budgets.is_empty() && grant.is_none_or(|grant| grant.budget.is_none()) {
            return Vec::new();
        }
        let now = self.limiter.now();
        let key = grant.map_or_else(|| tenant_name(caller.tenant), |grant| grant.name.clone());
        let names = [
            (Scope::Fleet, Some("")),
            (Scope::Team, caller.team()),
            (Scope::Key, Some(&*key)),
            (Scope::Agent, caller.agent.as_deref()),
            (Scope::Task, caller.task.as_deref()),
        ];
        let mut budgets = Vec::new();
        for (scope, name) in names.into_iter().filter_map(|(scope, name)| Some((scope, name?))) {
            // Prefix a caller-chosen name with its Tidegate key, so that it cannot spend another key's budget.
            let is_caller_chosen = scope == Scope::Task || (scope == Scope::Agent && name != key);
            let owner = grant.filter(|_| is_caller_chosen).map(|grant| &grant.name);
            for period in BudgetPeriod::ALL {
                let Some(limit) = self.limit_for(scope, name, period, grant) else { continue };
                let name = owner.map_or(name.to_owned(), |owner| format!("{owner}/{name}"));
                let ends = period.end(now).0 as u64;
                budgets.push(Budget { spender: Spender { scope, name, period, ends }, limit });
            }
        }
        budgets
    }

    pub fn budget_statuses<'a>(&'a self, keys: Option<&'a Keyring>) -> impl Iterator<Item = BudgetStatus> + 'a {
        let grants: HashMap<_, _> =
            keys.into_iter().flat_map(Keyring::grants).map(|grant| (&*grant.name, grant)).collect();
        let (mut after, now) = (None, self.limiter.now());
        let pages = std::iter::from_fn(move || {
            let page: Vec<_> = self.limiter.with_state(|state, _| {
                let page = state.spend().balances_after(after.as_ref()).take(LISTING_PAGE_SIZE);
                page.map(|(spender, balance)| (spender.clone(), balance.spent, balance.set_aside())).collect()
            });
            after = Some(page.last()?.0.clone());
            Some(page)
        });
        let current = pages.flatten().filter(move |(spender, ..)| now.0 < spender.ends as f64);
        current.filter_map(move |(spender, spent, set_aside)| {
            let grant = grants.get(&*spender.name).copied().filter(|_| spender.scope == Scope::Key);
            let key_prefixed = spender.name.split_once('/').filter(|(owner, _)| grants.contains_key(owner));
            let name = key_prefixed.map_or(&*spender.name, |(_, name)| name);
            let limit = self.limit_for(spender.scope, name, spender.period, grant)?;
            let team = match spender.scope {
                Scope::Fleet => None,
                Scope::Team => Some(spender.name.clone()),
                _ => grants.get(key_prefixed.map_or(name, |(owner, _)| owner)).and_then(|grant| grant.team.clone()),
            };
            let is_of_own_key = grant.is_some();
            Some(BudgetStatus { budget: Budget { spender, limit }, spent, set_aside, is_of_own_key, team })
        })
    }
}
