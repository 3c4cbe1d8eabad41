//! What outlives the process.

use std::path::Path;

use tidegate_engine::Clock;
use tidegate_engine::config::Settings;

use crate::client::{all, chat};
use crate::harness::{KEY, Rig, START, settings};
use crate::mock::{Mock, Script, pause};
use crate::queueing::limited;

fn start(dir: &Path, toml: &str, clock: Clock, mock: &Mock) -> Rig {
    Rig::on(clock, Settings { data_dir: Some(dir.into()), ..settings(toml) }, mock.dial())
}

#[tokio::test(start_paused = true)]
async fn a_day_counter_survives_a_restart_and_a_changed_limit() {
    let (dir, clock, mock) = (tempfile::tempdir().unwrap(), Clock::starting_at(START), Mock::playing([Script::ok()]));
    for (rpd, answered) in [(5, 4), (5, 1), (5, 0), (7, 2)] {
        let rig = start(dir.path(), &limited(&format!("rpd = {rpd}")), clock, &mock);
        assert_eq!(all(&rig, vec![chat("hi"); 4]).await.iter().filter(|got| got.status == 200).count(), answered);
        rig.engine.close();
    }
}

#[tokio::test(start_paused = true)]
async fn learned_limits_and_pauses_survive_a_restart_and_no_key_is_stored() {
    let (dir, clock) = (tempfile::tempdir().unwrap(), Clock::starting_at(START));
    let toml = "[providers.main]\nkind = 'openai'\napi_key_env = 'KEY'";
    let spent = [
        ("x-ratelimit-limit-requests", "6"),
        ("x-ratelimit-remaining-requests", "0"),
        ("x-ratelimit-reset-requests", "59.99s"),
    ];
    let spent = spent.into_iter().fold(Script::ok(), |script, (name, value)| script.header(name, value));
    let mock = Mock::playing([spent, Script::throttle("90"), Script::ok()]);
    for _ in 0..3 {
        let rig = start(dir.path(), toml, clock, &mock);
        let call = chat("hi").spawn(&rig);
        let before = mock.seen().len();
        while mock.seen().len() == before {
            pause(0.1).await;
        }
        call.abort();
        rig.engine.close();
    }
    let times = mock.times();
    assert!((9.0..10.5).contains(&times[1]) && (90.0..90.5).contains(&(times[2] - times[1])), "{times:?}");
    for file in std::fs::read_dir(dir.path()).unwrap() {
        assert!(!String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).contains(KEY));
    }
}
