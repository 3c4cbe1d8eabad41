//! Counts the input that a model will read: text, schemas and media, wherever a dialect nests them.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use super::ScanError;
use super::lexer::{JsonLexer, Token};
use super::media::{Media, is_base64};
use super::prefixes::PrefixHasher;
use super::text::TextCounts;
use crate::Dialect;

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

/// The value of `Scan::references` for a call that refers only to `name`.
pub fn reference_hash(name: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name);
    hasher.finish()
}

#[derive(Default)]
pub(super) struct Content<'a> {
    pub text: TextCounts,
    /// Tokens known without counting text: JSON's punctuation, booleans and numbers, such as token ids.
    pub non_text_tokens: f64,
    pub media_tokens: f64,
    pub messages: Vec<Range<usize>>,
    /// Byte ranges of the counted strings. Collected only for exact counting.
    pub strings: Option<Vec<Range<usize>>>,
    pub has_cache_control: bool,
    /// The provider will add input whose size the request does not show.
    pub hidden_input: bool,
    /// A hash of the ids of stored content that the provider will add to the input.
    pub references: Option<u64>,
    pub has_side_effects: bool,
    pub prefixes: PrefixHasher,
    parents: Vec<Container<'a>>,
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
        lexer: &mut JsonLexer<'a>,
        section: Section,
        dialect: Dialect,
    ) -> Result<Range<usize>, ScanError> {
        let mut key: &[u8] = b"";
        let mut start = None;
        while let Some(token) = lexer.next() {
            let span = lexer.span();
            let start = *start.get_or_insert(span.start);
            let hashed = self.hashed_value(key, token);
            let is_long = hashed.is_some_and(PrefixHasher::is_long);
            let tokens_before = if is_long { self.tokens() } else { 0.0 };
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
                        self.hidden_input = true;
                        self.has_side_effects |= text != b"nova_grounding";
                    }
                    self.count(text, lexer);
                }
                Token::Literal(b"null") => {}
                Token::Literal(_) => self.non_text_tokens += 1.0,
            }
            if let Some(value) = hashed {
                self.prefixes.add(value, tokens_before, if is_long { self.tokens() } else { 0.0 });
            }
            key = if let Token::Key(name) = token { name } else { b"" };
            if self.parents.is_empty() {
                return Ok(start..span.end);
            }
        }
        Ok(0..0)
    }

    /// The estimated tokens of all that has been read.
    pub fn tokens(&self) -> f64 {
        self.text.estimate().total() + self.non_text_tokens + self.media_tokens
    }

    /// The value of `token`, if it belongs in the hashes of the prompt's prefixes.
    fn hashed_value(&self, key: &[u8], token: Token<'a>) -> Option<&'a [u8]> {
        let (Token::String(value) | Token::Literal(value)) = token else { return None };
        let is_in_mark = self.parents.last().is_some_and(|parent| is_cache_mark(parent.key));
        let is_hashed =
            self.prefixes.is_hashing() && !is_in_mark && !matches!(key, b"role" | b"type") && value != b"null";
        is_hashed.then_some(value)
    }

    /// Adds `text` to the counts. It must be the token that `lexer` returned last.
    fn count(&mut self, text: &[u8], lexer: &JsonLexer) {
        self.text.add(&lexer.counts, text);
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
            self.media_tokens += closed.media.unwrap_or(kind_by_key).tokens(closed.base64_bytes, dialect);
        }
        if section == Section::Conversation && self.parents.len() == 1 {
            self.messages.push(closed.start..end);
        }
        if self.prefixes.is_hashing() {
            self.prefixes.is_marked |= asks_for_cache(closed.key);
            let is_block = section == Section::Conversation && self.parents.len() == 3 && closed.key.is_empty();
            if is_block || self.parents.len() == 1 {
                self.prefixes.end_block(self.tokens(), !is_block);
            }
        }
    }

    fn read_key(&mut self, name: &[u8], section: Section, lexer: &JsonLexer) {
        if asks_for_cache(name) {
            self.has_cache_control = true;
        } else if section != Section::Conversation || !is_structure(name) {
            if section == Section::Tools && self.parents.len() == 2 {
                self.note_tool(name);
            }
            self.non_text_tokens += 1.5;
            self.count(name, lexer);
        }
    }

    /// Records whether a provider-run tool has side effects or adds input. `kind` is its `type`, or a key in it.
    fn note_tool(&mut self, kind: &[u8]) {
        let is_any = |prefixes: &[&str]| prefixes.iter().any(|prefix| kind.starts_with(prefix.as_bytes()));
        let has_side_effects = is_any(&["mcp", "code_interpreter", "code_execution", "codeExecution", "shell"]);
        let adds_input = is_any(&["web_", "file_search", "fileSearch", "google", "url_context", "urlContext"]);
        self.has_side_effects |= has_side_effects;
        self.hidden_input |= has_side_effects || adds_input;
    }

    fn read_string(&mut self, key: &[u8], text: &[u8], dialect: Dialect, lexer: &JsonLexer) {
        let Some(parent) = self.parents.last_mut() else { return self.count(text, lexer) };
        match (key, text) {
            (b"type", b"compaction") if dialect == Dialect::Anthropic => self.has_side_effects = true,
            (b"type", b"item_reference") => self.hidden_input = true,
            (b"type", b"input_image" | b"image") => parent.is_image = true,
            _ if asks_for_cache(parent.key) || is_metadata(key) => {}
            (b"media_type" | b"mime_type" | b"mimeType", _) => parent.media = Media::from_mime(text),
            (b"url" | b"image_url" | b"file_data", [b'd', b'a', b't', b'a', b':', mime @ ..]) => {
                self.media_tokens += Media::from_mime(mime).unwrap_or(Media::Image).tokens(text.len(), dialect);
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
                self.media_tokens += Media::Image.tokens(text.len(), dialect);
            }
            // Encrypted reasoning: only the provider knows how many tokens it expands to.
            (
                b"signature" | b"data" | b"encrypted_content" | b"redactedContent" | b"thoughtSignature"
                | b"thought_signature",
                _,
            ) if is_base64(text) => {
                self.hidden_input = true;
            }
            (b"file_id" | b"file_url" | b"fileUri" | b"file_uri" | b"uri", _) if parent.may_be_long() => {
                self.add_referenced_media();
                self.add_named_reference(text);
            }
            (b"image_url" | b"file_id" | b"file_url" | b"fileUri" | b"file_uri", _) => self.add_referenced_media(),
            (b"url", _) if parent.key == b"source" && text.ends_with(b".pdf") => {
                self.add_referenced_media();
                self.add_named_reference(text);
            }
            (b"url", _) if matches!(parent.key, b"image_url" | b"source") => self.add_referenced_media(),
            _ => self.count(text, lexer),
        }
    }

    pub fn add_named_reference(&mut self, name: &[u8]) {
        self.hidden_input = true;
        self.references = Some(self.references.unwrap_or(0).wrapping_add(reference_hash(name)));
    }

    fn add_referenced_media(&mut self) {
        self.media_tokens += REFERENCED_MEDIA_TOKENS;
        self.hidden_input = true;
    }
}
