//! Keeps the timelines of calls in progress and of recently ended calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::timeline::CallTimeline;

/// How many ended calls are kept. The same number of troubled calls (see `CallTimeline::is_troubled`) is kept
/// separately, because a busy gateway would soon evict them.
const MAX_RECENT_CALLS: usize = 1000;

pub(crate) type SharedTimeline = Arc<Mutex<CallTimeline>>;

#[derive(Default)]
pub(crate) struct Calls {
    count: u64,
    open: BTreeMap<u64, SharedTimeline>,
    recent: VecDeque<(u64, SharedTimeline)>,
    troubled: VecDeque<(u64, SharedTimeline)>,
}

pub struct CallFilter<'a> {
    pub troubled: bool,
    /// The name of an agent or of a Tidegate key.
    pub agent: Option<&'a str>,
    pub limit: usize,
}

impl Calls {
    /// Registers a call in progress, and returns its id.
    pub fn open(&mut self, timeline: SharedTimeline) -> u64 {
        self.count += 1;
        self.open.insert(self.count, timeline);
        self.count
    }

    pub fn close(&mut self, id: u64, is_troubled: bool) {
        let Some(timeline) = self.open.remove(&id) else { return };
        for ring in [Some(&mut self.recent), is_troubled.then_some(&mut self.troubled)].into_iter().flatten() {
            if ring.len() == MAX_RECENT_CALLS {
                ring.pop_front();
            }
            ring.push_back((id, timeline.clone()));
        }
    }

    pub fn open_timelines(&self) -> Vec<SharedTimeline> {
        self.open.values().cloned().collect()
    }

    pub fn all(&self) -> impl Iterator<Item = (u64, &SharedTimeline)> {
        let ended = self.recent.iter().chain(&self.troubled).map(|(id, timeline)| (*id, timeline));
        ended.chain(self.open.iter().map(|(id, timeline)| (*id, timeline)))
    }
}
