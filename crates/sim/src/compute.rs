//! The capacity that calls share on a server: its slots, its prompt processing and its speed of generation.

use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

/// Tokio's mutexes are fair, so both of these serve calls in order of arrival.
#[derive(Default)]
pub(crate) struct Compute {
    slot_queue: Mutex<()>,
    pub prefill_queue: Mutex<()>,
    occupancy: watch::Sender<Occupancy>,
}

#[derive(Default)]
struct Occupancy {
    running: u64,
    slots: Option<u64>,
}

impl Compute {
    pub fn set_slots(&self, slots: Option<u64>) {
        self.occupancy.send_modify(|occupancy| occupancy.slots = slots);
    }

    pub async fn take_slot(&self) {
        let _first_in_line = self.slot_queue.lock().await;
        let has_room = |occupancy: &Occupancy| occupancy.slots.is_none_or(|slots| occupancy.running < slots);
        let _ = self.occupancy.subscribe().wait_for(has_room).await;
        self.occupancy.send_modify(|occupancy| occupancy.running += 1);
    }

    pub fn free_slot(&self) {
        self.occupancy.send_modify(|occupancy| occupancy.running -= 1);
    }

    /// Waits while a call that holds a slot does `work`, which each other running call lengthens by `slowdown`.
    pub async fn generate(&self, mut work: Duration, slowdown: f64) {
        if slowdown == 0.0 {
            return sleep(work).await;
        }
        let mut occupancy = self.occupancy.subscribe();
        loop {
            let factor = 1.0 + slowdown * (occupancy.borrow_and_update().running - 1) as f64;
            let since = Instant::now();
            if timeout(work.mul_f64(factor), occupancy.changed()).await.is_err() {
                return;
            }
            work = work.saturating_sub(since.elapsed().div_f64(factor));
        }
    }
}
