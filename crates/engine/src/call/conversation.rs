//! Remembers which target serves a conversation, and which target's signatures its history holds.

use std::sync::OnceLock;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidegate_policy::{Affinity, RowId};
use tidegate_wire::{Api, Binding, History, binding_of, signature_digests};

use super::Call;
use super::retry::TargetResponse;
use super::upstream_request::UpstreamRequest;
use crate::carried::CarriedStore;
use crate::config::{Route, RouteTarget};
use crate::hash::short_hash;
use crate::limiter::Lease;

/// The target whose reasoning and stored ids the caller's history holds. A translated reply adds none of either.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Owner {
    pub target: u64,
    /// The messages before this one came from other targets.
    pub first_message: usize,
}

/// What a route knows about the conversation that a call continues.
pub(super) struct Conversation {
    /// The hash under which its later turns are recognised.
    pub key: Option<u64>,
    /// The target that served the previous turn.
    pub affinity: Option<Affinity>,
    request: (Api, Bytes),
    binding: OnceLock<Binding>,
    pub owner: Owner,
    stored_owner: Option<Owner>,
}

impl Conversation {
    /// Computed on first use, because it parses the whole request. A conversation that stays at its target skips that.
    pub fn binding(&self) -> Binding {
        *self.binding.get_or_init(|| binding_of(self.request.0, &self.request.1))
    }
}

/// One answered call on a route that has several targets.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub target: u64,
    pub conversation: Option<u64>,
    records_signatures: bool,
}

/// Conversations that start alike share a key. If they are spread over equal targets, only their signatures differ.
pub(super) fn has_equal_targets(route: &Route) -> bool {
    route.targets.windows(2).any(|pair| pair[0].tier == pair[1].tier)
}

fn signature_key(conversation: Option<u64>, signature: u64) -> u64 {
    short_hash([[conversation.unwrap_or(0), signature].map(u64::to_le_bytes).as_flattened()])
}

impl Turn {
    /// Records that the turn's target made each signature in `reply`, which is a whole reply or a part of a stream.
    pub fn record_signatures(&self, reply: &[u8], lease: &mut Lease) {
        if self.records_signatures {
            signature_digests(reply)
                .for_each(|digest| lease.add_affinity_key(signature_key(self.conversation, digest)));
        }
    }
}

impl<'a> Call<'a> {
    pub(super) fn target_id(&self, entry: &RouteTarget) -> u64 {
        short_hash([self.label(entry).as_bytes()])
    }

    pub(super) fn carried_store(&self, scope: &str) -> CarriedStore {
        CarriedStore::new(&self.engine.shared.records, self.caller.tenant, scope)
    }

    fn speaks_callers_dialect(&self, entry: &RouteTarget) -> bool {
        let dialect = self.engine.settings.providers[entry.provider].dialect_for(&entry.model);
        dialect == self.api.dialect() || Some(dialect) == self.endpoint.vendor
    }

    fn conversation_key(&self, digest: &[u8]) -> u64 {
        short_hash([[self.caller.tenant, self.caller.task_hash].map(u64::to_le_bytes).as_flattened(), digest])
    }

    /// The owner of a conversation that has no stored one.
    fn first_owner(&self, route: &Route) -> Owner {
        let first = route.targets.iter().find(|entry| self.speaks_callers_dialect(entry));
        Owner { target: first.map_or(0, |entry| self.target_id(entry)), first_message: 0 }
    }

    pub(super) async fn conversation(&self, route: &Route) -> Conversation {
        let (request, binding, owner) = ((self.api, self.body.clone()), OnceLock::new(), self.first_owner(route));
        let mut conversation = Conversation { key: None, affinity: None, request, binding, owner, stored_owner: None };
        if route.targets.len() == 1 {
            conversation.binding = Binding::Free.into();
            return conversation;
        }
        let mut owner = conversation.owner;
        let opening = History::of(self.api, &self.body, &self.scan, self.order.since).opening();
        let key = opening.map(|(digest, _)| self.conversation_key(&digest.to_le_bytes()));
        let previous = self.scan.previous_response.as_ref().map(|id| self.conversation_key(id.as_bytes()));
        let lookup_key = previous.or(key.filter(|_| opening.is_some_and(|(_, continues)| continues)));
        let signature = (has_equal_targets(route) && conversation.binding() == Binding::Reasoning)
            .then(|| signature_digests(&self.body).last());
        let signer_key = signature.flatten().map(|digest| signature_key(key, digest));
        let limiter = &self.engine.limiter;
        // Otherwise every replica picks the same target, and need not ask which one the last turn used.
        if has_equal_targets(route) || limiter.with_state(|state, now| state.have_conversations_moved(now)) {
            limiter.fetch(lookup_key.into_iter().chain(signer_key).map(RowId::Affinity).collect()).await;
        }
        let mut affinity = lookup_key.and_then(|key| limiter.limiter_state().affinity(key));
        // Affinities are lost in a restart, and then only the store can tell.
        let may_be_stored =
            || affinity.map_or_else(|| conversation.binding() != Binding::Free, |affinity| affinity.has_stored_owner);
        let stored = match lookup_key.filter(|_| may_be_stored()) {
            Some(key) => self.carried_store("owner").load([key.to_string()]).await.into_values().next(),
            None => None,
        };
        let stored = stored.and_then(|json| serde_json::from_str::<Owner>(&json).ok());
        let is_untranslated_target = |id: &u64| {
            route.targets.iter().any(|entry| self.target_id(entry) == *id && self.speaks_callers_dialect(entry))
        };
        if let Some(stored) = stored {
            // The caller may have rewound the conversation.
            owner = Owner { first_message: stored.first_message.min(self.scan.messages.len()), ..stored };
            affinity.get_or_insert(Affinity { target: owner.target, ..Affinity::default() });
        } else if let Some(target) = affinity.map(|affinity| affinity.target).filter(is_untranslated_target) {
            owner.target = target;
        }
        if let Some(signer) = signer_key.and_then(|key| limiter.limiter_state().affinity(key)) {
            affinity = Some(signer);
            if signer.target != owner.target {
                owner = Owner { target: signer.target, first_message: 0 };
            }
        }
        Conversation { key, affinity, owner, stored_owner: stored, ..conversation }
    }

    /// Records that `entry` answered, so that later turns prefer it and know whose signatures they hold.
    pub(super) async fn record_turn(
        &self,
        conversation: &Conversation,
        route: &Route,
        entry: &RouteTarget,
        upstream: &UpstreamRequest<'a>,
        answered: &mut TargetResponse,
    ) {
        if route.targets.len() == 1 {
            return;
        }
        let target = self.target_id(entry);
        answered.turn = Some(Turn {
            target,
            conversation: conversation.key,
            records_signatures: upstream.translator.is_none() && has_equal_targets(route),
        });
        let owner = match upstream.translator {
            Some(_) => conversation.owner,
            None => Owner { target, first_message: upstream.foreign_messages },
        };
        let answer_key = answered.success.stored_id().map(|id| self.conversation_key(id.as_bytes()));
        // Load balancing would otherwise cost a write for each plain call, whose history has nothing to protect.
        let may_be_bound =
            || self.scan.demand.offers_tools || self.api.stores_answers() || conversation.binding() != Binding::Free;
        // Without a stored owner, the next turn takes a target in the caller's dialect to be the owner.
        let would_be_taken_for_owner = upstream.translator.is_some() && self.speaks_callers_dialect(entry);
        let has_stored_owner = conversation.stored_owner.is_some()
            || would_be_taken_for_owner
            || (owner != self.first_owner(route) && may_be_bound());
        if has_stored_owner {
            let is_unchanged = conversation.stored_owner == Some(owner);
            let keys = conversation.key.filter(|_| !is_unchanged).into_iter().chain(answer_key);
            let json = serde_json::to_string(&owner).expect("two numbers always serialize");
            self.carried_store("owner").save(keys.map(|key| (key.to_string(), json.clone())).collect()).await;
        }
        let keys = conversation.key.into_iter().chain(answer_key).collect();
        let is_fallback = entry.tier != route.targets[0].tier;
        let have_moved = self.engine.limiter.with_state(|state, now| {
            if is_fallback {
                state.note_moved_conversation(now);
            }
            state.have_conversations_moved(now)
        });
        let is_shared = have_moved || has_equal_targets(route);
        answered.lease.set_affinity(keys, Affinity { target, has_stored_owner, is_shared, ..Affinity::default() });
    }
}
