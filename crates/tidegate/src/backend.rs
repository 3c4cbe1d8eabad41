//! Backends: a model or route to call, with its retry and timeout settings.

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use http::header::USER_AGENT;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Uri};
use parking_lot::Mutex;
use tidegate_engine::Engine;
use tidegate_engine::config::environment::{self, Variables};
use tidegate_engine::config::{BackendTarget, Kind, Settings};
use tidegate_policy::RetryPolicy;
use tidegate_wire::{ANTHROPIC_VERSION, Api, Translation};

use crate::chat::Call;
use crate::hub::{FOREVER, HubState};
use crate::scope::checked_name;
use crate::{Chat, Error, Hub, Reply, Request, Scope, request};

/// The methods shared by all backends, such as [`OpenAIBackend`](crate::OpenAIBackend). Cloning it is cheap.
#[derive(Clone)]
pub struct Backend(Arc<Shared>);

struct Shared {
    target: BackendTarget,
    options: Options,
    /// The binding used by the latest call. It is rebuilt when the hub changes.
    bound: Mutex<Option<Arc<Bound>>>,
}

#[derive(Default)]
struct Options {
    retry: Option<RetryPolicy>,
    max_wait: Option<Duration>,
    timeout: Option<Duration>,
    headers: HeaderMap,
    hub: Option<Hub>,
}

/// A backend resolved against one hub's settings.
pub(crate) struct Bound {
    hub_state: Weak<HubState>,
    settings: Settings,
    engine: OnceLock<Arc<Engine>>,
    headers: HeaderMap,
    /// The request paths: non-streaming, then streaming.
    paths: [Uri; 2],
    pub plan: Translation<'static>,
    pub model: String,
}

/// Configures a backend.
pub struct BackendBuilder<B> {
    vendor: Option<Kind>,
    model: String,
    base_url: Option<String>,
    api_key: Option<String>,
    headers: Vec<(String, String)>,
    options: Options,
    wrap: fn(Backend) -> B,
}

impl<B> BackendBuilder<B> {
    #[doc(hidden)]
    pub fn new(vendor: Option<Kind>, model: &str, wrap: fn(Backend) -> B) -> BackendBuilder<B> {
        let (model, options) = (model.to_owned(), Options::default());
        BackendBuilder { vendor, model, base_url: None, api_key: None, headers: Vec::new(), options, wrap }
    }

    /// Sets the API key. Defaults to the configured provider's key, or the one in the vendor's environment variable.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        BackendBuilder { api_key: Some(key.into()), ..self }
    }

    /// Sends calls to another server. The API key in the vendor's environment variable is not sent to it.
    pub fn base_url(self, url: impl Into<String>) -> Self {
        BackendBuilder { base_url: Some(url.into()), ..self }
    }

    /// Overrides the profile's retry policy.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.options.retry = Some(policy);
        self
    }

    /// Limits how long a call waits for rate limits and between attempts. Overrides the profile's limit.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.options.max_wait = Some(wait);
        self
    }

    /// Limits how long one attempt waits for the provider's response, or for the next chunk of it.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout.min(FOREVER));
        self
    }

    /// Adds a header to every call.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Uses `hub` instead of the global hub.
    pub fn hub(mut self, hub: &Hub) -> Self {
        self.options.hub = Some(hub.clone());
        self
    }

    /// Validates the settings and builds the backend. Nothing is started or sent.
    pub fn build(self) -> Result<B, Error> {
        self.build_in(&environment::variable)
    }

    #[doc(hidden)]
    pub fn build_in(mut self, variables: Variables) -> Result<B, Error> {
        let model = checked_name(if self.vendor.is_some() { "model" } else { "route" }, &self.model)?;
        let model = model.strip_prefix("models/").filter(|_| self.vendor == Some(Kind::Gemini)).unwrap_or(&model);
        self.options.retry.as_ref().map(RetryPolicy::validate).transpose()?;
        if self.options.timeout.is_some_and(|timeout| timeout.is_zero()) {
            return Err(Error::invalid("timeout", "must be above zero"));
        }
        let headers = self.headers.iter().map(|(name, value)| request::header(name, value));
        self.options.headers = headers.collect::<Result<_, _>>().map_err(Error::InvalidInput)?;
        let target =
            BackendTarget::new(self.vendor, model, self.base_url.as_deref(), self.api_key.as_deref(), variables);
        let target = target.map_err(|(field, problem)| Error::invalid(field, problem))?;
        let backend = Backend(Arc::new(Shared { target, options: self.options, bound: Mutex::default() }));
        backend.bind()?;
        Ok((self.wrap)(backend))
    }
}

impl Backend {
    /// The name of the model or route.
    pub fn model(&self) -> &str {
        &self.0.target.model
    }

    /// Streams the answer as events. The call starts when the stream is first polled, in the [`Scope`] that was current
    /// when `chat` was called. Dropping the stream cancels the call.
    pub fn chat(&self, request: impl Into<Request>) -> Chat {
        Chat::new(self.prepare(request.into()))
    }

    /// Returns the complete answer. Dropping the future cancels the call.
    pub fn complete<R: Into<Request>>(&self, request: R) -> impl Future<Output = Result<Reply, Error>> + Send + use<R> {
        let request = request.into();
        let backend = self.clone();
        async move { backend.prepare(request)?.complete().await }
    }

    #[doc(hidden)]
    pub fn prepare(&self, request: Request) -> Result<Call, Error> {
        let (hub_state, bound) = self.bind()?;
        Call::new(hub_state, bound, Scope::current(), request)
    }

    pub(crate) fn bind(&self) -> Result<(Arc<HubState>, Arc<Bound>), Error> {
        let hub_state = self.0.options.hub.as_ref().map_or_else(|| Hub::global().state(), Hub::state);
        let mut latest = self.0.bound.lock();
        let bound = match &*latest {
            Some(bound) if bound.hub_state.as_ptr() == Arc::as_ptr(&hub_state) => bound,
            _ => latest.insert(Arc::new(Bound::new(&hub_state, &self.0.target, &self.0.options)?)),
        };
        Ok((hub_state, bound.clone()))
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Backend").field(&self.model()).finish()
    }
}

fn paths(api: Api, model: &str) -> Result<[Uri; 2], Error> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let gemini = |action: &str| {
        let path = model.bytes().all(is_plain).then(|| format!("/v1beta/models/{model}:{action}").parse().ok());
        path.flatten().ok_or_else(|| Error::invalid("model", "may hold only ASCII letters, digits, `-`, `_` and `.`"))
    };
    Ok(match api {
        Api::Generate => [gemini("generateContent")?, gemini("streamGenerateContent?alt=sse")?],
        Api::Messages => ["/v1/messages"; 2].map(Uri::from_static),
        _ => ["/v1/chat/completions"; 2].map(Uri::from_static),
    })
}

impl Bound {
    fn new(hub_state: &Arc<HubState>, target: &BackendTarget, options: &Options) -> Result<Bound, Error> {
        let mut settings = hub_state.settings().clone();
        let (mut headers, plan) =
            target.narrow(&mut settings).map_err(|(field, problem)| Error::invalid(field, problem))?;
        for (name, profile) in &mut settings.profiles {
            *profile = hub_state.profile(name, options.retry, options.max_wait)?;
        }
        for name in settings.profiles.keys().filter(|_| options.timeout.is_some()) {
            let timeouts = settings.profile_timeouts.entry(name.clone()).or_default();
            [timeouts.reply, timeouts.first_content, timeouts.silence] = [options.timeout; 3];
        }
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("tidegate/", env!("CARGO_PKG_VERSION"))));
        if plan.to == Api::Messages {
            headers.insert("anthropic-version", HeaderValue::from_static(ANTHROPIC_VERSION));
        }
        headers.extend(options.headers.clone());
        let (paths, model) = (paths(plan.to, &target.model)?, target.model.clone());
        Ok(Bound {
            hub_state: Arc::downgrade(hub_state),
            settings,
            engine: OnceLock::new(),
            headers,
            paths,
            plan,
            model,
        })
    }

    /// The hub's engine, with this backend's settings.
    pub fn engine(&self, shared: &Engine) -> &Arc<Engine> {
        self.engine.get_or_init(|| shared.with_settings(self.settings.clone()))
    }

    pub fn max_body_bytes(&self) -> usize {
        self.settings.max_body_bytes
    }

    /// The head of the HTTP request that a gateway would receive for this call.
    pub fn head(&self, scope: &Scope, streamed: bool) -> Parts {
        let mut head = http::Request::new(()).into_parts().0;
        (head.method, head.uri, head.headers) =
            (Method::POST, self.paths[usize::from(streamed)].clone(), self.headers.clone());
        head.headers.extend(scope.headers());
        head.extensions.insert(tidegate_engine::keys::LocalCaller);
        head
    }

    /// Whether both backends call the same model at the same address, and so share a quota.
    pub fn shares_quota_with(&self, other: &Bound) -> bool {
        let address = |bound: &Bound| bound.settings.providers.first().map(|provider| provider.base.to_string());
        std::ptr::eq(self, other) || (self.model == other.model && address(self) == address(other))
    }
}
