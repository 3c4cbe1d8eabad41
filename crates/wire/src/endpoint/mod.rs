//! Identifies the vendor API and the operation that a request is for.

mod table;
mod vendor_hints;

use http::header::UPGRADE;
use http::{HeaderMap, Method, Uri};
use vendor_hints::{VendorHints, Vendors, has_parameter};

use crate::cloud::CloudScope;
use crate::{Api, Dialect};

/// The kind of paid work in a request that is passed through without queueing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    Images,
    Speech,
    Transcription,
    Video,
    Batch,
    /// The start of a session of an agent that the vendor runs for the caller, or a turn in such a session.
    Session,
    WebSocket,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// A model call, which is queued and rate-limited.
    Governed(Api),
    /// Takes a request body for this API, and returns its token count without running the model.
    CountTokens(Api),
    /// A request that is not queued but can cost money, so it is counted against budgets.
    Counted(Product),
    Free,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The format of the request and reply bodies.
    pub dialect: Dialect,
    /// The vendor that the request and its credentials are for. `None` if neither path nor headers identify one.
    pub vendor: Option<Dialect>,
    pub azure: bool,
    /// Set if the caller uses Bedrock's or Vertex's own paths.
    pub cloud: Option<Box<CloudScope>>,
    pub operation: Operation,
    /// Byte range of the model or Azure deployment name in the path.
    pub model: Option<std::ops::Range<usize>>,
    /// The path itself asks for a stream.
    pub streamed: bool,
    /// The version prefix, such as `/v1`, that the caller's path leaves out. Empty if the path has one.
    pub missing_version: &'static str,
}

/// Whether the path has `.` or `..` segments, which could let it escape its prefix on the server.
fn has_dot_segments(path: &str) -> bool {
    let decoded =
        if path.contains('%') { &path.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/") } else { path };
    decoded.split(['/', '\\']).any(|segment| segment == "." || segment == "..")
}

fn is_version(segment: &str) -> bool {
    matches!(segment, "v1" | "v1beta" | "v1alpha")
}

/// Splits a path into its first segment and the rest. A vendor's path with no version has an empty first segment.
fn split_root(path: &str) -> Option<(&str, &str)> {
    let path = path.strip_prefix('/').filter(|path| !has_dot_segments(path))?;
    match path.split_once('/') {
        Some((root, rest)) if is_version(root) => {
            // The version is repeated if a client adds it to a base URL that already ends in it.
            (!rest.split('/').next().is_some_and(is_version)).then_some((root, rest))
        }
        Some(split @ ("upload" | "download" | "ws" | "api" | "openai", _)) => Some(split),
        _ => (table::owners(path) != Vendors::NONE).then_some(("", path)),
    }
}

impl Endpoint {
    /// The model or deployment that the path names.
    pub fn model_in<'a>(&self, uri: &'a Uri) -> Option<&'a str> {
        self.model.clone().map(|span| &uri.path()[span])
    }

    /// Identifies a request's endpoint. `None` if no provider has such a path.
    pub fn of(method: &Method, uri: &Uri, headers: &HeaderMap) -> Option<Endpoint> {
        let path = uri.path();
        let (root, rest) = split_root(path)?;
        let rest = rest.trim_end_matches('/');
        let span = |part: &str| {
            let start = part.as_ptr() as usize - path.as_ptr() as usize;
            start..start + part.len()
        };
        let build = |vendor, operation| Endpoint { operation, ..Endpoint::at(vendor) };
        let after_version = || rest.split_once('/').map_or("", |(_, rest)| rest);
        let model_call = table::gemini_model_call(rest).filter(|_| root.is_empty() || is_version(root));
        let mut endpoint = match (root, model_call) {
            (_, Some((model, operation))) => Endpoint {
                model: Some(span(model)),
                streamed: rest.ends_with(":streamGenerateContent"),
                ..build(Dialect::Gemini, operation)
            },
            ("v1beta" | "v1alpha", _) => match rest.strip_prefix("openai/") {
                Some(rest) => Endpoint {
                    dialect: Dialect::OpenAi,
                    ..build(Dialect::Gemini, table::operation(rest, Dialect::OpenAi))
                },
                None => build(Dialect::Gemini, table::operation(rest, Dialect::Gemini)),
            },
            ("upload" | "download" | "ws", _) => {
                build(Dialect::Gemini, table::operation(after_version(), Dialect::Gemini))
            }
            ("api", _) if rest == "hello" => build(Dialect::Anthropic, Operation::Free),
            ("" | "v1" | "openai", _) => {
                let rest = if root == "openai" { rest.strip_prefix("v1/").unwrap_or(rest) } else { rest };
                let deployment = rest.strip_prefix("deployments/").and_then(|rest| rest.split_once('/'));
                // Anthropic also has `deployments/` paths. Under `/v1`, Azure's are those that end in an OpenAI path.
                let deployment =
                    deployment.filter(|(_, rest)| root == "openai" || table::owners(rest).has(Dialect::OpenAi));
                let rest = deployment.map_or(rest, |(_, rest)| rest);
                let has_azure_path = root == "openai" || deployment.is_some();
                let vendor = if has_azure_path { Some(Dialect::OpenAi) } else { vendor_of(method, rest, uri, headers) };
                let dialect = vendor.unwrap_or(Dialect::OpenAi);
                let has_azure_hint = || headers.contains_key("api-key") || has_parameter(uri, "api-version");
                Endpoint {
                    vendor,
                    azure: has_azure_path || (vendor == Some(Dialect::OpenAi) && has_azure_hint()),
                    model: deployment.map(|(name, _)| span(name)),
                    ..build(dialect, table::operation(rest, dialect))
                }
            }
            _ => return None,
        };
        if root.is_empty() {
            endpoint.missing_version = if endpoint.vendor == Some(Dialect::Gemini) { "/v1beta" } else { "/v1" };
        }
        if method != Method::POST {
            let opens_socket = headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
            endpoint.operation = if opens_socket { Operation::Counted(Product::WebSocket) } else { Operation::Free };
        }
        Some(endpoint)
    }

    /// An endpoint for `vendor`, with `Operation::Free` and no model.
    pub fn at(vendor: Dialect) -> Endpoint {
        let operation = Operation::Free;
        Endpoint {
            dialect: vendor,
            vendor: Some(vendor),
            azure: false,
            cloud: None,
            operation,
            model: None,
            streamed: false,
            missing_version: "",
        }
    }
}

/// Picks the vendor for a path under `/v1`, a prefix that all vendors share.
fn vendor_of(method: &Method, path: &str, uri: &Uri, headers: &HeaderMap) -> Option<Dialect> {
    // A model call's path determines its dialect, whichever client sends it.
    if let Some(vendor) = table::sole_vendor_of_call(path).filter(|_| method == Method::POST) {
        return Some(vendor);
    }
    let (owners, VendorHints { vendors: hinted, is_certain }) =
        (table::owners(path), VendorHints::from_request(uri, headers));
    let by_hint_alone = hinted.single().filter(|_| is_certain || owners == Vendors::NONE);
    // Anthropic and Gemini require their own headers, so a request with no hints is for OpenAI.
    let unhinted = (hinted == Vendors::NONE && owners.has(Dialect::OpenAi)).then_some(Dialect::OpenAi);
    by_hint_alone.or(owners.and(hinted).single()).or(owners.single()).or(unhinted)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(method: Method, uri: &str, header: &'static str) -> Option<Endpoint> {
        let headers = HeaderMap::from_iter([(http::HeaderName::from_static(header), "x".parse().unwrap())]);
        Endpoint::of(&method, &uri.parse().unwrap(), &headers)
    }

    #[test]
    fn inference_paths_are_governed_and_name_their_model() {
        for (uri, api, azure, model) in [
            ("/v1/chat/completions", Api::Chat, false, None),
            ("/v1/messages?beta=true", Api::Messages, false, None),
            ("/openai/deployments/prod/chat/completions?api-version=1", Api::Chat, true, Some("prod")),
            ("/v1/deployments/prod/embeddings?api-version=1", Api::Embeddings, true, Some("prod")),
            ("/openai/v1/responses", Api::Responses, true, None),
            ("/v1beta/models/main/flash:streamGenerateContent?alt=sse", Api::Generate, false, Some("main/flash")),
        ] {
            let found = endpoint(Method::POST, uri, "authorization").unwrap();
            assert_eq!((found.operation, found.azure), (Operation::Governed(api), azure), "{uri}");
            assert_eq!(found.model.map(|span| &uri[span]), model);
        }
    }

    #[test]
    fn headers_decide_the_vendor_of_shared_paths() {
        for (uri, header, dialect, azure) in [
            ("/v1/models", "authorization", Dialect::OpenAi, false),
            ("/v1/models", "anthropic-version", Dialect::Anthropic, false),
            ("/v1/files", "x-goog-api-key", Dialect::Gemini, false),
            ("/v1/models?key=k", "accept", Dialect::Gemini, false),
            ("/v1/files", "api-key", Dialect::OpenAi, true),
            ("/v1/chat/completions", "authorization", Dialect::OpenAi, false),
        ] {
            let found = endpoint(Method::GET, uri, header).unwrap();
            assert_eq!((found.dialect, found.azure, found.operation), (dialect, azure, Operation::Free), "{uri}");
        }
    }

    #[test]
    fn the_vendor_is_inferred_unless_ambiguous() {
        use Dialect::*;
        for (uri, header, vendor) in [
            ("/v1/oauth/token", "anthropic-beta", Some(Anthropic)),
            ("/v1/oauth/token", "accept", Some(Anthropic)),
            ("/v1/deployments/d/run", "anthropic-version", Some(Anthropic)),
            ("/v1/deployments/d/run", "authorization", Some(Anthropic)),
            ("/v1/interactions", "authorization", Some(Gemini)),
            ("/v1/decisions", "x-goog-api-key", Some(Gemini)),
            ("/v1/decisions", "authorization", Some(OpenAi)),
            ("/v1beta/openai/chat/completions", "authorization", Some(Gemini)),
            ("/v1/images/generations", "x-api-key", Some(OpenAi)),
            ("/v1/rerank", "openai-project", Some(OpenAi)),
            ("/v1/rerank", "anthropic-beta", Some(Anthropic)),
            ("/v1/rerank", "authorization", None),
            ("/v1/environments", "authorization", None),
        ] {
            let found = endpoint(Method::POST, uri, header).unwrap();
            assert_eq!((found.vendor, found.azure), (vendor, false), "{uri} with {header}");
        }
    }

    #[test]
    fn unknown_paths_and_path_traversal_have_no_endpoint() {
        for uri in [
            "/",
            "/metrics",
            "/v1/v1/messages",
            "/files/../admin",
            "/admin/x",
            "/v1/../admin",
            "/v1/%2E%2e/admin",
            "/v1/..%2Fadmin",
        ] {
            assert_eq!(endpoint(Method::POST, uri, "accept"), None, "{uri}");
        }
    }
}
