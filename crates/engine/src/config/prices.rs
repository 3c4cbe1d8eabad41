//! What each model costs: the user's prices first, then the built-in table, then a cautious guess.

use std::borrow::Cow;
use std::sync::LazyLock;

use jiff::civil::Date;
use serde::Deserialize;
use tidegate_policy::{FastHashMap, Price};
use wildmatch::WildMatch;

use super::models::{claude_name, strip_date};
use super::{Kind, Provider, Settings};

/// The assumed maximum output of a call with no output cap, if its model's limit is unknown.
const UNKNOWN_MAX_OUTPUT: u64 = 16_384;
/// The price of a web search, for a model whose row has none.
const DEFAULT_SEARCH_USD: f64 = 0.01;
const DEFAULT_GEMINI_SEARCH_USD: f64 = 0.035;
/// What the clouds add for a call that stays in one region or continent.
const REGIONAL_FACTOR: f64 = 1.1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct ModelPrice {
    pub price: Price,
    /// The maximum output tokens of a call that sets no output cap.
    pub max_output: Option<u64>,
    /// The context window, in tokens.
    pub max_input: Option<u64>,
    /// The price is not published, so a similar model's price or a cautious default is used.
    #[serde(default)]
    pub is_guess: bool,
    /// The model is in neither the table nor the configuration.
    #[serde(skip)]
    pub is_unknown: bool,
}

impl ModelPrice {
    pub(crate) fn max_output_or_default(&self) -> u64 {
        self.max_output.unwrap_or(UNKNOWN_MAX_OUTPUT)
    }
}

#[derive(Clone, Debug)]
pub struct PriceRule {
    /// Matches `model` or `provider/model`.
    pub models: WildMatch,
    /// The price of a model that is not in the built-in table.
    pub price: ModelPrice,
    /// The cache prices, if the rule gives them.
    pub cache_read: Option<f64>,
    pub cache_write: Option<f64>,
}

impl PriceRule {
    /// Adds what the rule leaves out, from the model's row in the built-in table. Prices for cached tokens and media
    /// keep their ratio to the price of text.
    fn completed_from(&self, table: ModelPrice) -> ModelPrice {
        let (own, list) = (self.price.price, table.price);
        let as_input = |usd: f64| (list.input > 0.0).then(|| own.input * usd / list.input);
        let as_output = |usd: f64| (list.output > 0.0).then(|| own.output * usd / list.output);
        let cache_write = self.cache_write.or(as_input(list.cache_write)).unwrap_or(own.cache_write);
        let has_write_premium = cache_write > own.input && list.long_cache_write > list.input;
        let long_cache_write = as_input(list.long_cache_write).filter(|_| has_write_premium);
        let price = Price {
            input: own.input,
            output: own.output,
            cache_read: self.cache_read.or(as_input(list.cache_read)).unwrap_or(own.cache_read),
            cache_write,
            long_cache_write: long_cache_write.unwrap_or(own.long_cache_write.max(cache_write)),
            audio_input: list.audio_input.and_then(as_input),
            image_input: list.image_input.and_then(as_input),
            audio_output: list.audio_output.and_then(as_output),
            image_output: list.image_output.and_then(as_output),
            video_output: list.video_output.and_then(as_output),
            // The list's prices for a search, an image or a second stay, unless the rule makes the model free.
            ..if own.is_free() { own } else { list }
        };
        let (max_output, max_input) =
            (self.price.max_output.or(table.max_output), self.price.max_input.or(table.max_input));
        ModelPrice { price, max_output, max_input, ..self.price }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnknownModels {
    pub price: Price,
    /// Refuse calls to the model that fall under a dollar budget.
    pub refuse: bool,
}

impl Default for UnknownModels {
    /// Roughly the price of the vendors' most expensive mainstream models.
    fn default() -> UnknownModels {
        let tokens = Price { input: 10.0, cache_read: 1.0, cache_write: 12.5, output: 50.0, ..Price::default() };
        let price = Price { long_cache_write: 25.0, per_search: DEFAULT_SEARCH_USD, ..tokens };
        UnknownModels { price, refuse: false }
    }
}

#[derive(Deserialize)]
struct Row {
    #[serde(flatten)]
    price: ModelPrice,
    retires: Option<String>,
    successor: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct PriceTable {
    pub source: String,
    renewed: String,
    /// By vendor, and then by model.
    models: FastHashMap<String, FastHashMap<String, Row>>,
}

pub(super) static TABLE: LazyLock<PriceTable> =
    LazyLock::new(|| serde_json::from_str(include_str!("prices.json")).expect("a test reads the table"));

/// The table's name for a model that a reseller or fine-tuning has renamed.
fn canonical_name(model: &str) -> Cow<'_, str> {
    // A fine-tuned model is `ft:BASE:OWNER:SUFFIX:ID`, and OpenRouter appends a routing variant after a colon.
    let colons_to_keep = usize::from(model.starts_with("ft:"));
    let end = model.match_indices(':').nth(colons_to_keep).map_or(model.len(), |(at, _)| at);
    // Vertex appends a version after `@`.
    match model[..end]
        .split_once('@')
        .filter(|(name, _)| name.starts_with("claude-"))
        .map_or(&model[..end], |(name, _)| name)
    {
        dotted if dotted.starts_with("claude-") && dotted.contains('.') => dotted.replace('.', "-").into(),
        name => name.into(),
    }
}

impl PriceTable {
    pub fn renewed(&self) -> Date {
        self.renewed.parse().expect("a test reads the table")
    }

    fn find(&self, kind: Kind, model: &str) -> Option<&Row> {
        let (own_vendor, model) = ([kind.name()], model.strip_prefix("models/").unwrap_or(model));
        let (vendors, model): (&[&str], _) = match kind {
            // These resell the big vendors' models, at about their prices.
            Kind::Azure | Kind::Openrouter | Kind::OpenaiCompatible => {
                (&["openai", "anthropic", "gemini"], model.rsplit('/').next()?)
            }
            // An ARN ends in the model's id.
            Kind::Bedrock => (&own_vendor, model.rsplit('/').next()?),
            Kind::Vertex => (&["vertex", "gemini"], model),
            _ => (&own_vendor, model),
        };
        let find = |name: &str| vendors.iter().find_map(|vendor| self.models.get(*vendor)?.get(name));
        find(model).or_else(|| {
            let canonical = canonical_name(model);
            find(&canonical).or_else(|| find(strip_date(&canonical)?))
        })
    }

    /// The date on which the vendor shuts the model down, and the replacement that the vendor recommends.
    pub fn retirement(&self, kind: Kind, model: &str) -> Option<(&str, Option<&str>)> {
        let row = self.find(kind, model)?;
        Some((row.retires.as_deref()?, row.successor.as_deref()))
    }
}

fn table_price(kind: Kind, model: &str) -> Option<ModelPrice> {
    let is_free = match kind {
        Kind::Ollama => !model.ends_with("cloud"),
        _ => model.ends_with(":free"),
    };
    let mut known = if is_free { ModelPrice::default() } else { TABLE.find(kind, model)?.price };
    if known.price.per_search == 0.0 && !known.price.is_free() {
        known.price.per_search = if model.contains("gemini") { DEFAULT_GEMINI_SEARCH_USD } else { DEFAULT_SEARCH_USD };
    }
    Some(known)
}

impl Provider {
    pub(super) fn has_table_price(&self, model: &str) -> bool {
        TABLE.find(self.kind, model).is_some()
    }

    fn table_price(&self, model: &str) -> Option<ModelPrice> {
        let Some(location) = &self.location else { return table_price(self.kind, model) };
        let times = |known: ModelPrice, factor| ModelPrice { price: known.price.times(factor), ..known };
        let is_global = location.region == "global" || model.contains("global.");
        let listed = table_price(self.kind, model).or_else(|| table_price(self.kind, &self.full_id(model)?));
        match listed {
            // Bedrock's ids name the continent, so its rows include the surcharge.
            Some(known) if is_global || self.kind == Kind::Bedrock => Some(known),
            Some(known) => Some(times(known, known.price.factors.regional)),
            None => {
                let at_anthropic = ModelPrice { is_guess: true, ..table_price(Kind::Anthropic, claude_name(model)?)? };
                Some(times(at_anthropic, if is_global { 1.0 } else { REGIONAL_FACTOR }))
            }
        }
    }

    /// The cloud's id for a Claude model that `model` calls by Anthropic's name, if that id has a date or a version.
    pub(crate) fn full_id(&self, model: &str) -> Option<String> {
        let (name, ids) = (claude_name(model)?, TABLE.models.get(self.location.as_ref().map(|_| self.kind.name())?)?);
        let prefix = &model[..model.rfind("claude-")?];
        let is_same = |id: &&String| {
            id.strip_prefix(prefix).is_some_and(|rest| rest.starts_with("claude-") && claude_name(rest) == Some(name))
        };
        // The longest id has the date. Each cloud's table also has a few ids in the other's form.
        let is_own_form = |id: &&String| !id.ends_with("@default") && (self.kind == Kind::Vertex || !id.contains('@'));
        ids.keys()
            .filter(is_same)
            .filter(is_own_form)
            .max_by_key(|id| (id.len(), *id))
            .filter(|id| *id != model)
            .cloned()
    }
}

impl Settings {
    pub(crate) fn price_of(&self, provider: &Provider, name: &str) -> ModelPrice {
        let model = provider.model_of(name);
        let covers = |rule: &PriceRule, name: &str| {
            rule.models.matches(name) || rule.models.matches(&format!("{}/{name}", provider.name))
        };
        let rule = self.prices.iter().find(|rule| covers(rule, name) || covers(rule, model));
        match (rule, provider.table_price(model)) {
            (Some(rule), Some(table)) => rule.completed_from(table),
            (Some(rule), None) => rule.price,
            (None, Some(known)) => known,
            (None, None) => {
                let price = self.unknown_models.price;
                ModelPrice { price, is_guess: true, is_unknown: true, ..ModelPrice::default() }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_can_be_read() {
        assert!(TABLE.renewed().year() >= 2027 && TABLE.models["openai"].len() > 100);
    }

    #[test]
    fn a_model_matches_its_aliases_but_not_similar_names() {
        for (kind, name, vendor, same) in [
            (Kind::Azure, "gpt-5.4-2026-12-31", Kind::Openai, "gpt-5.4"),
            (Kind::Openrouter, "openai/gpt-5.4:nitro", Kind::Openai, "gpt-5.4"),
            (Kind::Openrouter, "anthropic/claude-opus-5.6", Kind::Anthropic, "claude-opus-5-6"),
            (Kind::Gemini, "models/gemini-3.8-flash", Kind::Gemini, "gemini-3.8-flash"),
            (Kind::Openai, "ft:gpt-4.1-2025-04-14:acme::B7x", Kind::Openai, "ft:gpt-4.1-2025-04-14"),
        ] {
            assert_eq!(table_price(kind, name).expect(name), table_price(vendor, same).expect(same));
        }
        assert_ne!(table_price(Kind::Openai, "ft:gpt-4.1-2025-04-14:acme::B7x"), table_price(Kind::Openai, "gpt-4.1"));
        assert_ne!(table_price(Kind::Openai, "gpt-4o-2024-05-13"), table_price(Kind::Openai, "gpt-4o"));
        assert_eq!(table_price(Kind::Openai, "gpt-5.4-ultra"), None);
        for (kind, name) in [(Kind::Ollama, "gpt-oss:20b"), (Kind::Openrouter, "openai/gpt-5.4:free")] {
            assert!(table_price(kind, name).unwrap().price.is_free());
        }
    }
}
