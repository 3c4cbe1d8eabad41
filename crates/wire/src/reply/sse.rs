//! Splits a byte stream into server-sent events, keeping every byte.

use std::borrow::Cow;

use bytes::BytesMut;
use http::HeaderMap;
use http::header::CONTENT_TYPE;

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(..17));
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"text/event-stream"))
}

/// Whether a body starts like an event stream, whatever its content type.
pub fn looks_like_events(start: &[u8]) -> bool {
    [&b"data:"[..], b"event:", b":"].iter().any(|field| start.trim_ascii_start().starts_with(field))
}

#[derive(Default)]
pub struct Framer {
    buffer: BytesMut,
    line_start: usize,
    /// The offset up to which the buffer has been searched for a line break.
    searched: usize,
}

impl Framer {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The number of buffered bytes not yet returned as an event.
    pub fn pending(&self) -> usize {
        self.buffer.len()
    }

    /// The next whole event, with the blank line that ends it.
    pub fn next_event(&mut self) -> Option<BytesMut> {
        loop {
            let Some(offset) = memchr::memchr2(b'\n', b'\r', &self.buffer[self.searched..]) else {
                self.searched = self.buffer.len();
                return None;
            };
            let end = self.searched + offset;
            self.searched = end;
            // A CR may be the start of CRLF, so wait for the next byte.
            let is_crlf = self.buffer[end] == b'\r' && *self.buffer.get(end + 1)? == b'\n';
            let (is_blank_line, next) = (end == self.line_start, end + 1 + usize::from(is_crlf));
            if is_blank_line {
                (self.line_start, self.searched) = (0, 0);
                return Some(self.buffer.split_to(next));
            }
            (self.line_start, self.searched) = (next, next);
        }
    }

    /// Returns the bytes still buffered when the stream ends.
    pub fn finish(&mut self) -> BytesMut {
        std::mem::take(self).buffer
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Event<'a> {
    pub name: &'a [u8],
    pub data: Cow<'a, [u8]>,
}

impl<'a> Event<'a> {
    pub fn parse(bytes: &'a [u8]) -> Event<'a> {
        let bytes = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
        // Gemini sends an error in the middle of a stream as bare JSON.
        if bytes.starts_with(b"{") {
            return Event { name: b"", data: Cow::Borrowed(bytes) };
        }
        let (mut event, mut start) = (Event::default(), 0);
        for end in memchr::memchr2_iter(b'\n', b'\r', bytes).chain([bytes.len()]) {
            let line = &bytes[std::mem::replace(&mut start, end + 1)..end];
            if let Some(name) = line.strip_prefix(b"event:") {
                event.name = name.trim_ascii();
            } else if let Some(data) = line.strip_prefix(b"data:") {
                let data = data.strip_prefix(b" ").unwrap_or(data);
                if event.data.is_empty() {
                    event.data = Cow::Borrowed(data);
                } else {
                    event.data.to_mut().extend([b"\n", data].into_iter().flatten());
                }
            }
        }
        event
    }
}
