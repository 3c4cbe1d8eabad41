//! Finds the route or the provider that a model's name stands for.

use std::borrow::Cow;

use tidegate_policy::Class;
use tidegate_wire::cloud::CloudScope;
use tidegate_wire::{Dialect, Endpoint};

use super::routes::{captures, key_indexes};
use super::{Kind, Provider, Route, Settings};
use crate::Refusal;

impl Settings {
    /// The provider that `model` names as `provider/model`, and the rest of the name.
    pub(crate) fn split_provider<'m>(&self, model: &'m str) -> Option<(usize, &'m str)> {
        let (name, rest) = model.split_once('/')?;
        Some((self.named_provider(name)?.0, rest))
    }

    /// The name of the route for `model`: that name itself, or else the first pattern that matches it.
    fn route_name<'s>(&'s self, model: &'s str) -> Option<&'s str> {
        let is_exact = self.routes.contains_key(model) || self.closed_routes.iter().any(|name| name == model);
        if is_exact && !model.contains('*') {
            return Some(model);
        }
        // A pattern such as `*` must not take the calls that choose their provider.
        let may_match = |pattern: &&String| pattern.contains('/') || self.split_provider(model).is_none();
        let mut patterns = self.route_patterns.iter().filter(|_| !model.is_empty()).filter(may_match);
        patterns.find(|pattern| captures(pattern, model).is_some()).map(String::as_str)
    }

    pub(crate) fn named_route(&self, model: &str) -> Option<Cow<'_, Route>> {
        let route = self.routes.get(self.route_name(model)?)?;
        if route.name.contains('*') {
            route.for_model(model, &self.providers).map(Cow::Owned)
        } else {
            Some(Cow::Borrowed(route))
        }
    }

    /// Like `named_route`. But a program that was written for a cloud has chosen where its data goes, so a pattern that
    /// happens to match its model applies only if it starts at that cloud.
    pub(crate) fn route_named_by(&self, endpoint: &Endpoint, model: &str) -> Option<Cow<'_, Route>> {
        self.named_route(model).filter(|route| {
            let is_native = |provider: &Provider| provider.is_called_natively(endpoint);
            !route.name.contains('*')
                || is_native(&self.providers[route.targets[0].provider])
                || !self.providers.iter().any(is_native)
        })
    }

    /// The route that a call takes. A call that names none gets one if it must be translated or adapted for its
    /// provider, or spread over several API keys.
    pub(crate) fn route_for(&self, endpoint: &Endpoint, model: &str) -> Option<Cow<'_, Route>> {
        self.route_named_by(endpoint, model).or_else(|| {
            let (index, model) = self.provider_for(endpoint, model).ok().filter(|_| !self.sole_provider)?;
            let provider = &self.providers[index];
            let needs_route = provider.location.is_some()
                || endpoint.cloud.is_some()
                || endpoint.vendor.is_some_and(|vendor| vendor != provider.kind.dialect())
                || key_indexes(&self.providers, index).len() > 1;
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
        if !self.closed_routes.is_empty()
            && let Some(name) = self.route_name(model).filter(|name| !self.routes.contains_key(*name))
        {
            return Err(Refusal::new(
                Class::NotFound,
                format!("route `{name}` has no targets, so the call was sent nowhere"),
            ));
        }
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
                Some(scope) => {
                    let region = scope.region.as_ref().map_or_default(|region| format!(" in {region}"));
                    format!(
                        "no provider is set up for {:?} calls{region}; {advice}, or ask for `provider/model`",
                        scope.cloud
                    )
                }
                None => {
                    let what = if endpoint.azure { "Azure OpenAI" } else { dialect.name() };
                    format!("no provider is set up for {what} calls; {advice}, or pass --upstream")
                }
            };
            Refusal::new(Class::NotFound, message)
        })
    }

    /// The cloud's provider in the caller's region, and if possible in its project. Only a caller that names no
    /// particular region can be served from another.
    fn provider_in(&self, scope: &CloudScope) -> Option<usize> {
        let takes_any_region = scope.region.as_ref().is_none_or(|region| region == "global");
        let distances = self.providers.iter().enumerate().filter_map(|(index, provider)| {
            let location = provider.location.as_ref().filter(|_| provider.kind.cloud() == Some(scope.cloud))?;
            let is_elsewhere = scope.region.as_ref() != Some(&location.region);
            (takes_any_region || !is_elsewhere).then_some((is_elsewhere, scope.project != location.project, index))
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
