//! A hub that runs on its own thread, with real sockets.

use tidegate::{Config, Error, Hub, OpenAIBackend, Request};
use tidegate_sim::{Provider, Spec};
use tokio::runtime::{Builder, Runtime};

use crate::support::*;

fn provider() -> (Runtime, String) {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    runtime.spawn(async { Provider::new(Spec { latency: 0.0, ..Spec::DEFAULT }).serve(listener).await });
    (runtime, url)
}

/// Runs `work` on a new runtime that has neither timers nor I/O.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    Builder::new_current_thread().build().unwrap().block_on(work)
}

#[test]
fn a_backend_outlives_the_runtimes_that_call_it() {
    let (_provider, url) = provider();
    let llm = built(OpenAIBackend::builder("m").base_url(url));
    for _ in 0..3 {
        assert_eq!(block_on(llm.complete(hello())).unwrap().attempts, 1);
    }
}

#[test]
fn spending_is_kept_after_the_hub_closes() {
    let ((_provider, url), dir) = (provider(), tempfile::tempdir().unwrap());
    let file = dir.path().join("tidegate.toml");
    std::fs::write(&file, "[server]\ndata_dir = 'state'\n[[budgets]]\nscope = 'fleet'\nperiod = 'month'\ntokens = 500")
        .unwrap();
    let one_run = || {
        block_on(async {
            let hub = Hub::start(Config { file: Some(file.clone()), ..Config::default() }).await.unwrap();
            let request = Request::new(&[tidegate::Message::user("tide ".repeat(250))]).max_tokens(5);
            let reply = built(OpenAIBackend::builder("m").base_url(&url).hub(&hub)).complete(request).await;
            hub.close().await;
            reply
        })
    };
    one_run().unwrap();
    assert!(matches!(one_run(), Err(Error::Budget(_))));
}
