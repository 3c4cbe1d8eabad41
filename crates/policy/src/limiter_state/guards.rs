//! The runaway guard methods of `LimiterState`.

use super::{LimiterState, Mutation};
use crate::{CallEnd, Guards, Reason, RepeatedTurn, Stop, Subject, Time};

impl LimiterState {
    pub fn guards(&mut self) -> &mut Guards {
        &mut self.guards
    }

    /// Records a finished call as evidence for the guards.
    pub fn observe(&mut self, call_end: CallEnd, now: Time) {
        // Publish suspected loops at once, since a loop can reach another replica before the next regular flush.
        let urgent = self.guards.observe(&call_end, now);
        self.write(Mutation::CallEnded(call_end), urgent, now);
    }

    pub fn reset_repeat_count(&mut self, turn: RepeatedTurn, now: Time) {
        self.guards.reset_repeat_count(turn.id, turn.repeats, now);
        self.write(Mutation::RepeatsReset { conversation: turn.id, ignored_repeats: Some(turn.repeats) }, false, now);
    }

    /// Stops `subject` for the cooldown. `evidence_from` is the caller or agent whose statistics caused the stop.
    /// `subject` may be narrower, such as one of its prompts.
    pub fn stop(&mut self, subject: Subject, evidence_from: u64, reason: Reason, now: Time) -> Stop {
        let evidence_from = Some(evidence_from).filter(|id| *id != subject.id);
        let stop = Stop { subject, reason, until: now + self.guards.rules.cooldown, evidence_from };
        self.guards.stop(stop.clone(), now);
        self.write(Mutation::Stopped(stop.clone()), true, now);
        stop
    }

    /// Lifts a subject's stop and clears the evidence against it.
    pub fn reset(&mut self, subject: u64, now: Time) {
        self.guards.reset(subject);
        self.write(Mutation::Reset(subject), true, now);
    }
}
