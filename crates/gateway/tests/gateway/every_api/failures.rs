//! Error classification, retries, breakers and fallbacks.

use std::sync::Arc;

use http::Uri;
use tidegate_sim::{Api, Provider, Spec};

use super::{ApiVariant, PROVIDERS, text_variants, variants};
use crate::harness::{KEY, Pipes, Rig, settings};
use crate::mock::{Mock, Script, pause};

#[tokio::test(start_paused = true)]
async fn temporary_failures_are_retried_transparently() {
    for variant in variants() {
        for failure in [
            Script::status(429, ""),
            Script::throttle("-1"),
            Script::throttle("1e999"),
            Script::status(529, ""),
            Script::status(502, "<html>Bad gateway</html>"),
            Script::status(200, ""),
            Script::status(200, "{}"),
            Script::error(200, "server_error"),
            Script::hang_up(),
        ] {
            let clean = variant.ask("hi").to(&Mock::playing([variant.answer(0.0)]).behind(PROVIDERS).await).await;
            let mock = Mock::playing([failure, variant.answer(0.0)]);
            let got = variant.ask("hi").to(&mock.behind(PROVIDERS).await).await;
            assert_eq!((got.status, got.header("x-tidegate-attempts"), &got.body), (200, "2", &clean.body));
            assert_eq!(mock.seen()[0].body, mock.seen()[1].body);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn permanent_failures_are_sent_once_and_the_sdk_is_told_not_to_retry() {
    for variant in variants() {
        for (status, code, class) in [
            (400, "context_length_exceeded", "context_length"),
            (401, "invalid_api_key", "auth"),
            (404, "model_not_found", "not_found"),
            (429, "insufficient_quota", "quota_exhausted"),
        ] {
            let mock = Mock::playing([Script::error(status, code)]);
            let got = variant.ask("hi").to(&mock.behind(PROVIDERS).await).await;
            assert_eq!((got.verdict(), mock.seen().len()), ((status, class, "false"), 1));
            assert_eq!(got.json()["error"]["code"], code);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_of_days_is_returned_at_once() {
    for variant in variants() {
        let mock = Mock::playing([Script::throttle("259200")]);
        let got = variant.ask("hi").to(&mock.behind(PROVIDERS).await).await;
        assert_eq!((got.status, got.header("retry-after"), got.took, mock.seen().len()), (429, "259200", 0.0, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_primary_that_is_down_is_skipped_until_it_recovers() {
    for variant in variants() {
        let mock = Mock::new(move |_, seen| match seen.host == "first" && seen.at < 15.0 {
            true => Script::error(503, ""),
            false => variant.answer(0.0),
        });
        let (first, second) = (variant.provider(), format!("{}2", variant.provider()));
        let rig = mock.behind(&ApiVariant::route(&[first, &second])).await;
        for call in 0..5 {
            variant.ask_model("smart", &format!("opener {call}")).to(&rig).await;
        }
        let mut replies = Vec::new();
        for (call, rest) in [0.0, 0.0, 20.0, 0.0].into_iter().enumerate() {
            replies.push(variant.ask_model("smart", &call.to_string()).to(&rig).await);
            pause(rest).await;
        }
        let served: Vec<_> =
            replies.iter().map(|got| got.header("x-tidegate-served-by").trim_end_matches("/m")).collect();
        assert_eq!(served, [&second, &second, &second, first]);
        assert_eq!((replies[2].took, replies[2].header("x-tidegate-attempts")), (0.0, "1"));
        let with_callers_key = mock.seen().into_iter().filter(|seen| format!("{seen:?}").contains("sk-callers-own"));
        assert!(with_callers_key.map(|seen| seen.host).all(|host| host == "first"));
    }
}

#[tokio::test(start_paused = true)]
async fn every_vendor_can_be_the_fallback_for_every_api() {
    for variant in text_variants() {
        for other in ["openai2", "anthropic2", "gemini2"] {
            let provider = Provider::new(Spec::DEFAULT);
            let dial = Pipes(move |origin: &Uri, far| {
                (origin.host() == Some("second")).then(|| provider.accept(far)).ok_or("refused")
            });
            let rig = Rig::new(settings(&ApiVariant::route(&[variant.provider(), other])), Arc::new(dial)).await;
            let got = variant.ask_model("smart", "hi").to(&rig).await;
            assert_eq!(got.header("x-tidegate-served-by"), format!("{other}/m"), "{got:?}");
            let own_ending = match (variant.api, variant.streamed) {
                (Api::Chat, _) => r#""finish_reason":"stop""#,
                (Api::Responses, _) => r#""status":"completed""#,
                (Api::Messages, _) => r#""stop_reason":"end_turn""#,
                _ => r#""finishReason":"STOP""#,
            };
            assert!(got.body.contains("ok. ") && got.body.contains(own_ending), "{got:?}");
            assert_eq!(got.header("content-type").starts_with("text/event-stream"), variant.streamed);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn when_every_target_fails_the_error_has_the_cause_and_no_api_key() {
    for variant in variants() {
        let echo = format!(r#"{{"error":{{"message":"Overloaded, {KEY}"}}}}"#);
        let mock = Mock::new(move |_, seen| Script::status(503, if seen.host == "second" { &echo } else { "" }));
        let rig = mock.behind(&ApiVariant::route(&[variant.provider(), &format!("{}2", variant.provider())])).await;
        let got = variant.ask_model("smart", "hi").to(&rig).await;
        assert_eq!((got.verdict(), got.took > 225.0), ((503, "overloaded", "false"), true));
        assert!(
            variant.is_sdk_readable_error(&got) && !format!("{got:?}{:?}", rig.events_starting_with("")).contains(KEY),
            "{got:?}"
        );
    }
}
