//! Requests that are passed through and not queued: models, files, media, batches and WebSockets.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, SEC_WEBSOCKET_EXTENSIONS, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body::Body;
use tidegate_policy::Class;
use tidegate_wire::{Endpoint, Operation, Product, classify};
use tokio::time::timeout_at;

use super::attempt::read_all;
use super::attempt_error::{AttemptError, Delivery, SdkAdvice};
use super::retry_state::RetryState;
use super::{add_attempt_headers, agent_error};
use crate::caller::{Caller, CodingAgent};
use crate::config::Kind;
use crate::credentials::{keep_only_protocol, with_query};
use crate::reply::SERVED_BY;
use crate::route::{Target, strip_hop_headers};
use crate::{Engine, Event, Payload, Refusal, Reply};

/// Seconds allowed for a request whose body streams through. Uploads can be gigabytes.
const UPLOAD_TIMEOUT_SECS: f64 = 3600.0;
const LOOKUP_TIMEOUT_SECS: f64 = 10.0;

pub(super) enum Upload {
    /// Safe to send again.
    Repeatable(Bytes),
    /// May have side effects, so it is never retried.
    Once(Payload),
}

impl Engine {
    /// Forwards a request without queueing it. Only a request with no side effects is retried.
    pub async fn forward(self: &Arc<Self>, endpoint: &Endpoint, request: Request<Payload>) -> Reply {
        let coding_agent = CodingAgent::of(request.headers());
        let forwarded = async {
            let (head, body) = request.into_parts();
            let caller = Caller::identify(&self.settings, &head)?;
            let repeatable = head.method.is_safe() && body.is_end_stream();
            let is_delete = head.method == http::Method::DELETE;
            let opens_socket = endpoint.operation == Operation::Counted(Product::WebSocket);
            let path = [endpoint.missing_version, head.uri.path()].concat();
            let lists_models = repeatable && !opens_socket && is_about_models(&path);
            if lists_models && let Some(reply) = Box::pin(self.list_models(endpoint, &head, &path, &caller)).await {
                return Ok(reply);
            }
            let (job, results_origin) = (self.billing.job_named_by(&path, &caller), self.results_origin(&head));
            let may_be_elsewhere =
                (repeatable || is_delete) && job.is_none() && !opens_socket && is_stored_answer(&path);
            let original = may_be_elsewhere.then(|| head.clone());
            let own_job_provider = job.as_ref().and_then(|job| job.own_job_provider);
            // A job that was created through a route may be at a provider other than the default. The caller's API key
            // must not go there, so that provider needs an API key of its own.
            let mut target = match own_job_provider.filter(|index| self.settings.providers[*index].key.is_some()) {
                Some(index) => self.router.target_at(index, "", endpoint, head, caller.credential)?,
                None => self.router.target(endpoint, head, None, caller.credential)?,
            };
            let asks_for_own_job = own_job_provider.is_some() && job.as_ref().is_some_and(|job| job.is_job_itself);
            caller.check(|grant| match lists_models || grant.passthrough || (asks_for_own_job && !opens_socket) {
                true => target.check_for(grant),
                false => {
                    Err(grant.forbid("use this path, since no route or guard covers it; that needs `--passthrough`"))
                }
            })?;
            if target.is_adapted_for_cloud {
                let message = format!(
                    "provider `{}` is {}, which has no such operation",
                    target.provider.name,
                    target.provider.kind.name()
                );
                return Err(Refusal::new(Class::NotFound, message));
            }
            target.sign_in(f64::MAX).await?;
            if opens_socket {
                target.headers.extend(upgrade_headers(HeaderValue::from_static("websocket")));
                // Disable compression, so that usage can be read from the messages.
                target.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
            } else if let Payload::Whole(bytes) = &body {
                target.headers.insert(CONTENT_LENGTH, bytes.len().into());
            }
            if is_delete {
                self.billing.settle_jobs_before_deletion(&caller, job.as_ref()).await;
            }
            let upload = if repeatable { Upload::Repeatable(Bytes::new()) } else { Upload::Once(body) };
            let reply = match endpoint.operation {
                Operation::Counted(product) => {
                    self.forward_billed(endpoint, product, caller, &target, upload, job).await
                }
                _ => {
                    let reply = self.send_pass_through(endpoint, &caller, &target, upload).await.0;
                    match original.filter(|_| reply.status() == StatusCode::NOT_FOUND) {
                        Some(head) => {
                            Box::pin(self.ask_other_providers(endpoint, head, &caller, &target)).await.unwrap_or(reply)
                        }
                        None => self.settle_named_job(reply, job, &target, endpoint).await,
                    }
                }
            };
            Ok(match results_origin {
                Some(origin) => self.rewrite_results_urls(reply, &origin, endpoint).await,
                None => reply,
            })
        };
        let mut reply = forwarded.await.unwrap_or_else(|refusal: Refusal| self.refuse(&refusal, endpoint.dialect));
        agent_error::adapt(coding_agent, endpoint.dialect, &mut reply);
        reply
    }

    /// Looks for a stored answer that is not at `tried`. A route or another API key may have taken its call elsewhere.
    async fn ask_other_providers(
        &self,
        endpoint: &Endpoint,
        mut head: Parts,
        caller: &Caller,
        tried: &Target<'_>,
    ) -> Option<Reply> {
        keep_only_protocol(&mut head);
        // The query says which items to list.
        head.uri = with_query(head.uri.path().to_owned(), &tried.uri, |name| name != "key")?;
        let others = self.settings.providers.iter().enumerate().filter(|(index, provider)| {
            *index != tried.provider_index
                && provider.kind.dialect() == endpoint.dialect
                && matches!(provider.kind, Kind::Openai | Kind::Azure | Kind::Gemini)
                && provider.key.is_some()
        });
        for (index, _) in others {
            let Ok(mut target) = self.router.target_at(index, "", endpoint, head.clone(), 0) else { continue };
            if caller.check(|grant| target.check_for(grant)).is_ok()
                && target.sign_in(f64::MAX).await.is_ok()
                && let Ok(mut reply) = self.send_once(&target, Payload::Whole(Bytes::new()), LOOKUP_TIMEOUT_SECS).await
            {
                reply.headers_mut().extend(HeaderValue::from_str(&target.label).ok().map(|label| (SERVED_BY, label)));
                return Some(reply);
            }
        }
        None
    }

    /// Sends a request, with retries if it is repeatable. The `bool` is whether the provider may have acted on it.
    pub(super) async fn send_pass_through(
        &self,
        endpoint: &Endpoint,
        caller: &Caller,
        target: &Target<'_>,
        upload: Upload,
    ) -> (Reply, bool) {
        let mut retries = RetryState::new(caller.allowance, caller.profile.retry);
        let reply_timeout = caller.deadlines(&self.settings, target.provider).reply;
        // Attempts are not reported. `forward_billed` reports the whole request as one.
        let unobserved = |_: &Event| ();
        retries.start_attempt(&unobserved, &target.label);
        let request = if let Upload::Once(Payload::Whole(bytes)) = &upload { Some(bytes.clone()) } else { None };
        let (mut reply, may_have_acted) = match upload {
            Upload::Once(body) => match self.send_once(target, body, reply_timeout.max(UPLOAD_TIMEOUT_SECS)).await {
                Ok(reply) => (reply, true),
                Err(error) => {
                    request.inspect(|body| error.show_message(caller.call_observer.as_ref(), body, &target.label));
                    let may_have_acted = error.delivery == Delivery::Unknown;
                    // Tidegate has not retried, so the caller's SDK decides whether to.
                    (error.into_reply(endpoint.dialect, SdkAdvice::None), may_have_acted)
                }
            },
            Upload::Repeatable(body) => loop {
                let error = match self.send_once(target, Payload::Whole(body.clone()), reply_timeout).await {
                    Ok(reply) => break (reply, true),
                    Err(error) => error,
                };
                let delay = retries.backoff_secs(self, &error.failure);
                let should_retry = error.is_retry_useful(true) && !caller.is_sdk_retry && retries.has_attempts_left();
                if !should_retry || !retries.back_off(self, &unobserved, &target.label, delay, 0).await {
                    break (error.into_reply(endpoint.dialect, SdkAdvice::after_last_attempt(&caller.profile)), true);
                }
                retries.start_attempt(&unobserved, &target.label);
            },
        };
        add_attempt_headers(reply.headers_mut(), &retries, &target.label);
        (reply, may_have_acted)
    }

    pub(super) async fn send_once(
        &self,
        target: &Target<'_>,
        body: Payload,
        timeout_secs: f64,
    ) -> Result<Reply, AttemptError> {
        let deadline = self.clock.instant(self.clock.now() + timeout_secs);
        let sent = timeout_at(deadline, self.exchange(target, body)).await;
        sent.map_err(|_| AttemptError::timed_out("no reply within", timeout_secs))?
    }

    async fn exchange(&self, target: &Target<'_>, body: Payload) -> Result<Reply, AttemptError> {
        let (mut head, download) = target.send(body, || ()).await?.into_parts();
        if head.status.is_client_error() || head.status.is_server_error() {
            let body = read_all(download).await?;
            let provider_error = classify(head.status, &head.headers, &body, self.clock.now());
            return Err(AttemptError::refused(provider_error, head, body, &target.secrets));
        }
        let upgrade = head.headers.get(UPGRADE).filter(|_| head.status == StatusCode::SWITCHING_PROTOCOLS).cloned();
        strip_hop_headers(&mut head.headers);
        target.secrets.redact_headers(&mut head.headers);
        head.headers.extend(upgrade.into_iter().flat_map(upgrade_headers));
        Ok(Response::from_parts(head, Payload::arriving(download)))
    }
}

fn is_stored_answer(path: &str) -> bool {
    let segments: Vec<_> = path.split('/').skip(1).collect();
    matches!(segments[..], [_, "responses" | "interactions", _, ..] | [_, "chat", "completions", _, ..])
}

/// Whether the path is the model list, one model, or the check that Claude Code makes at startup.
fn is_about_models(path: &str) -> bool {
    let path = path.strip_prefix("/openai").unwrap_or(path);
    let segments: Vec<_> = path.split('/').skip(1).collect();
    matches!(segments[..], ["models"] | [_, "models"] | [_, "models", _] | ["api", "hello"])
}

fn upgrade_headers(protocol: HeaderValue) -> [(http::HeaderName, HeaderValue); 2] {
    [(UPGRADE, protocol), (CONNECTION, HeaderValue::from_static("upgrade"))]
}
