//! What a response cache needs to know about a request and its reply.

use std::ops::Range;

use super::reply::ReplyDecoder;
use crate::json::Node;
use crate::neutral::{Answer, Output, Stop, StreamEvent};
use crate::{Api, Event, Framer, Signal, StreamInspector};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LastText {
    pub text: String,
    /// Where the JSON string is in the body, quotes included.
    pub span: Range<usize>,
}

/// The last text of the final message, if that message is the user's and holds nothing but text.
pub fn last_user_text(api: Api, body: &[u8]) -> Option<LastText> {
    let node = (api.protocol().last_user_text)(Node::parse(body).ok()?.fields().ok()?)?;
    let start = node.raw().as_ptr() as usize - body.as_ptr() as usize;
    // Decode strictly, or texts that differ only in half a surrogate pair would share a cached answer.
    Some(LastText { text: serde_json::from_str(node.raw()).ok()?, span: start..start + node.raw().len() })
}

/// Whether a complete reply or stream holds only text, and was neither truncated nor refused.
pub fn is_plain_answer(api: Api, body: &[u8], streamed: bool) -> bool {
    let events = if streamed { stream_events(api, body) } else { ReplyDecoder::new(api).unstreamed(body).ok() };
    let mut answer = Answer::default();
    for event in events.into_iter().flatten() {
        answer.apply(event);
    }
    answer.stop == Stop::Natural && matches!(answer.outputs.as_slice(), [Output::Text(text)] if !text.trim().is_empty())
}

fn stream_events(api: Api, body: &[u8]) -> Option<Vec<StreamEvent>> {
    let (mut framer, mut inspector, mut decoder) =
        (Framer::default(), StreamInspector::new(api), ReplyDecoder::new(api));
    framer.push(body);
    let mut frames: Vec<_> = std::iter::from_fn(|| framer.next_event()).collect();
    frames.push(framer.finish());
    let mut events = Vec::new();
    for frame in &frames {
        let event = Event::parse(frame);
        if matches!(inspector.inspect(&event), Signal::Error { .. } | Signal::Garbled) {
            return None;
        }
        events.extend(decoder.event(&event).ok()?);
    }
    inspector.is_complete().then_some(events)
}
