//! The counts and flags that the scan collects from a request's content.

use std::hash::{DefaultHasher, Hasher};

use super::text::TextCounts;

/// The value of `Scan::references` for a call that refers only to `name`.
pub fn reference_hash(name: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name);
    hasher.finish()
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub text: TextCounts,
    /// Tokens known without counting text: JSON's punctuation, booleans and numbers, such as token ids.
    pub non_text_tokens: f64,
    pub media_tokens: f64,
    pub has_cache_control: bool,
    /// The provider will add input whose size the request does not show.
    pub hidden_input: bool,
    /// A hash of the ids of stored content that the provider will add to the input.
    pub references: Option<u64>,
    pub has_side_effects: bool,
}

impl Totals {
    pub fn tokens(&self) -> f64 {
        self.text.tokens() + self.non_text_tokens + self.media_tokens
    }

    pub fn merge(&mut self, other: Totals) {
        self.text.merge(other.text);
        self.non_text_tokens += other.non_text_tokens;
        self.media_tokens += other.media_tokens;
        self.has_cache_control |= other.has_cache_control;
        self.hidden_input |= other.hidden_input;
        self.references = self.references.into_iter().chain(other.references).reduce(u64::wrapping_add);
        self.has_side_effects |= other.has_side_effects;
    }

    pub fn add_named_reference(&mut self, name: &[u8]) {
        self.merge(Totals { hidden_input: true, references: Some(reference_hash(name)), ..Totals::default() });
    }
}
