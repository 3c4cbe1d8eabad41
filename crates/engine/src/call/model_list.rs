//! The list of models: the routes, and the providers' own models, as far as the caller can use them.

use std::borrow::Cow;
use std::collections::HashSet;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join, join_all};
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Request};
use http_body_util::{BodyExt, Limited};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tidegate_policy::Class;
use tidegate_wire::{ANTHROPIC_VERSION, Dialect, Endpoint};

use super::attempt_error::{AttemptError, SdkAdvice};
use crate::caller::Caller;
use crate::config::{Kind, Provider, Route, key_indexes};
use crate::route::{Target, label};
use crate::{Engine, Payload, Reply};

const TIMEOUT_SECS: f64 = 5.0;
const MAX_LIST_BYTES: usize = 16 << 20;
/// Words in the names of models that do not chat, so that no call to them can be translated.
const NOT_CHAT: [&str; 12] = [
    "embed",
    "tts",
    "whisper",
    "transcribe",
    "audio",
    "realtime",
    "image",
    "dall-e",
    "sora",
    "veo",
    "moderation",
    "aqa",
];

fn list_field(dialect: Dialect) -> &'static str {
    if dialect == Dialect::Gemini { "models" } else { "data" }
}

fn name_of(entry: &Value) -> Option<&str> {
    entry["id"].as_str().or_else(|| entry["name"].as_str()?.strip_prefix("models/"))
}

fn new_entry(dialect: Dialect, name: &str) -> Value {
    match dialect {
        Dialect::OpenAi => json!({"id": name, "object": "model", "created": 0, "owned_by": "tidegate"}),
        Dialect::Anthropic => json!({
            "id": name, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
        }),
        Dialect::Gemini => json!({
            "name": format!("models/{name}"), "displayName": name,
            "supportedGenerationMethods": ["generateContent", "countTokens"],
        }),
    }
}

fn json_reply(json: &Value) -> Reply {
    let mut reply = Reply::new(Payload::Whole(json.to_string().into()));
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

impl Engine {
    /// Answers a request for the list or for one model. `None` if the default provider's own answer will do.
    pub(super) async fn list_models(
        &self,
        endpoint: &Endpoint,
        head: &Parts,
        path: &str,
        caller: &Caller,
    ) -> Option<Reply> {
        let settings = &self.settings;
        let is_plain = settings.routes.is_empty()
            && settings.providers.iter().filter(|provider| provider.configured && provider.key_index == 0).count() <= 1
            && settings.providers.iter().all(|provider| provider.location.is_none())
            && !caller.grant.as_ref().is_some_and(|grant| grant.limits_models());
        if is_plain || endpoint.azure || endpoint.cloud.is_some() {
            return None;
        }
        let model = path.trim_end_matches('/').split_once("/models")?.1.strip_prefix('/');
        let model = model.map(|model| percent_decode_str(model).decode_utf8_lossy());
        let is_ours =
            |model: &str| settings.route_for(endpoint, model).is_some() || settings.split_provider(model).is_some();
        if model.as_deref().is_some_and(|model| !is_ours(model) || !self.may_use(endpoint, caller, model)) {
            return None;
        }

        // Azure's own list has models that are not deployed, and one of several API keys may be revoked.
        let lists_its_own = |home: &Target| {
            home.provider.location.is_none()
                && !(home.provider.kind == Kind::Azure && home.provider.configured)
                && key_indexes(&settings.providers, home.provider_index).len() == 1
        };
        let home = self.router.target(endpoint, head.clone(), None, caller.credential).ok();
        let home = home.filter(|home| lists_its_own(home) && caller.check(|grant| home.check_for(grant)).is_ok());
        let (home_index, uses_callers_key) = (
            home.as_ref().map(|home| home.provider_index),
            home.as_ref().is_some_and(|home| home.provider.key.is_none()),
        );
        let at_home = OptionFuture::from(home.map(|home| self.fetch_json(home)));
        if let Some(model) = model {
            let described = at_home.await.and_then(Result::ok).filter(Value::is_object);
            return Some(json_reply(&described.unwrap_or_else(|| new_entry(endpoint.dialect, &model))));
        }

        let is_later_page = ["after_id=", "before_id=", "pageToken="]
            .iter()
            .any(|name| head.uri.query().is_some_and(|query| query.contains(name)));
        let others = OptionFuture::from((!is_later_page).then(|| self.names_elsewhere(endpoint, home_index)));
        let (at_home, others) = join(at_home, others).await;
        let others = others.unwrap_or_default();
        let field = list_field(endpoint.dialect);
        let mut list = match at_home {
            // Codex asks for a list in a form of its own.
            Some(Ok(list)) if !list[field].is_array() => return Some(json_reply(&list)),
            Some(Ok(list)) => list,
            // Programs list the models to test their API key.
            Some(Err(error)) if others.is_empty() || (uses_callers_key && error.failure.class == Class::Auth) => {
                return Some(error.into_reply(endpoint.dialect, SdkAdvice::None));
            }
            _ => match endpoint.dialect {
                Dialect::OpenAi => json!({"object": "list"}),
                Dialect::Anthropic => json!({"has_more": false, "first_id": null, "last_id": null}),
                Dialect::Gemini => json!({}),
            },
        };
        let own: Vec<Value> = serde_json::from_value(list[field].take()).unwrap_or_default();
        let mut listed: HashSet<_> = own.iter().filter_map(name_of).map(str::to_owned).collect();
        let added = others
            .into_iter()
            .filter(|name| listed.insert(name.clone()))
            .map(|name| new_entry(endpoint.dialect, &name));
        let is_usable = |entry: &Value| name_of(entry).is_some_and(|name| self.may_use(endpoint, caller, name));
        list[field] = added.chain(own).filter(is_usable).collect();
        Some(json_reply(&list))
    }

    /// Whether the caller may ask for `model`, and some target of it would get an API key.
    fn may_use(&self, endpoint: &Endpoint, caller: &Caller, model: &str) -> bool {
        let settings = &self.settings;
        let direct = || {
            let (index, model) = settings.provider_for(endpoint, model).ok()?;
            Some(Cow::Owned(Route::to_model(&settings.providers, index, model)))
        };
        let Some(route) = settings.named_route(model).or_else(direct) else { return false };
        let is_reachable = |provider: &Provider, model: &str| {
            let gets_callers_key = caller.credential != 0 && Some(provider.kind.dialect()) == endpoint.vendor;
            (provider.key.is_some() || !provider.needs_key() || gets_callers_key)
                && caller.check(|grant| grant.check_target(&label(&provider.name, model))).is_ok()
        };
        caller.check(|grant| grant.check_route(model)).is_ok()
            && route.targets.iter().any(|target| is_reachable(&settings.providers[target.provider], &target.model))
    }

    /// The routes, and then the models of each provider but `home`, under the names that reach them.
    async fn names_elsewhere(&self, endpoint: &Endpoint, home: Option<usize>) -> Vec<String> {
        let settings = &self.settings;
        let providers = settings.providers.iter().enumerate();
        let others = providers
            .filter(|(index, provider)| provider.configured && provider.key_index == 0 && Some(*index) != home);
        let lists = join_all(others.map(async |(index, provider)| {
            let is_translated = provider.kind.dialect() != endpoint.dialect;
            let mut models = self.models_at(index).await;
            models.retain(|model| !is_translated || !NOT_CHAT.iter().any(|word| model.contains(word)));
            let name = |model: String| {
                let is_here = |(found, _): (usize, &str)| found == index;
                let in_route = |route: Cow<Route>| route.targets.iter().any(|target| target.provider == index);
                let direct = || settings.provider_for(endpoint, &model).is_ok_and(is_here);
                if settings.named_route(&model).map_or_else(direct, in_route) {
                    model
                } else {
                    format!("{}/{model}", provider.name)
                }
            };
            models.into_iter().map(name).collect::<Vec<_>>()
        }));
        let routes = settings.routes.keys().filter(|name| !name.contains('*')).cloned();
        routes.chain(lists.await.into_iter().flatten()).collect()
    }

    /// The clouds have no list of what an account can call, so only their configured deployments are known.
    async fn models_at(&self, index: usize) -> Vec<String> {
        let provider = &self.settings.providers[index];
        if provider.kind == Kind::Azure || provider.location.is_some() {
            return provider.deployments.keys().cloned().collect();
        }
        let dialect = provider.kind.dialect();
        let query = match dialect {
            Dialect::OpenAi => "",
            Dialect::Anthropic => "?limit=1000",
            Dialect::Gemini => "?pageSize=1000",
        };
        let mut list = Value::Null;
        for index in key_indexes(&self.settings.providers, index) {
            if let Some(found) = self.fetch_models(index, query).await {
                list = found;
                break;
            }
        }
        list[list_field(dialect)].as_array().into_iter().flatten().filter_map(name_of).map(str::to_owned).collect()
    }

    /// Gets what follows `/models` at a provider, with its own API key.
    pub(super) async fn fetch_models(&self, index: usize, rest: &str) -> Option<Value> {
        let provider = &self.settings.providers[index];
        let dialect = provider.kind.dialect();
        let mut request =
            Request::get(format!("/{}/models{rest}", if dialect == Dialect::Gemini { "v1beta" } else { "v1" }));
        if dialect == Dialect::Anthropic {
            request = request.header("anthropic-version", ANTHROPIC_VERSION);
        }
        let head = request.body(()).ok().filter(|_| provider.key.is_some() || !provider.needs_key())?.into_parts().0;
        self.fetch_json(self.router.target_at(index, "", &Endpoint::at(dialect), head, 0).ok()?).await.ok()
    }

    async fn fetch_json(&self, mut target: Target<'_>) -> Result<Value, AttemptError> {
        target.sign_in(f64::MAX).await.map_err(|refusal| AttemptError::broken(refusal.message))?;
        let reply = self.send_once(&target, Payload::Whole(Bytes::new()), TIMEOUT_SECS).await?;
        let body = Limited::new(reply.into_body(), MAX_LIST_BYTES).collect();
        let body = tokio::time::timeout_at(self.clock.instant(self.clock.now() + TIMEOUT_SECS), body).await;
        let json = body.ok().and_then(Result::ok).and_then(|body| serde_json::from_slice(&body.to_bytes()).ok());
        json.ok_or_else(|| AttemptError::broken("the provider's list of models could not be read".into()))
    }
}
