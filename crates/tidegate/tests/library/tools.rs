//! Limits, breakers and retries around tools.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex};

use anyhow::anyhow;
use http::{HeaderMap, StatusCode};
use serde_json::json;
use tidegate::{Attempt, Effect, Error, Interrupt, Scope, Service, ServiceBuilder, with_retry, with_timeout};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::mock::{Mock, pause};
use crate::support::*;

async fn service() -> ServiceBuilder {
    Service::builder("search").hub(hub(Mock::playing([]).dial(), "").await).retry(retries_without_jitter(2))
}

async fn failing(_: Attempt) -> anyhow::Result<()> {
    Err(anyhow!("connection reset"))
}

/// Makes `count` parallel calls that each take `seconds`. Returns when each started, in whole seconds.
async fn starts(service: &Service, count: usize, seconds: f64) -> Vec<u64> {
    let (start, times) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let calls = (0..count).map(|_| {
        let (service, times) = (service.clone(), times.clone());
        async move {
            let tool = |_| async {
                times.lock().unwrap().push(start.elapsed().as_secs_f64().round() as u64);
                pause(seconds).await;
                anyhow::Ok(())
            };
            service.call(Effect::None, tool).await.unwrap();
        }
    });
    calls.collect::<JoinSet<_>>().join_all().await;
    times.lock().unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn tool_calls_wait_for_rate_and_concurrency_limits() {
    // Tidegate's window is slightly longer than the API's minute.
    assert_eq!(starts(&service().await.rpm(2).build().unwrap(), 5, 0.0).await, [0, 0, 61, 61, 121]);
    assert_eq!(starts(&service().await.rpm(6).burst(secs(10.0)).build().unwrap(), 3, 0.0).await, [0, 10, 20]);
    assert_eq!(starts(&service().await.concurrency(2).build().unwrap(), 5, 7.0).await, [0, 0, 7, 7, 14]);
}

#[tokio::test(start_paused = true)]
async fn services_with_the_same_name_share_a_limit_and_exceeding_max_wait_is_a_typed_error() {
    let hub = hub(Mock::playing([]).dial(), "").await;
    let named = |name, rpm| Service::builder(name).hub(hub.clone()).rpm(rpm).max_wait(secs(5.0)).build().unwrap();
    let call = async |service: Service| service.call(Effect::None, |_| async { anyhow::Ok(()) }).await;
    call(named("search", 1)).await.unwrap();
    call(named("mail", 1)).await.unwrap();
    assert!(matches!(call(named("search", 1)).await, Err(Error::RateLimit(error)) if error.retry_after.is_some()));
    call(named("search", 2)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_throttle_pauses_every_call_and_is_retried_or_returned_as_a_typed_error() {
    let (service, start, times) = (service().await.build().unwrap(), Instant::now(), RefCell::new(Vec::new()));
    let headers = HeaderMap::from_iter([(http::header::RETRY_AFTER, "20".parse().unwrap())]);
    let tool = |_| async {
        times.borrow_mut().push(start.elapsed().as_secs());
        if start.elapsed() < secs(20.0) {
            Err(Error::from_http(StatusCode::TOO_MANY_REQUESTS, &headers, b""))
        } else {
            Ok(())
        }
    };
    let later = async {
        pause(1.0).await;
        service.call(Effect::AtMostOnce, tool).await
    };
    let (first, second) = tokio::join!(service.call(Effect::None, tool), later);
    assert!(first.is_ok() && second.is_ok());
    assert_eq!(*times.borrow(), [0, 20, 20]);

    let always =
        |wait| service.call(Effect::None, move |_| async move { Err::<(), _>(Error::throttled(Some(secs(wait)))) });
    assert!(
        matches!(always(2.0).await, Err(Error::RateLimit(error)) if (error.retry_after, error.attempts) == (Some(secs(2.0)), 3))
    );
    assert!(matches!(always(3600.0).await, Err(Error::QuotaExhausted(error)) if error.attempts == 1));
}

#[tokio::test(start_paused = true)]
async fn a_side_effect_is_retried_only_with_an_idempotency_key() {
    for (effect, runs, distinct) in
        [(Effect::AtMostOnce, 2, 2), (Effect::Idempotent, 6, 2), (Effect::Keyed("order-17".into()), 6, 1)]
    {
        let (service, mut keys) = (service().await.failures(100).build().unwrap(), Vec::new());
        for _ in 0..2 {
            let tool = |attempt: Attempt| {
                keys.push(attempt.idempotency_key.clone());
                failing(attempt)
            };
            assert!(service.call(effect.clone(), tool).await.unwrap_err().is_final());
        }
        assert_eq!(keys.len(), runs);
        keys.dedup();
        assert_eq!(keys.len(), distinct);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_is_not_rerun_after_a_side_effect_without_a_stable_idempotency_key() {
    let cases = [(Effect::None, 3), (Effect::Keyed("k".into()), 3), (Effect::Idempotent, 1), (Effect::AtMostOnce, 1)];
    for ((effect, expected), seconds) in cases.into_iter().flat_map(|case| [(case.clone(), 0.0), (case, 100.0)]) {
        let (service, runs) = (service().await.concurrency(1).build().unwrap(), Cell::new(0));
        let tool = |_| async {
            runs.set(runs.get() + 1);
            pause(seconds).await;
            anyhow::Ok(())
        };
        let node = || async {
            service.call(effect.clone(), tool).await?;
            Err::<(), _>(anyhow!("what came next failed"))
        };
        with_retry(retries_without_jitter(2), || with_timeout(secs(1.0), node())).await.unwrap_err();
        assert_eq!(runs.get(), expected, "{effect:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn failures_open_the_breaker_but_client_errors_and_interrupts_do_not() {
    let service = service().await.failures(2).cooldown(secs(30.0)).retry(retries_without_jitter(0)).build().unwrap();
    let hurried = || Scope::default().profile("interactive").unwrap();
    for _ in 0..3 {
        let mistakes = [Error::from_http(StatusCode::NOT_FOUND, &HeaderMap::new(), b""), Interrupt(json!(1)).into()];
        for mistake in mistakes {
            let mut mistake = Some(mistake);
            let error = hurried()
                .run(service.call(Effect::None, |_| std::future::ready(mistake.take().map_or(Ok(()), Err))))
                .await;
            assert!(matches!(error, Err(Error::Other(_) | Error::Interrupt(_))));
        }
    }
    for _ in 0..2 {
        assert!(matches!(service.call(Effect::None, failing).await, Err(Error::Other(_))));
    }
    let open = hurried().run(service.call(Effect::None, failing)).await;
    assert!(matches!(open, Err(Error::CircuitOpen(error)) if error.retry_after == Some(secs(30.0))));
    assert_eq!(starts(&service, 1, 0.0).await, [30]);
}
