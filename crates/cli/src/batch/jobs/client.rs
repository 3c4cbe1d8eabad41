//! Makes the requests to one provider's batch API. They go through the engine, which knows the address and the key.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, LOCATION};
use http::{HeaderValue, Method, Request, Uri, request};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;
use tidegate_engine::{BatchAccount, Engine, Payload, Refusal, Reply, wall_time};
use tidegate_policy::Class;
use tidegate_wire::batch_api::{BatchError, BatchProtocol, JobStatus};
use tokio::time::timeout;

use crate::batch::call::sdk_headers;
use crate::batch::destination::Destination;

/// How long a provider may be silent before a reply is given up on.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// The size limit for a reply, or for one line of results.
const MAX_DOCUMENT_BYTES: usize = 256 << 20;

pub type Result<T> = std::result::Result<T, BatchError>;

pub struct Client {
    pub destination: Destination,
    pub account: BatchAccount,
}

/// A request to create a job that did not return the job.
pub struct CreateError {
    pub error: BatchError,
    pub may_exist: bool,
}

pub fn refused(refusal: Refusal) -> BatchError {
    BatchError::new(refusal.class, refusal.message)
}

/// An error that may not happen again.
pub fn broken(message: impl Into<String>) -> BatchError {
    BatchError::new(Class::ServerError, message)
}

pub fn unexpected_reply() -> BatchError {
    broken("the provider's reply is not what its batch API should send")
}

pub fn post_json(path: &str) -> request::Builder {
    Request::post(path).header(CONTENT_TYPE, "application/json")
}

pub fn json_body(json: &Value) -> Payload {
    Payload::Whole(json.to_string().into())
}

/// The path and query of a URL from the provider. Its host is dropped, so that the API key goes only to the configured
/// address, and so is any prefix before `root`, which that address has too.
pub fn path_in(url: Option<&HeaderValue>, root: &str) -> Result<String> {
    let url = url.and_then(|url| url.to_str().ok()?.parse::<Uri>().ok());
    let path = url.as_ref().and_then(Uri::path_and_query).ok_or_else(unexpected_reply)?.as_str();
    Ok(path[path.find(root).unwrap_or(0)..].to_owned())
}

async fn read_all(body: Payload) -> Result<Bytes> {
    let read = timeout(READ_TIMEOUT, Limited::new(body, MAX_DOCUMENT_BYTES).collect()).await;
    Ok(read.ok().and_then(|read| read.ok()).ok_or_else(|| broken("the provider's reply broke off"))?.to_bytes())
}

pub async fn read_json(reply: Reply) -> Result<Value> {
    serde_json::from_slice(&read_all(reply.into_body()).await?).map_err(|_| unexpected_reply())
}

async fn check_status(reply: Reply) -> Result<Reply> {
    if reply.status().is_success() {
        return Ok(reply);
    }
    let (mut head, body) = reply.into_parts();
    Err(match head.extensions.remove::<Refusal>() {
        Some(refusal) => refused(refusal),
        None => BatchError::from_reply(head.status, &head.headers, &read_all(body).await?, wall_time()),
    })
}

/// Reads a file of results line by line, since it can be gigabytes.
pub struct Lines {
    body: Payload,
    chunk: Bytes,
}

impl Lines {
    /// The next line that is not blank.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            let mut unread = &self.chunk[..];
            let length = std::io::BufRead::read_until(&mut unread, b'\n', &mut line).unwrap_or_default();
            self.chunk = self.chunk.slice(length..);
            let is_blank = line.trim_ascii().is_empty();
            if line.ends_with(b"\n") && !is_blank {
                return Ok(Some(line));
            } else if line.len() > MAX_DOCUMENT_BYTES {
                return Err(BatchError::new(Class::TooLarge, "a line of the job's results is too long to read"));
            } else if self.chunk.is_empty() {
                match timeout(READ_TIMEOUT, self.body.frame()).await {
                    Ok(None) => return Ok((!is_blank).then_some(line)),
                    Ok(Some(Ok(frame))) => self.chunk = frame.into_data().unwrap_or_default(),
                    _ => return Err(broken("the download of the job's results broke off")),
                }
            }
        }
    }
}

impl Client {
    pub fn new(engine: &Arc<Engine>, destination: Destination) -> Result<Client> {
        let endpoint = destination.api.endpoint();
        let mut headers = sdk_headers(&endpoint);
        headers.insert("x-tidegate-profile", HeaderValue::from_static("batch"));
        // One loop serves all jobs, so the engine must not hold it up. The loop has its own waits.
        headers.insert("x-tidegate-max-wait", HeaderValue::from_static("0.5"));
        let account = engine.batch_account(&destination.target, endpoint, headers).map_err(refused)?;
        Ok(Client { destination, account })
    }

    pub fn protocol(&self) -> &dyn BatchProtocol {
        self.destination.api.protocol()
    }

    async fn exchange(&self, request: request::Builder, body: Payload) -> Result<(Reply, bool)> {
        Ok(self.account.send(request.body(body).map_err(|_| unexpected_reply())?).await)
    }

    pub async fn send(&self, request: request::Builder, body: Payload) -> Result<Reply> {
        check_status(self.exchange(request, body).await?.0).await
    }

    /// Makes a request that has no body.
    async fn ask(&self, method: Method, path: &str) -> Result<Reply> {
        let sending = self.exchange(Request::builder().method(method).uri(path), Payload::Whole(Bytes::new()));
        Ok(timeout(READ_TIMEOUT, sending).await.map_err(|_| broken("the provider did not reply"))??.0)
    }

    pub async fn call(&self, method: Method, path: &str) -> Result<Reply> {
        check_status(self.ask(method, path).await?).await
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        read_json(self.call(Method::GET, path).await?).await
    }

    pub async fn create(&self, body: Payload) -> std::result::Result<JobStatus, CreateError> {
        let request = post_json(&self.protocol().create_path(&self.destination.target.model));
        let sent = self.exchange(request, body).await;
        let (reply, may_exist) = sent.map_err(|error| CreateError { error, may_exist: false })?;
        let read = async { self.read_job(&read_json(check_status(reply).await?).await?) };
        read.await.map_err(|error| CreateError { error, may_exist })
    }

    fn read_job(&self, json: &Value) -> Result<JobStatus> {
        self.protocol().read_job(json).ok_or_else(unexpected_reply)
    }

    pub async fn status(&self, id: &str) -> Result<JobStatus> {
        self.read_job(&self.get(&self.protocol().job_path(id)).await?)
    }

    pub async fn cancel(&self, id: &str) -> Result<()> {
        self.call(Method::POST, &self.protocol().cancel_path(id)).await.map(drop)
    }

    /// One page of the account's jobs, and the cursor of the next.
    pub async fn list(&self, cursor: Option<&str>) -> Result<(Vec<JobStatus>, Option<String>)> {
        self.protocol().read_page(&self.get(&self.protocol().list_path(cursor)).await?).ok_or_else(unexpected_reply)
    }

    pub async fn download(&self, path: &str) -> Result<Lines> {
        let mut reply = self.ask(Method::GET, path).await?;
        // Gemini redirects a download to a path of its own.
        if reply.status().is_redirection() {
            reply = self.ask(Method::GET, &path_in(reply.headers().get(LOCATION), "/download/")?).await?;
        }
        Ok(Lines { body: check_status(reply).await?.into_body(), chunk: Bytes::new() })
    }
}
