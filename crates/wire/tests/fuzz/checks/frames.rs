//! AWS's binary event stream.

use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use tidegate_wire::cloud::{FrameDecoder, FrameEncoder};

use super::*;

pub fn check(input: &[u8], events: &[BytesMut]) {
    decode(input);
    if !looks_like_events(input) {
        return;
    }
    let events: Vec<_> = events.iter().map(|bytes| Event::parse(bytes)).collect();
    events.iter().for_each(check_as_frame);
    for api in [Api::Messages, Api::Converse] {
        check_round_trip(api, input, &events);
    }
}

/// The data of each event, or `None` after an error. Neither depends on how the frames arrive.
fn decode(frames: &[u8]) -> Option<Vec<Vec<u8>>> {
    let [(is_valid, out), from_pieces] = chunkings(frames).map(|mut pieces| {
        let (mut decoder, mut out) = (FrameDecoder::default(), BytesMut::new());
        (checked_ok(pieces.try_for_each(|piece| decoder.push(piece, &mut out))).is_some(), out)
    });
    assert_eq!((is_valid, &out), (from_pieces.0, &from_pieces.1));
    let mut events = split_events([&out[..]]);
    assert_eq!(events.pop().unwrap(), "");
    let data_of = |bytes: &BytesMut| {
        let event = Event::parse(bytes);
        assert_json(&event.data);
        assert!(value_of(&event.data).is_none_or(|data| data["type"].as_str().unwrap().as_bytes() == event.name));
        event.data.into_owned()
    };
    is_valid.then_some(events.iter().map(data_of).collect())
}

/// Puts an event in a frame, because a mutated frame would never get past its checksums.
fn check_as_frame(event: &Event) {
    let name = String::from_utf8_lossy(event.name).into_owned();
    let kind = if name.ends_with("Exception") { "exception" } else { "event" };
    let headers = vec![
        Header::new(":message-type", HeaderValue::String(kind.into())),
        Header::new(format!(":{kind}-type"), HeaderValue::String(name.clone().into())),
    ];
    let mut frame = Vec::new();
    if write_message_to(&Message::new_from_parts(headers, event.data.to_vec()), &mut frame).is_err() {
        return;
    }
    let decoded = decode(&frame);
    // The exception's name decides whether the call is retried, whatever the payload is.
    if kind == "exception" {
        assert_eq!(value_of(&decoded.unwrap()[0]).unwrap()["error"]["type"], name);
    }
}

fn check_round_trip(api: Api, stream: &[u8], events: &[Event]) {
    let [frames, from_pieces] = chunkings(stream).map(|pieces| {
        let mut encoder = FrameEncoder::new(api);
        let mut frames = pieces.map(|piece| checked_ok(encoder.push(piece))).collect::<Option<Vec<_>>>()?;
        frames.push(checked_ok(encoder.finish())?);
        Some(frames.concat())
    });
    assert_eq!(frames, from_pieces);
    let Some(frames) = frames else { return };
    let mut decoded = decode(&frames).unwrap().into_iter().filter_map(|data| value_of(&data));
    let is_word = |kind: &str| kind.len() < 40 && kind.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
    for (name, data) in events.iter().filter_map(|event| Some((event.name, value_of(&event.data)?))) {
        match data["type"].as_str().unwrap_or_default() {
            kind if kind == "error" || name == b"error" => assert!(decoded.any(|event| event["type"] == "error")),
            "" | "ping" | "chunk" => {}
            kind if is_word(kind) && data.get("p").is_none() => assert!(decoded.any(|event| event == data), "{data}"),
            _ => {}
        }
    }
}
