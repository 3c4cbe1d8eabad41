//! Helpers that the APIs' modules share.

pub(crate) mod gemini;
pub(crate) mod history;
pub(crate) mod ids;
pub(crate) mod schema;
pub(crate) mod target;

use crate::Api;
use crate::json::{Fields, Result, is_identifier, refuse, unsupported};

/// Claude Code's first system block starts with this. It changes with each call, and is not part of the prompt.
pub(crate) const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// The header that lists dropped fields has at most this many.
const MAX_REPORTED_FIELDS: usize = 40;
/// Fields that have no equivalent, and that change what the answer means or where data may go.
pub(crate) const CHANGES_MEANING: &[&str] = &[
    "audio",
    "codeExecutionResult",
    "continue_final_message",
    "documents",
    "executableCode",
    "file_id",
    "function_call",
    "functions",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "imageConfig",
    "json_schema",
    "logprobs",
    "modelArmorConfig",
    "moderation",
    "prefix",
    "provider",
    "responseFormat",
    "responseLogprobs",
    "speechConfig",
    "storage_routing",
    "structured_outputs",
];

/// Records the fields that a translation drops, and says what it may drop.
#[derive(Default)]
pub(crate) struct DroppedFields {
    /// As in `Translation`.
    pub strict: bool,
    pub may_drop_reasoning: bool,
    /// The target's API, if the request is from the Rust or Python library. Content in that API's format is kept.
    pub native_api: Option<Api>,
    pub fields: Vec<String>,
    pub has_provider_tool: bool,
}

impl DroppedFields {
    pub fn add(&mut self, field: &str) {
        // Any other name could be prompt text, or break the header.
        let field = if is_identifier(field) { field } else { "unknown" };
        if self.fields.len() < MAX_REPORTED_FIELDS && !self.fields.iter().any(|known| known == field) {
            self.fields.push(field.to_owned());
        }
    }

    /// Reports `field` as dropped or changed. A strict translation fails with `reason` instead.
    pub fn approximate(&mut self, field: &str, reason: impl Into<String>) -> Result<()> {
        self.add(field);
        if self.strict { refuse(reason) } else { Ok(()) }
    }

    pub fn drop_provider_tool(&mut self, kind: &str) -> Result<()> {
        self.has_provider_tool = true;
        self.approximate(kind, "only the original provider can serve a provider-run tool")
    }

    pub fn drop_signed_reasoning(&mut self, field: &str) -> Result<()> {
        if !self.may_drop_reasoning {
            return refuse("the history holds signed reasoning");
        }
        self.add(field);
        Ok(())
    }
}

impl Fields<'_> {
    /// Reports the fields not yet taken as dropped. Fails if one is not among the `hints`, and either the translation
    /// is strict or the field is known to change the meaning.
    pub fn finish(self, hints: &[&str], dropped: &mut DroppedFields) -> Result<()> {
        for (key, node) in &self.0 {
            let is_hint = hints.contains(&&**key);
            if node.is_blank() && !(is_hint && node.raw() == "false") {
                continue;
            } else if !is_hint && (dropped.strict || CHANGES_MEANING.contains(&&**key)) {
                return unsupported("field", key);
            }
            dropped.add(key);
        }
        Ok(())
    }

    /// Consumes a tool's `allowed_callers`. Returns `false` if only code that the provider runs may call the tool.
    pub fn take_allows_direct_calls(&mut self, dropped: &mut DroppedFields) -> Result<bool> {
        let callers = self.take_strings("allowed_callers")?;
        if callers.iter().any(|caller| caller != "direct") {
            dropped.approximate("allowed_callers", "field `allowed_callers` has no equivalent")?;
        }
        Ok(callers.is_empty() || callers.iter().any(|caller| caller == "direct"))
    }
}

/// FNV-1a, which unlike the standard hasher is the same in every build and replica.
pub(crate) fn stable_hash(text: &str) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}
