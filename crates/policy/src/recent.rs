//! A bounded map that evicts entries that have not been updated recently.

use crate::FastHashMap;

/// Holds at most twice `GENERATION` entries.
pub(crate) struct Recent<V, const GENERATION: usize> {
    newer: FastHashMap<u64, V>,
    older: FastHashMap<u64, V>,
}

impl<V, const GENERATION: usize> Default for Recent<V, GENERATION> {
    fn default() -> Self {
        Recent { newer: FastHashMap::default(), older: FastHashMap::default() }
    }
}

impl<V, const GENERATION: usize> Recent<V, GENERATION> {
    pub fn get(&self, key: u64) -> Option<&V> {
        self.newer.get(&key).or_else(|| self.older.get(&key))
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &V)> {
        self.newer.iter().chain(&self.older).map(|(key, value)| (*key, value))
    }

    pub fn entry(&mut self, key: u64, new: impl FnOnce() -> V) -> &mut V {
        if self.newer.len() >= GENERATION && !self.newer.contains_key(&key) {
            let kept = self.older.remove(&key);
            self.older = std::mem::take(&mut self.newer);
            self.older.extend(kept.map(|value| (key, value)));
        }
        self.newer.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or_else(new))
    }
}
