//! Rewrites a request for Bedrock, as its SDKs would send it.

use std::collections::HashSet;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::ACCEPT;
use http::{HeaderMap, HeaderValue};
use percent_encoding::AsciiSet;

use super::body::{self, RESERVED, path_segment};
use crate::json::{Json, Result, non_empty, refuse};
use crate::{Api, BETA_HEADER, Operation, betas};

/// Anthropic's SDK leaves the colon in a model's id as it is. AWS's own SDKs encode it.
const RESERVED_BUT_COLON: &AsciiSet = &RESERVED.remove(b':');
const MIN_COUNTED_CAP: u64 = 1024;

/// Returns the path and the body, and edits `headers`.
pub fn request(operation: Operation, model: &str, headers: &mut HeaderMap, body: &[u8]) -> Result<(String, Bytes)> {
    let mut request = body::parse(body)?;
    let is_streamed = request.take("stream").is_some_and(|stream| stream.is_true());
    request.skip(&["model"]);
    let mut all_betas = request.take_strings("anthropic_beta")?;
    let in_body: HashSet<_> = all_betas.iter().map(String::as_str).collect();
    let in_header: Vec<_> = betas(headers).filter(|beta| !in_body.contains(beta)).map(str::to_owned).collect();
    all_betas.extend(in_header);
    headers.remove(BETA_HEADER);
    if operation == Operation::Governed(Api::Converse) {
        headers.remove("anthropic-version");
        let action = if is_streamed { "converse-stream" } else { "converse" };
        return Ok((format!("/model/{}/{action}", path_segment(model, RESERVED)?), body::write(object! {}, &request)));
    }

    // Bedrock passes this header to the model, and rejects `text/event-stream`.
    headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
    let version = body::take_version(&mut request, headers, "bedrock-2023-05-31")?;
    let added = object! {"anthropic_version": version, "anthropic_beta": non_empty(&all_betas)};
    let (action, body) = match operation {
        Operation::Governed(Api::Messages) if is_streamed => {
            ("invoke-with-response-stream", body::write(added, &request))
        }
        Operation::Governed(Api::Messages) => ("invoke", body::write(added, &request)),
        Operation::CountTokens(Api::Messages) => {
            // Bedrock counts only a request that it could run, which needs a cap above the thinking budget.
            let cap = MIN_COUNTED_CAP.max(request.integer(&["thinking", "budget_tokens"]).saturating_add(1));
            let counted = body::write(added.with("max_tokens", (!request.has("max_tokens")).then_some(cap)), &request);
            let input = object! {"invokeModel": object! {"body": STANDARD.encode(counted)}};
            ("count-tokens", object! {"input": input}.into())
        }
        _ => return refuse("Bedrock has no such operation"),
    };
    Ok((format!("/model/{}/{action}", path_segment(model, RESERVED_BUT_COLON)?), body))
}

/// Rewrites Bedrock's token count in Anthropic's form.
pub fn token_count(reply: &[u8]) -> Option<Bytes> {
    let tokens = body::parse(reply).ok()?.get("inputTokens")?;
    Some(object! {"input_tokens": Json::verbatim(tokens)}.into())
}
