//! Backends: a model or route to call, with its retry and timeout settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_engine::config::environment::{self, Variables};
use tidegate_engine::config::{BackendTarget, Kind};
use tidegate_policy::RetryPolicy;

use crate::chat::Call;
use crate::hub::{FOREVER, HubState};
use crate::resolved::{BackendOptions, ResolvedBackend};
use crate::scope::checked_name;
use crate::{Chat, Error, Hub, Reply, Request, Scope, request};

/// The methods shared by all backends, such as [`OpenAIBackend`](crate::OpenAIBackend). Cloning it is cheap.
///
/// ```
/// use tidegate::Message;
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// # let url = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/doctest_provider.rs"));
/// # let llm = tidegate::OpenAIBackend::builder("gpt-5.4-mini").base_url(url).api_key("sk-example").build()?;
/// let reply = llm.complete([Message::user("Hello")]).await?;
/// assert_eq!((reply.text.as_str(), reply.attempts), ("Hi", 1));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Backend(Arc<BackendInner>);

struct BackendInner {
    target: BackendTarget,
    options: BackendOptions,
    /// A cache of `target` and `options` combined with the hub's settings. It is rebuilt when the hub changes.
    resolved: Mutex<Option<Arc<ResolvedBackend>>>,
}

/// Configures a backend.
///
/// ```
/// let builder = tidegate::OpenAIBackend::builder("llama3").base_url("http://127.0.0.1:11434/v1");
/// let llm = builder.timeout(std::time::Duration::from_secs(30)).build()?;
/// assert_eq!(llm.model(), "llama3");
/// # anyhow::Ok(())
/// ```
pub struct BackendBuilder<B> {
    vendor: Option<Kind>,
    model: String,
    base_url: Option<String>,
    api_key: Option<String>,
    headers: Vec<(String, String)>,
    options: BackendOptions,
    wrap: fn(Backend) -> B,
}

impl<B> BackendBuilder<B> {
    #[doc(hidden)]
    pub fn new(vendor: Option<Kind>, model: &str, wrap: fn(Backend) -> B) -> BackendBuilder<B> {
        let (model, options) = (model.to_owned(), BackendOptions::default());
        BackendBuilder { vendor, model, base_url: None, api_key: None, headers: Vec::new(), options, wrap }
    }

    /// Sets the API key. Defaults to the configured provider's API key, or else the vendor's environment variable.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        BackendBuilder { api_key: Some(key.into()), ..self }
    }

    /// Sets the server to call. The API key in the vendor's environment variable is not sent to that server.
    pub fn base_url(self, url: impl Into<String>) -> Self {
        BackendBuilder { base_url: Some(url.into()), ..self }
    }

    /// Overrides the profile's retry policy.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.options.retry = Some(policy);
        self
    }

    /// Limits how long a call waits for rate limits and between attempts. Overrides the profile's `max_wait`.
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

    /// Like `build`, but reads environment variables through `variables`.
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
        let (base_url, api_key) = (self.base_url.as_deref(), self.api_key.as_deref());
        let target = BackendTarget::new(self.vendor, model, base_url, api_key, variables)
            .map_err(|(field, problem)| Error::invalid(field, problem))?;
        let backend = Backend(Arc::new(BackendInner { target, options: self.options, resolved: Mutex::default() }));
        backend.resolve()?;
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
        let (hub_state, resolved) = self.resolve()?;
        Call::new(hub_state, resolved, Scope::current(), request)
    }

    pub(crate) fn resolve(&self) -> Result<(Arc<HubState>, Arc<ResolvedBackend>), Error> {
        let hub_state = self.0.options.hub.as_ref().map_or_else(|| Hub::global().state(), Hub::state);
        let mut cached = self.0.resolved.lock();
        let resolved = match &*cached {
            Some(resolved) if resolved.hub_state.as_ptr() == Arc::as_ptr(&hub_state) => resolved,
            _ => cached.insert(Arc::new(ResolvedBackend::new(&hub_state, &self.0.target, &self.0.options)?)),
        };
        Ok((hub_state, resolved.clone()))
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Backend").field(&self.model()).finish()
    }
}
