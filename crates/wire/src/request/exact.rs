//! Exact token counts for OpenAI's models. Counting takes about a hundred times as long as estimating.

use tidegate_policy::InputMix;
use tiktoken_rs::CoreBPE;
use tiktoken_rs::tokenizer::{Tokenizer, get_tokenizer};

use super::content::Content;
use super::scan::{ScanError, scan_content};
use crate::Api;

/// Text is counted in pieces, because the tokenizer takes superlinear time on long runs of similar characters.
const MAX_PIECE_BYTES: usize = 8192;

#[derive(Clone, Copy)]
pub struct ExactCounter(fn() -> &'static CoreBPE);

impl ExactCounter {
    /// Unknown models and Azure deployment names get the latest encoding, `o200k_base`.
    pub fn for_model(model: &str) -> ExactCounter {
        match get_tokenizer(model) {
            Some(Tokenizer::Cl100kBase) => ExactCounter(tiktoken_rs::cl100k_base_singleton),
            _ => ExactCounter(tiktoken_rs::o200k_base_singleton),
        }
    }

    /// Counts the input tokens of a body that has passed `scan`. Media and per-message overhead remain estimates.
    pub fn count(self, api: Api, body: &[u8]) -> Result<InputMix, ScanError> {
        let mut content = Content::default();
        content.strings = Some(Vec::new());
        let (scan, totals) = scan_content(api, body, &mut content)?;
        let count_string = |json: &[u8]| match serde_json::from_slice::<String>(json) {
            Ok(text) => self.count_text(&text),
            // A string with half a surrogate pair cannot be decoded, so estimate it.
            Err(_) => json.len() / 3,
        };
        let tokens: usize = content.strings.iter().flatten().map(|span| count_string(&body[span.clone()])).sum();
        Ok(InputMix { words: tokens as f64, symbols: totals.non_text_tokens, non_ascii: 0.0, ..scan.demand.input })
    }

    fn count_text(self, mut text: &str) -> usize {
        let mut tokens = 0;
        while !text.is_empty() {
            let limit = text.floor_char_boundary(MAX_PIECE_BYTES);
            // A token never spans the end of a word and the space after it, so cutting there changes no count.
            let word_end = |pair: &[u8]| pair[0].is_ascii_alphabetic() && pair[1] == b' ';
            let cut = text.as_bytes()[..limit].windows(2).rposition(word_end).filter(|_| limit < text.len());
            let (piece, rest) = text.split_at(cut.map_or(limit, |at| at + 1));
            tokens += self.0().encode_ordinary(piece).len();
            text = rest;
        }
        tokens
    }
}
