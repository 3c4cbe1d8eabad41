//! Judges whether the bytes of a reply, as the caller gets them, are a whole answer.

use http::header::CONTENT_ENCODING;
use http::response::Parts;
use tidegate_engine::wall_time;
use tidegate_wire::{Api, Event, Framer, Outcome, Signal, StreamInspector, is_event_stream, read_reply};

use crate::body::Encoding;

/// A larger answer is not stored.
pub(super) const MAX_ANSWER_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Partial,
    /// The caller may act on the answer, but more can follow, such as a chat stream's usage.
    Complete,
    /// The stream's last event has arrived.
    Ended,
    Failed,
}

pub(super) struct StreamProgress {
    framer: Framer,
    inspector: StreamInspector,
    progress: Progress,
}

impl StreamProgress {
    pub fn new(api: Api) -> StreamProgress {
        let mut inspector = StreamInspector::new(api);
        // The engine passes `[DONE]` on only if it accepts it.
        inspector.ends_without_reason = true;
        StreamProgress { framer: Framer::default(), inspector, progress: Progress::Partial }
    }

    pub fn push(&mut self, bytes: &[u8]) -> Progress {
        self.framer.push(bytes);
        while matches!(self.progress, Progress::Partial | Progress::Complete)
            && let Some(event) = self.framer.next_event()
        {
            self.progress = match self.inspector.inspect(&Event::parse(&event)) {
                Signal::End => Progress::Ended,
                Signal::Error { .. } | Signal::Garbled => Progress::Failed,
                _ if self.inspector.is_complete() => Progress::Complete,
                _ => Progress::Partial,
            };
        }
        self.progress
    }

    /// Whether the stream is an answer, given that it ends with `last`.
    pub fn ends_as_answer(&mut self, last: &[u8]) -> bool {
        self.push(last);
        // The last event may lack its blank line.
        matches!(self.push(b"\n\n"), Progress::Complete | Progress::Ended)
    }
}

/// Whether a whole body is an answer. The engine passes a compressed body on unread, so it may hold an error. `Err` says
/// why the body cannot be judged.
pub(super) fn is_answer(api: Api, head: &Parts, body: &[u8]) -> Result<bool, &'static str> {
    let unreadable = "an answer's compression cannot be read";
    let encoding = Encoding::from_header(head.headers.get(CONTENT_ENCODING).cloned()).map_err(|_| unreadable)?;
    let decoded = encoding.map(|encoding| encoding.decode(body, MAX_ANSWER_BYTES).ok().flatten().ok_or(unreadable));
    let decoded = decoded.transpose()?;
    let body = decoded.as_deref().unwrap_or(body);
    Ok(match is_event_stream(&head.headers) {
        true => StreamProgress::new(api).ends_as_answer(body),
        false => matches!(read_reply(api, head.status, &head.headers, body, wall_time()), Outcome::Answer { .. }),
    })
}
