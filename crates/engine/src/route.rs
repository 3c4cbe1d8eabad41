//! Chooses a request's provider, API key and rate-limit pool.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::Arc;

use http::header::{self, HeaderName};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, Uri};
use tidegate_policy::{Account, CircuitId, Class, ConfiguredLimits, PoolId, PoolSpec, Tier};
use tidegate_wire::{Dialect, Endpoint, Operation};

use crate::config::{Key, Kind, LimitGroup, Provider, Route, RouteTarget, Settings};
use crate::credentials::{CREDENTIALS, QUOTA_SELECTORS, Secrets, with_query};
use crate::hash::short_hash;
use crate::keys::Grant;
use crate::login::{Credentials, Login};
use crate::reply::invalid;
use crate::upstream::Origin;
use crate::{Payload, Refusal};

const MAX_MODEL_NAME_BYTES: usize = 512;

pub(crate) fn check_model_name(model: &str) -> Result<(), Refusal> {
    let is_short = model.len() <= MAX_MODEL_NAME_BYTES;
    if is_short { Ok(()) } else { Err(invalid(format!("the model's name is over {MAX_MODEL_NAME_BYTES} bytes"))) }
}

/// Whether a model's name can go in a path without changing which operation the path is for.
fn is_path_safe(model: &str) -> bool {
    !model.contains(['?', '#', '%', ';', '\\']) && !model.contains("..")
}

/// A request prepared for one provider, without its body.
pub(crate) struct Target<'a> {
    pub provider_index: usize,
    pub provider: &'a Provider,
    pub origin: &'a Arc<Origin>,
    /// The model as the provider knows it, or the Azure deployment.
    pub model: String,
    /// The body gives the model as `provider/model` or as a route, so it must be rewritten to `model`.
    pub renamed: bool,
    /// `provider/model`, safe to put in a header or a log.
    pub label: Arc<str>,
    /// The API key and model, by which the provider counts usage.
    pub account: Account,
    pub pool: PoolId,
    pub circuit: CircuitId,
    /// The configured limit that covers the model.
    group: Option<&'a LimitGroup>,
    pub tier: Tier,
    /// The breaker and the credential's hash in the standard tier.
    standard: (CircuitId, u64),
    pub secrets: Secrets,
    /// What the provider's sign-in gave for the latest attempt.
    pub credentials: Option<Arc<Credentials>>,
    pub operation: Operation,
    /// The caller wrote the request for another API than this cloud's own.
    pub is_adapted_for_cloud: bool,
    method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
}

/// Removes hop-by-hop headers and Tidegate's own.
pub(crate) fn strip_hop_headers(headers: &mut HeaderMap) {
    let is_hop = |name: &&HeaderName| {
        let standard = [header::CONNECTION, header::TRANSFER_ENCODING, header::TE, header::TRAILER, header::UPGRADE];
        let name_text = name.as_str();
        standard.contains(name)
            || matches!(name_text, "keep-alive" | "expect" | "alt-svc")
            || name_text.starts_with("proxy-")
            || name_text.starts_with("x-tidegate-")
    };
    for name in headers.keys().filter(is_hop).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

pub(crate) fn label(provider: &str, model: &str) -> Arc<str> {
    let mut label = String::with_capacity(provider.len() + 1 + model.len());
    label.extend([provider, "/"]);
    for byte in model.bytes() {
        if byte.is_ascii_graphic() {
            label.push(char::from(byte));
        } else {
            let _ = write!(label, "%{byte:02X}");
        }
    }
    label.into()
}

/// Replaces the credentials in `headers` with `key`. `uri` is the URI at the provider.
pub(crate) fn set_api_key(key: &Key, uri: &Uri, headers: &mut HeaderMap) {
    for name in &CREDENTIALS {
        headers.remove(name);
    }
    if let Some(Credentials::Headers(token)) = key.login().and_then(Login::current).as_deref() {
        headers.extend(token.clone());
    }
    let Some((name, value)) = key.header() else { return };
    // On its OpenAI-compatible paths, Gemini expects the API key as a bearer token.
    if name == "x-goog-api-key"
        && uri.path().contains("/openai/")
        && let Ok(mut bearer) = HeaderValue::from_bytes(&[b"Bearer ", value.as_bytes()].concat())
    {
        bearer.set_sensitive(true);
        headers.insert(header::AUTHORIZATION, bearer);
    } else {
        headers.insert(name, value);
    }
}

/// One version of the settings, with the connections to each of its providers.
pub(crate) struct Router {
    pub settings: Arc<Settings>,
    /// In the order of `settings.providers`.
    pub origins: Arc<[Arc<Origin>]>,
}

impl Router {
    pub(crate) fn first_target_in<'r>(&self, route: &'r Route, dialect: Dialect) -> Option<&'r RouteTarget> {
        route
            .targets
            .iter()
            .find(|target| self.settings.providers[target.provider].dialect_for(&target.model) == dialect)
    }

    /// The provider for a request that is not translated, and the model's name there.
    pub(crate) fn choose_provider<'m>(
        &self,
        endpoint: &Endpoint,
        model: &'m str,
    ) -> Result<(usize, Cow<'m, str>), Refusal> {
        let settings = &self.settings;
        if settings.sole_provider {
            return Ok((0, model.into()));
        }
        let dialect = settings.vendor_of(endpoint)?;
        // A request that cannot fall back, such as a token count, goes to the route's first target in its dialect.
        if let Some(target) =
            settings.route_named_by(endpoint, model).as_ref().and_then(|route| self.first_target_in(route, dialect))
        {
            return Ok((target.provider, target.model.clone().into()));
        }
        let (index, model) = settings.provider_for(endpoint, model)?;
        let provider = &settings.providers[index];
        if provider.dialect_for(model) != dialect && !provider.is_called_natively(endpoint) {
            let (name, spoken, requested) = (&provider.name, provider.dialect_for(model).name(), dialect.name());
            return Err(invalid(format!(
                "provider `{name}` speaks the {spoken} dialect, and this is a call in {requested}'s"
            )));
        }
        Ok((index, provider.id_of(model)))
    }

    pub(crate) fn target(
        &self,
        endpoint: &Endpoint,
        head: Parts,
        body_model: Option<&str>,
        credential: u64,
    ) -> Result<Target<'_>, Refusal> {
        let uri = head.uri.clone();
        let requested = endpoint.model_in(&uri).or(body_model).unwrap_or_default();
        check_model_name(requested)?;
        let (provider_index, model) = self.choose_provider(endpoint, requested)?;
        let target = self.target_at(provider_index, &model, endpoint, head, credential)?;
        Ok(Target { renamed: endpoint.model.is_none() && model != requested, ..target })
    }

    /// `credential` is a hash of the credentials in `head`.
    pub(crate) fn target_at(
        &self,
        provider_index: usize,
        model: &str,
        endpoint: &Endpoint,
        head: Parts,
        credential: u64,
    ) -> Result<Target<'_>, Refusal> {
        let Parts { method, uri, mut headers, extensions, .. } = head;
        let (provider, mut path) = (&self.settings.providers[provider_index], Cow::Borrowed(uri.path()));
        if let Some(span) = endpoint.model.clone().filter(|span| model != &uri.path()[span.clone()]) {
            if !is_path_safe(model) {
                return Err(invalid("the model's name is not valid in a path"));
            }
            path.to_mut().replace_range(span, model);
        }
        if !endpoint.missing_version.is_empty() {
            path.to_mut().insert_str(0, endpoint.missing_version);
        }
        // Azure's own paths start with `/openai`.
        if let Some(rest) = path.strip_prefix("/v1/").filter(|_| provider.kind == Kind::Azure && !provider.keeps_paths)
        {
            let is_versioned_by_date =
                rest.starts_with("deployments/") || uri.query().is_some_and(|query| query.contains("api-version=2"));
            path = [if is_versioned_by_date { "/openai/" } else { "/openai/v1/" }, rest].concat().into();
        }
        // A cloud's own path is made for each attempt, along with its body.
        let path = if provider.location.is_some() {
            path.into()
        } else {
            provider.base.join(&path, endpoint.dialect == Dialect::OpenAi)
        };
        let invalid_part = |what: &str| invalid(format!("the {what} is not valid in a request"));
        let upstream_uri = with_query(path, &uri, |name| provider.key.is_none() || name != "key")
            .ok_or_else(|| invalid_part("path"))?;

        strip_hop_headers(&mut headers);
        let host = HeaderValue::from_str(provider.base.authority()).map_err(|_| invalid_part("host"))?;
        headers.insert(header::HOST, host);
        // Ask for an uncompressed reply, so that usage and errors can be parsed.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Some(key) = &provider.key {
            match key.login() {
                // A token's headers are added later, so that they cannot change which quota the call counts against.
                Some(_) => CREDENTIALS.iter().for_each(|name| drop(headers.remove(name))),
                None => set_api_key(key, &upstream_uri, &mut headers),
            }
            if extensions.get::<Arc<Grant>>().is_some() {
                QUOTA_SELECTORS.iter().for_each(|name| drop(headers.remove(name)));
            }
        }
        for (name, value) in &provider.headers {
            // The caller's flags turn on features that its request uses, so the provider's are added to them.
            if name == tidegate_wire::BETA_HEADER {
                headers.append(name, value.clone());
            } else {
                headers.insert(name, value.clone());
            }
        }
        let secrets = Secrets::of(&headers, &upstream_uri).and(provider.secret_headers());
        if provider.needs_key() && secrets.has_tidegate_key() {
            let message = "this is a Tidegate key, and this gateway has none, so it was not sent to the provider";
            return Err(Refusal::new(Class::Auth, message));
        }
        let checks_issuer = match provider.kind {
            Kind::Azure => provider.configured,
            Kind::Vertex => false,
            _ => provider.needs_key(),
        };
        if checks_issuer && let Some(issuer) = secrets.issuers().find(|issuer| *issuer != provider.kind) {
            let (issuer, base) = (issuer.name(), &provider.base);
            let message = format!("this key looks like one from `{issuer}`, so it was not sent to {base}");
            return Err(Refusal::new(Class::Auth, message));
        }
        let key_hash = provider.key.as_ref().map_or(credential, |key| key.identity);
        let selectors = || QUOTA_SELECTORS.iter().filter_map(|name| headers.get(name)).map(HeaderValue::as_bytes);
        let credential = match provider.kind {
            // Ignore the credential: Azure's quota belongs to the deployment, and Entra tokens change every hour.
            Kind::Azure => 0,
            _ => selectors().fold(key_hash, |hash, selector| short_hash([&hash.to_le_bytes()[..], selector])),
        };
        let account = Account { credential, model: short_hash([model.as_bytes()]) };
        let group = provider.limits.iter().find(|group| group.covers(model));
        let pool = match group {
            Some(group) => provider.group_pool_id(group),
            None => provider.pool([account.credential, account.model]),
        };
        // Leave out the name of a provider that is not in the configuration file. The gateway and the library name it
        // differently, and they must share a breaker.
        let configured_name = if provider.configured { &*provider.name } else { "" };
        let circuit_parts = provider.address().into_iter().chain([configured_name.as_bytes(), model.as_bytes()]);
        let circuit = CircuitId(short_hash(circuit_parts.chain(selectors())));
        Ok(Target {
            pool,
            circuit,
            standard: (circuit, credential),
            credentials: None,
            operation: endpoint.operation,
            is_adapted_for_cloud: provider.location.is_some() && !provider.is_called_natively(endpoint),
            group,
            tier: Tier::Standard,
            provider_index,
            provider,
            origin: &self.origins[provider_index],
            renamed: false,
            label: label(&provider.name, model),
            account,
            model: model.to_owned(),
            secrets,
            method,
            uri: upstream_uri,
            headers,
        })
    }
}

impl Target<'_> {
    /// Gives a service tier, such as flex, its own counters, pauses and breaker. A configured limit spans all tiers.
    pub fn narrow_to(&mut self, tier: Tier) {
        if tier == self.tier {
            return;
        }
        let with_tier = |hash: u64| match tier {
            Tier::Standard => hash,
            _ => short_hash([&hash.to_le_bytes()[..], tier.name().as_bytes()]),
        };
        let (circuit, credential) = self.standard;
        (self.tier, self.circuit, self.account.credential) =
            (tier, CircuitId(with_tier(circuit.0)), with_tier(credential));
        if self.group.is_none() {
            self.pool = self.provider.pool([self.account.credential, self.account.model]);
        }
    }

    pub fn pool_spec(&self) -> PoolSpec {
        let mut name = self.label.to_string();
        if self.provider.key_index > 0 {
            let _ = write!(name, " (key {})", self.provider.key_index + 1);
        }
        if self.tier != Tier::Standard {
            let _ = write!(name, " ({})", self.tier.name());
        }
        let per_model_spec = || PoolSpec { name, limits: ConfiguredLimits::default(), preset: self.provider.metering };
        self.group.map_or_else(per_model_spec, |group| self.provider.group_pool_spec(group))
    }

    /// Sets the API key again, since it may have been replaced while the call waited.
    pub fn refresh_key(&mut self) {
        if let Some(key) = self.provider.key.as_ref().filter(|key| key.rotates()) {
            self.credentials = key.login().and_then(Login::current);
            set_api_key(key, &self.uri, &mut self.headers);
            let session_token = match self.credentials.as_deref() {
                Some(Credentials::Aws(keys)) => keys.session_token().map(str::as_bytes),
                _ => None,
            };
            self.secrets =
                Secrets::of(&self.headers, &self.uri).and(self.provider.secret_headers().chain(session_token));
        }
    }

    /// Checks that a caller with this Tidegate key may use the target, and that any API key it needs is there.
    pub fn check_for(&self, grant: &Grant) -> Result<(), Refusal> {
        if !self.secrets.any() && self.provider.key.is_none() && self.provider.needs_key() {
            let message = format!(
                "provider `{}` has no key of its own, and Tidegate's keys are never passed on; give it `api_key_env`",
                self.provider.name
            );
            return Err(Refusal::new(Class::Auth, message));
        }
        if let Some(model) = self.provider.deployments.get(&self.model) {
            grant.check_target(&label(&self.provider.name, model))?;
        }
        grant.check_target(&self.label)
    }

    pub fn request(&self, body: Payload) -> Request<Payload> {
        let mut request = Request::new(body);
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        request
    }
}
