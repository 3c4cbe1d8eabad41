//! The circuit breaker, stall detection and conversation affinity methods of `LimiterState`.

use serde::{Deserialize, Serialize};

use super::LimiterState;
use crate::breaker::{Permit, Suspect};
use crate::stall::StallDetector;
use crate::{
    Account, BreakerError, BreakerRules, BreakerState, CallId, CircuitId, GuardRules, Pool, PoolId, Request, RowId,
    TargetHealth, Time,
};

/// The target that last served a conversation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Affinity {
    pub target: u64,
    /// The provider read or wrote its prompt cache for this conversation.
    pub cached: bool,
    /// The store has a record of which target's signed reasoning the conversation holds.
    pub has_stored_owner: bool,
    pub at: Time,
    /// Other replicas would not pick this target by themselves, or may remember another.
    pub is_shared: bool,
}

impl LimiterState {
    pub fn set_rules(&mut self, breaker: BreakerRules, guards: GuardRules) {
        (self.circuits.rules, self.guards.rules) = (breaker, guards);
    }

    pub fn set_breaker_rules(&mut self, circuit: CircuitId, rules: BreakerRules) {
        self.circuits.rule_overrides.insert(circuit, rules);
    }

    pub fn is_open(&self, circuit: CircuitId) -> bool {
        self.circuits.is_open(circuit)
    }

    /// The worst breaker state among the pool's models.
    pub fn breaker_state(&self, pool: &Pool, now: Time) -> BreakerState {
        pool.circuits().map(|circuit| self.circuits.state(circuit, now)).max().unwrap_or_default()
    }

    /// Whether a route should try its other targets first, since this one has stalled.
    pub fn is_demoted(&self, circuit: CircuitId, now: Time) -> bool {
        self.circuits.stall_detector(circuit).is_some_and(|detector| detector.is_demoted(now))
    }

    /// The target's slowest recent non-streamed reply, in seconds.
    pub fn slowest_reply(&self, circuit: CircuitId) -> f64 {
        self.circuits.stall_detector(circuit).map_or(0.0, StallDetector::slowest_reply)
    }

    pub fn is_stalled(&self, circuit: CircuitId, now: Time) -> bool {
        self.circuits.stall_detector(circuit).is_some_and(|detector| detector.is_stalled(now))
    }

    /// Whether a target is worth failing over to: its breaker is not open, and it is neither demoted nor parked.
    pub fn is_available(&self, pool: PoolId, account: Account, circuit: CircuitId, now: Time) -> bool {
        self.circuits.state(circuit, now) != BreakerState::Open
            && !self.is_demoted(circuit, now)
            && self.pool(pool).is_none_or(|pool| !pool.is_parked(account, now))
    }

    /// Whether any of the pool's models has stalled.
    pub fn has_stall(&self, pool: &Pool, now: Time) -> bool {
        pool.circuits().any(|circuit| self.is_stalled(circuit, now))
    }

    /// Whether a call that is receiving no data should fail over. May mark the target as stalled.
    pub fn is_stuck(&mut self, call: CallId, client_timeout: Option<f64>, now: Time) -> bool {
        let Some((detector, number)) = self.circuits.stall_detector_for(call) else { return false };
        let is_stuck = detector.is_stuck(number, client_timeout, now);
        self.share_stall(call, now);
        is_stuck
    }

    fn share_stall(&mut self, call: CallId, now: Time) {
        if let Some(circuit) = self.circuits.circuit_of(call).filter(|id| self.circuits.take_change(*id).is_some()) {
            self.set_value(&RowId::Circuit(circuit), now);
        }
    }

    /// Records that a stuck call is also being sent to another target.
    pub fn record_failover(&mut self, call: CallId, now: Time) {
        if let Some((detector, number)) = self.circuits.stall_detector_for(call) {
            detector.record_failover(number, now);
        }
        self.share_stall(call, now);
    }

    /// The target's health, judged by calls other than `call`.
    pub fn health(&mut self, circuit: CircuitId, call: CallId) -> TargetHealth {
        self.circuits.breaker(circuit).health(call)
    }

    pub fn note_bad_request(&mut self, circuit: CircuitId, status: u16, now: Time) {
        self.circuits.breaker(circuit).bad_requests.note(status, now);
    }

    /// Records a request that kept failing while no other did. It is blamed if the next request is sent within
    /// `seconds` and succeeds.
    pub fn note_suspect_request(&mut self, circuit: CircuitId, status: u16, seconds: f64, now: Time) {
        self.circuits.breaker(circuit).suspect = Some(Suspect { status, gave_up: now, expires: now + seconds });
    }

    /// Clears a pool's learned limits, pauses and breakers. Spending is kept.
    pub fn reset_pool(&mut self, id: PoolId, now: Time) {
        self.with_pool(id, now, |pool| pool.reset(now));
    }

    /// Checks the breaker and the retry budget before a call is queued.
    pub fn check_circuit(&mut self, request: &Request, now: Time) -> Result<(), BreakerError> {
        self.circuits.check(request, 1.0, now).map(drop)
    }

    /// Checks an admitted call against its breaker. Returns whether the call is the probe.
    pub fn pass_circuit(&mut self, request: &Request, now: Time) -> Result<bool, BreakerError> {
        // Admission has already charged the retry budget.
        let permit = self.circuits.check(request, 0.0, now)?;
        match permit {
            Permit::Free => {}
            Permit::Trial => self.circuits.breaker(request.circuit).begin_trial(now),
            Permit::Probe => self.circuits.claim_probe(request.circuit, request.call, now),
        }
        Ok(permit == Permit::Probe)
    }

    /// Whether a probe may still be sent, once the store has shown what the others did before its claim.
    pub fn is_still_probe(&mut self, circuit: CircuitId, call: CallId) -> bool {
        self.circuits.breaker(circuit).is_still_probe(call)
    }

    pub fn headroom(&self, id: PoolId, account: Account, now: Time) -> f64 {
        self.pool(id).map_or(1.0, |pool| pool.headroom(account, now))
    }

    pub fn affinity(&self, conversation: u64) -> Option<Affinity> {
        self.affinities.peek(&conversation).copied()
    }

    pub fn record_affinity(&mut self, conversation: u64, affinity: Affinity, now: Time) {
        let affinity = Affinity { at: now, ..affinity };
        self.affinities.insert(conversation, affinity);
        if affinity.is_shared && self.shared_links().is_some() {
            self.set_value(&RowId::Affinity(conversation), now);
        }
    }
}
