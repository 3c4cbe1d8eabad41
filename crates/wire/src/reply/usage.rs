//! Reads token usage in any dialect.

use serde::Deserialize;
use serde_json::value::RawValue;
use tidegate_policy::Usage;

use crate::tier::read_tier;

#[derive(Clone, Copy, Debug, Default, Deserialize)]
struct CacheCreation {
    ephemeral_1h_input_tokens: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
struct Fields<'a> {
    #[serde(alias = "promptTokenCount")]
    prompt_tokens: Option<u64>,
    input_tokens: Option<u64>,
    #[serde(alias = "candidatesTokenCount")]
    completion_tokens: Option<u64>,
    output_tokens: Option<u64>,
    #[serde(alias = "totalTokenCount")]
    total_tokens: Option<u64>,
    prompt_tokens_details: Option<Details>,
    input_tokens_details: Option<Details>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    cache_creation: Option<CacheCreation>,
    #[serde(borrow, rename = "serviceTier", alias = "speed")]
    tier: Option<&'a RawValue>,
    #[serde(rename = "cachedContentTokenCount")]
    cached_content: Option<u64>,
    #[serde(rename = "thoughtsTokenCount")]
    thoughts: Option<u64>,
    #[serde(rename = "toolUsePromptTokenCount")]
    tool_prompts: Option<u64>,
}

fn sum(parts: [Option<u64>; 3]) -> u64 {
    parts.into_iter().flatten().fold(0, u64::saturating_add)
}

/// Reads a usage object. Streams restate usage cumulatively, so what it leaves out is kept from `before`.
/// OpenAI names the `tier` beside that object, and the others in it.
pub(super) fn read_usage(json: &RawValue, tier: Option<&RawValue>, before: Option<Usage>) -> Option<Usage> {
    let Ok(fields) = serde_json::from_str::<Fields>(json.get()) else { return before };
    let details = fields.prompt_tokens_details.or(fields.input_tokens_details);
    let old = before.unwrap_or_default();
    let mut usage = old;
    usage.tier = tier.or(fields.tier).map_or(old.tier, |json| read_tier(json.get().as_bytes()));
    if let Some(prompt) = fields.prompt_tokens.or(fields.input_tokens.filter(|_| details.is_some())) {
        usage.input = sum([Some(prompt), fields.tool_prompts, None]);
        usage.cache_read = details.and_then(|details| details.cached_tokens).or(fields.cached_content).unwrap_or(0);
        usage.cache_write = details.and_then(|details| details.cache_write_tokens).unwrap_or(0);
    } else if let Some(uncached) = fields.input_tokens {
        // Anthropic's input count leaves out what was read from the cache or written to it.
        usage.cache_read = fields.cache_read_input_tokens.unwrap_or(old.cache_read);
        usage.cache_write = fields.cache_creation_input_tokens.unwrap_or(old.cache_write);
        let for_an_hour = fields.cache_creation.and_then(|split| split.ephemeral_1h_input_tokens);
        usage.hour_cache_write = for_an_hour.unwrap_or(old.hour_cache_write).min(usage.cache_write);
        usage.input = sum([Some(uncached), Some(usage.cache_read), Some(usage.cache_write)]).max(old.input);
    }
    let stated = sum([fields.completion_tokens.or(fields.output_tokens), fields.thoughts, None]);
    // Some providers leave hidden reasoning out of the output count, but not out of the total.
    let by_total = fields.total_tokens.unwrap_or(0).saturating_sub(usage.input);
    usage.output = stated.max(by_total).max(old.output);
    // Servers that do not count send zeros.
    Some(usage).filter(|usage| usage.input > 0 || usage.output > 0)
}
