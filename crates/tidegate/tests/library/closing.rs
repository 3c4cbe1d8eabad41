//! Closing a hub while calls are queued, and when the program exits.

use std::process::Command;

use tidegate::{Config, Effect, Error, OpenAIBackend, Service};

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

/// Runs itself as a program that makes one call, which spends the budget, and exits at once.
#[test]
fn a_program_that_exits_without_closing_has_saved_its_spending() {
    const NAME: &str = "closing::a_program_that_exits_without_closing_has_saved_its_spending";
    const REFUSED: i32 = 3;
    if let Some(file) = std::env::var_os("CONFIG_OF_CHILD") {
        let url = include!("../../src/doctest_provider.rs");
        pollster::block_on(tidegate::configure(Config { file: Some(file.into()), ..Config::default() })).unwrap();
        let llm = built(OpenAIBackend::builder("m").base_url(url).api_key("sk-callers-own"));
        std::process::exit(match pollster::block_on(llm.complete(hello())) {
            Ok(_) => 0,
            Err(Error::Budget { .. }) => REFUSED,
            Err(error) => panic!("{error}"),
        });
    }
    let dir = tempfile::tempdir().unwrap();
    let (file, budget) = (dir.path().join("tidegate.toml"), "scope = 'fleet'\nperiod = 'month'\ntokens = 100");
    std::fs::write(&file, format!("[server]\ndata_dir = 'state'\n[[budgets]]\n{budget}")).unwrap();
    let mut program = Command::new(std::env::current_exe().unwrap());
    program.args(["--exact", NAME]).env("CONFIG_OF_CHILD", file);
    assert_eq!([(); 2].map(|()| program.output().unwrap().status.code()), [Some(0), Some(REFUSED)]);
}
