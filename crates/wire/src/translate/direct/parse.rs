//! Reads a provider's reply, whole or as it streams, into typed pieces.

use tidegate_policy::{Class, Time};

use super::reasoning::ReasoningBuffer;
use crate::translate::emit::{Json, filled};
use crate::translate::neutral::{Output, Stop, StreamEvent, Tokens, ToolCall};
use crate::translate::response::AnswerBuilder;
use crate::translate::{ResponseTranslator, TranslateError, chat};
use crate::{Event, Framer, Signal, StreamInspector, classify};

/// An answer, or as much of one as has arrived.
#[derive(Clone, Debug)]
pub struct Reply {
    pub model: String,
    pub text: String,
    /// Only those whose arguments are whole.
    pub calls: Vec<ToolCall>,
    pub stop: Stop,
    /// Missing if the provider did not say.
    pub tokens: Option<Tokens>,
    /// The assistant's turn as a chat message, with what the provider wants back.
    pub message: Json,
}

/// `Err` is why the answer will never be whole.
pub type ParseResult = Result<(), (Class, String)>;

pub struct ReplyParser {
    assembly: AnswerBuilder,
    thoughts: ReasoningBuffer,
    framer: Framer,
    /// Missing once the reply has come in one piece.
    watch: Option<StreamInspector>,
    now: Time,
}

fn unreadable(why: TranslateError) -> (Class, String) {
    (Class::ServerError, format!("the answer cannot be used: {why}"))
}

impl ReplyParser {
    pub fn new(back: ResponseTranslator, now: Time) -> ReplyParser {
        let watch = Some(StreamInspector::new(back.target));
        ReplyParser {
            assembly: AnswerBuilder::new(back, now),
            thoughts: ReasoningBuffer::default(),
            framer: Framer::default(),
            watch,
            now,
        }
    }

    /// Takes in a reply that is not a stream, and adds its text to `texts`.
    pub fn whole(&mut self, body: &[u8], texts: &mut Vec<String>) -> ParseResult {
        self.watch = None;
        let events = self.assembly.reading.whole(body).map_err(unreadable)?;
        self.take_in(body, events, texts);
        Ok(())
    }

    /// Takes in the next bytes of a stream, and adds each new piece of text to `texts`.
    pub fn more(&mut self, bytes: &[u8], texts: &mut Vec<String>) -> ParseResult {
        self.framer.push(bytes);
        while let Some(event) = self.framer.next_event() {
            self.see(&event, texts)?;
        }
        Ok(())
    }

    fn see(&mut self, bytes: &[u8], texts: &mut Vec<String>) -> ParseResult {
        let event = Event::parse(bytes);
        match self.watch.as_mut().map(|watch| watch.see(&event)) {
            Some(Signal::Idle) => {}
            Some(Signal::Garbled) => return Err((Class::ServerError, "the stream was cut short or garbled".into())),
            Some(Signal::Error { .. }) => {
                let fault = classify(http::StatusCode::OK, &http::HeaderMap::new(), &event.data, self.now);
                return Err((fault.failure.class, fault.message));
            }
            _ => {
                let events = self.assembly.reading.event(&event).map_err(unreadable)?;
                self.take_in(&event.data, events, texts);
            }
        }
        Ok(())
    }

    fn take_in(&mut self, json: &[u8], events: Vec<StreamEvent>, texts: &mut Vec<String>) {
        self.thoughts.see(json);
        for event in events {
            if let StreamEvent::Text(text) = &event {
                texts.extend((!text.is_empty()).then(|| text.clone()));
            }
            self.assembly.apply(event);
        }
    }

    /// Says that nothing follows. It is an error unless the answer is whole.
    pub fn end(&mut self, texts: &mut Vec<String>) -> ParseResult {
        let rest = self.framer.finish();
        self.see(&rest, texts)?;
        if self.watch.as_ref().is_some_and(|watch| !watch.is_complete()) {
            return Err((Class::ServerError, "the stream ended before its answer did".into()));
        }
        self.assembly.settle().map_err(unreadable)
    }

    pub fn reply(&self) -> Reply {
        let answer = &self.assembly.answer;
        let texts = answer.outputs.iter().filter(|output| matches!(output, Output::Text(_)));
        let text: String = texts.map(Output::streamed).collect();
        let is_whole = |call: &&ToolCall| !call.arguments.trim().is_empty() && call.input().is_some();
        let calls: Vec<_> = answer.calls().filter(is_whole).cloned().collect();
        let written: Vec<_> = calls.iter().map(chat::signed_tool_call).collect();
        let content = Json::of(Some(&text).filter(|text| !text.is_empty() || calls.is_empty()));
        let message = object! {"role": "assistant", "content": content, "tool_calls": filled(&written)};
        let tokens = Some(answer.tokens).filter(|tokens| tokens.total() > 0);
        let message = message.and(&self.thoughts.fields());
        Reply { model: answer.model.clone(), text, calls, stop: answer.stop, tokens, message }
    }
}
