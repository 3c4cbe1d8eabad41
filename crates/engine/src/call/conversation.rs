//! Remembers which target serves a conversation, and which target's signatures its history holds.

use serde::{Deserialize, Serialize};
use tidegate_policy::Affinity;
use tidegate_wire::{Binding, History, binding_of};

use super::Call;
use super::retry::TargetResponse;
use super::upstream_request::UpstreamRequest;
use crate::carried::CarriedStore;
use crate::config::{Route, RouteTarget};
use crate::hash::short_hash;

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
    key: Option<u64>,
    /// The target that served the previous turn.
    pub affinity: Option<Affinity>,
    pub binding: Binding,
    pub owner: Owner,
    /// `owner` is in the store, because it is not the route's first target or has not always been.
    is_owner_stored: bool,
}

impl<'a> Call<'a> {
    pub(super) fn target_id(&self, entry: &RouteTarget) -> u64 {
        short_hash([self.label(entry).as_bytes()])
    }

    pub(super) fn carried_store(&self, scope: &str) -> CarriedStore {
        CarriedStore::new(&self.engine.shared.records, self.caller.tenant, scope)
    }

    pub(super) fn speaks_callers_dialect(&self, entry: &RouteTarget) -> bool {
        let dialect = self.engine.settings.providers[entry.provider].kind.dialect();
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
        let mut owner = self.first_owner(route);
        if route.targets.len() == 1 {
            return Conversation { key: None, affinity: None, binding: Binding::Free, owner, is_owner_stored: false };
        }
        let opening = History::of(self.api, &self.body, &self.scan, self.order.since).opening();
        let key = opening.map(|(digest, _)| self.conversation_key(&digest.to_le_bytes()));
        let previous = self.scan.previous_response.as_ref().map(|id| self.conversation_key(id.as_bytes()));
        let lookup_key = previous.or(key.filter(|_| opening.is_some_and(|(_, continues)| continues)));
        let mut affinity = lookup_key.and_then(|key| self.engine.limiter.limiter_state().affinity(key));
        let binding = binding_of(self.api, &self.body);
        // Affinities are lost in a restart, and then only the store can tell.
        let may_be_stored = affinity.map_or(binding != Binding::Free, |affinity| affinity.has_stored_owner);
        let stored = match lookup_key.filter(|_| may_be_stored) {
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
        Conversation { key, affinity, binding, owner, is_owner_stored: stored.is_some() }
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
        let owner = match upstream.translator {
            Some(_) => conversation.owner,
            None => Owner { target, first_message: upstream.foreign_messages },
        };
        let answer_key = answered.success.stored_id().map(|id| self.conversation_key(id.as_bytes()));
        // Load balancing would otherwise cost a write for each plain call, whose history has nothing to protect.
        let may_be_bound =
            self.scan.demand.offers_tools || conversation.binding != Binding::Free || self.api.stores_answers();
        let has_stored_owner = conversation.is_owner_stored || (may_be_bound && owner != self.first_owner(route));
        if has_stored_owner {
            let is_unchanged = conversation.is_owner_stored && owner == conversation.owner;
            let keys = conversation.key.filter(|_| !is_unchanged).into_iter().chain(answer_key);
            let json = serde_json::to_string(&owner).expect("two numbers always serialize");
            self.carried_store("owner").save(keys.map(|key| (key.to_string(), json.clone())).collect()).await;
        }
        let keys = conversation.key.into_iter().chain(answer_key).collect();
        answered.lease.set_affinity(keys, Affinity { target, has_stored_owner, ..Affinity::default() });
    }
}
