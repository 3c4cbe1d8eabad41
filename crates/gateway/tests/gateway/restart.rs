//! State that survives a restart.

use crate::client::{all, chat};
use crate::harness::KEY;
use crate::mock::{Mock, Script, pause};
use crate::queueing::limited;
use crate::site::Site;

#[tokio::test(start_paused = true)]
async fn a_day_counter_survives_a_restart_and_a_changed_limit() {
    let mock = Mock::playing([Script::ok()]);
    let site = Site::new(mock.dial());
    for (rpd, answered) in [(5, 4), (5, 1), (5, 0), (7, 2)] {
        let rig = site.replica(&limited(&format!("rpd = {rpd}"))).await;
        assert_eq!(all(&rig, vec![chat("hi"); 4]).await.iter().filter(|got| got.status == 200).count(), answered);
        rig.engine.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn learned_limits_and_pauses_survive_a_restart_and_no_key_is_stored() {
    let toml = "[providers.main]\nkind = 'openai'\napi_key_env = 'KEY'";
    let [nearly_spent, spent] =
        [(6.0, 3.0, 30.0), (6.0, 0.0, 59.99)].map(|reading| Script::ok().requests_left(reading));
    let throttle = Script::throttle("40").requests_left((6.0, 0.0, 59.99));
    let mock = Mock::playing([nearly_spent, spent, throttle, Script::ok()]);
    let site = Site::new(mock.dial());
    for _ in 0..4 {
        let rig = site.replica(toml).await;
        let call = chat("hi").spawn(&rig);
        let before = mock.seen().len();
        while mock.seen().len() == before {
            pause(0.1).await;
        }
        call.abort();
        rig.engine.close().await;
    }
    let times = mock.times();
    assert!((9.0..61.0).contains(&times[2]) && (39.9..40.5).contains(&(times[3] - times[2])), "{times:?}");
    for file in std::fs::read_dir(site.dir.path()).unwrap() {
        assert!(!String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).contains(KEY));
    }
}

#[tokio::test(start_paused = true)]
async fn unrelated_configurations_in_one_data_directory_neither_share_nor_wipe_a_counter() {
    let site = Site::new(Mock::playing([Script::ok()]).dial());
    let (ours, theirs) = (limited("rpd = 1"), limited("rpd = 1").replace("provider.test", "other.test"));
    for (toml, status) in [(&ours, 200), (&theirs, 200), (&ours, 429)] {
        let rig = site.replica(toml).await;
        assert_eq!(chat("hi").to(&rig).await.status, status);
        rig.engine.close().await;
    }
}
