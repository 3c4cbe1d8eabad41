//! What a response cache needs to know about a request and its reply.

use std::ops::Range;

use super::generate::read::take_objects;
use super::neutral::{Answer, Output, Stop, StreamEvent};
use super::node::{Fields, Node};
use super::response::ReplyDecoder;
use crate::{Api, Event, Framer, Signal, StreamInspector};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LastText {
    pub text: String,
    /// Where the JSON string is in the body, quotes included.
    pub span: Range<usize>,
}

/// The last text of the final message, if that is the user's and holds nothing but text.
pub fn last_user_text(api: Api, body: &[u8]) -> Option<LastText> {
    let mut request = Node::parse(body).ok()?.fields().ok()?;
    let node = match api {
        Api::Chat | Api::Messages => message_text(request.get("messages")?)?,
        Api::Responses => request
            .get("input")
            .and_then(|input| Some(input).filter(|input| input.is_text()).or_else(|| message_text(input)))?,
        Api::Generate => {
            let mut content = take_objects(&mut request, "contents").ok()?.pop()?;
            let parts = take_objects(&mut content, "parts").ok()?;
            last_text(&parts).filter(|_| matches!(content.str_or_empty("role").as_str(), "" | "user"))?
        }
        _ => return None,
    };
    let start = node.raw().as_ptr() as usize - body.as_ptr() as usize;
    // Decode strictly, or texts that differ only in half a surrogate pair would share a cached answer.
    Some(LastText { text: serde_json::from_str(node.raw()).ok()?, span: start..start + node.raw().len() })
}

fn message_text(messages: Node) -> Option<Node> {
    let message = messages.list().ok()?.pop()?.fields().ok()?;
    let content = message.get("content").filter(|_| message.str_or_empty("role") == "user")?;
    if content.is_text() { Some(content) } else { last_text(&message.objects("content")) }
}

fn last_text<'a>(parts: &[Fields<'a>]) -> Option<Node<'a>> {
    let is_text = |part: &Fields| {
        part.get("text").is_some() && matches!(part.str_or_empty("type").as_str(), "" | "text" | "input_text")
    };
    parts.last()?.get("text").filter(|_| parts.iter().all(is_text))
}

/// Whether a complete reply or stream holds only text, and was neither truncated nor refused.
pub fn is_plain_answer(api: Api, body: &[u8], streamed: bool) -> bool {
    let events = if streamed { stream_events(api, body) } else { ReplyDecoder::new(api).whole(body).ok() };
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
