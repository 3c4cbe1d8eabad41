//! Turns AWS's binary event stream into server-sent events.

use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::BytesMut;
use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::body::parse;
use crate::json::{Json, Node, Result, TranslateError, is_identifier, refuse};

pub fn is_frame_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/vnd.amazon.eventstream"))
}

pub struct FrameDecoder {
    frames: MessageFrameDecoder,
    buffer: BytesMut,
}

impl Default for FrameDecoder {
    fn default() -> FrameDecoder {
        FrameDecoder { frames: MessageFrameDecoder::new_with_size_limits(), buffer: BytesMut::new() }
    }
}

impl FrameDecoder {
    /// Writes an event to `out` for each frame that `bytes` completes. After an error, `out` has the earlier frames.
    pub fn push(&mut self, bytes: &[u8], out: &mut BytesMut) -> Result<()> {
        self.buffer.extend_from_slice(bytes);
        let corrupt = |error| TranslateError(format!("a frame is corrupt: {error}"));
        while let DecodedFrame::Complete(frame) = self.frames.decode_frame(&mut self.buffer).map_err(corrupt)? {
            let header = |name: &str| {
                let header = frame.headers().iter().find(|header| header.name().as_str() == name)?;
                header.value().as_string().ok().map(|value| value.as_str())
            };
            match (header(":message-type"), header(":event-type")) {
                (Some("event"), Some("chunk")) => write_chunk(frame.payload(), out)?,
                (Some("event"), Some(kind)) if is_identifier(kind) => write_event(kind, frame.payload(), out)?,
                (Some("event"), _) => {}
                _ => {
                    let payload = parse(frame.payload()).unwrap_or_default();
                    let in_payload = payload.get("message").or(payload.get("Message")).and_then(|it| it.text().ok());
                    let error = object! {
                        "type": header(":exception-type").or(header(":error-code")),
                        "message": in_payload.as_deref().or(header(":error-message")).unwrap_or_default(),
                    };
                    object! {"type": "error", "error": error}.write_event(Some("error"), out);
                }
            }
        }
        Ok(())
    }
}

/// A chunk holds one of the model's own events, in base64.
fn write_chunk(payload: &[u8], out: &mut BytesMut) -> Result<()> {
    let Ok(decoded) = STANDARD.decode(parse(payload)?.str_or_empty("bytes")) else {
        return refuse("a chunk is not base64");
    };
    let event = Node::parse(&decoded)?;
    let kind = event.fields()?.str_or_empty("type");
    if is_identifier(&kind) {
        Json::of(event).write_event(Some(&kind), out);
    }
    Ok(())
}

fn write_event(kind: &str, payload: &[u8], out: &mut BytesMut) -> Result<()> {
    let mut fields = parse(payload)?;
    // Bedrock pads each event with `p`, to hide its length. The frame's header gives the type.
    fields.skip(&["p", "type"]);
    fields
        .0
        .iter()
        .fold(object! {"type": kind}, |event, (name, value)| event.with(name, value))
        .write_event(Some(kind), out);
    Ok(())
}
