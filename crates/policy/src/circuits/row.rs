//! A circuit's row in the store. Its totals count calls by outcome, and its value says whether the breaker is open and
//! whether the target has stalled.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Circuits;
use crate::breaker::{Breaker, CallOutcome, SharedOutage};
use crate::sharing::{Incoming, Outgoing};
use crate::stall::Stall;
use crate::{CircuitId, Replica, Time};

/// The others' calls since the last view are recorded in the breaker as a sample of at most this many.
const MAX_SAMPLE: f64 = 32.0;
/// After a failure, and until an answer or for this long, the row is renewed often, since the breaker may open.
const FAILING_SECS: f64 = 5.0;
const FAILING_POLL_SECS: f64 = 0.04;
const MAX_PENDING: usize = 1024;
const TOTALS: [&str; 6] = ["sent", "retries", "new", "answered", "failed", "other"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct CircuitState {
    outage: Option<SharedOutage>,
    stall: Option<Stall>,
}

#[derive(Debug, Default)]
pub(super) struct SharedCircuit {
    /// Since the last report, in the order of `TOTALS`: calls, the retries among them, and the calls whose request had
    /// not failed before. Then answers, and the failures and other outcomes of those new requests.
    unreported: [f64; 6],
    /// The state that the store has, or is about to get.
    state: CircuitState,
    /// The breaker's numbers for the others' calls that have no outcome yet, oldest first.
    pending: VecDeque<u64>,
}

impl SharedCircuit {
    pub fn count_sent(&mut self, retry: bool, has_not_failed: bool, calls: f64) {
        for (total, counts) in self.unreported.iter_mut().zip([true, retry, has_not_failed]) {
            *total += calls * f64::from(counts);
        }
    }

    pub fn count_outcome(&mut self, retry: bool, has_not_failed: bool, outcome: CallOutcome) {
        match outcome {
            CallOutcome::Pending => {}
            CallOutcome::Answered => self.unreported[3] += 1.0,
            CallOutcome::Failed => self.unreported[4] += f64::from(has_not_failed),
            CallOutcome::Inconclusive => self.unreported[5] += f64::from(has_not_failed),
            CallOutcome::NotSent => self.count_sent(retry, has_not_failed, -1.0),
        }
    }
}

impl Circuits {
    fn state_to_share(&self, id: CircuitId) -> CircuitState {
        let outage = self.breakers.get(&id).and_then(Breaker::shared_outage);
        CircuitState { outage, stall: self.stall_detectors.get(&id).and_then(|detector| detector.stall) }
    }

    /// Whether the circuit's state has changed since this was last asked, and if so, whether its breaker has closed.
    pub fn take_change(&mut self, id: CircuitId) -> Option<bool> {
        let state = self.state_to_share(id);
        let before = std::mem::replace(&mut self.shared.get_mut(&id)?.state, state);
        (state != before).then_some(before.outage.is_some() && state.outage.is_none())
    }

    pub fn is_failing(&self, id: CircuitId, now: Time) -> bool {
        let is_failing = |breaker: &Breaker| breaker.last_failure > breaker.last_answer.max(now + -FAILING_SECS);
        self.breakers.get(&id).is_some_and(is_failing)
    }

    pub fn is_known(&self, id: CircuitId) -> bool {
        self.breakers.contains_key(&id)
    }

    pub fn import(&mut self, id: CircuitId, breaker: &Breaker) {
        self.breaker(id).adopt(breaker.shared_outage());
    }

    pub fn forget_peer_probes(&mut self) {
        self.breakers.values_mut().for_each(|breaker| breaker.is_probed_by_peer = false);
    }

    pub fn report(&mut self, id: CircuitId, outgoing: &mut Outgoing) {
        let unreported = self.shared.get_mut(&id).map(|shared| std::mem::take(&mut shared.unreported));
        TOTALS.iter().zip(unreported.unwrap_or_default()).for_each(|(name, calls)| outgoing.totals.add(name, calls));
        let breaker = self.breakers.get(&id);
        outgoing.gauges.add("probes", u8::from(breaker.is_some_and(|breaker| breaker.is_probing(outgoing.now))));
        outgoing.poll_at = self.is_failing(id, outgoing.now).then_some(outgoing.now + FAILING_POLL_SECS);
        outgoing.publish_if_changed(|| self.state_to_share(id));
    }

    /// Returns whether the breaker has closed.
    pub fn absorb(&mut self, id: CircuitId, incoming: &Incoming) -> bool {
        let was_open = self.is_open(id);
        self.breaker(id).is_probed_by_peer = incoming.gauges.count("probes") > 0;
        self.shared.entry(id).or_default();
        if incoming.previous.is_some() {
            self.record_peer_calls(id, TOTALS.map(|name| incoming.added.get(name).max(0.0)), incoming.now);
        }
        if let Some(CircuitState { outage, stall }) = incoming.value() {
            self.breaker(id).adopt(outage);
            self.stall_detectors.entry(id).or_default().stall = stall;
            self.take_change(id);
        }
        was_open && !self.is_open(id)
    }

    fn record_peer_calls(&mut self, id: CircuitId, [sent, retries, new, answered, failed, other]: [f64; 6], now: Time) {
        let (rules, call) = (self.rules_of(id), Replica::default().call(0));
        let (Some(breaker), Some(shared)) = (self.breakers.get_mut(&id), self.shared.get_mut(&id)) else { return };
        let share = (MAX_SAMPLE / new.max(answered + failed + other)).min(1.0);
        let [new, answers, failures, others] = [new, answered, failed, other].map(|calls| (calls * share).round());
        breaker.budget_for_peers(sent - retries - new, retries, answered - answers, now);
        // Failures come at once, so they are spread among the new calls. Answers belong to the oldest ones.
        let mut failed_calls = Vec::new();
        for index in 0..new as u32 {
            let number = breaker.record_sent(call, false, true, now);
            breaker.begin_trial(now);
            let is_failed =
                (f64::from(index + 1) * failures / new).floor() > (f64::from(index) * failures / new).floor();
            if is_failed { failed_calls.push(number) } else { shared.pending.push_back(number) }
        }
        let earlier_failures = (failures - new).max(0.0) as usize;
        failed_calls.extend((0..earlier_failures).filter_map(|_| shared.pending.pop_back()));
        let mut outcomes: Vec<_> = failed_calls.into_iter().map(|number| (number, CallOutcome::Failed)).collect();
        outcomes
            .extend((0..others as u32).filter_map(|_| Some((shared.pending.pop_back()?, CallOutcome::Inconclusive))));
        for _ in 0..answers as u32 {
            let number = shared.pending.pop_front().unwrap_or_else(|| breaker.record_sent(call, false, false, now));
            breaker.record_outcome(&rules, call, number, false, CallOutcome::Answered, now);
        }
        outcomes.into_iter().for_each(|(number, end)| breaker.record_outcome(&rules, call, number, false, end, now));
        shared.pending.drain(..shared.pending.len().saturating_sub(MAX_PENDING));
        if let Some(detector) = self.stall_detectors.get_mut(&id).filter(|_| answered > 0.0) {
            detector.note_peer_answer(now);
        }
    }
}
