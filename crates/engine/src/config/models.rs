//! What a model's name says: who makes the model, and the API in which a provider serves it.

use std::borrow::Cow;

use tidegate_policy::TokenRule;
use tidegate_wire::{Api, Dialect, TargetRules};

use super::{Kind, Provider};

/// How the names of each vendor's own models start.
const FAMILIES: [(Kind, &[&str]); 6] = [
    (Kind::Openai, &["gpt-3", "gpt-4", "gpt-5", "gpt-6", "gpt-7", "o1", "o3", "o4", "chatgpt-", "text-embedding-3-"]),
    (Kind::Anthropic, &["claude-"]),
    (Kind::Gemini, &["gemini-", "models/gemini-"]),
    (Kind::Xai, &["grok-"]),
    (Kind::Deepseek, &["deepseek-"]),
    (Kind::Mistral, &["mistral-", "ministral-", "magistral-", "codestral-", "devstral-", "pixtral-"]),
];
/// What one output token counts as in Bedrock's quota. Any other model's counts as one.
const BEDROCK_OUTPUT_WEIGHTS: [(u8, &[&str]); 3] = [
    (15, &["-4-8"]),
    (10, &["claude-sonnet-5", "claude-opus-5", "claude-fable-5-1", "gpt-5.6"]),
    (5, &["claude-3-7-", "claude-haiku-4", "claude-sonnet-4", "claude-opus-4"]),
];

impl Kind {
    /// The vendor that makes `model`, if the name is that vendor's own.
    pub(super) fn maker_of(model: &str) -> Option<Kind> {
        FAMILIES.iter().find(|(_, starts)| starts.iter().any(|start| model.starts_with(start))).map(|(kind, _)| *kind)
    }

    pub(super) fn makes_models(self) -> bool {
        FAMILIES.iter().any(|(kind, _)| *kind == self)
    }
}

/// Removes a date suffix (`-2025-04-14` or `-20250414`) from a model's name. `None` if it has none.
pub(super) fn strip_date(model: &str) -> Option<&str> {
    let is_date = |suffix: &str| suffix.starts_with("-20") && suffix.bytes().filter(u8::is_ascii_digit).count() == 8;
    let split = |length| model.split_at_checked(model.len().checked_sub(length)?).filter(|(_, suffix)| is_date(suffix));
    split(11).or(split(9)).map(|(name, _)| name)
}

/// Anthropic's name, without a date, for a Claude model's id at any cloud, such as
/// `us.anthropic.claude-haiku-4-5-20251001-v1:0` or `claude-haiku-4-5@20251001`.
pub(super) fn claude_name(id: &str) -> Option<&str> {
    let name = id[id.rfind("claude-")?..].split(['@', ':']).next()?;
    let is_version = |(_, version): &(&str, &str)| version.parse::<u8>().is_ok();
    let name = name.rsplit_once("-v").filter(is_version).map_or(name, |(name, _)| name);
    Some(strip_date(name).unwrap_or(name))
}

impl Provider {
    /// The model behind `name` if it is an Azure deployment or a Bedrock ARN, and otherwise `name` itself.
    pub(crate) fn model_of<'a>(&'a self, name: &'a str) -> &'a str {
        self.deployments.get(name).map_or(name, String::as_str)
    }

    /// Anthropic's name for the model, if it is Claude and this provider runs it. Such providers accept each other's
    /// signed reasoning.
    pub(crate) fn claude_model<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        matches!(self.kind, Kind::Anthropic | Kind::Bedrock | Kind::Vertex).then(|| claude_name(self.model_of(name)))?
    }

    pub(crate) fn dialect_for(&self, model: &str) -> Dialect {
        if self.kind == Kind::Vertex && self.claude_model(model).is_some() {
            Dialect::Anthropic
        } else {
            self.kind.dialect()
        }
    }

    /// The API in which this provider takes a call to `api`, if there is one.
    pub(crate) fn api_for(&self, model: &str, api: Api) -> Option<Api> {
        let dialect = self.dialect_for(model);
        let main_api = match (self.kind, dialect) {
            (Kind::Bedrock, _) if self.claude_model(model).is_none() => Api::Converse,
            (_, Dialect::OpenAi) => Api::Chat,
            (_, Dialect::Anthropic) => Api::Messages,
            (_, Dialect::Gemini) => Api::Generate,
        };
        let has_api = match api {
            _ if api == main_api => true,
            Api::Converse => self.kind == Kind::Bedrock,
            // Some ARNs do not say which model they are. A caller that uses Messages takes it to be Claude.
            Api::Messages => {
                self.kind == Kind::Bedrock && self.model_of(model).starts_with("arn:") && !self.has_table_price(model)
            }
            Api::Responses => dialect == Dialect::OpenAi && self.kind.has_responses(),
            _ => api.dialect() == dialect && self.location.is_none(),
        };
        if has_api { Some(api) } else { api.can_be_translated().then_some(main_api) }
    }

    /// Bedrock's prefix for the ids of models that it runs anywhere on this provider's continent, if that is known.
    fn geography(&self) -> Option<&'static str> {
        let region = &self.location.as_ref().filter(|_| self.kind == Kind::Bedrock)?.region;
        [("us-gov-", "us-gov."), ("us-", "us."), ("eu-", "eu.")]
            .into_iter()
            .find(|(start, _)| region.starts_with(start))
            .map(|(_, prefix)| prefix)
    }

    /// False if a Bedrock id is for another continent than this provider's.
    pub(super) fn is_in_region_of(&self, model: &str) -> bool {
        let named =
            ["us-gov.", "us.", "eu.", "apac.", "jp.", "au."].into_iter().find(|prefix| model.starts_with(prefix));
        named.zip(self.geography()).is_none_or(|(named, own)| named == own)
    }

    /// The provider's id for a model. Bedrock does not know Claude by Anthropic's own names.
    pub(crate) fn id_of<'m>(&self, model: &'m str) -> Cow<'m, str> {
        match self.kind == Kind::Bedrock && model.starts_with("claude-") {
            true => format!("{}anthropic.{model}", self.geography().unwrap_or_default()).into(),
            false => model.into(),
        }
    }

    /// Whether the model's name shows that it is one of this provider's.
    pub(super) fn serves(&self, model: &str) -> bool {
        let maker = Kind::maker_of(model);
        self.deployments.contains_key(model)
            || match self.kind {
                Kind::Bedrock => {
                    let is_bedrocks =
                        model.starts_with("arn:aws") || model.contains("anthropic.") || self.has_table_price(model);
                    (is_bedrocks || maker == Some(Kind::Anthropic)) && self.is_in_region_of(model)
                }
                Kind::Vertex => matches!(maker, Some(Kind::Anthropic | Kind::Gemini)),
                kind => maker == Some(kind),
            }
    }

    pub(crate) fn rules_for(&self, name: &str) -> TargetRules {
        match (self.kind, self.claude_model(name)) {
            (Kind::Bedrock | Kind::Vertex, Some(claude)) => {
                // The table tells Claude 4 from its successors by its date.
                let name = if claude.ends_with("-4") { format!("{claude}-0").into() } else { Cow::Borrowed(claude) };
                TargetRules::of(Kind::Anthropic.name(), &name)
            }
            (Kind::Vertex, None) => TargetRules::of(Kind::Gemini.name(), self.model_of(name)),
            (kind, _) => TargetRules::of(kind.name(), self.model_of(name)),
        }
    }

    /// See `Demand::settled_output_weight`.
    pub(crate) fn settled_output_weight(&self, name: &str) -> u8 {
        let known = || {
            let model = self.model_of(name);
            let row = BEDROCK_OUTPUT_WEIGHTS.iter().find(|(_, parts)| parts.iter().any(|part| model.contains(part)));
            row.map_or(1, |(weight, _)| *weight)
        };
        if self.metering.rule == TokenRule::Reserved { self.output_weight.unwrap_or_else(known) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_clouds_id_gives_the_same_claude() {
        for id in [
            "claude-haiku-4-5",
            "claude-haiku-4-5-20251001",
            "claude-haiku-4-5@20251001",
            "us.anthropic.claude-haiku-4-5-20251001-v1:0",
            "arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-haiku-4-5-v1",
        ] {
            assert_eq!(claude_name(id), Some("claude-haiku-4-5"), "{id}");
        }
        assert_eq!(claude_name("amazon.nova-pro-v1:0"), None);
    }
}
