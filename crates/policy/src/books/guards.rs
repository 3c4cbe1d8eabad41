//! The books' guards.

use super::{Books, Deed};
use crate::{Conduct, Guards, Reason, Stop, Subject, Time};

impl Books {
    pub fn guards(&mut self) -> &mut Guards {
        &mut self.guards
    }

    /// Takes in a call that has ended, and says what it shows about its agent or its task.
    pub fn observe(&mut self, conduct: Conduct, replicas: usize, now: Time) -> Option<Reason> {
        // A loop can move from replica to replica faster than the journal does.
        self.write(Deed::Behaved(conduct), conduct.prompt.is_some_and(|(_, digests)| digests.is_some()), now);
        self.guards.observe(&conduct, replicas, now)
    }

    pub fn note_rut(&mut self, conversation: u64, forgiven: Option<u32>, now: Time) {
        self.guards.note_rut(conversation, forgiven, now);
        self.write(Deed::InRut { conversation, forgiven }, false, now);
    }

    pub fn stop(&mut self, subject: Subject, reason: Reason, now: Time) -> Stop {
        let stop = Stop { subject, reason, until: now + self.guards.rules.cooldown };
        self.guards.stop(stop.clone(), now);
        self.write(Deed::Stopped(stop.clone()), true, now);
        stop
    }

    pub fn reset(&mut self, subject: u64, now: Time) {
        self.guards.reset(subject);
        self.write(Deed::Reset(subject), true, now);
    }
}
