//! LiteLLM's providers, and how it tells one from a model's name.

use std::sync::LazyLock;

use super::section::Reason;
use super::variables::redact;

pub const COMPATIBLE: &str = "openai-compatible";

pub struct Vendor {
    prefixes: Vec<&'static str>,
    pub kind: &'static str,
    pub url: Option<&'static str>,
    pub key_variables: Vec<&'static str>,
    pub url_variables: Vec<&'static str>,
}

pub static VENDORS: LazyLock<Vec<Vendor>> = LazyLock::new(|| {
    let vendor = |line: &'static str| {
        let mut columns = line.split(' ').map(|column| column.split(',').filter(|item| *item != "-").collect());
        let [prefixes, kind, mut url, key_variables, url_variables]: [Vec<_>; 5] =
            std::array::from_fn(|_| columns.next().unwrap_or_default());
        Vendor { prefixes, kind: kind[0], url: url.pop(), key_variables, url_variables }
    };
    include_str!("vendors.txt").lines().filter(|line| !line.starts_with('#')).map(vendor).collect()
});

/// The starts of the model names that need no prefix, for each provider.
const BARE_NAMES: [(&str, &str); 4] = [
    ("openai", "gpt- chatgpt- o1 o3 o4 ft: codex- text-embedding-3 text-embedding-ada whisper- tts- dall-e omni-"),
    ("anthropic", "claude-"),
    ("vertex_ai", "gemini- text-embedding-0"),
    ("bedrock", "anthropic. amazon. meta. mistral. cohere. us. eu. apac. global."),
];

impl Vendor {
    pub fn name(&self) -> &'static str {
        self.prefixes[0]
    }

    fn named(prefix: &str) -> Option<&'static Vendor> {
        VENDORS.iter().find(|vendor| vendor.prefixes.contains(&prefix))
    }

    /// Splits LiteLLM's `model` into its provider and the provider's name for it. `stated` is `custom_llm_provider`.
    pub fn of<'a>(
        model: &'a str,
        stated: Option<&str>,
        has_address: bool,
    ) -> Result<(&'static Vendor, &'a str), Reason> {
        let unknown = |prefix: &str| {
            let advice = "if it has an OpenAI-compatible API, write the model as `openai/NAME` with an `api_base`";
            format!("Tidegate has no provider for `{}`; {advice}", redact(prefix))
        };
        let (prefix, name) = match (stated, model.split_once('/')) {
            (Some(stated), Some((prefix, name))) if prefix == stated => (stated, name),
            (Some(stated), _) => (stated, model),
            (None, Some(("auto_router", _))) => return Err("Tidegate does not choose a model by the prompt".into()),
            (None, Some(parts)) => parts,
            (None, None) => {
                let starts = |(_, starts): &(&str, &str)| starts.split(' ').any(|start| model.starts_with(start));
                let prefix = BARE_NAMES.into_iter().find(starts).map(|(prefix, _)| prefix);
                let reason = "its `model` names no provider; add a prefix such as `openai/`";
                (prefix.or(has_address.then_some("openai")).ok_or(reason)?, model)
            }
        };
        Ok((Vendor::named(prefix).ok_or_else(|| unknown(prefix))?, name))
    }

    /// The path that LiteLLM calls in place of chat completions, if the model's prefix or name asks for one.
    pub fn converts_to(&self, prefix: &str, name: &str) -> Option<&'static str> {
        if ["text-completion-openai", "azure_text"].iter().any(|start| prefix.starts_with(start)) {
            return Some("/v1/completions");
        }
        (matches!(self.name(), "openai" | "azure") && name.starts_with("responses/")).then_some("/v1/responses")
    }

    /// The name that the provider's API takes, without the parts that only tell LiteLLM how to call it.
    pub fn model_id(&self, name: &str) -> Result<String, Reason> {
        let without = |parts: &[&str]| parts.iter().fold(name, |name, part| name.strip_prefix(part).unwrap_or(name));
        let id = match self.name() {
            "openai" | "azure" => without(&["responses/", "o_series/", "gpt5_series/"]).into(),
            "bedrock" => {
                let id = without(&["converse/", "invoke/"]);
                if id.contains('/') && !id.starts_with("arn:") {
                    return Err("on Bedrock, Tidegate calls only a model's id or ARN, by Messages or Converse".into());
                }
                id.into()
            }
            "vertex_ai" if !["gemini", "claude", "*"].iter().any(|start| name.starts_with(start)) => {
                return Err("on Vertex AI, Tidegate serves only Gemini's and Claude's chat models".into());
            }
            "fireworks_ai" if !name.starts_with("accounts/") && !name.contains(['#', '*']) => {
                let folder = if name.ends_with("-fast") { "routers/" } else { "models/" };
                format!("accounts/fireworks/{}{name}", if name.contains('/') { "" } else { folder })
            }
            // `PROVIDER/OWNER/MODEL` is `OWNER/MODEL:PROVIDER` in Hugging Face's own API.
            "huggingface" => match name.split_once('/').filter(|(_, model)| model.contains('/')) {
                Some((provider, model)) => format!("{model}:{provider}"),
                None => name.into(),
            },
            _ => name.to_owned(),
        };
        if id.trim().is_empty() { Err("its `model` has no name after the provider".into()) } else { Ok(id) }
    }
}
