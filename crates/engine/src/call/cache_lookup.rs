//! Finds a cached answer for a call that no target could answer.

use std::sync::Arc;

use tidegate_policy::{may_mean_the_same, similarity};

use crate::cache::CacheKey;
use crate::caller::Caller;
use crate::config::CacheMode;
use crate::{CallTracker, Engine, Reply};

const MAX_CANDIDATES: usize = 8;

impl Engine {
    pub(crate) async fn look_up_cache(
        self: &Arc<Self>,
        cache_key: &CacheKey,
        caller: &Caller,
        tracker: &CallTracker,
    ) -> Option<Reply> {
        let (cache, (context, text)) = (&self.shared.cache, cache_key.split());
        for store in self.shared.records.shared().into_iter().chain(self.shared.records.fallback_if_open()) {
            if let Some(reply) = cache.reply(store, &context, &text, "exact").await {
                return Some(reply);
            }
            if cache_key.mode == CacheMode::Semantic {
                let known = cache.candidates(store, &context, &text).await;
                for like in self.most_similar(&text, known, (caller, tracker)).await.unwrap_or_default() {
                    if let Some(reply) = cache.reply(store, &context, &like, "semantic").await {
                        return Some(reply);
                    }
                }
            }
        }
        None
    }

    /// Those of `known` that mean the same as `text`, closest first.
    async fn most_similar(
        self: &Arc<Self>,
        text: &str,
        known: Vec<String>,
        payer: (&Caller, &CallTracker),
    ) -> Option<Vec<String>> {
        let mut texts: Vec<String> =
            known.into_iter().filter(|other| may_mean_the_same(text, other)).take(MAX_CANDIDATES).collect();
        texts.first()?;
        texts.push(text.to_owned());
        let mut vectors = self.embed(texts.clone(), payer).await?;
        let own = vectors.pop()??;
        let scored =
            texts.into_iter().zip(vectors).filter_map(|(text, vector)| Some((similarity(&own, &vector?), text)));
        let mut close: Vec<_> = scored.filter(|(score, _)| *score >= self.settings.cache.similarity).collect();
        close.sort_by(|a, b| b.0.total_cmp(&a.0));
        Some(close.into_iter().map(|(_, text)| text).collect())
    }
}
