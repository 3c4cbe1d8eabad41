//! The calls that are open, and those that ended last.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Monitor;
use crate::timeline::{CallTimeline, CallView};

/// This many of the last calls are kept, and as many of the troubled ones, which a busy gateway would soon forget.
const KEPT: usize = 1000;

pub(crate) type Shared = Arc<Mutex<CallTimeline>>;

#[derive(Default)]
pub(crate) struct Calls {
    count: u64,
    open: BTreeMap<u64, Shared>,
    last: VecDeque<(u64, Shared)>,
    troubled: VecDeque<(u64, Shared)>,
}

pub struct CallFilter<'a> {
    pub troubled: bool,
    /// An agent or a key.
    pub agent: Option<&'a str>,
    pub limit: usize,
}

impl Calls {
    /// Returns its id.
    pub fn open(&mut self, timeline: Shared) -> u64 {
        self.count += 1;
        self.open.insert(self.count, timeline);
        self.count
    }

    pub fn close(&mut self, id: u64, is_troubled: bool) {
        let Some(timeline) = self.open.remove(&id) else { return };
        for ring in [Some(&mut self.last), is_troubled.then_some(&mut self.troubled)].into_iter().flatten() {
            if ring.len() == KEPT {
                ring.pop_front();
            }
            ring.push_back((id, timeline.clone()));
        }
    }

    pub fn open_ones(&self) -> Vec<Shared> {
        self.open.values().cloned().collect()
    }

    fn all(&self) -> impl Iterator<Item = (u64, &Shared)> {
        let ended = self.last.iter().chain(&self.troubled).map(|(id, timeline)| (*id, timeline));
        ended.chain(self.open.iter().map(|(id, timeline)| (*id, timeline)))
    }
}

impl Monitor {
    /// The newest come first.
    pub fn calls(&self, filter: &CallFilter) -> Vec<CallView> {
        let all: BTreeMap<_, _> = self.calls.lock().all().map(|(id, timeline)| (id, timeline.clone())).collect();
        let now = self.engine.now();
        let is_wanted = |timeline: &CallTimeline| {
            let names = [timeline.names.agent.as_deref(), timeline.names.key.as_deref()];
            (!filter.troubled || timeline.is_troubled(now)) && (filter.agent.is_none() || names.contains(&filter.agent))
        };
        let wanted = all.values().rev().map(|timeline| timeline.lock()).filter(|timeline| is_wanted(timeline));
        wanted.take(filter.limit).map(|timeline| timeline.view(now)).collect()
    }

    pub fn call(&self, id: u64) -> Option<CallView> {
        let timeline = self.calls.lock().all().find(|(own, _)| *own == id)?.1.clone();
        let timeline = timeline.lock();
        let mut view = timeline.view(self.engine.now());
        view.prompt = Some(timeline.prompt.clone());
        Some(view)
    }
}
