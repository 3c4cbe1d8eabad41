//! Builds the request for one target of a route, and changes it if the target rejects it.

use bytes::Bytes;
use tidegate_policy::Class;
use tidegate_wire::{
    Api, Binding, Carried, Rejection, Repairs, Rule, TargetRules, Translated, Translation, adapt, adapt_betas,
    carried_ids, needs_translation, stored_messages, translate, translated_answers, without_reasoning,
};

use super::admission::TargetLimits;
use super::conversation::Owner;
use super::fallback::RoutePlan;
use super::reporter::CallReporter;
use super::retry::{TargetError, TargetResponse};
use super::stall::Fallbacks;
use super::upstream_request::UpstreamRequest;
use super::{Call, invalid, process_body};
use crate::Refusal;
use crate::caller::CodingAgent;
use crate::carried::{CarriedStore, ReplyStores};
use crate::config::{Route, RouteTarget};

/// How often a call is changed and sent again to one target.
const MAX_REPAIRS: usize = 8;
/// The output cap for a target that requires one, if the caller gave none. A coding agent writes whole files.
const MAX_DEFAULT_OUTPUT_TOKENS: u64 = 32_000;

impl<'a> Call<'a> {
    fn rules_for(&self, entry: &RouteTarget, repairs: &Repairs) -> TargetRules {
        self.engine.settings.providers[entry.provider].rules_for(&entry.model).with(&repairs.rules)
    }

    /// Whether `entry` is the route's first target, or the same vendor's same model under another API key.
    fn is_like_first(&self, route: &Route, entry: &RouteTarget) -> bool {
        let identity = |entry: &'_ RouteTarget| {
            let provider = &self.engine.settings.providers[entry.provider];
            (provider.kind, provider.model_of(&entry.model).to_owned())
        };
        identity(entry) == identity(&route.targets[0])
    }

    /// The name under which `entry`'s reasoning is stored. One Claude model has the same at every cloud.
    fn signer(&self, entry: &RouteTarget) -> String {
        let claude = self.engine.settings.providers[entry.provider].claude_model(&entry.model);
        claude.map_or_else(|| self.label(entry), str::to_owned)
    }

    /// Whether `entry` accepts the signed reasoning of the conversation's owner.
    fn accepts_owners_reasoning(&self, plan: &RoutePlan, entry: &RouteTarget) -> bool {
        let mut targets = plan.route.targets.iter();
        let owner = targets.find(|other| self.target_id(other) == plan.conversation.owner.target);
        owner.is_some_and(|owner| owner == entry || self.signer(owner) == self.signer(entry))
    }

    /// How many of the request's first messages came from targets other than `entry`.
    fn foreign_messages(&self, plan: &RoutePlan, entry: &RouteTarget, repairs: &Repairs) -> usize {
        let owner = plan.conversation.owner;
        let is_owner = self.accepts_owners_reasoning(plan, entry) && !repairs.drops_reasoning;
        // In a conversation's first turn, no message came from a target.
        let is_first_turn = || plan.conversation.affinity.is_none() && plan.conversation.binding() == Binding::Free;
        match is_owner {
            true => owner.first_message,
            false if is_first_turn() && !repairs.drops_reasoning => 0,
            false => self.scan.messages.len(),
        }
    }

    /// The caller's body, with the text of each stored message that the target could not look up.
    async fn body_with_messages(&self, foreign_messages: usize) -> Result<Bytes, Refusal> {
        let ids = match self.api {
            Api::Responses => stored_messages::missing_ids(&self.body, foreign_messages),
            _ => Vec::new(),
        };
        if ids.is_empty() && !(self.api == Api::Responses && stored_messages::has_own_summary(&self.body)) {
            return Ok(self.body.clone());
        }
        let texts = self.carried_store("messages").load(ids.clone()).await;
        if !ids.iter().all(|id| texts.contains_key(id)) {
            return Err(invalid("the call depends on what another target holds (a stored item)"));
        }
        process_body(&self.body, move |body| stored_messages::inline(body, &texts)).await
    }

    fn history_store(&self) -> CarriedStore {
        CarriedStore::of_histories(&self.engine.shared.records, self.caller.tenant)
    }

    /// Puts the history of a translated answer in place of its id. If it has expired, the provider rejects the id.
    pub(super) async fn restore_history(&mut self, id: String) {
        let api = self.api;
        if let Some(history) = self.history_store().load([id]).await.into_values().next()
            && let Ok(body) =
                process_body(&self.body, move |body| translated_answers::with_history(api, body, &history)).await
            && let Ok(scan) = self.engine.scan_body(self.api, &body, &self.caller).await
        {
            (self.body, self.scan) = (body, scan);
        }
    }

    async fn translated(
        &self,
        route: &Route,
        entry: &RouteTarget,
        to: Api,
        repairs: &Repairs,
    ) -> Result<Translated, Refusal> {
        let settings = &self.engine.settings;
        let base = settings.translation_for(&settings.providers[entry.provider], &entry.model, self.api);
        let plan = Translation {
            to,
            streamed: self.scan.demand.streamed,
            strict: route.strict,
            drop_reasoning: route.drop_reasoning,
            default_max_tokens: base.max_output.map_or(base.default_max_tokens, |_| MAX_DEFAULT_OUTPUT_TOKENS),
            rules: self.rules_for(entry, repairs),
            ..base
        };
        let body = self.body_with_messages(usize::MAX).await?;
        let carried = match repairs.drops_reasoning {
            true => Carried::new(),
            false => self.carried_store(&self.signer(entry)).load(carried_ids(&body)).await,
        };
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random).map_err(invalid)?;
        let (model, random) = (entry.model.clone(), u128::from_le_bytes(random));
        process_body(&body, move |body| translate(&Translation { model: &model, ..plan }, body, &carried, random)).await
    }

    /// Builds the request for `entry`, with the repairs that it recently needed.
    pub(super) async fn route_request(
        &self,
        plan: &RoutePlan<'_, 'a>,
        entry: &RouteTarget,
    ) -> Result<UpstreamRequest<'a>, Refusal> {
        if let Some(repairs) = self.engine.quirks.repairs(self.repairs_key(entry), self.engine.clock.now())
            && let Ok(upstream) = Box::pin(self.repaired_request(plan, entry, repairs)).await
        {
            return Ok(upstream);
        }
        self.repaired_request(plan, entry, Repairs::default()).await
    }

    /// Repairs are remembered for each tenant and API, so that one caller's mistake changes no other's calls.
    fn repairs_key(&self, entry: &RouteTarget) -> (u64, u64, Api) {
        (self.target_id(entry), self.caller.tenant, self.api)
    }

    async fn repaired_request(
        &self,
        plan: &RoutePlan<'_, 'a>,
        entry: &RouteTarget,
        repairs: Repairs,
    ) -> Result<UpstreamRequest<'a>, Refusal> {
        let (route, conversation) = (plan.route, &plan.conversation);
        // The first target in the ranking is assumed to hold whatever the call is bound to.
        let owns_history = conversation.owner == Owner { target: self.target_id(entry), first_message: 0 };
        let is_home = entry == plan.ranked[0] && (owns_history || plan.is_bound());
        match if is_home { Binding::Free } else { conversation.binding() } {
            Binding::Account(what) => {
                return Err(invalid(format!("the call depends on what another target holds ({what})")));
            }
            Binding::Reasoning
                if !route.drop_reasoning
                    && !(self.accepts_owners_reasoning(plan, entry) && self.api_at(plan.head, entry)? == self.api) =>
            {
                return Err(invalid("the call holds signed reasoning from another target"));
            }
            _ => {}
        }
        let rules = self.rules_for(entry, &repairs);
        let is_like_first = self.is_like_first(route, entry);
        let foreign_messages =
            if is_home && !repairs.drops_reasoning { 0 } else { self.foreign_messages(plan, entry, &repairs) };
        let usual_api = self.api_at(plan.head, entry)?;
        let would_lose_tools =
            self.caller.coding_agent == Some(CodingAgent::Codex) && rules.has(Rule::IgnoresCustomTools);
        let translate_to = match usual_api {
            _ if repairs.translates_to.is_some() => repairs.translates_to,
            Api::Chat if self.api != Api::Chat && rules.has(Rule::PrefersResponses) => Some(Api::Responses),
            api if api != self.api => Some(api),
            api if !is_like_first || would_lose_tools => needs_translation(api, &self.body, rules),
            _ => None,
        };
        let api = translate_to.unwrap_or(self.api);
        let provider = &self.engine.settings.providers[entry.provider];
        let full_id = repairs.uses_full_id.then(|| provider.full_id(&entry.model)).flatten();
        let renamed = full_id.map(|model| RouteTarget { model, ..*entry });
        let mut target = self.route_target(plan.head, route, renamed.as_ref().unwrap_or(entry), api)?;

        let is_as_intended =
            translate_to.is_none() && is_like_first && foreign_messages == 0 && !target.is_adapted_for_cloud;
        let (mut body, mut dropped, translator, is_prewarm) = match translate_to {
            Some(to) => {
                let Translated { body, dropped, translator, is_prewarm, lost_all_tools } =
                    Box::pin(self.translated(route, entry, to, &repairs)).await?;
                // An agent makes such a call to search the web, and takes any answer for the search's results.
                if lost_all_tools && self.caller.coding_agent.is_some() {
                    return Err(invalid("only the original provider can serve a provider-run tool"));
                }
                (body, dropped, Some(translator), is_prewarm)
            }
            None => (self.body_with_messages(foreign_messages).await?, Vec::new(), None, false),
        };
        if translator.is_none() && foreign_messages > 0 && conversation.binding() == Binding::Reasoning {
            body = process_body(&body, move |body| without_reasoning(api, body, foreign_messages)).await?;
            dropped.push("reasoning".into());
        }
        if translator.is_none() && !is_as_intended && api.can_be_target() {
            // The first target needs only its history adapted, since the caller chose the options for it.
            let rules = if is_like_first { rules.for_history() } else { rules };
            let max_output =
                self.engine.settings.price_of(target.provider, &target.model).max_output.filter(|_| !is_like_first);
            body = adapt(api, &body, rules, max_output, &mut dropped).map_err(invalid)?.unwrap_or(body);
        }
        if !is_as_intended {
            adapt_betas(&mut target.headers, target.is_adapted_for_cloud, &repairs.omitted_betas, &mut dropped);
        }
        if !repairs.omitted.is_empty() || !repairs.omitted_paths.is_empty() {
            body = repairs.omit_options(&body, &mut dropped).map_err(invalid)?;
        }
        let scan = if body.as_ptr() == self.body.as_ptr() {
            self.scan.clone()
        } else {
            self.engine.scan_body(api, &body, &self.caller).await?
        };
        let may_change_target = translator.is_some() || route.targets.len() > 1;
        let is_stored = may_change_target && self.api.stores_answers() && !self.scan.forbids_storage;
        let keeps_messages = is_stored && self.api == Api::Responses;
        let stores = (keeps_messages || translator.is_some()).then(|| ReplyStores {
            reasoning: self.carried_store(&self.signer(entry)),
            messages: keeps_messages.then(|| self.carried_store("messages")),
            history: (is_stored && translator.is_some()).then(|| (self.history_store(), self.api, self.body.clone())),
        });
        let upstream = self.build_request(target, api, body, scan).await?;
        let is_fallback = translator.is_some() || entry != plan.ranked[0] || !is_like_first;
        Ok(UpstreamRequest {
            translator,
            dropped,
            is_prewarm,
            is_fallback,
            is_as_intended,
            foreign_messages,
            repairs,
            stores,
            ..upstream
        })
    }

    /// Like `try_target`. If the target rejects the request, also changes it as the error suggests and sends it again.
    pub(super) async fn try_route_target(
        &mut self,
        plan: &RoutePlan<'_, 'a>,
        (entry, upstream): (&RouteTarget, &mut UpstreamRequest<'a>),
        limits: TargetLimits,
        fallbacks: Option<Fallbacks<'_, 'a>>,
        reporter: &mut CallReporter,
    ) -> Result<TargetResponse, Box<TargetError>> {
        let mut result = self.try_tiers(upstream, limits, fallbacks, reporter).await;
        for _ in 0..MAX_REPAIRS {
            let Some(repairs) = result.as_ref().err().and_then(|error| self.next_repairs(plan, entry, upstream, error))
            else {
                break;
            };
            match Box::pin(self.repaired_request(plan, entry, repairs)).await {
                Ok(repaired) if !repaired.is_same_as(upstream) && !repaired.is_prewarm => *upstream = repaired,
                _ => break,
            }
            self.retries.allowance.grant_attempts(1);
            result = Box::pin(self.try_tiers(upstream, limits, fallbacks, reporter)).await;
            // What one conversation's history needed says nothing about other conversations.
            let is_about_target = upstream.api != self.api
                || upstream.target.is_adapted_for_cloud
                || !self.is_like_first(plan.route, entry);
            if result.is_ok() && is_about_target && !upstream.repairs.drops_reasoning {
                let now = self.engine.clock.now();
                self.engine.quirks.note_repairs(self.repairs_key(entry), upstream.repairs.clone(), now);
            }
        }
        result
    }

    fn next_repairs(
        &self,
        plan: &RoutePlan,
        entry: &RouteTarget,
        upstream: &UpstreamRequest,
        error: &TargetError,
    ) -> Option<Repairs> {
        if error.class == Class::NotFound
            && upstream.target.provider.full_id(&upstream.target.model).is_some()
            && upstream.target.is_adapted_for_cloud
        {
            return Some(Repairs { uses_full_id: true, ..upstream.repairs.clone() });
        }
        let rejection = Rejection {
            headers: &upstream.target.headers,
            api: upstream.api,
            request: &upstream.body,
            error: error.rejection.as_deref().filter(|_| !plan.route.strict)?,
            is_not_found: error.class == Class::NotFound,
            rules: self.rules_for(entry, &upstream.repairs),
            was_translated: upstream.translator.is_some(),
            is_as_intended: upstream.is_as_intended,
        };
        // With no other target, rejected reasoning is the caller's own doing.
        let may_drop_reasoning = rejection.was_translated || (plan.route.drop_reasoning && plan.ranked.len() > 1);
        let repairs = upstream.repairs.after(&rejection)?;
        let is_about_reasoning = repairs.drops_reasoning || (upstream.is_as_intended && !repairs.omitted.is_empty());
        (may_drop_reasoning || !is_about_reasoning).then_some(repairs)
    }
}
