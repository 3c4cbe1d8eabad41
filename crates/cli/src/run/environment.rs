//! The variables that point the official SDKs at the gateway.

use std::net::SocketAddr;

use anyhow::Context;
use tidegate_engine::config::{BaseUrl, Kind, Settings};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// For each vendor: the SDK's own variable, then the one that LangChain and LiteLLM read, and the gateway's path.
const BASE_URLS: [(Kind, &[&str], &str); 4] = [
    (Kind::Openai, &["OPENAI_BASE_URL", "OPENAI_API_BASE"], "/v1"),
    (Kind::Azure, &["AZURE_OPENAI_ENDPOINT"], ""),
    (Kind::Anthropic, &["ANTHROPIC_BASE_URL"], ""),
    (Kind::Gemini, &["GOOGLE_GEMINI_BASE_URL"], ""),
];

/// Makes each base URL that is already set the upstream of its own dialect. The rest go to their vendors.
pub fn adopt_upstreams(settings: &mut Settings) -> anyhow::Result<()> {
    for (vendor, names, _) in BASE_URLS {
        if let Some((name, url)) = names.iter().find_map(|name| Some((name, variable(name)?))) {
            let base: BaseUrl = url.parse().context(*name)?;
            settings.send_dialect_to(vendor, if vendor == Kind::Openai { base.as_openai_base() } else { base });
        }
    }
    settings.add_vendors();
    Ok(())
}

pub fn for_child(gateway: SocketAddr) -> Vec<(&'static str, String)> {
    let uses_azure = variable("AZURE_OPENAI_ENDPOINT").is_some();
    let mut variables = Vec::new();
    for (vendor, names, path) in BASE_URLS {
        let set_anyway = match vendor {
            Kind::Azure => false,
            // The Node SDK's Azure client refuses to start with both an endpoint and this base URL.
            Kind::Openai => !uses_azure || variable("OPENAI_API_KEY").is_some(),
            _ => true,
        };
        let wanted =
            names.iter().enumerate().filter(|(index, name)| (*index == 0 && set_anyway) || variable(name).is_some());
        variables.extend(wanted.map(|(_, name)| (*name, format!("http://{gateway}{path}"))));
    }
    // A proxy elsewhere cannot reach this machine's loopback.
    if ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"].into_iter().any(|name| variable(name).is_some()) {
        let exempt = variable("no_proxy").or(variable("NO_PROXY"));
        if exempt.as_deref() != Some("*") {
            let list = exempt.into_iter().chain([gateway.ip().to_string()]).collect::<Vec<_>>().join(",");
            variables.extend([("NO_PROXY", list.clone()), ("no_proxy", list)]);
        }
    }
    variables
}
