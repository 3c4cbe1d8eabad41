//! Which request goes to which part of the engine.

use std::sync::Arc;

use http::{Request, StatusCode};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tidegate_engine::{Engine, Payload, Refusal, Reply};
use tidegate_policy::Class;
use tidegate_wire::{Dialect, Endpoint, Operation};

use crate::{access, admin, body};

pub(crate) async fn handle(engine: &Arc<Engine>, request: Request<Incoming>) -> Reply {
    let endpoint = Endpoint::of(request.method(), request.uri(), request.headers());
    let dialect =
        endpoint.as_ref().map_or_else(|| Dialect::of_caller(request.uri(), request.headers()), |found| found.dialect);
    let refusal = match (access::check(request.headers()), endpoint) {
        (Ok(()), Some(endpoint)) => {
            return proxy(engine, &endpoint, request).await.unwrap_or_else(|refusal| engine.refuse(&refusal, dialect));
        }
        (Ok(()), None) => match admin::Route::of(request.method(), request.uri().path()) {
            Some(route) => {
                let answer =
                    async { admin::handle(engine, route, body::read(request, admin::LARGEST_BODY).await?).await };
                return Box::pin(answer).await.unwrap_or_else(|refusal| refusal.reply(dialect));
            }
            None => unknown_route(&request),
        },
        (Err(refusal), _) => refusal,
    };
    body::discard(request.into_body());
    engine.refuse(&refusal, dialect)
}

fn unknown_route(request: &Request<Incoming>) -> Refusal {
    let path: String = request.uri().path().chars().take(200).collect();
    let hint = "the base URL ends in /v1 for OpenAI's SDKs, and has no path for Anthropic's and Gemini's";
    Refusal::new(Class::NotFound, format!("unknown route {} {path}; {hint}", request.method()))
}

async fn proxy(engine: &Arc<Engine>, endpoint: &Endpoint, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let cap = engine.settings().max_body_bytes;
    Ok(match endpoint.operation {
        Operation::Governed(api) => engine.call(endpoint, api, body::read(request, cap).await?).await,
        // Boxed, so that the rare paths do not enlarge every request's future.
        Operation::Count(api) => Box::pin(engine.count(endpoint, api, body::read(request, cap).await?)).await,
        Operation::Other => Box::pin(forward(engine, endpoint, request)).await,
    })
}

async fn forward(engine: &Engine, endpoint: &Endpoint, mut request: Request<Incoming>) -> Reply {
    let caller_side = hyper::upgrade::on(&mut request);
    let request = request.map(Payload::arriving);
    let mut reply = engine.forward(endpoint, request).await;
    if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(splice(caller_side, hyper::upgrade::on(&mut reply)));
    }
    reply
}

async fn splice(caller: OnUpgrade, provider: OnUpgrade) {
    if let Ok((caller, provider)) = tokio::try_join!(caller, provider) {
        // Either side hanging up is how a WebSocket ends.
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(provider)).await;
    }
}
