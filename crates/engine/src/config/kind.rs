//! The kinds of provider and their default behaviour, which applies until response headers show otherwise.

use serde::Deserialize;
use tidegate_policy::{InputBasis, Metering, Period, Refill, ResetTimeZone, Resource, TokenRule};
use tidegate_wire::Dialect;
use tidegate_wire::cloud::Cloud;

use super::BaseUrl;

macro_rules! kinds {
    ($($kind:ident $name:literal $url:expr,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
        pub enum Kind {
            $(#[serde(rename = $name)] $kind,)*
        }

        impl Kind {
            const ALL: &[Kind] = &[$(Kind::$kind,)*];

            pub fn name(self) -> &'static str {
                match self { $(Kind::$kind => $name,)* }
            }

            pub(super) fn default_url(self) -> Option<BaseUrl> {
                let url: Option<&str> = match self { $(Kind::$kind => $url,)* };
                Some(url?.parse::<BaseUrl>().ok()?.marked_default())
            }
        }
    };
}

kinds! {
    Openai "openai" Some("https://api.openai.com/v1"),
    Azure "azure" None,
    Anthropic "anthropic" Some("https://api.anthropic.com"),
    Gemini "gemini" Some("https://generativelanguage.googleapis.com"),
    Bedrock "bedrock" None,
    Vertex "vertex" None,
    Groq "groq" Some("https://api.groq.com/openai/v1"),
    Openrouter "openrouter" Some("https://openrouter.ai/api/v1"),
    Mistral "mistral" Some("https://api.mistral.ai/v1"),
    Cerebras "cerebras" Some("https://api.cerebras.ai/v1"),
    Together "together" Some("https://api.together.xyz/v1"),
    Deepseek "deepseek" Some("https://api.deepseek.com/v1"),
    Xai "xai" Some("https://api.x.ai/v1"),
    Ollama "ollama" Some("http://127.0.0.1:11434/v1"),
    OpenaiCompatible "openai-compatible" None,
}

impl Kind {
    /// The kind of the OpenAI-dialect provider at `base`.
    pub(super) fn at(base: &BaseUrl) -> Kind {
        let has_origin = |kind: &&Kind| kind.default_url().is_some_and(|url| url.origin() == base.origin());
        let known = Kind::ALL.iter().filter(|kind| kind.dialect() == Dialect::OpenAi).find(has_origin);
        known.copied().unwrap_or(Kind::OpenaiCompatible)
    }

    pub(crate) fn cloud(self) -> Option<Cloud> {
        match self {
            Kind::Bedrock => Some(Cloud::Bedrock),
            Kind::Vertex => Some(Cloud::Vertex),
            _ => None,
        }
    }

    /// Vertex also speaks Anthropic's dialect, for Claude.
    pub fn dialect(self) -> Dialect {
        match self {
            Kind::Anthropic | Kind::Bedrock => Dialect::Anthropic,
            Kind::Gemini | Kind::Vertex => Dialect::Gemini,
            _ => Dialect::OpenAi,
        }
    }

    /// Whether both kinds accept the same paths and the same type of API key.
    pub(super) fn has_same_api(self, other: Kind) -> bool {
        let api = |kind: Kind| (kind.dialect(), kind == Kind::Azure, kind.cloud());
        api(self) == api(other)
    }

    pub(crate) fn metering(self) -> Metering {
        let (rule, input) = match self {
            Kind::Openai => (TokenRule::Larger, InputBasis::Tokens),
            Kind::Azure | Kind::Cerebras => (TokenRule::Sum, InputBasis::Tokens),
            Kind::Groq => (TokenRule::Sum, InputBasis::Uncached),
            Kind::Anthropic => (TokenRule::Used, InputBasis::Uncached),
            Kind::Bedrock => (TokenRule::Reserved, InputBasis::Uncached),
            Kind::Gemini => (TokenRule::Input, InputBasis::Tokens),
            _ => (TokenRule::Used, InputBasis::Tokens),
        };
        Metering { rule, input, output_weight: 1 }
    }

    pub(super) fn refill(self, resource: Resource, period: Period) -> Refill {
        match (self, resource, period) {
            (Kind::Gemini, _, Period::Day) => Refill::AtMidnight(ResetTimeZone::Pacific),
            (_, _, Period::Day) => Refill::AtMidnight(ResetTimeZone::Utc),
            (Kind::Azure, Resource::Requests, _) => Refill::Continuous { burst: 1.0 },
            (Kind::Azure | Kind::Gemini | Kind::Mistral | Kind::Openrouter, ..) => Refill::Window,
            _ => Refill::Continuous { burst: 60.0 },
        }
    }

    /// Whether the vendor documents a prompt cache that needs no marks, and that a repeated prefix can count on.
    pub(crate) fn has_automatic_cache(self) -> bool {
        matches!(self, Kind::Openai | Kind::Azure | Kind::Deepseek)
    }

    pub(crate) fn may_be_self_hosted(self) -> bool {
        matches!(self, Kind::Ollama | Kind::OpenaiCompatible)
    }

    /// Whether the provider offers OpenAI's Responses API.
    pub(crate) fn has_responses(self) -> bool {
        !matches!(self, Kind::Mistral | Kind::Cerebras | Kind::Deepseek | Kind::Together)
    }

    /// Whether a chat stream reports usage only when asked.
    pub(crate) fn needs_stream_usage_option(self) -> bool {
        !matches!(self, Kind::Groq | Kind::Openrouter | Kind::Mistral | Kind::Cerebras)
    }

    /// The vendor that issued an API key, judged by its prefix.
    pub(crate) fn issuer_of(key: &[u8]) -> Option<Kind> {
        let prefixes = [
            ("sk-ant-", Kind::Anthropic),
            ("sk-or-", Kind::Openrouter),
            ("sk-proj-", Kind::Openai),
            ("AIza", Kind::Gemini),
            ("gsk_", Kind::Groq),
            ("xai-", Kind::Xai),
        ];
        prefixes.into_iter().find(|(prefix, _)| key.starts_with(prefix.as_bytes())).map(|(_, kind)| kind)
    }
}
