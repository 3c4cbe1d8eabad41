//! Routes each request to the engine, the admin API, the health checks or the dashboard.

use std::sync::Arc;

use http::request::Parts;
use http::{Method, Request, StatusCode};
use http_body::Body;
use hyper::body::Incoming;
use tidegate_engine::keys::has_key_in_query;
use tidegate_engine::{Engine, Payload, Refusal, Reply};
use tidegate_policy::Class;
use tidegate_wire::cloud::CloudRequest;
use tidegate_wire::{Dialect, Endpoint, Operation, Product};

use crate::access;
use crate::admin::{self, Health, json_reply};
use crate::replies::{finish_call, reject};
use crate::state::{GatewayState, Shared};
use crate::{body, clouds, pages, websocket};

pub async fn handle(shared: Arc<Shared>, request: Request<Incoming>) -> Reply {
    let state = shared.state();
    let (mut head, body) = request.into_parts();
    if !clouds::passes_through(state.engine.settings(), head.uri.path())
        && let Some(call) = CloudRequest::take(&mut head)
    {
        return Box::pin(clouds::handle(&shared, &state, call, head, body)).await;
    }
    // If several vendors use this path, the name of the authentication header tells which is meant. `access::check`
    // removes that header, so find the endpoint first.
    let Some(endpoint) = Endpoint::of(&head.method, &head.uri, &head.headers) else {
        return Box::pin(handle_local(state, head, body)).await;
    };
    let engine = &state.engine;
    if let Some(call_endpoint) = websocket::governed_endpoint(&endpoint, &head) {
        let accepted = websocket::accept(shared, call_endpoint, head);
        return accepted.unwrap_or_else(|refusal| reject(&state, &refusal, endpoint.dialect, body));
    }
    let grant = match state.authorize_call(&mut head) {
        Ok(grant) => grant,
        Err(refusal) => return reject(&state, &refusal, endpoint.dialect, body),
    };
    // A `Governed` call is queued and retried. A `Counted` one is forwarded, and only has its cost recorded.
    let is_billable = matches!(endpoint.operation, Operation::Governed(_) | Operation::Counted(_));
    let recorder = is_billable.then(|| state.monitor.record_call(&mut head));
    let proxied = proxy(&shared, engine, &endpoint, Request::from_parts(head, body)).await;
    let reply = proxied.unwrap_or_else(|refusal| engine.refuse(&refusal, endpoint.dialect));
    finish_call(reply, recorder.as_deref(), grant.as_deref())
}

/// Serves the gateway's own paths: the health checks, the dashboard and the admin API.
async fn handle_local(state: Arc<GatewayState>, mut head: Parts, body: Incoming) -> Reply {
    let (path, dialect) = (head.uri.path(), Dialect::of_caller(&head.uri, &head.headers));
    if matches!(path, "/healthz" | "/readyz") {
        // A replica that cannot reach the shared store still serves its share of the limits, so it stays ready.
        let mut reply = json_reply(&Health::from_engine(&state.engine));
        if path == "/readyz" && (state.engine.is_shutting_down() || state.engine.health().is_catching_up) {
            *reply.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        }
        return reply;
    }
    if let Some(page) = pages::static_file(path).filter(|_| matches!(head.method, Method::GET | Method::HEAD)) {
        return page;
    }
    let Some((route, required)) = admin::Route::parse(&head.method, path) else {
        // A stray GET from a browser or a scanner is not counted as a failed call.
        let refusal = unknown_route(&head);
        if head.method.is_safe() {
            return refusal.reply(dialect);
        }
        state.monitor.count_rejected_call(&refusal, None);
        return reject(&state, &refusal, dialect, body);
    };
    // Authentication removes `key` from the query, where Google's clients put theirs. Here it can be a filter instead.
    let uri_with_filter = (!has_key_in_query(&head.uri)).then(|| head.uri.clone());
    if let Err(refusal) = access::check(state.security.keys().as_deref(), &mut head, required) {
        state.monitor.count_rejected(&refusal);
        return reject(&state, &refusal, dialect, body);
    }
    head.uri = uri_with_filter.unwrap_or(head.uri);
    let request = Request::from_parts(head, body);
    let result = async {
        let request = admin::read_body(&state.engine, &route, request).await?;
        admin::handle(state, route, request).await
    };
    result.await.unwrap_or_else(|refusal| refusal.reply(dialect))
}

fn unknown_route(head: &Parts) -> Refusal {
    let path: String = head.uri.path().chars().take(200).collect();
    let hint = if path.starts_with("/v1") && path.matches("/v1").count() > 1 {
        "this client adds the version itself, so remove it from the end of the base URL"
    } else {
        "the base URL is the gateway's address with no path, or with /v1 (/v1beta for Gemini) if the client adds none"
    };
    Refusal::new(Class::NotFound, format!("unknown route {} {path}; {hint}", head.method))
}

async fn proxy(
    shared: &Arc<Shared>,
    engine: &Arc<Engine>,
    endpoint: &Endpoint,
    request: Request<Incoming>,
) -> Result<Reply, Refusal> {
    // The rare paths are boxed, so that they do not enlarge the future that every queued call holds.
    let (Operation::Governed(api) | Operation::CountTokens(api)) = endpoint.operation else {
        return Box::pin(forward(shared, engine, endpoint, request)).await;
    };
    let request = body::read(engine, request, engine.settings().max_body_bytes).await?;
    Ok(match endpoint.operation {
        Operation::CountTokens(_) => Box::pin(engine.count(endpoint, api, request)).await,
        _ => shared.call(engine, endpoint, api, request).await,
    })
}

async fn forward(
    shared: &Arc<Shared>,
    engine: &Arc<Engine>,
    endpoint: &Endpoint,
    mut request: Request<Incoming>,
) -> Result<Reply, Refusal> {
    let (caller_upgrade, max_bytes) = (hyper::upgrade::on(&mut request), engine.settings().max_body_bytes);
    // A billable request is buffered to find its model and size, unless it may be an arbitrarily long upload.
    let is_buffered = match (endpoint.operation, request.body().size_hint().exact()) {
        (Operation::Counted(Product::WebSocket), _) | (Operation::Counted(Product::Other), None) => false,
        (Operation::Counted(_), length) => length.is_none_or(|length| length <= max_bytes as u64),
        _ => false,
    };
    let request = if is_buffered {
        body::read(engine, request, max_bytes).await?.map(Payload::Whole)
    } else {
        request.map(Payload::arriving)
    };
    let grant = request.extensions().get().cloned();
    let mut reply = engine.forward(endpoint, request).await;
    if let Some(meter) = reply.extensions_mut().remove() {
        let provider_upgrade = hyper::upgrade::on(&mut reply);
        tokio::spawn(websocket::relay(shared.clone(), grant, caller_upgrade, provider_upgrade, meter));
    }
    Ok(reply)
}
