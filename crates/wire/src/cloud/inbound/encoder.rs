//! Turns server-sent events into AWS's binary event stream.

use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::{Bytes, BytesMut};

use super::error::stream_exception;
use crate::cloud::body::{parse, write};
use crate::json::{Result, TranslateError};
use crate::{Api, Event, Framer};

pub struct FrameEncoder {
    api: Api,
    events: Framer,
}

impl FrameEncoder {
    pub const CONTENT_TYPE: &str = "application/vnd.amazon.eventstream";

    pub fn new(api: Api) -> FrameEncoder {
        FrameEncoder { api, events: Framer::default() }
    }

    /// Returns a frame for each event that `bytes` completes.
    pub fn push(&mut self, bytes: &[u8]) -> Result<Bytes> {
        self.events.push(bytes);
        let mut out = BytesMut::new();
        while let Some(event) = self.events.next_event() {
            self.encode(&event, &mut out)?;
        }
        Ok(out.freeze())
    }

    /// Returns a frame for a last event that has no blank line after it.
    pub fn finish(&mut self) -> Result<Bytes> {
        let (rest, mut out) = (self.events.finish(), BytesMut::new());
        if !rest.trim_ascii().is_empty() {
            self.encode(&rest, &mut out)?;
        }
        Ok(out.freeze())
    }

    fn encode(&self, event: &[u8], out: &mut BytesMut) -> Result<()> {
        let event = Event::parse(event);
        let mut fields = parse(&event.data).unwrap_or_default();
        let kind = fields.str_or_empty("type");
        if event.name == b"error" || kind == "error" {
            let error = fields.take_object("error").unwrap_or_default();
            let payload = object! {"message": error.str_or_empty("message")};
            return frame("exception", stream_exception(&error.str_or_empty("type")).into(), payload.into(), out);
        }
        let (kind, payload) = match kind.as_str() {
            // The format has no keep-alive, but AWS's and Anthropic's SDKs skip an event of a type they do not know.
            "" | "ping" => ("keepAlive".into(), object! {}.into()),
            _ if self.api == Api::Converse => {
                fields.skip(&["type"]);
                (kind, write(object! {}, &fields))
            }
            _ => ("chunk".into(), object! {"bytes": STANDARD.encode(&event.data)}.into()),
        };
        frame("event", kind, payload, out)
    }
}

fn frame(message_type: &'static str, kind: String, payload: Bytes, out: &mut BytesMut) -> Result<()> {
    let headers = vec![
        Header::new(format!(":{message_type}-type"), HeaderValue::String(kind.into())),
        Header::new(":content-type", HeaderValue::String("application/json".into())),
        Header::new(":message-type", HeaderValue::String(message_type.into())),
    ];
    write_message_to(&Message::new_from_parts(headers, payload), out)
        .map_err(|error| TranslateError(format!("an event does not fit in a frame: {error}")))
}
