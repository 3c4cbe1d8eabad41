//! Teams' budgets, and the rate limits and rotation of Tidegate keys.

use serde_json::json;
use tidegate_engine::keys::{KeyFile, Role};

use crate::client::{all, answered, chat, chat_with, get, post, spread};
use crate::harness::NO_LOOP_GUARD;
use crate::keys::Keys;
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

#[tokio::test(start_paused = true)]
async fn a_teams_keys_share_its_budget_and_a_refusal_marks_it_before_it_is_full() {
    let (keys, mock) = (Keys::new(), Mock::playing([Script::using(480, 5)]));
    let [one, two, rival] = [("one", "search"), ("two", "search"), ("rival", "ads")]
        .map(|(name, team)| keys.create(name, |key| key.team = Some(team.into())));
    let (teamless, viewer) = (keys.create("teamless", |_| ()), keys.create("viewer", |key| key.role = Role::Viewer));
    let rig = keys
        .before(&mock, &format!("[[budgets]]\nscope = 'team'\nperiod = 'month'\ntokens = 1000{NO_LOOP_GUARD}"))
        .await;
    let call = async |key| chat_with(&"tide ".repeat(400), json!({"max_tokens": 5})).key(key).to(&rig).await;
    assert_eq!([call(&one).await.status, call(&two).await.status], [200, 200]);
    let refused = call(&one).await;
    assert!(refused.status == 429 && refused.body.contains("a month for team search"), "{}", refused.body);
    for key in [&rival, &teamless, &teamless, &teamless] {
        assert_eq!(call(key).await.status, 200);
    }

    pause(600.0).await;
    let read = async |path: &str| get(&format!("/tidegate/v1/{path}")).key(&viewer).to(&rig).await.json();
    let budgets = read("budgets").await["budgets"].take();
    assert_eq!((&budgets[0]["spent"]["tokens"], &budgets[0]["refusing"]), (&json!(970.0), &json!(true)));
    assert_eq!((&budgets[1]["name"], &budgets[1]["refusing"]), (&json!("ads"), &json!(false)));
    let items = read("attention").await["items"].take();
    assert_eq!(
        items,
        json!([{"kind": "budgets", "title": "1 spent budget", "detail": "team search", "outcome": null}])
    );
}

#[tokio::test(start_paused = true)]
async fn a_keys_request_limit_holds_across_replicas_and_delays_no_other_key() {
    let (keys, mock) = (Keys::new(), Mock::playing([Script::ok()]));
    let (limited, free) = (keys.create("limited", |key| key.rpm = Some(10)), keys.create("free", |_| ()));
    let rigs = Site::new(mock.dial()).three(&keys.config(NO_LOOP_GUARD)).await;
    let flood = spread(&rigs, (0..25).map(|_| chat("limited").key(&limited).profile("batch")));
    let beside = async {
        pause(5.0).await;
        assert_eq!(rigs.iter().map(|rig| rig.engine.activity().waiting).sum::<usize>(), 15);
        let hurried = chat("hurried").key(&limited).max_wait("1").to(&rigs[0]).await;
        assert!(hurried.status == 429 && hurried.body.contains("key limited is held by"), "{}", hurried.body);
        chat("free").key(&free).to(&rigs[0]).await
    };
    let (replies, other) = tokio::join!(flood, beside);
    assert!(answered(&replies) == 25 && other.status == 200 && other.took < 1.0);
    let times: Vec<_> = mock.seen().iter().filter(|seen| seen.body.contains("limited")).map(|seen| seen.at).collect();
    assert!(times.windows(11).all(|calls| calls[10] - calls[0] >= 60.0) && times[24] - times[0] < 125.0, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_keys_token_limit_counts_what_was_used_and_follows_an_update() {
    let (keys, mock) = (Keys::new(), Mock::playing([Script::using(10, 590)]));
    let key = keys.create("limited", |key| key.tpm = Some(1000));
    let rig = keys.before(&mock, NO_LOOP_GUARD).await;
    let call = async || chat("hi").key(&key).max_wait("1").to(&rig).await.status;
    assert_eq!([call().await, call().await], [200, 429]);
    KeyFile::edit(&keys.path(), |file| file.entry("limited").map(|key| key.tpm = Some(100_000))).unwrap();
    pause(1.5).await;
    assert_eq!(answered(&all(&rig, (0..20).map(|_| chat("hi").key(&key).max_wait("5"))).await), 20);
    assert_eq!(rig.engine.activity().in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn a_keys_request_limit_counts_a_retried_call_once_and_covers_what_is_passed_through() {
    let (keys, mock) = (Keys::new(), Mock::playing([Script::error(500, "oops"), Script::ok()]));
    let key = keys.create("limited", |key| (key.rpm, key.passthrough) = (Some(2), true));
    let rig = keys.before(&mock, "").await;
    assert_eq!(chat("hi").key(&key).to(&rig).await.header("x-tidegate-attempts"), "2");
    let image =
        async || post("/v1/images/generations", r#"{"model": "m"}"#).key(&key).max_wait("1").to(&rig).await.status;
    assert_eq!([image().await, image().await], [200, 429]);
}

#[tokio::test(start_paused = true)]
async fn a_rotated_key_is_the_same_caller() {
    let (keys, mock) = (Keys::new(), Mock::playing([Script::ok()]));
    let mut secret = keys.create("crawler", |_| ());
    let rig = keys.before(&mock, "").await;
    let call = async |secret: &str| chat("hi").key(secret).header("idempotency-key", "once").to(&rig).await.status;
    for _ in 0..2 {
        assert_eq!(call(&secret).await, 200);
        let old =
            std::mem::replace(&mut secret, KeyFile::edit(&keys.path(), |file| file.rotate("crawler", None)).unwrap());
        pause(1.5).await;
        assert_eq!([call(&old).await, call(&secret).await], [401, 200]);
    }
    assert_eq!(mock.seen().len(), 1);
}
