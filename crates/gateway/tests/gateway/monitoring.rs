//! What the admin API and the metrics report.

use serde_json::{Value, json};

use crate::client::{all, chat, chat_with, get, post};
use crate::harness::{NO_LOOP_GUARD, Rig};
use crate::mock::{Mock, Script, pause};
use crate::queueing::limited;
use crate::site::Site;

async fn admin(rig: &Rig, path: &str) -> Value {
    get(&format!("/tidegate/v1/{path}")).to(rig).await.json()
}

fn column<'a>(rows: &'a Value, field: &str) -> Vec<&'a Value> {
    rows.as_array().unwrap().iter().map(|row| &row[field]).collect()
}

#[tokio::test(start_paused = true)]
async fn status_names_the_binding_limit_and_its_users_and_every_replica_reports_the_pool() {
    let site = Site::new(Mock::playing([Script::using(10, 990)]).dial());
    let [rig, other, _] = site.three(&limited("rpm = 500\ntpm = 10_000")).await;
    let ask = |agent, number: usize| chat_with(&"hi ".repeat(number), json!({"max_tokens": 1000})).agent(agent);
    ask("light", 1).to(&rig).await;
    let _calls: Vec<_> = (0..14).map(|number| ask("heavy", number).spawn(&rig)).collect();
    pause(3.0).await;
    let pool = &admin(&rig, "status").await["pools"][0];
    let binding = &pool["limits"][pool["binding"]["limit"].as_u64().unwrap() as usize];
    assert_eq!(pool["binding"]["holding"], true);
    assert_eq!(
        [&binding["resource"], &binding["source"], &pool["users"][0]["name"]],
        ["tokens", "configuration", "heavy"]
    );
    assert!(binding["used"].as_f64() > Some(9000.0) && pool["limits"][0]["used"].as_f64() < Some(15.0), "{pool}");
    assert!(pool["waiting"].as_u64() >= Some(5) && pool["waiting"] == pool["users"][0]["waiting"]);
    assert!(pool["wait_seconds"].as_f64() > Some(2.9));
    let theirs = &admin(&other, "status").await["pools"][0];
    assert_eq!(
        [&theirs["name"], &theirs["waiting"], &theirs["binding"]["limit"]],
        [&pool["name"], &pool["waiting"], &json!(1)]
    );
    let newest = &admin(&rig, "calls?agent=heavy&limit=1").await["calls"][0];
    assert!(newest["state"] == "waiting" && newest["timeline"][0]["kind"] == "queued", "{newest}");

    pause(200.0).await;
    assert_eq!(column(&admin(&rig, "status").await["pools"][0]["limits"], "used"), [0.0, 0.0]);
    let agents = admin(&rig, "agents").await;
    assert_eq!(column(&agents["agents"], "output_tokens"), [14 * 990, 990]);
}

#[tokio::test(start_paused = true)]
async fn steady_use_is_reported_even_when_the_bucket_stays_full() {
    let rig = Mock::playing([Script::ok()]).behind(&(limited("rpm = 120") + NO_LOOP_GUARD)).await;
    for _ in 0..150 {
        chat("hi").to(&rig).await;
        pause(1.0).await;
    }
    let used = admin(&rig, "status").await["pools"][0]["limits"][0]["used"].as_f64().unwrap();
    assert!((58.0..=62.0).contains(&used), "{used}");
}

#[tokio::test(start_paused = true)]
async fn a_troubled_calls_timeline_lists_each_decision_is_retained_and_has_no_prompt() {
    let quoting = json!({"error": {"message": "Cannot read: the secret prompt"}}).to_string();
    let mock =
        Mock::new(move |_, seen| if seen.host == "a.test" { Script::status(500, &quoting) } else { Script::ok() });
    let provider = |name| format!("[providers.{name}]\nkind = 'openai'\nbase_url = 'http://{name}.test'\n");
    let route = "[routes.smart]\ntargets = ['a/m', 'b/m']\n[breaker]\nfailures = 1";
    let rig = mock.behind(&format!("{}{}{route}{NO_LOOP_GUARD}", provider("a"), provider("b"))).await;
    chat_with("the secret prompt", json!({"model": "smart"})).to(&rig).await;
    assert!(column(&admin(&rig, "status").await["pools"], "breaker").contains(&&json!("open")));
    chat("hi").profile("none").to(&rig).await;
    for _ in 0..1100 {
        chat_with("hi", json!({"model": "b/m"})).to(&rig).await;
    }
    let troubled = admin(&rig, "calls?troubled=true").await;
    assert_eq!(column(&troubled["calls"], "state"), ["failed", "answered"]);
    let call = admin(&rig, &format!("calls/{}", troubled["calls"][1]["id"])).await;
    let kinds = ["sent", "failed", "passed_over", "sent", "ended"];
    assert_eq!(column(&call["timeline"], "kind"), kinds);
    assert_eq!([&call["timeline"][1]["text"], &call["target"], &call["model"]], ["server_error (500)", "b/m", "smart"]);
    assert!(call["prompt"].is_null() && !call.to_string().contains("secret"));
    let evicted = troubled["calls"][0]["id"].as_u64().unwrap() + 1;
    assert_eq!(get(&format!("/tidegate/v1/calls/{evicted}")).to(&rig).await.status, 404);
}

#[tokio::test(start_paused = true)]
async fn callers_cannot_create_unbounded_metric_series() {
    let mock = Mock::new(|_, seen| if seen.body.contains("typo") { Script::error(404, "") } else { Script::ok() });
    let rig = mock.behind("").await;
    let call = |model: String| post(crate::client::CHAT, json!({"model": model}).to_string()).agent(&model).key(&model);
    let series = async |from: usize, name: &str| {
        all(&rig, (from..from + 300).map(|number| call(format!("{name}-{number}")))).await;
        get("/metrics").to(&rig).await.body
    };
    let text = series(0, "typo").await;
    assert!(text.contains(r#"tidegate_calls_total{model="other",outcome="not_found"} 300"#) && !text.contains("typo"));
    series(0, "real").await;
    let (before, after) = (series(300, "real").await, series(600, "real").await);
    assert!(before.contains("upstream/real-") && after.lines().count() <= before.lines().count());
}

#[tokio::test(start_paused = true)]
async fn the_agent_list_is_bounded_and_a_pools_users_outlast_the_recent_calls() {
    let rig = Mock::playing([Script::ok()]).behind("").await;
    chat_with("hi", json!({"model": "quiet"})).agent("alone").to(&rig).await;
    for number in 0..10_500 {
        chat("hi").agent(&number.to_string()).to(&rig).await;
        pause(0.001).await;
        if number == 2000 {
            assert_eq!(
                admin(&rig, "status").await["pools"][1]["users"][0],
                json!({
                    "name": "alone", "key": null, "requests": 1, "tokens": 15, "input_tokens": 10, "output_tokens": 5,
                    "in_flight": 0, "waiting": 0,
                })
            );
        }
    }
    assert!(admin(&rig, "agents").await["count"].as_u64() < Some(6000));
    assert_eq!(admin(&rig, "status").await["totals"]["calls"], 10_501);
}
