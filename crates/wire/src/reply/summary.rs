//! Extracts the id, model, state and usage from a reply, event or batch result line of any API.

use serde::Deserialize;
use serde_json::value::RawValue;
use tidegate_policy::UsageReport;

use super::is_filled;
use super::usage::{UsageContext, parse, read_usage, searches_in};

/// The deepest nesting of a result in any API. Gemini's batches nest the deepest.
const MAX_WRAPPING: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkState {
    Running,
    /// The work is waiting for the caller.
    Idle,
    Failed,
    Ended,
}

impl WorkState {
    pub(super) fn of(status: &RawValue) -> Option<WorkState> {
        Some(match parse::<&str>(Some(status))? {
            "idle" | "requires_action" | "requires_continuation" | "budget_reached" => WorkState::Idle,
            "failed" => WorkState::Failed,
            "completed" | "incomplete" | "cancelled" | "expired" | "ended" | "terminated" | "budget_exceeded" => {
                WorkState::Ended
            }
            _ => WorkState::Running,
        })
    }
}

#[derive(Debug, Default)]
pub struct ReplySummary {
    pub id: Option<String>,
    pub model: Option<String>,
    pub state: Option<WorkState>,
    pub report: Option<UsageReport>,
    /// The file that holds a batch's results.
    pub results_file: Option<String>,
    /// A batch's results, if they are inline.
    pub results: Option<Vec<ReplySummary>>,
    /// The length of a video.
    pub seconds: Option<u64>,
    /// The size of a file.
    pub bytes: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    session_id: Option<&'a RawValue>,
    name: Option<&'a RawValue>,
    model: Option<&'a RawValue>,
    #[serde(alias = "processing_status")]
    status: Option<&'a RawValue>,
    done: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    #[serde(alias = "usageMetadata")]
    usage: Option<&'a RawValue>,
    service_tier: Option<&'a RawValue>,
    tool_usage: Option<&'a RawValue>,
    tools: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    candidates: Option<&'a RawValue>,
    #[serde(alias = "responsesFile")]
    output_file_id: Option<&'a RawValue>,
    #[serde(rename = "inlinedResponses", alias = "inlinedEmbedContentResponses")]
    inlined: Option<&'a RawValue>,
    seconds: Option<&'a RawValue>,
    #[serde(rename = "sizeBytes")]
    bytes: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    interaction: Option<&'a RawValue>,
    session: Option<&'a RawValue>,
    result: Option<&'a RawValue>,
    message: Option<&'a RawValue>,
    body: Option<&'a RawValue>,
    setup: Option<&'a RawValue>,
    agent: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Candidate<'a> {
    #[serde(borrow, rename = "groundingMetadata")]
    grounding: Option<&'a RawValue>,
}

/// A whole number, which some APIs write as text.
fn number(json: Option<&RawValue>) -> Option<u64> {
    json?.get().trim_matches('"').parse().ok()
}

impl ReplySummary {
    pub fn of(json: &[u8]) -> ReplySummary {
        ReplySummary::within(json, MAX_WRAPPING)
    }

    fn within(json: &[u8], depth: usize) -> ReplySummary {
        let object = Some(json).filter(|json| json.trim_ascii_start().starts_with(b"{"));
        let Some(own) = object.and_then(|json| serde_json::from_slice::<Object>(json).ok()) else {
            return ReplySummary::default();
        };
        let read =
            |json: &RawValue| depth.checked_sub(1).map(|depth| ReplySummary::within(json.get().as_bytes(), depth));
        let wrappers = [own.response, own.interaction, own.session, own.result, own.message, own.body, own.setup];
        let inner = wrappers.into_iter().flatten().find(|json| json.get().starts_with('{'));
        let inner = inner.and_then(read).unwrap_or_default();
        let candidates: Vec<Candidate> = parse(own.candidates).unwrap_or_default();
        let context = UsageContext {
            model: None,
            tier: own.service_tier,
            tool_usage: own.tool_usage,
            tools: own.tools,
            output: own.output,
            searches: candidates.iter().map(|candidate| searches_in(candidate.grounding)).sum(),
        };
        let done = if own.error.is_some_and(is_filled) { WorkState::Failed } else { WorkState::Ended };
        let listed = parse::<Vec<&RawValue>>(own.inlined).map(|results| results.into_iter().filter_map(read).collect());
        ReplySummary {
            id: parse(own.session_id).or_else(|| parse(own.id)).or(inner.id).or_else(|| parse(own.name)),
            // A session names its model in its agent, and Anthropic's does so in an object.
            model: (parse(own.model).or_else(|| read(own.model?)?.id))
                .or(inner.model)
                .or_else(|| read(own.agent?)?.model),
            state: (own.status.and_then(WorkState::of))
                .or((parse(own.done) == Some(true)).then_some(done))
                .or(inner.state),
            report: own.usage.and_then(|json| read_usage(json, context, None)).or(inner.report),
            results_file: parse(own.output_file_id).or(inner.results_file),
            results: listed.or_else(|| read(own.inlined?)?.results).or(inner.results),
            seconds: number(own.seconds),
            bytes: number(own.bytes),
        }
    }
}
