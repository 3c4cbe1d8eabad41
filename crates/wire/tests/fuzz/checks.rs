//! Invariants that every parser must satisfy for arbitrary input.

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use serde::de::IgnoredAny;
use serde_json::Value;
use tidegate_policy::Time;
use tidegate_wire::*;

const NOW: Time = Time(1_800_000_000.0);
const APIS: [Api; 4] = [Api::Chat, Api::Responses, Api::Messages, Api::Generate];

/// Reads `input` as a request, a reply, a stream, headers and a path.
pub fn all(input: &[u8]) {
    APIS.into_iter().chain([Api::Interactions, Api::Embeddings]).for_each(|api| check_request(api, input));
    let events = check_framing(input);
    for target in APIS {
        check_reply(target, input);
        check_stream(target, &events);
    }
    let _ = [false, true].map(|streamed| is_plain_answer(Api::Interactions, input, streamed));
    check_headers(input);
}

fn plan(from: Api, to: Api) -> Translation<'static> {
    Translation {
        from,
        to,
        model: "target",
        streamed: false,
        strict: false,
        drop_reasoning: true,
        default_max_tokens: 4096,
        max_output: Some(8192),
        rules: Default::default(),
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

fn check_request(api: Api, body: &[u8]) {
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

    let edits = Edits { model: Some("other"), include_usage: demand.streamed, flex: None };
    let edited = edits.apply(&Bytes::copy_from_slice(body), &scanned);
    assert!(is_json(&edited), "{}", String::from_utf8_lossy(&edited));
    // The provider must read the same values that the Tidegate key and the budget were checked against.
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
    let _ = (history.opening(), history.repeated_turns(), prompt_digest(body, NOW), binding_of(api, body));
    if let Some(last) = last_user_text(api, body) {
        assert_eq!(serde_json::from_slice::<String>(&body[last.span]).unwrap(), last.text);
    }
    if let Ok(stripped) = without_reasoning(api, body, usize::MAX) {
        assert_scans(api, &stripped);
    }
    if let Ok(Some(adapted)) = adapt(api, body, TargetRules::of("mistral", "m"), Some(9), &mut Vec::new()) {
        assert!(is_json(&adapted));
    }
    for to in APIS {
        if let Ok(output) = translate(&plan(api, to), body, &Carried::new(), 0) {
            assert_scans(to, &output.body);
        }
    }
}

/// A response translator from `target` to each other dialect.
fn translators_from(target: Api) -> impl Iterator<Item = (Api, ResponseTranslator)> {
    APIS.into_iter().chain([Api::Interactions]).filter(move |caller| *caller != target).map(move |caller| {
        let smallest = match caller {
            Api::Responses | Api::Interactions => r#"{"input":"Hi"}"#,
            Api::Generate => r#"{"contents":[{"parts":[{"text":"Hi"}]}]}"#,
            _ => r#"{"messages":[{"role":"user","content":"Hi"}]}"#,
        };
        (caller, translate(&plan(caller, target), smallest.as_bytes(), &Carried::new(), 0).unwrap().translator)
    })
}

fn assert_sane(error: &ProviderError) {
    assert!(!error.status.is_success() && error.failure.wait.is_none_or(|wait| wait.is_finite() && wait >= 0.0));
    assert!(error.unwrapped.as_deref().is_none_or(is_json), "{error:?}");
}

fn check_reply(target: Api, body: &[u8]) {
    let _ = (answer_digest(body, NOW), ReplySummary::of(body), is_plain_answer(target, body, false));
    let _ = (PassThroughEstimate::of(Product::Images, body), BatchInput::of(body), scan_batch_call(body));
    let _ = is_plain_answer(target, body, true);
    match read_reply(target, StatusCode::OK, &HeaderMap::new(), body, NOW) {
        Outcome::Error(error) => assert_sane(&error),
        Outcome::Empty => {}
        Outcome::Answer { .. } => {
            for (caller, translator) in translators_from(target) {
                if let Ok((output, _)) = translator.reply(body, NOW) {
                    let read = read_reply(caller, StatusCode::OK, &HeaderMap::new(), &output, NOW);
                    assert!(matches!(read, Outcome::Answer { .. }), "{}", String::from_utf8_lossy(&output));
                }
            }
        }
    }
}

fn split_events(bytes: &[u8], piece: usize) -> Vec<BytesMut> {
    let (mut framer, mut events) = (Framer::default(), Vec::new());
    for piece in bytes.chunks(piece) {
        framer.push(piece);
        events.extend(std::iter::from_fn(|| framer.next_event()));
    }
    events.push(framer.finish());
    events
}

fn check_framing(bytes: &[u8]) -> Vec<BytesMut> {
    let events = split_events(bytes, usize::MAX);
    assert_eq!(events.concat(), bytes);
    assert_eq!(split_events(bytes, 1 + bytes.len() % 7), events);
    events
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
    if !inspector.is_complete() {
        return;
    }
    for (caller, translator) in translators_from(target) {
        let (mut stream_translator, mut output) = (translator.stream(NOW), BytesMut::new());
        let translated = forwarded.iter().try_for_each(|event| stream_translator.event(event, &mut output));
        if translated.and_then(|()| stream_translator.finish(&mut output)).is_ok() {
            let mut inspector = StreamInspector::new(caller);
            let mut signals =
                split_events(&output, usize::MAX).into_iter().map(|bytes| inspector.inspect(&Event::parse(&bytes)));
            let is_faulty = signals.any(|signal| matches!(signal, Signal::Garbled | Signal::Error { .. }));
            assert!(!is_faulty && inspector.is_complete(), "{}", String::from_utf8_lossy(&output));
        }
    }
}

/// Lines of `name: value` come first, and the rest is a body.
fn check_headers(input: &[u8]) {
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
