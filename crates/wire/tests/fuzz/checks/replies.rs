//! Inspecting and translating a reply, whole or streamed.

use http::StatusCode;

use super::*;

pub fn check(body: &[u8], events: &[BytesMut]) {
    let _ = (answer_digest(body, NOW), ReplySummary::of(body));
    for target in TARGETS.into_iter().chain([Api::Interactions]) {
        check_reply(target, body);
        check_stream(target, events);
    }
    if looks_like_events(body) {
        TARGETS.into_iter().for_each(|target| check_library_stream(target, body));
    }
}

/// A response translator from `target` to each other dialect.
fn translators_from(target: Api) -> impl Iterator<Item = (Api, ResponseTranslator)> {
    TARGETS.into_iter().chain([Api::Interactions]).filter(move |caller| *caller != target).map(move |caller| {
        let smallest = match caller {
            Api::Responses | Api::Interactions => r#"{"input":"Hi"}"#,
            Api::Generate => r#"{"contents":[{"parts":[{"text":"Hi"}]}]}"#,
            Api::Converse => r#"{"messages":[{"role":"user","content":[{"text":"Hi"}]}]}"#,
            _ => r#"{"messages":[{"role":"user","content":"Hi"}]}"#,
        };
        (caller, translate(&plan(caller, target), smallest.as_bytes(), &Carried::new(), 0).unwrap().translator)
    })
}

fn check_reply(target: Api, body: &[u8]) {
    let _ = [false, true].map(|streamed| is_plain_answer(target, body, streamed));
    match read_reply(target, StatusCode::OK, &HeaderMap::new(), body, NOW) {
        Outcome::Error(error) => assert_sane(&error),
        Outcome::Empty => {}
        Outcome::Answer { .. } if !target.can_be_target() => {}
        Outcome::Answer { .. } => {
            for (caller, translator) in translators_from(target) {
                if let Some((output, _)) = checked_ok(translator.reply(body, NOW)) {
                    let read = read_reply(caller, StatusCode::OK, &HeaderMap::new(), &output, NOW);
                    assert!(matches!(read, Outcome::Answer { .. }), "{}", String::from_utf8_lossy(&output));
                }
            }
        }
    }
}

fn check_stream(target: Api, events: &[BytesMut]) {
    let (mut inspector, mut forwarded) = (StreamInspector::new(target), Vec::new());
    for event in events.iter().map(|bytes| Event::parse(bytes)) {
        match inspector.inspect(&event) {
            Signal::Garbled | Signal::Error { .. } => return,
            signal => {
                forwarded.push(event);
                if signal == Signal::End {
                    break;
                }
            }
        }
    }
    if !inspector.is_complete() || !target.can_be_target() {
        return;
    }
    for (caller, translator) in translators_from(target) {
        let (mut stream_translator, mut output) = (translator.stream(NOW), BytesMut::new());
        let translated = forwarded.iter().try_for_each(|event| stream_translator.event(event, &mut output));
        if checked_ok(translated.and_then(|()| stream_translator.finish(&mut output))).is_some() {
            let mut inspector = StreamInspector::new(caller);
            let mut signals =
                split_events([&output[..]]).into_iter().map(|bytes| inspector.inspect(&Event::parse(&bytes)));
            let is_faulty = signals.any(|signal| matches!(signal, Signal::Garbled | Signal::Error { .. }));
            assert!(!is_faulty && inspector.is_complete(), "{}", String::from_utf8_lossy(&output));
        }
    }
}

/// The libraries' answer does not depend on how the stream arrives, and its text is the pieces that were handed out.
fn check_library_stream(target: Api, stream: &[u8]) {
    let request = direct::request(&plan(Api::Chat, target), r#"[{"role":"user","content":"Hi"}]"#, &[]).unwrap();
    let [whole, from_pieces] = chunkings(stream).map(|mut pieces| {
        let (mut parser, mut texts) = (direct::ReplyParser::new(request.translator.clone(), NOW), Vec::new());
        let result = pieces.try_for_each(|piece| parser.push(piece, &mut texts)).and_then(|()| parser.end(&mut texts));
        let reply = parser.reply();
        assert_eq!(texts.concat(), reply.text);
        assert_json(reply.message.as_str().as_bytes());
        (result, reply.message.as_str().to_owned())
    });
    assert_eq!(whole, from_pieces);
}
