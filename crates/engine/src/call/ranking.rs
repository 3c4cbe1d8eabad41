//! Puts a route's targets in the order in which a call tries them.

use std::cmp::Ordering;

use http::request::Parts;
use tidegate_policy::{Affinity, Candidate, PROMPT_CACHE_TTL_SECS, Warmth};
use tidegate_wire::Binding;

use super::Call;
use super::conversation::{Conversation, has_equal_targets};
use crate::config::{Route, RouteTarget};

/// What each call that a server has counts for, as a share of a limit. It only breaks ties.
const HEADROOM_PER_CALL: f64 = 1e-6;

/// Whether a conversation can go only to the target that holds its state or signed its reasoning.
pub(super) fn is_bound(route: &Route, binding: Binding) -> bool {
    match binding {
        Binding::Free => false,
        Binding::Reasoning => !route.drop_reasoning,
        Binding::Account(_) => true,
    }
}

impl<'a> Call<'a> {
    pub(super) fn rank_targets(
        &self,
        head: &Parts,
        route: &'a Route,
        conversation: &Conversation,
    ) -> Vec<&'a RouteTarget> {
        // A binding can only move the owner to the front. If the owner is there anyway, there is no need to find it.
        let unbound =
            (!has_equal_targets(route)).then(|| self.rank_with_binding(head, route, conversation, Binding::Free));
        let unbound = unbound.filter(|ranked| self.target_id(ranked[0]) == conversation.owner.target);
        unbound.unwrap_or_else(|| self.rank_with_binding(head, route, conversation, conversation.binding()))
    }

    /// Whether the target has stalled, and its load and cache.
    fn examine(&self, head: &Parts, route: &Route, entry: &RouteTarget) -> Option<(bool, Candidate)> {
        let limiter = &self.engine.limiter;
        let mut target = self.route_target(head, route, entry, self.api_at(head, entry).ok()?).ok()?;
        target.narrow_to(self.scan.demand.tier);
        let (has_stalled, headroom) = limiter.with_state(|state, now| {
            (state.is_demoted(target.circuit, now), state.headroom(target.pool, target.account, now))
        });
        let prompt = self.scan.prompt.as_deref().filter(|_| has_equal_targets(route));
        let (warm, load) = limiter.warmth(self.cache_scope(&target), target.circuit, prompt);
        let tie_breaker = 1e-9 * self.engine.random() - HEADROOM_PER_CALL * load.unwrap_or(0) as f64;
        let candidate = Candidate { warm, load, headroom: headroom + tie_breaker };
        let score =
            entry.weight.map_or(candidate.headroom, |weight| candidate.weighted_score(weight, self.engine.random()));
        Some((has_stalled, Candidate { headroom: score, ..candidate }))
    }

    fn rank_with_binding(
        &self,
        head: &Parts,
        route: &'a Route,
        conversation: &Conversation,
        binding: Binding,
    ) -> Vec<&'a RouteTarget> {
        let (now, is_bound) = (self.engine.limiter.now(), is_bound(route, binding));
        // A call that is bound to provider-held state is not load-balanced. If it has no affinity, that state is
        // assumed to be at the tier's first target.
        let examine =
            |entry| (route.targets.len() > 1 && !is_bound).then(|| self.examine(head, route, entry)).flatten();
        let examined: Vec<_> = route.targets.iter().map(|entry| (entry, examine(entry).unwrap_or_default())).collect();
        let warmth = |entry: &RouteTarget, candidate: &Candidate| {
            let equals = examined.iter().filter(|(other, _)| other.tier == entry.tier);
            match candidate.warmth(equals.map(|(_, (_, candidate))| candidate)) {
                // A shared system prompt must not override the weights.
                Warmth::Prefix if entry.weight.is_some() => Warmth::None,
                warmth => warmth,
            }
        };
        // Conversations that start alike share an affinity, so it may name another's target. The cache index is exact.
        let is_contradicted = |affinity: &Affinity| {
            let named = examined.iter().find(|(entry, _)| self.target_id(entry) == affinity.target);
            named.is_some_and(|(named, (_, candidate))| {
                let has_turn = |(entry, (_, other)): &(&RouteTarget, (bool, Candidate))| {
                    entry.tier == named.tier && warmth(entry, other) == Warmth::Conversation
                };
                warmth(named, candidate) != Warmth::Conversation && examined.iter().any(has_turn)
            })
        };
        let affinity = conversation.affinity.filter(|affinity| binding != Binding::Free || !is_contradicted(affinity));
        let rank = |&(entry, (has_stalled, candidate)): &(&'a RouteTarget, (bool, Candidate))| {
            let id = self.target_id(entry);
            let affinity = affinity.filter(|affinity| affinity.target == id);
            let recent = affinity.filter(|affinity| now - affinity.at < PROMPT_CACHE_TTL_SECS);
            let is_owner = binding != Binding::Free && conversation.owner.target == id;
            // A tier is a group of targets of equal rank. A target goes before earlier tiers if the call is bound to
            // it, or if the conversation recently used its prompt cache. A conversation never stays at a translated
            // target for that.
            let has_warm_cache = recent.is_some_and(|affinity| affinity.cached) && conversation.owner.target == id;
            let outranks_tiers = if is_bound { is_owner } else { has_warm_cache };
            let tier = (!outranks_tiers).then_some(entry.tier);
            let warmth = warmth(entry, &candidate);
            let keeps_breaking =
                self.engine.quirks.broken_streams.keeps_breaking(id, conversation.key, self.engine.clock.now());
            // The lowest tuple goes first. A target is demoted if it has stalled, or keeps cutting streams short.
            let is_demoted = has_stalled || (!is_bound && keeps_breaking);
            ((is_demoted, tier, recent.is_none(), !is_owner, warmth, -candidate.headroom), entry)
        };
        let mut ranked: Vec<_> = examined.iter().map(rank).collect();
        ranked.sort_by(|a, b| a.0.partial_cmp(&b.0).unwrap_or(Ordering::Equal));
        ranked.into_iter().map(|(_, entry)| entry).collect()
    }
}
