//! What must hold of every parser for any bytes at all.

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use serde::de::IgnoredAny;
use serde_json::Value;
use tidegate_policy::Time;
use tidegate_wire::*;

const NOW: Time = Time(1_800_000_000.0);
const CALLERS: [Api; 4] = [Api::Chat, Api::Responses, Api::Messages, Api::Generate];
const TARGETS: [Api; 3] = [Api::Chat, Api::Messages, Api::Generate];

/// Reads `input` as a request, a reply, a stream, headers and a path.
pub fn all(input: &[u8]) {
    CALLERS.into_iter().chain([Api::Embeddings]).for_each(|api| request(api, input));
    let events = framing(input);
    for target in TARGETS {
        reply(target, input);
        stream(target, &events);
    }
    headers(input);
}

fn plan(from: Api, to: Api) -> Translation<'static> {
    Translation {
        from,
        to,
        model: "target",
        streamed: false,
        drop_reasoning: true,
        default_max_tokens: 4096,
        max_output: Some(8192),
        official_openai: false,
    }
}

fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(bytes).is_ok()
}

fn assert_scans(api: Api, body: &[u8]) {
    if let Err(error @ (ScanError::Malformed(_) | ScanError::NotAnObject | ScanError::TwoModels)) = scan(api, body) {
        panic!("{error}: {}", String::from_utf8_lossy(body));
    }
}

fn request(api: Api, body: &[u8]) {
    if let Ok(written) = direct::request(&plan(Api::Chat, api), &String::from_utf8_lossy(body), &[]) {
        assert_scans(api, &written.body);
    }
    let scanned = scan(api, body);
    assert_eq!(is_json(body), !matches!(scanned, Err(ScanError::Malformed(_))));
    let Ok(scanned) = scanned else { return };
    let demand = scanned.demand;
    let sizes = [demand.input.total(), demand.characters, demand.output_cap.unwrap_or(0.0), demand.more_choices];
    assert!(sizes.iter().all(|size| size.is_finite() && *size >= 0.0), "{demand:?}");
    assert!(scanned.messages.iter().all(|span| is_json(&body[span.clone()])));

    let edits = Edits { model: Some("other"), include_usage: demand.streamed };
    let edited = edits.apply(&Bytes::copy_from_slice(body), &scanned);
    assert!(is_json(&edited), "{}", String::from_utf8_lossy(&edited));
    // What a provider reads has to be what the key and the budget were checked against.
    if let (Ok(before), Ok(after)) = (serde_json::from_slice::<Value>(body), serde_json::from_slice::<Value>(&edited)) {
        assert_eq!((before["model"].as_str(), after["model"].as_str()), (scanned.model.as_deref(), Some("other")));
        assert_eq!(before["stream"] == true, demand.streamed);
        assert!(!demand.streamed || after["stream_options"]["include_usage"] == true, "{after}");
        let asks_for_usage = before["stream_options"]["include_usage"] == true;
        assert!(!scanned.wants_usage || asks_for_usage);
        let cap = ["max_tokens", "max_completion_tokens", "max_output_tokens"].map(|name| before[name].as_f64());
        let highest = cap.into_iter().flatten().filter(|cap| *cap >= 1.0).reduce(f64::max);
        if let (Api::Chat, Some(highest), Some(scanned)) = (api, highest, demand.output_cap) {
            assert!(scanned >= highest.min(1e9), "a cap of {highest} was taken for {scanned}");
        }
    }

    let history = History::of(api, body, &scanned, NOW);
    let _ = (history.opening(), history.repeated_turns(), prompt_digest(body, NOW), tie_of(api, body));
    if let Some(last) = last_user_text(api, body) {
        assert_eq!(serde_json::from_slice::<String>(&body[last.span]).unwrap(), last.text);
    }
    if let Ok(stripped) = without_reasoning(api, body) {
        assert_scans(api, &stripped);
    }
    for to in TARGETS.into_iter().filter(|to| *to != api) {
        if let Ok(moved) = translate(&plan(api, to), body) {
            assert_scans(to, &moved.body);
        }
    }
}

/// The ways back from `target` to each other dialect.
fn ways_back(target: Api) -> impl Iterator<Item = (Api, ResponseTranslator)> {
    CALLERS.into_iter().filter(move |caller| *caller != target).map(move |caller| {
        let smallest = match caller {
            Api::Responses => r#"{"input":"Hi"}"#,
            Api::Generate => r#"{"contents":[{"parts":[{"text":"Hi"}]}]}"#,
            _ => r#"{"messages":[{"role":"user","content":"Hi"}]}"#,
        };
        (caller, translate(&plan(caller, target), smallest.as_bytes()).unwrap().back)
    })
}

fn assert_sane(fault: &ProviderError) {
    assert!(!fault.status.is_success() && fault.failure.wait.is_none_or(|wait| wait.is_finite() && wait >= 0.0));
    assert!(fault.unwrapped.as_deref().is_none_or(is_json), "{fault:?}");
}

fn reply(target: Api, body: &[u8]) {
    let _ = (answer_digest(body, NOW), ReplySummary::of(body), is_plain_answer(target, body, false));
    let _ = (PassThroughEstimate::of(Product::Images, body), BatchInput::of(body), scan_batch_call(body));
    let _ = is_plain_answer(target, body, true);
    match read_reply(target, StatusCode::OK, &HeaderMap::new(), body, NOW) {
        Outcome::Fault(fault) => assert_sane(&fault),
        Outcome::Empty => {}
        Outcome::Answer { .. } => {
            for (caller, back) in ways_back(target) {
                if let Ok(moved) = back.reply(body, NOW) {
                    let read = read_reply(caller, StatusCode::OK, &HeaderMap::new(), &moved, NOW);
                    assert!(matches!(read, Outcome::Answer { .. }), "{}", String::from_utf8_lossy(&moved));
                }
            }
        }
    }
}

fn frames(bytes: &[u8], piece: usize) -> Vec<BytesMut> {
    let (mut framer, mut events) = (Framer::default(), Vec::new());
    for piece in bytes.chunks(piece) {
        framer.push(piece);
        events.extend(std::iter::from_fn(|| framer.next_event()));
    }
    events.push(framer.finish());
    events
}

fn framing(bytes: &[u8]) -> Vec<BytesMut> {
    let events = frames(bytes, usize::MAX);
    assert_eq!(events.concat(), bytes);
    assert_eq!(frames(bytes, 1 + bytes.len() % 7), events);
    events
}

fn stream(target: Api, events: &[BytesMut]) {
    let (mut watch, mut passed) = (StreamInspector::new(target), Vec::new());
    for event in events.iter().map(|bytes| Event::parse(bytes)) {
        match watch.see(&event) {
            Signal::Garbled | Signal::Error { .. } => return,
            signal => {
                passed.push(event);
                if signal == Signal::End {
                    break;
                }
            }
        }
    }
    if !watch.is_complete() {
        return;
    }
    for (caller, back) in ways_back(target) {
        let (mut restream, mut moved) = (back.stream(NOW), BytesMut::new());
        let translated = passed.iter().try_for_each(|event| restream.event(event, &mut moved));
        if translated.and_then(|()| restream.finish(&mut moved)).is_ok() {
            let mut watch = StreamInspector::new(caller);
            let mut signals = frames(&moved, usize::MAX).into_iter().map(|bytes| watch.see(&Event::parse(&bytes)));
            let is_faulty = signals.any(|signal| matches!(signal, Signal::Garbled | Signal::Error { .. }));
            assert!(!is_faulty && watch.is_complete(), "{}", String::from_utf8_lossy(&moved));
        }
    }
}

/// Lines of `name: value` come first, and the rest is a body.
fn headers(input: &[u8]) {
    let (mut headers, mut rest) = (HeaderMap::new(), input);
    while let Some((line, after)) = rest.iter().position(|byte| *byte == b'\n').map(|end| rest.split_at(end))
        && let Some((name, value)) = line.iter().position(|byte| *byte == b':').map(|end| line.split_at(end))
        && let (Ok(name), Ok(value)) = (HeaderName::from_bytes(name), HeaderValue::from_bytes(value[1..].trim_ascii()))
    {
        headers.append(name, value);
        rest = &after[1..];
    }
    for reading in read_limits(&headers, 0.5, NOW) {
        for range in [reading.remaining].into_iter().chain(reading.reset) {
            assert!(range.low.is_finite() && range.high.is_finite() && range.low <= range.high, "{reading:?}");
        }
    }
    for status in [StatusCode::BAD_REQUEST, StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE] {
        assert_sane(&classify(status, &headers, rest, NOW));
    }
    if let Ok(uri) = Uri::try_from(rest.trim_ascii())
        && let Some(endpoint) = Endpoint::of(&Method::POST, &uri, &headers)
    {
        assert!(endpoint.model_in(&uri).is_none_or(|model| !model.contains("/../")));
    }
}
