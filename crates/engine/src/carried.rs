//! Stores data from a conversation's earlier turns that a route needs but that the caller does not send back.
//!
//! A value can hold a model's reasoning or answer. The conversation refers to each value by an id. The value is
//! encrypted with a key derived from that id, and the store holds only the id's hash.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, StreamExt, stream};
use tidegate_store::CappedTable;
use tidegate_wire::{Api, Carried, stored_messages, translated_answers};
use tokio::time::{sleep, timeout};

use crate::Cipher;
use crate::records::Records;

const TABLE: CappedTable = CappedTable { name: "carried", max_bytes: 128 << 20 };
/// Whole histories are large, so they have their own table and cannot evict the rest.
const HISTORIES: CappedTable = CappedTable { name: "histories", ..TABLE };
const TTL: Duration = Duration::from_secs(7 * 86_400);
/// A call goes on without the store after this long.
const STORE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_IDS_PER_CALL: usize = 2000;
const MAX_CONCURRENT_READS: usize = 16;

pub(crate) type Saving = BoxFuture<'static, ()>;

/// The values of one tenant that belong to one scope, such as a target.
#[derive(Clone)]
pub(crate) struct CarriedStore {
    records: Arc<Records>,
    table: CappedTable,
    prefix: Vec<u8>,
}

impl CarriedStore {
    pub fn new(records: &Arc<Records>, tenant: u64, scope: &str) -> CarriedStore {
        CarriedStore {
            records: records.clone(),
            table: TABLE,
            prefix: [&tenant.to_le_bytes(), scope.as_bytes(), b"\0"].concat(),
        }
    }

    pub fn of_histories(records: &Arc<Records>, tenant: u64) -> CarriedStore {
        CarriedStore { table: HISTORIES, ..CarriedStore::new(records, tenant, "history") }
    }

    fn cipher(&self, id: &str) -> Option<Cipher> {
        Cipher::derive(&[&self.prefix, id.as_bytes()].concat())
    }

    async fn get(&self, id: &str) -> Option<String> {
        let cipher = self.cipher(id)?;
        for store in [self.records.shared(), self.records.fallback_if_open()].into_iter().flatten() {
            let Ok(Some(mut stored)) = store.get_capped(self.table, &cipher.name).await else { continue };
            return String::from_utf8(cipher.decrypt(&mut stored)?.to_vec()).ok();
        }
        None
    }

    async fn put(&self, id: String, value: String) -> Option<()> {
        let cipher = self.cipher(&id)?;
        let sealed = cipher.encrypt(value.into_bytes())?;
        if let Some(shared) = self.records.shared()
            && shared.put_capped(self.table, &cipher.name, &sealed, TTL).await.is_ok()
        {
            return Some(());
        }
        self.records.fallback()?.put_capped(self.table, &cipher.name, &sealed, TTL).await.ok()
    }

    /// The values that are stored for `ids`. Any that cannot be read in time is left out.
    pub async fn load(&self, ids: impl IntoIterator<Item = String>) -> Carried {
        let load = async |id: String| Some((id.clone(), self.get(&id).await?));
        let ids: Vec<_> = ids.into_iter().take(MAX_IDS_PER_CALL).collect();
        let values =
            stream::iter(ids).map(load).buffer_unordered(MAX_CONCURRENT_READS).take_until(sleep(STORE_TIMEOUT));
        values.filter_map(std::future::ready).collect().await
    }

    pub async fn save(self, values: Carried) {
        let _ = timeout(STORE_TIMEOUT, join_all(values.into_iter().map(|(id, value)| self.put(id, value)))).await;
    }
}

/// Where one call's reply stores its reasoning and its messages.
#[derive(Clone)]
pub(crate) struct ReplyStores {
    pub reasoning: CarriedStore,
    /// `None` unless a later request may refer to the reply's messages by id.
    pub messages: Option<CarriedStore>,
    /// The store for a translated answer's history, with the caller's API and request.
    pub history: Option<(CarriedStore, Api, Bytes)>,
}

impl ReplyStores {
    /// `reply` is the whole reply as sent to the caller, or the last event of its stream.
    pub fn save(&self, reasoning: Carried, reply: Option<&[u8]>) -> Option<Saving> {
        let messages = self.messages.clone().zip(reply);
        let messages = messages.map(|(store, reply)| (store, stored_messages::in_reply(reply)));
        let batches = messages.into_iter().chain((!reasoning.is_empty()).then(|| (self.reasoning.clone(), reasoning)));
        let history = self.history.clone().zip(reply);
        let history = history.and_then(|((store, api, request), reply)| {
            Some((store, translated_answers::history_after(api, &request, reply).ok()?))
        });
        let saves: Vec<_> = batches.chain(history).map(|(store, values)| store.save(values)).collect();
        (!saves.is_empty()).then(|| join_all(saves).map(drop).boxed())
    }
}
