//! Settings for routes, and for the cache that is a route's last fallback.

use std::time::Duration;

use serde::Deserialize;
use tidegate_policy::DEFAULT_SIMILARITY;
use tidegate_wire::Dialect;

use super::text::{SpanError, error_at};
use super::units::{above_zero, fraction};
use super::{Provider, file};

const DEFAULT_FALLBACK_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteTarget {
    /// An index into the providers.
    pub provider: usize,
    pub model: String,
    /// Targets in one tier have equal priority. Lower tiers are tried first.
    pub tier: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheMode {
    Exact,
    Semantic,
}

#[derive(Clone, Debug)]
pub struct Route {
    pub targets: Vec<RouteTarget>,
    /// How long a call waits for one target while there is another to try.
    pub fallback_after: Duration,
    /// A target is skipped if the call would lose more than hints there.
    pub strict: bool,
    /// A call may lose one target's signed reasoning in order to move to another target.
    pub drop_reasoning: bool,
    pub cache: Option<CacheMode>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Embedding {
    /// The name or folder of an embedding model that runs in this process.
    Local(String),
    /// `provider/model`.
    Provider(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct CacheSettings {
    pub max_entries: u64,
    pub ttl: Duration,
    pub similarity: f32,
    pub embedding: Embedding,
}

impl Default for CacheSettings {
    fn default() -> CacheSettings {
        CacheSettings {
            max_entries: 10_000,
            ttl: Duration::from_secs(86_400),
            similarity: DEFAULT_SIMILARITY,
            embedding: Embedding::Local("all-MiniLM-L6-v2".into()),
        }
    }
}

fn parse_target<'a>(target: &'a str, providers: &[Provider]) -> Option<(usize, &'a str)> {
    let (name, model) = target.trim().split_once('/').filter(|(_, model)| !model.is_empty())?;
    Some((providers.iter().position(|provider| provider.name == name)?, model))
}

pub(super) fn route(raw: &file::Route, providers: &[Provider]) -> Result<Route, SpanError> {
    let mut targets: Vec<RouteTarget> = Vec::new();
    for (tier, entry) in raw.targets.get_ref().iter().enumerate() {
        for target in entry.get_ref().as_array().map_or(std::slice::from_ref(entry.get_ref()), Vec::as_slice) {
            let Some((provider, model)) = target.as_str().and_then(|target| parse_target(target, providers)) else {
                let known = providers.iter().map(|provider| provider.name.as_str()).collect::<Vec<_>>().join(", ");
                let expected = "a target is `provider/model` or a list of such, and never a route";
                return Err(error_at(entry, format!("{expected}; the providers are: {known}")));
            };
            if targets.iter().any(|other| (other.provider, &*other.model) == (provider, model)) {
                return Err(error_at(entry, "this target is in the route twice"));
            }
            targets.push(RouteTarget { provider, model: model.to_owned(), tier });
        }
    }
    if targets.is_empty() {
        return Err(error_at(&raw.targets, "a route needs a target"));
    }
    let fallback_after = raw.fallback_after.map_or(DEFAULT_FALLBACK_AFTER, |seconds| seconds.0);
    let drop_reasoning = raw.drop_reasoning.unwrap_or(!raw.strict);
    Ok(Route { targets, fallback_after, strict: raw.strict, drop_reasoning, cache: raw.cache })
}

pub(super) fn cache(raw: &file::Cache, providers: &[Provider]) -> Result<CacheSettings, SpanError> {
    let default = CacheSettings::default();
    let embedding = match raw.embedding_model.as_ref().map(|name| (name, parse_target(name.get_ref(), providers))) {
        None => default.embedding,
        Some((name, None)) => Embedding::Local(name.get_ref().trim().into()),
        Some((name, Some((provider, _)))) if providers[provider].kind.dialect() == Dialect::OpenAi => {
            Embedding::Provider(name.get_ref().trim().into())
        }
        Some((name, _)) => return Err(error_at(name, "embeddings come from a provider of the OpenAI dialect")),
    };
    Ok(CacheSettings {
        max_entries: raw.max_entries.map_or(default.max_entries, |count| count.0),
        ttl: above_zero(&raw.ttl)?.unwrap_or(default.ttl),
        similarity: fraction(&raw.similarity)?.map_or(default.similarity, |fraction| fraction as f32),
        embedding,
    })
}
