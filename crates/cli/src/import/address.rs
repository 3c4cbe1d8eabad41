//! Turns LiteLLM's `api_base` into a kind of provider and a `base_url`.

use tidegate_engine::config::BaseUrl;

use super::notes::Heading;
use super::section::{Reason, Section};
use super::variables::holds_secret;
use super::vendors::{COMPATIBLE, Vendor};

/// Hosts that have a kind of their own, which knows their address, prices and rate limits.
const OWN_KINDS: [(&str, &str); 11] = [
    ("api.openai.com", "openai"),
    ("api.groq.com", "groq"),
    ("openrouter.ai", "openrouter"),
    ("api.mistral.ai", "mistral"),
    ("api.cerebras.ai", "cerebras"),
    ("api.together.xyz", "together"),
    ("api.together.ai", "together"),
    ("api.deepseek.com", "deepseek"),
    ("api.x.ai", "xai"),
    ("api.anthropic.com", "anthropic"),
    ("generativelanguage.googleapis.com", "gemini"),
];
const OPERATIONS: [&str; 6] =
    ["/chat/completions", "/responses", "/embeddings", "/v1/messages", "/api/chat", "/api/generate"];

pub struct Address {
    pub kind: &'static str,
    /// `None` for the kind's default.
    pub url: Option<String>,
    /// The Azure deployment that the address names.
    pub deployment: Option<String>,
}

pub fn read(params: &mut Section, vendor: &Vendor, model: &str, embeds: bool) -> Result<Address, Reason> {
    let context = params.context;
    let keys = ["api_base", "base_url", "aws_bedrock_runtime_endpoint"];
    let key = keys.into_iter().find(|key| params.has(key)).unwrap_or("api_base");
    let stated = params.text(key)?.or_else(|| context.variables.first_value(&vendor.url_variables, &context.notes));
    let mut address = match stated.as_deref().or(vendor.url) {
        Some(text) => interpret(text, vendor, model)?,
        None if [COMPATIBLE, "azure"].contains(&vendor.kind) => {
            return Err(format!("it has no `api_base`; add one or set {}, and import again", vendor.url_variables[0]));
        }
        None => Address { kind: vendor.kind, url: None, deployment: None },
    };
    // LiteLLM's clients ask for embeddings in OpenAI's format, which Tidegate does not translate.
    if embeds && address.kind == "gemini" {
        let url = address.url.as_deref().unwrap_or("https://generativelanguage.googleapis.com");
        (address.kind, address.url) = (COMPATIBLE, Some(format!("{}/v1beta/openai", url.trim_end_matches("/v1beta"))));
    }
    let is_version = |segment: &str| matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..]);
    let path: Vec<_> = address.url.iter().flat_map(|url| url.split('/').skip(3)).collect();
    match (address.kind, path.iter().rposition(|segment| is_version(segment))) {
        (COMPATIBLE | "gemini", None) if address.url.is_some() => {
            params.note(Heading::Changed, key, "Tidegate adds the API's version, such as `/v1`, and LiteLLM did not");
        }
        ("gemini", Some(at)) if at + 1 < path.len() => {
            return Err("Tidegate calls Gemini under `/v1beta/models`, which its `api_base` does not lead to".into());
        }
        ("vertex", _) if !path.iter().all(|segment| is_version(segment)) => {
            return Err("its `api_base` is the path of one model, and Tidegate takes only Vertex AI's host".into());
        }
        _ => {}
    }
    Ok(address)
}

fn interpret(text: &str, vendor: &Vendor, model: &str) -> Result<Address, Reason> {
    let is_api_version = |(_, query): &(&str, &str)| query.starts_with("api-version=") && !query.contains('&');
    let url = text.split_once('?').filter(is_api_version).map_or(text, |(url, _)| url).trim_end_matches('/');
    let url = OPERATIONS.iter().find_map(|operation| url.strip_suffix(operation)).unwrap_or(url);
    let base: BaseUrl = url.parse().map_err(|error| format!("its `api_base` cannot be used: {error}"))?;
    let (origin, host) = (base.origin().to_string(), base.origin().host().unwrap_or_default());
    let (origin, whole) = (origin.trim_end_matches('/'), base.to_string());
    let path = whole.strip_prefix(origin).unwrap_or_default();
    // Cloudflare's addresses have an account's id in their paths, which is no secret.
    if holds_secret(path) && !host.ends_with(".cloudflare.com") {
        return Err("its `api_base` seems to hold a secret; add this provider by hand".into());
    }
    let before = |marker| format!("{origin}{}", path.split_once(marker).map_or(path, |(start, _)| start));
    let at = |kind, url| Address { kind, url: Some(url), deployment: None };
    let is_resource = [".services.ai.azure.com", ".openai.azure.com", ".cognitiveservices.azure.com"]
        .iter()
        .any(|domain| host.ends_with(domain));
    let has_same_api = |kind: &str| match vendor.kind {
        "anthropic" | "gemini" | "bedrock" | "vertex" => kind == vendor.kind,
        _ => !["anthropic", "gemini"].contains(&kind),
    };
    Ok(match vendor.name() {
        "azure" | "azure_ai" if model.contains("claude") => {
            at("anthropic", format!("{}/anthropic", if is_resource { origin.into() } else { before("/anthropic") }))
        }
        "azure_ai" if !is_resource => at(COMPATIBLE, whole.clone()),
        "azure" | "azure_ai" => {
            let deployment = path.split_once("/openai/deployments/").and_then(|(_, rest)| rest.split('/').next());
            let url = if is_resource { origin.into() } else { before("/openai") };
            Address { deployment: deployment.map(Into::into), ..at("azure", url) }
        }
        _ => match OWN_KINDS.into_iter().find(|(known, kind)| *known == host && has_same_api(kind)) {
            Some((_, kind)) => Address { kind, url: None, deployment: None },
            None if vendor.kind == "openai" && !host.ends_with(".api.openai.com") => at(COMPATIBLE, whole.clone()),
            None => at(vendor.kind, whole.clone()),
        },
    })
}
