//! Which request goes to which part of the engine.

use std::sync::Arc;

use http::request::Parts;
use http::{Method, Request, StatusCode};
use http_body::Body;
use hyper::body::Incoming;
use tidegate_engine::{Engine, Payload, Refusal, Reply};
use tidegate_policy::Class;
use tidegate_wire::{Dialect, Endpoint, Operation, Product};

use crate::access::{self, Permission};
use crate::admin::{self, Health, json_reply};
use crate::server::GatewayState;
use crate::{body, pages, websocket};

pub(crate) async fn handle(site: Arc<GatewayState>, request: Request<Incoming>) -> Reply {
    let (mut head, body) = request.into_parts();
    // The key's header says which vendor a shared path is for, so this comes before it is taken out.
    let Some(endpoint) = Endpoint::of(&head.method, &head.uri, &head.headers) else {
        return Box::pin(own(site, head, body)).await;
    };
    let engine = &site.engine;
    let grant = match access::check(site.security.keys().as_deref(), &mut head, Permission::Call) {
        Ok(grant) if !engine.is_leaving() => grant,
        turned => {
            return turn_away(&site, &turned.err().unwrap_or_else(Refusal::shutting_down), endpoint.dialect, body);
        }
    };
    let may_cost = matches!(endpoint.operation, Operation::Governed(_) | Operation::Counted(_));
    let follower = may_cost.then(|| site.monitor.follow(&mut head));
    let proxied = proxy(engine, &endpoint, Request::from_parts(head, body)).await;
    let reply = proxied.unwrap_or_else(|refusal| engine.refuse(&refusal, endpoint.dialect));
    if let Some((follower, refusal)) = follower.zip(reply.extensions().get()) {
        follower.note_refusal(grant.as_ref().map(|grant| &*grant.name), refusal);
    }
    reply
}

fn turn_away(site: &GatewayState, refusal: &Refusal, dialect: Dialect, body: Incoming) -> Reply {
    body::discard(body);
    site.monitor.count_stranger(refusal);
    site.engine.refuse(refusal, dialect)
}

/// The paths that are no provider's.
async fn own(site: Arc<GatewayState>, mut head: Parts, body: Incoming) -> Reply {
    let (path, dialect) = (head.uri.path(), Dialect::of_caller(&head.uri, &head.headers));
    if matches!(path, "/healthz" | "/readyz") {
        // A replica that has lost the store still serves its share, so it stays ready.
        let mut reply = json_reply(&Health::of(&site.engine));
        if path == "/readyz" && site.engine.is_leaving() {
            *reply.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        }
        return reply;
    }
    if let Some(page) = pages::at(path).filter(|_| matches!(head.method, Method::GET | Method::HEAD)) {
        return page;
    }
    let Some((route, need)) = admin::Route::of(&head.method, path) else {
        // A browser's or a scanner's stray GET is no call that went wrong.
        let refusal = unknown_route(&head);
        return if head.method.is_safe() { refusal.reply(dialect) } else { turn_away(&site, &refusal, dialect, body) };
    };
    if let Err(refusal) = access::check(site.security.keys().as_deref(), &mut head, need) {
        return turn_away(&site, &refusal, dialect, body);
    }
    let request = Request::from_parts(head, body);
    let answer = async {
        let request = body::read(&site.engine, request, admin::LARGEST_BODY).await?;
        admin::handle(site, route, request).await
    };
    answer.await.unwrap_or_else(|refusal| refusal.reply(dialect))
}

fn unknown_route(head: &Parts) -> Refusal {
    let path: String = head.uri.path().chars().take(200).collect();
    let hint = "the base URL ends in /v1 for OpenAI's SDKs, and has no path for Anthropic's and Gemini's";
    Refusal::new(Class::NotFound, format!("unknown route {} {path}; {hint}", head.method))
}

async fn proxy(engine: &Arc<Engine>, endpoint: &Endpoint, request: Request<Incoming>) -> Result<Reply, Refusal> {
    // The rare paths are boxed, so that they do not enlarge the future that every queued call holds.
    let (Operation::Governed(api) | Operation::CountTokens(api)) = endpoint.operation else {
        return Box::pin(forward(engine, endpoint, request)).await;
    };
    let request = body::read(engine, request, engine.settings().max_body_bytes).await?;
    Ok(match endpoint.operation {
        Operation::CountTokens(_) => Box::pin(engine.count(endpoint, api, request)).await,
        _ => engine.call(endpoint, api, request).await,
    })
}

async fn forward(engine: &Arc<Engine>, endpoint: &Endpoint, mut request: Request<Incoming>) -> Result<Reply, Refusal> {
    let (caller_side, cap) = (hyper::upgrade::on(&mut request), engine.settings().max_body_bytes);
    // What can cost money is read for its model and its size, unless it may be an upload of any length.
    let is_read = match (endpoint.operation, request.body().size_hint().exact()) {
        (Operation::Counted(Product::WebSocket), _) | (Operation::Counted(Product::Other), None) => false,
        (Operation::Counted(_), length) => length.is_none_or(|length| length <= cap as u64),
        _ => false,
    };
    let request = if is_read {
        body::read(engine, request, cap).await?.map(Payload::Whole)
    } else {
        request.map(Payload::arriving)
    };
    let mut reply = engine.forward(endpoint, request).await;
    if let Some(meter) = reply.extensions_mut().remove() {
        tokio::spawn(websocket::relay(caller_side, hyper::upgrade::on(&mut reply), meter, cap));
    }
    Ok(reply)
}
