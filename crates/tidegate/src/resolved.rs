//! A backend's options combined with a hub's settings: the engine, headers and paths that the backend's calls use.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use http::header::USER_AGENT;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use tidegate_engine::Engine;
use tidegate_engine::config::{BackendTarget, Settings};
use tidegate_policy::RetryPolicy;
use tidegate_wire::{ANTHROPIC_VERSION, Api, Translation};

use crate::hub::HubState;
use crate::{Error, Hub};

#[derive(Default)]
pub(crate) struct BackendOptions {
    pub retry: Option<RetryPolicy>,
    pub max_wait: Option<Duration>,
    pub timeout: Option<Duration>,
    pub headers: HeaderMap,
    pub hub: Option<Hub>,
}

pub(crate) struct ResolvedBackend {
    pub hub_state: Weak<HubState>,
    settings: Settings,
    engine: OnceLock<Arc<Engine>>,
    headers: HeaderMap,
    /// The request paths: non-streaming, then streaming.
    paths: [Uri; 2],
    pub translation: Translation<'static>,
    pub model: String,
}

fn paths(api: Api, model: &str) -> Result<[Uri; 2], Error> {
    let is_path_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./:@".contains(&byte);
    let gemini_path = |action: &str| {
        let path = (model.bytes().all(is_path_safe) && !model.contains(".."))
            .then(|| format!("/v1beta/models/{model}:{action}").parse().ok());
        path.flatten().ok_or_else(|| {
            Error::invalid("model", "may hold only ASCII letters, digits, `-`, `_`, `.`, `/`, `:` and `@`")
        })
    };
    Ok(match api {
        Api::Generate => [gemini_path("generateContent")?, gemini_path("streamGenerateContent?alt=sse")?],
        Api::Messages => ["/v1/messages"; 2].map(Uri::from_static),
        _ => ["/v1/chat/completions"; 2].map(Uri::from_static),
    })
}

impl ResolvedBackend {
    pub fn new(hub_state: &Arc<HubState>, target: &BackendTarget, options: &BackendOptions) -> Result<Self, Error> {
        let mut settings = hub_state.settings().clone();
        let (mut headers, translation) =
            target.narrow(&mut settings).map_err(|(field, problem)| Error::invalid(field, problem))?;
        for (name, profile) in &mut settings.profiles {
            *profile = hub_state.profile(name, options.retry, options.max_wait)?;
        }
        for name in settings.profiles.keys().filter(|_| options.timeout.is_some()) {
            let timeouts = settings.profile_timeouts.entry(name.clone()).or_default();
            [timeouts.reply, timeouts.first_content, timeouts.silence] = [options.timeout; 3];
        }
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("tidegate/", env!("CARGO_PKG_VERSION"))));
        if translation.to == Api::Messages {
            headers.insert("anthropic-version", HeaderValue::from_static(ANTHROPIC_VERSION));
        }
        headers.extend(options.headers.clone());
        Ok(ResolvedBackend {
            hub_state: Arc::downgrade(hub_state),
            settings,
            engine: OnceLock::new(),
            headers,
            paths: paths(translation.to, &target.model)?,
            translation,
            model: target.model.clone(),
        })
    }

    /// The hub's engine, with this backend's settings.
    pub fn engine(&self, hub_engine: &Engine) -> &Arc<Engine> {
        self.engine.get_or_init(|| hub_engine.with_settings(self.settings.clone()))
    }

    pub fn max_body_bytes(&self) -> usize {
        self.settings.max_body_bytes
    }

    /// The method, path and headers of the HTTP request that a gateway would receive for this call.
    pub fn head(&self, scope_headers: impl Iterator<Item = (HeaderName, HeaderValue)>, streamed: bool) -> Parts {
        let mut head = http::Request::new(()).into_parts().0;
        head.method = Method::POST;
        head.uri = self.paths[usize::from(streamed)].clone();
        head.headers = self.headers.clone();
        head.headers.extend(scope_headers);
        head.extensions.insert(tidegate_engine::keys::LocalCaller);
        head
    }

    /// Whether both backends call the same model at the same address, and so share a quota.
    pub fn shares_quota_with(&self, other: &ResolvedBackend) -> bool {
        let address = |backend: &Self| backend.settings.providers.first().map(|provider| provider.base.to_string());
        std::ptr::eq(self, other) || (self.model == other.model && address(self) == address(other))
    }
}
