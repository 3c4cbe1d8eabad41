//! The breakers and stall detectors of all providers and models. They learn from the changes that pools journal anyway.

use serde::{Deserialize, Serialize};

use crate::breaker::{Breaker, BreakerRequest, CallOutcome, Permit};
use crate::stall::{CallResult, StallDetector};
use crate::{
    BreakerError, BreakerRules, BreakerState, CallId, FastHashMap, PoolChange, Priority, ProviderFeedback, Replica,
    Request, Settlement, Time, Verdict,
};

const MOST_CIRCUITS: usize = 10_000;

/// A hash of a provider's address and a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CircuitId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transition {
    Opened(CircuitId),
    Closed,
}

#[derive(Clone, Copy)]
struct InFlightCall {
    id: CircuitId,
    number: u64,
    retry: bool,
    /// A stream is judged when it has begun, and again only if it breaks.
    judged: bool,
}

#[derive(Default)]
pub(crate) struct Circuits {
    pub rules: BreakerRules,
    /// For breakers that do not go by `rules`.
    pub own_rules: FastHashMap<CircuitId, BreakerRules>,
    breakers: FastHashMap<CircuitId, Breaker>,
    stalls: FastHashMap<CircuitId, StallDetector>,
    flying: FastHashMap<CallId, InFlightCall>,
}

fn outcome_of(answer: &ProviderFeedback) -> CallOutcome {
    match answer.verdict {
        Verdict::Pending => CallOutcome::Pending,
        Verdict::Accepted => CallOutcome::Answered,
        Verdict::Failed(failure) if failure.class.is_outage() => CallOutcome::Failed,
        Verdict::Failed(_) | Verdict::Throttled { .. } | Verdict::KeyRejected => CallOutcome::Moot,
    }
}

impl Circuits {
    pub fn restore(open: Vec<(CircuitId, Breaker)>) -> Circuits {
        Circuits { breakers: open.into_iter().collect(), ..Circuits::default() }
    }

    fn rules_of(&self, id: CircuitId) -> BreakerRules {
        *self.own_rules.get(&id).unwrap_or(&self.rules)
    }

    pub fn open_ones(&self) -> Vec<(CircuitId, Breaker)> {
        self.breakers
            .iter()
            .filter(|(_, breaker)| breaker.is_open())
            .map(|(id, breaker)| (*id, breaker.clone()))
            .collect()
    }

    pub fn is_open(&self, id: CircuitId) -> bool {
        self.breakers.get(&id).is_some_and(Breaker::is_open)
    }

    pub fn state(&self, id: CircuitId, now: Time) -> BreakerState {
        self.breakers.get(&id).map(|breaker| breaker.state(&self.rules_of(id), now)).unwrap_or_default()
    }

    pub fn stalls(&self, id: CircuitId) -> Option<&StallDetector> {
        self.stalls.get(&id)
    }

    /// The detector that watches a call, and the call's number there.
    pub fn watching(&mut self, call: CallId) -> Option<(&mut StallDetector, u64)> {
        let flight = self.flying.get(&call)?;
        Some((self.stalls.get_mut(&flight.id)?, flight.number))
    }

    fn reset(&mut self, id: CircuitId) {
        self.breakers.get_mut(&id).map(Breaker::close);
        self.stalls.get_mut(&id).map(StallDetector::reset);
    }

    pub fn breaker(&mut self, id: CircuitId) -> &mut Breaker {
        if self.breakers.len() >= MOST_CIRCUITS && !self.breakers.contains_key(&id) {
            let mut uses: Vec<Time> = self.breakers.values().map(|breaker| breaker.last_used).collect();
            let median = *uses.select_nth_unstable(MOST_CIRCUITS / 2).1;
            self.breakers.retain(|_, breaker| breaker.last_used > median);
            self.flying.retain(|_, flight| self.breakers.contains_key(&flight.id));
            self.stalls.retain(|id, _| self.breakers.contains_key(id));
            self.own_rules.retain(|own, _| *own == id || self.breakers.contains_key(own));
        }
        self.breakers.entry(id).or_default()
    }

    /// `retries` is how many a retry still has to take from the budget.
    pub fn check(&mut self, request: &Request, retries: f64, now: Time) -> Result<Permit, BreakerError> {
        // A breaker with rules of its own is one that the user has put around a tool, and holds as it is written.
        let (rules, is_strict) = (self.rules_of(request.circuit), self.own_rules.contains_key(&request.circuit));
        let call = BreakerRequest {
            retries: request.retry.then_some(retries),
            is_fresh: !request.has_failed && !is_strict,
            can_be_spared: request.has_fallback || is_strict,
            waits: request.order.priority != Priority::Interactive,
            has_just_come: now - request.order.since < 0.5,
        };
        self.breakers.get_mut(&request.circuit).map_or(Ok(Permit::Free), |breaker| breaker.check(&rules, &call, now))
    }

    pub fn trip(&mut self, id: CircuitId, now: Time) {
        let rules = self.rules_of(id);
        self.breaker(id).trip(&rules, now);
    }

    pub fn claim(&mut self, id: CircuitId, call: CallId, tentative: bool, now: Time) {
        let rules = self.rules_of(id);
        self.breaker(id).claim(&rules, call, tentative, now);
    }

    fn watch_for_stalls(&mut self, change: &PoolChange, now: Time) -> Option<()> {
        let (PoolChange::Answered { call, .. } | PoolChange::Finished { call, .. } | PoolChange::Renewed { call, .. }) =
            change
        else {
            return None;
        };
        let (detector, number) = self.watching(*call)?;
        let is_content = |answer: &ProviderFeedback| answer.verdict == Verdict::Accepted;
        match change {
            PoolChange::Answered { answer, .. } if is_content(answer) => detector.content(number, now),
            PoolChange::Finished { answer, ending, .. } => {
                let end = match ending {
                    _ if answer.as_ref().is_some_and(is_content) => {
                        detector.content(number, now);
                        CallResult::Answered
                    }
                    Settlement::Used(_) => CallResult::Answered,
                    Settlement::Unknown => CallResult::Unheard,
                    Settlement::Rejected | Settlement::NotSent => CallResult::Refused,
                };
                detector.ended(number, end, now);
            }
            _ => detector.alive(number, matches!(change, PoolChange::Renewed { .. }), now),
        }
        Some(())
    }

    pub fn hear(&mut self, change: &PoolChange, now: Time) -> Option<Transition> {
        self.watch_for_stalls(change, now);
        let (call, InFlightCall { id, number, retry, .. }, outcome) = match change {
            PoolChange::Admitted { request, .. } => {
                let (id, retry) = (request.circuit, request.retry);
                let number = self.breaker(id).sent(request.call, retry, !request.has_failed, now);
                if !self.own_rules.contains_key(&id) {
                    self.stalls.entry(id).or_default().sent(number, request, now);
                }
                self.flying.insert(request.call, InFlightCall { id, number, retry, judged: false });
                return None;
            }
            PoolChange::Answered { call, answer } if answer.verdict != Verdict::Pending => {
                let flight = self.flying.get_mut(call)?;
                flight.judged = true;
                (*call, *flight, outcome_of(answer))
            }
            PoolChange::Finished { call, answer, ending } => {
                let flight = self.flying.remove(call)?;
                let outcome = answer.as_ref().map_or(
                    if *ending == Settlement::NotSent { CallOutcome::NotSent } else { CallOutcome::Moot },
                    outcome_of,
                );
                if matches!(ending, Settlement::Used(_)) && outcome != CallOutcome::Failed {
                    // A long stream shows at its end too that the target works.
                    self.breaker(flight.id).last_answer = now;
                }
                (!flight.judged || outcome == CallOutcome::Failed).then_some((*call, flight, outcome))?
            }
            PoolChange::Reset { circuits } => {
                circuits.iter().for_each(|id| self.reset(*id));
                return None;
            }
            _ => return None,
        };
        let rules = self.rules_of(id);
        let breaker = self.breakers.get_mut(&id)?;
        let was_open = breaker.is_open();
        breaker.heard(&rules, call, number, retry, outcome, now);
        (breaker.is_open() != was_open).then_some(if was_open { Transition::Closed } else { Transition::Opened(id) })
    }

    /// A dead replica's calls will never be heard of again, which is no fault of their targets'.
    pub fn forget(&mut self, replica: Replica, now: Time) {
        for call in self.flying.keys().filter(|call| call.replica() == replica).copied().collect::<Vec<_>>() {
            self.hear(&PoolChange::Finished { call, answer: None, ending: Settlement::Rejected }, now);
        }
    }
}
