//! Remembers what the scan found in runs of messages and tools, so that a conversation's later calls only hash them.
//!
//! It holds hashes and counts, and no text. Hashes are keyed by a random seed and by the tenant.

use std::hash::{BuildHasher, Hasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use foldhash::SharedSeed;
use foldhash::quality::FoldHasher;
use hashlink::LruCache;
use parking_lot::Mutex;

use super::prefixes::PrefixRun;
use super::totals::Totals;

/// A run is the fewest whole items of an array that have this many bytes.
pub(super) const MIN_RUN_BYTES: usize = 8 << 10;
const MAX_CACHE_BYTES: usize = 8 << 20;

/// What the scan found in a run.
pub(super) struct Run {
    pub length: usize,
    /// The hash of the array up to the run's end.
    pub hash: u64,
    /// The array's totals at the run's end.
    pub totals: Totals,
    /// Offsets count from the run's start.
    pub messages: Box<[Range<usize>]>,
    pub prefixes: PrefixRun,
}

impl Run {
    fn size(&self) -> usize {
        size_of::<Run>() + size_of_val(&*self.messages) + self.prefixes.heap_size()
    }
}

struct Runs {
    /// The key is the hash of the array up to `MIN_RUN_BYTES` into the run.
    by_start: LruCache<u64, Arc<Run>>,
    size: usize,
}

pub struct ScanCache {
    seed: SharedSeed,
    runs: Mutex<Runs>,
}

impl Default for ScanCache {
    fn default() -> ScanCache {
        let runs = Mutex::new(Runs { by_start: LruCache::new_unbounded(), size: 0 });
        ScanCache { seed: SharedSeed::from_u64(RandomState::new().hash_one(())), runs }
    }
}

/// A run that is not in the cache.
pub(super) struct Miss {
    key: u64,
}

impl ScanCache {
    fn chain(&self, hash: u64, bytes: &[u8]) -> u64 {
        let mut hasher = FoldHasher::with_seed(hash, &self.seed);
        hasher.write(bytes);
        hasher.finish()
    }

    /// The hash of an array before its first item. `context` is all else that its scan depends on.
    pub(super) fn first_hash(&self, tenant: u64, context: &[u8]) -> u64 {
        self.chain(tenant, context)
    }

    /// Finds the run with which `rest` starts. `hash` covers the array up to there. `None` if `rest` is too short.
    pub(super) fn find(&self, hash: u64, rest: &[u8]) -> Option<Result<Arc<Run>, Miss>> {
        let key = self.chain(hash, rest.get(..MIN_RUN_BYTES)?);
        let run = self.runs.lock().by_start.get(&key).cloned();
        let is_same =
            |run: &Arc<Run>| rest.get(MIN_RUN_BYTES..run.length).is_some_and(|tail| self.chain(key, tail) == run.hash);
        Some(run.filter(is_same).ok_or(Miss { key }))
    }

    /// Stores a run whose bytes are `bytes`, and returns the hash of the array up to its end.
    pub(super) fn insert(&self, Miss { key }: Miss, bytes: &[u8], run: impl FnOnce(u64) -> Run) -> u64 {
        let hash = self.chain(key, &bytes[MIN_RUN_BYTES..]);
        let (run, runs) = (Arc::new(run(hash)), &mut *self.runs.lock());
        runs.size += run.size();
        runs.size -= runs.by_start.insert(key, run).map_or(0, |replaced| replaced.size());
        while runs.size > MAX_CACHE_BYTES
            && let Some((_, evicted)) = runs.by_start.remove_lru()
        {
            runs.size -= evicted.size();
        }
        hash
    }
}
