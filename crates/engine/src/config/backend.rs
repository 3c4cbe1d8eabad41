//! The settings of a library backend: which provider it calls, and with which API key.

use http::HeaderMap;
use tidegate_wire::{Api, Dialect, Translation};

use super::environment::{self, Variables};
use super::{BaseUrl, Key, Kind, Provider, Settings};

/// The default output cap for calls to Anthropic, which requires one.
const DEFAULT_MAX_TOKENS: u64 = 8192;

/// The provider and model, or the route, that a backend calls.
#[derive(Clone)]
pub struct BackendTarget {
    /// `None` for a route.
    vendor: Option<Kind>,
    pub model: String,
    base: Option<BaseUrl>,
    /// The program gave no base URL, so the API key from the environment may be sent to the environment's URL.
    base_from_environment: bool,
    key: Option<String>,
    env_keys: Vec<(Kind, String)>,
}

/// The name of the invalid field, and the error message.
type FieldError = (&'static str, String);

impl BackendTarget {
    /// `vendor` is `Openai`, `Anthropic` or `Gemini`, or `None` if `model` names a route.
    pub fn new(
        vendor: Option<Kind>,
        model: &str,
        base_url: Option<&str>,
        key: Option<&str>,
        variables: Variables,
    ) -> Result<BackendTarget, FieldError> {
        // Reject an empty API key: treating it as unset would use another key, and bill another account.
        if key.is_some_and(|key| key.trim().is_empty()) {
            return Err(("api_key", "must not be empty; leave it out for a server that needs none".into()));
        }
        let explicit_base =
            base_url.map(str::parse::<BaseUrl>).transpose().map_err(|error| ("base_url", error.to_string()))?;
        let base = match (vendor, explicit_base) {
            (None, Some(_)) => return Err(("base_url", "a route's addresses are in the configuration".into())),
            (Some(vendor), None) => {
                environment::base_url(vendor, variables).map_err(|error| (error.0, error.1.to_string()))?
            }
            (Some(Kind::Openai), Some(base)) if !base.path().is_empty() => Some(base.as_openai_base()),
            (_, base) => base,
        };
        let vendors = [Kind::Openai, Kind::Anthropic, Kind::Gemini].into_iter();
        let needed = vendors.filter(|kind| vendor.is_none_or(|vendor| vendor == *kind));
        Ok(BackendTarget {
            vendor,
            model: model.to_owned(),
            base,
            base_from_environment: base_url.is_none(),
            key: key.map(str::to_owned),
            env_keys: needed.filter_map(|kind| Some((kind, environment::key(kind, variables)?))).collect(),
        })
    }

    /// Returns the configured provider at the backend's address, so that its limits apply. If there is none, creates a
    /// provider with default settings.
    fn provider(&self, vendor: Kind, settings: &Settings) -> Result<Provider, FieldError> {
        let base = self.base.clone().or_else(|| vendor.default_url()).ok_or(("base_url", "it is missing".into()))?;
        let has_same_address = |provider: &&Provider| {
            provider.kind.dialect() == vendor.dialect()
                && provider.location.is_none()
                && (provider.base.origin(), provider.base.path()) == (base.origin(), base.path())
        };
        let has_other_key = |provider: &&Provider| {
            let backend_key = self.key.as_deref().and_then(|key| Key::new(provider.kind, "", key.trim()));
            matches!((&provider.key, backend_key), (Some(configured), Some(own)) if configured.header() != own.header())
        };
        let configured = settings.providers.iter().filter(has_same_address).min_by_key(has_other_key);
        let kind = if vendor == Kind::Openai { Kind::at(&base) } else { vendor };
        Ok(configured.cloned().unwrap_or_else(|| Provider::implied(kind.name(), kind, base)))
    }

    /// Restricts `settings` to the backend's provider, unless the backend calls a route. Returns the headers that carry
    /// its API key, and how to translate its chat requests to the provider's API.
    pub fn narrow(&self, settings: &mut Settings) -> Result<(HeaderMap, Translation<'static>), FieldError> {
        let (index, model) = match self.vendor {
            Some(vendor) => {
                (settings.providers, settings.sole_provider) = (vec![self.provider(vendor, settings)?], true);
                settings.routes.clear();
                settings.closed_routes.clear();
                (0, self.model.clone())
            }
            None => self.first_target(settings)?,
        };
        let translation = settings.translation_for(&settings.providers[index], &model, Api::Chat);
        let key = self.key_for(&settings.providers[index])?;
        // An API key from the program overrides the configured one.
        if let Some((configured, backend_key)) = settings.providers[index].key.as_mut().zip(key.clone())
            && configured.header() != backend_key.header()
        {
            *configured = backend_key;
        }
        let key_to_send = key.or_else(|| settings.providers[index].key.clone());
        Ok((key_to_send.and_then(|key| key.header()).into_iter().collect(), translation))
    }

    fn first_target(&self, settings: &Settings) -> Result<(usize, String), FieldError> {
        let in_route =
            settings.named_route(&self.model).map(|route| (route.targets[0].provider, route.targets[0].model.clone()));
        let named = || settings.split_provider(&self.model).map(|(index, model)| (index, model.to_owned()));
        in_route.or_else(named).ok_or_else(|| match settings.routes.keys().cloned().collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => ("route", "there are no routes; configure a file that has them first".into()),
            names => ("route", format!("no route has this name; there are: {names}")),
        })
    }

    /// The API key that was passed to the backend, or else the one in the environment. `None` if none was passed and
    /// the provider has a configured key or needs none.
    fn key_for(&self, provider: &Provider) -> Result<Option<Key>, FieldError> {
        let vendor = self.vendor.unwrap_or(provider.kind);
        let is_vendor_url = vendor.default_url().is_some_and(|url| url.origin() == provider.base.origin());
        let may_use_env_key = is_vendor_url || (self.base_from_environment && self.vendor.is_some());
        let env_key = self.env_keys.iter().find(|(kind, _)| *kind == vendor).map(|(_, key)| key);
        let secret = self.key.as_ref().or(env_key.filter(|_| may_use_env_key && provider.key.is_none()));
        match (secret, environment::key_names(vendor)) {
            (Some(secret), _) => match Key::new(provider.kind, "", secret.trim()) {
                None => Err(("api_key", "it holds a line break or control character".into())),
                key => Ok(key),
            },
            (None, [.., name]) if is_vendor_url && provider.key.is_none() => {
                Err(("api_key", format!("it is missing, and {name} is not set")))
            }
            (None, _) => Ok(None),
        }
    }
}

impl Settings {
    /// How to translate a request from the API `from` to the API of `provider`.
    pub(crate) fn translation_for(&self, provider: &Provider, model: &str, from: Api) -> Translation<'static> {
        Translation {
            from,
            to: match provider.dialect_for(model) {
                Dialect::OpenAi => Api::Chat,
                Dialect::Anthropic => Api::Messages,
                Dialect::Gemini => Api::Generate,
            },
            model: "",
            streamed: false,
            strict: true,
            drop_reasoning: false,
            default_max_tokens: DEFAULT_MAX_TOKENS,
            max_output: self.price_of(provider, model).max_output,
            rules: provider.rules_for(model),
        }
    }
}
