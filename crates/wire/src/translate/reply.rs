//! Translates a reply, streamed or not, back into the caller's dialect.

use std::collections::HashMap;

use bytes::{Bytes, BytesMut};
use tidegate_policy::Time;

use super::carried;
use super::prepare::ReplyEdits;
use super::reasoning::ReasoningBuffer;
use crate::apis::common::ids::sanitize_id;
use crate::apis::common::stable_hash;
use crate::apis::{ReplyOptions, ReplyReader, ReplyWriter, Step};
use crate::json::{Fields, Node, Result, refuse};
use crate::neutral::{Answer, Carried, Output, Stop, StreamEvent, ToolCall};
use crate::rules::TargetRules;
use crate::{Api, Event};

pub(super) struct ReplyDecoder(Box<dyn ReplyReader>);

impl ReplyDecoder {
    pub fn new(api: Api) -> ReplyDecoder {
        ReplyDecoder((api.protocol().reply_reader)())
    }

    pub fn unstreamed(&mut self, body: &[u8]) -> Result<Vec<StreamEvent>> {
        let (reply, mut events) = (Fields::parse(body)?, Vec::new());
        if reply.has("error") {
            return refuse("the reply is an error");
        }
        self.0.unstreamed(reply, &mut events)?;
        Ok(events)
    }

    pub fn event(&mut self, event: &Event) -> Result<Vec<StreamEvent>> {
        let (data, mut events) = (event.data.trim_ascii(), Vec::new());
        if data.starts_with(b"{") && !matches!(event.name, b"ping" | b"keepalive") {
            self.0.chunk(Fields::parse(data)?, &mut events)?;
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
    pub(super) edits: ReplyEdits,
    /// Makes the ids under which reasoning is stored. `None` for the libraries, whose replies hold the reasoning.
    pub(super) random: Option<u128>,
}

impl ResponseTranslator {
    /// Returns the caller's reply, and the reasoning to store for the conversation's next turn.
    pub fn reply(&self, body: &[u8], now: Time) -> Result<(Bytes, Carried)> {
        let mut stream = self.stream(now);
        stream.builder.reasoning.collect(body);
        for event in stream.builder.decoder.unstreamed(body)? {
            stream.builder.apply(event);
        }
        stream.builder.finalize()?;
        Ok((stream.writer.unstreamed(&stream.builder.answer).into(), stream.take_carried()))
    }

    /// A reply with no output and no usage, as a provider gives to a call that only fills its prompt cache.
    pub fn empty_reply(&self, streamed: bool, now: Time) -> Bytes {
        let (mut stream, mut events) = (self.stream(now), BytesMut::new());
        stream.builder.fill_in_id_and_model();
        stream.builder.answer.stop = if self.caller == Api::Messages { Stop::Length } else { Stop::Natural };
        if !streamed {
            return stream.writer.unstreamed(&stream.builder.answer).into();
        }
        for step in [Step::Begin, Step::End] {
            stream.writer.step(step, &stream.builder.answer, &mut events);
        }
        events.freeze()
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
    /// The reasoning since the last tool call.
    reasoning: ReasoningBuffer,
    carried: Carried,
    /// The answer has reached one of `ReplyEdits::stop_sequences`.
    is_stopped: bool,
}

impl AnswerBuilder {
    pub fn new(translator: ResponseTranslator, now: Time) -> AnswerBuilder {
        AnswerBuilder {
            decoder: ReplyDecoder::new(translator.target),
            translator,
            now,
            answer: Answer::default(),
            reasoning: ReasoningBuffer::default(),
            carried: Carried::new(),
            is_stopped: false,
        }
    }

    pub fn apply(&mut self, mut event: StreamEvent) {
        let mut added_bytes = 0;
        match &mut event {
            StreamEvent::Text(_) | StreamEvent::Call(_) | StreamEvent::Stop(_) if self.is_stopped => return,
            StreamEvent::Call(_) if self.translator.edits.max_calls == Some(self.answer.calls().count()) => {
                return;
            }
            StreamEvent::Call(call) => self.rewrite_for_caller(call),
            StreamEvent::Text(text) => added_bytes = text.len(),
            _ => {}
        }
        self.answer.apply(event);
        if added_bytes > 0 {
            self.stop_at_sequence(added_bytes);
        }
    }

    fn rewrite_for_caller(&mut self, call: &mut ToolCall) {
        if let Some(original) = self.translator.names.get(&call.name) {
            call.name.clone_from(original);
        }
        let reasoning = std::mem::take(&mut self.reasoning).fields();
        let position = self.answer.outputs.len();
        if let Some(random) = self.translator.random.filter(|_| call.signature.is_some() || reasoning != object! {}) {
            self.carried.extend([carried::take_from(call, &reasoning, random.wrapping_add(position as u128))]);
        } else if call.id.is_empty() || self.answer.calls().any(|earlier| earlier.id == call.id) {
            call.id = format!("call_{}", stable_hash(&format!("{}:{}:{position}", self.answer.id, self.now.0)));
        } else if self.translator.caller != self.translator.target {
            call.id = sanitize_id(&call.id, 0, TargetRules::default());
        }
    }

    /// How many bytes at the end of unfinished text may still be removed.
    fn unsettled_bytes(&self) -> usize {
        let edits = &self.translator.edits;
        let longest = edits.stop_sequences.iter().map(String::len).max();
        if edits.extracts_json { usize::MAX } else { longest.map_or(0, |length| length - 1) }
    }

    fn stop_at_sequence(&mut self, added_bytes: usize) {
        let Some(Output::Text(text)) = self.answer.outputs.last_mut() else { return };
        let find = |sequence: &String| {
            let start = text.floor_char_boundary(text.len().saturating_sub(added_bytes + sequence.len()));
            Some(start + text[start..].find(sequence)?)
        };
        if let Some(end) = self.translator.edits.stop_sequences.iter().filter_map(find).min() {
            text.truncate(end);
            (self.is_stopped, self.answer.stop) = (true, Stop::Natural);
        }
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
        if self.translator.options.is_compaction && answer.text().trim().is_empty() {
            return refuse("the model wrote no summary");
        }
        if answer.stop == Stop::Unknown && answer.outputs.is_empty() && self.translator.random.is_some() {
            return refuse("the model stopped without an answer or a reason");
        }
        if let ([Output::Text(text)], true) = (answer.outputs.as_mut_slice(), self.translator.edits.extracts_json)
            && let Some(json) = json_in(text)
        {
            *text = json.to_owned();
        }
        answer.stop = if answer.calls().next().is_some() { Stop::ToolCalls } else { Stop::Natural };
        for output in &mut answer.outputs {
            let Output::Call(call) = output else { continue };
            if call.arguments.trim().is_empty() {
                call.arguments.push_str("{}");
            } else if call.input_node().is_none() {
                return refuse("the model's tool arguments are not a JSON object");
            }
        }
        Ok(())
    }
}

/// The JSON object or list in `text`, if it has one among other text.
fn json_in(text: &str) -> Option<&str> {
    let between = |(open, close)| text.get(text.find(open)?..=text.rfind(close)?);
    let candidates = [Some(text), between(('{', '}')), between(('[', ']'))].into_iter().flatten();
    candidates.filter(|json| Node::parse(json.as_bytes()).is_ok()).max_by_key(|json| json.len())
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
        self.builder.reasoning.collect(&event.data);
        for event in self.builder.decoder.event(event)? {
            self.builder.apply(event);
        }
        self.advance(false, out);
        Ok(())
    }

    /// The reasoning that has arrived since the last call, to store for the conversation's next turn.
    pub fn take_carried(&mut self) -> Carried {
        std::mem::take(&mut self.builder.carried)
    }

    /// Whether any event has been written.
    pub fn has_begun(&self) -> bool {
        self.output_index > 0 || self.sent_bytes.is_some()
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
            let mut text = output.streamed();
            if matches!(output, Output::Text(_)) && !stream_has_ended && index + 1 == self.builder.answer.outputs.len()
            {
                text = &text[..text.floor_char_boundary(text.len().saturating_sub(self.builder.unsettled_bytes()))];
            }
            let sent_bytes = self.sent_bytes.unwrap_or(0);
            let unsent = text.get(sent_bytes..).unwrap_or_default();
            self.sent_bytes = Some(sent_bytes + unsent.len());
            if !unsent.is_empty() {
                self.writer.step(Step::Extend(index, unsent), &self.builder.answer, out);
            }
            let is_complete = || match output {
                Output::Text(_) => true,
                Output::Call(call) => text.trim_end().ends_with('}') && call.input_node().is_some(),
            };
            if !(stream_has_ended || (index + 1 < self.builder.answer.outputs.len() && is_complete())) {
                return;
            }
            self.writer.step(Step::Close(index), &self.builder.answer, out);
            (self.output_index, self.sent_bytes) = (index + 1, None);
        }
    }
}
