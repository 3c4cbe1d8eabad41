//! The books' breakers, and where conversations are at home.

use serde::{Deserialize, Serialize};

use super::{Books, Deed};
use crate::{Account, Barred, BreakerRules, BreakerState, CallId, CircuitId, GuardRules, Pool, PoolId, Request, Time};

/// Where a conversation was last served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Home {
    pub target: u64,
    /// The provider read or wrote its prompt cache for it.
    pub cached: bool,
    /// It has moved without its signed reasoning, so its history may hold that of several targets.
    pub stripped: bool,
    pub at: Time,
}

impl Books {
    pub fn set_rules(&mut self, breaker: BreakerRules, guards: GuardRules) {
        (self.circuits.rules, self.guards.rules) = (breaker, guards);
    }

    pub fn set_breaker_rules(&mut self, circuit: CircuitId, rules: BreakerRules) {
        self.circuits.own_rules.insert(circuit, rules);
    }

    pub fn is_open(&self, circuit: CircuitId) -> bool {
        self.circuits.is_open(circuit)
    }

    /// The worst among the pool's models.
    pub fn breaker_state(&self, pool: &Pool, now: Time) -> BreakerState {
        pool.circuits().map(|circuit| self.circuits.state(circuit, now)).max().unwrap_or_default()
    }

    pub fn is_unresponsive(&self, circuit: CircuitId, now: Time) -> bool {
        self.circuits.is_unresponsive(circuit, now)
    }

    /// Whether a call is worth queueing.
    pub fn check_circuit(&mut self, request: &Request, now: Time) -> Result<(), Barred> {
        self.circuits.check(request.circuit, request.retry.then_some(1.0), now).map(drop)
    }

    /// Lets a call that has been admitted through its breaker, and says whether it is the probe.
    pub fn pass_circuit(&mut self, request: &Request, contested: bool, now: Time) -> Result<bool, Barred> {
        // Its admission has drawn on the retry budget already.
        let probes = self.circuits.check(request.circuit, request.retry.then_some(0.0), now)?;
        if probes {
            self.circuits.claim(request.circuit, request.call, contested, now);
            self.write(Deed::Probing(request.circuit, request.call), true, now);
        }
        Ok(probes)
    }

    /// Whether a call may still go, now that all that others did before it is known.
    pub fn confirm_circuit(&mut self, circuit: CircuitId, call: CallId) -> bool {
        self.circuits.breaker(circuit).confirm(call)
    }

    pub fn headroom(&self, id: PoolId, account: Account, now: Time) -> f64 {
        self.pool(id).map_or(1.0, |pool| pool.headroom(account, now))
    }

    pub fn home(&self, conversation: u64) -> Option<Home> {
        self.homes.get(conversation).copied()
    }

    pub(super) fn set_home(&mut self, conversation: u64, home: Home) {
        *self.homes.entry(conversation, || home) = home;
    }

    pub fn settle_in(&mut self, conversation: u64, home: Home, now: Time) {
        let home = Home { at: now, ..home };
        self.set_home(conversation, home);
        self.write(Deed::Settled { conversation, home }, true, now);
    }
}
