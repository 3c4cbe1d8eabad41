//! One per-minute limit, as a provider would enforce it. Times are seconds since the provider started.

use std::collections::VecDeque;

use crate::Refill;

/// The parameters of one limit. `burst_secs` and `other_clients_share` apply only with continuous refill.
pub(crate) struct LimitRules {
    pub limit: f64,
    pub refill: Refill,
    /// How many seconds' worth of the limit can be spent at once.
    pub burst_secs: f64,
    pub other_clients_share: f64,
}

impl LimitRules {
    pub fn capacity(&self) -> f64 {
        if self.refill == Refill::Continuous { (self.limit * self.burst_secs / 60.0).max(1.0) } else { self.limit }
    }

    /// The minimum number of seconds needed to admit `total`.
    pub fn min_seconds(&self, total: f64) -> f64 {
        let own_limit = self.limit * (1.0 - self.other_clients_share);
        match self.refill {
            Refill::Continuous => (total - self.capacity()).max(0.0) * 60.0 / own_limit,
            Refill::Window | Refill::Sliding => ((total / self.limit).ceil() - 1.0).max(0.0) * 60.0,
        }
    }
}

/// The current usage of one limit. It is separate from `LimitRules`, so that the rules can change during a run.
#[derive(Default)]
pub(crate) struct Allowance {
    used: f64,
    updated_at: f64,
    /// When usage will be freed, and how much of it, earliest first. Not used with continuous refill.
    refills: VecDeque<(f64, f64)>,
}

impl Allowance {
    pub fn advance(&mut self, rules: &LimitRules, now: f64) {
        if rules.refill == Refill::Continuous {
            self.used -= (now - self.updated_at) * rules.limit / 60.0 * (1.0 - rules.other_clients_share);
        }
        while let Some((_, amount)) = self.refills.pop_front_if(|(due, _)| *due <= now) {
            self.used -= amount;
        }
        (self.used, self.updated_at) = (self.used.clamp(0.0, rules.capacity()), now);
    }

    pub fn remaining(&self, rules: &LimitRules) -> f64 {
        (rules.capacity() - self.used).max(0.0)
    }

    /// The seconds until `amount` fits under the limit. Like a real provider, it ignores what other clients will use.
    pub fn wait(&self, rules: &LimitRules, amount: f64) -> f64 {
        let mut shortfall = amount - self.remaining(rules);
        if shortfall <= 1e-9 {
            return 0.0;
        }
        if rules.refill == Refill::Continuous {
            return shortfall * 60.0 / rules.limit;
        }
        let sufficient_refill = self.refills.iter().find(|(_, freed)| {
            shortfall -= freed;
            shortfall <= 1e-9
        });
        sufficient_refill.map_or(60.0, |(due, _)| due - self.updated_at)
    }

    pub fn take(&mut self, rules: &LimitRules, amount: f64) {
        let amount = amount.min(self.remaining(rules));
        self.used += amount;
        match (rules.refill, self.refills.front_mut()) {
            (Refill::Continuous, _) => {}
            (Refill::Window, Some((_, window_total))) => *window_total += amount,
            _ => self.refills.push_back((self.updated_at + 60.0, amount)),
        }
    }
}
