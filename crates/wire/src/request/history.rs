//! What a conversation's messages show: how it began, and whether it has begun to repeat itself.

use std::ops::Range;

use tidegate_policy::{RepeatedTurn, Time, TurnKind};

use super::Scan;
use super::digest::{MAX_CLEANED_BYTES, text_digest};
use super::tokens::{Token, Tokens};
use super::tool_result::{is_poll, without_noise};
use crate::Api;

/// How many earlier messages one is compared with, and how many are looked at in all.
const LOOK_BACK: usize = 64;
const MAX_MESSAGES: usize = 2000;
/// Messages whose lengths differ by more bytes than this are not nearly identical.
const LENGTH_SLACK: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Reasoning,
    Answer,
    ToolCall,
    ToolResult,
    User,
    System,
}

/// A message's part, and the pieces of it that stay the same when a conversation is stuck.
fn read_message(api: Api, json: &[u8]) -> (Part, Vec<&[u8]>) {
    // Arguments and results have keys of their own, further down, that must not be taken for the message's.
    let own_depth = if api == Api::Generate { 4 } else { 3 };
    // Each piece has the key of the prose or reasoning that it is, if it is either.
    let (mut pieces, mut part) = (Vec::<(Option<&[u8]>, &[u8])>::new(), Part::System);
    let (mut depth, mut key, mut marker): (usize, &[u8], _) = (0, b"", None);
    for token in Tokens::new(json) {
        let (own, is_open) = (depth <= own_depth, depth == 1 && part == Part::System);
        match token {
            Token::Open => depth += 1,
            Token::Close => {
                depth -= 1;
                marker.take_if(|at| *at == depth);
            }
            _ if marker.is_some() => {}
            Token::Key(b"cache_control") => marker = Some(depth),
            Token::Key(name) => {
                key = name;
                match name {
                    b"functionCall" | b"function" | b"custom" if own => part = Part::ToolCall,
                    b"functionResponse" if own => part = Part::ToolResult,
                    _ if !own => pieces.push((None, name)),
                    _ => {}
                }
            }
            Token::String(value) | Token::Literal(value) => match (key, value) {
                (b"role", b"user") if is_open => part = Part::User,
                (b"role", b"assistant" | b"model") if is_open => part = Part::Answer,
                (b"type", b"reasoning") if is_open => part = Part::Reasoning,
                (b"type", kind) if own && (kind == b"tool_use" || kind.ends_with(b"_call")) => part = Part::ToolCall,
                (b"role", b"tool") if own => part = Part::ToolResult,
                (b"type", kind) if own && (kind == b"tool_result" || kind.ends_with(b"_call_output")) => {
                    part = Part::ToolResult
                }
                (b"role" | b"type" | b"id" | b"call_id" | b"tool_call_id" | b"tool_use_id", _) if own => {}
                (b"content" | b"text" | b"thinking" | b"reasoning_content" | b"signature" | b"thoughtSignature", _)
                    if depth <= 3 =>
                {
                    pieces.push((Some(key), value))
                }
                _ => pieces.push((None, value)),
            },
        }
    }
    let counts = |prose: Option<&[u8]>| match part {
        Part::ToolCall => prose.is_none(),
        Part::Answer => matches!(prose, None | Some(b"content" | b"text")),
        _ => true,
    };
    (part, pieces.into_iter().filter(|(prose, _)| counts(*prose)).map(|(_, piece)| piece).collect())
}

/// How many turns in `messages`, newest first, repeat earlier ones, and the least digest of the model's part in them.
fn count_repeats(mut messages: impl Iterator<Item = (Part, u64)>, models: Part) -> Option<(u32, u64)> {
    let (mut seen, mut turns, mut least) = (vec![messages.next()?], 0, u64::MAX);
    for index in 0.. {
        let Some(&message) = seen.get(index) else { break };
        let mut found = seen[index + 1..].contains(&message);
        while !found
            && seen.len() <= index + LOOK_BACK
            && let Some(older) = messages.next()
        {
            found = older == message;
            seen.push(older);
        }
        if !found {
            break;
        }
        if message.0 == models {
            // Parallel calls can be messages of their own, and make one turn.
            turns += u32::from(index == 0 || seen[index - 1].0 != models);
            least = least.min(message.1);
        }
    }
    (turns > 0).then_some((turns, least))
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

    fn pieces(&self, span: &Range<usize>) -> (Part, Vec<&'a [u8]>) {
        read_message(self.api, &self.body[span.clone()])
    }

    fn read(&self, span: &Range<usize>) -> (Part, u64) {
        let (part, pieces) = self.pieces(span);
        if part == Part::ToolResult && span.len() <= MAX_CLEANED_BYTES {
            return (part, text_digest(&[&without_noise(&pieces.join(&b' '))], self.now));
        }
        (part, text_digest(&pieces, self.now))
    }

    /// A digest of the first user message, which every turn of a conversation shares, and whether any follows it.
    pub fn opening(&self) -> Option<(u64, bool)> {
        let mut messages = self.messages.iter().map(|span| self.read(span)).enumerate().take(LOOK_BACK);
        messages
            .find(|(_, (part, _))| *part == Part::User)
            .map(|(index, (_, digest))| (digest, index + 1 < self.messages.len()))
    }

    fn latest_text(&self, wanted: Part) -> Vec<u8> {
        let mut messages = self.messages.iter().rev().take(LOOK_BACK).map(|span| self.pieces(span));
        messages.find(|(part, _)| *part == wanted).map(|(_, pieces)| pieces.join(&b' ')).unwrap_or_default()
    }

    /// The turns at the end that repeat an earlier tool call and its result, or an earlier message and its answer.
    pub fn repeated_turns(&self) -> Option<RepeatedTurn> {
        let (last, earlier) = self.messages.split_last()?;
        // Most conversations are cleared by this, with few digests or none.
        let is_alike = |span: &&Range<usize>| span.len().abs_diff(last.len()) <= LENGTH_SLACK;
        let mut alike = earlier.iter().rev().take(LOOK_BACK).filter(is_alike).peekable();
        alike.peek()?;
        let newest = Some(self.read(last)).filter(|(part, _)| matches!(part, Part::ToolResult | Part::User))?;
        alike.find(|span| self.read(span) == newest)?;
        let messages = || {
            let all = self.messages.iter().rev().take(MAX_MESSAGES).map(|span| self.read(span));
            all.filter(|(part, _)| *part != Part::Reasoning)
        };
        // Around a tool call the model's prose varies even when it is stuck.
        if let Some((repeats, id)) = count_repeats(messages().filter(|(part, _)| *part != Part::Answer), Part::ToolCall)
        {
            let polls = is_poll(&self.latest_text(Part::ToolCall), &self.latest_text(Part::ToolResult));
            return Some(RepeatedTurn { id, repeats, kind: if polls { TurnKind::Poll } else { TurnKind::ToolCall } });
        }
        count_repeats(messages(), Part::Answer).map(|(repeats, id)| RepeatedTurn {
            id,
            repeats,
            kind: TurnKind::Message,
        })
    }
}
