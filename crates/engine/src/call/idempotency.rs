//! Makes one upstream call per idempotency key, however many callers send the key to however many replicas.
//!
//! The call runs on its own task, so that it outlives its caller. Callers on this replica receive the reply as it
//! arrives. Those on other replicas poll the store for its record. The answer is stored apart from that record, under a
//! size cap, so a key stays used after its answer has been evicted.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::BodyExt;
use http_body_util::channel::Channel;
use serde::{Deserialize, Serialize};
use tidegate_policy::Class;
use tidegate_store::{Store, Swap};
use tidegate_wire::{Api, Endpoint, error_event};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::attempt::MAX_REPLY_BYTES;
use super::{Caller, invalid};
use crate::in_flight_keys::{Id, InFlightGuard, PartialResponse};
use crate::{BodyMemory, Engine, Event, Payload, Refusal, Reply, StoredResponse, mark_replayed};
use tidegate_policy::{decode, encode};

pub(super) const KEY_HEADER: HeaderName = HeaderName::from_static("idempotency-key");
const MAX_KEY_BYTES: usize = 255;
const RECORD_TTL: Duration = Duration::from_secs(24 * 3600);
/// How long a replica's claim (its in-progress marker on an idempotency key) lasts unless it is renewed.
const CLAIM_TTL: Duration = Duration::from_secs(9);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_STORED_BYTES: usize = 32 << 20;

/// A reply extension: whether to store the reply and replay it for repeated requests. For a stream, the flag is set
/// when the stream ends successfully.
#[derive(Clone, Default)]
pub(super) struct StoreResponse(Arc<AtomicBool>);

impl StoreResponse {
    pub fn mark(reply: &mut Reply) {
        reply.extensions_mut().insert(StoreResponse(Arc::new(AtomicBool::new(true))));
    }

    pub fn confirm(&self) {
        self.0.store(true, Relaxed);
    }

    fn is_confirmed(&self) -> bool {
        self.0.load(Relaxed)
    }
}

#[derive(Serialize, Deserialize)]
struct IdempotencyRecord {
    /// A hash of the path and the body.
    request: [u8; 32],
    state: RecordState,
}

#[derive(Serialize, Deserialize)]
enum RecordState {
    Running {
        claim: u64,
    },
    /// Only version 0.1 writes this.
    Done(StoredResponse),
    /// The call has been answered. The stored name is one that version 0.1 reads as "do not send the call again".
    #[serde(rename = "TooLargeToKeep")]
    Answered,
}

enum KeyClaim<'a> {
    /// This replica has claimed the key in this store, and must make the call.
    Ours(&'a dyn Store),
    /// The key has been used, and this is its stored reply.
    Repeat(Reply),
}

fn unprocessable(message: &str) -> Refusal {
    invalid(message).with_status(StatusCode::UNPROCESSABLE_ENTITY)
}

impl Engine {
    pub(super) async fn call_idempotent(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        api: Api,
        caller: Caller,
        key: HeaderValue,
        request: Request<Bytes>,
    ) -> Reply {
        if key.is_empty() || key.len() > MAX_KEY_BYTES {
            let refusal = invalid(format!("Idempotency-Key must have 1 to {MAX_KEY_BYTES} bytes"));
            return self.refuse(&refusal, endpoint.dialect);
        }
        let hash =
            |first: &[u8], second: &[u8]| blake3::Hasher::new().update(first).update(b"\0").update(second).finalize();
        let key_hash = hash(&caller.tenant.to_le_bytes(), key.as_bytes());
        let id = (key_hash, hash(request.uri().path().as_bytes(), request.body()));
        let (progress, is_first) = match self.shared.in_flight_keys.0.lock().entry(id) {
            Entry::Occupied(running) => (running.get().subscribe(), false),
            Entry::Vacant(entry) => (entry.insert(watch::Sender::default()).subscribe(), true),
        };
        if is_first {
            let (engine, endpoint) = (self.clone(), endpoint.clone());
            tokio::spawn(async move { engine.run_keyed_call(id, &endpoint, api, caller, request).await });
        }
        let reply = self.await_reply(progress, !is_first).await;
        reply.unwrap_or_else(|| Refusal::new(Class::ServerError, "the call was stopped").reply(endpoint.dialect))
    }

    async fn await_reply(&self, mut progress: watch::Receiver<PartialResponse>, is_duplicate: bool) -> Option<Reply> {
        let ((status, headers), whole_body, is_from_store) = {
            let partial = progress.wait_for(|partial| partial.head.is_some()).await.ok()?;
            let whole_body = partial.chunks.first().filter(|_| partial.is_complete && partial.chunks.len() == 1);
            (partial.head.clone()?, whole_body.cloned(), partial.is_replayed)
        };
        let mut reply = Response::new(whole_body.map_or_else(|| stream_chunks(progress), Payload::Whole));
        (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
        if is_duplicate || is_from_store {
            self.observer.observe(&Event::Replayed);
            mark_replayed(reply.headers_mut());
        }
        Some(reply)
    }

    async fn run_keyed_call(
        self: &Arc<Self>,
        id: Id,
        endpoint: &Endpoint,
        api: Api,
        caller: Caller,
        request: Request<Bytes>,
    ) {
        let Some(progress) = self.shared.in_flight_keys.0.lock().get(&id).cloned() else { return };
        let in_flight = InFlightGuard(&self.shared.in_flight_keys, id);
        let (key_hash, request_hash) = id;
        let key = format!("idempotency:{}", key_hash.to_hex());
        let record = |state| encode(&IdempotencyRecord { request: *request_hash.as_bytes(), state });
        let claim = record(RecordState::Running { claim: fastrand::u64(..) });
        let publish = |reply| publish_reply(reply, &progress, api, self.memory());
        let published = match self.claim_key(&key, &claim, request_hash, &caller, &progress).await {
            Err(refusal) => {
                caller.report_refusal(api, &refusal);
                publish(self.refuse(&refusal, endpoint.dialect)).await
            }
            Ok(KeyClaim::Repeat(reply)) => {
                progress.send_modify(|partial| partial.is_replayed = true);
                publish(reply).await
            }
            Ok(KeyClaim::Ours(store)) => {
                let call = async { publish(self.call_replying_early(endpoint, api, caller, request).await).await };
                let renew_claim = async {
                    loop {
                        sleep(CLAIM_TTL / 3).await;
                        replace_claim(store, &key, &claim, Some(&claim), CLAIM_TTL).await;
                    }
                };
                let published = tokio::select! { published = call => published, never = renew_claim => never };
                // Store the result before replying, so that an immediate repeat finds it on any replica.
                if let Some((head, last)) = &published
                    && head.extensions.get().is_some_and(StoreResponse::is_confirmed)
                {
                    let answer = encode_answer(head, progress.borrow().chunks.iter().chain([last]).cloned().collect());
                    let answer = answer.map(|answer| self.memory().count(answer));
                    self.store_result(store, key, &claim, &record(RecordState::Answered), answer.as_deref()).await;
                } else {
                    replace_claim(store, &key, &claim, None, RECORD_TTL).await;
                }
                published
            }
        };
        drop(in_flight);
        let Some((head, last)) = published else { return };
        progress.send_modify(|partial| {
            partial.chunks.push(last);
            (partial.head, partial.is_complete) = (Some((head.status, head.headers)), true);
        });
    }

    /// Stores the answer before the record, since a record without an answer means that the answer was evicted.
    async fn store_result(&self, store: &dyn Store, key: String, claim: &[u8], record: &[u8], answer: Option<&[u8]>) {
        let mut in_shared_store = self.shared.records.is_shared(store);
        if let Some(answer) = answer {
            in_shared_store &= store.put_capped(self.shared.records.answers(), &key, answer, RECORD_TTL).await.is_ok();
        }
        in_shared_store &= replace_claim(store, &key, claim, Some(record), RECORD_TTL).await;
        self.shared.records.keep_copy(key, record, answer, RECORD_TTL, in_shared_store).await;
    }

    async fn stored_result(&self, key: &str) -> Result<Reply, Refusal> {
        match self
            .shared
            .records
            .find_answer(key)
            .await
            .and_then(|found| Ok(found.as_deref().map(decode).transpose()?))
        {
            Ok(Some(answer)) => Ok(StoredResponse::into_reply(answer, self.memory())),
            Ok(None) => Err(unprocessable(
                "the first call under this Idempotency-Key was answered, but its result was too large to keep, \
                 or has made room for newer ones under `max_stored_answers`",
            )),
            Err(_) => {
                let message = "the result under this Idempotency-Key cannot be read from the store";
                Err(Refusal::new(Class::Overloaded, message).retry_after(1.0))
            }
        }
    }

    async fn claim_key(
        &self,
        key: &str,
        claim: &[u8],
        request: blake3::Hash,
        caller: &Caller,
        progress: &watch::Sender<PartialResponse>,
    ) -> Result<KeyClaim<'_>, Refusal> {
        let deadline = Instant::now() + Duration::from_secs_f64(caller.allowance.max_wait());
        loop {
            let mut found = match self.shared.records.fallback_if_open() {
                Some(fallback_store) => fallback_store.get(key).await.unwrap_or_default(),
                None => None,
            };
            let mut stores = self.shared.records.stores_for_writing();
            while found.is_none() {
                let Some(store) = stores.next() else {
                    return Err(
                        Refusal::new(Class::Overloaded, "idempotency records cannot be stored").retry_after(1.0)
                    );
                };
                match store.swap(key, None, Some(claim), CLAIM_TTL).await {
                    Ok(Swap::Done) => return Ok(KeyClaim::Ours(store)),
                    Ok(Swap::Found(record)) => found = record,
                    Err(_) => {}
                }
            }
            let record: IdempotencyRecord = decode(&found.unwrap_or_default())
                .map_err(|error| Refusal::new(Class::ServerError, error.to_string()))?;
            match record.state {
                _ if record.request != *request.as_bytes() => {
                    return Err(unprocessable("this Idempotency-Key has been used with another request"));
                }
                RecordState::Done(answer) => return Ok(KeyClaim::Repeat(answer.into_reply(self.memory()))),
                RecordState::Answered => return self.stored_result(key).await.map(KeyClaim::Repeat),
                RecordState::Running { .. } if Instant::now() >= deadline || progress.receiver_count() == 0 => {
                    let message = "the first call under this Idempotency-Key is still running";
                    return Err(Refusal::new(Class::Deadline, message).retry_after(1.0));
                }
                RecordState::Running { .. } => sleep(POLL_INTERVAL).await,
            }
        }
    }
}

/// Replaces our claim with `new`, even if the store has lost the claim. Returns whether the store responded.
async fn replace_claim(store: &dyn Store, key: &str, claim: &[u8], new: Option<&[u8]>, ttl: Duration) -> bool {
    match store.swap(key, Some(claim), new, ttl).await {
        Ok(Swap::Found(None)) => store.swap(key, None, new, ttl).await.is_ok(),
        other => other.is_ok(),
    }
}

/// Publishes a stream's chunks to the waiting callers as they arrive. Returns the head and the bytes not yet published,
/// or `None` if the reply broke off.
async fn publish_reply(
    reply: Reply,
    progress: &watch::Sender<PartialResponse>,
    api: Api,
    memory: &Arc<BodyMemory>,
) -> Option<(Parts, Bytes)> {
    let (head, mut body) = reply.into_parts();
    if let Payload::Whole(bytes) = body {
        return Some((head, bytes));
    }
    progress.send_modify(|partial| partial.head = Some((head.status, head.headers.clone())));
    let mut length = 0;
    while let Some(frame) = body.frame().await {
        let chunk = frame.ok()?.into_data().unwrap_or_default();
        length += chunk.len();
        progress.send_modify(|partial| partial.chunks.push(memory.count(chunk)));
        if length > MAX_REPLY_BYTES {
            let message = format!(
                "Tidegate: a stream under an Idempotency-Key is held whole, and may have {} MB",
                MAX_REPLY_BYTES >> 20
            );
            return Some((head, error_event(api, Class::ServerError, &message)));
        }
    }
    Some((head, Bytes::new()))
}

fn stream_chunks(mut progress: watch::Receiver<PartialResponse>) -> Payload {
    let (mut sender, body) = Channel::new(1);
    tokio::spawn(async move {
        for index in 0.. {
            let has_next = |partial: &PartialResponse| partial.is_complete || partial.chunks.len() > index;
            let Ok(next) = progress.wait_for(has_next).await.map(|partial| partial.chunks.get(index).cloned()) else {
                return sender.abort(std::io::Error::other("the call was stopped"));
            };
            let Some(chunk) = next else { return };
            if sender.send_data(chunk).await.is_err() {
                return;
            }
        }
    });
    Payload::Arriving(Box::pin(body))
}

/// Encodes a reply for the store. `None` if it is too large to store.
fn encode_answer(head: &Parts, chunks: Vec<Bytes>) -> Option<Bytes> {
    let fits = chunks.iter().map(Bytes::len).sum::<usize>() <= MAX_STORED_BYTES;
    fits.then(|| encode(&StoredResponse::new(head.status, &head.headers, chunks.concat())).into())
}
