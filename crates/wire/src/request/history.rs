//! Inspects a conversation's messages to identify the conversation and to detect repeated turns.

use std::cell::LazyCell;
use std::ops::Range;

use tidegate_policy::{RepeatedTurn, Time, TurnKind};

use super::Scan;
use super::digest::{MAX_CLEANED_BYTES, ends_digest, text_digest};
use super::tool_result::{is_poll, without_any_ids, without_noise};
use crate::Api;
use crate::json::lexer::{JsonLexer, Token};

/// How many earlier messages each message is compared with.
const LOOK_BACK: usize = 64;
/// Only this many of the latest messages are examined.
const MAX_MESSAGES: usize = 2000;
/// Messages whose lengths differ by more bytes than this are not nearly identical.
const LENGTH_SLACK: usize = 64;
/// The ends of a longer text are compared before the whole of it.
const LONG_TEXT_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum MessageKind {
    Reasoning,
    Answer,
    ToolCall,
    ToolResult,
    User,
    System,
}

/// Returns a message's kind, and the keys and values in it that would repeat if the conversation were in a loop.
fn read_message(api: Api, json: &[u8]) -> (MessageKind, Vec<&[u8]>) {
    let max_structural_depth = api.protocol().message_key_depth;
    // A piece of prose or reasoning is paired with its JSON key, and any other with `None`.
    // The kind stays `System` until something in the message shows otherwise.
    let (mut pieces, mut kind) = (Vec::<(Option<&[u8]>, &[u8])>::new(), MessageKind::System);
    let (mut depth, mut key, mut skip_depth): (usize, &[u8], _) = (0, b"", None);
    for token in JsonLexer::new(json) {
        // Deeper keys belong to a tool's arguments or result, and say nothing about the message's kind.
        let is_structural = depth <= max_structural_depth;
        let kind_is_unset = depth == 1 && kind == MessageKind::System;
        match token {
            Token::Open => depth += 1,
            Token::Close => {
                depth -= 1;
                skip_depth.take_if(|at| *at == depth);
            }
            _ if skip_depth.is_some() => {}
            Token::Key(b"cache_control") => skip_depth = Some(depth),
            Token::Key(b"cachePoint" | b"reasoningContent") if depth == 3 => skip_depth = Some(depth),
            Token::Key(name) => {
                key = name;
                match name {
                    b"functionCall" | b"toolUse" | b"function" | b"custom" if is_structural => {
                        kind = MessageKind::ToolCall
                    }
                    b"functionResponse" | b"toolResult" if is_structural => kind = MessageKind::ToolResult,
                    _ if !is_structural => pieces.push((None, name)),
                    _ => {}
                }
            }
            Token::String(value) | Token::Literal(value) => match (key, value) {
                (b"role", b"user") | (b"type", b"user_input") if kind_is_unset => kind = MessageKind::User,
                (b"role", b"assistant" | b"model") | (b"type", b"model_output") if kind_is_unset => {
                    kind = MessageKind::Answer
                }
                (b"type", b"reasoning" | b"thought") if kind_is_unset => kind = MessageKind::Reasoning,
                (b"type", tag) if is_structural && (tag == b"tool_use" || tag.ends_with(b"_call")) => {
                    kind = MessageKind::ToolCall
                }
                (b"role", b"tool") | (b"type", b"function_result") if is_structural => kind = MessageKind::ToolResult,
                (b"type", tag) if is_structural && (tag == b"tool_result" || tag.ends_with(b"_call_output")) => {
                    kind = MessageKind::ToolResult
                }
                (b"role" | b"type" | b"id" | b"call_id" | b"tool_call_id" | b"tool_use_id", _) if is_structural => {}
                (b"toolUseId", _) => {}
                (b"content" | b"text" | b"thinking" | b"reasoning_content" | b"signature" | b"thoughtSignature", _)
                    if depth <= 3 =>
                {
                    pieces.push((Some(key), value))
                }
                _ => pieces.push((None, value)),
            },
        }
    }
    let is_compared = |prose_key: Option<&[u8]>| match kind {
        MessageKind::ToolCall => prose_key.is_none(),
        MessageKind::Answer => matches!(prose_key, None | Some(b"content" | b"text")),
        _ => true,
    };
    (kind, pieces.into_iter().filter(|(prose_key, _)| is_compared(*prose_key)).map(|(_, piece)| piece).collect())
}

/// Counts the latest turns that repeat earlier ones. `messages` are newest first, and the model's messages of
/// `turn_kind` mark the turns. Also returns the smallest digest among those that repeat, which identifies the loop.
fn count_repeats(mut messages: impl Iterator<Item = (MessageKind, u64)>, turn_kind: MessageKind) -> Option<(u32, u64)> {
    let (mut loaded, mut turns, mut min_digest) = (vec![messages.next()?], 0, u64::MAX);
    for index in 0.. {
        let Some(&message) = loaded.get(index) else { break };
        let mut is_repeat = loaded[index + 1..].contains(&message);
        while !is_repeat
            && loaded.len() <= index + LOOK_BACK
            && let Some(older) = messages.next()
        {
            is_repeat = older == message;
            loaded.push(older);
        }
        if !is_repeat {
            break;
        }
        if message.0 == turn_kind {
            // Parallel tool calls can be separate messages, but count as one turn.
            turns += u32::from(index == 0 || loaded[index - 1].0 != turn_kind);
            min_digest = min_digest.min(message.1);
        }
    }
    (turns > 0).then_some((turns, min_digest))
}

/// The messages of a request that has been scanned.
pub struct History<'a> {
    api: Api,
    body: &'a [u8],
    messages: &'a [Range<usize>],
    now: Time,
}

impl<'a> History<'a> {
    pub fn of(api: Api, body: &'a [u8], scan: &'a Scan, now: Time) -> History<'a> {
        History { api, body, messages: &scan.messages, now }
    }

    fn pieces(&self, span: &Range<usize>) -> (MessageKind, Vec<&'a [u8]>) {
        read_message(self.api, &self.body[span.clone()])
    }

    fn digest(&self, span: &Range<usize>) -> (MessageKind, u64) {
        let (kind, pieces) = self.pieces(span);
        if kind == MessageKind::ToolResult && span.len() <= MAX_CLEANED_BYTES {
            return (kind, text_digest(&[&without_noise(&pieces.join(&b' '))], self.now));
        }
        (kind, text_digest(&pieces, self.now))
    }

    /// A digest of the ends of the message's first long text.
    fn outline(&self, span: &Range<usize>) -> Option<u64> {
        let text = self.pieces(span).1.into_iter().find(|piece| piece.len() > LONG_TEXT_BYTES)?;
        Some(ends_digest(text, without_any_ids, self.now))
    }

    /// Returns a digest of the first user message, which identifies the conversation, and whether messages follow it.
    pub fn opening(&self) -> Option<(u64, bool)> {
        let mut messages = self.messages.iter().map(|span| self.digest(span)).enumerate().take(LOOK_BACK);
        messages
            .find(|(_, (kind, _))| *kind == MessageKind::User)
            .map(|(index, (_, digest))| (digest, index + 1 < self.messages.len()))
    }

    fn latest_text(&self, wanted: MessageKind) -> Vec<u8> {
        let mut messages = self.messages.iter().rev().take(LOOK_BACK).map(|span| self.pieces(span));
        messages.find(|(kind, _)| *kind == wanted).map(|(_, pieces)| pieces.join(&b' ')).unwrap_or_default()
    }

    /// The turns at the end that repeat an earlier tool call and its result, or an earlier message and its answer.
    pub fn repeated_turns(&self) -> Option<RepeatedTurn> {
        let (last, earlier) = self.messages.split_last()?;
        // Digests are slow to compute, and comparing lengths and ends first shows that most conversations do not repeat.
        let is_similar = |span: &&Range<usize>| span.len().abs_diff(last.len()) <= LENGTH_SLACK;
        let outline = LazyCell::new(|| self.outline(last));
        let has_same_ends =
            |span: &&Range<usize>| outline.is_none_or(|ends| self.outline(span).is_none_or(|other| other == ends));
        let mut similar = earlier.iter().rev().take(LOOK_BACK).filter(is_similar).filter(has_same_ends).peekable();
        similar.peek()?;
        let newest =
            Some(self.digest(last)).filter(|(kind, _)| matches!(kind, MessageKind::ToolResult | MessageKind::User))?;
        similar.find(|span| self.digest(span) == newest)?;
        let messages = || {
            let all = self.messages.iter().rev().take(MAX_MESSAGES).map(|span| self.digest(span));
            all.filter(|(kind, _)| *kind != MessageKind::Reasoning)
        };
        // Ignore the model's prose between tool calls, because it varies even when the calls repeat.
        if let Some((repeats, id)) =
            count_repeats(messages().filter(|(kind, _)| *kind != MessageKind::Answer), MessageKind::ToolCall)
        {
            let is_polling =
                is_poll(&self.latest_text(MessageKind::ToolCall), &self.latest_text(MessageKind::ToolResult));
            return Some(RepeatedTurn {
                id,
                repeats,
                kind: if is_polling { TurnKind::Poll } else { TurnKind::ToolCall },
            });
        }
        count_repeats(messages(), MessageKind::Answer).map(|(repeats, id)| RepeatedTurn {
            id,
            repeats,
            kind: TurnKind::Message,
        })
    }
}
