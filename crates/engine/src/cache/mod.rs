//! Caches answers, to serve when no target can answer.
//!
//! Prompts are stored as text, not as vectors, so calls to a healthy provider cost no embedding. A look-up embeds only
//! the few stored prompts that pass a word-by-word comparison with its own.

mod slot_table;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AGE, CONTENT_TYPE};
use http::{HeaderValue, Response};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use slot_table::SlotTable;
use tidegate_store::{Store, StoreError};
use tidegate_wire::{Api, is_plain_answer, last_user_text};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::config::{CacheMode, CacheSettings};
use crate::limiter::Limiter;
use crate::records::Records;
use crate::reply::{CACHE, SERVED_BY};
use crate::{Payload, Reply};

/// How many answers may wait to be stored. Further ones are dropped.
const MAX_PENDING_WRITES: usize = 64;
/// The longest user text that is matched semantically, and the total kept for requests that differ only in that text.
const MAX_TEXT_BYTES: usize = 2000;
const MAX_CONTEXT_TEXT_BYTES: usize = 64 << 10;

/// Embeds a text, blocking the thread. `None` if the text cannot be embedded whole.
pub type Embed = Arc<dyn Fn(&str) -> Option<Vec<f32>> + Send + Sync>;
/// Loads a model by name or from a folder, blocking the thread. It is passed in, to keep it out of the libraries.
pub type EmbedderLoader = fn(&str) -> Result<Embed, String>;

/// The parts of a request that identify it in the cache.
#[derive(Clone)]
pub(crate) struct CacheKey {
    pub mode: CacheMode,
    pub api: Api,
    pub streamed: bool,
    /// A hash of the tenant, the route and the path.
    pub scope: u64,
    pub body: Bytes,
}

#[derive(Serialize, Deserialize)]
struct CachedResponse {
    streamed: bool,
    body: ByteBuf,
}

impl CacheKey {
    /// Splits the request into its context (a hash of everything that must match exactly) and its last user text.
    pub fn split(&self) -> (blake3::Hash, String) {
        let (text, span) =
            last_user_text(self.api, &self.body).map_or((String::new(), 0..0), |last| (last.text, last.span));
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.scope.to_le_bytes()).update(&span.start.to_le_bytes());
        (hasher.update(&self.body[..span.start]).update(&self.body[span.end..]).finalize(), text)
    }
}

fn answer_key(context: &blake3::Hash, text: &str) -> blake3::Hash {
    blake3::keyed_hash(context.as_bytes(), text.as_bytes())
}

/// A request, and the body of its answer.
type PendingWrite = (CacheKey, Vec<u8>);
/// Queues answers to be stored in the background.
pub(crate) type CacheWriter = mpsc::Sender<PendingWrite>;

pub(crate) struct Cache {
    pub writer: CacheWriter,
    answers: SlotTable,
    /// For each context, the texts that have an answer, newest first.
    texts: SlotTable,
    ttl: Duration,
    records: Arc<Records>,
    limiter: Arc<Limiter>,
}

impl Cache {
    pub fn new(
        settings: &CacheSettings,
        records: Arc<Records>,
        limiter: Arc<Limiter>,
    ) -> (Arc<Cache>, mpsc::Receiver<PendingWrite>) {
        let (writer, pending_writes) = mpsc::channel(MAX_PENDING_WRITES);
        let table = |name| SlotTable { name, slots: settings.max_entries, records: records.clone() };
        let (answers, texts) = (table("cache"), table("cache-texts"));
        (Arc::new(Cache { writer, answers, texts, ttl: settings.ttl, records, limiter }), pending_writes)
    }

    pub async fn run(self: Arc<Self>, mut pending_writes: mpsc::Receiver<PendingWrite>, closing: CancellationToken) {
        while let Some((cache_key, body)) =
            tokio::select! { biased; next = pending_writes.recv() => next, () = closing.cancelled() => None }
        {
            if let Some(store) = self.records.stores_for_writing().next()
                && is_plain_answer(cache_key.api, &body, cache_key.streamed)
            {
                // A failed write only causes a later cache miss.
                let _ = self.store(store, &cache_key, body).await;
            }
        }
    }

    async fn store(&self, store: &dyn Store, cache_key: &CacheKey, body: Vec<u8>) -> Result<(), StoreError> {
        let ((context, text), now) = (cache_key.split(), self.limiter.now());
        let answer = CachedResponse { streamed: cache_key.streamed, body: body.into() };
        self.answers.put(store, &answer_key(&context, &text), |_| answer, self.ttl, now).await?;
        if cache_key.mode == CacheMode::Exact || !(1..=MAX_TEXT_BYTES).contains(&text.len()) {
            return Ok(());
        }
        let add = |texts: Option<Vec<String>>| {
            let older_texts = texts.into_iter().flatten().filter(|other| *other != text);
            let mut bytes_left = MAX_CONTEXT_TEXT_BYTES;
            let fits = |text: &String| bytes_left.checked_sub(text.len()).map(|left| bytes_left = left).is_some();
            [text.clone()].into_iter().chain(older_texts).take_while(fits).collect()
        };
        self.texts.put(store, &context, add, self.ttl, now).await
    }

    /// The texts in this context that have an answer. Empty if `text` cannot be matched semantically.
    pub async fn candidates(&self, store: &dyn Store, context: &blake3::Hash, text: &str) -> Vec<String> {
        if !(1..=MAX_TEXT_BYTES).contains(&text.len()) {
            return Vec::new();
        }
        self.texts.get(store, context).await.map(|found| found.value).unwrap_or_default()
    }

    pub async fn reply(
        &self,
        store: &dyn Store,
        context: &blake3::Hash,
        text: &str,
        match_kind: &'static str,
    ) -> Option<Reply> {
        let found = self.answers.get::<CachedResponse>(store, &answer_key(context, text)).await?;
        let mut reply = Response::new(Payload::Whole(found.value.body.into_vec().into()));
        let content_type = if found.value.streamed { "text/event-stream" } else { "application/json" };
        for (name, value) in [(CONTENT_TYPE, content_type), (SERVED_BY, "cache"), (CACHE, match_kind)] {
            reply.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        reply.headers_mut().insert(AGE, (self.limiter.now().since(found.at) as u64).into());
        Some(reply)
    }
}
