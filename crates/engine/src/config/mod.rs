//! The settings, resolved from a TOML file and the command line.

mod backend;
mod base_url;
mod clouds;
mod describe;
pub mod environment;
mod file;
mod guards;
mod key;
mod kind;
mod lookup;
mod models;
mod pools;
mod prices;
mod providers;
mod resolve;
mod route_problems;
mod routes;
mod secrets;
mod sources;
mod spend;
mod text;
mod timeouts;
mod units;
mod watched_files;
mod webhook;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use backend::BackendTarget;
pub use base_url::{BaseUrl, BaseUrlError};
pub(crate) use clouds::Location;
use http::{HeaderMap, HeaderValue};
pub use key::Key;
pub use kind::Kind;
pub use prices::{ModelPrice, PriceRule, UnknownModels};
pub(crate) use routes::key_indexes;
pub use routes::{CacheMode, CacheSettings, Embedding, Route, RouteTarget};
pub use sources::{SourceError, Sources};
pub use spend::BudgetRule;
pub use text::ConfigError;
pub(crate) use text::{parse_toml, read_text};
use tidegate_policy::{BreakerRules, ConfiguredLimits, GuardRules, Metering, Priority, Profile};
pub use tidegate_store::RedisAddress;
use tidegate_wire::Endpoint;
pub(crate) use timeouts::Deadlines;
pub use timeouts::Timeouts;
pub use units::{size_in, size_text};
pub use watched_files::WatchedFiles;
pub use webhook::Webhook;
use wildmatch::WildMatch;

use crate::login::Login;

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    /// The file of Tidegate keys.
    pub keys: Option<PathBuf>,
    /// The files of a certificate chain and of its private key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub data_dir: Option<PathBuf>,
    /// If set, shared state goes to Redis instead of the data directory.
    pub redis: Option<RedisAddress>,
    pub max_body_bytes: usize,
    pub max_queue_bytes: usize,
    /// The cap on all bodies in flight, including queued ones.
    pub max_body_memory_bytes: usize,
    /// The cap on stored answers to calls with an idempotency key. The cache has a separate cap of the same size.
    pub max_stored_answers_bytes: usize,
    pub timeouts: Timeouts,
    /// Timeouts by profile. A profile's timeout overrides a provider's, and a provider's overrides `timeouts`.
    pub profile_timeouts: BTreeMap<Arc<str>, Timeouts>,
    /// How long a caller may leave its reply unread while the connection's buffer is full.
    pub unread_timeout: Duration,
    /// In the order of the file. A call that names no provider goes to the first one of its dialect.
    pub providers: Vec<Provider>,
    /// Every call goes to the first provider, and a model name cannot select another.
    pub sole_provider: bool,
    pub profiles: BTreeMap<Arc<str>, Profile>,
    pub default_profile: String,
    pub default_agent: Option<String>,
    /// A task's reservation is released after this long without a call.
    pub reservation_idle: Duration,
    pub budgets: Vec<BudgetRule>,
    /// In the order of the file. The first match applies.
    pub prices: Vec<PriceRule>,
    pub unknown_models: UnknownModels,
    /// By name. A name with `*` is a pattern.
    pub routes: BTreeMap<String, Route>,
    /// The names that are patterns, in the order of the file.
    pub route_patterns: Vec<String>,
    /// The names and patterns of routes with no targets. Calls for them are refused.
    pub closed_routes: Vec<String>,
    pub cache: CacheSettings,
    pub breaker: BreakerRules,
    pub guards: GuardRules,
    pub webhook: Option<Webhook>,
    /// How long calls may queue at a per-minute limit before an alert is raised.
    pub saturated_after: Duration,
}

#[derive(Clone, Debug)]
pub struct Provider {
    pub name: String,
    /// Whether the provider comes from the file. Only then can a model name select it, as `provider/model`.
    pub configured: bool,
    /// One server handles every dialect (`--upstream`), so request paths are not rewritten to Azure's form.
    pub(crate) keeps_paths: bool,
    pub kind: Kind,
    pub base: BaseUrl,
    /// With `None`, the caller's own API key is passed through.
    pub key: Option<Key>,
    /// A provider with several API keys is listed once for each, under the same name. This counts them from zero.
    pub(crate) key_index: usize,
    /// Set for Bedrock and Vertex.
    pub(crate) location: Option<Location>,
    /// Added to each request. The values from the environment are marked sensitive.
    pub(crate) headers: HeaderMap,
    /// The configured weight of an output token, which overrides what is known about the model.
    pub(crate) output_weight: Option<u8>,
    /// How the provider counts a call's tokens against its rate limits.
    pub metering: Metering,
    pub exact_tokens: bool,
    pub limits: Vec<LimitGroup>,
    pub timeouts: Timeouts,
    /// The model behind each Azure deployment or Bedrock ARN.
    pub deployments: BTreeMap<String, String>,
}

/// Models that share one configured limit.
#[derive(Clone, Debug)]
pub struct LimitGroup {
    pub models: Vec<WildMatch>,
    pub limits: ConfiguredLimits,
    /// A hash of the provider's name and the model patterns.
    pub(crate) name_hash: u64,
}

impl LimitGroup {
    pub fn covers(&self, model: &str) -> bool {
        self.models.iter().any(|pattern| pattern.matches(model))
    }

    pub fn name(&self) -> String {
        self.models.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }
}

impl Provider {
    /// Whether this is a vendor's hosted service, which requires an API key.
    pub(crate) fn needs_key(&self) -> bool {
        self.kind == Kind::Azure || (self.base.is_default() && self.kind != Kind::Ollama)
    }

    /// The name, with the number of the API key after the first.
    pub(crate) fn id(&self) -> Cow<'_, str> {
        if self.key_index == 0 {
            Cow::Borrowed(&self.name)
        } else {
            format!("{}#{}", self.name, self.key_index + 1).into()
        }
    }

    /// Whether the caller uses this cloud's own API.
    pub(crate) fn is_called_natively(&self, endpoint: &Endpoint) -> bool {
        endpoint.cloud.as_ref().is_some_and(|scope| Some(scope.cloud) == self.kind.cloud())
    }

    pub(crate) fn login(&self) -> Option<&Login> {
        self.key.as_ref()?.login()
    }

    pub(crate) fn secret_headers(&self) -> impl Iterator<Item = &[u8]> {
        self.headers.values().filter(|value| value.is_sensitive()).map(HeaderValue::as_bytes)
    }

    /// Whether an API key for one of the two providers is also meant for the other.
    pub(crate) fn is_same_service(&self, other: &Provider) -> bool {
        let is_same_origin = self.base.origin() == other.base.origin() && self.kind.dialect() == other.kind.dialect();
        is_same_origin || (self.kind == other.kind && (self.kind == Kind::Azure || self.location.is_some()))
    }

    /// A provider that is not in the configuration file, with the defaults of its kind.
    fn implied(name: &str, kind: Kind, base: BaseUrl) -> Provider {
        Provider {
            name: name.to_owned(),
            configured: false,
            keeps_paths: false,
            kind,
            base,
            key: None,
            key_index: 0,
            location: None,
            headers: HeaderMap::new(),
            output_weight: None,
            metering: kind.metering(),
            exact_tokens: false,
            limits: Vec::new(),
            timeouts: Timeouts::default(),
            deployments: BTreeMap::new(),
        }
    }
}

impl Default for Settings {
    fn default() -> Settings {
        let secs = Duration::from_secs;
        Settings {
            listen: (Ipv4Addr::LOCALHOST, 8787).into(),
            keys: None,
            tls: None,
            data_dir: None,
            redis: None,
            max_body_bytes: 64 << 20,
            max_queue_bytes: 512 << 20,
            max_body_memory_bytes: 640 << 20,
            max_stored_answers_bytes: 128 << 20,
            timeouts: Timeouts::default(),
            profile_timeouts: BTreeMap::new(),
            unread_timeout: secs(300),
            providers: Vec::new(),
            sole_provider: false,
            default_profile: Priority::Standard.name().into(),
            default_agent: None,
            reservation_idle: secs(120),
            budgets: Vec::new(),
            prices: Vec::new(),
            unknown_models: UnknownModels::default(),
            routes: BTreeMap::new(),
            route_patterns: Vec::new(),
            closed_routes: Vec::new(),
            cache: CacheSettings::default(),
            breaker: BreakerRules::default(),
            guards: GuardRules::default(),
            webhook: None,
            saturated_after: secs(60),
            profiles: Priority::ALL.map(|priority| (priority.name().into(), Profile::of(priority))).into(),
        }
    }
}

impl Settings {
    /// The embedding model to load, if any route needs one.
    pub fn local_model(&self) -> Option<&str> {
        let needed = self.routes.values().any(|route| route.cache == Some(CacheMode::Semantic));
        if let (Embedding::Local(name), true) = (&self.cache.embedding, needed) { Some(name) } else { None }
    }

    /// Where the file of Tidegate keys is looked for. It may not exist.
    pub fn keys_file(&self) -> Option<PathBuf> {
        self.keys.clone().or_else(|| Some(self.data_dir.as_ref()?.join("keys.toml")))
    }

    pub(crate) fn named_provider(&self, name: &str) -> Option<(usize, &Provider)> {
        self.providers.iter().enumerate().find(|(_, provider)| provider.configured && provider.name == name)
    }

    /// Starts to sign in to the clouds, so that the first call need not wait.
    pub(crate) fn start_logins(&self) {
        self.providers.iter().filter_map(Provider::login).for_each(Login::start);
    }

    /// Keeps the credentials of the sign-ins that a reload has not changed.
    pub(crate) fn keep_logins_of(&mut self, old: &Settings) {
        for key in self.providers.iter_mut().filter_map(|provider| provider.key.as_mut()) {
            let is_same = |old: &&Key| {
                old.identity == key.identity
                    && old.login().zip(key.login()).is_some_and(|(old, new)| old.source == new.source)
            };
            if let Some(old) = old.providers.iter().filter_map(|provider| provider.key.as_ref()).find(is_same) {
                *key = old.clone();
            }
        }
    }

    pub(crate) fn timeouts_for(&self, provider: &Provider, profile: &str) -> Timeouts {
        self.profile_timeouts.get(profile).copied().unwrap_or_default().or(provider.timeouts).or(self.timeouts)
    }

    pub fn profile_names(&self) -> String {
        self.profiles.keys().cloned().collect::<Vec<_>>().join(", ")
    }

    /// Sends all calls to one server, whatever their dialect or configured provider.
    pub fn send_all_to(&mut self, upstream: &BaseUrl) {
        for provider in &mut self.providers {
            provider.base = upstream.clone();
        }
        for kind in [Kind::OpenaiCompatible, Kind::Azure, Kind::Anthropic, Kind::Gemini] {
            if !self.serves(kind) {
                let provider = Provider::implied("upstream", kind, upstream.clone());
                self.providers.push(Provider { keeps_paths: true, ..provider });
            }
        }
    }

    /// Sends calls in the dialect of `vendor` to `base`, unless the configuration file gives an address for them.
    pub fn send_dialect_to(&mut self, vendor: Kind, base: BaseUrl) {
        let has_default_url = |provider: &&mut Provider| provider.kind == vendor && provider.base.is_default();
        // A provider of another vendor with no API key of its own must not take these calls: it would be sent the
        // caller's key, which was meant for `base`.
        let may_take_calls = |provider: &Provider| {
            let is_other_vendor =
                ![vendor, Kind::at(&base), Kind::OpenaiCompatible, Kind::Ollama].contains(&provider.kind);
            provider.kind.has_same_api(vendor) && (provider.key.is_some() || !is_other_vendor || provider.base == base)
        };
        let has_provider =
            self.providers.iter().find(|provider| provider.kind.has_same_api(vendor)).is_some_and(may_take_calls);
        if let Some(provider) = self.providers.iter_mut().find(has_default_url) {
            provider.base = base;
        } else if !has_provider {
            let kind = if vendor == Kind::Openai { Kind::at(&base) } else { vendor };
            // Put this provider first in the list, or an Azure provider would receive these calls and their API keys.
            self.providers.insert(0, Provider::implied(vendor.name(), kind, base));
            self.routes.values_mut().flat_map(|route| &mut route.targets).for_each(|target| target.provider += 1);
        }
    }

    /// Adds the vendor's own API as the provider for each dialect that has none.
    pub fn add_vendors(&mut self) {
        for vendor in [Kind::Openai, Kind::Anthropic, Kind::Gemini] {
            if let Some(base) = vendor.default_url().filter(|_| !self.serves(vendor)) {
                self.providers.push(Provider::implied(vendor.name(), vendor, base));
            }
        }
    }

    /// Whether some provider already takes calls in the API of `kind`.
    fn serves(&self, kind: Kind) -> bool {
        // Azure also accepts plain OpenAI calls, but only if it is in the configuration file. Otherwise it would be
        // sent API keys that were meant for OpenAI.
        let accepts = |provider: &Provider| {
            provider.kind.has_same_api(kind)
                || (provider.configured && provider.kind == Kind::Azure && kind.dialect() == provider.kind.dialect())
        };
        self.providers.iter().any(accepts)
    }
}
