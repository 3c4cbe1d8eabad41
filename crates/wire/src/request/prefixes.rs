//! Hashes the prefixes of a prompt during the scan, so that the scheduler can tell which prompts start alike.
//!
//! Only values are hashed. A prefix keeps its hash when a cache mark moves, or when a string becomes a text block.

use std::hash::{BuildHasher, Hasher};

use crate::apis::common::BILLING_HEADER;
use foldhash::quality::FixedState;
use tidegate_policy::{Prefix, Prompt};

/// Smaller bodies are not worth caching.
pub(super) const MIN_BODY_BYTES: usize = 1024;
/// A long string has a prefix after each this many bytes, because automatic caches also match inside a message.
const CHUNK_BYTES: usize = 4096;
/// Apart from those near either end, each prefix that is kept is this many times as long as the one before.
const SPACING: f64 = 1.25;
/// The prefixes that end with a prompt's first and last few messages are always written.
const MESSAGES_AT_EACH_END: u32 = 3;
/// The last prefixes are all looked up, to find where the previous turn ended. Anthropic looks back 20 blocks.
const LOOK_BACK: usize = 24;

/// The parts of a prompt, in the order in which the model reads them, whatever their order in the body.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Tools,
    System,
    Messages,
}

/// The end of a prefix. Its hash and tokens count from the start of its part.
#[derive(Clone, Copy)]
struct Boundary {
    part: Part,
    hash: u64,
    tokens: f64,
    is_marked: bool,
    ends_message: bool,
}

#[derive(Default)]
pub(super) struct PrefixHasher {
    /// The part being read, and its tokens in earlier fields.
    current: Option<(Part, f64)>,
    /// The hash and the tokens of each part so far.
    parts: [(u64, f64); 3],
    /// How many top-level fields have added to each part.
    fields: [usize; 3],
    boundaries: Vec<Boundary>,
    /// The block being read has a cache mark.
    pub is_marked: bool,
}

/// What a run of items added to the hashes.
pub(super) struct PrefixRun {
    part: Part,
    /// The part's hash and tokens after the run.
    end: (u64, f64),
    boundaries: Box<[Boundary]>,
}

impl PrefixRun {
    pub fn heap_size(&self) -> usize {
        size_of_val(&*self.boundaries)
    }
}

fn chain(hash: u64, bytes: &[u8]) -> u64 {
    let mut hasher = FixedState::with_seed(hash).build_hasher();
    hasher.write(bytes);
    hasher.finish()
}

impl PrefixHasher {
    pub fn is_hashing(&self) -> bool {
        self.current.is_some()
    }

    pub fn begin_part(&mut self, part: Part) {
        self.fields[part as usize] += 1;
        self.current = Some((part, self.parts[part as usize].1));
    }

    /// The part being read, unless an earlier field belongs to it too, which would change its hashes.
    pub fn fresh_part(&self) -> Option<Part> {
        self.current.map(|(part, _)| part).filter(|part| self.fields[*part as usize] == 1)
    }

    /// The first boundary that reading on can change or add.
    pub fn run_start(&self) -> usize {
        let is_current = |last: &Boundary| self.current.is_some_and(|(part, _)| part == last.part);
        self.boundaries.len() - usize::from(self.boundaries.last().is_some_and(is_current))
    }

    pub fn run_from(&self, start: usize) -> Option<PrefixRun> {
        let (part, _) = self.current?;
        Some(PrefixRun { part, end: self.parts[part as usize], boundaries: self.boundaries[start..].into() })
    }

    pub fn append_run(&mut self, run: &PrefixRun) {
        self.boundaries.truncate(self.run_start());
        self.boundaries.extend_from_slice(&run.boundaries);
        self.parts[run.part as usize] = run.end;
    }

    /// `tokens` is the field's count so far, here and in the other methods.
    pub fn end_part(&mut self, tokens: f64) {
        self.end_block(tokens, false);
        self.current = None;
    }

    /// Whether `add` needs token counts for `value`.
    pub fn is_long(value: &[u8]) -> bool {
        value.len() > CHUNK_BYTES
    }

    /// Adds a value. The field's count went from `tokens_before` to `tokens_after` in reading it.
    pub fn add(&mut self, value: &[u8], tokens_before: f64, tokens_after: f64) {
        let Some((part, start)) = self.current else { return };
        if part == Part::System && value.starts_with(BILLING_HEADER.as_bytes()) {
            return;
        }
        let (hash, _) = &mut self.parts[part as usize];
        for (index, chunk) in value.chunks(CHUNK_BYTES).enumerate() {
            if index > 0 {
                let share = (index * CHUNK_BYTES) as f64 / value.len() as f64;
                let tokens = tokens_before + share * (tokens_after - tokens_before) + start;
                self.boundaries.push(Boundary { part, hash: *hash, tokens, is_marked: false, ends_message: false });
            }
            *hash = chain(*hash, chunk);
        }
    }

    /// Ends a tool, a content block or a whole message.
    pub fn end_block(&mut self, tokens: f64, is_message: bool) {
        let Some((part, start)) = self.current else { return };
        self.parts[part as usize].1 = start + tokens;
        let (hash, tokens) = self.parts[part as usize];
        let same = self.boundaries.pop_if(|last| last.part == part && last.hash == hash);
        let is_marked = std::mem::take(&mut self.is_marked) || same.is_some_and(|same| same.is_marked);
        let ends_message = (is_message && part == Part::Messages) || same.is_some_and(|same| same.ends_message);
        self.boundaries.push(Boundary { part, hash, tokens, is_marked, ends_message });
    }

    /// `cache_key` selects the provider's cache. `marks_end` is whether the request as a whole has a cache mark.
    pub fn finish(mut self, cache_key: &[u8], marks_end: bool, tokens: f64) -> Option<Prompt> {
        self.boundaries.sort_by_key(|boundary| boundary.part);
        self.boundaries.last_mut()?.is_marked |= marks_end;
        let messages = self.boundaries.iter().filter(|boundary| boundary.ends_message).count() as u32;
        let last_mark = self.boundaries.iter().rposition(|boundary| boundary.is_marked);
        let last = last_mark.unwrap_or(self.boundaries.len() - 1);
        let mut starts = [(chain(0, cache_key), 0.0); 3];
        for (index, (hash, tokens)) in self.parts.into_iter().enumerate().take(2) {
            starts[index + 1] = (chain(starts[index].0, &hash.to_le_bytes()), starts[index].1 + tokens);
        }
        let (mut prefixes, mut messages_before, mut spaced_tokens) = (Vec::new(), 0, 0.0);
        for (index, boundary) in self.boundaries[..=last].iter().enumerate() {
            let (start_hash, start_tokens) = starts[boundary.part as usize];
            let tokens = start_tokens + boundary.tokens;
            messages_before += u32::from(boundary.ends_message);
            let messages_after = boundary.ends_message.then_some(messages - messages_before);
            let is_spaced = tokens >= SPACING * spaced_tokens;
            if is_spaced {
                spaced_tokens = tokens;
            }
            let ends_part = self.boundaries.get(index + 1).is_none_or(|next| next.part != boundary.part);
            let is_near_an_end =
                messages_after.is_some_and(|after| after.min(messages_before - 1) < MESSAGES_AT_EACH_END);
            let is_landmark = is_spaced || ends_part || is_near_an_end;
            let is_written = if last_mark.is_some() { boundary.is_marked } else { is_landmark };
            if is_written || is_landmark || index + LOOK_BACK > last {
                let hash = chain(start_hash, &boundary.hash.to_le_bytes());
                prefixes.push(Prefix { hash, tokens, is_written, messages_after });
            }
        }
        // A request can have any number of marks, and each prefix costs the scheduler time under its lock.
        prefixes.drain(..prefixes.len().saturating_sub(4 * LOOK_BACK));
        Some(Prompt { prefixes, tokens, messages, has_marks: last_mark.is_some() })
    }
}
