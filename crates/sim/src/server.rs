//! The simulated provider's HTTP server.

use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bytes::Bytes;
use clap::ValueEnum;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::channel::{Channel, Sender};
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::sleep;

use crate::api::SimRequest;
use crate::provider::{Admission, AdmittedCall, Headers};
use crate::replies::{Answer, event};
use crate::{Api, Fault, Io, Provider, errors};

type Reply = Response<Either<Full<Bytes>, Channel<Bytes>>>;

const MAX_BODY_BYTES: usize = 64 << 20;
/// How long a stalled reply hangs if the caller never disconnects.
const STALL_DURATION: Duration = Duration::from_secs(3600);

fn reply(status: u16, headers: Headers, content_type: &str, body: Either<Full<Bytes>, Channel<Bytes>>) -> Reply {
    let builder = Response::builder().status(status).header("content-type", content_type);
    let builder = headers.into_iter().fold(builder, |builder, (name, value)| builder.header(name, value));
    builder.body(body).expect("the simulator's own headers are valid")
}

fn json_reply(status: u16, headers: Headers, body: impl ToString) -> Reply {
    reply(status, headers, "application/json", Either::Left(Full::from(body.to_string())))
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
        let parsed = SimRequest::parse(api, path, &json, self.chars_per_token());
        let (call, headers) = match self.admit(&parsed, requested_fault) {
            (Admission::Refused { status, body }, headers) => return json_reply(status, headers, body),
            (Admission::Admitted(call), headers) => (call, headers),
        };
        let answer = Answer { request: &parsed, output_tokens: call.output_tokens };
        if parsed.streamed {
            let (sender, body) = Channel::new(1);
            tokio::spawn(stream(sender, api, answer.stream(), call));
            return reply(200, headers, "text/event-stream", Either::Right(body));
        }
        sleep(if call.fault == Some(Fault::Stall) { STALL_DURATION } else { call.latency }).await;
        let mut text = answer.unstreamed().to_string();
        match call.fault {
            Some(_) => text.truncate(text.floor_char_boundary(text.len() / 2)),
            None => call.mark_served(),
        }
        json_reply(200, headers, text)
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

async fn stream(mut sender: Sender<Bytes>, api: Api, mut parts: Vec<String>, call: AdmittedCall) {
    let interval = call.latency / (parts.len() as u32 - 1);
    match call.fault.map(|fault| errors::for_fault(api, fault)) {
        Some(Some((_, error))) => parts = vec![parts.swap_remove(0), event(&error)],
        Some(None) => parts.truncate(2), // A cut or a stall: only the opening and the first content event are sent.
        None => {}
    }
    for (index, part) in parts.into_iter().enumerate() {
        if index > 0 {
            sleep(interval).await;
        }
        if sender.send_data(part.into()).await.is_err() {
            return;
        }
    }
    match call.fault {
        // An empty write sends nothing, but fails once the caller has disconnected.
        Some(Fault::Stall) => {
            for _ in 0..STALL_DURATION.as_secs() {
                sleep(Duration::from_secs(1)).await;
                if sender.send_data(Bytes::new()).await.is_err() {
                    return;
                }
            }
        }
        Some(_) => {}
        None => call.mark_served(),
    }
}
