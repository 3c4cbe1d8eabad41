//! Limit headers, whole replies, usage and stream framing.

use http::{HeaderMap, HeaderName, StatusCode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use tidegate_policy::{Class, CounterReading, Period, Range, Resource, Tier, Time, Usage};
use tidegate_wire::{Api, Event, Framer, Outcome, Signal, StreamInspector, read_limits, read_reply};

const NOW: Time = Time(1_800_000_000.0);

fn limits(headers: &[(&'static str, &str)]) -> Vec<CounterReading> {
    let headers: HeaderMap =
        headers.iter().map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap())).collect();
    read_limits(&headers, 0.0, NOW)
}

#[test]
fn each_vendors_limit_headers_are_read() {
    let [openai] = limits(&[
        ("x-ratelimit-limit-tokens", "30000"),
        ("x-ratelimit-remaining-tokens", "1200"),
        ("x-ratelimit-reset-tokens", "1m26.5s"),
    ])[..] else {
        panic!()
    };
    assert_eq!((openai.resource, openai.limit, openai.remaining.low), (Resource::Tokens, Some(30_000.0), 1200.0));
    assert!((openai.reset.unwrap().low - 86.5).abs() < 0.01);

    let [anthropic] = limits(&[
        ("date", "Fri, 15 Jan 2027 01:00:00 GMT"),
        ("anthropic-ratelimit-output-tokens-remaining", "7000"),
        ("anthropic-ratelimit-output-tokens-reset", "2027-01-15T01:00:10Z"),
        ("anthropic-ratelimit-unified-status", "allowed"),
    ])[..] else {
        panic!()
    };
    assert_eq!(
        (anthropic.resource, anthropic.remaining),
        (Resource::OutputTokens, Range { low: 6500.0, high: 7500.0 })
    );
    assert_eq!(anthropic.reset, Some(Range { low: 8.0, high: 11.0 }));

    let named = limits(&[
        ("x-ratelimit-remaining-req-minute", "5"),
        ("x-ratelimit-remaining-requests-day", "9"),
        ("x-ratelimit-tokens-query-cost", "3"),
    ]);
    assert_eq!(
        named.iter().map(|reading| reading.period).collect::<Vec<_>>(),
        [Some(Period::Minute), Some(Period::Day)]
    );
}

#[test]
fn unknown_and_out_of_range_counts_are_ignored() {
    for left in ["-1", "NaN", "inf", "1e300", "many", ""] {
        assert_eq!(limits(&[("x-ratelimit-limit-tokens", "100"), ("x-ratelimit-remaining-tokens", left)]), []);
    }
    assert_eq!(limits(&[("x-ratelimit-limit-tokens", "0"), ("x-ratelimit-remaining-tokens", "0")]), []);
}

#[test]
fn usage_is_fully_counted_in_every_dialect() {
    let all = Usage { input: 100, cache_read: 60, output: 30, ..Usage::default() };
    for (api, body) in [
        (
            Api::Chat,
            json!({"choices": [{}], "usage": {"prompt_tokens": 100, "completion_tokens": 30, "prompt_tokens_details": {"cached_tokens": 60}}}),
        ),
        (
            Api::Chat,
            json!({"choices": [{}], "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 130, "prompt_tokens_details": {"cached_tokens": 60}}}),
        ),
        (
            Api::Responses,
            json!({"output": [], "error": null, "usage": {"input_tokens": 100, "output_tokens": 30, "input_tokens_details": {"cached_tokens": 60}}}),
        ),
        (
            Api::Messages,
            json!({"content": [], "usage": {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 30}}),
        ),
        (
            Api::Generate,
            json!([{"candidates": [{}]}, {"usageMetadata": {"promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 10, "thoughtsTokenCount": 20}}]),
        ),
    ] {
        let outcome = read_reply(api, StatusCode::OK, &HeaderMap::new(), body.to_string().as_bytes(), NOW);
        assert_eq!(usage_of(outcome), Some(all), "{body}");
    }
}

fn outcome(api: Api, body: &serde_json::Value) -> Outcome {
    read_reply(api, StatusCode::OK, &HeaderMap::new(), body.to_string().as_bytes(), NOW)
}

fn finished(reason: &str, content: Option<&str>) -> serde_json::Value {
    json!({"message": {"role": "assistant", "content": content}, "finish_reason": reason})
}

#[test]
fn a_200_in_which_the_model_failed_is_not_an_answer() {
    let thought = json!({"parts": [{"text": "Hm.", "thought": true}, {"text": ""}]});
    for (api, body) in [
        (Api::Chat, json!({"choices": [finished("error", None)], "usage": {"prompt_tokens": 9}})),
        (Api::Chat, json!({"choices": [finished("error", Some("The first"))]})),
        (Api::Chat, json!({"choices": [finished("insufficient_system_resource", Some(""))]})),
        (Api::Chat, json!({"choices": [finished("abort", None)], "citations": ["a"]})),
        (Api::Completions, json!({"choices": [{"text": "", "finish_reason": "ERROR"}]})),
        (Api::Messages, json!({"content": [], "stop_reason": "error"})),
        (Api::Responses, json!({"output": [], "status": "error"})),
        (Api::Generate, json!({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]})),
        (Api::Generate, json!({"candidates": [{"finishReason": "OTHER", "content": thought}]})),
        (Api::Generate, json!({"usageMetadata": {"promptTokenCount": 9}, "modelVersion": "m", "responseId": "r"})),
        (Api::Chat, json!({"id": "c", "object": "chat.completion", "created": 1, "choices": null})),
        (Api::Chat, json!({"choices": [], "prompt_annotations": [{}]})),
        (Api::Chat, json!({})),
    ] {
        assert_eq!(outcome(api, &body), Outcome::Empty, "{body}");
    }
}

#[test]
fn an_error_in_a_200_is_found_in_any_envelope() {
    for (body, class) in [
        (
            json!({"choices": null, "base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}),
            Class::QuotaExhausted,
        ),
        (json!({"code": 1113, "msg": "余额不足", "success": false, "trace": "a1"}), Class::QuotaExhausted),
        (json!({"code": 401, "message": "No.", "data": {"hint": "sign in"}}), Class::Auth),
        (json!({"object": "error", "message": "The prompt is too long."}), Class::ContextLength),
        (json!({"choices": "none", "error": {"code": 503}}), Class::Overloaded),
    ] {
        let Outcome::Error(error) = outcome(Api::Chat, &body) else { panic!("{body}") };
        assert_eq!(error.failure.class, class, "{body}");
    }
}

#[test]
fn a_filtered_refused_or_unfamiliar_answer_is_an_answer() {
    for (api, body) in [
        (Api::Chat, json!({"choices": [finished("content_filter", None)]})),
        (Api::Chat, json!({"choices": [finished("length", None)]})),
        (Api::Chat, json!({"choices": [finished("a_new_reason", None)]})),
        (Api::Chat, json!({"choices": [finished("error", None), finished("stop", Some("Yes"))]})),
        (Api::Chat, json!({"choices": [finished("stop", Some("Yes"))], "error": {"code": 0, "message": ""}})),
        (Api::Chat, json!({"choices": ["Yes"]})),
        (Api::Chat, json!({"message": {"role": "assistant", "content": "Insufficient balance"}, "done": true})),
        (Api::Chat, json!({"code": 0, "msg": "ok", "result": "Yes"})),
        (Api::Completions, json!([{"generated_text": "Yes"}])),
        (Api::Messages, json!({"content": [], "stop_reason": "refusal"})),
        (Api::Messages, json!({"content": null, "stop_reason": "refusal"})),
        (Api::Messages, json!({"content": [], "stop_reason": "server_timeout"})),
        (Api::Responses, json!({"output": [], "status": "incomplete"})),
        (Api::Responses, json!({"status": "queued"})),
        (Api::Generate, json!({"candidates": [{"finishReason": "SAFETY"}]})),
        (Api::Generate, json!({"candidates": [{"finishReason": "OTHER", "content": {"parts": [{"text": "Yes"}]}}]})),
        (Api::Embeddings, json!({"vectors": [[0.5]]})),
    ] {
        assert!(matches!(outcome(api, &body), Outcome::Answer { .. }), "{body}");
    }
    let unfamiliar = json!({"result": "Yes", "usage": {"prompt_tokens": 9, "completion_tokens": 1}});
    let usage = Some(Usage { input: 9, output: 1, ..Usage::default() });
    assert_eq!(usage_of(outcome(Api::Chat, &unfamiliar)), usage);
}

fn inspect(inspector: &mut StreamInspector, data: serde_json::Value) -> Signal {
    inspector.inspect(&Event::parse(format!("data: {data}\n\n").as_bytes()))
}

#[test]
fn cumulative_usage_is_counted_once_and_only_for_a_complete_stream() {
    let mut inspector = StreamInspector::new(Api::Messages);
    inspect(
        &mut inspector,
        json!({"type": "message_start", "message": {"usage": {"input_tokens": 9, "cache_read_input_tokens": 90, "output_tokens": 1}}}),
    );
    inspect(&mut inspector, json!({"type": "message_delta", "usage": {"output_tokens": 5}}));
    inspect(&mut inspector, json!({"type": "message_delta", "usage": {"input_tokens": 10, "output_tokens": 8}}));
    assert_eq!(inspector.usage(), None);
    inspect(&mut inspector, json!({"type": "message_stop"}));
    assert_eq!(inspector.usage(), Some(Usage { input: 100, cache_read: 90, output: 8, ..Usage::default() }));
}

#[test]
fn billing_details_are_read_from_a_stream() {
    let billed = |api, chunks: &[serde_json::Value]| {
        let mut inspector = StreamInspector::new(api);
        for chunk in chunks {
            inspect(&mut inspector, chunk.clone());
        }
        inspector.usage().map(|usage| (usage.tier, usage.long_cache_write))
    };
    let chat = json!({"choices": [{"finish_reason": "stop"}], "service_tier": "flex", "usage": {"prompt_tokens": 9}});
    assert_eq!(billed(Api::Chat, &[chat]), Some((Tier::Flex, 0)));
    let response = json!({"service_tier": "priority", "usage": {"input_tokens": 9}});
    assert_eq!(
        billed(Api::Responses, &[json!({"type": "response.completed", "response": response})]),
        Some((Tier::Priority, 0))
    );
    let usage = json!({"promptTokenCount": 9, "serviceTier": "priority"});
    assert_eq!(
        billed(Api::Generate, &[json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage})]),
        Some((Tier::Priority, 0))
    );
    let usage = json!({"input_tokens": 9, "speed": "fast", "cache_creation_input_tokens": 90, "cache_creation": {"ephemeral_1h_input_tokens": 70}});
    let messages = [
        json!({"type": "message_start", "message": {"usage": usage}}),
        json!({"type": "message_delta", "usage": {"input_tokens": 9, "cache_creation_input_tokens": 90, "output_tokens": 5}}),
        json!({"type": "message_stop"}),
    ];
    assert_eq!(billed(Api::Messages, &messages), Some((Tier::Priority, 70)));
}

#[test]
fn a_stream_is_complete_only_when_every_choice_has_finished() {
    let mut inspector = StreamInspector::new(Api::Chat);
    let text = "{\"error\": \"only quoted\"}";
    assert_eq!(
        inspect(&mut inspector, json!({"choices": [{"index": 1, "delta": {"content": text}}], "error": null})),
        Signal::Content
    );
    inspect(&mut inspector, json!({"choices": [{"index": 0, "finish_reason": "content_filter"}]}));
    assert!(!inspector.is_complete());
    inspect(&mut inspector, json!({"choices": [{"index": 1, "finish_reason": "a_new_reason"}]}));
    assert!(inspector.is_complete());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn framing_keeps_every_byte_and_ignores_how_they_arrive(text in "(data: é|\r|\n|\r\n|:|x){0,40}", size in 1..9_usize) {
        let frame = |size: usize| {
            let (mut framer, mut events) = (Framer::default(), Vec::new());
            for chunk in text.as_bytes().chunks(size) {
                framer.push(chunk);
                events.extend(std::iter::from_fn(|| framer.next_event()));
            }
            events.push(framer.finish());
            events
        };
        prop_assert_eq!(frame(size), frame(usize::MAX));
        prop_assert_eq!(frame(size).concat(), text.as_bytes());
    }
}

fn usage_of(outcome: Outcome) -> Option<Usage> {
    let Outcome::Answer { seen, blocked: false } = outcome else { panic!("{outcome:?}") };
    seen.usage()
}
