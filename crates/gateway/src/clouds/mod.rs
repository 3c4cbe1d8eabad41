//! Serves Bedrock's and Vertex's own paths. A request is rewritten here, and then takes the same way as any other.

mod bedrock_reply;

use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use http::request::Parts;
use hyper::body::Incoming;
use tidegate_engine::config::{Kind, Settings};
use tidegate_engine::{Engine, Payload, Refusal, Reply};
use tidegate_policy::Class;
use tidegate_wire::cloud::{Cloud, CloudRequest};
use tidegate_wire::{Endpoint, Operation};

use crate::body;
use crate::replies::{finish_call, reject};
use crate::state::{GatewayState, Shared};

/// Bodies above this size are rewritten off the async workers.
const LARGE_BODY_BYTES: usize = 1 << 20;

pub async fn handle(
    shared: &Shared,
    state: &GatewayState,
    call: CloudRequest,
    mut head: Parts,
    body: Incoming,
) -> Reply {
    let (engine, cloud, dialect) = (&state.engine, call.cloud(), call.dialect());
    let mut operation = Operation::Free;
    let reply = match state.authorize_call(&mut head) {
        Err(refusal) => reject(state, &refusal, dialect, body),
        Ok(grant) => {
            let recorder = call.is_billable().then(|| state.monitor.record_call(&mut head));
            let proxied = async {
                let (endpoint, request) = read(engine, call, Request::from_parts(head, body)).await?;
                operation = endpoint.operation;
                Ok(match operation {
                    Operation::Governed(api) => shared.call(engine, &endpoint, api, request).await,
                    Operation::CountTokens(api) => Box::pin(engine.count(&endpoint, api, request)).await,
                    _ => Box::pin(engine.forward(&endpoint, request.map(Payload::Whole))).await,
                })
            };
            let reply = proxied.await.unwrap_or_else(|refusal| engine.refuse(&refusal, dialect));
            finish_call(reply, recorder.as_deref(), grant.as_deref())
        }
    };
    match cloud {
        Cloud::Bedrock => bedrock_reply::convert(reply, operation).await,
        Cloud::Vertex => reply,
    }
}

/// Reads the body, and rewrites the request.
async fn read(
    engine: &Arc<Engine>,
    call: CloudRequest,
    request: Request<Incoming>,
) -> Result<(Endpoint, Request<Bytes>), Refusal> {
    let (mut head, body) = body::read(engine, request, engine.settings().max_body_bytes).await?.into_parts();
    let (memory, is_large) = (engine.memory().clone(), body.len() > LARGE_BODY_BYTES);
    let rewrite = move || match call.rewrite(&mut head, &body) {
        Ok((endpoint, new_body)) => {
            Ok((endpoint, Request::from_parts(head, new_body.map_or(body, |new| memory.count(new)))))
        }
        Err(error) => Err(Refusal::new(Class::InvalidRequest, error.to_string())),
    };
    if !is_large {
        return rewrite();
    }
    tokio::task::spawn_blocking(rewrite).await.map_err(|error| Refusal::new(Class::ServerError, error.to_string()))?
}

/// Whether a path of Vertex's goes on unchanged, like any unknown path, since the settings have nowhere else for it.
pub fn passes_through(settings: &Settings, path: &str) -> bool {
    let has_vertex = || settings.providers.iter().any(|provider| provider.kind == Kind::Vertex);
    path.starts_with("/v1/") && settings.routes.is_empty() && !has_vertex()
}
