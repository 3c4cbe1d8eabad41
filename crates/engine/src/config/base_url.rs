//! A provider's address, and how a caller's path is joined to it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use http::Uri;
use http::uri::Scheme;

/// No message includes the URL, because it may contain a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BaseUrlError {
    #[error("a URL must start with http:// or https:// and name a host")]
    Malformed,
    #[error("a URL must not hold a user name, password or query; name the key's variable in `api_key_env`")]
    Credentials,
    #[error("this is the URL of one operation; leave out the `{0}` at its end")]
    Operation(&'static str),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseUrl {
    /// Scheme, host and port.
    origin: Uri,
    /// Has no trailing slash.
    path: String,
    /// In OpenAI calls, `path` replaces the request's `/v1` prefix. Otherwise it goes before that prefix.
    replaces_v1: bool,
    is_default: bool,
    is_private: bool,
}

impl FromStr for BaseUrl {
    type Err = BaseUrlError;

    fn from_str(text: &str) -> Result<BaseUrl, BaseUrlError> {
        let uri: Uri = text.trim().parse().map_err(|_| BaseUrlError::Malformed)?;
        let scheme = uri.scheme().filter(|scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme));
        let authority = uri.authority().filter(|authority| !authority.host().is_empty());
        let (scheme, authority) = scheme.zip(authority).ok_or(BaseUrlError::Malformed)?;
        if authority.as_str().contains('@') || uri.query().is_some() {
            return Err(BaseUrlError::Credentials);
        }
        if authority.port_u16().is_none() && authority.as_str() != authority.host() {
            return Err(BaseUrlError::Malformed);
        }
        let path = uri.path().trim_end_matches('/').to_owned();
        let operations = ["/chat/completions", "/responses", "/embeddings", "/messages"];
        if let Some(operation) = operations.into_iter().find(|operation| path.ends_with(operation)) {
            return Err(BaseUrlError::Operation(operation));
        }
        let origin = format!("{scheme}://{authority}").parse().map_err(|_| BaseUrlError::Malformed)?;
        let (replaces_v1, is_private) = (path.split('/').any(is_version), is_private(authority.host()));
        Ok(BaseUrl { origin, replaces_v1, path, is_default: false, is_private })
    }
}

fn is_private(host: &str) -> bool {
    const PRIVATE_DOMAINS: [&str; 7] = ["localhost", "local", "internal", "lan", "svc", "arpa", "test"];
    match host.trim_matches(['[', ']']).parse() {
        Ok(IpAddr::V4(ip)) => ip.is_loopback() || ip.is_private() || ip.is_unspecified(),
        Ok(IpAddr::V6(ip)) => ip.is_loopback() || ip.is_unique_local(),
        Err(_) => host.rsplit_once('.').is_none_or(|(_, domain)| PRIVATE_DOMAINS.contains(&domain)),
    }
}

fn is_version(segment: &str) -> bool {
    matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..])
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}{}", self.origin.scheme_str().unwrap_or_default(), self.authority(), self.path)
    }
}

impl BaseUrl {
    /// Uses the URL as the OpenAI SDKs do: paths such as `/chat/completions` are appended to it with no `/v1` between.
    pub fn as_openai_base(self) -> BaseUrl {
        BaseUrl { replaces_v1: true, ..self }
    }

    /// Whether the host is this machine or on a private network.
    pub(crate) fn is_private(&self) -> bool {
        self.is_private
    }

    pub(super) fn marked_default(self) -> BaseUrl {
        BaseUrl { is_default: true, ..self }
    }

    /// Whether this is a vendor's default address, as opposed to a configured one.
    pub(crate) fn is_default(&self) -> bool {
        self.is_default
    }

    pub fn origin(&self) -> &Uri {
        &self.origin
    }

    /// The path without its optional trailing version, such as `/v1`.
    pub(crate) fn path(&self) -> &str {
        self.path.rsplit_once('/').filter(|(_, last)| is_version(last)).map_or(&self.path, |(root, _)| root)
    }

    pub(crate) fn authority(&self) -> &str {
        self.origin.authority().map_or("", |authority| authority.as_str())
    }

    /// The provider's path for a caller's `path`.
    pub(crate) fn join(&self, path: &str, is_openai_dialect: bool) -> String {
        let root = self.path();
        match path.strip_prefix("/v1/") {
            Some(rest) if is_openai_dialect && self.replaces_v1 => [&self.path, "/", rest].concat(),
            _ if path.starts_with("/openai/") => [root.strip_suffix("/openai").unwrap_or(root), path].concat(),
            _ => [root, path].concat(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_join_however_the_url_was_typed() {
        for (base, path, openai, joined) in [
            ("http://h", "/v1/messages", false, "/v1/messages"),
            ("http://h/v1/", "/v1/messages", false, "/v1/messages"),
            ("http://h/", "/v1/embeddings", true, "/v1/embeddings"),
            ("http://h/v1", "/v1beta/models", false, "/v1beta/models"),
            ("http://h/v1beta", "/upload/v1beta/files", false, "/upload/v1beta/files"),
            ("http://h/anthropic", "/v1/messages", false, "/anthropic/v1/messages"),
            ("http://h/v1/account/anthropic", "/v1/messages", false, "/v1/account/anthropic/v1/messages"),
            ("http://h/openai/v1", "/v1/models", true, "/openai/v1/models"),
            ("http://h/v1beta/openai/", "/v1/models", true, "/v1beta/openai/models"),
            ("http://h/api/paas/v4", "/v1/models", true, "/api/paas/v4/models"),
            ("http://h/openai/v1", "/openai/deployments/d/embeddings", true, "/openai/deployments/d/embeddings"),
            ("http://h/v1", "/openai/v1/responses", true, "/openai/v1/responses"),
        ] {
            assert_eq!(base.parse::<BaseUrl>().unwrap().join(path, openai), joined, "{base}");
        }
        assert_eq!("http://h/x".parse::<BaseUrl>().unwrap().as_openai_base().join("/v1/models", true), "/x/models");
    }

    #[test]
    fn invalid_urls_are_refused() {
        for (text, error) in [
            ("api.openai.com/v1", BaseUrlError::Malformed),
            ("ftp://h", BaseUrlError::Malformed),
            ("http://h:99999", BaseUrlError::Malformed),
            ("https://user:pass@h", BaseUrlError::Credentials),
            ("https://h/v1?key=k", BaseUrlError::Credentials),
            ("https://h/v1/chat/completions", BaseUrlError::Operation("/chat/completions")),
        ] {
            assert_eq!(text.parse::<BaseUrl>(), Err(error), "{text}");
        }
    }
}
