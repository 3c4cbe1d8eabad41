//! Requests from and to Bedrock and Vertex.

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use tidegate_wire::cloud::{CloudRequest, bedrock, bedrock_error, input_tokens, vertex};

use super::*;

const PATHS: [&str; 6] = [
    "/model/m/invoke-with-response-stream",
    "/model/m/converse",
    "/model/m/count-tokens",
    "/v1/projects/p/locations/l/publishers/anthropic/models/m:rawPredict",
    "/v1/projects/p/locations/l/publishers/anthropic/models/count-tokens:rawPredict",
    "/v1/publishers/google/models/m:countTokens",
];
const CALL: &[u8] = br#"{"anthropic_version":"bedrock-2023-05-31","model":"other","messages":[]}"#;

pub fn check(headers: &HeaderMap, input: &[u8]) {
    check_inbound(input.trim_ascii(), headers, CALL);
    for path in PATHS {
        // The model in the path is the one that the Tidegate key and the budget are checked against.
        if let Some((api, body)) = check_inbound(path.as_bytes(), headers, input)
            && let Ok(scanned) = scan(api, &body)
        {
            assert_eq!(scanned.model.as_deref(), Some("m"));
            assert!(path.ends_with("rawPredict") || scanned.demand.streamed == path.ends_with("-stream"));
        }
    }
    if let Ok(scanned) = scan(Api::Messages, input) {
        check_outbound(scanned.model.as_deref().unwrap_or("m"), scanned.demand.streamed, headers, input);
    }
    check_error(headers, input);
    [input_tokens(input), bedrock::token_count(input)].iter().flatten().for_each(|count| assert_json(count));
}

fn head_of(path: &[u8], headers: &HeaderMap) -> Option<Parts> {
    let mut head = Request::post(path).body(()).ok()?.into_parts().0;
    head.headers = headers.clone();
    Some(head)
}

/// Returns the API and the new body of a model call.
fn check_inbound(path: &[u8], headers: &HeaderMap, body: &[u8]) -> Option<(Api, Bytes)> {
    let mut head = head_of(path, headers)?;
    let request = CloudRequest::take(&mut head)?;
    let (endpoint, body) = checked_ok(request.rewrite(&mut head, body))?;
    assert!(!head.uri.path().split('/').any(|segment| segment == ".."), "{}", head.uri);
    let is_free = matches!(endpoint.operation, Operation::Free | Operation::CountTokens(_));
    assert_eq!(request.is_billable(), !is_free, "{}", head.uri);
    // A region becomes part of a host name, and a project part of a path.
    let scope = endpoint.cloud.unwrap();
    assert!(scope.region.iter().chain(&scope.project).all(|name| !name.contains(['/', '@', '?', '#', '%'])));
    assert!(scope.region.is_none_or(|region| !region.contains(['.', ':'])));
    let body = body?;
    assert_scans(Api::Messages, &body);
    assert_eq!(head.headers["content-length"], body.len().to_string());
    if let Operation::Governed(api) = endpoint.operation { Some((api, body)) } else { None }
}

/// A request that is written for a cloud, and read as one from a cloud's SDK, is the same call again.
fn check_outbound(model: &str, streamed: bool, headers: &HeaderMap, body: &[u8]) {
    let (uri, shared) = (http::Uri::from_static("/v1beta/models/m:countTokens"), Bytes::copy_from_slice(body));
    let to_vertex = |operation| vertex::request(operation, "projects/p/locations/l", model, (&uri, headers), &shared);
    let to_bedrock = |operation| bedrock::request(operation, model, &mut headers.clone(), body);
    let counts = [to_vertex(Operation::CountTokens(Api::Generate)), to_bedrock(Operation::CountTokens(Api::Messages))];
    counts.into_iter().filter_map(checked_ok).for_each(|(_, count)| assert_json(&count));

    let [messages, converse] = [Api::Messages, Api::Converse].map(Operation::Governed);
    for (path, written) in
        [to_vertex(messages), to_bedrock(messages), to_bedrock(converse)].into_iter().filter_map(checked_ok)
    {
        assert_json(&written);
        let action = path.rsplit([':', '/']).next().unwrap();
        assert_eq!(action.contains("stream"), streamed, "{path}");
        let Some((api, read)) = check_inbound(path.as_bytes(), &HeaderMap::new(), &written) else { continue };
        let scanned = scan(api, &read).unwrap();
        assert_eq!(scanned.demand.streamed, streamed);
        assert!(model.starts_with("models/") || scanned.model.as_deref() == Some(model), "{path}");
        let without_head = |json| {
            let mut fields = value_of(json)?.as_object()?.clone();
            fields.retain(|name, _| !["model", "stream", "anthropic_version", "anthropic_beta"].contains(&&**name));
            Some(fields)
        };
        assert!(without_head(body).is_none_or(|fields| Some(fields) == without_head(&read)), "{read:?}");
    }
}

fn check_error(headers: &HeaderMap, body: &[u8]) {
    let mut head = Response::new(()).into_parts().0;
    (head.status, head.headers) = (StatusCode::BAD_REQUEST, headers.clone());
    if let Some(converted) = bedrock_error(&mut head, body, None) {
        assert!(value_of(&converted).unwrap()["message"].is_string());
        assert!(!head.status.is_success() && head.headers.contains_key("x-amzn-errortype"));
    }
}
