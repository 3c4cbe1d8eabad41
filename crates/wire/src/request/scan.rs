//! Scans a request body in one pass: estimates its tokens, checks whether it is safe to resend, and locates fields.

use std::ops::Range;
use std::sync::Arc;

use serde::de::IgnoredAny;
use tidegate_policy::{Demand, InputMix, Prompt, Tier};

use super::content::{Content, MAX_DEPTH, Section};
use super::prefixes::{MIN_BODY_BYTES, Part};
use super::scan_cache::ScanCache;
use super::totals::{Totals, reference_hash};
use crate::apis::Protocol;
use crate::json::Validator;
use crate::json::lexer::{Token, field, unescaped};
use crate::tier::read_tier;
use crate::{Api, Dialect};

/// Tokens that providers add around each message.
const FRAMING_TOKENS: f64 = 4.0;

#[derive(Debug, thiserror::Error)]
pub enum ScanError {
    #[error("the request body is not valid JSON: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("the request body must be a JSON object")]
    NotAnObject,
    #[error("the request body is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("the request body names its model twice")]
    TwoModels,
}

#[derive(Clone, Debug, Default)]
pub struct Scan {
    pub model: Option<String>,
    /// The id of the stored answer that this call continues.
    pub previous_response: Option<String>,
    /// A hash of the ids of the files, answers and conversations that the provider will add to the input.
    pub references: Option<u64>,
    /// The request has `store: false`, so no later call can refer to its answer.
    pub forbids_storage: bool,
    /// The provider keeps working on the call after it replies.
    pub in_background: bool,
    /// The request pins inference to one region.
    pub is_regional: bool,
    /// The caller's id for the end user.
    pub user: Option<String>,
    /// The call's size and options, from which the limiter predicts its use of the quota.
    pub demand: Demand,
    /// The hashes of the prompt's prefixes. `None` if no provider would cache them.
    pub prompt: Option<Arc<Prompt>>,
    /// The request has no side effects, so sending it twice only doubles the cost.
    pub replayable: bool,
    /// The request lists models for the provider itself to fall back to.
    pub has_fallbacks: bool,
    /// Byte range of each message in the body.
    pub messages: Vec<Range<usize>>,
    /// The caller has asked for usage at the end of its stream.
    pub wants_usage: bool,
    /// The request asks for high reasoning effort.
    pub expects_long_reasoning: bool,
    pub(super) model_span: Option<Range<usize>>,
    pub(super) stream_options: Option<Range<usize>>,
    /// The offset just after the opening brace.
    pub(super) fields_start: usize,
}

impl Scan {
    /// A scan for a hypothetical call, which has a demand but no body.
    pub fn from_demand(demand: Demand) -> Scan {
        Scan { demand, ..Scan::default() }
    }
}

fn non_empty_string(json: &[u8]) -> Option<String> {
    serde_json::from_slice::<String>(json).ok().filter(|name| !name.is_empty())
}

fn unquoted(json: &[u8]) -> &[u8] {
    json.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(json)
}

fn positive_number(json: &[u8]) -> Option<f64> {
    serde_json::from_slice::<f64>(json).ok().filter(|number| *number >= 1.0).map(|number| number.min(1e9))
}

fn is_high_effort(json: &[u8]) -> bool {
    matches!(json, b"\"high\"" | b"\"xhigh\"" | b"\"max\"")
}

fn section_of(key: &[u8], protocol: &Protocol) -> Section {
    match key {
        b"messages"
        | b"input"
        | b"contents"
        | b"content"
        | b"requests"
        | b"instructions"
        | b"system"
        | b"suffix"
        | b"questions"
        | b"systemInstruction"
        | b"system_instruction" => Section::Conversation,
        b"prompt" if protocol.prompt_is_text => Section::Conversation,
        b"tools" => Section::Tools,
        // Converse lists its tools here. Gemini's field of this name holds only settings.
        b"toolConfig" if protocol.dialect == Dialect::Anthropic => Section::Tools,
        b"functions" | b"response_format" | b"text" | b"output_config" | b"output_format" | b"generationConfig"
        | b"generation_config" | b"outputConfig" => Section::Schema,
        _ => Section::Settings,
    }
}

fn part_of(key: &[u8], section: Section) -> Option<Part> {
    match (key, section) {
        (b"system" | b"instructions" | b"systemInstruction" | b"system_instruction", _) => Some(Part::System),
        (b"functions", _) | (_, Section::Tools) => Some(Part::Tools),
        (_, Section::Conversation) => Some(Part::Messages),
        _ => None,
    }
}

pub fn scan(api: Api, body: &[u8]) -> Result<Scan, ScanError> {
    scan_content(api, body, &mut Content::default()).map(|(scan, _)| scan)
}

/// The same as [`scan`], but faster if `tenant` has sent the request's tools or first messages before.
pub fn scan_with_cache(api: Api, body: &[u8], cache: &ScanCache, tenant: u64) -> Result<Scan, ScanError> {
    let mut content = Content::default();
    content.cache = Some((cache, tenant));
    scan_content(api, body, &mut content).map(|(scan, _)| scan)
}

pub(super) fn scan_content<'a>(
    api: Api,
    body: &'a [u8],
    content: &mut Content<'a>,
) -> Result<(Scan, Totals), ScanError> {
    let mut tokens = Validator::new(body);
    let result = match body.trim_ascii_start() {
        [b'{', ..] => scan_fields(api, body, &mut tokens, content),
        _ => Err(ScanError::NotAnObject),
    };
    if tokens.finish() {
        return result;
    }
    // Serde's error says what is wrong, and where.
    Err(serde_json::from_slice::<IgnoredAny>(body).map_or_else(ScanError::Malformed, |_| ScanError::NotAnObject))
}

/// Reads the top-level fields of `body`. `tokens` must be positioned before its opening brace.
fn scan_fields<'a>(
    api: Api,
    body: &'a [u8],
    tokens: &mut Validator<'a>,
    content: &mut Content<'a>,
) -> Result<(Scan, Totals), ScanError> {
    let protocol = api.protocol();
    tokens.next();
    let (mut scan, mut totals) = (Scan { fields_start: tokens.lexer.span().end, ..Scan::default() }, Totals::default());
    let (mut caps, mut choices, mut message_count, mut has_model) = ([None; 4], 1.0_f64, 0, false);
    let (mut cache_key, mut marks_end) = (&b""[..], false);
    while let Some(Token::Key(key)) = tokens.next() {
        let key = &*unescaped(key);
        if key.eq_ignore_ascii_case(b"model") && std::mem::replace(&mut has_model, true) {
            return Err(ScanError::TwoModels);
        }
        let section = section_of(key, protocol);
        let part = part_of(key, section).filter(|_| body.len() >= MIN_BODY_BYTES && !protocol.embeds);
        if let Some(part) = part {
            content.prefixes.begin_part(part);
        }
        let span = content.read(tokens, section, protocol.dialect)?;
        if part.is_some() {
            content.prefixes.end_part(content.totals.tokens());
        }
        totals.merge(content.totals);
        let value = &body[span.clone()];
        let messages = std::mem::take(&mut content.messages);
        match key {
            b"stream_options" => {
                scan.wants_usage = field(value, &["include_usage"]) == Some(b"true");
                scan.stream_options = Some(span);
            }
            b"model" => (scan.model, scan.model_span) = (serde_json::from_slice(value).ok(), Some(span)),
            b"stream" => scan.demand.streamed = value == b"true",
            b"store" => scan.forbids_storage = value == b"false",
            b"max_tokens" => caps[0] = positive_number(value),
            b"max_completion_tokens" => caps[1] = positive_number(value),
            b"max_output_tokens" => caps[2] = positive_number(value),
            _ if value == b"null" => {}
            b"safety_identifier" => scan.user = non_empty_string(value).or(scan.user),
            b"user" => scan.user = scan.user.or_else(|| non_empty_string(value)),
            b"metadata" => scan.user = scan.user.or_else(|| field(value, &["user_id"]).and_then(non_empty_string)),
            b"speed" if protocol.speed_selects_tier => scan.demand.tier = read_tier(value),
            b"service_tier" | b"serviceTier" if !protocol.speed_selects_tier => scan.demand.tier = read_tier(value),
            b"reasoning_effort" => scan.expects_long_reasoning |= is_high_effort(value),
            b"reasoning" | b"output_config" | b"outputConfig" => {
                scan.expects_long_reasoning |= field(value, &["effort"]).is_some_and(is_high_effort)
            }
            b"n" | b"best_of" => choices = choices.max(positive_number(value).unwrap_or(1.0)),
            b"generationConfig" | b"generation_config" if protocol.dialect == Dialect::Gemini => {
                caps[3] = field(value, &["maxOutputTokens", "max_output_tokens"]).and_then(positive_number);
                scan.expects_long_reasoning |=
                    protocol.has_thinking_level && field(value, &["thinking_level"]).is_some_and(is_high_effort);
                choices = field(value, &["candidateCount", "candidate_count"]).and_then(positive_number).unwrap_or(1.0);
            }
            b"inferenceConfig" if api == Api::Converse => {
                caps[3] = field(value, &["maxTokens"]).and_then(positive_number)
            }
            b"promptVariables" => totals.hidden_input = true,
            b"messages" | b"input" | b"contents" => {
                message_count += messages.len().max(1);
                scan.messages = messages;
            }
            _ if section == Section::Tools || key == b"functions" => scan.demand.offers_tools = value != b"[]",
            _ if section == Section::Conversation => message_count += 1,
            b"models" | b"fallbacks" => scan.has_fallbacks = value != b"[]",
            b"cache_control" => (totals.has_cache_control, marks_end) = (true, true),
            b"prompt_cache_key" => cache_key = value,
            b"background" if value == b"true" => (totals.has_side_effects, scan.in_background) = (true, true),
            b"inference_geo" => scan.is_regional = value != b"\"global\"",
            // An agent that Google hosts takes the place of a model, and may have any side effect.
            b"agent" if protocol.runs_agents => {
                (totals.has_side_effects, totals.hidden_input) = (true, true);
                if scan.model.is_none() {
                    (scan.model, scan.model_span) = (non_empty_string(value), Some(span));
                }
            }
            b"environment" if protocol.runs_agents => totals.has_side_effects = true,
            b"mcp_servers" if value == b"[]" => {}
            b"container" | b"resumption" | b"fallback_credit_token" | b"mcp_servers" => {
                (totals.has_side_effects, totals.hidden_input) = (true, true);
            }
            b"conversation" | b"thread" => {
                totals.has_side_effects = true;
                totals.add_named_reference(unquoted(field(value, &["id"]).unwrap_or(value)));
            }
            b"previous_response_id" | b"previous_interaction_id" => {
                scan.previous_response = non_empty_string(value);
                totals.add_named_reference(unquoted(value));
            }
            b"prompt" | b"cachedContent" | b"cached_content" => {
                totals.add_named_reference(unquoted(field(value, &["id"]).unwrap_or(value)));
            }
            _ => {}
        }
    }
    // If several output caps are given, the provider may use any of them, so budgets must reserve for the highest.
    let cap = caps.into_iter().flatten().reduce(f64::max);
    let text = totals.text.estimate();
    let framing = if protocol.embeds { 0.0 } else { FRAMING_TOKENS * message_count as f64 };
    scan.references = totals.references;
    // A request cannot select the batch tier for itself.
    scan.demand.tier = if scan.demand.tier == Tier::Batch { Tier::Standard } else { scan.demand.tier };
    scan.replayable = !totals.has_side_effects;
    scan.demand = Demand {
        input: InputMix { symbols: text.symbols + totals.non_text_tokens, framing, media: totals.media_tokens, ..text },
        characters: totals.text.characters() + 4.0 * totals.non_text_tokens,
        output_cap: if protocol.embeds { Some(0.0) } else { cap.map(|cap| cap * choices) },
        // Only Anthropic needs `cache_control`. The other providers cache prompts automatically.
        cacheable: totals.has_cache_control || protocol.dialect != Dialect::Anthropic,
        more_choices: choices - 1.0,
        hidden_input: totals.hidden_input,
        user: scan.user.as_ref().map_or(0, |user| reference_hash(user.as_bytes())),
        ..scan.demand
    };
    // If the call continues a stored answer, most of its prompt is not in the body.
    if scan.demand.cacheable && scan.previous_response.is_none() {
        let prompt = std::mem::take(&mut content.prefixes).finish(cache_key, marks_end, totals.tokens());
        scan.prompt = prompt.filter(|prompt| prompt.tokens > 0.0).map(Arc::new);
    }
    Ok((scan, totals))
}
