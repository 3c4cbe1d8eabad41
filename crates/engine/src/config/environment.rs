//! The environment variables from which the official SDKs read their base URLs and API keys.

use std::net::SocketAddr;

use tidegate_wire::{Dialect, Endpoint};

use super::{BaseUrl, BaseUrlError, Key, Kind, Settings};

/// Looks up an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

#[derive(Debug, thiserror::Error)]
#[error("{0}: {1}")]
pub struct VariableError(pub &'static str, pub BaseUrlError);

/// The first of `names` that is set and not blank, with its value.
pub(super) fn first_set(names: &[&'static str], variables: Variables) -> Option<(&'static str, String)> {
    names.iter().find_map(|name| Some((*name, variables(name).filter(|value| !value.trim().is_empty())?)))
}

/// For each vendor: its base URL variables (the SDK's, then LangChain's and LiteLLM's), and the path that follows the
/// gateway's address in them.
const BASE_URLS: [(Kind, &[&str], &str); 4] = [
    (Kind::Openai, &["OPENAI_BASE_URL", "OPENAI_API_BASE"], "/v1"),
    (Kind::Azure, &["AZURE_OPENAI_ENDPOINT"], ""),
    (Kind::Anthropic, &["ANTHROPIC_BASE_URL"], ""),
    (Kind::Gemini, &["GOOGLE_GEMINI_BASE_URL"], ""),
];

/// The base URL that the environment gives to the SDK of `vendor`.
pub(super) fn base_url(vendor: Kind, variables: Variables) -> Result<Option<BaseUrl>, VariableError> {
    let names = BASE_URLS.iter().find(|(kind, ..)| *kind == vendor).map_or(&[][..], |(_, names, _)| names);
    let Some((name, url)) = first_set(names, variables) else { return Ok(None) };
    let base: BaseUrl = url.parse().map_err(|error| VariableError(name, error))?;
    Ok(Some(if vendor == Kind::Openai { base.as_openai_base() } else { base }))
}

/// The variables that the SDK of `vendor` reads its API key from, in the order that it tries them.
pub(super) fn key_names(vendor: Kind) -> &'static [&'static str] {
    match vendor {
        Kind::Openai => &["OPENAI_API_KEY"],
        Kind::Azure => &["AZURE_OPENAI_API_KEY"],
        Kind::Anthropic => &["ANTHROPIC_API_KEY"],
        Kind::Gemini => &["GOOGLE_API_KEY", "GEMINI_API_KEY"],
        _ => &[],
    }
}

pub(super) fn key(vendor: Kind, variables: Variables) -> Option<String> {
    first_set(key_names(vendor), variables).map(|(_, key)| key)
}

/// The header, with the API key from the environment, that an SDK would send to `endpoint`.
pub fn key_for(endpoint: &Endpoint, variables: Variables) -> Option<(http::HeaderName, http::HeaderValue)> {
    let vendor = match endpoint.dialect {
        Dialect::OpenAi if endpoint.azure => Kind::Azure,
        Dialect::OpenAi => Kind::Openai,
        Dialect::Anthropic => Kind::Anthropic,
        Dialect::Gemini => Kind::Gemini,
    };
    vendor_key(vendor, variables)?.header()
}

pub(crate) fn vendor_key(vendor: Kind, variables: Variables) -> Option<Key> {
    Key::new(vendor, "", key(vendor, variables)?.trim())
}

/// Sends each dialect's calls to the base URL that the environment sets for it, or else to its vendor's default URL.
pub fn adopt_upstreams(settings: &mut Settings, variables: Variables) -> Result<(), VariableError> {
    for (vendor, ..) in BASE_URLS {
        if let Some(base) = base_url(vendor, variables)? {
            settings.send_dialect_to(vendor, base);
        }
    }
    settings.add_vendors();
    Ok(())
}

/// The variables that point the SDKs, and the Python package's `scope`, at a gateway.
pub fn gateway_env_overrides(gateway: SocketAddr, variables: Variables) -> Vec<(&'static str, String)> {
    let variable = |name| first_set(&[name], variables).map(|(_, value)| value);
    let uses_azure = variable("AZURE_OPENAI_ENDPOINT").is_some();
    let mut overrides = vec![("TIDEGATE_URL", format!("http://{gateway}"))];
    for (vendor, names, path) in BASE_URLS {
        let set_if_missing = match vendor {
            Kind::Azure => false,
            // The Node SDK's Azure client refuses to start with both an endpoint and this base URL.
            Kind::Openai => !uses_azure || variable("OPENAI_API_KEY").is_some(),
            _ => true,
        };
        // The gateway forwards calls to the address in the first variable that is set, so override only the variables
        // with that address. Overriding another would send its client's API key to the wrong server.
        let address = |name| variable(name).map(|url| url.trim().trim_end_matches('/').to_owned());
        let upstream = names.iter().find_map(|name| address(*name));
        let to_override = names.iter().enumerate().filter(|(index, name)| match &upstream {
            Some(_) => address(**name) == upstream,
            None => *index == 0 && set_if_missing,
        });
        overrides.extend(to_override.map(|(_, name)| (*name, format!("http://{gateway}{path}"))));
    }
    // Bypass any HTTP proxy, since it cannot reach this machine's loopback address.
    if ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"].into_iter().any(|name| variable(name).is_some()) {
        let no_proxy = variable("no_proxy").or(variable("NO_PROXY"));
        if no_proxy.as_deref() != Some("*") {
            let list = no_proxy.into_iter().chain([gateway.ip().to_string()]).collect::<Vec<_>>().join(",");
            overrides.extend([("NO_PROXY", list.clone()), ("no_proxy", list)]);
        }
    }
    overrides
}
