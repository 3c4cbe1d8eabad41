//! Turns model names, aliases and fallbacks into routes.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::ensure;
use indexmap::{IndexMap, IndexSet};
use regex_lite::Regex;

use super::notes::{Heading, Notes};
use super::providers::{Member, breadth};
use super::variables::redact;

/// Fallbacks multiply a file's size, so the work of following them is bounded.
const MAX_STEPS: usize = 2_000_000;
/// LiteLLM also tries a bare name under its provider's prefix, so `gpt-5` matches the pattern `openai/*`.
const BARE_PATTERNS: [(&str, &str); 3] = [("openai/", "gpt-"), ("anthropic/", "claude-"), ("vertex_ai/", "gemini-")];

/// LiteLLM's settings that lead from one model name to others.
#[derive(Default)]
pub struct Routing {
    pub aliases: IndexMap<String, String>,
    /// The entry `*` is for models that have none of their own.
    pub fallbacks: IndexMap<String, Vec<String>>,
    pub context_fallbacks: IndexMap<String, Vec<String>>,
    /// How long a chain of fallbacks of fallbacks may be.
    pub max_depth: usize,
}

/// Targets of equal priority, with their weights.
pub type Tier = IndexMap<String, u32>;

/// Whether `name` can be the name of a route that is no pattern.
pub fn is_exact_name(name: &str) -> bool {
    !name.is_empty() && name.trim() == name && !name.contains(|c: char| c == '*' || c.is_control())
}

/// A `dropped` name with no other deployment gets a route with no targets, so that its prompts go nowhere else.
pub fn build(
    members: Vec<Member>,
    dropped: &[String],
    routing: &Routing,
    notes: &Notes,
) -> anyhow::Result<IndexMap<String, Vec<Tier>>> {
    let models = Models::new(&members, dropped, routing, notes)?;
    let with_fallbacks = routing.fallbacks.keys().chain(routing.context_fallbacks.keys());
    let extra = routing.aliases.keys().chain(with_fallbacks).filter(|name| !name.contains('*'));
    let mut names: IndexSet<&str> = models.groups.keys().copied().chain(extra.map(String::as_str)).collect();
    names.sort_by_cached_key(|name| breadth(name));
    let mut routes = IndexMap::new();
    for name in names {
        // Each `*` of a pattern stands for itself, as `{1}`, `{2}` and so on.
        let own = match models.groups.get(name).filter(|_| name.contains('*')) {
            Some(group) => {
                Some(tiers(group, &(1..=name.matches('*').count()).map(|n| format!("{{{n}}}")).collect::<Vec<_>>()))
            }
            None => models.resolve(name),
        };
        routes.extend(own.map(|own| (name.to_owned(), models.route(name, own))));
        ensure!(models.steps.get() < MAX_STEPS, "the models and their fallbacks make too many targets");
    }
    for (prefix, start) in BARE_PATTERNS {
        let name = format!("{start}*");
        let is_covered = models.patterns.iter().any(|(pattern, _)| pattern.is_match(&name));
        if let Some(group) = models.groups.get(&*format!("{prefix}*")).filter(|_| !is_covered) {
            let route = models.route(&name, tiers(group, &[format!("{start}{{1}}")]));
            routes.insert(name, route);
        }
    }
    Ok(routes)
}

struct Models<'a> {
    /// The group of a name that was left out is empty.
    groups: IndexMap<&'a str, Vec<&'a Member>>,
    embedding_targets: HashSet<String>,
    /// The groups whose names are patterns, narrowest first.
    patterns: Vec<(Regex, &'a str)>,
    by_other_name: HashMap<&'a str, Vec<&'a Member>>,
    routing: &'a Routing,
    notes: &'a Notes,
    steps: Cell<usize>,
}

impl<'a> Models<'a> {
    fn new(
        members: &'a [Member],
        dropped: &'a [String],
        routing: &'a Routing,
        notes: &'a Notes,
    ) -> anyhow::Result<Models<'a>> {
        let (mut groups, mut by_other_name) = (IndexMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for member in members {
            groups.entry(member.deployment.name.as_str()).or_default().push(member);
            for name in member.deployment.other_names.iter().filter(|_| !member.deployment.model.contains('*')) {
                by_other_name.entry(name.as_str()).or_default().push(member);
            }
        }
        for name in dropped {
            groups.entry(name.as_str()).or_default();
        }
        let embedding = members.iter().filter(|member| member.deployment.is_embedding);
        let embedding_targets =
            embedding.map(|member| format!("{}/{}", member.provider, member.deployment.model)).collect();
        let mut patterns = Vec::new();
        for name in groups.keys().filter(|name| name.contains('*')) {
            patterns.push((Regex::new(&format!("^{}$", regex_lite::escape(name).replace(r"\*", "(.*)")))?, *name));
        }
        patterns.sort_by_key(|(_, name)| breadth(name));
        Ok(Models { groups, embedding_targets, patterns, by_other_name, routing, notes, steps: Cell::new(0) })
    }

    fn unaliased<'n>(&'n self, name: &'n str) -> &'n str {
        self.routing.aliases.get(name).map_or(name, String::as_str)
    }

    /// The targets that serve `name`, without fallbacks. `None` if the file has no such model.
    fn resolve(&self, name: &str) -> Option<Vec<Tier>> {
        let name = self.unaliased(name);
        let by_pattern = || {
            self.steps.update(|steps| steps + self.patterns.len());
            self.patterns.iter().find_map(|(pattern, group)| {
                let found = pattern.captures(name)?;
                let matched: Vec<_> = found.iter().skip(1).flatten().map(|part| part.as_str().to_owned()).collect();
                Some(tiers(&self.groups[group], &matched))
            })
        };
        let exact = self.groups.get(name).or(self.by_other_name.get(name)).map(|group| tiers(group, &[]));
        let found = is_exact_name(name).then(|| exact.or_else(by_pattern)).flatten();
        self.steps.update(|steps| steps + 1 + found.iter().flatten().map(Tier::len).sum::<usize>());
        if found.is_none() {
            let text = "named in a fallback or alias, but no model of this name was carried over";
            self.notes.add(Heading::LeftOut, &redact(name), text);
        }
        found
    }

    fn listed_in(&self, table: &'a IndexMap<String, Vec<String>>, name: &str) -> Option<&'a Vec<String>> {
        table.get(name).or_else(|| table.get(self.unaliased(name)))
    }

    /// `own` and then its fallbacks, in the order in which LiteLLM tries them.
    fn route(&self, name: &str, mut tiers: Vec<Tier>) -> Vec<Tier> {
        let Some(embeds) = tiers.iter().flat_map(Tier::keys).next().map(|first| self.embeds(first)) else {
            let text = "its route has no targets, so calls for it are refused; add a target to serve it";
            self.notes.add(Heading::ToDo, &redact(name), text);
            return tiers;
        };
        let Routing { fallbacks, context_fallbacks, max_depth, .. } = self.routing;
        let first = |table| self.listed_in(table, name).or(table.get("*")).into_iter().flatten();
        let mut pending: Vec<_> =
            first(fallbacks).chain(first(context_fallbacks)).map(|next| (next, 1)).rev().collect();
        let mut visited = HashSet::from([name]);
        while let Some((next, depth)) = pending.pop().filter(|_| self.steps.get() < MAX_STEPS) {
            self.steps.update(|steps| steps + 1);
            if depth <= *max_depth && visited.insert(next) {
                let mut found = self.resolve(next).unwrap_or_default();
                if found.iter().flat_map(Tier::keys).any(|target| self.embeds(target) != embeds) {
                    let text = "a fallback between a chat model and an embedding model cannot answer";
                    self.notes.add_for(
                        Some(&redact(name)),
                        Heading::LeftOut,
                        &format!("fallback {}", redact(next)),
                        text,
                    );
                    found.clear();
                }
                tiers.extend(found);
                pending
                    .extend(self.listed_in(fallbacks, next).into_iter().flatten().rev().map(|next| (next, depth + 1)));
            }
        }
        let mut seen = HashSet::new();
        tiers.iter_mut().for_each(|tier| tier.retain(|target, _| seen.insert(target.clone())));
        tiers.retain(|tier| !tier.is_empty());
        tiers
    }

    /// A target that comes from a pattern has only its name to go by.
    fn embeds(&self, target: &str) -> bool {
        self.embedding_targets.contains(target)
            || target.split_once('/').is_some_and(|(_, model)| model.contains("embed"))
    }
}

/// Ranks a group by `order`. `matched` is the text for each `*` in the group's name.
fn tiers(group: &[&Member], matched: &[String]) -> Vec<Tier> {
    let weight_of = |member: &Member| member.deployment.weight.filter(|weight| *weight > 0.0);
    let is_weighted = group.iter().any(|member| weight_of(member).is_some());
    let mut ranks: BTreeMap<_, IndexMap<String, f64>> = BTreeMap::new();
    for member in group {
        // Once a deployment has a weight, LiteLLM calls those without one only when it must.
        let rank = (member.deployment.order.unwrap_or(i64::MAX), is_weighted && weight_of(member).is_none());
        let weight = ranks.entry(rank).or_default().entry(target(member, matched)).or_default();
        *weight = weight_of(member).map_or(1.0, |own| *weight + own);
    }
    ranks.into_values().map(whole_weights).collect()
}

fn target(Member { provider, deployment }: &Member, matched: &[String]) -> String {
    let parts: Vec<_> = deployment.model.split('*').collect();
    // If the name has more wildcards than the model, LiteLLM sends the name as it was asked for.
    if (1..matched.len()).contains(&(parts.len() - 1)) {
        let name: Vec<_> = deployment.name.split('*').collect();
        return format!("{provider}/{}", interleave(&name, matched));
    }
    format!("{provider}/{}", interleave(&parts, matched))
}

fn interleave(parts: &[&str], between: &[String]) -> String {
    let rest = parts[1..].iter().zip(between).flat_map(|(part, text)| [text.as_str(), part]);
    parts[..1].iter().copied().chain(rest).collect()
}

/// The smallest whole numbers in about the same ratio.
fn whole_weights(weights: IndexMap<String, f64>) -> Tier {
    let largest = weights.values().copied().fold(0.0, f64::max);
    let is_whole = |weight: f64| weight.round() >= 1.0 && (weight - weight.round()).abs() < 1e-6;
    let fits = |scale: &u32| weights.values().all(|weight| is_whole(weight / largest * f64::from(*scale)));
    let scale = f64::from((1..1000).find(fits).unwrap_or(1000));
    weights.into_iter().map(|(target, weight)| (target, ((weight / largest * scale).round() as u32).max(1))).collect()
}
