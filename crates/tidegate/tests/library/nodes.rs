//! `with_retry` and `with_timeout`, with each other and around backends.

use std::cell::Cell;

use anyhow::{Context, anyhow};
use serde_json::json;
use tidegate::{Error, Interrupt, Request, with_retry, with_timeout};
use tokio::time::Instant;

use crate::mock::{Script, pause};
use crate::support::*;

#[derive(Debug, thiserror::Error)]
enum Own {
    #[error(transparent)]
    Hidden(Error),
    #[error("the node failed")]
    Wrapped(#[source] Error),
}

#[tokio::test(start_paused = true)]
async fn with_retry_follows_the_policys_schedule_and_returns_the_nodes_own_error() {
    let (start, mut times) = (Instant::now(), Vec::new());
    let node = || {
        times.push(start.elapsed().as_secs_f64());
        async { Err::<(), _>(std::io::Error::other("flaky")) }
    };
    let Err(Error::Other(other)) = with_retry(retries_without_jitter(3), node).await else { panic!() };
    assert_eq!(times, [0.0, 0.5, 1.5, 3.5]);
    assert!(other.error.is::<std::io::Error>());
}

#[tokio::test(start_paused = true)]
async fn an_error_that_a_backend_has_already_retried_is_not_retried_however_it_is_wrapped() {
    let wrappers: [fn(Error) -> anyhow::Error; 4] = [
        Into::into,
        |error| anyhow!(error).context("planning"),
        |error| Own::Hidden(error).into(),
        |error| Own::Wrapped(error).into(),
    ];
    for wrap in wrappers {
        let (mock, llm) = scripted([Script::error(500, "oops")], retries_without_jitter(2)).await;
        let node = || async { llm.complete(hello()).await.map_err(wrap) };
        with_retry(retries_without_jitter(2), || with_timeout(secs(60.0), node())).await.unwrap_err();
        assert_eq!(mock.seen().len(), 3);
    }
    let (_, llm) = scripted([Script::throttle("1")], retries_without_jitter(0)).await;
    let error = with_timeout(secs(60.0), with_retry(retries_without_jitter(2), || llm.complete(hello()))).await;
    assert!(matches!(error, Err(Error::RateLimit(_))));
}

#[tokio::test(start_paused = true)]
async fn nested_retries_do_not_multiply() {
    let runs = Cell::new(0);
    let node = || async { Err::<(), _>(anyhow!("run {}", runs.replace(runs.get() + 1))) };
    with_retry(retries_without_jitter(2), || async {
        with_retry(retries_without_jitter(2), node).await.context("inner")
    })
    .await
    .unwrap_err();
    assert_eq!(runs.take(), 3);

    let cut =
        with_retry(retries_without_jitter(2), || with_timeout(secs(1.0), with_retry(retries_without_jitter(5), node)))
            .await;
    assert!(matches!(cut, Err(Error::Timeout(_))));
    assert_eq!(runs.get(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_retried_unless_it_cut_a_backends_own_retries_short() {
    let (mock, llm) = scripted([answer("Late").after(100.0), answer("Hi")], retries_without_jitter(2)).await;
    let reply = with_retry(retries_without_jitter(2), || with_timeout(secs(1.0), llm.complete(hello()))).await.unwrap();
    assert_eq!((&*reply.text, mock.times()), ("Hi", vec![0.0, 1.5]));

    let (mock, llm) = scripted([Script::error(500, "oops")], retries_without_jitter(2)).await;
    let cut = with_retry(retries_without_jitter(2), || with_timeout(secs(1.0), llm.complete(hello()))).await;
    assert!(matches!(cut, Err(Error::Timeout(_))));
    assert_eq!(mock.times(), [0.0, 0.5]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_around_with_retry_limits_the_total_time() {
    let (start, runs) = (Instant::now(), Cell::new(0));
    let node = || async { Err::<(), _>(anyhow!("run {}", runs.replace(runs.get() + 1))) };
    assert!(matches!(
        with_timeout(secs(2.0), with_retry(retries_without_jitter(9), node)).await,
        Err(Error::Timeout(_))
    ));
    assert_eq!(start.elapsed(), secs(2.0));
    pause(60.0).await;
    assert_eq!(runs.get(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_stream_broke_runs_again_as_a_whole_unless_the_provider_may_have_acted() {
    let scripts = [answer("Plan"), saying("Sum").then_break(), answer("Plan"), answer("Summary")];
    let (mock, llm) = scripted(scripts, retries_without_jitter(2)).await;
    let node = || async { Ok::<_, Error>([llm.complete(hello()).await?.text, llm.complete(hello()).await?.text]) };
    assert_eq!(with_retry(retries_without_jitter(2), node).await.unwrap(), ["Plan", "Summary"]);
    assert_eq!(mock.seen().len(), 4);

    let (mock, llm) = scripted([saying("Sum").then_break()], retries_without_jitter(2)).await;
    let hosted = || llm.complete(Request::new(&hello()).set("tools", json!([{"type": "mcp", "server_url": "u"}])));
    assert!(matches!(with_retry(retries_without_jitter(2), hosted).await, Err(Error::StreamBroken(_))));
    assert_eq!(mock.seen().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_interrupt_passes_through_with_retry_and_with_timeout_unchanged() {
    let (interrupt, runs) = (Interrupt(json!({"approve": 17})), Cell::new(0));
    let node = || async {
        runs.set(runs.get() + 1);
        Err::<(), _>(interrupt.clone())
    };
    for result in [
        with_retry(retries_without_jitter(2), || with_timeout(secs(1.0), node())).await,
        with_timeout(secs(1.0), with_retry(retries_without_jitter(2), node)).await,
    ] {
        assert!(matches!(result, Err(Error::Interrupt(same)) if same == interrupt));
    }
    let hidden =
        with_retry(retries_without_jitter(2), || async { node().await.map_err(|error| Own::Hidden(error.into())) })
            .await;
    assert_eq!((hidden.unwrap_err().interrupt(), runs.get()), (Some(&interrupt), 3));
}
