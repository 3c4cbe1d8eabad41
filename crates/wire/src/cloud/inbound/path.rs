//! Recognises the clouds' paths, and reads what a request's head says about its caller.

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method};
use percent_encoding::percent_decode_str;

use super::{Action, Cloud, CloudRequest, CloudScope};
use crate::endpoint::has_dot_segments;
use crate::{Operation, Product};

const SIGV4: &str = "AWS4-HMAC-SHA256";
/// These belong to one signature, which does not hold for the request that Tidegate sends.
const SIGNATURE_HEADERS: [&str; 3] = ["x-amz-date", "x-amz-security-token", "x-amz-content-sha256"];

impl CloudRequest {
    /// `None` if the path is not a cloud's. Otherwise also replaces a SigV4 signature, which differs on each request,
    /// with the id of its access key, which identifies the caller.
    pub fn take(head: &mut Parts) -> Option<CloudRequest> {
        let (method, path) = (&head.method, head.uri.path());
        let mut request = bedrock(method, path).or_else(|| vertex(method, path)).filter(|_| !has_dot_segments(path))?;
        if request.scope.cloud == Cloud::Bedrock {
            request.scope.region = replace_signature(&mut head.headers);
        }
        Some(request)
    }
}

/// Returns the region that the request was signed for.
fn replace_signature(headers: &mut HeaderMap) -> Option<String> {
    let signature = headers.get(AUTHORIZATION)?.to_str().ok()?.strip_prefix(SIGV4)?;
    // The credential is `KEY_ID/DATE/REGION/SERVICE/aws4_request`.
    let mut credential = signature.split_once("Credential=")?.1.split('/');
    let mut stand_in = HeaderValue::try_from(format!("{SIGV4} {}", credential.next()?)).ok()?;
    let region = credential.nth(1).filter(|region| is_name(region)).map(str::to_owned);
    stand_in.set_sensitive(true);
    headers.insert(AUTHORIZATION, stand_in);
    for name in SIGNATURE_HEADERS {
        headers.remove(name);
    }
    region
}

/// Whether `text` is safe in a host name. A region becomes part of one.
fn is_name(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn decoded(model: &str) -> Option<String> {
    Some(percent_decode_str(model).decode_utf8().ok()?.into_owned()).filter(|model| !model.is_empty())
}

fn forward(method: &Method, path: String) -> Action {
    let operation = if method == Method::POST { Operation::Counted(Product::Other) } else { Operation::Free };
    Action::Forward { path, operation }
}

fn bedrock(method: &Method, path: &str) -> Option<CloudRequest> {
    let action = match path.strip_prefix("/model/") {
        Some(rest) if method == Method::POST => {
            let (model, action) = rest.rsplit_once('/')?;
            let (model, streamed) = (decoded(model)?, action.ends_with("-stream"));
            match action {
                "invoke" | "invoke-with-response-stream" => Action::Invoke { model, streamed },
                "converse" | "converse-stream" => Action::Converse { model, streamed },
                "count-tokens" => Action::BedrockCount { model },
                _ => return None,
            }
        }
        _ if matches!(path.split('/').nth(1)?, "guardrail" | "guardrail-checks" | "async-invoke") => {
            forward(method, path.to_owned())
        }
        _ => return None,
    };
    Some(CloudRequest { scope: CloudScope { cloud: Cloud::Bedrock, region: None, project: None }, action })
}

fn vertex(method: &Method, path: &str) -> Option<CloudRequest> {
    let path = ["/v1/", "/v1beta1/", "/"].into_iter().find_map(|version| path.strip_prefix(version))?;
    let (project, region, resource) = match path.strip_prefix("projects/") {
        Some(rest) => {
            let (project, rest) = rest.split_once('/')?;
            let (region, resource) = rest.strip_prefix("locations/")?.split_once('/')?;
            // An older project's id has a domain, as in `example.com:name`.
            let project = decoded(project).filter(|project| project.split(['.', ':']).all(is_name))?;
            (Some(project), Some(is_name(region).then(|| region.to_owned())?), resource)
        }
        None => (None, None, path.starts_with("publishers/").then_some(path)?),
    };
    // The gateway's own sign-in must not reach the rest of Vertex, such as its training jobs.
    if !matches!(resource.split('/').next()?, "publishers" | "cachedContents") {
        return None;
    }
    let action = model_call(resource).filter(|_| method == Method::POST);
    let action = action.unwrap_or_else(|| forward(method, format!("/{resource}")));
    Some(CloudRequest { scope: CloudScope { cloud: Cloud::Vertex, region, project }, action })
}

fn model_call(resource: &str) -> Option<Action> {
    let (publisher, call) = resource.strip_prefix("publishers/")?.split_once("/models/")?;
    let (model, action) = call.rsplit_once(':')?;
    let model = decoded(model)?;
    Some(match (publisher, action) {
        ("anthropic", "rawPredict") if model == "count-tokens" => Action::VertexClaudeCount,
        ("anthropic", "rawPredict" | "streamRawPredict") => {
            Action::VertexClaude { model, streamed: action != "rawPredict" }
        }
        ("google", "generateContent" | "streamGenerateContent" | "countTokens") => {
            Action::VertexGemini { path: format!("/v1beta/models/{call}"), is_count: action == "countTokens" }
        }
        _ => return None,
    })
}
