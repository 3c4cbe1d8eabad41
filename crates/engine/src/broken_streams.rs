//! Counts the streams that broke after their content had begun.
//!
//! Tidegate cannot retry such a stream, and the breaker has already counted it as an answer. So a route tries a target
//! last while its streams keep breaking, and the callers' own retries go elsewhere.

use std::collections::HashMap;

use parking_lot::Mutex;
use tidegate_policy::Time;

/// One break may be chance, and moving a conversation costs it the prompt cache.
const BREAKS_IN_CONVERSATION: u32 = 2;
const BREAKS_AT_TARGET: u32 = 3;
/// A target is tried again this many seconds after its last break.
const TTL_SECS: f64 = 60.0;
const MAX_ENTRIES: usize = 10_000;

/// A target, and one conversation there or `None` for all.
type Scope = (u64, Option<u64>);

/// The breaks in a row in each scope, and when the last one was.
#[derive(Default)]
pub(crate) struct BrokenStreams(Mutex<HashMap<Scope, (u32, Time)>>);

fn recent(breaks: Option<&(u32, Time)>, now: Time) -> u32 {
    breaks.filter(|(_, at)| now - *at < TTL_SECS).map_or(0, |(count, _)| *count)
}

impl BrokenStreams {
    pub fn keeps_breaking(&self, target: u64, conversation: Option<u64>, now: Time) -> bool {
        let all = self.0.lock();
        recent(all.get(&(target, None)), now) >= BREAKS_AT_TARGET
            || conversation.is_some() && recent(all.get(&(target, conversation)), now) >= BREAKS_IN_CONVERSATION
    }

    /// Earlier breaks count if they were recent when this stream `started`, however long it then ran.
    pub fn note_break(&self, target: u64, conversation: Option<u64>, started: Time, now: Time) {
        let mut all = self.0.lock();
        if all.len() >= MAX_ENTRIES {
            all.clear();
        }
        for conversation in [None].into_iter().chain(conversation.map(Some)) {
            let count = recent(all.get(&(target, conversation)), started) + 1;
            all.insert((target, conversation), (count, now));
        }
    }

    pub fn note_complete(&self, target: u64, conversation: Option<u64>) {
        let mut all = self.0.lock();
        all.remove(&(target, None));
        all.remove(&(target, conversation));
    }
}
