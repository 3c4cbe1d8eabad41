//! Tries each target of the routes once, for `tidegate check --live`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, stream};
use http::Request;
use http_body_util::BodyExt;
use jiff::civil::Date;
use serde_json::{Value, json};
use tidegate_policy::{Priority, Profile, RetryPolicy};
use tidegate_wire::{ANTHROPIC_VERSION, Dialect, Endpoint, Operation};

use crate::Engine;
use crate::config::{Kind, Route, Settings, environment};
use crate::keys::LocalCaller;

const MAX_CONCURRENT_CHECKS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(60);
/// The least that every API accepts.
const OUTPUT_CAP: u64 = 16;
const ROUTE: &str = "check";

pub struct TargetCheck {
    /// `provider/model`.
    pub target: String,
    /// How long the answer took, or why there was none. `None` for a pattern, which names no model, unless its
    /// provider's sign-in fails.
    pub outcome: Option<Result<Duration, String>>,
    pub shutdown_date: Option<Date>,
}

impl Engine {
    /// Makes one small call to each target. These calls are billed and recorded like any other.
    pub async fn check_targets(&self) -> Vec<TargetCheck> {
        let targets = self.settings.routes.values().flat_map(|route| &route.targets);
        let distinct: BTreeSet<_> = targets.map(|target| (target.provider, &*target.model)).collect();
        let checks = distinct.into_iter().map(|(provider, model)| self.check_target(provider, model));
        stream::iter(checks).buffered(MAX_CONCURRENT_CHECKS).collect().await
    }

    async fn check_target(&self, index: usize, model: &str) -> TargetCheck {
        let provider = &self.settings.providers[index];
        let target = format!("{}/{model}", provider.id());
        if model.contains(['*', '{']) {
            let login = provider.login();
            let error = OptionFuture::from(login.map(|login| login.ready(TIMEOUT))).await.and_then(Result::err);
            let outcome = error.map(|error| Err(format!("a sign-in error: {}", error.cause)));
            return TargetCheck { target, outcome, shutdown_date: None };
        }
        let (engine, started) = (self.with_settings(self.settings_for_check(index, model)), self.clock.now());
        let answered = tokio::time::timeout(TIMEOUT, engine.call_once(provider.dialect_for(model), model)).await;
        let answered = answered.unwrap_or_else(|_| Err(format!("no answer within {TIMEOUT:?}")));
        let outcome = answered.map(|()| Duration::from_secs_f64(self.clock.now().since(started)));

        let has_list = provider.location.is_none() && provider.kind != Kind::Azure;
        let described = if has_list { engine.fetch_models(index, &format!("/{model}")).await } else { None };
        let announced = described
            .and_then(|json| json["shutdown_date"].as_str().or(json["retires_at"].as_str())?.get(..10)?.parse().ok());
        let shutdown_date = announced.or_else(|| self.settings.retirement(provider, model).map(|(day, _)| day));
        TargetCheck { target, outcome: Some(outcome), shutdown_date }
    }

    /// Settings with one route, which has only this target, and with no retries.
    fn settings_for_check(&self, index: usize, model: &str) -> Settings {
        let mut settings = Settings::clone(&self.settings);
        let mut route = Route::to_model(&settings.providers, index, model);
        route.targets.truncate(1);
        (settings.routes, settings.route_patterns) = ([(ROUTE.into(), route)].into(), Vec::new());
        settings.closed_routes.clear();
        let interactive = Profile::of(Priority::Interactive);
        let retry = RetryPolicy { max_retries: 0, ..interactive.retry };
        settings.profiles.insert(
            settings.default_profile.as_str().into(),
            Profile { retry, attempts_configured: true, ..interactive },
        );
        // A provider that relies on its callers' API keys is tried with the key that a program here would use.
        let provider = &mut settings.providers[index];
        if provider.key.is_none() && provider.needs_key() {
            provider.key = environment::vendor_key(provider.kind, &environment::variable);
        }
        settings
    }

    /// The call is in Anthropic's dialect, so that translation fits its options to any model.
    async fn call_once(self: &Arc<Self>, dialect: Dialect, model: &str) -> Result<(), String> {
        let (path, body) = match (model.contains("embed"), dialect) {
            (false, _) => {
                let messages = [json!({"role": "user", "content": "Say OK."})];
                ("/v1/messages".into(), json!({"model": ROUTE, "max_tokens": OUTPUT_CAP, "messages": messages}))
            }
            (true, Dialect::Gemini) => {
                (format!("/v1beta/models/{ROUTE}:embedContent"), json!({"content": {"parts": [{"text": "OK"}]}}))
            }
            (true, _) => ("/v1/embeddings".into(), json!({"model": ROUTE, "input": "OK"})),
        };
        let request = Request::post(path)
            .header("anthropic-version", ANTHROPIC_VERSION)
            .header("x-tidegate-agent", "tidegate-check");
        let request =
            request.extension(LocalCaller).body(Bytes::from(body.to_string())).map_err(|error| error.to_string())?;
        let Some(endpoint @ Endpoint { operation: Operation::Governed(api), .. }) =
            Endpoint::of(request.method(), request.uri(), request.headers())
        else {
            unreachable!("each of these paths is a model call");
        };
        let (head, body) = self.call(&endpoint, api, request).await.into_parts();
        let body = body.collect().await.map_err(|error| error.to_string())?.to_bytes();
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        match reply["error"]["message"].as_str() {
            None if head.status.is_success() => Ok(()),
            message => Err(format!("{}: {}", head.status.as_u16(), message.unwrap_or("no message"))),
        }
    }
}
