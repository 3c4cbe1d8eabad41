//! The breakers and stall detectors of all circuits, updated from the pools' changes. A circuit is a target or a tool.

mod row;

use row::SharedCircuit;

use crate::breaker::{Breaker, BreakerRequest, CallOutcome, Permit};
use crate::pool::PoolChange;
use crate::stall::{CallResult, StallDetector};
use crate::{
    BreakerError, BreakerRules, BreakerState, CallId, CircuitId, FastHashMap, Priority, ProviderFeedback, Request,
    Settlement, Time, Verdict,
};

const MAX_CIRCUITS: usize = 10_000;

#[derive(Clone, Copy)]
struct InFlightCall {
    id: CircuitId,
    /// The call's sequence number in its breaker and stall detector.
    number: u64,
    retry: bool,
    has_not_failed: bool,
    /// The breaker has this call's outcome. A stream is reported when it starts, and again only if it fails.
    is_reported: bool,
}

#[derive(Default)]
pub(crate) struct Circuits {
    pub rules: BreakerRules,
    /// Per-breaker overrides of `rules`.
    pub rule_overrides: FastHashMap<CircuitId, BreakerRules>,
    breakers: FastHashMap<CircuitId, Breaker>,
    stall_detectors: FastHashMap<CircuitId, StallDetector>,
    in_flight: FastHashMap<CallId, InFlightCall>,
    shared: FastHashMap<CircuitId, SharedCircuit>,
}

fn outcome_of(answer: &ProviderFeedback) -> CallOutcome {
    match answer.verdict {
        Verdict::Pending => CallOutcome::Pending,
        Verdict::Accepted => CallOutcome::Answered,
        Verdict::Failed(failure) if failure.class.is_outage() => CallOutcome::Failed,
        Verdict::Failed(_) | Verdict::Throttled { .. } | Verdict::KeyRejected => CallOutcome::Inconclusive,
    }
}

impl Circuits {
    fn rules_of(&self, id: CircuitId) -> BreakerRules {
        *self.rule_overrides.get(&id).unwrap_or(&self.rules)
    }

    pub fn is_open(&self, id: CircuitId) -> bool {
        self.breakers.get(&id).is_some_and(Breaker::is_open)
    }

    pub fn state(&self, id: CircuitId, now: Time) -> BreakerState {
        self.breakers.get(&id).map(|breaker| breaker.state(&self.rules_of(id), now)).unwrap_or_default()
    }

    pub fn stall_detector(&self, id: CircuitId) -> Option<&StallDetector> {
        self.stall_detectors.get(&id)
    }

    /// The stall detector that tracks a call, and the call's sequence number in that detector.
    pub fn stall_detector_for(&mut self, call: CallId) -> Option<(&mut StallDetector, u64)> {
        let in_flight_call = self.in_flight.get(&call)?;
        Some((self.stall_detectors.get_mut(&in_flight_call.id)?, in_flight_call.number))
    }

    /// The circuit's breaker, which is created if needed. At `MAX_CIRCUITS`, that evicts the least recently used half.
    pub fn breaker(&mut self, id: CircuitId) -> &mut Breaker {
        if self.breakers.len() >= MAX_CIRCUITS && !self.breakers.contains_key(&id) {
            let median = Time::median(self.breakers.values().map(|breaker| breaker.last_used).collect());
            self.breakers.retain(|_, breaker| breaker.last_used > median);
            self.in_flight.retain(|_, in_flight_call| self.breakers.contains_key(&in_flight_call.id));
            self.stall_detectors.retain(|id, _| self.breakers.contains_key(id));
            self.shared.retain(|id, _| self.breakers.contains_key(id));
            self.rule_overrides.retain(|key, _| *key == id || self.breakers.contains_key(key));
        }
        self.breakers.entry(id).or_default()
    }

    /// Checks the breaker and the retry budget. `retries` is the amount still to be charged to that budget.
    pub fn check(&mut self, request: &Request, retries: f64, now: Time) -> Result<Permit, BreakerError> {
        // A breaker with its own rules is one that the user put around a tool, so it is enforced exactly as configured.
        let (rules, is_strict) = (self.rules_of(request.circuit), self.rule_overrides.contains_key(&request.circuit));
        let call = BreakerRequest {
            retries: request.retry.then_some(retries),
            has_not_failed: !request.has_failed && !is_strict,
            can_be_rejected: request.has_fallback || is_strict,
            can_wait: request.order.priority != Priority::Interactive,
            just_arrived: now - request.order.since < 0.5,
        };
        self.breakers.get_mut(&request.circuit).map_or(Ok(Permit::Free), |breaker| breaker.check(&rules, &call, now))
    }

    pub fn claim_probe(&mut self, id: CircuitId, call: CallId, now: Time) {
        let rules = self.rules_of(id);
        self.breaker(id).claim_probe(&rules, call, now);
    }

    fn update_stall_detector(&mut self, change: &PoolChange, now: Time) -> Option<()> {
        let (PoolChange::Answered { call, .. } | PoolChange::Finished { call, .. } | PoolChange::Renewed { call }) =
            change
        else {
            return None;
        };
        let (detector, number) = self.stall_detector_for(*call)?;
        let is_content = |answer: &ProviderFeedback| answer.verdict == Verdict::Accepted;
        match change {
            PoolChange::Answered { answer, .. } if is_content(answer) => detector.record_content(number, now),
            PoolChange::Finished { answer, ending, .. } => {
                let end = match ending {
                    _ if answer.as_ref().is_some_and(is_content) => {
                        detector.record_content(number, now);
                        CallResult::Answered
                    }
                    Settlement::Used(_) => CallResult::Answered,
                    Settlement::Unknown => CallResult::Abandoned,
                    Settlement::Rejected | Settlement::NotSent => CallResult::Refused,
                };
                detector.record_end(number, end, now);
            }
            _ => detector.record_activity(number, matches!(change, PoolChange::Renewed { .. }), now),
        }
        Some(())
    }

    /// Updates the breakers and stall detectors from a pool change. Returns the circuit of the call, if any.
    pub fn observe(&mut self, change: &PoolChange, now: Time) -> Option<CircuitId> {
        self.update_stall_detector(change, now);
        let (call, InFlightCall { id, number, retry, has_not_failed, .. }, outcome) = match change {
            PoolChange::Admitted { request, .. } => {
                let (id, retry) = (request.circuit, request.retry);
                let number = self.breaker(id).record_sent(request.call, retry, !request.has_failed, now);
                if !self.rule_overrides.contains_key(&id) {
                    self.stall_detectors.entry(id).or_default().record_sent(number, request, now);
                }
                let has_not_failed = !request.has_failed;
                self.in_flight
                    .insert(request.call, InFlightCall { id, number, retry, has_not_failed, is_reported: false });
                self.shared.entry(id).or_default().count_sent(retry, has_not_failed, 1.0);
                return Some(id);
            }
            PoolChange::Answered { call, answer } if answer.verdict != Verdict::Pending => {
                let in_flight_call = self.in_flight.get_mut(call)?;
                in_flight_call.is_reported = true;
                (*call, *in_flight_call, outcome_of(answer))
            }
            PoolChange::Finished { call, answer, ending } => {
                let in_flight_call = self.in_flight.remove(call)?;
                let outcome = match answer {
                    Some(answer) => outcome_of(answer),
                    None if *ending == Settlement::NotSent => CallOutcome::NotSent,
                    None => CallOutcome::Inconclusive,
                };
                if matches!(ending, Settlement::Used(_)) && outcome != CallOutcome::Failed {
                    // A completed stream is also fresh evidence that the target works.
                    self.breaker(in_flight_call.id).last_answer = now;
                }
                if in_flight_call.is_reported && outcome != CallOutcome::Failed {
                    return Some(in_flight_call.id);
                }
                (*call, in_flight_call, outcome)
            }
            PoolChange::Reset { circuits } => {
                for id in circuits {
                    self.breakers.get_mut(id).map(Breaker::close);
                    self.stall_detectors.get_mut(id).map(StallDetector::reset);
                }
                return None;
            }
            _ => return None,
        };
        let rules = self.rules_of(id);
        self.breakers.get_mut(&id)?.record_outcome(&rules, call, number, retry, outcome, now);
        self.shared.entry(id).or_default().count_outcome(retry, has_not_failed, outcome);
        Some(id)
    }

    pub fn circuit_of(&self, call: CallId) -> Option<CircuitId> {
        Some(self.in_flight.get(&call)?.id)
    }
}
