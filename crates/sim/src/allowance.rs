//! One per-minute limit, as a provider would enforce it. Times are seconds since the provider started.

use std::collections::VecDeque;

use crate::Refill;

#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub limit: f64,
    pub refill: Refill,
    pub burst: f64,
    pub others: f64,
}

impl Rules {
    pub fn capacity(&self) -> f64 {
        if self.refill == Refill::Continuous { (self.limit * self.burst / 60.0).max(1.0) } else { self.limit }
    }

    /// The least time in which `total` can be admitted.
    pub fn floor(&self, total: f64) -> f64 {
        match self.refill {
            Refill::Continuous => (total - self.capacity()).max(0.0) * 60.0 / (self.limit * (1.0 - self.others)),
            Refill::Window | Refill::Sliding => ((total / self.limit).ceil() - 1.0).max(0.0) * 60.0,
        }
    }
}

/// What is in use, so that the rules can change while it runs.
#[derive(Default)]
pub(crate) struct Allowance {
    used: f64,
    at: f64,
    /// When each part of `used` comes back, unless the refill is continuous.
    returns: VecDeque<(f64, f64)>,
}

impl Allowance {
    pub fn advance(&mut self, rules: &Rules, now: f64) {
        if rules.refill == Refill::Continuous {
            self.used -= (now - self.at) * rules.limit / 60.0 * (1.0 - rules.others);
        }
        while let Some((_, amount)) = self.returns.pop_front_if(|(back, _)| *back <= now) {
            self.used -= amount;
        }
        (self.used, self.at) = (self.used.clamp(0.0, rules.capacity()), now);
    }

    pub fn remaining(&self, rules: &Rules) -> f64 {
        (rules.capacity() - self.used).max(0.0)
    }

    /// The wait that the provider would state for `cost`. It does not foresee what others will use.
    pub fn wait(&self, rules: &Rules, cost: f64) -> f64 {
        let mut short = cost - self.remaining(rules);
        if short <= 1e-9 {
            return 0.0;
        }
        if rules.refill == Refill::Continuous {
            return short * 60.0 / rules.limit;
        }
        let enough = self.returns.iter().find(|(_, amount)| {
            short -= amount;
            short <= 1e-9
        });
        enough.map_or(60.0, |(back, _)| back - self.at)
    }

    pub fn take(&mut self, rules: &Rules, cost: f64) {
        let cost = cost.min(self.remaining(rules));
        self.used += cost;
        match (rules.refill, self.returns.front_mut()) {
            (Refill::Continuous, _) => {}
            (Refill::Window, Some((_, amount))) => *amount += cost,
            _ => self.returns.push_back((self.at + 60.0, cost)),
        }
    }
}
