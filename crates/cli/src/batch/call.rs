//! The task that sends one request of a batch.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use http_body_util::BodyExt;
use tidegate::tasks::{Effect, Json, Step, Task, TasksBuilder};
use tidegate::{Error, Scope};
use tidegate_engine::config::environment;
use tidegate_engine::{Engine, Refusal};
use tidegate_wire::{ANTHROPIC_VERSION, Dialect, Endpoint};

use super::failure::{Failure, error_body};
use super::input::Request;
use super::output::Response;

/// The headers that the vendor's SDK would send, with the API key from the environment.
pub fn sdk_headers(endpoint: &Endpoint) -> http::HeaderMap {
    let mut headers = http::HeaderMap::from_iter(environment::key_for(endpoint, &environment::variable));
    if endpoint.dialect == Dialect::Anthropic {
        headers.insert("anthropic-version", http::HeaderValue::from_static(ANTHROPIC_VERSION));
    }
    headers
}

/// The last error reply to each request in progress, by its id. A failed run keeps only a message.
#[derive(Clone, Default)]
pub struct ErrorReplies(Arc<Mutex<HashMap<String, Failure>>>);

impl ErrorReplies {
    fn insert(&self, id: String, failure: Failure) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(id, failure);
    }

    pub fn take(&self, id: &str) -> Option<Failure> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(id)
    }
}

async fn send(engine: Arc<Engine>, errors: ErrorReplies, request: Request) -> Result<Response, Error> {
    let (uri, endpoint, api) = request.endpoint().map_err(Error::permanent)?;
    let mut call = http::Request::new(request.body.as_str().to_owned().into());
    (*call.method_mut(), *call.uri_mut()) = (http::Method::POST, uri);
    call.extensions_mut().insert(tidegate_engine::keys::LocalCaller);
    *call.headers_mut() = sdk_headers(&endpoint);
    call.headers_mut().extend(Scope::current().headers());
    let (head, body) = engine.call(&endpoint, api, call).await.into_parts();
    let body = body.collect().await.map_err(|error| Error::permanent(anyhow::anyhow!("{error}")))?.to_bytes();
    let request_id = ["x-request-id", "request-id"].into_iter().find_map(|name| head.headers.get(name)?.to_str().ok());
    let (status_code, request_id) = (head.status.as_u16(), request_id.map(String::from));
    let text = String::from_utf8_lossy(&body).into_owned();
    if !head.status.is_success() {
        let is_from_provider = head.extensions.get::<Refusal>().is_none();
        let response = is_from_provider.then(|| Response { status_code, request_id, body: error_body(&text) });
        let error = Error::from_reply(head, body);
        if let Some(transport) = error.transport() {
            errors.insert(request.id(), Failure::of_class(transport.class, &transport.message, response));
        }
        return Err(error);
    }
    let body = Json::parse(text).map_err(|problem| Error::permanent(anyhow::anyhow!("the answer {problem}")))?;
    Ok(Response { status_code, request_id, body })
}

/// Marks the error as a definite failure if the request was never sent or got a 4xx refusal. The provider did not act
/// on such a request, so no person needs to check whether it took effect.
fn mark_failed_if_refused(error: Error) -> Error {
    match error.transport() {
        Some(failure) if failure.attempts == 0 || failure.status.is_client_error() && !failure.class.is_outage() => {
            Error::step_failed(error)
        }
        _ => error,
    }
}

/// Registers the batch task. A request that is not safe to repeat uses a step that runs at most once.
pub fn register(
    builder: TasksBuilder,
    engine: &Arc<Engine>,
    errors: &ErrorReplies,
) -> (TasksBuilder, Task<Request, Response>) {
    let (engine, errors) = (engine.clone(), errors.clone());
    let send = move |request| send(engine.clone(), errors.clone(), request);
    let send_once = send.clone();
    let call = Step::new("call", Effect::None, move |_, request| send(request)).fail_without_asking();
    let call_once = Step::new("call_once", Effect::AtMostOnce, move |_, request| {
        let sending = send_once(request);
        async { sending.await.map_err(mark_failed_if_refused) }
    });
    let builder = builder.step(&call).step(&call_once);
    let task = Task::new("batch", async move |ctx, request: Request| {
        let step = if request.scan()?.replayable { &call } else { &call_once };
        match ctx.step("call", step, &request).await {
            Err(Error::StepFailed(failure)) => Err(anyhow::anyhow!(failure.message)),
            answer => Ok(answer?),
        }
    });
    (builder.task(&task), task)
}
