//! Every path that the vendors' SDKs use, with its vendor and the operation that a POST to it performs.

use super::Operation::{self, CountTokens, Counted, Free, Governed};
use super::{Api, Dialect, Product, Vendors};

const OPENAI: Vendors = Vendors::of(Dialect::OpenAi);
const ANTHROPIC: Vendors = Vendors::of(Dialect::Anthropic);
const GEMINI: Vendors = Vendors::of(Dialect::Gemini);
const ALL: Vendors = OPENAI.or(ANTHROPIC).or(GEMINI);
const MAY_COST: Operation = Counted(Product::Other);

/// Paths omit the version prefix. `*` matches one segment, and a final `**` matches any number. A vendor's first
/// matching row wins, and an unlisted path is assumed to cost money. Model calls and token counts must come first.
const TABLE: &[(&str, Vendors, Operation)] = &[
    ("chat/completions", OPENAI, Governed(Api::Chat)),
    ("messages", ANTHROPIC, Governed(Api::Messages)),
    ("responses", OPENAI, Governed(Api::Responses)),
    ("responses/compact", OPENAI, Governed(Api::Responses)),
    ("embeddings", OPENAI, Governed(Api::Embeddings)),
    ("completions", OPENAI, Governed(Api::Completions)),
    ("interactions", GEMINI, Governed(Api::Interactions)),
    ("decisions", OPENAI, Governed(Api::Decisions)),
    ("decisions", GEMINI, Governed(Api::GeminiDecisions)),
    ("messages/count_tokens", ANTHROPIC, CountTokens(Api::Messages)),
    ("responses/input_tokens", OPENAI, CountTokens(Api::Responses)),
    // Media.
    ("images/**", OPENAI, Counted(Product::Images)),
    ("audio/speech", OPENAI, Counted(Product::Speech)),
    ("audio/transcriptions", OPENAI, Counted(Product::Transcription)),
    ("audio/translations", OPENAI, Counted(Product::Transcription)),
    ("audio/voice_consents/**", OPENAI, Free),
    ("audio/**", OPENAI, MAY_COST),
    ("videos/characters", OPENAI, MAY_COST),
    ("videos/**", OPENAI, Counted(Product::Video)),
    ("voices/**", GEMINI, MAY_COST),
    // Batches and other long-running jobs.
    ("batches", OPENAI, Counted(Product::Batch)),
    ("batches/**", OPENAI.or(GEMINI), Free),
    ("messages/batches", ANTHROPIC, Counted(Product::Batch)),
    ("messages/batches/**", ANTHROPIC, Free),
    ("evals/*/runs", OPENAI, MAY_COST),
    ("evals/**", OPENAI, Free),
    ("fine_tuning/alpha/graders/run", OPENAI, MAY_COST),
    ("fine_tuning/jobs", OPENAI, MAY_COST),
    ("fine_tuning/jobs/*/resume", OPENAI, MAY_COST),
    ("fine_tuning/**", OPENAI, Free),
    ("tunedModels", GEMINI, MAY_COST),
    ("tunedModels/**", GEMINI, Free),
    ("operations/**", GEMINI, Free),
    // Hosted agents.
    ("sessions", ANTHROPIC, Counted(Product::Session)),
    ("sessions/*/events", ANTHROPIC, Counted(Product::Session)),
    ("sessions/**", ANTHROPIC, Free),
    ("deployments/*/run", ANTHROPIC, Counted(Product::Session)),
    ("deployments", ANTHROPIC, MAY_COST),
    ("deployments/*/unpause", ANTHROPIC, MAY_COST),
    ("deployments/**", ANTHROPIC, Free),
    ("deployment_runs/**", ANTHROPIC, Free),
    ("dreams", ANTHROPIC, MAY_COST),
    ("dreams/**", ANTHROPIC, Free),
    ("agents/sessions", OPENAI, Counted(Product::Session)),
    ("agents/sessions/*/events", OPENAI, Counted(Product::Session)),
    ("agents/automations", OPENAI, MAY_COST),
    ("agents/automations/*/invocations", OPENAI, MAY_COST),
    ("agents/automations/*/resume", OPENAI, MAY_COST),
    ("agents/**", ALL, Free),
    ("triggers", GEMINI, MAY_COST),
    ("triggers/*/executions", GEMINI, MAY_COST),
    ("triggers/**", GEMINI, Free),
    ("threads/runs", OPENAI, MAY_COST),
    ("threads/*/runs", OPENAI, MAY_COST),
    ("threads/*/runs/*/submit_tool_outputs", OPENAI, MAY_COST),
    ("threads/**", OPENAI, Free),
    ("chatkit/sessions", OPENAI, MAY_COST),
    ("chatkit/**", OPENAI, Free),
    ("containers", OPENAI, MAY_COST),
    ("containers/**", OPENAI, Free),
    // Real-time sessions, and credentials that let a client start one.
    ("realtime/calls/*/hangup", OPENAI, Free),
    ("realtime/calls/*/refer", OPENAI, Free),
    ("realtime/calls/*/reject", OPENAI, Free),
    ("realtime/**", OPENAI, MAY_COST),
    ("live/sessions/*/hangup", OPENAI, Free),
    ("live/sessions/*/refer", OPENAI, Free),
    ("live/sessions/*/reject", OPENAI, Free),
    ("live/**", OPENAI, MAY_COST),
    ("auth_tokens", GEMINI, MAY_COST),
    // Stored answers.
    ("chat/completions/*", OPENAI, Free),
    ("responses/*/cancel", OPENAI, Free),
    ("responses/**", OPENAI, MAY_COST),
    ("interactions/*/cancel", GEMINI, Free),
    ("interactions/**", GEMINI, MAY_COST),
    ("chat/**", OPENAI, MAY_COST),
    ("messages/**", ANTHROPIC, MAY_COST),
    ("complete", ANTHROPIC, MAY_COST),
    // Files and other storage.
    ("cachedContents", GEMINI, MAY_COST),
    ("cachedContents/**", GEMINI, Free),
    ("fileSearchStores/*/importFile", GEMINI, MAY_COST),
    ("fileSearchStores/*/uploadToFileSearchStore", GEMINI, MAY_COST),
    ("fileSearchStores/**", GEMINI, Free),
    ("vector_stores/*/search", OPENAI, MAY_COST),
    ("vector_stores/**", OPENAI, Free),
    ("files/**", ALL, Free),
    ("uploads/**", OPENAI, Free),
    ("assistants/**", OPENAI, Free),
    ("conversations/**", OPENAI, Free),
    ("memory_stores/**", ANTHROPIC, Free),
    ("skills/**", OPENAI.or(ANTHROPIC), Free),
    ("vaults/**", OPENAI.or(ANTHROPIC), Free),
    ("environments/**", ANTHROPIC.or(GEMINI), Free),
    ("credentials/**", GEMINI, Free),
    ("tunnels/**", ANTHROPIC, Free),
    // Accounts and checks.
    ("models/**", ALL, MAY_COST),
    ("oauth/**", ANTHROPIC, Free),
    ("moderations", OPENAI, Free),
    ("content_provenance_checks", OPENAI, Free),
    ("safety/**", OPENAI, Free),
    ("compliance/**", ANTHROPIC, Free),
    ("organization/**", OPENAI, Free),
    ("projects/*/roles/**", OPENAI, Free),
    ("projects/*/groups/**", OPENAI, Free),
    ("projects/*/users/**", OPENAI, Free),
    ("organizations/**", ANTHROPIC, Free),
    ("user_profiles/**", ANTHROPIC, Free),
    ("webhook_endpoints/**", OPENAI, Free),
    ("webhook_event_types", OPENAI, Free),
    ("webhooks/**", GEMINI, Free),
];

fn matches(pattern: &str, path: &str) -> bool {
    // Google puts an action after a colon.
    let mut segments = path.split(['/', ':']).filter(|segment| !segment.is_empty());
    for expected in pattern.split('/') {
        if expected == "**" {
            return true;
        } else if !segments.next().is_some_and(|segment| expected == "*" || segment == expected) {
            return false;
        }
    }
    segments.next().is_none()
}

fn matching_rows(path: &str) -> impl Iterator<Item = (Vendors, Operation)> {
    TABLE.iter().filter(|(pattern, ..)| matches(pattern, path)).map(|(_, vendors, operation)| (*vendors, *operation))
}

/// The vendors that have this path.
pub(super) fn owners(path: &str) -> Vendors {
    matching_rows(path).fold(Vendors::NONE, |all, (vendors, _)| all.or(vendors))
}

pub(super) fn operation(path: &str, vendor: Dialect) -> Operation {
    matching_rows(path).find(|(vendors, _)| vendors.has(vendor)).map_or(MAY_COST, |(_, operation)| operation)
}

/// The vendor of a model-call path, if exactly one vendor has that path.
pub(super) fn sole_vendor_of_call(path: &str) -> Option<Dialect> {
    let calls = TABLE.iter().take_while(|(.., operation)| matches!(operation, Governed(_) | CountTokens(_)));
    calls.filter(|(pattern, ..)| *pattern == path).fold(Vendors::NONE, |all, (_, vendors, _)| all.or(*vendors)).single()
}

/// The model and the operation of a path such as `models/NAME:generateContent`.
pub(super) fn gemini_model_call(path: &str) -> Option<(&str, Operation)> {
    let (model, action) = path.strip_prefix("models/").or(path.strip_prefix("tunedModels/"))?.rsplit_once(':')?;
    let operation = match action {
        "generateContent" | "streamGenerateContent" => Governed(Api::Generate),
        "embedContent" | "batchEmbedContents" => Governed(Api::GeminiEmbeddings),
        "countTokens" => CountTokens(Api::Generate),
        "predict" => Counted(Product::Images),
        "predictLongRunning" => Counted(Product::Video),
        "batchGenerateContent" | "asyncBatchEmbedContent" => Counted(Product::Batch),
        "generateAnswer" | "generateText" | "generateMessage" | "embedText" | "batchEmbedText" => MAY_COST,
        // Not a Gemini action: the colon may be part of another vendor's model name.
        _ => return None,
    };
    Some((model, operation))
}
