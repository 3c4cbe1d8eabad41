//! Turns texts into vectors, with a model in this process or at a provider.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use serde::Deserialize;
use tidegate_wire::{Api, Endpoint};

use crate::call::Caller;
use crate::config::Embedding;
use crate::{Engine, Payload};

/// How long a provider gets. The caller has waited already.
const PATIENCE: Duration = Duration::from_secs(5);

/// Blocks. `None` if the text cannot be embedded whole.
pub type Embed = Arc<dyn Fn(&str) -> Option<Vec<f32>> + Send + Sync>;
/// Loads a model by name or from a folder. Blocks. The engine has none of its own, so that libraries stay small.
pub type EmbedderLoader = fn(&str) -> Result<Embed, String>;

type Vectors = Option<Vec<Option<Vec<f32>>>>;

#[derive(Deserialize)]
struct Item {
    index: usize,
    embedding: Vec<f32>,
}

#[derive(Deserialize)]
struct Embeddings {
    data: Vec<Item>,
}

impl Engine {
    /// Boxed, because a call can lead here and this is a call.
    pub(super) fn embed(&self, texts: Vec<String>) -> Pin<Box<dyn Future<Output = Vectors> + Send + '_>> {
        Box::pin(async move {
            match (&self.settings.cache.embedding, self.local_model.clone()) {
                (Embedding::Provider(model), _) => {
                    tokio::time::timeout(PATIENCE, self.embed_at(model, &texts)).await.ok()?
                }
                (Embedding::Local(_), embed) => {
                    let embed = embed?;
                    tokio::task::spawn_blocking(move || texts.iter().map(|text| embed(text)).collect()).await.ok()
                }
            }
        })
    }

    async fn embed_at(&self, model: &str, texts: &[String]) -> Vectors {
        let body = Bytes::from(serde_json::json!({"model": model, "input": texts}).to_string());
        let (head, body) =
            Request::post("/v1/embeddings").header("x-tidegate-profile", "interactive").body(body).ok()?.into_parts();
        let (endpoint, caller) =
            (Endpoint::of(&head.method, &head.uri, &head.headers)?, Caller::identify(&self.settings, &head).ok()?);
        let reply = self.call_as(&endpoint, Api::Embeddings, caller, Request::from_parts(head, body)).await;
        let Payload::Whole(body) = reply.into_body() else { return None };
        let mut items = serde_json::from_slice::<Embeddings>(&body).ok()?.data;
        items.sort_by_key(|item| item.index);
        (items.len() == texts.len()).then(|| items.into_iter().map(|item| Some(item.embedding)).collect())
    }
}
