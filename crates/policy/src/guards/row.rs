//! The guards' rows in the store.
//!
//! A subject's row holds its latest calls, which the replicas that serve the same subject add to their evidence. If an
//! agent has more calls than the row keeps, the others count only their cost.

use serde::{Deserialize, Serialize};

use super::{CallEnd, Guards, Stop};
use crate::Time;
use crate::sharing::{Incoming, Outgoing};

/// For this long after a suspect call, a subject's row is read often, so that the next call is judged by all before it.
const SUSPECT_SECS: f64 = 5.0;
const SUSPECT_POLL_SECS: f64 = 0.025;

#[derive(Serialize, Deserialize)]
pub(crate) enum GuardEvent {
    Ended {
        at: Time,
        call: CallEnd,
    },
    /// The loop guard no longer counts a conversation's first `ignored` repeated turns.
    RepeatsReset {
        conversation: u64,
        ignored: u32,
    },
}

impl Guards {
    pub(crate) fn report_subject(&self, id: u64, outgoing: &mut Outgoing) {
        let is_suspect = self.subjects.peek(&id).is_some_and(|state| outgoing.now - state.last_suspect < SUSPECT_SECS);
        outgoing.poll_at = (is_suspect && !outgoing.is_idle).then_some(outgoing.now + SUSPECT_POLL_SECS);
    }

    pub(crate) fn absorb_subject(&mut self, id: u64, incoming: &Incoming) {
        let (mut unlisted_usd, now) = (incoming.added.get("usd"), incoming.now);
        for event in incoming.events() {
            match event {
                GuardEvent::Ended { at, call } => {
                    if call.agent == id {
                        self.observe_agent(&call, at.min(now));
                        unlisted_usd -= call.cost;
                    }
                    if call.caller == id {
                        self.observe_caller(&call, at.min(now));
                    }
                }
                GuardEvent::RepeatsReset { conversation, ignored } => {
                    self.reset_repeat_count(conversation, ignored, now)
                }
            }
        }
        if let Some(arrived) = incoming.previous.filter(|_| unlisted_usd > 1e-9) {
            let (rules, calls) = (self.rules, CallEnd { arrived, cost: unlisted_usd, ..CallEnd::default() });
            self.state(id).spending.add(&calls, &rules, now);
        }
    }

    pub(crate) fn report_stop(&self, id: u64, outgoing: &mut Outgoing) {
        let stop = self.stops.get(&id);
        outgoing.keep_for(stop.map_or(0.0, |stop| stop.until - outgoing.now));
        outgoing.publish_if_changed(|| stop);
    }

    pub(crate) fn absorb_stop(&mut self, id: u64, incoming: &Incoming) {
        match incoming.value::<Option<Stop>>() {
            Some(Some(stop)) if incoming.now < stop.until => self.stop(stop, incoming.now),
            Some(None) if self.stops.contains_key(&id) => self.reset(id),
            _ => {}
        }
    }
}
