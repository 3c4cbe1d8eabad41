//! Closing a hub while calls are queued.

use tidegate::{Effect, Service};

use crate::mock::{Mock, pause};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn closing_fails_queued_calls_and_tools_and_finishes_those_in_flight() {
    let mock = Mock::playing([answer("Hi").after(100.0)]);
    let toml = format!("[providers.main]\nkind = 'openai'\nbase_url = '{URL}'\nlimits = [{{concurrency = 1}}]");
    let hub = hub(mock.dial(), &toml).await;
    let llm = built(openai(&hub).retry(retries_without_jitter(0)));
    let search =
        Service::builder("search").hub(hub.clone()).retry(retries_without_jitter(0)).concurrency(1).build().unwrap();
    let began = tokio::time::Instant::now();
    let call = async |delay| {
        pause(delay).await;
        (llm.complete(hello()).await.is_ok(), began.elapsed().as_secs())
    };
    let tool = async |delay| {
        pause(delay).await;
        let slow = |_| async {
            pause(100.0).await;
            anyhow::Ok(())
        };
        (search.call(Effect::None, slow).await.is_ok(), began.elapsed().as_secs())
    };
    let close = async {
        pause(5.0).await;
        hub.close().await;
    };
    let ended = tokio::join!(call(0.0), call(1.0), tool(0.0), tool(1.0), close);
    assert_eq!(ended, ((true, 100), (false, 5), (true, 100), (false, 5), ()));
}
