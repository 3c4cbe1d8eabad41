//! Reads usage in any dialect.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tidegate_policy::{Extras, Tier, Usage, UsageReport};

use crate::tier::read_tier;

/// The model that OpenAI's image tool uses by default.
const DEFAULT_IMAGE_MODEL: &str = "gpt-image-1";
/// The tokens of a large image of high quality.
pub(crate) const TOKENS_PER_IMAGE: u64 = 6500;

/// The usage observed so far in a reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageSeen {
    pub report: Option<UsageReport>,
    /// The provider has finished the answer, so `report` will not change.
    pub is_final: bool,
    /// An estimate of the output tokens received so far.
    pub streamed_output_tokens: u64,
    /// The id under which the provider stores the answer.
    pub id: Option<String>,
}

impl UsageSeen {
    /// The final usage. `None` until the provider has finished, because earlier counts would be too low.
    pub fn usage(&self) -> Option<Usage> {
        self.report.as_ref().filter(|_| self.is_final).map(|report| report.usage)
    }
}

/// Fields outside the usage object that also affect billing.
#[derive(Default)]
pub(super) struct UsageContext<'a> {
    pub model: Option<&'a RawValue>,
    pub tier: Option<&'a RawValue>,
    pub tool_usage: Option<&'a RawValue>,
    pub tools: Option<&'a RawValue>,
    pub output: Option<&'a RawValue>,
    pub searches: u64,
}

/// Tokens written to the prompt cache, by how long it keeps them.
#[derive(Clone, Copy, Default, Deserialize)]
struct CacheWrites {
    #[serde(rename = "ephemeral_5m_input_tokens")]
    short: Option<u64>,
    #[serde(rename = "ephemeral_1h_input_tokens", alias = "ttl_12h_tokens")]
    long: Option<u64>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct MediaTokens {
    audio_tokens: Option<u64>,
    image_tokens: Option<u64>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct InputDetails {
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
    cache_write_tokens_details: Option<CacheWrites>,
    audio_tokens: Option<u64>,
    image_tokens: Option<u64>,
    cached_tokens_details: Option<MediaTokens>,
}

#[derive(Default, Deserialize)]
struct UsageFields<'a> {
    #[serde(alias = "promptTokenCount", alias = "total_input_tokens")]
    prompt_tokens: Option<u64>,
    #[serde(alias = "inputTokens")]
    input_tokens: Option<u64>,
    #[serde(alias = "candidatesTokenCount", alias = "responseTokenCount", alias = "total_output_tokens")]
    completion_tokens: Option<u64>,
    #[serde(alias = "outputTokens")]
    output_tokens: Option<u64>,
    #[serde(alias = "totalTokenCount")]
    total_tokens: Option<u64>,
    prompt_tokens_details: Option<InputDetails>,
    #[serde(alias = "input_token_details")]
    input_tokens_details: Option<InputDetails>,
    completion_tokens_details: Option<MediaTokens>,
    #[serde(alias = "output_token_details")]
    output_tokens_details: Option<MediaTokens>,
    #[serde(alias = "cacheReadInputTokens")]
    cache_read_input_tokens: Option<u64>,
    #[serde(alias = "cacheWriteInputTokens")]
    cache_creation_input_tokens: Option<u64>,
    cache_creation: Option<CacheWrites>,
    #[serde(rename = "cachedContentTokenCount", alias = "total_cached_tokens")]
    cached_content: Option<u64>,
    prompt_cache_hit_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    #[serde(rename = "thoughtsTokenCount", alias = "total_thought_tokens")]
    thoughts: Option<u64>,
    #[serde(rename = "toolUsePromptTokenCount", alias = "total_tool_use_tokens")]
    tool_prompts: Option<u64>,
    // The remaining fields are parsed separately, so that an unexpected shape in one does not lose the counts.
    #[serde(borrow, rename = "serviceTier", alias = "speed")]
    tier: Option<&'a RawValue>,
    service_tier: Option<&'a RawValue>,
    #[serde(rename = "trafficType")]
    traffic_type: Option<&'a RawValue>,
    inference_geo: Option<&'a RawValue>,
    #[serde(rename = "cacheDetails")]
    writes_by_ttl: Option<&'a RawValue>,
    #[serde(rename = "promptTokensDetails", alias = "input_tokens_by_modality")]
    input_by_modality: Option<&'a RawValue>,
    #[serde(rename = "cacheTokensDetails", alias = "cached_tokens_by_modality")]
    cached_by_modality: Option<&'a RawValue>,
    #[serde(rename = "candidatesTokensDetails", alias = "responseTokensDetails", alias = "output_tokens_by_modality")]
    output_by_modality: Option<&'a RawValue>,
    server_tool_use: Option<&'a RawValue>,
    grounding_tool_count: Option<&'a RawValue>,
    seconds: Option<&'a RawValue>,
    iterations: Option<&'a RawValue>,
    #[serde(rename = "type")]
    kind: Option<&'a RawValue>,
    model: Option<&'a RawValue>,
    cost: Option<&'a RawValue>,
    cost_details: Option<&'a RawValue>,
    is_byok: Option<&'a RawValue>,
    cost_in_usd_ticks: Option<&'a RawValue>,
    estimated_cost: Option<&'a RawValue>,
    list_cost: Option<&'a RawValue>,
}

pub(super) fn parse<'a, T: Deserialize<'a>>(json: Option<&'a RawValue>) -> Option<T> {
    serde_json::from_str(json?.get()).ok()
}

pub(super) fn value(json: Option<&RawValue>) -> Value {
    parse(json).unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn sum<const N: usize>(parts: [Option<u64>; N]) -> u64 {
    parts.into_iter().flatten().fold(0, u64::saturating_add)
}

/// The audio, image and video tokens in one of Gemini's lists of tokens by modality.
fn tokens_by_modality(json: Option<&RawValue>) -> [Option<u64>; 3] {
    #[derive(Deserialize)]
    struct Count<'a> {
        modality: &'a str,
        #[serde(alias = "tokenCount")]
        tokens: Option<u64>,
    }
    let counts: Vec<Count> = parse(json).unwrap_or_default();
    ["audio", "image", "video"]
        .map(|name| counts.iter().find(|count| count.modality.eq_ignore_ascii_case(name))?.tokens)
}

/// How many searches Gemini made for a candidate, given its `groundingMetadata`.
pub(super) fn count_searches(grounding: Option<&RawValue>) -> u64 {
    items(&value(grounding)["webSearchQueries"]).filter(|query| *query != "").count() as u64
}

impl UsageFields<'_> {
    /// Streams report usage cumulatively, so counts missing from this report are kept from `old`.
    fn usage(&self, old: Usage) -> Usage {
        let details = self.prompt_tokens_details.or(self.input_tokens_details);
        let mut usage = old;
        let batch = self.service_tier.filter(|tier| tier.get() == "\"batch\"");
        usage.tier =
            batch.or(self.tier).or(self.traffic_type).map_or(old.tier, |json| read_tier(json.get().as_bytes()));
        let output = self.completion_tokens.or(self.output_tokens);
        if let Some(prompt) = self.prompt_tokens.or(self.input_tokens.filter(|_| details.is_some())) {
            let details = details.unwrap_or_default();
            usage.input = sum([Some(prompt), self.tool_prompts]);
            let cached = [details.cached_tokens, self.cached_content, self.prompt_cache_hit_tokens, self.cached_tokens];
            usage.cache_read = cached.into_iter().flatten().next().unwrap_or(0);
            usage.cache_write = details.cache_write_tokens.unwrap_or(0);
            usage.long_cache_write = details.cache_write_tokens_details.and_then(|writes| writes.long).unwrap_or(0);
        } else if let Some(uncached) = self.input_tokens {
            // Anthropic's and Converse's input counts leave out what was read from the cache or written to it.
            let written = self.cache_creation.map(|writes| sum([writes.short, writes.long]));
            usage.cache_read = self.cache_read_input_tokens.unwrap_or(old.cache_read);
            usage.cache_write = self.cache_creation_input_tokens.or(written).unwrap_or(old.cache_write);
            let by_ttl = value(self.writes_by_ttl);
            let for_an_hour =
                items(&by_ttl).find(|write| write["ttl"] == "1h").and_then(|write| write["inputTokens"].as_u64());
            usage.long_cache_write =
                self.cache_creation.and_then(|writes| writes.long).or(for_an_hour).unwrap_or(old.long_cache_write);
            usage.input = sum([Some(uncached), Some(usage.cache_read), Some(usage.cache_write)]).max(old.input);
        } else if output.is_none() && old.input == 0 {
            usage.input = self.total_tokens.unwrap_or(0);
        }
        usage.long_cache_write = usage.long_cache_write.min(usage.cache_write);
        // Some providers leave hidden reasoning out of the output count, but not out of the total.
        let by_total = self.total_tokens.unwrap_or(0).saturating_sub(usage.input);
        usage.output = sum([output, self.thoughts]).max(by_total).max(old.output);
        usage.extras = self.extras(details.unwrap_or_default(), old.extras);
        usage
    }

    fn extras(&self, input: InputDetails, old: Extras) -> Extras {
        let output = self.completion_tokens_details.or(self.output_tokens_details).unwrap_or_default();
        let cached = input.cached_tokens_details.unwrap_or_default();
        let [[audio_in, image_in, _], [audio_cached, image_cached, _], [audio_out, image_out, video_out]] =
            [self.input_by_modality, self.cached_by_modality, self.output_by_modality].map(tokens_by_modality);
        let uncached = |all: Option<u64>, cached: Option<u64>| Some(all?.saturating_sub(cached.unwrap_or(0)));
        let grounding = value(self.grounding_tool_count);
        let grounded =
            items(&grounding).filter(|tool| tool["type"] != "retrieval").filter_map(|tool| tool["count"].as_u64());
        let searches =
            value(self.server_tool_use)["web_search_requests"].as_u64().or(grounded.reduce(u64::saturating_add));
        Extras {
            audio_input: uncached(input.audio_tokens.or(audio_in), cached.audio_tokens.or(audio_cached))
                .unwrap_or(old.audio_input),
            image_input: uncached(input.image_tokens.or(image_in), cached.image_tokens.or(image_cached))
                .unwrap_or(old.image_input),
            audio_output: output.audio_tokens.or(audio_out).unwrap_or(old.audio_output),
            image_output: output.image_tokens.or(image_out).unwrap_or(old.image_output),
            video_output: video_out.unwrap_or(old.video_output),
            searches: searches.unwrap_or(old.searches),
            seconds: parse::<f64>(self.seconds).map_or(old.seconds, |seconds| seconds.ceil() as u64),
            is_regional: old.is_regional || self.inference_geo.is_some_and(|region| region.get() == "\"us\""),
            ..old
        }
    }

    /// The call's cost in dollars, if the provider reports it.
    fn stated_usd(&self) -> Option<f64> {
        let (cost, list_cost) = (value(self.cost), value(self.list_cost));
        // With `is_byok` (bring your own key), OpenRouter's `cost` is only its fee.
        let upstream = self.cost_details.filter(|_| parse(self.is_byok) == Some(true));
        let upstream = value(upstream)["upstream_inference_cost"].as_f64().unwrap_or(0.0);
        let cents = list_cost["amount"].as_str().filter(|_| list_cost["currency"] == "USD");
        let stated = (cost.as_f64().or(cost["total_cost"].as_f64()).map(|usd| usd + upstream))
            .or(parse::<f64>(self.cost_in_usd_ticks).map(|ticks| ticks / 1e10))
            .or(parse(self.estimated_cost))
            .or(cents.and_then(|cents| cents.parse::<f64>().ok()).map(|cents| cents / 100.0));
        stated.filter(|usd| usd.is_finite() && *usd >= 0.0)
    }

    /// The model and usage of each pass in Anthropic's `iterations`. One call can take several passes, and the
    /// top-level counts omit those that compact the history, consult an advisor model or end in a fallback.
    fn usage_by_model(&self, total: Usage) -> Option<Vec<(Option<String>, Usage)>> {
        let iterations = parse::<Vec<UsageFields>>(self.iterations).filter(|iterations| !iterations.is_empty())?;
        let extras = Extras { is_regional: total.extras.is_regional, ..Extras::default() };
        let base = Usage { tier: total.tier, extras, ..Usage::default() };
        let mut usage_by_model: Vec<_> = iterations.iter().map(|pass| (parse(pass.model), pass.usage(base))).collect();
        let is_answer_pass = |pass: &UsageFields| matches!(parse(pass.kind), Some("message" | "fallback_message"));
        if iterations.iter().any(is_answer_pass) {
            usage_by_model[0].1.extras.searches = total.extras.searches;
        } else {
            usage_by_model.push((None, total));
        }
        Some(usage_by_model)
    }
}

impl UsageContext<'_> {
    fn searches(&self, tool_usage: &Value) -> u64 {
        let in_output =
            || memchr::memmem::find_iter(self.output.map_or("", RawValue::get).as_bytes(), b"\"web_search_call\"");
        tool_usage["web_search"]["num_requests"].as_u64().unwrap_or_else(|| self.searches + in_output().count() as u64)
    }

    fn reported_image_usage(tool_usage: &Value) -> Option<Usage> {
        let image_usage =
            Some(&tool_usage["image_gen"]).filter(|image_usage| image_usage["output_tokens"].as_u64() > Some(0))?;
        let mut usage = serde_json::from_str::<UsageFields>(&image_usage.to_string()).ok()?.usage(Usage::default());
        if image_usage["output_tokens_details"].is_null() {
            usage.extras.image_output = usage.output;
        }
        Some(usage)
    }

    fn estimated_image_usage(&self) -> Option<Usage> {
        let output = self.output?.get().as_bytes();
        let count = memchr::memmem::find_iter(output, b"\"image_generation_call\"").count() as u64;
        let extras = Extras { image_output: count * TOKENS_PER_IMAGE, ..Extras::default() };
        (count > 0).then_some(Usage { output: extras.image_output, extras, ..Usage::default() })
    }

    fn image_model(&self) -> String {
        let tools = value(self.tools);
        let tool = items(&tools).find(|tool| tool["type"] == "image_generation");
        tool.and_then(|tool| tool["model"].as_str()).unwrap_or(DEFAULT_IMAGE_MODEL).to_owned()
    }
}

/// Reads a usage object. Counts that it omits are kept from `previous`.
pub(super) fn read_usage(json: &RawValue, context: UsageContext, previous: Option<UsageReport>) -> Option<UsageReport> {
    let Some(fields) = parse::<UsageFields>(Some(json)) else { return previous };
    let old = previous.unwrap_or_default();
    let (mut usage, tool_usage) = (fields.usage(old.usage), value(context.tool_usage));
    usage.extras.searches = usage.extras.searches.max(context.searches(&tool_usage));
    // Only batch results are billed at the batch tier, so ignore a reply that echoes that tier.
    if let Some(tier) = context.tier.map(|json| read_tier(json.get().as_bytes())).filter(|tier| *tier != Tier::Batch) {
        usage.tier = tier;
    }
    let reported = UsageContext::reported_image_usage(&tool_usage);
    let images = reported.or_else(|| context.estimated_image_usage());
    let with_images = || images.map(|images| vec![(None, usage), (Some(context.image_model()), images)]);
    let report = UsageReport {
        usage,
        usage_by_model: fields.usage_by_model(usage).or_else(with_images).unwrap_or(old.usage_by_model),
        stated_usd: fields.stated_usd().or(old.stated_usd),
        model: old.model.or_else(|| parse(context.model)),
        is_estimate: images.is_some() && reported.is_none(),
    };
    // Servers that do not count tokens send zeros.
    let has_counts = usage.input > 0 || usage.output > 0 || usage.extras.seconds > 0;
    (has_counts || !report.usage_by_model.is_empty() || report.stated_usd > Some(0.0)).then_some(report)
}
