//! Infers the intended vendor from a request's headers and query.

use http::header::{AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Uri};

use super::Dialect;

/// A set of vendors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Vendors(u8);

const ALL_VENDORS: [Dialect; 3] = [Dialect::OpenAi, Dialect::Anthropic, Dialect::Gemini];

impl Vendors {
    pub const NONE: Vendors = Vendors(0);

    pub const fn of(vendor: Dialect) -> Vendors {
        Vendors(1 << vendor as u8)
    }

    pub const fn or(self, other: Vendors) -> Vendors {
        Vendors(self.0 | other.0)
    }

    pub fn and(self, other: Vendors) -> Vendors {
        Vendors(self.0 & other.0)
    }

    pub fn has(self, vendor: Dialect) -> bool {
        self.and(Vendors::of(vendor)) != Vendors::NONE
    }

    pub fn single(self) -> Option<Dialect> {
        ALL_VENDORS.into_iter().find(|vendor| self == Vendors::of(*vendor))
    }

    fn matching(predicate: impl Fn(Dialect) -> bool) -> Option<Vendors> {
        ALL_VENDORS.into_iter().filter(|vendor| predicate(*vendor)).map(Vendors::of).reduce(Vendors::or)
    }
}

pub(super) struct VendorHints {
    pub vendors: Vendors,
    /// The hint is `x-tidegate-vendor`, an SDK's user agent or a vendor's own header. The API key's format or header
    /// is weaker evidence, because compatible servers accept API keys in many headers.
    pub is_certain: bool,
}

pub(super) fn has_parameter(uri: &Uri, name: &str) -> bool {
    uri.query().is_some_and(|query| query.split('&').any(|pair| pair.split('=').next() == Some(name)))
}

impl VendorHints {
    pub fn from_request(uri: &Uri, headers: &HeaderMap) -> VendorHints {
        let value = |name: &str| headers.get(name).map_or(&[][..], HeaderValue::as_bytes);
        let user_agent = value(USER_AGENT.as_str());
        let user_agent = user_agent.strip_prefix(b"Async").unwrap_or(user_agent);
        let by_override = |vendor: Dialect| value("x-tidegate-vendor").eq_ignore_ascii_case(vendor.name().as_bytes());
        let starts_with_any = |names: &[&str]| names.iter().any(|name| user_agent.starts_with(name.as_bytes()));
        let by_sdk = |vendor| match vendor {
            Dialect::OpenAi => starts_with_any(&["OpenAI/", "AzureOpenAI/", "codex"]),
            Dialect::Anthropic => starts_with_any(&["Anthropic", "claude-cli/"]),
            Dialect::Gemini => starts_with_any(&["google-genai", "GeminiCLI"]),
        };
        let by_header = |vendor| {
            let prefix = match vendor {
                Dialect::OpenAi => "openai-",
                Dialect::Anthropic => "anthropic-",
                Dialect::Gemini => "x-goog-",
            };
            headers.keys().any(|name| name.as_str().starts_with(prefix))
        };
        let bearer = value(AUTHORIZATION.as_str()).strip_prefix(b"Bearer ").unwrap_or_default();
        let by_key = |vendor| match vendor {
            Dialect::OpenAi => {
                bearer.starts_with(b"sk-proj-") || headers.contains_key("api-key") || has_parameter(uri, "api-version")
            }
            Dialect::Anthropic => bearer.starts_with(b"sk-ant-") || headers.contains_key("x-api-key"),
            Dialect::Gemini => bearer.starts_with(b"AIza") || bearer.starts_with(b"ya29.") || has_parameter(uri, "key"),
        };
        let certain = Vendors::matching(by_override)
            .or_else(|| Vendors::matching(by_sdk))
            .or_else(|| Vendors::matching(by_header));
        VendorHints {
            vendors: certain.or_else(|| Vendors::matching(by_key)).unwrap_or(Vendors::NONE),
            is_certain: certain.is_some(),
        }
    }
}

impl Dialect {
    /// Infers the caller's dialect from its headers and query. Defaults to OpenAI.
    pub fn of_caller(uri: &Uri, headers: &HeaderMap) -> Dialect {
        VendorHints::from_request(uri, headers).vendors.single().unwrap_or(Dialect::OpenAi)
    }
}
