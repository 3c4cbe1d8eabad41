//! Records that expire, with somewhere to keep them while the shared store is out of reach.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use tidegate_store::{CappedTable, Sqlite, Store, StoreError, Swap, WallClock};

use crate::limiter::Limiter;

pub(crate) struct Records {
    shared: Option<Arc<dyn Store>>,
    spare: OnceLock<Option<Arc<dyn Store>>>,
    wall: WallClock,
    fleet: Arc<Limiter>,
    max_answer_bytes: AtomicUsize,
}

impl Records {
    pub fn new(
        shared: Option<Arc<dyn Store>>,
        wall: WallClock,
        fleet: Arc<Limiter>,
        max_answer_bytes: usize,
    ) -> Arc<Records> {
        Arc::new(Records { shared, spare: OnceLock::new(), wall, fleet, max_answer_bytes: max_answer_bytes.into() })
    }

    pub fn set_max_answer_bytes(&self, bytes: usize) {
        self.max_answer_bytes.store(bytes, Relaxed);
    }

    /// The answers that idempotency records stand for, under the same keys.
    pub fn answers(&self) -> CappedTable {
        CappedTable { name: "answers", max_bytes: self.max_answer_bytes.load(Relaxed) }
    }

    /// Apart from those, so that it cannot push them out.
    pub fn cache(&self) -> CappedTable {
        CappedTable { name: "cache", ..self.answers() }
    }

    /// `None` if it has been dropped. `Err` if the store that may have it cannot be asked.
    pub async fn find_answer(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        if let Some(spare) = self.spare_if_used()
            && let Ok(found @ Some(_)) = spare.get_capped(self.answers(), key).await
        {
            return Ok(found);
        }
        match &self.shared {
            Some(shared) => shared.get_capped(self.answers(), key).await,
            None => Ok(None),
        }
    }

    /// The shared store, unless it is known to be out of reach.
    pub fn shared(&self) -> Option<&dyn Store> {
        self.shared.as_deref().filter(|_| self.fleet.health().store_reachable)
    }

    /// This process's own store, made when it is first needed.
    pub fn spare(&self) -> Option<&dyn Store> {
        self.spare.get_or_init(|| Some(Arc::new(Sqlite::open(None, self.wall.clone()).ok()?))).as_deref()
    }

    pub fn spare_if_used(&self) -> Option<&dyn Store> {
        self.spare.get()?.as_deref()
    }

    pub fn is_shared(&self, store: &dyn Store) -> bool {
        self.shared.as_deref().is_some_and(|shared| std::ptr::addr_eq(shared, store))
    }

    /// Keeps a record and its answer here too, against an outage. If the shared store has not `had` them, it gets them
    /// when it is back.
    pub async fn keep_copy(
        self: &Arc<Self>,
        key: String,
        record: &[u8],
        answer: Option<&[u8]>,
        keep: Duration,
        had: bool,
    ) {
        let Some(spare) = self.shared.as_ref().filter(|shared| !(had && shared.is_local())).and_then(|_| self.spare())
        else {
            return;
        };
        if let Some(answer) = answer {
            let _ = spare.put_capped(self.answers(), &key, answer, keep).await;
        }
        let _ = spare.swap(&key, None, Some(record), keep).await;
        if !had {
            tokio::spawn(Records::hand_over(Arc::downgrade(self), key, keep));
        }
    }

    async fn hand_over(records: Weak<Records>, key: String, keep: Duration) -> Option<()> {
        let mut retries = 0..15;
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let records = records.upgrade()?;
            let Some(shared) = records.shared() else { continue };
            let (spare, table) = (records.spare()?, records.answers());
            let record = spare.get(&key).await.ok()??;
            let has_answer = match (shared.get_capped(table, &key).await, spare.get_capped(table, &key).await) {
                (Ok(None), Ok(Some(answer))) => shared.put_capped(table, &key, &answer, keep).await.is_ok(),
                (found, _) => found.is_ok(),
            };
            match shared.swap(&key, None, Some(&record), keep).await {
                Ok(Swap::Done) if has_answer => return Some(()),
                Ok(Swap::Found(Some(found))) if has_answer && found == record => return Some(()),
                // It may be our own claim, about to lapse. If it outlasts that, it is another replica's result.
                Ok(_) => retries.next().map(drop)?,
                Err(_) => {}
            }
        }
    }

    /// The stores to write to, in the order in which to try them.
    pub fn in_order(&self) -> impl Iterator<Item = &dyn Store> {
        self.shared().into_iter().chain(std::iter::once_with(|| self.spare()).flatten())
    }
}
