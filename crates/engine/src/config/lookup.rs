//! Finds the route or the provider that a model's name stands for.

use std::borrow::Cow;

use tidegate_policy::Class;
use tidegate_wire::cloud::CloudScope;
use tidegate_wire::{Dialect, Endpoint};

use super::{Kind, Provider, Route, Settings};
use crate::Refusal;

impl Settings {
    /// The provider that `model` names as `provider/model`, and the rest of the name.
    pub(crate) fn split_provider<'m>(&self, model: &'m str) -> Option<(usize, &'m str)> {
        let (name, rest) = model.split_once('/')?;
        Some((self.named_provider(name)?.0, rest))
    }

    /// The route with this name, or else the first pattern that matches it.
    pub(crate) fn named_route(&self, model: &str) -> Option<Cow<'_, Route>> {
        if let Some(route) = self.routes.get(model).filter(|_| !model.contains('*')) {
            return Some(Cow::Borrowed(route));
        }
        // A pattern such as `*` must not take the calls that choose their provider.
        let may_match = |pattern: &&String| pattern.contains('/') || self.split_provider(model).is_none();
        let mut patterns = self.route_patterns.iter().filter(|_| !model.is_empty()).filter(may_match);
        patterns.find_map(|pattern| self.routes.get(pattern)?.for_model(model)).map(Cow::Owned)
    }

    /// The route that a call takes. A call that names none gets one if it must be translated or adapted for its
    /// provider, or spread over several API keys.
    pub(crate) fn route_for(&self, endpoint: &Endpoint, model: &str) -> Option<Cow<'_, Route>> {
        self.named_route(model).or_else(|| {
            let (index, model) = self.provider_for(endpoint, model).ok().filter(|_| !self.sole_provider)?;
            let provider = &self.providers[index];
            let needs_route = provider.location.is_some()
                || endpoint.cloud.is_some()
                || endpoint.vendor.is_some_and(|vendor| vendor != provider.kind.dialect())
                || self.providers.get(index + 1).is_some_and(|next| next.key_index > 0);
            needs_route.then(|| Cow::Owned(Route::to_model(&self.providers, index, model)))
        })
    }

    /// The dialect of the vendor that a request is for.
    pub(crate) fn vendor_of(&self, endpoint: &Endpoint) -> Result<Dialect, Refusal> {
        let is_same_vendor = |one: &Provider, other: &Provider| {
            one.kind.dialect() == other.kind.dialect() || one.address() == other.address()
        };
        let sole_dialect = || {
            let is_sole = |first: &&Provider| self.providers.iter().all(|other| is_same_vendor(first, other));
            self.providers.first().filter(is_sole).map(|first| first.kind.dialect())
        };
        endpoint.vendor.or_else(sole_dialect).ok_or_else(|| {
            let message = "neither this path nor the request's headers say which vendor it is for, so it was sent to \
                           none; add the header `x-tidegate-vendor` with `openai`, `anthropic` or `gemini`";
            Refusal::new(Class::NotFound, message)
        })
    }

    /// The provider for a `model` that names no route, and the model's name there. Its dialect may not be the caller's.
    pub(crate) fn provider_for<'m>(&self, endpoint: &Endpoint, model: &'m str) -> Result<(usize, &'m str), Refusal> {
        if self.sole_provider {
            return Ok((0, model));
        }
        let dialect = self.vendor_of(endpoint)?;
        if let Some(named) = self.split_provider(model) {
            return Ok(named);
        }
        let first = |fits: &dyn Fn(&Provider) -> bool| self.providers.iter().position(fits);
        let found = match &endpoint.cloud {
            Some(scope) => self.provider_in(scope),
            None if endpoint.azure => first(&|provider| provider.kind == Kind::Azure)
                .or_else(|| first(&|provider| provider.configured && provider.kind == Kind::OpenaiCompatible)),
            None => {
                let default = first(&|provider| {
                    provider.kind.dialect() == dialect
                        && provider.location.is_none()
                        && (provider.configured || provider.kind != Kind::Azure)
                });
                let in_cloud =
                    || first(&|provider| provider.location.is_some() && provider.dialect_for(model) == dialect);
                self.owner_of(model, default.map(|index| &self.providers[index])).or(default).or_else(in_cloud)
            }
        };
        found.map(|index| (index, model)).ok_or_else(|| {
            let advice = "add one to the configuration";
            let message = match &endpoint.cloud {
                Some(scope) => format!("no provider is set up for {:?} calls; {advice}", scope.cloud),
                None => {
                    let what = if endpoint.azure { "Azure OpenAI" } else { dialect.name() };
                    format!("no provider is set up for {what} calls; {advice}, or pass --upstream")
                }
            };
            Refusal::new(Class::NotFound, message)
        })
    }

    /// The cloud's provider that best matches the region and the project that the caller names.
    fn provider_in(&self, scope: &CloudScope) -> Option<usize> {
        let in_cloud =
            self.providers.iter().enumerate().filter(|(_, provider)| provider.kind.cloud() == Some(scope.cloud));
        let distances = in_cloud.filter_map(|(index, provider)| {
            let location = provider.location.as_ref()?;
            Some((scope.region.as_ref() != Some(&location.region), scope.project != location.project, index))
        });
        distances.min().map(|(.., index)| index)
    }

    /// The configured provider that `model` belongs to, if the `default` one is known not to have it.
    pub(super) fn owner_of(&self, model: &str, default: Option<&Provider>) -> Option<usize> {
        // The caller's API key is for the default provider, so the owner needs its own.
        let is_owner = |provider: &Provider| provider.configured && provider.key.is_some() && provider.serves(model);
        let Some(default) = default else { return self.providers.iter().position(is_owner) };
        let may_have_any_model = matches!(default.kind, Kind::OpenaiCompatible | Kind::Openrouter | Kind::Ollama)
            || !(default.configured || default.base.is_default());
        if may_have_any_model || default.serves(model) {
            return None;
        }
        // A host of others' models may have any that speak its dialect.
        let is_elsewhere = |owner: &Provider| default.kind.makes_models() || owner.kind.dialect() != Dialect::OpenAi;
        self.providers.iter().position(|provider| is_owner(provider) && is_elsewhere(provider))
    }
}
