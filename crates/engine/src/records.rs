//! Expiring records, such as those of idempotency keys, in the shared store or, while it is down, in a private one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use tidegate_store::{CappedTable, Sqlite, Store, StoreError, Swap, WallClock};

use crate::limiter::Limiter;

pub(crate) struct Records {
    shared: Option<Arc<dyn Store>>,
    fallback: OnceLock<Option<Arc<dyn Store>>>,
    wall: WallClock,
    limiter: Arc<Limiter>,
    max_answer_bytes: AtomicUsize,
}

impl Records {
    pub fn new(
        shared: Option<Arc<dyn Store>>,
        wall: WallClock,
        limiter: Arc<Limiter>,
        max_answer_bytes: usize,
    ) -> Arc<Records> {
        let max_answer_bytes = AtomicUsize::new(max_answer_bytes);
        Arc::new(Records { shared, fallback: OnceLock::new(), wall, limiter, max_answer_bytes })
    }

    pub fn set_max_answer_bytes(&self, bytes: usize) {
        self.max_answer_bytes.store(bytes, Relaxed);
    }

    /// The table of answers to calls with an idempotency key. An answer is stored under the same key as its record.
    pub fn answers(&self) -> CappedTable {
        CappedTable { name: "answers", max_bytes: self.max_answer_bytes.load(Relaxed) }
    }

    /// The cache's table. It is separate, so that cache entries cannot evict entries of `answers`.
    pub fn cache(&self) -> CappedTable {
        CappedTable { name: "cache", ..self.answers() }
    }

    /// Returns `None` if the answer is not stored, or `Err` if the shared store cannot be read.
    pub async fn find_answer(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        if let Some(fallback) = self.fallback_if_open()
            && let Ok(found @ Some(_)) = fallback.get_capped(self.answers(), key).await
        {
            return Ok(found);
        }
        match &self.shared {
            Some(shared) => shared.get_capped(self.answers(), key).await,
            None => Ok(None),
        }
    }

    /// The shared store, unless it is known to be unreachable.
    pub fn shared(&self) -> Option<&dyn Store> {
        self.shared.as_deref().filter(|_| self.limiter.health().store_reachable)
    }

    /// A store private to this process, opened on first use.
    pub fn fallback(&self) -> Option<&dyn Store> {
        self.fallback.get_or_init(|| Some(Arc::new(Sqlite::open(None, self.wall.clone()).ok()?))).as_deref()
    }

    pub fn fallback_if_open(&self) -> Option<&dyn Store> {
        self.fallback.get()?.as_deref()
    }

    pub fn is_shared(&self, store: &dyn Store) -> bool {
        self.shared.as_deref().is_some_and(|shared| std::ptr::addr_eq(shared, store))
    }

    /// Copies a record and its answer to the fallback store, in case of an outage. If `is_in_shared` is false, they are
    /// also written to the shared store once it is reachable.
    pub async fn keep_copy(
        self: &Arc<Self>,
        key: String,
        record: &[u8],
        answer: Option<&[u8]>,
        ttl: Duration,
        is_in_shared: bool,
    ) {
        let needs_copy = self.shared.as_ref().is_some_and(|shared| !is_in_shared || !shared.is_local());
        let Some(fallback) = needs_copy.then(|| self.fallback()).flatten() else { return };
        if let Some(answer) = answer {
            let _ = fallback.put_capped(self.answers(), &key, answer, ttl).await;
        }
        let _ = fallback.swap(&key, None, Some(record), ttl).await;
        if !is_in_shared {
            tokio::spawn(Records::copy_to_shared(Arc::downgrade(self), key, ttl));
        }
    }

    async fn copy_to_shared(records: Weak<Records>, key: String, ttl: Duration) -> Option<()> {
        let mut retries = 0..15;
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let records = records.upgrade()?;
            let Some(shared) = records.shared() else { continue };
            let (fallback, table) = (records.fallback()?, records.answers());
            let record = fallback.get(&key).await.ok()??;
            let answer_saved = match (shared.get_capped(table, &key).await, fallback.get_capped(table, &key).await) {
                (Ok(None), Ok(Some(answer))) => shared.put_capped(table, &key, &answer, ttl).await.is_ok(),
                (found, _) => found.is_ok(),
            };
            match shared.swap(&key, None, Some(&record), ttl).await {
                Ok(Swap::Done) if answer_saved => return Some(()),
                Ok(Swap::Found(Some(found))) if answer_saved && found == record => return Some(()),
                // The key may still hold this replica's in-progress marker, which expires soon. A value that is still
                // there after the retries is another replica's result, so give up.
                Ok(_) => retries.next().map(drop)?,
                Err(_) => {}
            }
        }
    }

    pub fn stores_for_writing(&self) -> impl Iterator<Item = &dyn Store> {
        self.shared().into_iter().chain(std::iter::once_with(|| self.fallback()).flatten())
    }
}
