//! Work on input that repeats one part many times must grow no faster than the input.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use http::{HeaderMap, Request};
use tidegate_wire::cloud::{CloudRequest, FrameDecoder, FrameEncoder, bedrock};
use tidegate_wire::responses_socket::{ClientEvent, History, ResponseEvents};
use tidegate_wire::*;

const FEW: usize = 500;
const FACTOR: usize = 16;

/// Repeats each part of `template` that is between `<` and `>`. In a part, `#` counts up and `~` counts down.
fn expand(template: &str, count: usize) -> String {
    let repeat = |part: &str| -> String {
        let numbered =
            |index: usize| part.replace('#', &index.to_string()).replace('~', &(count - 1 - index).to_string());
        (0..count).map(numbered).collect()
    };
    template
        .split(['<', '>'])
        .enumerate()
        .map(|(at, part)| if at % 2 == 1 { repeat(part) } else { part.into() })
        .collect()
}

/// Compares one large input with as many small ones as have the same size. Quadratic work takes `FACTOR` times as long.
#[track_caller]
fn assert_linear(template: &str, work: impl Fn(&[u8])) {
    let (small, large) = (expand(template, FEW), expand(template, FEW * FACTOR));
    let time = |input: &str, times| -> Duration {
        let start = Instant::now();
        (0..times).for_each(|_| work(input.as_bytes()));
        start.elapsed()
    };
    // A busy machine can slow any one attempt.
    assert!((0..5).any(|_| time(&large, 1) < 3 * time(&small, FACTOR)), "{template}");
}

#[test]
fn adapting_repeated_keys_is_linear() {
    for template in [
        r#"{<"max_completion_tokens":1,>"messages":[]}"#,
        r#"{"messages":[{<"tool_call_id":"a",><"tool_call_ie":0,>"role":"tool"}]}"#,
        r#"{"messages":[{"tool_calls":[{<"id":"a",>"id":"<a>"}]}]}"#,
    ] {
        assert_linear(template, |body| {
            adapt(Api::Chat, body, TargetRules::of("mistral", "m"), None, &mut Vec::new()).unwrap().unwrap();
        });
    }
}

fn repairs_after(request: &[u8], headers: &HeaderMap, error: &[u8]) -> Repairs {
    let (api, rules) = (Api::Messages, TargetRules::default());
    let (is_not_found, was_translated, is_as_intended) = (false, false, false);
    let rejection = Rejection { api, request, headers, error, is_not_found, rules, was_translated, is_as_intended };
    Repairs::default().after(&rejection).unwrap()
}

#[test]
fn omitting_many_options_is_linear() {
    assert_linear(r#"{<"thinking#":1,"seed":1,>"messages":[]}"#, |body| {
        let repairs = repairs_after(body, &HeaderMap::new(), b"thinking and seed are not supported");
        assert_eq!(repairs.omit_options(body, &mut Vec::new()).unwrap(), r#"{"messages":[]}"#);
    });
}

#[test]
fn many_beta_flags_are_linear() {
    // A cloud's request lists its flags in the body, where no limit on headers applies.
    assert_linear(r#"{"anthropic_version":"v","anthropic_beta":[<"b#",>"a"],"messages":[]}"#, |body| {
        let mut head = Request::post("/model/m/invoke").body(()).unwrap().into_parts().0;
        let request = CloudRequest::take(&mut head).unwrap();
        // The second time, the header has the flags too.
        for _ in 0..2 {
            request.rewrite(&mut head, body).unwrap();
        }
        bedrock::request(Operation::Governed(Api::Messages), "m", &mut head.headers.clone(), body).unwrap();
        let repairs = repairs_after(body, &head.headers, b"invalid beta flag");
        adapt_betas(&mut head.headers, true, &repairs.omitted_betas, &mut Vec::new());
    });
}

#[test]
fn many_tiny_frames_are_linear() {
    assert_linear("<data: {\"type\":\"a\"}\n\n>", |events| {
        let frames = FrameEncoder::new(Api::Messages).push(events).unwrap();
        FrameDecoder::default().push(&frames, &mut BytesMut::new()).unwrap();
    });
}

#[test]
fn output_items_in_any_order_are_linear() {
    let Ok(ClientEvent::Create(create)) = ClientEvent::parse(&r#"{"type":"response.create"}"#.into()) else { panic!() };
    assert_linear("<data: {\"type\":\"response.output_item.done\",\"output_index\":~,\"item\":~}\n\n>", |events| {
        let mut response = ResponseEvents::new(&create);
        response.push(events);
        response.interrupt();
        assert!(response.history_after(&History::default()).unwrap().items.starts_with(b"0,1,2,"));
    });
}

#[test]
fn scanning_repeated_fields_is_linear() {
    assert_linear(r#"{"messages":[<{"content":"a#a"},>{}],<"tools":[],"system":[],>"n":1}"#, |body| {
        scan_with_cache(Api::Messages, body, &ScanCache::default(), 1).unwrap();
    });
}
