//! Settings for routes, and for the cache that is a route's last fallback.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde::Deserialize;
use tidegate_policy::DEFAULT_SIMILARITY;
use tidegate_wire::Dialect;
use toml::Spanned;

use super::text::{SpanError, error_at};
use super::units::{above_zero, fraction};
use super::{Provider, file};

const DEFAULT_FALLBACK_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct RouteTarget {
    /// An index into the providers.
    pub provider: usize,
    pub model: String,
    /// Targets in one tier have equal priority. Lower tiers are tried first.
    pub tier: usize,
    /// Its share of its tier's calls. `None` if no target in the tier has a weight.
    pub weight: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheMode {
    Exact,
    Semantic,
}

#[derive(Clone, Debug)]
pub struct Route {
    /// As in the configuration, so for a pattern it is the pattern.
    pub name: String,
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

/// The indexes under which the provider at `first` is listed, one for each of its API keys.
pub(crate) fn key_indexes(providers: &[Provider], first: usize) -> Range<usize> {
    let further_keys = providers[first + 1..].iter().take_while(|provider| provider.key_index > 0).count();
    first..first + 1 + further_keys
}

/// A target for each API key of the provider at `first`.
fn targets_at(providers: &[Provider], first: usize, model: &str, tier: usize) -> Vec<RouteTarget> {
    let model = providers[first].id_of(model);
    key_indexes(providers, first)
        .map(|provider| RouteTarget { provider, model: model.to_string(), tier, weight: None })
        .collect()
}

/// The text that each `*` in `pattern` stands for, if `model` matches. Each but the last takes as little as it can.
pub(super) fn captures<'m>(pattern: &str, model: &'m str) -> Option<Vec<&'m str>> {
    let (start, rest) = pattern.split_once('*')?;
    let (middle, end) = rest.rsplit_once('*').map_or((None, rest), |(middle, end)| (Some(middle), end));
    let mut left = model.strip_prefix(start)?.strip_suffix(end)?;
    let mut found = Vec::new();
    for part in middle.into_iter().flat_map(|middle| middle.split('*')) {
        let (captured, after) = left.split_once(part)?;
        found.push(captured);
        left = after;
    }
    found.push(left);
    Some(found)
}

/// Puts `model` in place of each `*` in a target, and the first of `captures` in place of `{1}`, and so on. `None` if
/// the target refers to a capture that does not exist.
fn fill(target: &str, model: &str, captures: &[&str]) -> Option<String> {
    let (mut filled, mut rest) = (String::new(), target);
    while let Some(at) = rest.find(['*', '{']) {
        filled.push_str(&rest[..at]);
        let (text, after) = match rest[at..].strip_prefix('{') {
            None => (model, &rest[at + 1..]),
            Some(inside) => {
                let (number, after) = inside.split_once('}')?;
                (*captures.get(number.parse::<usize>().ok()?.checked_sub(1)?)?, after)
            }
        };
        filled.push_str(text);
        rest = after;
    }
    Some(filled + rest)
}

impl Route {
    fn new(name: &str, targets: Vec<RouteTarget>) -> Route {
        let (name, fallback_after) = (name.to_owned(), DEFAULT_FALLBACK_AFTER);
        Route { name, targets, fallback_after, strict: false, drop_reasoning: true, cache: None }
    }

    /// A route to one model, with each of the provider's API keys.
    pub(crate) fn to_model(providers: &[Provider], provider: usize, model: &str) -> Route {
        Route::new(&providers[provider].name, targets_at(providers, provider, model, 0))
    }

    /// The route that `model` takes, if this one is a pattern that it matches.
    pub(super) fn for_model(&self, model: &str, providers: &[Provider]) -> Option<Route> {
        let captures = captures(&self.name, model)?;
        let mut route = self.clone();
        for target in &mut route.targets {
            let filled = fill(&target.model, model, &captures).filter(|model| !model.is_empty())?;
            target.model = providers[target.provider].id_of(&filled).into_owned();
        }
        Some(route)
    }
}

pub(super) fn route(name: &Spanned<String>, raw: &file::Route, providers: &[Provider]) -> Result<Route, SpanError> {
    let text = name.get_ref();
    if text.is_empty() || text.trim() != text || text.contains(char::is_control) {
        return Err(error_at(
            name,
            "a route's name cannot be empty, start or end with a space, or hold a control character",
        ));
    }
    let (stars, mut targets) = (text.matches('*').count(), Vec::<RouteTarget>::new());
    for (tier, entry) in raw.targets.get_ref().iter().enumerate() {
        for target in entry.get_ref().as_array().map_or(std::slice::from_ref(entry.get_ref()), Vec::as_slice) {
            let Some((provider, model)) = target.as_str().and_then(|target| parse_target(target, providers)) else {
                let names = providers.iter().filter(|provider| provider.key_index == 0).map(|provider| &*provider.name);
                let known = names.collect::<Vec<_>>().join(", ");
                let expected = "a target is `provider/model` or a list of such, and never a route";
                return Err(error_at(entry, format!("{expected}; the providers are: {known}")));
            };
            if targets.iter().any(|other| other.provider == provider && other.model == providers[provider].id_of(model))
            {
                return Err(error_at(entry, "this target is in the route twice"));
            }
            if (stars == 0 && model.contains('*')) || fill(model, "", &vec![""; stars]).is_none() {
                let meaning =
                    "in a target, `*` is the model that was asked for, and `{1}` is what the first `*` matched";
                return Err(error_at(entry, format!("{meaning}, so the route's name must have such a `*`")));
            }
            targets.extend(targets_at(providers, provider, model, tier));
        }
    }
    if targets.is_empty() {
        return Err(error_at(&raw.targets, "a route needs a target"));
    }
    set_weights(&mut targets, raw, providers)?;
    let default = Route::new(text, targets);
    let fallback_after = raw.fallback_after.map_or(default.fallback_after, |seconds| seconds.0);
    let drop_reasoning = raw.drop_reasoning.unwrap_or(!raw.strict);
    Ok(Route { fallback_after, strict: raw.strict, drop_reasoning, cache: raw.cache, ..default })
}

fn set_weights(targets: &mut [RouteTarget], raw: &file::Route, providers: &[Provider]) -> Result<(), SpanError> {
    let name_of = |target: &RouteTarget| format!("{}/{}", providers[target.provider].name, target.model);
    let named: Vec<_> = targets.iter().map(|target| (name_of(target), target.tier)).collect();
    let full_name = |name: &str| match parse_target(name, providers) {
        Some((index, model)) => format!("{}/{}", providers[index].name, providers[index].id_of(model)),
        None => name.to_owned(),
    };
    let weights: BTreeMap<_, _> = raw
        .weights
        .iter()
        .map(|(name, weight)| (Spanned::new(name.span(), full_name(name.get_ref())), weight.0))
        .collect();
    for weighted in weights.keys() {
        let tier = named.iter().find(|(name, _)| name == weighted.get_ref()).map(|(_, tier)| *tier);
        let tier = tier.ok_or_else(|| error_at(weighted, "this is not one of the route's targets"))?;
        if !named.iter().any(|(name, other)| *other == tier && name != weighted.get_ref()) {
            return Err(error_at(
                weighted,
                "weights divide calls among the targets in one nested list, and this is in none",
            ));
        }
        for (target, (name, _)) in targets.iter_mut().zip(&named).filter(|(target, _)| target.tier == tier) {
            // A provider's API keys share its weight.
            let keys = named.iter().filter(|(other, _)| other == name).count();
            target.weight = Some(weights.get(name.as_str()).copied().unwrap_or(1) as f64 / keys as f64);
        }
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_fills_its_targets() {
        for (pattern, target, model, filled) in [
            ("claude-*", "us.anthropic.*", "claude-x", Some("us.anthropic.claude-x")),
            ("openai/*", "{1}", "openai/a/b:c", Some("a/b:c")),
            ("*-to-*", "{2}.{1}", "a-to-b-to-c", Some("b-to-c.a")),
            ("*", "x-*", "{1}*", Some("x-{1}*")),
            ("ab*ba", "*", "aba", None),
            ("a*", "{2}", "ab", None),
        ] {
            assert_eq!(captures(pattern, model).and_then(|found| fill(target, model, &found)).as_deref(), filled);
        }
    }
}
