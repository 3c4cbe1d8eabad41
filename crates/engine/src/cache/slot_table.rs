//! A fixed-size hash table in the store. Each key has two candidate slots, and a new key evicts the older entry.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidegate_policy::Time;
use tidegate_store::{Store, StoreError};

use crate::records::Records;
use tidegate_policy::{decode, encode};

#[derive(Serialize, Deserialize)]
pub(super) struct SlotEntry<T> {
    key: [u8; 32],
    pub at: Time,
    pub value: T,
}

pub(super) struct SlotTable {
    pub name: &'static str,
    pub slots: u64,
    pub records: Arc<Records>,
}

impl SlotTable {
    fn slots_of(&self, key: &blake3::Hash) -> impl Iterator<Item = String> {
        let (parts, _) = key.as_bytes().as_chunks();
        parts.iter().take(2).map(|part| format!("{}:{}", self.name, u64::from_le_bytes(*part) % self.slots))
    }

    async fn read<T: DeserializeOwned>(
        &self,
        store: &dyn Store,
        slot: &str,
    ) -> Result<Option<SlotEntry<T>>, StoreError> {
        let bytes = match store.get_capped(self.records.cache(), slot).await? {
            // Version 0.1 keeps its slots as plain records.
            None => store.get(slot).await?,
            found => found,
        };
        Ok(bytes.and_then(|bytes| decode(&bytes).ok()))
    }

    pub async fn get<T: DeserializeOwned>(&self, store: &dyn Store, key: &blake3::Hash) -> Option<SlotEntry<T>> {
        for slot in self.slots_of(key) {
            let found = self.read::<T>(store, &slot).await.ok()?;
            if let Some(found) = found.filter(|found| found.key == *key.as_bytes()) {
                return Some(found);
            }
        }
        None
    }

    /// Passes the key's value through `update` and stores it. If two replicas race for a slot, one entry is lost.
    pub async fn put<T: Serialize + DeserializeOwned>(
        &self,
        store: &dyn Store,
        key: &blake3::Hash,
        update: impl FnOnce(Option<T>) -> T,
        ttl: Duration,
        now: Time,
    ) -> Result<(), StoreError> {
        let mut slots = Vec::new();
        for slot in self.slots_of(key) {
            let found = self.read::<T>(store, &slot).await?;
            slots.push((slot, found));
        }
        let has_same_key = |found: &SlotEntry<T>| found.key == *key.as_bytes();
        // Prefer the slot that holds this key, then an empty slot, then the older entry.
        let choice = slots.into_iter().min_by_key(|(.., found)| {
            (!found.as_ref().is_some_and(has_same_key), found.as_ref().map(|found| found.at))
        });
        let Some((slot, found)) = choice else { return Ok(()) };
        let value = update(found.filter(has_same_key).map(|found| found.value));
        let new = SlotEntry { key: *key.as_bytes(), at: now, value };
        store.put_capped(self.records.cache(), &slot, &encode(&new), ttl).await
    }
}
