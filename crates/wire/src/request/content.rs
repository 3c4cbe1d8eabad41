//! Counts the input that a model will read: text, schemas and media, wherever a dialect nests them.

use std::ops::Range;

use super::ScanError;
use super::media::{Media, is_base64};
use super::prefixes::PrefixHasher;
use super::scan_cache::{MIN_RUN_BYTES, Miss, Run, ScanCache};
use super::totals::Totals;
use crate::Dialect;
use crate::json::Validator;
use crate::json::lexer::{JsonLexer, Token};

pub(super) const MAX_DEPTH: usize = 256;
/// Assumed token cost of media given by URL or file id, until reported usage corrects it.
const REFERENCED_MEDIA_TOKENS: f64 = 1000.0;

/// The part of a body that a value belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    Conversation,
    Tools,
    /// The output format, the generation config and legacy `functions`, any of which may hold a JSON Schema.
    Schema,
    /// Not read by the model.
    Settings,
}

/// A JSON object or array whose closing bracket has not been reached.
#[derive(Default)]
struct Container<'a> {
    /// The key whose value this is. Empty for an item of an array.
    key: &'a [u8],
    start: usize,
    media: Option<Media>,
    base64_bytes: usize,
    is_image: bool,
}

impl Container<'_> {
    /// Whether this may be a file that fills the context window. An image cannot: it is a few thousand tokens at most.
    fn may_be_long(&self) -> bool {
        !self.is_image && !matches!(self.media, Some(Media::Image))
    }
}

#[derive(Default)]
pub(super) struct Content<'a> {
    /// The totals of the value that was read last.
    pub totals: Totals,
    pub messages: Vec<Range<usize>>,
    /// Byte ranges of the counted strings. Collected only for exact counting.
    pub strings: Option<Vec<Range<usize>>>,
    pub prefixes: PrefixHasher,
    /// The cache, and the tenant whose request this is.
    pub cache: Option<(&'a ScanCache, u64)>,
    parents: Vec<Container<'a>>,
}

/// A run of items that is being read, to be stored in the cache.
struct PendingRun {
    miss: Miss,
    start: usize,
    first_message: usize,
    first_boundary: usize,
}

/// Whether a key only structures the conversation. The model does not read such keys.
fn is_structure(key: &[u8]) -> bool {
    matches!(
        key,
        b"content"
            | b"text"
            | b"parts"
            | b"source"
            | b"data"
            | b"url"
            | b"image_url"
            | b"inlineData"
            | b"inline_data"
            | b"toolUse"
            | b"toolResult"
    ) || is_metadata(key)
}

fn is_cache_mark(key: &[u8]) -> bool {
    matches!(key, b"prompt_cache_breakpoint") || asks_for_cache(key)
}

/// Whether a key is a mark without which the provider caches nothing.
fn asks_for_cache(key: &[u8]) -> bool {
    matches!(key, b"cache_control" | b"cachePoint")
}

/// Whether the model reads neither this key nor its value.
fn is_metadata(key: &[u8]) -> bool {
    matches!(
        key,
        b"role"
            | b"type"
            | b"id"
            | b"status"
            | b"detail"
            | b"call_id"
            | b"tool_call_id"
            | b"tool_use_id"
            | b"toolUseId"
            | b"model"
    )
}

impl<'a> Content<'a> {
    /// Reads the next JSON value and returns its byte range.
    pub fn read(
        &mut self,
        tokens: &mut Validator<'a>,
        section: Section,
        dialect: Dialect,
    ) -> Result<Range<usize>, ScanError> {
        let mut key: &[u8] = b"";
        let (mut start, mut pending) = (None, None::<PendingRun>);
        self.totals = Totals::default();
        while let Some(token) = tokens.next() {
            let (lexer, span) = (&tokens.lexer, tokens.lexer.span());
            let start = *start.get_or_insert(span.start);
            let hashed = self.hashed_value(key, token);
            let is_long = hashed.is_some_and(PrefixHasher::is_long);
            let tokens_before = if is_long { self.totals.tokens() } else { 0.0 };
            match token {
                Token::Open if self.parents.len() == MAX_DEPTH => return Err(ScanError::TooDeep),
                Token::Open => self.parents.push(Container { key, start: span.start, ..Container::default() }),
                Token::Close => self.close(section, dialect, span.end),
                _ if section == Section::Settings => {}
                Token::Key(name) => self.read_key(name, section, lexer),
                Token::String(text) if section == Section::Conversation => self.read_string(key, text, dialect, lexer),
                Token::String(text) => {
                    if section == Section::Tools && key == b"type" && self.parents.len() == 2 {
                        self.note_tool(text);
                    } else if self.parents.last().is_some_and(|parent| parent.key == b"systemTool") {
                        // Bedrock runs these. Only its web search is known to have no side effects.
                        self.totals.hidden_input = true;
                        self.totals.has_side_effects |= text != b"nova_grounding";
                    }
                    self.count(lexer);
                }
                Token::Literal(b"null") => {}
                Token::Literal(_) => self.totals.non_text_tokens += 1.0,
            }
            if let Some(value) = hashed {
                self.prefixes.add(value, tokens_before, if is_long { self.totals.tokens() } else { 0.0 });
            }
            key = if let Token::Key(name) = token { name } else { b"" };
            if self.parents.is_empty() {
                return Ok(start..span.end);
            }
            if span.start == start && lexer.json[start] == b'[' {
                pending = self.begin_array(tokens, section, dialect);
            } else if self.parents.len() == 1
                && token == Token::Close
                && let Some(run) = pending.take_if(|run| span.end - run.start >= MIN_RUN_BYTES)
            {
                pending = self.store_run(run, tokens);
            }
        }
        Ok(0..0)
    }

    fn begin_array(&mut self, tokens: &mut Validator, section: Section, dialect: Dialect) -> Option<PendingRun> {
        let (cache, tenant) = self.cache?;
        let context = [section as u8, dialect as u8, self.prefixes.fresh_part()? as u8];
        self.skip_known_runs(cache.first_hash(tenant, &context), tokens)
    }

    fn store_run(&mut self, run: PendingRun, tokens: &mut Validator) -> Option<PendingRun> {
        let (start, end) = (run.start, tokens.lexer.span().end);
        let prefixes = self.prefixes.run_from(run.first_boundary)?;
        let hash = self.cache?.0.insert(run.miss, &tokens.lexer.json[start..end], |hash| Run {
            length: end - start,
            hash,
            totals: self.totals,
            messages: self.messages[run.first_message..].iter().map(|at| at.start - start..at.end - start).collect(),
            prefixes,
        });
        self.skip_known_runs(hash, tokens)
    }

    /// Skips the runs that the cache knows, and returns the first that it does not. `hash` covers the array so far.
    fn skip_known_runs(&mut self, mut hash: u64, tokens: &mut Validator) -> Option<PendingRun> {
        loop {
            let start = tokens.lexer.span().end;
            let run = match self.cache?.0.find(hash, &tokens.lexer.json[start..])? {
                Ok(run) => run,
                Err(miss) => {
                    let (first_message, first_boundary) = (self.messages.len(), self.prefixes.run_start());
                    return Some(PendingRun { miss, start, first_message, first_boundary });
                }
            };
            (hash, self.totals) = (run.hash, run.totals);
            self.messages.extend(run.messages.iter().map(|at| start + at.start..start + at.end));
            self.prefixes.append_run(&run.prefixes);
            tokens.skip_items_to(start + run.length);
        }
    }

    /// The value of `token`, if it belongs in the hashes of the prompt's prefixes.
    fn hashed_value(&self, key: &[u8], token: Token<'a>) -> Option<&'a [u8]> {
        let (Token::String(value) | Token::Literal(value)) = token else { return None };
        let is_in_mark = self.parents.last().is_some_and(|parent| is_cache_mark(parent.key));
        let is_hashed =
            self.prefixes.is_hashing() && !is_in_mark && !matches!(key, b"role" | b"type") && value != b"null";
        is_hashed.then_some(value)
    }

    /// Counts the key or string that `lexer` returned last.
    fn count(&mut self, lexer: &JsonLexer) {
        self.totals.text.add(lexer.json, lexer.span().start + 1..lexer.span().end - 1);
        if let Some(strings) = &mut self.strings {
            strings.push(lexer.span());
        }
    }

    fn close(&mut self, section: Section, dialect: Dialect, end: usize) {
        let Some(closed) = self.parents.pop() else { return };
        if closed.base64_bytes > 0 {
            let kind_by_key = match closed.key {
                b"input_audio" | b"audio" => Media::Audio,
                b"image" => Media::Image,
                b"video" => Media::Video,
                _ => Media::Pdf,
            };
            self.totals.media_tokens += closed.media.unwrap_or(kind_by_key).tokens(closed.base64_bytes, dialect);
        }
        if section == Section::Conversation && self.parents.len() == 1 {
            self.messages.push(closed.start..end);
        }
        if self.prefixes.is_hashing() {
            self.prefixes.is_marked |= asks_for_cache(closed.key);
            let is_block = section == Section::Conversation && self.parents.len() == 3 && closed.key.is_empty();
            if is_block || self.parents.len() == 1 {
                self.prefixes.end_block(self.totals.tokens(), !is_block);
            }
        }
    }

    fn read_key(&mut self, name: &[u8], section: Section, lexer: &JsonLexer) {
        if asks_for_cache(name) {
            self.totals.has_cache_control = true;
        } else if section != Section::Conversation || !is_structure(name) {
            if section == Section::Tools && self.parents.len() == 2 {
                self.note_tool(name);
            }
            self.totals.non_text_tokens += 1.5;
            self.count(lexer);
        }
    }

    /// Records whether a provider-run tool has side effects or adds input. `kind` is its `type`, or a key in it.
    fn note_tool(&mut self, kind: &[u8]) {
        let is_any = |prefixes: &[&str]| prefixes.iter().any(|prefix| kind.starts_with(prefix.as_bytes()));
        let has_side_effects = is_any(&["mcp", "code_interpreter", "code_execution", "codeExecution", "shell"]);
        let adds_input = is_any(&["web_", "file_search", "fileSearch", "google", "url_context", "urlContext"]);
        self.totals.has_side_effects |= has_side_effects;
        self.totals.hidden_input |= has_side_effects || adds_input;
    }

    fn read_string(&mut self, key: &[u8], text: &[u8], dialect: Dialect, lexer: &JsonLexer) {
        let Some(parent) = self.parents.last_mut() else { return self.count(lexer) };
        match (key, text) {
            (b"type", b"compaction") if dialect == Dialect::Anthropic => self.totals.has_side_effects = true,
            (b"type", b"item_reference") => self.totals.hidden_input = true,
            (b"type", b"input_image" | b"image") => parent.is_image = true,
            _ if asks_for_cache(parent.key) || is_metadata(key) => {}
            (b"media_type" | b"mime_type" | b"mimeType", _) => parent.media = Media::from_mime(text),
            (b"url" | b"image_url" | b"file_data", [b'd', b'a', b't', b'a', b':', mime @ ..]) => {
                self.totals.media_tokens += Media::from_mime(mime).unwrap_or(Media::Image).tokens(text.len(), dialect);
            }
            (b"data" | b"file_data", _) if is_base64(text) && !parent.key.is_empty() => {
                parent.base64_bytes += text.len()
            }
            // In Converse, the object around `source` tells the kind of media.
            (b"bytes", _) if parent.key == b"source" && is_base64(text) => {
                if let [.., media, _] = &mut self.parents[..] {
                    media.base64_bytes += text.len();
                }
            }
            (b"format", b"txt" | b"md" | b"csv" | b"html") if parent.key == b"document" => {
                parent.media = Some(Media::Text)
            }
            // An image that the model generated in an earlier turn.
            (b"result", _) if is_base64(text) && text.len() > 10_000 => {
                self.totals.media_tokens += Media::Image.tokens(text.len(), dialect);
            }
            // Encrypted reasoning: only the provider knows how many tokens it expands to.
            (
                b"signature" | b"data" | b"encrypted_content" | b"redactedContent" | b"thoughtSignature"
                | b"thought_signature",
                _,
            ) if is_base64(text) => {
                self.totals.hidden_input = true;
            }
            (b"file_id" | b"file_url" | b"fileUri" | b"file_uri" | b"uri", _) if parent.may_be_long() => {
                self.add_referenced_media();
                self.totals.add_named_reference(text);
            }
            (b"image_url" | b"file_id" | b"file_url" | b"fileUri" | b"file_uri", _) => self.add_referenced_media(),
            (b"url", _) if parent.key == b"source" && text.ends_with(b".pdf") => {
                self.add_referenced_media();
                self.totals.add_named_reference(text);
            }
            (b"url", _) if matches!(parent.key, b"image_url" | b"source") => self.add_referenced_media(),
            _ => self.count(lexer),
        }
    }

    fn add_referenced_media(&mut self) {
        self.totals.media_tokens += REFERENCED_MEDIA_TOKENS;
        self.totals.hidden_input = true;
    }
}
