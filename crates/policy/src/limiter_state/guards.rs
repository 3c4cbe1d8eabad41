//! The runaway guard methods of `LimiterState`.

use super::LimiterState;
use crate::guards::GuardEvent;
use crate::sharing::Urgency;
use crate::{CallEnd, CallStart, Guards, Reason, RepeatedTurn, RowId, Stop, Subject, Time};

impl LimiterState {
    pub fn guards(&mut self) -> &mut Guards {
        &mut self.guards
    }

    /// Starts reading the other replicas' evidence about a call's agent and caller. The call does not wait for it.
    pub fn follow_subjects(&mut self, call: &CallStart, now: Time) {
        if let Some(links) = self.shared_links() {
            links.touch(&RowId::Subject(call.agent), Urgency::Soon, now);
            links.touch(&RowId::Subject(call.caller), Urgency::Soon, now);
        }
    }

    /// Records a finished call as evidence for the guards.
    pub fn observe(&mut self, call: CallEnd, now: Time) {
        // A loop can reach another replica before the next regular report.
        let urgency = Urgency::now_if(self.guards.observe(&call, now));
        self.fleet.has_new_evidence = true;
        if urgency == Urgency::Now {
            self.expect_stop(now);
        }
        let Some(links) = self.shared_links() else { return };
        let event = GuardEvent::Ended { at: now, call };
        links.add_event(&RowId::Subject(call.agent), &event, urgency, now).totals.add("usd", call.cost);
        if call.caller != call.agent {
            links.add_event(&RowId::Subject(call.caller), &event, urgency, now);
        }
    }

    pub fn reset_repeat_count(&mut self, caller: u64, turn: RepeatedTurn, now: Time) {
        self.guards.reset_repeat_count(turn.id, turn.repeats, now);
        if let Some(links) = self.shared_links() {
            let event = GuardEvent::RepeatsReset { conversation: turn.id, ignored: turn.repeats };
            links.add_event(&RowId::Subject(caller), &event, Urgency::Now, now);
        }
    }

    /// Stops `subject` for the cooldown. `evidence_from` is the caller or agent whose statistics caused the stop.
    /// `subject` may be narrower, such as one of its prompts.
    pub fn stop(&mut self, subject: Subject, evidence_from: u64, reason: Reason, now: Time) -> Stop {
        let evidence_from = Some(evidence_from).filter(|id| *id != subject.id);
        let stop = Stop { subject, reason, until: now + self.guards.rules.cooldown, evidence_from };
        self.guards.stop(stop.clone(), now);
        self.set_value(&RowId::Stop(stop.subject.id), now);
        stop
    }

    /// Lifts a subject's stop and clears the evidence against it.
    pub fn reset(&mut self, subject: u64, now: Time) {
        self.guards.reset(subject);
        self.fleet.has_new_evidence = true;
        self.set_value(&RowId::Stop(subject), now);
    }
}
