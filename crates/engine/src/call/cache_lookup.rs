//! Finds a cached answer for a call that no target could answer.

use std::sync::Arc;

use tidegate_policy::{may_mean_the_same, similarity};

use crate::cache::CacheKey;
use crate::caller::Caller;
use crate::config::CacheMode;
use crate::{CallTracker, Engine, Reply};

const MAX_CANDIDATES: usize = 8;

impl Engine {
    pub(super) async fn look_up_cache(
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
                let candidates = cache.candidates(store, &context, &text).await;
                for similar_text in self.most_similar(&text, candidates, (caller, tracker)).await.unwrap_or_default() {
                    if let Some(reply) = cache.reply(store, &context, &similar_text, "semantic").await {
                        return Some(reply);
                    }
                }
            }
        }
        None
    }

    /// The candidates that mean the same as `text`, most similar first.
    async fn most_similar(
        self: &Arc<Self>,
        text: &str,
        candidates: Vec<String>,
        payer: (&Caller, &CallTracker),
    ) -> Option<Vec<String>> {
        let mut texts: Vec<String> =
            candidates.into_iter().filter(|other| may_mean_the_same(text, other)).take(MAX_CANDIDATES).collect();
        if texts.is_empty() {
            return None;
        }
        texts.push(text.to_owned());
        let mut vectors = self.embed(texts.clone(), payer).await?;
        let query_vector = vectors.pop()??;
        let scored = texts
            .into_iter()
            .zip(vectors)
            .filter_map(|(text, vector)| Some((similarity(&query_vector, &vector?), text)));
        let mut matches: Vec<_> = scored.filter(|(score, _)| *score >= self.settings.cache.similarity).collect();
        matches.sort_by(|a, b| b.0.total_cmp(&a.0));
        Some(matches.into_iter().map(|(_, text)| text).collect())
    }
}
