//! Keeps the timelines of calls in progress and of recently ended calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use crate::timeline::{CallLabels, CallTimeline, State};

/// How many ended calls are kept. Troubled calls, which did not succeed promptly, also go in a second buffer of this
/// size, and failed calls in a third, so that a flood of better calls does not evict them.
const MAX_RECENT_CALLS: usize = 1000;
/// Ids stay below this, since JavaScript has no larger exact integers.
const MAX_FIRST_ID: u64 = 1 << 48;

pub(crate) type SharedTimeline = Arc<Mutex<CallTimeline>>;

pub(crate) struct Calls {
    last_id: u64,
    active: BTreeMap<u64, SharedTimeline>,
    /// All ended calls, the troubled ones and the failed ones.
    ended: [VecDeque<(u64, SharedTimeline)>; 3],
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CallFilter {
    /// Only calls that did not succeed promptly on the first attempt.
    pub troubled: bool,
    /// The name of an agent or of a Tidegate key.
    pub agent: Option<String>,
    pub key: Option<String>,
    pub team: Option<String>,
    pub task: Option<String>,
    /// A state, or the class of an error.
    pub outcome: Option<String>,
    /// Empty matches every call.
    pub ids: Vec<u64>,
    pub limit: usize,
}

impl CallFilter {
    pub const STATES: [&str; 5] = State::NAMES;

    pub(crate) fn matches(&self, timeline: &CallTimeline, now: Time) -> bool {
        let CallLabels { agent, key, team, task, .. } = &timeline.labels;
        let is =
            |wanted: &Option<String>, name: &Option<Box<str>>| wanted.is_none() || wanted.as_deref() == name.as_deref();
        (is(&self.agent, agent) || is(&self.agent, key))
            && is(&self.key, key)
            && is(&self.team, team)
            && is(&self.task, task)
            && self.outcome.as_ref().is_none_or(|outcome| timeline.has_outcome(outcome))
            && (self.ids.is_empty() || self.ids.contains(&timeline.id))
            && (!self.troubled || timeline.is_troubled(now))
    }
}

impl Calls {
    /// Ids start at a random number, so that those of other replicas, and of earlier starts, differ.
    pub fn new() -> Calls {
        Calls { last_id: fastrand::u64(..MAX_FIRST_ID), active: BTreeMap::new(), ended: Default::default() }
    }

    /// Registers a call in progress, and returns its id.
    pub fn start(&mut self, timeline: SharedTimeline) -> u64 {
        self.last_id += 1;
        self.active.insert(self.last_id, timeline);
        self.last_id
    }

    pub fn end(&mut self, id: u64, is_troubled: bool, has_failed: bool) {
        let Some(timeline) = self.active.remove(&id) else { return };
        for (buffer, _) in self.ended.iter_mut().zip([true, is_troubled, has_failed]).filter(|(_, belongs)| *belongs) {
            if buffer.len() == MAX_RECENT_CALLS {
                buffer.pop_front();
            }
            buffer.push_back((id, timeline.clone()));
        }
    }

    pub fn active_timelines(&self) -> Vec<SharedTimeline> {
        self.active.values().cloned().collect()
    }

    pub fn all(&self) -> impl Iterator<Item = (u64, &SharedTimeline)> {
        let ended = self.ended.iter().flatten().map(|(id, timeline)| (*id, timeline));
        ended.chain(self.active.iter().map(|(id, timeline)| (*id, timeline)))
    }
}
