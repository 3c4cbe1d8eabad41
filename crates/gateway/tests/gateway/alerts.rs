//! Each alert is sent once, and is retried until the webhook accepts it.

use serde_json::Value;

use crate::budgets::budget;
use crate::client::{all, chat, spread};
use crate::mock::{Mock, ReceivedRequest, Script, pause};
use crate::queueing::{limited, one_a_second};
use crate::site::Site;

const HOOK: &str = "[alerts]\nwebhook = 'http://hooks.test/secret/path'\nsecret_env = 'KEY'\n";

fn is_hook(seen: &ReceivedRequest) -> bool {
    seen.host == "hooks.test"
}

fn hooks(mock: &Mock) -> Vec<Value> {
    mock.seen().iter().filter(|seen| is_hook(seen)).map(|seen| serde_json::from_str(&seen.body).unwrap()).collect()
}

#[tokio::test(start_paused = true)]
async fn each_alert_is_sent_once_by_the_whole_fleet_and_not_again_after_a_restart() {
    for (toml, script, calls, kind, words) in [
        (limited("rpd = 20"), Script::ok(), 19, "quota_low", "1 left of its 20 requests a day"),
        (
            budget("scope = 'agent'\nperiod = 'day'\nusd = 0.21"),
            Script::using(1000, 1000),
            19,
            "budget_low",
            "&lt;!channel&gt;",
        ),
        (one_a_second(), Script::ok(), 80, "saturated", "queueing at its minute limit"),
        (String::new(), Script::error(429, "insufficient_quota"), 6, "quota_exhausted", "is used up"),
        (String::new(), Script::error(401, ""), 6, "key_rejected", "rejected a key that a caller sent"),
    ] {
        let mock = Mock::new(move |_, seen| if is_hook(seen) { Script::status(200, "ok") } else { script.clone() });
        let (site, toml, ask) = (Site::new(mock.dial()), format!("{toml}{HOOK}"), chat("hi").agent("<!channel>"));
        let rigs = site.three(&toml).await;
        spread(&rigs, vec![ask.clone(); calls]).await;
        pause(20.0).await;
        assert_eq!(rigs.iter().map(|rig| rig.events_starting_with("Alert").len()).sum::<usize>(), 1, "{kind}");
        for rig in rigs {
            rig.engine.close().await;
        }
        ask.to(&site.replica(&toml).await).await;
        pause(20.0).await;
        let [hook] = &hooks(&mock)[..] else { panic!("{kind}: {:?}", hooks(&mock)) };
        assert!(hook["type"] == kind && hook["text"].as_str().unwrap().contains(words), "{hook}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_forbidden_request_does_not_hide_a_later_rejection_of_the_configured_key() {
    let mock = Mock::playing([Script::error(403, ""), Script::error(401, "")]);
    let rig = mock.behind("[providers.main]\nkind = 'openai'\napi_key_env = 'KEY'").await;
    for text in ["one", "two", "three"] {
        chat(text).to(&rig).await;
        pause(10.0).await;
    }
    let alerts = rig.events_starting_with("Alert");
    let [forbidden, rejected] = &alerts[..] else { panic!("{alerts:?}") };
    assert!(forbidden.contains("denied the configured key") && rejected.contains("rejected the configured key"));
}

#[tokio::test(start_paused = true)]
async fn a_short_queue_and_an_unspent_quota_raise_no_alert() {
    let rig = Mock::playing([Script::ok()]).behind(&limited("rpm = 60\nburst = 1\nrpd = 100")).await;
    for _ in 0..2 {
        all(&rig, vec![chat("hi"); 44]).await;
        pause(30.0).await;
    }
    assert_eq!(rig.events_starting_with("Alert"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_alert_is_retried_after_a_replica_dies_until_the_webhook_accepts_it() {
    let mock = Mock::new(|_, seen| match (is_hook(seen), seen.at) {
        (true, 20.0..) => Script::status(204, ""),
        (true, _) => Script::status(503, ""),
        (false, _) => Script::error(401, ""),
    });
    let site = Site::new(mock.dial());
    let first = site.replica(HOOK).await;
    chat("hi").to(&first).await;
    pause(5.0).await;
    site.kill(0);
    let _second = site.replica(HOOK).await;
    pause(120.0).await;
    let (hooks, last) = (hooks(&mock), mock.seen().pop().unwrap());
    assert!(hooks.len() == 6 && hooks.iter().all(|hook| *hook == hooks[0]), "{:?}", mock.times());
    assert!(last.uri == "/secret/path" && last.headers["webhook-id"] == hooks[0]["id"].as_str().unwrap());
    assert!(!format!("{:?} {}", first.events, first.engine.settings()).contains("secret/path"));
}
