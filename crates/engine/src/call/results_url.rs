//! Rewrites a batch's `results_url` to point at the gateway. Anthropic returns an absolute URL, and its SDKs send their
//! API key to it.

use http::header::{CONTENT_LENGTH, HOST};
use http::request::Parts;
use serde_json::Value;
use tidegate_wire::Endpoint;

use crate::{Engine, Payload, Reply};

const BATCHES: &str = "/v1/messages/batches";

impl Engine {
    /// The scheme and host to put in `results_url`, or `None` if this request's reply cannot have one.
    pub(super) fn results_origin(&self, head: &Parts) -> Option<String> {
        head.uri.path().strip_prefix(BATCHES).filter(|rest| !rest.ends_with("/results"))?;
        let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        // The SDKs, which send `x-stainless-lang`, get a bare path and add their base URL. That works behind any proxy.
        let host = header(HOST.as_str()).filter(|_| header("x-stainless-lang").is_none());
        let is_secure = self.settings.tls.is_some() || header("x-forwarded-proto") == Some("https");
        Some(host.map(|host| format!("{}://{host}", if is_secure { "https" } else { "http" })).unwrap_or_default())
    }

    pub(super) async fn rewrite_results_urls(&self, reply: Reply, origin: &str, endpoint: &Endpoint) -> Reply {
        let (mut reply, json) = self.read_json(reply, endpoint).await;
        let Some(mut json) = json.and_then(|json| serde_json::from_slice::<Value>(&json).ok()) else { return reply };
        let batches = match json.get_mut("data") {
            Some(Value::Array(list)) => list.as_mut_slice(),
            _ => std::slice::from_mut(&mut json),
        };
        for batch in batches.iter_mut().filter(|batch| batch["results_url"].is_string()) {
            batch["results_url"] =
                format!("{origin}{BATCHES}/{}/results", batch["id"].as_str().unwrap_or_default()).into();
        }
        reply.headers_mut().remove(CONTENT_LENGTH);
        reply.map(|_| Payload::Whole(json.to_string().into()))
    }
}
