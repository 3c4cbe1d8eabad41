//! Holds the conversations of all governed WebSockets, under one cap. To make room, it forgets those that have gone
//! longest without a response. Clients must already handle that, because providers forget them too.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_engine::Engine;
use tidegate_wire::responses_socket::History;

/// Histories may use one part in this many of `max_body_memory`. They last as long as their sockets, so with a larger
/// share, idle sockets could leave no room for a request of `max_body`.
const MEMORY_SHARE: usize = 4;

#[derive(Default)]
pub struct Histories(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// The oldest has the lowest number.
    by_number: BTreeMap<u64, History>,
    next_number: u64,
    bytes: usize,
}

/// Dropping it forgets the history.
pub struct HeldHistory {
    histories: Arc<Histories>,
    number: u64,
}

impl Histories {
    /// Returns `None` if the history is too large to be sent in a request, or to be held.
    pub fn hold(self: &Arc<Self>, engine: &Engine, history: History) -> Option<HeldHistory> {
        let (settings, size) = (engine.settings(), history.items.len());
        let cap = settings.max_body_memory_bytes / MEMORY_SHARE;
        if size > cap.min(settings.max_body_bytes) {
            return None;
        }
        let entries = &mut *self.0.lock();
        entries.bytes += size;
        while entries.bytes > cap
            && let Some((_, oldest)) = entries.by_number.pop_first()
        {
            entries.bytes -= oldest.items.len();
        }
        entries.next_number += 1;
        entries
            .by_number
            .insert(entries.next_number, History { items: engine.memory().count(history.items), ..history });
        Some(HeldHistory { histories: self.clone(), number: entries.next_number })
    }
}

impl HeldHistory {
    /// Returns `None` if the history was forgotten to make room.
    pub fn get(&self) -> Option<History> {
        self.histories.0.lock().by_number.get(&self.number).cloned()
    }
}

impl Drop for HeldHistory {
    fn drop(&mut self) {
        let entries = &mut *self.histories.0.lock();
        entries.bytes -= entries.by_number.remove(&self.number).map_or(0, |history| history.items.len());
    }
}
