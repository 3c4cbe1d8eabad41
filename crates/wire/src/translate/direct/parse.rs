//! Reads a provider's reply, whole or as it streams, into text, tool calls and usage for the libraries.

use tidegate_policy::{Class, Time};

use crate::apis::chat;
use crate::json::{Json, TranslateError, non_empty};
use crate::neutral::{Stop, StreamEvent, Tokens, ToolCall};
use crate::translate::ResponseTranslator;
use crate::translate::reasoning::ReasoningBuffer;
use crate::translate::reply::AnswerBuilder;
use crate::{Event, Framer, Signal, StreamInspector, classify};

/// An answer, or as much of one as has arrived.
#[derive(Clone, Debug)]
pub struct Reply {
    pub model: String,
    pub text: String,
    /// The tool calls whose arguments are complete.
    pub calls: Vec<ToolCall>,
    pub stop: Stop,
    /// `None` if the provider reported no usage.
    pub tokens: Option<Tokens>,
    /// The assistant's turn as a chat message, with the reasoning and signatures that the next request must include.
    pub message: Json,
}

/// `Err` holds the class and message of a failure that leaves the answer incomplete.
pub type ParseResult = Result<(), (Class, String)>;

pub struct ReplyParser {
    builder: AnswerBuilder,
    reasoning: ReasoningBuffer,
    framer: Framer,
    /// `None` once a non-streamed reply has been parsed.
    inspector: Option<StreamInspector>,
    now: Time,
}

fn to_server_error(error: TranslateError) -> (Class, String) {
    (Class::ServerError, format!("the answer cannot be used: {error}"))
}

impl ReplyParser {
    pub fn new(translator: ResponseTranslator, now: Time) -> ReplyParser {
        let inspector = Some(StreamInspector::new(translator.target));
        ReplyParser {
            builder: AnswerBuilder::new(translator, now),
            reasoning: ReasoningBuffer::default(),
            framer: Framer::default(),
            inspector,
            now,
        }
    }

    /// Parses a non-streamed reply, and adds its text to `texts`.
    pub fn whole(&mut self, body: &[u8], texts: &mut Vec<String>) -> ParseResult {
        self.inspector = None;
        let events = self.builder.decoder.unstreamed(body).map_err(to_server_error)?;
        self.apply_events(body, events, texts);
        Ok(())
    }

    /// Parses the next bytes of a stream, and adds each new piece of text to `texts`.
    pub fn push(&mut self, bytes: &[u8], texts: &mut Vec<String>) -> ParseResult {
        self.framer.push(bytes);
        while let Some(event) = self.framer.next_event() {
            self.parse_event(&event, texts)?;
        }
        Ok(())
    }

    fn parse_event(&mut self, bytes: &[u8], texts: &mut Vec<String>) -> ParseResult {
        let event = Event::parse(bytes);
        match self.inspector.as_mut().map(|inspector| inspector.inspect(&event)) {
            Some(Signal::Idle) => {}
            Some(Signal::Garbled) => return Err((Class::ServerError, "the stream was cut short or garbled".into())),
            Some(Signal::Error { .. }) => {
                let error = classify(http::StatusCode::OK, &http::HeaderMap::new(), &event.data, self.now);
                return Err((error.failure.class, error.message));
            }
            _ => {
                let events = self.builder.decoder.event(&event).map_err(to_server_error)?;
                self.apply_events(&event.data, events, texts);
            }
        }
        Ok(())
    }

    fn apply_events(&mut self, json: &[u8], events: Vec<StreamEvent>, texts: &mut Vec<String>) {
        self.reasoning.collect(json);
        for event in events {
            if let StreamEvent::Text(text) = &event {
                texts.extend((!text.is_empty()).then(|| text.clone()));
            }
            self.builder.apply(event);
        }
    }

    /// Marks the end of input. Fails if the answer is incomplete.
    pub fn end(&mut self, texts: &mut Vec<String>) -> ParseResult {
        let rest = self.framer.finish();
        self.parse_event(&rest, texts)?;
        if self.inspector.as_ref().is_some_and(|inspector| !inspector.is_complete()) {
            return Err((Class::ServerError, "the stream ended before its answer did".into()));
        }
        self.builder.finalize().map_err(to_server_error)
    }

    pub fn reply(&self) -> Reply {
        let answer = &self.builder.answer;
        let text = answer.text();
        let is_complete = |call: &&ToolCall| !call.arguments.trim().is_empty() && call.input().is_some();
        let calls: Vec<_> = answer.calls().filter(is_complete).cloned().collect();
        let call_objects: Vec<_> = calls.iter().map(chat::signed_tool_call).collect();
        let content = Json::of(Some(&text).filter(|text| !text.is_empty() || calls.is_empty()));
        let message = object! {"role": "assistant", "content": content, "tool_calls": non_empty(&call_objects)};
        let tokens = Some(answer.tokens).filter(|tokens| tokens.total() > 0);
        let message = message.and(&self.reasoning.fields());
        Reply { model: answer.model.clone(), text, calls, stop: answer.stop, tokens, message }
    }
}
