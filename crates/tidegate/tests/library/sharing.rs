//! Pools shared between backends, reservations, and a fleet of agents.

use tidegate::{Backend, Error, Message, Need, Request, Scope};
use tidegate_sim::{Provider, Spec};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::harness::to_sim;
use crate::mock::{Mock, Script};
use crate::support::*;

fn limited(limits: &str) -> String {
    format!("[providers.main]\nkind = 'openai'\nbase_url = '{URL}'\n[[providers.main.limits]]\n{limits}")
}

const fn calls(count: u64) -> Need {
    Need { calls: Some(count), tokens: None }
}

#[tokio::test(start_paused = true)]
async fn backends_share_a_pause_and_a_connection() {
    let mock = Mock::playing([&Script::answer_then_throttle(answer("Hi"), 30.0)[..], &[answer("Hi")]].concat());
    let hub = hub(mock.dial(), "").await;
    built(openai(&hub)).complete(hello()).await.unwrap();
    built(openai(&hub).retry(retries_without_jitter(0))).complete(hello()).await.unwrap_err();
    built(openai(&hub).api_key("sk-another-account")).complete(hello()).await.unwrap();
    assert!(built(openai(&hub)).complete(hello()).await.unwrap().queued > secs(29.0));
    assert_eq!((mock.times(), mock.connections.lock().unwrap().len()), (vec![0.0, 0.0, 0.0, 30.0], 1));
}

#[tokio::test(start_paused = true)]
async fn a_batch_call_waits_for_the_daily_quota_to_reset() {
    let mock = Mock::playing([answer("Hi")]);
    let llm = built(openai(&hub(mock.dial(), &limited("rpd = 1")).await));
    llm.complete(hello()).await.unwrap();
    assert!(matches!(llm.complete(hello()).await, Err(Error::QuotaExhausted(_))));
    let reply = Scope::default().profile("batch").unwrap().run(llm.complete(hello())).await.unwrap();
    assert_eq!(reply.queued.as_secs().div_ceil(3600), 16);
}

#[tokio::test(start_paused = true)]
async fn a_reservation_over_the_daily_quota_is_refused_before_the_first_call() {
    let mock = Mock::playing([answer("Hi")]);
    let llm = built(openai(&hub(mock.dial(), &limited("rpd = 5")).await));
    assert!(matches!(llm.reserve(calls(6)).await, Err(Error::QuotaExhausted(_))));
    assert!(mock.seen().is_empty());

    let first = llm.reserve(calls(4)).await.unwrap();
    first.scope().run(llm.complete(hello())).await.unwrap();
    assert!(llm.reserve(calls(2)).await.is_err());
    // Dropping an inner reservation does not release the outer one.
    drop(first.scope().run(llm.reserve(calls(1))).await.unwrap());
    assert!(llm.reserve(calls(2)).await.is_err());
    drop(first);
    assert!(llm.reserve(calls(4)).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_task_with_a_reservation_waits_only_before_its_first_call() {
    let mock = Mock::playing([answer("Hi")]);
    let llm = built(openai(&hub(mock.dial(), &limited("rpm = 6")).await));
    for _ in 0..6 {
        llm.complete(hello()).await.unwrap();
    }
    let task = async {
        for _ in 0..4 {
            llm.complete(hello()).await.unwrap();
        }
    };
    llm.reserve(calls(3)).await.unwrap().run(task).await;
    assert_eq!(mock.times()[6..], [30.1, 30.1, 30.1, 40.1], "a call beyond the need takes its own turn");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_not_polled_does_not_block_other_calls() {
    let mock = Mock::playing([answer("Hi")]);
    let llm = built(openai(&hub(mock.dial(), &limited("concurrency = 1")).await));
    let mut unread = llm.chat(hello());
    unread.next().await.unwrap().unwrap();
    assert!(llm.complete(hello()).await.unwrap().queued < secs(1.0));
}

async fn five_calls(llm: Backend, agent: usize) {
    let mut messages = Vec::new();
    for turn in 0..5 {
        messages.push(Message::user(format!(
            "{agent} {turn} {}",
            "cargo of the ship ".repeat(30 + (agent * 7 + turn * 31) % 120)
        )));
        messages.push(llm.complete(Request::new(&messages).max_tokens(200)).await.unwrap().message);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fleet_finishes_in_the_least_time_that_the_token_limit_allows() {
    let provider = Provider::new(Spec { rpm: Some(500), tpm: Some(200_000), ..Spec::DEFAULT });
    let (hub, start) = (hub(to_sim(&provider), "").await, Instant::now());
    (0..50).map(|agent| five_calls(built(openai(&hub)), agent)).collect::<JoinSet<_>>().join_all().await;
    let over_floor = start.elapsed().as_secs_f64() / provider.min_seconds();
    assert!(
        provider.min_seconds() > 20.0 && over_floor < 1.03 && provider.stats().throttled <= 2,
        "{over_floor} {:?}",
        provider.stats()
    );
}
