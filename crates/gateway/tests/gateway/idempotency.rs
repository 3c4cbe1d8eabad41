//! Each idempotency key makes one call to the provider.

use serde_json::json;

use crate::client::{TestRequest, chat, chat_with, post, spread};
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

const CONTENT: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
const END: &str = "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";

fn keyed(ask: TestRequest) -> TestRequest {
    ask.header("idempotency-key", "order-17")
}

#[tokio::test(start_paused = true)]
async fn repeats_during_and_after_a_call_get_its_result_on_any_replica_and_after_a_restart() {
    // 30 s is longer than a replica's claim on an idempotency key lasts without renewal.
    for script in [
        Script::ok().header("x-request-id", "r1").after(30.0),
        Script::stream().header("x-request-id", "r1").send(CONTENT).wait(30.0).send(END),
    ] {
        let mock = Mock::playing([script]);
        let site = Site::new(mock.dial());
        let rigs = site.three("").await;
        let mut replies = spread(&rigs, vec![keyed(chat("hi")); 12]).await;
        replies.extend(spread(&rigs, vec![keyed(chat("hi")); 3]).await);
        for rig in rigs {
            rig.engine.close().await;
        }
        pause(23.0 * 3600.0).await;
        let restarted = site.replica("").await;
        replies.push(keyed(chat("hi")).to(&restarted).await);
        assert!(
            replies
                .iter()
                .all(|got| got.status == 200 && got.body == replies[0].body && got.header("x-request-id") == "r1")
        );
        assert_eq!(
            (mock.seen().len(), replies.iter().filter(|got| got.header("x-tidegate-replayed").is_empty()).count()),
            (1, 1)
        );
        assert!(!mock.seen()[0].headers.contains_key("idempotency-key"));
        restarted.engine.close().await;
        pause(3600.0).await;
        keyed(chat("hi")).to(&site.replica("").await).await;
        assert_eq!(mock.seen().len(), 2, "a key is kept for a day");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_with_an_idempotency_key_outlives_its_caller_and_its_stream_can_be_rejoined() {
    let mock = Mock::playing([Script::stream().send(CONTENT).wait(10.0).send(END)]);
    let rig = mock.behind("").await;
    let first = keyed(chat("hi")).spawn(&rig);
    pause(2.0).await;
    first.abort();
    pause(2.0).await;
    let again = keyed(chat("hi")).to(&rig).await;
    assert_eq!((again.body.as_str(), mock.seen().len()), ([CONTENT, END].concat().as_str(), 1));
    assert!(again.began < 0.1 && again.took < 6.1);
}

#[tokio::test(start_paused = true)]
async fn an_idempotency_key_belongs_to_one_tenant_and_one_request() {
    let mock = Mock::playing([Script::ok().after(1.0)]);
    let rig = mock.behind("[providers.main]\nkind = 'openai'\napi_key_env = 'KEY'").await;
    let first = keyed(chat("hi")).spawn(&rig);
    for _ in 0..2 {
        pause(0.7).await;
        let other = keyed(chat_with("hi", json!({"seed": 1}))).to(&rig).await;
        assert!(other.verdict() == (422, "invalid_request", "false") && other.body.contains("another request"));
    }
    assert_eq!(first.await.unwrap().status, 200);
    let stranger = keyed(chat("hi")).header("authorization", "Bearer sk-a-stranger").to(&rig).await;
    assert_eq!((stranger.header("x-tidegate-replayed"), mock.seen().len()), ("", 2));
    assert_eq!(chat("hi").header("idempotency-key", &"k".repeat(256)).to(&rig).await.status, 400);
}

#[tokio::test(start_paused = true)]
async fn only_a_failure_that_would_recur_or_must_not_be_repeated_is_replayed() {
    let with_effects = post("/v1/responses", r#"{"conversation":"c"}"#);
    for (ask, failure, sends) in [
        (chat("hi"), Script::error(500, ""), 2),
        (chat("hi"), Script::error(401, ""), 2),
        (chat("hi"), Script::stream().send(CONTENT), 2),
        (chat("hi"), Script::error(400, "bad"), 1),
        (with_effects, Script::hang_up(), 1),
    ] {
        let mock = Mock::playing([failure, Script::ok()]);
        let rig = mock.behind("[profiles.standard]\nmax_retries = 0").await;
        let (first, second) = (keyed(ask.clone()).to(&rig).await, keyed(ask).to(&rig).await);
        assert_eq!((mock.seen().len(), first.body == second.body), (sends, sends == 1));
    }
}

#[tokio::test(start_paused = true)]
async fn idempotency_keys_work_after_a_replica_dies_and_while_the_store_is_down() {
    let mock = Mock::playing([Script::ok().after(1000.0), Script::ok()]);
    let site = Site::new(mock.dial());
    let [dying, living, third] = site.three("").await;
    let _stuck = keyed(chat("hi")).spawn(&dying);
    pause(1.0).await;
    site.kill(0);
    let got = keyed(chat("hi")).to(&living).await;
    assert!(got.status == 200 && got.took < 10.0);

    let ask = chat("hi").header("idempotency-key", "during the outage");
    for frozen in [true, true, false] {
        site.freeze(frozen);
        pause(2.0).await;
        assert_eq!((ask.clone().to(&living).await.status, mock.seen().len()), (200, 3));
        assert_eq!(keyed(chat("hi")).to(&living).await.header("x-tidegate-replayed"), "true");
    }
    pause(10.0).await;
    assert_eq!((ask.to(&third).await.status, mock.seen().len()), (200, 3));
}

#[tokio::test(start_paused = true)]
async fn old_answers_are_evicted_at_the_size_limit_and_their_idempotency_keys_stay_used() {
    let toml = "[server]\nmax_stored_answers = '350KB'";
    let answer = json!({"choices": [{}], "pad": " ".repeat(100 << 10)}).to_string();
    let ask = |number: usize| chat(&format!("question {number}")).header("idempotency-key", &number.to_string());
    for is_frozen in [false, true] {
        let mock = Mock::playing([Script::status(200, &answer)]);
        let site = Site::new(mock.dial());
        let rigs = site.three(toml).await;
        site.freeze(is_frozen);
        pause(2.0).await;
        for number in 0..9 {
            assert_eq!(ask(number).to(&rigs[if is_frozen { 0 } else { number % 3 }]).await.status, 200);
        }
        site.freeze(false);
        pause(5.0).await;
        for rig in rigs {
            rig.engine.close().await;
        }
        let restarted = site.replica(toml).await;
        for number in 0..9 {
            let got = ask(number).to(&restarted).await;
            match number {
                ..6 => assert!(got.status == 422 && got.body.contains("max_stored_answers"), "{number}"),
                _ => assert!(got.status == 200 && got.body == answer, "{number}"),
            }
        }
        assert_eq!(mock.seen().len(), 9);
    }
}
