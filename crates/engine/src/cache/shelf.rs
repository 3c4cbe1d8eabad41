//! A bounded table in the store. Each key may take one of two slots, and replaces the older of what it finds there.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidegate_policy::Time;
use tidegate_store::{Store, StoreError};

use crate::fleet::{decode, encode};

#[derive(Serialize, Deserialize)]
pub(super) struct Shelved<T> {
    key: [u8; 32],
    pub at: Time,
    pub value: T,
}

pub(super) struct Shelf {
    pub name: &'static str,
    pub slots: u64,
}

impl Shelf {
    fn slots_of(&self, key: &blake3::Hash) -> impl Iterator<Item = String> {
        key.as_bytes()
            .as_chunks()
            .0
            .iter()
            .take(2)
            .map(|part| format!("{}:{}", self.name, u64::from_le_bytes(*part) % self.slots))
    }

    pub async fn get<T: DeserializeOwned>(&self, store: &dyn Store, key: &blake3::Hash) -> Option<Shelved<T>> {
        for slot in self.slots_of(key) {
            let found = store.get(&slot).await.ok()?.and_then(|bytes| decode::<Shelved<T>>(&bytes).ok());
            if let Some(found) = found.filter(|found| found.key == *key.as_bytes()) {
                return Some(found);
            }
        }
        None
    }

    /// Stores what `value` makes of the key's present value. Losing a race with another replica loses one entry.
    pub async fn put<T: Serialize + DeserializeOwned>(
        &self,
        store: &dyn Store,
        key: &blake3::Hash,
        value: impl FnOnce(Option<T>) -> T,
        keep: Duration,
        now: Time,
    ) -> Result<(), StoreError> {
        let mut slots = Vec::new();
        for slot in self.slots_of(key) {
            let bytes = store.get(&slot).await?;
            let found = bytes.as_deref().and_then(|bytes| decode::<Shelved<T>>(bytes).ok());
            slots.push((slot, bytes, found));
        }
        let is_own = |found: &Shelved<T>| found.key == *key.as_bytes();
        let choice = slots
            .into_iter()
            .min_by_key(|(.., found)| (!found.as_ref().is_some_and(is_own), found.as_ref().map(|found| found.at)));
        let Some((slot, old, found)) = choice else { return Ok(()) };
        let new =
            Shelved { key: *key.as_bytes(), at: now, value: value(found.filter(is_own).map(|found| found.value)) };
        store.swap(&slot, old.as_deref(), Some(&encode(&new)), keep).await.map(drop)
    }
}
