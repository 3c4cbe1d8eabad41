//! One table of what each vendor and model accepts. Translation and same-dialect fallback both read it.
//!
//! The table only saves a rejected attempt. For a model that it does not describe, `Repairs` learns from the error.

use std::sync::LazyLock;

use wildmatch::WildMatch;

use crate::neutral::Effort::{self, ExtraHigh, High, Low, Max, Medium, Off};
use Rule::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The service is OpenAI's own, so it has all of the dialect: the `developer` role, custom tools and cache keys.
    IsOpenAi,
    /// The model's reasoning is carried between turns only by the Responses API.
    PrefersResponses,
    /// Chat completions rejects tools for this model.
    ToolsNeedResponses,
    RejectsSampling,
    RejectsStopSequences,
    RejectsForcedToolChoice,
    RejectsJsonSchema,
    RejectsUserAfterTool,
    /// The output cap must be named `max_completion_tokens`.
    RejectsMaxTokens,
    /// A tool call's id must be nine letters or digits.
    NeedsNineCharacterIds,
    /// If there are tools, each of the model's earlier messages must have `reasoning_content`.
    NeedsReasoningContent,
    /// Gemini is behind a chat API, so the model's earlier tool calls need signatures.
    NeedsThoughtSignatures,
    /// The server may skip custom and namespaced tools in a Responses request, without an error.
    IgnoresCustomTools,
    /// Prompts are cached only if a chat request has `cache_control`, or a Converse request has a `cachePoint`.
    NeedsCacheControl,
    /// The model takes `thinking: {"type": "adaptive"}`.
    ThinksAdaptively,
    /// A tool result in a Converse request can have neither media nor a `status`.
    TakesOnlyTextResults,
}

struct Row {
    /// Kinds of provider, as the configuration names them.
    vendors: &'static [&'static str],
    /// Empty in a row that applies to all of a vendor's models.
    models: &'static [&'static str],
    rules: &'static [Rule],
    /// The reasoning efforts that the model takes, from lowest to highest.
    efforts: &'static [Effort],
    /// Fields of a request or of a chat message.
    rejected: &'static [&'static str],
    renamed: &'static [(&'static str, &'static str)],
}

const fn row(vendors: &'static [&'static str], models: &'static [&'static str], rules: &'static [Rule]) -> Row {
    Row { vendors, models, rules, efforts: &[], rejected: &[], renamed: &[] }
}

const OPENAI: &[&str] = &["openai", "azure"];
const ANTHROPIC: &[&str] = &["anthropic"];
const BEDROCK: &[&str] = &["bedrock"];
const SELF_HOSTED: &[&str] = &["openai-compatible", "ollama"];
const REASONING_MODEL: &[Rule] = &[PrefersResponses, RejectsSampling, RejectsStopSequences];
const RESPONSES_MODEL: &[Rule] = &[PrefersResponses, RejectsSampling, RejectsStopSequences, ToolsNeedResponses];
const MISTRAL_MODEL: &[Rule] = &[NeedsNineCharacterIds, RejectsUserAfterTool];
const LOW_TO_HIGH: &[Effort] = &[Low, Medium, High];
const LOW_TO_MAX: &[Effort] = &[Low, Medium, High, ExtraHigh, Max];

/// A target follows its vendor's row, and the first row that matches its model.
static TABLE: &[Row] = &[
    Row { rejected: &["reasoning_content", "top_k"], ..row(OPENAI, &[], &[IsOpenAi, RejectsMaxTokens]) },
    Row { rejected: &["reasoning", "reasoning_effort", "verbosity"], ..row(OPENAI, &["gpt-3*", "gpt-4*"], &[]) },
    Row {
        efforts: &[Off, Low, Medium, High, ExtraHigh, Max],
        ..row(OPENAI, &["gpt-5.6*", "gpt-6-luna*"], RESPONSES_MODEL)
    },
    Row { efforts: LOW_TO_MAX, ..row(OPENAI, &["gpt-6*", "gpt-7*"], RESPONSES_MODEL) },
    Row { efforts: LOW_TO_HIGH, ..row(OPENAI, &["gpt-5*-codex*", "gpt-5*-pro*"], RESPONSES_MODEL) },
    Row { efforts: &[Off, Low, Medium, High, ExtraHigh], ..row(OPENAI, &["gpt-5.4*", "gpt-5.5*"], RESPONSES_MODEL) },
    Row { efforts: LOW_TO_HIGH, ..row(OPENAI, &["gpt-5*", "o1*", "o3*", "o4*"], REASONING_MODEL) },
    row(ANTHROPIC, &[], &[NeedsCacheControl]),
    row(ANTHROPIC, &["*claude-3*", "*claude*-4-0*", "*claude*-4-1*", "*claude*-4-2025*", "*claude*-4-5*"], &[]),
    Row { efforts: &[Low, Medium, High, Max], ..row(ANTHROPIC, &["*claude*-4-6*"], &[ThinksAdaptively]) },
    Row {
        efforts: LOW_TO_MAX,
        ..row(
            ANTHROPIC,
            &[
                "*claude*-4-?*",
                "*claude-haiku-5*",
                "*claude-opus-5",
                "*claude-sonnet-5",
                "*claude-fable-5",
                "*claude-mythos-5",
            ],
            &[ThinksAdaptively, RejectsSampling],
        )
    },
    Row {
        efforts: LOW_TO_MAX,
        ..row(ANTHROPIC, &["*claude*"], &[ThinksAdaptively, RejectsSampling, RejectsForcedToolChoice])
    },
    row(&["gemini"], &["gemini-1*", "gemini-2*"], &[]),
    Row { efforts: LOW_TO_HIGH, ..row(&["gemini"], &["gemini-*"], &[]) },
    Row {
        rejected: &[
            "prompt_cache_options",
            "prompt_cache_retention",
            "reasoning_content",
            "reasoning_effort",
            "safety_identifier",
            "service_tier",
            "store",
            "stream_options",
            "user",
            "verbosity",
        ],
        renamed: &[("max_completion_tokens", "max_tokens"), ("seed", "random_seed")],
        ..row(&["mistral"], &[], MISTRAL_MODEL)
    },
    row(&["openai-compatible", "azure", "together"], &["*mistral*", "*devstral*", "*codestral*"], MISTRAL_MODEL),
    Row {
        renamed: &[("max_completion_tokens", "max_tokens")],
        ..row(&["deepseek"], &[], &[NeedsReasoningContent, RejectsJsonSchema])
    },
    row(&["openai-compatible"], &["deepseek-*"], &[NeedsReasoningContent]),
    // A server that has one of these models is a proxy for OpenAI.
    row(SELF_HOSTED, &["*gpt-5*", "*gpt-6*", "*gpt-7*"], &[]),
    row(SELF_HOSTED, &["*"], &[IgnoresCustomTools]),
    row(&["openrouter"], &["anthropic/*"], &[NeedsCacheControl]),
    row(BEDROCK, &["*amazon.nova*"], &[NeedsCacheControl, RejectsJsonSchema]),
    row(
        BEDROCK,
        &["*meta.llama*"],
        &[TakesOnlyTextResults, RejectsUserAfterTool, RejectsForcedToolChoice, RejectsJsonSchema, RejectsStopSequences],
    ),
    row(
        BEDROCK,
        &["*ministral-3*", "*mistral-large-3*"],
        &[TakesOnlyTextResults, RejectsUserAfterTool, NeedsNineCharacterIds],
    ),
    row(
        BEDROCK,
        &["*mistral.*"],
        &[
            TakesOnlyTextResults,
            RejectsUserAfterTool,
            RejectsForcedToolChoice,
            RejectsJsonSchema,
            NeedsNineCharacterIds,
        ],
    ),
    Row { efforts: LOW_TO_HIGH, ..row(BEDROCK, &["*openai.gpt-oss*"], &[TakesOnlyTextResults, RejectsStopSequences]) },
    row(BEDROCK, &["*openai.*"], &[TakesOnlyTextResults, RejectsStopSequences, RejectsSampling]),
    row(
        BEDROCK,
        &["*ai21.*", "*cohere.*", "*writer.*"],
        &[TakesOnlyTextResults, RejectsForcedToolChoice, RejectsJsonSchema],
    ),
    row(BEDROCK, &["*"], &[TakesOnlyTextResults]),
];

/// What one target accepts.
#[derive(Clone, Copy, Debug, Default)]
pub struct TargetRules {
    /// One bit for each `Rule`.
    rules: u32,
    efforts: &'static [Effort],
    /// From the vendor's row and from the model's.
    rejected: [&'static [&'static str]; 2],
    renamed: &'static [(&'static str, &'static str)],
}

impl TargetRules {
    /// `vendor` is the name of the provider's kind.
    pub fn of(vendor: &str, model: &str) -> TargetRules {
        static PATTERNS: LazyLock<Vec<Vec<WildMatch>>> = LazyLock::new(|| {
            let compile = |row: &Row| row.models.iter().map(|model| WildMatch::new_case_insensitive(model)).collect();
            TABLE.iter().map(compile).collect()
        });
        let rows = || TABLE.iter().zip(&*PATTERNS).filter(|(row, _)| row.vendors.contains(&vendor));
        let find = |matches: &dyn Fn(&[WildMatch]) -> bool| {
            rows().find(|(_, patterns)| matches(patterns)).map_or(&const { row(&[], &[], &[]) }, |(row, _)| row)
        };
        let of_vendor = find(&|patterns| patterns.is_empty());
        let of_model = find(&|patterns| patterns.iter().any(|pattern| pattern.matches(model)));
        let rejected = [of_vendor.rejected, of_model.rejected];
        let rules = TargetRules { rules: 0, efforts: of_model.efforts, rejected, renamed: of_vendor.renamed };
        rules.with(of_vendor.rules).with(of_model.rules)
    }

    pub fn with(self, rules: &[Rule]) -> TargetRules {
        TargetRules { rules: rules.iter().fold(self.rules, |bits, rule| bits | 1 << *rule as u32), ..self }
    }

    /// Only the rules about ids and roles in a conversation's history.
    pub fn for_history(self) -> TargetRules {
        let kept = TargetRules::default().with(&[IsOpenAi, NeedsNineCharacterIds]);
        TargetRules { rules: self.rules & kept.rules, ..kept }
    }

    pub fn has(self, rule: Rule) -> bool {
        self.rules & 1 << rule as u32 != 0
    }

    pub(crate) fn rejects(self, field: &str) -> bool {
        (self.has(RejectsSampling) && matches!(field, "temperature" | "top_p" | "top_k"))
            || self.rejected.iter().any(|fields| fields.contains(&field))
    }

    /// The target's name for a field of a chat request.
    pub(crate) fn name_of(self, field: &str) -> &str {
        if field == "max_tokens" && self.has(RejectsMaxTokens) {
            return "max_completion_tokens";
        }
        self.renamed.iter().find(|(from, _)| *from == field).map_or(field, |(_, to)| to)
    }

    /// The lowest effort that is at least `wanted`, or else the highest. `None` if the model takes no effort.
    pub(crate) fn nearest_effort(self, wanted: Effort) -> Option<Effort> {
        self.efforts.iter().find(|effort| **effort >= wanted).or(self.efforts.last()).copied()
    }
}
