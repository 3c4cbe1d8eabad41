//! Translates a reply, streamed or not, back into the caller's dialect.

use std::collections::HashMap;

use bytes::{Bytes, BytesMut};
use tidegate_policy::Time;

use super::names::sanitize_id;
use crate::apis::common::stable_hash;
use crate::apis::{ReplyOptions, ReplyReader, ReplyWriter, Step};
use crate::json::{Node, Result, refuse};
use crate::neutral::{Answer, Output, Stop, StreamEvent};
use crate::{Api, Event};

pub(super) struct ReplyDecoder(Box<dyn ReplyReader>);

impl ReplyDecoder {
    pub fn new(api: Api) -> ReplyDecoder {
        ReplyDecoder((api.protocol().reply_reader)())
    }

    pub fn unstreamed(&mut self, body: &[u8]) -> Result<Vec<StreamEvent>> {
        let (reply, mut events) = (Node::parse(body)?.fields()?, Vec::new());
        if reply.has("error") {
            return refuse("the reply is an error");
        }
        self.0.unstreamed(reply, &mut events)?;
        Ok(events)
    }

    pub fn event(&mut self, event: &Event) -> Result<Vec<StreamEvent>> {
        let (data, mut events) = (event.data.trim_ascii(), Vec::new());
        if data.starts_with(b"{") && !matches!(event.name, b"ping" | b"keepalive") {
            self.0.chunk(Node::parse(data)?.fields()?, &mut events)?;
        }
        Ok(events)
    }
}

/// What is needed to translate the reply to a translated request.
#[derive(Clone, Debug)]
pub struct ResponseTranslator {
    pub(super) caller: Api,
    pub(super) target: Api,
    pub(super) model: String,
    /// The caller's name for each tool name that the target saw.
    pub(super) names: HashMap<String, String>,
    pub(super) options: ReplyOptions,
}

impl ResponseTranslator {
    pub fn reply(&self, body: &[u8], now: Time) -> Result<Bytes> {
        let mut stream = self.stream(now);
        for event in stream.builder.decoder.unstreamed(body)? {
            stream.builder.apply(event);
        }
        stream.builder.finalize()?;
        Ok(stream.writer.unstreamed(&stream.builder.answer).into())
    }

    pub fn stream(&self, now: Time) -> StreamTranslator {
        let writer = (self.caller.protocol().reply_writer)(&self.options, now.0 as u64);
        StreamTranslator { builder: AnswerBuilder::new(self.clone(), now), writer, output_index: 0, sent_bytes: None }
    }
}

/// Builds an answer from the target's events, restoring the caller's tool names.
pub(super) struct AnswerBuilder {
    translator: ResponseTranslator,
    now: Time,
    pub decoder: ReplyDecoder,
    pub answer: Answer,
}

impl AnswerBuilder {
    pub fn new(translator: ResponseTranslator, now: Time) -> AnswerBuilder {
        AnswerBuilder { decoder: ReplyDecoder::new(translator.target), translator, now, answer: Answer::default() }
    }

    pub fn apply(&mut self, mut event: StreamEvent) {
        if let StreamEvent::Call(call) = &mut event {
            if let Some(original) = self.translator.names.get(&call.name) {
                call.name.clone_from(original);
            }
            if call.id.is_empty() || self.answer.calls().any(|earlier| earlier.id == call.id) {
                let unique = format!("{}:{}:{}", self.answer.id, self.now.0, self.answer.outputs.len());
                call.id = format!("call_{}", stable_hash(&unique));
            }
            if self.translator.caller != self.translator.target {
                call.id = sanitize_id(&call.id, 0);
            }
        }
        self.answer.apply(event);
    }

    fn fill_in_id_and_model(&mut self) {
        let id = format!("tidegate-{}", stable_hash(&self.now.0.to_string()));
        self.answer.apply(StreamEvent::Identity { id, model: self.translator.model.clone() });
    }

    /// Decides the stop reason, and checks that the tool calls of a complete answer have valid arguments.
    pub fn finalize(&mut self) -> Result<()> {
        self.fill_in_id_and_model();
        let answer = &mut self.answer;
        if matches!(answer.stop, Stop::Length | Stop::Refused) {
            return Ok(());
        }
        answer.stop = if answer.calls().next().is_some() { Stop::ToolCalls } else { Stop::Natural };
        for output in &mut answer.outputs {
            let Output::Call(call) = output else { continue };
            if call.arguments.trim().is_empty() {
                call.arguments.push_str("{}");
            } else if call.input().is_none() {
                return refuse("the model's tool arguments are not a JSON object");
            }
        }
        Ok(())
    }
}

pub struct StreamTranslator {
    builder: AnswerBuilder,
    writer: Box<dyn ReplyWriter>,
    /// The output that is being written.
    output_index: usize,
    /// How much of that output has been sent. `None` until the output is opened.
    sent_bytes: Option<usize>,
}

impl StreamTranslator {
    pub fn event(&mut self, event: &Event, out: &mut BytesMut) -> Result<()> {
        for event in self.builder.decoder.event(event)? {
            self.builder.apply(event);
        }
        self.advance(false, out);
        Ok(())
    }

    /// Writes the closing events, once the upstream stream is complete.
    pub fn finish(&mut self, out: &mut BytesMut) -> Result<()> {
        self.builder.finalize()?;
        if self.builder.answer.outputs.is_empty() {
            self.writer.step(Step::Begin, &self.builder.answer, out);
        }
        self.advance(true, out);
        self.writer.step(Step::End, &self.builder.answer, out);
        Ok(())
    }

    /// Writes all output that is ready. Tool calls may interleave, so later outputs wait until the current tool
    /// call's arguments are complete.
    fn advance(&mut self, stream_has_ended: bool, out: &mut BytesMut) {
        while self.output_index < self.builder.answer.outputs.len() {
            let index = self.output_index;
            if self.sent_bytes.is_none() {
                if index == 0 {
                    self.builder.fill_in_id_and_model();
                    self.writer.step(Step::Begin, &self.builder.answer, out);
                }
                self.writer.step(Step::Open(index), &self.builder.answer, out);
            }
            let output = &self.builder.answer.outputs[index];
            let text = output.streamed();
            let unsent = &text[self.sent_bytes.replace(text.len()).unwrap_or(0)..];
            if !unsent.is_empty() {
                self.writer.step(Step::Extend(index, unsent), &self.builder.answer, out);
            }
            let is_complete = || match output {
                Output::Text(_) => true,
                Output::Call(call) => text.trim_end().ends_with('}') && call.input().is_some(),
            };
            if !(stream_has_ended || (index + 1 < self.builder.answer.outputs.len() && is_complete())) {
                return;
            }
            self.writer.step(Step::Close(index), &self.builder.answer, out);
            (self.output_index, self.sent_bytes) = (index + 1, None);
        }
    }
}
