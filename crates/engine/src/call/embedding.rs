//! Turns texts into vectors, with a model in this process or at a provider.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use serde::Deserialize;
use tidegate_wire::{Api, Endpoint};

use crate::caller::Caller;
use crate::config::Embedding;
use crate::keys::LocalCaller;
use crate::tracker::CallTracker;
use crate::{Engine, Event, Payload};

/// Short, because texts are embedded only for a cache look-up, after the caller has waited for the route's targets.
const EMBED_TIMEOUT: Duration = Duration::from_secs(5);

/// `None` if embedding failed. An element is `None` if its text cannot be embedded.
type Vectors = Option<Vec<Option<Vec<f32>>>>;

#[derive(Deserialize)]
struct EmbeddingItem {
    index: usize,
    embedding: Vec<f32>,
}

#[derive(Deserialize)]
struct EmbeddingsReply {
    data: Vec<EmbeddingItem>,
}

impl Engine {
    /// Boxed because of recursion: a call can look in the cache, and embedding at a provider is itself a call.
    pub(super) fn embed<'a>(
        self: &'a Arc<Self>,
        texts: Vec<String>,
        payer: (&'a Caller, &'a CallTracker),
    ) -> Pin<Box<dyn Future<Output = Vectors> + Send + 'a>> {
        Box::pin(async move {
            match (&self.settings.cache.embedding, self.shared.local_model.clone()) {
                (Embedding::Provider(model), _) => {
                    tokio::time::timeout(EMBED_TIMEOUT, self.embed_at_provider(model, &texts, payer)).await.ok()?
                }
                (Embedding::Local(_), embed) => {
                    let embed = embed?;
                    tokio::task::spawn_blocking(move || texts.iter().map(|text| embed(text)).collect()).await.ok()
                }
            }
        })
    }

    /// Uses the gateway's own API key and permissions, but charges `payer`, whose cache look-up needs the vectors.
    async fn embed_at_provider(
        self: &Arc<Self>,
        model: &str,
        texts: &[String],
        (payer, tracker): (&Caller, &CallTracker),
    ) -> Vectors {
        let body = Bytes::from(serde_json::json!({"model": model, "input": texts}).to_string());
        let (tracker, call_observer, target) = (tracker.clone(), payer.call_observer.clone(), model.to_owned());
        let payer_tracker = CallTracker::with_charge_callback(move |&charge| {
            tracker.add(charge);
            if let Some(call_observer) = &call_observer {
                call_observer.observe(&Event::Charged { target: &target, charge });
            }
        });
        let request = Request::post("/v1/embeddings").header("x-tidegate-profile", "interactive");
        let (head, body) = request.extension(LocalCaller).extension(payer_tracker).body(body).ok()?.into_parts();
        let endpoint = Endpoint::of(&head.method, &head.uri, &head.headers)?;
        let caller = Caller { payer: Some(Box::new(payer.clone())), ..Caller::identify(&self.settings, &head).ok()? };
        let reply = self.call_replying_early(&endpoint, Api::Embeddings, caller, Request::from_parts(head, body)).await;
        let Payload::Whole(body) = reply.into_body() else { return None };
        let mut items = serde_json::from_slice::<EmbeddingsReply>(&body).ok()?.data;
        items.sort_by_key(|item| item.index);
        (items.len() == texts.len()).then(|| items.into_iter().map(|item| Some(item.embedding)).collect())
    }
}
