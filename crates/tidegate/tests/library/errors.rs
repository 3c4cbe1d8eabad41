//! Retry delays, and the type of each failure.

use serde_json::json;
use tidegate::{Class, Error, Message, RetryPolicy, Scope};

use crate::mock::{Mock, Script};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn without_jitter_the_delays_are_exactly_the_documented_ones() {
    for failure in [
        Script::error(500, "oops"),
        Script::error(503, "busy"),
        Script::error(429, "rate_limit_exceeded"),
        Script::hang_up(),
    ] {
        let (mock, llm) = scripted([failure], retries_without_jitter(4)).await;
        let error = llm.complete(hello()).await.unwrap_err();
        let times: Vec<_> = mock.seen().iter().map(|seen| seen.at).collect();
        let delays: Vec<_> = times.windows(2).map(|pair| ((pair[1] - pair[0]) * 100.0).round() / 100.0).collect();
        assert_eq!(delays, [0.5, 1.0, 2.0, 4.0], "{error}");
        assert_eq!(error.transport().unwrap().attempts, 5);
    }
    let capped = RetryPolicy { backoff: secs(2.0), factor: 3.0, max_backoff: secs(10.0), ..retries_without_jitter(3) };
    let (mock, llm) = scripted([Script::error(500, "oops")], capped).await;
    llm.complete(hello()).await.unwrap_err();
    assert_eq!(mock.times(), [0.0, 2.0, 8.0, 18.0]);
}

#[tokio::test(start_paused = true)]
async fn zero_retries_sends_once_and_the_default_policy_sends_three_times() {
    for failure in [Script::error(500, "oops"), Script::throttle("1"), Script::hang_up()] {
        let (mock, llm) = scripted([failure], retries_without_jitter(0)).await;
        llm.complete(hello()).await.unwrap_err();
        assert_eq!(mock.seen().len(), 1);
    }
    let mock = Mock::playing([Script::error(500, "oops")]);
    built(openai(&hub(mock.dial(), "").await)).complete(hello()).await.unwrap_err();
    assert_eq!(mock.seen().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn retry_after_replaces_the_backoff_unless_the_policy_ignores_it() {
    for (respect_retry_after, second) in [(true, 45.0), (false, 0.5)] {
        let policy = RetryPolicy { respect_retry_after, ..retries_without_jitter(1) };
        let (mock, llm) = scripted([Script::throttle("45"), answer("Hi")], policy).await;
        assert_eq!(llm.complete(hello()).await.unwrap().attempts, 2);
        assert_eq!(mock.times(), [0.0, second]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_error_has_its_retry_after_status_and_headers() {
    let (_, llm) = scripted([Script::throttle("7").header("x-request-id", "req-1")], retries_without_jitter(1)).await;
    let Err(Error::RateLimit(error)) = llm.complete(hello()).await else { panic!() };
    assert_eq!((error.retry_after, error.status.as_u16(), error.attempts), (Some(secs(7.0)), 429, 2));
    assert_eq!(error.headers["x-request-id"], "req-1");
}

#[tokio::test(start_paused = true)]
async fn permanent_failures_are_sent_once_and_never_show_the_api_key() {
    let echo = json!({"error": {"message": "Incorrect API key: sk-callers-own"}}).to_string();
    let (mock, llm) =
        scripted([Script::status(401, &echo), Script::error(429, "insufficient_quota")], retries_without_jitter(3))
            .await;
    let error = llm.complete(hello()).await.unwrap_err();
    assert!(matches!(&error, Error::Transport(error) if error.class == Class::Auth && error.status == 401));
    assert!(
        error.to_string().contains("Incorrect API key")
            && !format!("{error} {error:?} {llm:?}").contains("callers-own")
    );
    for _ in 0..4 {
        assert!(matches!(llm.complete(hello()).await, Err(Error::QuotaExhausted(_))));
    }
    assert_eq!(mock.seen().len(), 3, "two in a row park the pool");
}

#[tokio::test(start_paused = true)]
async fn an_open_circuit_a_budget_and_a_guard_each_have_their_own_error_type() {
    let (_, llm) = scripted([Script::error(500, "oops")], retries_without_jitter(0)).await;
    for cap in 1..5 {
        llm.complete(tidegate::Request::new(&hello()).max_tokens(cap)).await.unwrap_err();
    }
    llm.complete(hello()).await.unwrap_err();
    let hurried = Scope::default().profile("interactive").unwrap().run(llm.complete(hello())).await;
    assert!(matches!(&hurried, Err(Error::CircuitOpen(error)) if error.retry_after == Some(secs(10.0))), "{hurried:?}");

    let mock = Mock::playing([answer("Hi")]);
    let llm = built(openai(&hub(mock.dial(), "[[budgets]]\nscope = 'agent'\nperiod = 'day'\ntokens = 1000").await));
    let as_ada =
        || Scope::default().agent("ada").unwrap().run(llm.complete(tidegate::Request::new(&hello()).max_tokens(5)));
    as_ada().await.unwrap();
    assert!(matches!(as_ada().await, Err(Error::Budget(_))));

    let call = json!({"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]});
    let turn = [call.into(), json!({"role": "tool", "tool_call_id": "c", "content": "no"}).into()];
    let stuck: Vec<Message> = hello().into_iter().chain(std::iter::repeat_n(turn, 40).flatten()).collect();
    assert!(matches!(llm.complete(&stuck).await, Err(Error::Guard(error)) if error.retry_after.is_some()));
}

#[tokio::test(start_paused = true)]
async fn a_silent_provider_is_timed_out_and_tried_again() {
    let mock = Mock::playing([answer("Late").after(100.0), answer("Hi")]);
    let llm = built(openai(&hub(mock.dial(), "").await).timeout(secs(5.0)).retry(retries_without_jitter(1)));
    assert_eq!(llm.complete(hello()).await.unwrap().text, "Hi");
    assert_eq!(mock.times(), [0.0, 5.5]);
}
