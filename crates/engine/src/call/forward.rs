//! Requests that spend no model's quota: models, files, batches, token counts and WebSockets.

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, UPGRADE};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body::Body;
use tidegate_wire::{Api, Edits, Endpoint, classify};
use tokio::time::timeout_at;

use super::attempt::read_all;
use super::caller::Caller;
use super::setback::{SdkAdvice, Setback};
use super::tries::Tries;
use super::{scan_body, stamp};
use crate::route::{Target, strip_hop_headers};
use crate::{Engine, Payload, Refusal, Reply};

/// Seconds allowed for a request whose body streams through. Uploads can be gigabytes.
const UPLOAD_PATIENCE: f64 = 3600.0;

enum Upload {
    /// Safe to send again.
    Repeatable(Bytes),
    Once(Option<Payload>),
}

impl Engine {
    /// Passes a request through. Only one that changes nothing is ever sent twice.
    pub async fn forward(&self, endpoint: &Endpoint, request: Request<Payload>) -> Reply {
        let forwarded = async {
            let (head, body) = request.into_parts();
            let caller = Caller::identify(&self.settings, &head)?;
            let repeatable = head.method.is_safe() && body.is_end_stream();
            let upgrade =
                head.headers.get(UPGRADE).filter(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket")).cloned();
            let lists_models = repeatable && upgrade.is_none() && is_about_models(head.uri.path());
            let mut target = self.target(endpoint, head, None, caller.credential)?;
            caller.check(|grant| match lists_models || grant.passthrough {
                true => target.check_for(grant),
                false => {
                    Err(grant.forbid("use this path, since no budget or guard covers it; that needs `--passthrough`"))
                }
            })?;
            target.headers.extend(upgrade.into_iter().flat_map(upgrade_headers));
            let upload = if repeatable { Upload::Repeatable(Bytes::new()) } else { Upload::Once(Some(body)) };
            Ok(self.pass(endpoint, caller, &target, upload).await)
        };
        forwarded.await.unwrap_or_else(|refusal: Refusal| self.refuse(&refusal, endpoint.dialect))
    }

    /// Has the provider count the tokens of a request to `api`.
    pub async fn count(&self, endpoint: &Endpoint, api: Api, request: Request<Bytes>) -> Reply {
        let counted = async {
            let (head, body) = request.into_parts();
            let caller = Caller::identify(&self.settings, &head)?;
            let scan = scan_body(api, &body).await?;
            let model = endpoint.model_in(&head.uri).or(scan.model.as_deref()).unwrap_or_default();
            caller.check(|grant| grant.check_route(model))?;
            let mut target = self.target(endpoint, head, scan.model.as_deref(), caller.credential)?;
            caller.check(|grant| target.check_for(grant))?;
            target.headers.remove(CONTENT_LENGTH);
            let edits = Edits { model: target.renamed.then_some(target.model.as_str()), include_usage: false };
            Ok(self.pass(endpoint, caller, &target, Upload::Repeatable(edits.apply(&body, &scan))).await)
        };
        counted.await.unwrap_or_else(|refusal: Refusal| self.refuse(&refusal, endpoint.dialect))
    }

    async fn pass(&self, endpoint: &Endpoint, caller: Caller, target: &Target<'_>, mut upload: Upload) -> Reply {
        let mut tries = Tries::new(caller.allowance, caller.profile.retry);
        let patience = caller.deadlines(&self.settings, target.provider).reply;
        let mut reply = loop {
            tries.allowance.attempts += 1;
            let (body, patience) = match &mut upload {
                Upload::Repeatable(bytes) => (Payload::Whole(bytes.clone()), patience),
                Upload::Once(body) => {
                    (body.take().unwrap_or(Payload::Whole(Bytes::new())), patience.max(UPLOAD_PATIENCE))
                }
            };
            let sending = timeout_at(self.clock.instant(self.clock.now() + patience), self.pass_once(target, body));
            let setback = match sending.await {
                Ok(Ok(reply)) => break reply,
                Ok(Err(setback)) => setback,
                Err(_) => Setback::timed_out("no reply within", patience),
            };
            if matches!(upload, Upload::Once(_)) {
                // We have not retried, so the caller's SDK is left to do as it would without us.
                break setback.into_reply(endpoint.dialect, SdkAdvice::None);
            }
            let delay = tries.delay(&setback.failure, tries.allowance.attempts, self.random());
            let worth_it = setback.can_succeed(true) && !caller.is_sdk_retry && tries.allowance.attempts_left() > 0;
            if !worth_it || !self.wait(&mut tries, delay, 0).await {
                let advice = if caller.profile.fixed_attempts { SdkAdvice::Stop } else { SdkAdvice::None };
                break setback.into_reply(endpoint.dialect, advice);
            }
        };
        stamp(reply.headers_mut(), &tries, &target.label);
        reply
    }

    async fn pass_once(&self, target: &Target<'_>, body: Payload) -> Result<Reply, Setback> {
        let (mut head, download) = target.origin.send(target.request(body), || ()).await?.into_parts();
        if head.status.is_client_error() || head.status.is_server_error() {
            let body = read_all(download).await?;
            let fault = classify(head.status, &head.headers, &body, self.clock.now());
            return Err(Setback::refused(fault, head, body, &target.secrets));
        }
        let upgrade = head.headers.get(UPGRADE).filter(|_| head.status == StatusCode::SWITCHING_PROTOCOLS).cloned();
        strip_hop_headers(&mut head.headers);
        target.secrets.redact_headers(&mut head.headers);
        head.headers.extend(upgrade.into_iter().flat_map(upgrade_headers));
        Ok(Response::from_parts(head, Payload::arriving(download)))
    }
}

/// The list of models, one model, or the check that Claude Code makes at its start.
fn is_about_models(path: &str) -> bool {
    let path = path.strip_prefix("/openai").unwrap_or(path);
    let segments: Vec<_> = path.split('/').skip(1).collect();
    matches!(segments[..], ["models"] | [_, "models"] | [_, "models", _] | ["api", "hello"])
}

fn upgrade_headers(protocol: HeaderValue) -> [(http::HeaderName, HeaderValue); 2] {
    [(UPGRADE, protocol), (CONNECTION, HeaderValue::from_static("upgrade"))]
}
