//! Detects spending far above an agent's baseline.

use serde::{Deserialize, Serialize};

use super::{CallEnd, CallStart, Culprit, GuardAction, GuardRules, Reason};
use crate::Time;
use crate::rolling::Rolling;

/// Windows over which an agent's usual spending is averaged.
const BASELINE_WINDOWS: f64 = 60.0;
/// After a stop, an agent is paced again only above this multiple of the spending rate that caused the stop.
const ACCEPTED_FACTOR: f64 = 2.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Burst {
    began: Time,
    /// The cost of the calls that arrived after the burst began. Earlier calls could not have been warned.
    usd: f64,
    /// The ID of the spender that has spent the most in the burst, and its US dollars.
    top: (u64, f64),
}

/// A burst's start time, and one spender's cost in that burst.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct BurstShare(Time, f64);

impl BurstShare {
    fn spent_in(self, burst: Time) -> f64 {
        // A burst is identified by its start time, which differs a little between replicas.
        if (self.0 - burst).abs() < 1.0 { self.1 } else { 0.0 }
    }

    pub fn add(&mut self, burst: Time, cost: f64) -> f64 {
        *self = BurstShare(burst, self.spent_in(burst) + cost);
        self.1
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct SpendRate {
    recent: Rolling,
    /// The baseline: the mean spending over windows with any spending. `windows` counts those windows.
    usual: f64,
    windows: f64,
    burst: Option<Burst>,
}

impl SpendRate {
    pub fn has_baseline(&self) -> bool {
        self.windows > 0.0
    }

    pub fn in_burst(&self) -> bool {
        self.burst.is_some()
    }

    /// The spending in the last window, if it exceeds the thresholds.
    fn excessive_spending(&self, rules: &GuardRules, now: Time) -> Option<f64> {
        let spent = self.recent.sum(rules.window, now);
        let is_warmed_up = self.has_baseline() && self.windows * rules.window >= rules.warm_up;
        (is_warmed_up && spent > rules.min_usd && spent > rules.velocity? * self.usual).then_some(spent)
    }

    /// Records a call's cost. If the call counts toward a burst, returns when that burst began.
    pub fn add(&mut self, call_end: &CallEnd, rules: &GuardRules, now: Time) -> Option<Time> {
        // Windows in a burst are left out of the baseline.
        let ended_window_usd = self.recent.add(call_end.cost, rules.window, now);
        if let Some(usd) = ended_window_usd.filter(|usd| *usd > 0.0 && !self.in_burst()) {
            self.windows += 1.0;
            self.usual += (usd - self.usual) / self.windows.min(BASELINE_WINDOWS);
        }
        let new_burst = Burst { began: now, usd: 0.0, top: (0, 0.0) };
        let earlier_burst = self.burst;
        self.burst = self.excessive_spending(rules, now).map(|_| earlier_burst.unwrap_or(new_burst));
        let burst = self.burst.as_mut().filter(|burst| earlier_burst.is_some() && call_end.arrived >= burst.began)?;
        burst.usd += call_end.cost;
        Some(burst.began)
    }

    pub fn note_share(&mut self, spender: u64, usd: f64) {
        if let Some(burst) = self.burst.as_mut().filter(|burst| usd > burst.top.1) {
            burst.top = (spender, usd);
        }
    }

    pub fn advise(
        &self,
        call: &CallStart,
        share: impl Fn() -> BurstShare,
        rules: &GuardRules,
        now: Time,
    ) -> Option<GuardAction> {
        let (burst, spent) = (self.burst?, self.excessive_spending(rules, now)?);
        let reason = Reason::Spending { spent, usual: self.usual, window: rules.window };
        let main_spender = Some(burst.top.0).filter(|id| *id != call.agent && 2.0 * burst.top.1 > burst.usd);
        let is_paced_separately = call.caller != call.agent && (!call.is_single_agent || main_spender.is_some());
        let own_usd = if is_paced_separately { share().spent_in(burst.began) } else { burst.usd };
        let is_over_allowance = burst.usd > rules.waste_usd;
        match main_spender {
            Some(id) if is_over_allowance && id == call.spender => Some(GuardAction::Stop(reason, Culprit::Spender)),
            None if is_over_allowance => Some(GuardAction::Stop(reason, Culprit::Agent)),
            _ if own_usd > 0.0 || !is_paced_separately => Some(GuardAction::Pace(reason, rules.delay(1, own_usd, 0.0))),
            _ => None,
        }
    }

    /// Raises the baseline after a stop, so that the same workload is not stopped again: one alert is enough.
    pub fn accept_burst(&mut self, rules: &GuardRules, now: Time) {
        if let Some(factor) = rules.velocity {
            self.usual = self.usual.max(ACCEPTED_FACTOR * self.recent.sum(rules.window, now) / factor);
        }
        self.burst = None;
    }
}
