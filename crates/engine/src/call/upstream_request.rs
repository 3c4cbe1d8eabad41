//! Builds the request that a call sends to one target.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Request};
use tidegate_policy::{Class, FailureHistory};
use tidegate_wire::{
    ANTHROPIC_VERSION, Api, Dialect, Endpoint, ExactCounter, FlexField, Operation, Repairs, ResponseTranslator, Scan,
    betas,
};

use super::{Call, invalid};
use crate::Refusal;
use crate::carried::ReplyStores;
use crate::config::{Deadlines, Kind, ModelPrice, Provider, Route, RouteTarget};
use crate::credentials::{keep_only_protocol, strip_credentials};
use crate::route::Target;

/// Whether Tidegate adds `stream_options` to a chat request, so that the stream reports its usage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AskUsage {
    No,
    Yes,
    /// The provider seemed to reject `stream_options`, so the call is retried without it. Success confirms the guess.
    Withdrawn,
}

pub(super) struct UpstreamRequest<'a> {
    pub target: Target<'a>,
    /// The API in which the target is called. `body` and `scan` are in this API's format.
    pub api: Api,
    pub body: Bytes,
    pub scan: Scan,
    /// Translates replies into the caller's dialect. `None` if no translation is needed.
    pub translator: Option<ResponseTranslator>,
    /// The fields that were dropped from the request for this target.
    pub dropped: Vec<String>,
    /// The call only fills a prompt cache, which a translated call cannot do, so it is answered without being sent.
    pub is_prewarm: bool,
    /// The caller did not choose this target first, so a rejection may not be the caller's mistake.
    pub is_fallback: bool,
    /// The request is as the caller wrote it, for the model that the caller had in mind.
    pub is_as_intended: bool,
    /// How many of the request's first messages came from other targets.
    pub foreign_messages: usize,
    pub repairs: Repairs,
    /// `None` if no later turn needs anything from the reply.
    pub stores: Option<ReplyStores>,
    pub price: ModelPrice,
    pub ask_usage: AskUsage,
    pub deadlines: Deadlines,
    pub failures: FailureHistory,
    /// An earlier attempt of this call failed at this provider.
    pub has_failed: bool,
    /// Another call with the same body failed at this provider recently.
    pub was_known_to_fail: bool,
    /// An attempt was taken back from the server's queue. That is done only once.
    pub was_withdrawn: bool,
    /// The call has signed in again after a rejection. That is done only once.
    pub has_renewed_login: bool,
    /// Set while the call's profile has it ask for the flex tier.
    pub flex: Option<FlexField>,
}

impl UpstreamRequest<'_> {
    pub fn is_same_as(&self, other: &UpstreamRequest) -> bool {
        self.body == other.body
            && self.target.model == other.target.model
            && betas(&self.target.headers).eq(betas(&other.target.headers))
    }
}

fn path_of(api: Api, streamed: bool) -> &'static str {
    match api {
        Api::Chat => "/v1/chat/completions",
        Api::Completions => "/v1/completions",
        Api::Responses => "/v1/responses",
        Api::Embeddings => "/v1/embeddings",
        Api::Decisions => "/v1/decisions",
        Api::Messages | Api::Converse => "/v1/messages",
        Api::Interactions => "/v1beta/interactions",
        Api::GeminiDecisions => "/v1beta/decisions",
        Api::Generate if streamed => "/v1beta/models/_:streamGenerateContent?alt=sse",
        Api::Generate | Api::GeminiEmbeddings => "/v1beta/models/_:generateContent",
    }
}

impl<'a> Call<'a> {
    /// Builds the request for a call that names no route.
    pub(super) async fn direct_request(&self, head: Parts) -> Result<UpstreamRequest<'a>, Refusal> {
        let target =
            self.engine.router.target(self.endpoint, head, self.scan.model.as_deref(), self.caller.credential)?;
        self.build_request(target, self.api, self.body.clone(), self.scan.clone()).await
    }

    pub(super) async fn build_request(
        &self,
        mut target: Target<'a>,
        api: Api,
        body: Bytes,
        mut scan: Scan,
    ) -> Result<UpstreamRequest<'a>, Refusal> {
        target.narrow_to(scan.demand.tier);
        self.caller.check(|grant| target.check_for(grant).and(grant.check_fallbacks(&scan)))?;
        target.headers.remove(CONTENT_LENGTH);
        target.headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        scan.demand.streamed = self.scan.demand.streamed;
        scan.demand.settled_output_weight = target.provider.settled_output_weight(&target.model);
        if target.provider.exact_tokens {
            let (counter, body) = (ExactCounter::for_model(target.provider.model_of(&target.model)), body.clone());
            let counted = tokio::task::spawn_blocking(move || counter.count(api, &body)).await;
            scan.demand.input = counted.map_err(invalid)?.map_err(invalid)?;
        }
        let asks_for_usage = matches!(api, Api::Chat | Api::Completions)
            && scan.demand.streamed
            && !scan.wants_usage
            && target.provider.kind.needs_stream_usage_option()
            && !self.engine.quirks.rejects_stream_options(&target);
        let ask_usage = if asks_for_usage { AskUsage::Yes } else { AskUsage::No };
        let price = self.engine.settings.price_of(target.provider, &target.model);
        self.engine.billing.check_price(&self.caller, &target.label, &price)?;
        Ok(UpstreamRequest {
            deadlines: self.caller.deadlines(&self.engine.settings, target.provider),
            target,
            api,
            body,
            scan,
            translator: None,
            dropped: Vec::new(),
            is_prewarm: false,
            is_fallback: false,
            is_as_intended: true,
            foreign_messages: 0,
            repairs: Repairs::default(),
            stores: None,
            price,
            ask_usage,
            failures: FailureHistory::default(),
            has_failed: false,
            was_known_to_fail: false,
            was_withdrawn: false,
            has_renewed_login: false,
            flex: None,
        })
    }

    /// The provider that the caller's API key and headers are meant for: the first one in the route whose vendor
    /// matches the caller's request.
    fn intended_provider(&self, route: &Route) -> Option<&'a Provider> {
        let mut targets = route.targets.iter().map(|entry| (&self.engine.settings.providers[entry.provider], entry));
        let is_intended = |(provider, entry): &(&Provider, &RouteTarget)| match &self.endpoint.cloud {
            Some(_) => provider.is_called_natively(self.endpoint),
            None => provider.location.is_none() && Some(provider.dialect_for(&entry.model)) == self.endpoint.vendor,
        };
        targets.find(is_intended).map(|(provider, _)| provider)
    }

    /// The API in which `entry` takes this call, unless its model needs another.
    pub(super) fn api_at(&self, head: &Parts, entry: &RouteTarget) -> Result<Api, Refusal> {
        let provider = &self.engine.settings.providers[entry.provider];
        let is_untranslatable_path = head.uri.path().ends_with("/compact")
            || (self.endpoint.streamed && !head.uri.query().is_some_and(|query| query.contains("alt=sse")));
        // Gemini also serves OpenAI-compatible paths, so the vendor and the dialect can differ.
        let is_same_vendor = self.endpoint.vendor == Some(provider.kind.dialect()) && provider.location.is_none();
        let uses_compatible_path = is_same_vendor && self.endpoint.dialect != provider.kind.dialect();
        let is_native = provider.is_called_natively(self.endpoint);
        if head.headers.contains_key("x-amzn-bedrock-guardrailidentifier") && !is_native {
            return Err(invalid("only Bedrock, called through its own API, can apply the request's guardrail"));
        }
        let api =
            if uses_compatible_path { Some(self.api) } else { provider.api_for(&entry.model, self.api, is_native) };
        let api = api.filter(|api| *api == self.api || !is_untranslatable_path);
        api.ok_or_else(|| {
            invalid(format!("this operation has no counterpart at a `{}` provider", provider.kind.name()))
        })
    }

    /// Resolves a route's target to its address for `api`. `Err` says why the call cannot go there.
    pub(super) fn route_target(
        &self,
        head: &Parts,
        route: &Route,
        entry: &RouteTarget,
        api: Api,
    ) -> Result<Target<'a>, Refusal> {
        let provider = &self.engine.settings.providers[entry.provider];
        let is_same_vendor = self.endpoint.vendor == Some(provider.dialect_for(&entry.model));
        let (mut head, mut endpoint) = (head.clone(), self.endpoint.clone());
        if api != self.api || !is_same_vendor || (endpoint.azure && provider.kind != Kind::Azure) {
            // The caller's path does not apply here. Keep only the API key, user agent and trace headers.
            let mut new_head =
                Request::post(path_of(api, self.scan.demand.streamed)).body(()).map_err(invalid)?.into_parts().0;
            let kept = head.headers.iter().filter(|(name, _)| {
                matches!(name.as_str(), "authorization" | "user-agent" | "traceparent" | "tracestate")
            });
            new_head.headers.extend(kept.map(|(name, value)| (name.clone(), value.clone())));
            if api == Api::Messages {
                new_head.headers.insert("anthropic-version", HeaderValue::from_static(ANTHROPIC_VERSION));
            }
            endpoint = Endpoint::of(&new_head.method, &new_head.uri, &new_head.headers)
                .ok_or_else(|| invalid("no such operation"))?;
            // Converse has no path of its own.
            endpoint.operation = Operation::Governed(api);
            head = new_head;
        }
        let mut credential = self.caller.credential;
        let intended_provider = self.intended_provider(route).filter(|intended| intended.is_same_service(provider));
        if intended_provider.is_none() {
            keep_only_protocol(&mut head);
        }
        if intended_provider.is_none_or(|intended| intended.key.is_some()) {
            if provider.key.is_none() && provider.needs_key() {
                let message = "it has no key of its own, and the caller's is for another vendor";
                return Err(Refusal::new(Class::Auth, message));
            }
            strip_credentials(&mut head);
            credential = 0;
        }
        let mut target = self.engine.router.target_at(entry.provider, &entry.model, &endpoint, head, credential)?;
        target.renamed = endpoint.model.is_none()
            || self.scan.model.is_some() && api == self.api && api.dialect() == Dialect::OpenAi;
        Ok(target)
    }
}
