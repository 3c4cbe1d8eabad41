//! Keeps the timelines of calls in progress and of recently ended calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::timeline::CallTimeline;

/// How many ended calls are kept. Troubled calls, which did not succeed promptly, also go in a second buffer of this
/// size, so that a flood of successful calls does not evict them.
const MAX_RECENT_CALLS: usize = 1000;

pub(crate) type SharedTimeline = Arc<Mutex<CallTimeline>>;

#[derive(Default)]
pub(crate) struct Calls {
    last_id: u64,
    active: BTreeMap<u64, SharedTimeline>,
    recent: VecDeque<(u64, SharedTimeline)>,
    troubled: VecDeque<(u64, SharedTimeline)>,
}

pub struct CallFilter<'a> {
    /// Only calls that did not succeed promptly on the first attempt.
    pub troubled: bool,
    /// The name of an agent or of a Tidegate key.
    pub agent: Option<&'a str>,
    pub limit: usize,
}

impl Calls {
    /// Registers a call in progress, and returns its id.
    pub fn start(&mut self, timeline: SharedTimeline) -> u64 {
        self.last_id += 1;
        self.active.insert(self.last_id, timeline);
        self.last_id
    }

    pub fn end(&mut self, id: u64, is_troubled: bool) {
        let Some(timeline) = self.active.remove(&id) else { return };
        for buffer in [Some(&mut self.recent), is_troubled.then_some(&mut self.troubled)].into_iter().flatten() {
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
        let ended = self.recent.iter().chain(&self.troubled).map(|(id, timeline)| (*id, timeline));
        ended.chain(self.active.iter().map(|(id, timeline)| (*id, timeline)))
    }
}
