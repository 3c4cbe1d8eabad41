//! Token counts. A request that names a route gets an estimate if no target can count it.

use bytes::Bytes;
use futures_util::future::OptionFuture;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Limited};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tidegate_policy::Class;
use tidegate_wire::cloud::bedrock;
use tidegate_wire::{Api, Dialect, Edits, Endpoint, Scan, scan};

use super::attempt_error::{AttemptError, SdkAdvice};
use super::forward::Upload;
use super::process_body;
use crate::caller::Caller;
use crate::config::Kind;
use crate::reply::{ATTEMPTS, QUEUED_MS, SERVED_BY, TOKENS_ESTIMATED};
use crate::route::Target;
use crate::{Engine, Payload, Refusal, Reply};

/// Seconds that a route's target has to count, before the caller gets an estimate.
const ROUTE_TIMEOUT_SECS: f64 = 5.0;
const MAX_COUNT_BYTES: usize = 64 << 10;

/// Gemini's `countTokens` takes either the contents alone, or a whole request in this field.
#[derive(Deserialize)]
struct WrappedRequest<'a> {
    #[serde(borrow, rename = "generateContentRequest", alias = "generate_content_request")]
    request: &'a RawValue,
}

impl Engine {
    /// Counts the tokens of a request to `api`.
    pub async fn count(&self, endpoint: &Endpoint, api: Api, request: Request<Bytes>) -> Reply {
        let counted = async {
            let (head, body) = request.into_parts();
            let caller = Caller::identify(&self.settings, &head)?;
            let scan = self.scan_body(api, &body, &caller).await?;
            let model = endpoint.model_in(&head.uri).or(scan.model.as_deref()).unwrap_or_default();
            caller.check(|grant| grant.check_route(model))?;
            let Some(route) = self.settings.route_for(endpoint, model) else {
                let (target, body) = self.count_request(endpoint, head, &caller, &body, &scan).await?;
                return Ok(self.send_pass_through(endpoint, &caller, &target, Upload::Repeatable(body)).await.0);
            };
            let can_count = self.router.first_target_in(&route, endpoint.dialect).is_some_and(|target| {
                self.settings.providers[target.provider].api_for(&target.model, api) != Some(Api::Converse)
            });
            let request =
                OptionFuture::from(can_count.then(|| self.count_request(endpoint, head, &caller, &body, &scan)));
            let Some(Ok((target, edited))) = request.await else { return estimate(api, &body, 0).await };
            let mut reply = match self.send_once(&target, Payload::Whole(edited), ROUTE_TIMEOUT_SECS).await {
                Ok(reply) if target.provider.kind == Kind::Bedrock => match from_bedrock(reply).await {
                    Some(reply) => reply,
                    None => return estimate(api, &body, 1).await,
                },
                Ok(reply) => reply,
                Err(error) if is_callers_fault(&error, &target) => error.into_reply(endpoint.dialect, SdkAdvice::Stop),
                Err(_) => return estimate(api, &body, 1).await,
            };
            let served_by = HeaderValue::from_str(&target.label).ok().map(|label| (SERVED_BY, label));
            reply.headers_mut().extend([(ATTEMPTS, 1.into()), (QUEUED_MS, 0.into())].into_iter().chain(served_by));
            Ok(reply)
        };
        counted.await.unwrap_or_else(|refusal: Refusal| self.refuse(&refusal, endpoint.dialect))
    }

    async fn count_request(
        &self,
        endpoint: &Endpoint,
        head: Parts,
        caller: &Caller,
        body: &Bytes,
        scan: &Scan,
    ) -> Result<(Target<'_>, Bytes), Refusal> {
        let mut target = self.router.target(endpoint, head, scan.model.as_deref(), caller.credential)?;
        caller.check(|grant| target.check_for(grant))?;
        target.sign_in(f64::MAX).await?;
        target.headers.remove(CONTENT_LENGTH);
        let edits = Edits { model: target.renamed.then_some(target.model.as_str()), ..Edits::default() };
        let edited = edits.apply(body, scan);
        Ok((target, edited))
    }
}

/// Whether the call itself would fail in the same way, so that an estimate would only hide the error.
fn is_callers_fault(error: &AttemptError, target: &Target) -> bool {
    // A call drops another target's reasoning, but a count is sent as it is.
    let is_about_reasoning = || error.is_about_field(b"signature") || error.is_about_field(b"encrypted");
    match error.failure.class {
        // A call is adapted to what the cloud takes, and not every model there can count.
        _ if target.provider.location.is_some() => false,
        Class::InvalidRequest => matches!(error.status.as_u16(), 400 | 422) && !is_about_reasoning(),
        Class::Auth => target.provider.key.is_none() && target.secrets.any(),
        _ => false,
    }
}

async fn from_bedrock(reply: Reply) -> Option<Reply> {
    let (mut head, body) = reply.into_parts();
    head.headers.remove(CONTENT_LENGTH);
    let body = Limited::new(body, MAX_COUNT_BYTES).collect().await.ok()?.to_bytes();
    Some(Response::from_parts(head, Payload::Whole(bedrock::token_count(&body)?)))
}

async fn estimate(api: Api, body: &Bytes, attempts: u32) -> Result<Reply, Refusal> {
    let scanned = process_body(body, move |body| {
        scan(api, serde_json::from_slice(body).map_or(body, |WrappedRequest { request }| request.get().as_bytes()))
    });
    let tokens = scanned.await?.demand.input.total().ceil() as u64;
    let answer = match api.dialect() {
        Dialect::OpenAi => json!({"object": "response.input_tokens", "input_tokens": tokens}),
        Dialect::Anthropic => json!({"input_tokens": tokens}),
        Dialect::Gemini => json!({"totalTokens": tokens}),
    };
    let mut reply = Response::new(Payload::Whole(answer.to_string().into()));
    reply.headers_mut().extend([
        (CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (TOKENS_ESTIMATED, HeaderValue::from_static("true")),
        (ATTEMPTS, attempts.into()),
        (QUEUED_MS, 0.into()),
    ]);
    Ok(reply)
}
