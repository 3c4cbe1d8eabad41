//! The simulated provider's HTTP server.

use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bytes::Bytes;
use clap::ValueEnum;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::channel::{Channel, Sender};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::api::SimRequest;
use crate::provider::call::AdmittedCall;
use crate::provider::{Admission, Headers};
use crate::replies::{Answer, event};
use crate::{Api, Fault, Io, Provider, errors};

type Reply = Response<BoxBody<Bytes, Infallible>>;

const MAX_BODY_BYTES: usize = 64 << 20;
/// How long a stalled reply hangs if the caller never disconnects.
const STALL_DURATION: Duration = Duration::from_secs(3600);

fn reply(status: u16, headers: Headers, content_type: &str, body: BoxBody<Bytes, Infallible>) -> Reply {
    let builder = Response::builder().status(status).header("content-type", content_type);
    let builder = headers.into_iter().fold(builder, |builder, (name, value)| builder.header(name, value));
    builder.body(body).expect("the simulator's own headers are valid")
}

fn json_reply(status: u16, headers: Headers, body: impl ToString) -> Reply {
    reply(status, headers, "application/json", Full::from(body.to_string()).boxed())
}

impl Provider {
    /// Accepts connections until the future is dropped.
    pub async fn serve(self, listener: TcpListener) -> std::io::Result<Infallible> {
        loop {
            let (stream, _) = listener.accept().await?;
            let _ = stream.set_nodelay(true);
            self.accept(stream);
        }
    }

    /// Serves one connection on a Tokio task of its own.
    pub fn accept(&self, io: impl Io) {
        let provider = self.clone();
        let service = service_fn(move |request| {
            let provider = provider.clone();
            async move { Ok::<_, Infallible>(provider.handle(request).await) }
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(io), service));
    }

    async fn handle(&self, request: Request<Incoming>) -> Reply {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let Some(api) = Api::from_path(path) else {
            let (status, body) = match path {
                "/health" => (200, json!({"status": "ok"})),
                "/sim/stats" => (200, json!(self.stats())),
                "/v1/models" => (200, json!({"object": "list", "data": [{"id": "sim", "object": "model"}]})),
                _ => (404, errors::error(Api::Chat, 404, "not_found", "The simulator has no such path.")),
            };
            return json_reply(status, Vec::new(), body);
        };
        let invalid = |message| json_reply(400, Vec::new(), errors::error(api, 400, "invalid_request_error", message));
        let bytes = Limited::new(body, MAX_BODY_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let Ok(json) = serde_json::from_slice::<Value>(&bytes) else {
            return invalid("The body is not JSON of at most 64 MB.");
        };
        let Ok(requested_fault) = self.requested_fault(&head, &bytes) else {
            return invalid("x-sim-fault takes a fault from `tidegate sim --help`, then optionally `*` and a count.");
        };
        let parsed = SimRequest::parse(api, path, &json, &self.spec());
        // On a disconnect Hyper drops this future or the body, whichever holds `connected` at the time.
        let (client, connected) = oneshot::channel();
        let (call, headers) = match self.admit(&parsed, requested_fault, client) {
            (Admission::Refused { status, body }, headers) => return json_reply(status, headers, body),
            (Admission::Admitted(call), headers) => (*call, headers),
        };
        let reply = if call.spec.ignore_disconnects {
            tokio::spawn(answer(parsed, call, headers)).await.expect("answering does not panic")
        } else {
            answer(parsed, call, headers).await
        };
        // Of the combinators that can own a value, only `map_err` keeps the length of the body.
        let hold = move |never: Infallible| {
            let _ = &connected;
            never
        };
        reply.map(|body| body.map_err(hold).boxed())
    }

    /// Returns the fault that the request asks for. `x-sim-fault: cut` fails every time, and `x-sim-fault: cut*2` fails
    /// the first two times that the same body is sent.
    fn requested_fault(&self, head: &Parts, body: &Bytes) -> Result<Option<Fault>, ()> {
        let Some(header) = head.headers.get("x-sim-fault") else { return Ok(None) };
        let header = header.to_str().map_err(drop)?;
        let (name, times) =
            header.split_once('*').map_or((header, Ok(u64::MAX)), |(name, times)| (name, times.trim().parse()));
        let (fault, times) = (Fault::from_str(name.trim(), true).map_err(drop)?, times.map_err(drop)?);
        let mut hasher = DefaultHasher::new();
        (head.uri.path(), header, body).hash(&mut hasher);
        Ok((self.count_occurrence(hasher.finish()) <= times).then_some(fault))
    }
}

async fn answer(request: SimRequest, mut call: AdmittedCall, headers: Headers) -> Reply {
    call.reach_first_token(&request).await;
    let answer = Answer { request: &request, output_tokens: call.output_tokens, cache_use: call.reported_cache_use() };
    if request.streamed {
        let (sender, body) = Channel::new(1);
        tokio::spawn(stream(sender, request.api, answer.stream(), call));
        return reply(200, headers, "text/event-stream", body.boxed());
    }
    call.generate(if call.fault == Some(Fault::Stall) { STALL_DURATION } else { call.latency }).await;
    let mut text = answer.unstreamed().to_string();
    if call.fault.is_some() {
        text.truncate(text.floor_char_boundary(text.len() / 2));
    }
    call.finish();
    json_reply(200, headers, text)
}

async fn stream(mut sender: Sender<Bytes>, api: Api, mut parts: Vec<String>, mut call: AdmittedCall) {
    let interval = call.latency / (parts.len() as u32 - 1);
    match call.fault.map(|fault| errors::for_fault(api, fault)) {
        Some(Some((_, error))) => parts = vec![parts.swap_remove(0), event(&error)],
        Some(None) => parts.truncate(2), // A cut or a stall: only the opening and the first content event are sent.
        None => {}
    }
    let send_all = async {
        for (index, part) in parts.into_iter().enumerate() {
            if index > 0 {
                call.provider.compute.generate(interval, call.spec.slowdown).await;
            }
            let _ = sender.send_data(part.into()).await;
        }
        if call.fault == Some(Fault::Stall) {
            sleep(STALL_DURATION).await;
        }
    };
    tokio::select! {
        biased;
        () = send_all => call.finish(),
        () = call.client.closed(), if !call.spec.ignore_disconnects => {}
    }
}
