//! Caps the total memory that bodies use, and queues requests until there is room.
//!
//! Large bodies may use only half of the cap, so that small ones always find room. Small and large bodies have separate
//! queues.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use http::request::Parts;
use parking_lot::Mutex;
use tidegate_policy::Class;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::Refusal;
use crate::caller::Caller;
use crate::config::{Settings, size_text};

const MAX_SMALL_BYTES: usize = 1 << 20;
const RETRY_AFTER_SECS: f64 = 5.0;
/// The index of the small bodies' queue. The large bodies' is 1.
const SMALL_QUEUE: usize = 0;

#[derive(Default)]
pub struct BodyMemory {
    cap: AtomicUsize,
    used: AtomicUsize,
    /// The part of `used` that large bodies hold.
    used_by_large: AtomicUsize,
    /// The lengths of the queues for small and large bodies. They are atomic, so that empty queues need no lock.
    waiting: [AtomicUsize; 2],
    queues: Mutex<WaitQueues>,
}

/// A place in a queue: when the request began, and a ticket number that breaks ties.
type Rank = (Instant, u64);

#[derive(Default)]
struct WaitQueues {
    waiters: [BTreeMap<Rank, Arc<Notify>>; 2],
    next_ticket: u64,
    /// The memory held by queued requests whose bodies are partly read. It is not freed while they wait.
    held: Size,
}

#[derive(Clone, Copy, Default)]
struct Size {
    all: usize,
    /// The part of `all` that belongs to large bodies.
    large: usize,
}

/// Memory reserved for one body. Dropping it releases the memory.
pub struct BodyReservation {
    memory: Arc<BodyMemory>,
    size: Size,
    started_at: Instant,
}

struct CountedBody {
    bytes: Bytes,
    _reservation: BodyReservation,
}

impl AsRef<[u8]> for CountedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl BodyMemory {
    pub(crate) fn new(cap: usize) -> Arc<BodyMemory> {
        Arc::new(BodyMemory { cap: cap.into(), ..BodyMemory::default() })
    }

    pub(crate) fn set_cap(&self, cap: usize) {
        self.cap.store(cap, SeqCst);
        self.wake();
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// The size above which a body is large.
    pub fn max_small_bytes(&self) -> usize {
        MAX_SMALL_BYTES.min(self.cap.load(SeqCst) / 16)
    }

    pub fn has_waiters(&self) -> bool {
        self.waiting.iter().any(|count| count.load(SeqCst) > 0)
    }

    /// Creates a reservation of zero bytes.
    pub fn reservation(self: &Arc<Self>) -> BodyReservation {
        BodyReservation { memory: self.clone(), size: Size::default(), started_at: Instant::now() }
    }

    /// Counts `bytes` as used memory until every clone of the result is dropped, even if that exceeds the cap.
    pub fn count(self: &Arc<Self>, bytes: Bytes) -> Bytes {
        self.reservation().attach(bytes)
    }

    pub fn refusal(&self, why: &str) -> Refusal {
        let cap = size_text(self.cap.load(SeqCst));
        let message = format!("bodies in flight fill their share of the {cap} of `max_body_memory`, and {why}");
        Refusal::new(Class::Throttled, message).retry_after(RETRY_AFTER_SECS)
    }

    fn size(&self, bytes: usize) -> Size {
        Size { all: bytes, large: if bytes > self.max_small_bytes() { bytes } else { 0 } }
    }

    fn wake(&self) {
        if self.has_waiters() {
            let queues = self.queues.lock();
            queues.waiters.iter().filter_map(BTreeMap::first_key_value).for_each(|(_, first)| first.notify_one());
        }
    }
}

impl BodyReservation {
    pub fn bytes(&self) -> usize {
        self.size.all
    }

    /// Sets the size at once, even if that exceeds the cap.
    pub fn resize(&mut self, bytes: usize) {
        let (memory, new) = (&self.memory, self.memory.size(bytes));
        let old = std::mem::replace(&mut self.size, new);
        for (counter, old, new) in [(&memory.used, old.all, new.all), (&memory.used_by_large, old.large, new.large)] {
            if old != new {
                counter.fetch_add(new.wrapping_sub(old), SeqCst);
            }
        }
        if new.all < old.all {
            memory.wake();
        }
    }

    /// Resizes the reservation to fit `bytes`, and holds it until every clone of the result is dropped.
    pub fn attach(mut self, bytes: Bytes) -> Bytes {
        self.resize(bytes.len());
        Bytes::from_owner(CountedBody { bytes, _reservation: self })
    }

    /// Grows the reservation if the new size fits. Also grows it if only queued requests hold memory, since waiting
    /// would then free nothing. For a large body, call this with `queues` locked.
    fn try_grow(&mut self, new: Size, held_by_waiters: Size) -> bool {
        let (memory, old) = (&self.memory, self.size);
        let (cap, extra, extra_large) = (memory.cap.load(SeqCst), new.all - old.all, new.large.wrapping_sub(old.large));
        let large_fits = |used: usize| used.wrapping_add(extra_large) <= cap / 2 || used <= held_by_waiters.large;
        let try_add = |used: usize| (used + extra <= cap || used <= held_by_waiters.all).then_some(used + extra);
        let fits = (new.large == 0 || large_fits(memory.used_by_large.load(SeqCst)))
            && memory.used.try_update(SeqCst, SeqCst, try_add).is_ok();
        if fits {
            self.size = new;
            if extra_large != 0 {
                memory.used_by_large.fetch_add(extra_large, SeqCst);
            }
        }
        fits
    }

    /// Waits in the queue, and returns whether the reservation grew. Gives up at once if this body is partly read and
    /// queued bodies already hold over a quarter of the cap, since the queues would barely move.
    async fn wait_to_grow(&mut self, new: Size) -> bool {
        let memory = self.memory.clone();
        let guard = WaitGuard::join(&memory, self, usize::from(new.large > 0));
        let mut is_first_pass = true;
        loop {
            {
                let queues = memory.queues.lock();
                let is_first = queues.waiters[guard.queue].keys().next() == Some(&guard.rank);
                if is_first && self.try_grow(new, queues.held) {
                    return true;
                }
                let waiters_hold_too_much =
                    guard.held.all > 0 && queues.held.all > guard.held.all.max(memory.cap.load(SeqCst) / 4);
                if std::mem::take(&mut is_first_pass) && waiters_hold_too_much {
                    return false;
                }
            }
            guard.wake.notified().await;
        }
    }
}

impl Drop for BodyReservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// Keeps a request in a queue. Creating or dropping it wakes the first waiter of each queue.
struct WaitGuard<'a> {
    memory: &'a BodyMemory,
    queue: usize,
    rank: Rank,
    held: Size,
    wake: Arc<Notify>,
}

impl<'a> WaitGuard<'a> {
    fn join(memory: &'a BodyMemory, reservation: &BodyReservation, queue: usize) -> WaitGuard<'a> {
        let (mut queues, held) = (memory.queues.lock(), reservation.size);
        queues.next_ticket += 1;
        queues.held = Size { all: queues.held.all + held.all, large: queues.held.large + held.large };
        let rank = (reservation.started_at, queues.next_ticket);
        let wake = queues.waiters[queue].entry(rank).or_default().clone();
        memory.waiting[queue].fetch_add(1, SeqCst);
        drop(queues);
        memory.wake();
        WaitGuard { memory, queue, rank, held, wake }
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        let mut queues = self.memory.queues.lock();
        queues.waiters[self.queue].remove(&self.rank);
        queues.held = Size { all: queues.held.all - self.held.all, large: queues.held.large - self.held.large };
        self.memory.waiting[self.queue].fetch_sub(1, SeqCst);
        drop(queues);
        self.memory.wake();
    }
}

impl BodyMemory {
    pub(crate) async fn grow_for_request(
        &self,
        reservation: &mut BodyReservation,
        bytes: usize,
        head: &mut Parts,
        settings: &Settings,
        shutdown: &CancellationToken,
    ) -> Result<Duration, Refusal> {
        let new = self.size(bytes);
        let may_skip_queue = new.large == 0 && self.waiting[SMALL_QUEUE].load(SeqCst) == 0;
        if bytes <= reservation.bytes() || (may_skip_queue && reservation.try_grow(new, Size::default())) {
            return Ok(Duration::ZERO);
        }
        Box::pin(self.wait_for_memory(reservation, new, head, settings, shutdown)).await
    }

    async fn wait_for_memory(
        &self,
        reservation: &mut BodyReservation,
        new: Size,
        head: &mut Parts,
        settings: &Settings,
        shutdown: &CancellationToken,
    ) -> Result<Duration, Refusal> {
        let max_wait = Duration::from_secs_f64(Caller::identify(settings, head)?.allowance.max_wait());
        let (started_at, shutdown_signal) = (Instant::now(), shutdown.cancelled());
        if shutdown.is_cancelled() {
            return Err(Refusal::shutting_down());
        }
        tokio::select! {
            biased;
            grown = timeout(max_wait, reservation.wait_to_grow(new)) => match grown {
                Ok(true) => {}
                Ok(false) => return Err(self.refusal("too many others wait for room")),
                Err(_) => return Err(self.refusal("no room came for as long as this call may wait")),
            },
            () = shutdown_signal => return Err(Refusal::shutting_down()),
        }
        let waited = started_at.elapsed();
        if waited.as_millis() > 0 {
            let left = format!("{:.3}", max_wait.saturating_sub(waited).as_secs_f64());
            head.headers.insert("x-tidegate-max-wait", HeaderValue::try_from(left).expect("a number is a valid value"));
        }
        Ok(waited)
    }
}
