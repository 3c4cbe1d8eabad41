//! Writes changed pools to the store, off the path of the request.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_store::Store;

use super::Gate;
use crate::{Clock, Event, Observer};

/// The least time between writes, and so about the most that a killed process forgets.
const INTERVAL: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Saver {
    /// `None` asks the thread to finish.
    changes: Sender<Option<Arc<Gate>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Saver {
    pub fn start(store: Store, clock: Clock, observer: Arc<dyn Observer>) -> Saver {
        let (changes, inbox) = channel();
        Saver { changes, thread: Mutex::new(Some(thread::spawn(move || run(store, &inbox, clock, &*observer)))) }
    }

    pub fn save(&self, gate: Arc<Gate>) {
        let _ = self.changes.send(Some(gate));
    }

    pub fn stop(&self) {
        if let Some(thread) = self.thread.lock().take() {
            let _ = self.changes.send(None);
            let _ = thread.join();
        }
    }
}

fn run(mut store: Store, inbox: &Receiver<Option<Arc<Gate>>>, clock: Clock, observer: &dyn Observer) {
    let (mut unsaved, mut stopping) = (Vec::<Arc<Gate>>::new(), false);
    while !stopping {
        let failing = !unsaved.is_empty();
        let first = if failing { None } else { Some(inbox.recv().unwrap_or(None)) };
        for change in first.into_iter().chain(inbox.try_iter()) {
            stopping |= change.is_none();
            unsaved.extend(change);
        }
        unsaved.sort_unstable_by_key(Arc::as_ptr);
        unsaved.dedup_by_key(|gate| Arc::as_ptr(gate));
        let pools: Vec<_> = unsaved.iter().map(|gate| gate.snapshot()).collect();
        match store.save_pools(&pools, clock.now()) {
            Ok(()) => unsaved.clear(),
            Err(error) if !failing => observer.observe(&Event::StoreFailed { cause: &error.to_string() }),
            Err(_) => {}
        }
        if !stopping {
            thread::sleep(if unsaved.is_empty() { INTERVAL } else { RETRY_INTERVAL });
        }
    }
}
