//! Rewrites a cloud's request as the one that the model's own vendor takes.

use std::collections::HashSet;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue};

use super::{Action, CloudRequest};
use crate::cloud::body::{parse, write};
use crate::json::{Fields, Json, Result, TranslateError, refuse};
use crate::{ANTHROPIC_VERSION, Api, BETA_HEADER, Endpoint, Operation, Product, betas};

const CALL_PATH: &str = "/v1/messages";
const COUNT_PATH: &str = "/v1/messages/count_tokens";
/// Bedrock counts a whole call. Anthropic rejects these fields of one in a count.
const NOT_COUNTED: &[&str] = &["max_tokens", "metadata", "stop_sequences", "temperature", "top_k", "top_p"];

impl CloudRequest {
    /// Edits `head`, and returns the request's endpoint and its new body. `None` if the body stays as it is.
    pub fn rewrite(&self, head: &mut Parts, body: &[u8]) -> Result<(Endpoint, Option<Bytes>)> {
        let headers = &mut head.headers;
        let (path, operation, body) = match &self.action {
            Action::Invoke { model, streamed } => match claude_request(body) {
                Some(request) => (CALL_PATH, None, Some(to_messages(request, model, *streamed, headers)?)),
                None => (head.uri.path(), Some(Operation::Counted(Product::Other)), None),
            },
            Action::Converse { model, streamed } => (CALL_PATH, None, Some(with_model(parse(body)?, model, *streamed))),
            Action::BedrockCount { model } => match counted_call(body).as_deref().and_then(claude_request) {
                Some(mut request) => {
                    request.skip(NOT_COUNTED);
                    (COUNT_PATH, None, Some(to_messages(request, model, false, headers)?))
                }
                None => (head.uri.path(), Some(Operation::Free), None),
            },
            Action::VertexClaude { model, streamed } => {
                let request = parse(body)?;
                let streamed = request.get("stream").map_or(*streamed, |stream| stream.is_true());
                (CALL_PATH, None, Some(to_messages(request, model, streamed, headers)?))
            }
            Action::VertexClaudeCount => {
                let mut request = parse(body)?;
                let model = request.take_required("model")?;
                (COUNT_PATH, None, Some(to_messages(request, &model, false, headers)?))
            }
            Action::VertexGemini { path, .. } => (path.as_str(), None, None),
            Action::Forward { path, operation } => (path.as_str(), Some(*operation), None),
        };
        let target = head.uri.query().map_or_else(|| path.to_owned(), |query| format!("{path}?{query}"));
        head.uri = target.try_into().or_else(|_| refuse("the path is not valid"))?;
        if let Some(body) = &body {
            headers.insert(CONTENT_LENGTH, body.len().into());
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        let mut endpoint = match operation {
            Some(operation) => Endpoint { operation, ..Endpoint::at(self.dialect()) },
            None => {
                Endpoint::of(&head.method, &head.uri, headers).map_or_else(|| refuse("the path is not valid"), Ok)?
            }
        };
        if let Action::Converse { .. } = self.action {
            endpoint.operation = Operation::Governed(Api::Converse);
        }
        endpoint.cloud = Some(Box::new(self.scope.clone()));
        Ok((endpoint, body))
    }
}

/// `None` for another model's format, and for Claude's older text completions.
fn claude_request(body: &[u8]) -> Option<Fields<'_>> {
    parse(body).ok().filter(|request| request.has("anthropic_version") && request.get("messages").is_some())
}

/// The body of the `invoke` call that a request to `count-tokens` holds.
fn counted_call(body: &[u8]) -> Option<Vec<u8>> {
    STANDARD.decode(parse(body).ok()?.at(&["input", "invokeModel", "body"])?.text().ok()?).ok()
}

/// The path names the model, so any that the body names is replaced.
fn with_model(mut request: Fields, model: &str, streamed: bool) -> Bytes {
    request.skip(&["model", "stream"]);
    write(object! {"model": model, "stream": streamed.then_some(true)}, &request)
}

fn to_messages(mut request: Fields, model: &str, streamed: bool, headers: &mut HeaderMap) -> Result<Bytes> {
    let header_value = |field: &str, text: &str| {
        HeaderValue::try_from(text).map_err(|_| TranslateError(format!("malformed body: `{field}` is not valid")))
    };
    let version = match request.take_string("anthropic_version")?.as_deref() {
        None | Some("bedrock-2023-05-31" | "vertex-2023-10-16") => HeaderValue::from_static(ANTHROPIC_VERSION),
        Some(version) => header_value("anthropic_version", version)?,
    };
    headers.insert("anthropic-version", version);
    let mut added = request.take_strings("anthropic_beta")?;
    let in_header: HashSet<_> = betas(headers).collect();
    added.retain(|beta| !in_header.contains(beta.as_str()));
    if !added.is_empty() {
        headers.append(BETA_HEADER, header_value("anthropic_beta", &added.join(","))?);
    }
    Ok(with_model(request, model, streamed))
}

/// Rewrites Anthropic's token count in Bedrock's form.
pub fn input_tokens(reply: &[u8]) -> Option<Bytes> {
    let tokens = parse(reply).ok()?.get("input_tokens")?;
    Some(object! {"inputTokens": Json::verbatim(tokens)}.into())
}
