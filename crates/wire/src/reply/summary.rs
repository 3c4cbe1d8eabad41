//! Extracts the id, model, state and usage from a reply, event or batch result line of any API.

use serde::Deserialize;
use serde_json::value::RawValue;
use tidegate_policy::UsageReport;

use super::is_non_empty;
use super::usage::{UsageContext, count_searches, parse, read_usage};

/// The deepest nesting of a result in any API. Gemini's batches nest the deepest.
const MAX_NESTING: usize = 4;

/// The state of work that can outlive its request, such as a background response or a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkState {
    Running,
    /// The work is waiting for the caller.
    Idle,
    Failed,
    Ended,
}

impl WorkState {
    pub(super) fn from_status(status: &RawValue) -> Option<WorkState> {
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
struct SummaryFields<'a> {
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
        ReplySummary::parse_nested(json, MAX_NESTING)
    }

    fn parse_nested(json: &[u8], levels_left: usize) -> ReplySummary {
        let object = Some(json).filter(|json| json.trim_ascii_start().starts_with(b"{"));
        let Some(outer) = object.and_then(|json| serde_json::from_slice::<SummaryFields>(json).ok()) else {
            return ReplySummary::default();
        };
        let read = |json: &RawValue| {
            levels_left.checked_sub(1).map(|levels_left| ReplySummary::parse_nested(json.get().as_bytes(), levels_left))
        };
        let wrappers =
            [outer.response, outer.interaction, outer.session, outer.result, outer.message, outer.body, outer.setup];
        let inner = wrappers.into_iter().flatten().find(|json| json.get().starts_with('{'));
        let inner = inner.and_then(read).unwrap_or_default();
        let candidates: Vec<Candidate> = parse(outer.candidates).unwrap_or_default();
        let context = UsageContext {
            model: None,
            tier: outer.service_tier,
            tool_usage: outer.tool_usage,
            tools: outer.tools,
            output: outer.output,
            searches: candidates.iter().map(|candidate| count_searches(candidate.grounding)).sum(),
        };
        let state_if_done = if outer.error.is_some_and(is_non_empty) { WorkState::Failed } else { WorkState::Ended };
        let inline_results =
            parse::<Vec<&RawValue>>(outer.inlined).map(|results| results.into_iter().filter_map(read).collect());
        ReplySummary {
            id: parse(outer.session_id).or_else(|| parse(outer.id)).or(inner.id).or_else(|| parse(outer.name)),
            // A hosted agent's session has its model under `agent`. Anthropic's `model` is an object with an `id`.
            model: (parse(outer.model).or_else(|| read(outer.model?)?.id))
                .or(inner.model)
                .or_else(|| read(outer.agent?)?.model),
            state: (outer.status.and_then(WorkState::from_status))
                .or((parse(outer.done) == Some(true)).then_some(state_if_done))
                .or(inner.state),
            report: outer.usage.and_then(|json| read_usage(json, context, None)).or(inner.report),
            results_file: parse(outer.output_file_id).or(inner.results_file),
            results: inline_results.or_else(|| read(outer.inlined?)?.results).or(inner.results),
            seconds: number(outer.seconds),
            bytes: number(outer.bytes),
        }
    }
}
