//! Rewrites a request for Vertex, as its SDKs would send it.

use bytes::Bytes;
use http::{HeaderMap, Uri};
use percent_encoding::AsciiSet;

use super::body::{self, RESERVED, path_segment};
use crate::json::{Result, refuse};
use crate::{Api, Operation};

const RESERVED_BUT_AT: &AsciiSet = &RESERVED.remove(b'@');

/// Returns the path with its query, and the body. `location` is `projects/P/locations/L`, and `uri` is where the
/// request would go at the model's own vendor.
pub fn request(
    operation: Operation,
    location: &str,
    model: &str,
    (uri, headers): (&Uri, &HeaderMap),
    body: &Bytes,
) -> Result<(String, Bytes)> {
    let name = path_segment(model.strip_prefix("models/").unwrap_or(model), RESERVED_BUT_AT)?;
    let (is_count, claude) = (matches!(operation, Operation::CountTokens(_)), "publishers/anthropic/models");
    match operation {
        Operation::Governed(Api::Messages) | Operation::CountTokens(Api::Messages) => {
            let mut request = body::parse(body)?;
            request.skip(&["model"]);
            let version = body::take_version(&mut request, headers, "vertex-2023-10-16")?;
            let is_streamed = request.get("stream").is_some_and(|stream| stream.is_true());
            let action = if is_streamed && !is_count { "streamRawPredict" } else { "rawPredict" };
            let path = format!("/v1/{location}/{claude}/{}:{action}", if is_count { "count-tokens" } else { &name });
            let added = object! {"anthropic_version": version, "model": is_count.then_some(model)};
            Ok((path, body::write(added, &request)))
        }
        Operation::Governed(Api::Generate) | Operation::CountTokens(Api::Generate) => {
            let action = uri.path().rsplit(':').next().unwrap_or_default();
            let query = uri.query().filter(|query| query.contains("alt=sse")).map_or("", |_| "?alt=sse");
            let path = format!("/v1beta1/{location}/publishers/google/models/{name}:{action}{query}");
            Ok((path, if is_count { unwrapped_count(body)? } else { body.clone() }))
        }
        _ => refuse("Vertex has no such operation"),
    }
}

/// Google's other API takes a whole request to count in `generateContentRequest`. Vertex takes its fields.
fn unwrapped_count(body: &Bytes) -> Result<Bytes> {
    let Some(request) = body::parse(body)?.camel_cased().get("generateContentRequest") else { return Ok(body.clone()) };
    let mut request = request.fields()?.camel_cased();
    request.0.retain(|(name, _)| matches!(&**name, "contents" | "systemInstruction" | "tools" | "generationConfig"));
    Ok(body::write(object! {}, &request))
}
