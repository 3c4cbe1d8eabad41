//! Splits a prompt into the prefixes that a cache can store.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

const BLOCK_BYTES: usize = 256;
const TOKENS_PER_PART: u64 = 4;

/// The prompt from its start to the end of one block.
pub(crate) struct Prefix {
    pub hash: u64,
    pub tokens: u64,
    /// The tokens in the last block alone.
    pub block_tokens: u64,
    /// Whether it ends at a `cache_control` mark.
    pub marked: bool,
}

pub(crate) struct Prompt {
    pub tokens: u64,
    /// Shortest first.
    pub prefixes: Vec<Prefix>,
}

struct Splitter {
    prompt: Prompt,
    /// `None` if only the tokens are wanted.
    hasher: Option<DefaultHasher>,
    chars_per_token: f64,
    part_chars: usize,
}

impl Prompt {
    /// `parts` are the tools, the system prompt and each message. Without a `cache_scope` there are no prefixes.
    pub fn new<'a>(parts: impl Iterator<Item = &'a Value>, cache_scope: Option<&str>, chars_per_token: f64) -> Prompt {
        let prompt = Prompt { tokens: 0, prefixes: Vec::new() };
        let hasher = cache_scope.map(|_| DefaultHasher::new());
        let mut splitter = Splitter { prompt, hasher, chars_per_token, part_chars: 0 };
        for part in parts {
            if let Some(hasher) = &mut splitter.hasher {
                (cache_scope, part["role"].as_str()).hash(hasher);
            }
            splitter.add(part);
            (splitter.prompt.tokens, splitter.part_chars) = (splitter.tokens(), 0);
        }
        splitter.prompt
    }

    /// Marks the last block if `holder` has a `cache_control` field.
    pub fn apply_mark(&mut self, holder: &Value) {
        if let Some(last) = self.prefixes.last_mut() {
            last.marked |= holder["cache_control"].is_object();
        }
    }
}

impl Splitter {
    fn tokens(&self) -> u64 {
        self.prompt.tokens + TOKENS_PER_PART + (self.part_chars as f64 / self.chars_per_token).ceil() as u64
    }

    /// Only text counts, so a string and a text block that holds it are the same prefix.
    fn add(&mut self, value: &Value) {
        match value {
            Value::String(text) => self.add_text(text),
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(fields) => {
                let content =
                    fields.iter().filter(|(key, _)| !matches!(key.as_str(), "role" | "type" | "cache_control"));
                content.for_each(|(_, value)| self.add(value));
                self.prompt.apply_mark(value);
            }
            _ => {}
        }
    }

    fn add_text(&mut self, mut text: &str) {
        while !text.is_empty() {
            let Some(hasher) = &mut self.hasher else { return self.part_chars += text.chars().count() };
            let block;
            (block, text) = text.split_at(text.floor_char_boundary(BLOCK_BYTES));
            block.hash(hasher);
            let hash = hasher.finish();
            self.part_chars += block.chars().count();
            let tokens = self.tokens();
            let block_tokens = tokens - self.prompt.prefixes.last().map_or(0, |previous| previous.tokens);
            self.prompt.prefixes.push(Prefix { hash, tokens, block_tokens, marked: false });
        }
    }
}
