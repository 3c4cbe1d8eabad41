//! The books' breakers, and where conversations are at home.

use serde::{Deserialize, Serialize};

use super::{LimiterState, Mutation};
use crate::breaker::{Permit, Suspect};
use crate::stall::StallDetector;
use crate::{
    Account, BreakerError, BreakerRules, BreakerState, CallId, CircuitId, GuardRules, Pool, PoolId, Request,
    TargetHealth, Time,
};

/// Where a conversation was last served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Affinity {
    pub target: u64,
    /// The provider read or wrote its prompt cache for it.
    pub cached: bool,
    /// It has moved without its signed reasoning, so its history may hold that of several targets.
    pub stripped: bool,
    pub at: Time,
}

impl LimiterState {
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

    /// Whether a route should try its other targets first, since this one has stalled.
    pub fn is_demoted(&self, circuit: CircuitId, now: Time) -> bool {
        self.circuits.stalls(circuit).is_some_and(|stalls| stalls.is_demoted(now))
    }

    /// Seconds that the target has lately taken, at most, over a reply that is not streamed.
    pub fn slowest_reply(&self, circuit: CircuitId) -> f64 {
        self.circuits.stalls(circuit).map_or(0.0, StallDetector::slowest_reply)
    }

    pub fn is_stalled(&self, circuit: CircuitId, now: Time) -> bool {
        self.circuits.stalls(circuit).is_some_and(|stalls| stalls.is_stalled(now))
    }

    /// Whether a target is worth leaving another for.
    pub fn is_available(&self, pool: PoolId, account: Account, circuit: CircuitId, now: Time) -> bool {
        self.circuits.state(circuit, now) != BreakerState::Open
            && !self.is_demoted(circuit, now)
            && self.pool(pool).is_none_or(|pool| !pool.is_parked(account, now))
    }

    /// Whether any of the pool's models has stalled.
    pub fn has_stall(&self, pool: &Pool, now: Time) -> bool {
        pool.circuits().any(|circuit| self.is_stalled(circuit, now))
    }

    /// Looks at a silent call, and says whether it would do better elsewhere.
    pub fn is_stuck(&mut self, call: CallId, client_timeout: Option<f64>, now: Time) -> bool {
        self.circuits.watching(call).is_some_and(|(stalls, number)| stalls.is_stuck(number, client_timeout, now))
    }

    pub fn note_moved(&mut self, call: CallId, now: Time) {
        if let Some((stalls, number)) = self.circuits.watching(call) {
            stalls.moved(number, now);
        }
    }

    /// What calls other than `call` show of a target.
    pub fn health(&mut self, circuit: CircuitId, call: CallId) -> TargetHealth {
        self.circuits.breaker(circuit).health(call)
    }

    pub fn note_bad_request(&mut self, circuit: CircuitId, status: u16, now: Time) {
        self.circuits.breaker(circuit).bad_requests.note(status, now);
    }

    /// Notes a request that has failed for `seconds` with no other beside it.
    pub fn note_suspect_request(&mut self, circuit: CircuitId, status: u16, seconds: f64, now: Time) {
        self.circuits.breaker(circuit).suspect = Some(Suspect { status, gave_up: now, expires: now + seconds });
    }

    /// Forgets what a pool has learned, and lifts its pauses and breakers. Spending stays.
    pub fn reset_pool(&mut self, id: PoolId, now: Time) {
        self.with_pool(id, now, Pool::reset);
    }

    /// Whether a call is worth queueing.
    pub fn check_circuit(&mut self, request: &Request, now: Time) -> Result<(), BreakerError> {
        self.circuits.check(request, 1.0, now).map(drop)
    }

    /// Lets a call that has been admitted through its breaker, and says whether it is the probe.
    pub fn pass_circuit(&mut self, request: &Request, contested: bool, now: Time) -> Result<bool, BreakerError> {
        // Its admission has drawn on the retry budget already.
        let pass = self.circuits.check(request, 0.0, now)?;
        match pass {
            Permit::Free => {}
            Permit::Trial => self.circuits.breaker(request.circuit).begin_trial(now),
            Permit::Probe => {
                self.circuits.claim(request.circuit, request.call, contested, now);
                self.write(Mutation::Probing(request.circuit, request.call), true, now);
            }
        }
        Ok(pass == Permit::Probe)
    }

    /// Whether a call may still go, now that all that others did before it is known.
    pub fn confirm_circuit(&mut self, circuit: CircuitId, call: CallId) -> bool {
        self.circuits.breaker(circuit).confirm(call)
    }

    pub fn headroom(&self, id: PoolId, account: Account, now: Time) -> f64 {
        self.pool(id).map_or(1.0, |pool| pool.headroom(account, now))
    }

    pub fn home(&self, conversation: u64) -> Option<Affinity> {
        self.homes.get(conversation).copied()
    }

    pub(super) fn set_home(&mut self, conversation: u64, home: Affinity) {
        *self.homes.entry(conversation, || home) = home;
    }

    pub fn settle_in(&mut self, conversation: u64, home: Affinity, now: Time) {
        let home = Affinity { at: now, ..home };
        self.set_home(conversation, home);
        self.write(Mutation::Settled { conversation, home }, true, now);
    }
}
