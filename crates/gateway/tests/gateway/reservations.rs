//! Reservations: a task starts only when the limits have room for all its calls.

use http::Method;
use serde_json::{Value, json};

use crate::client::{TestRequest, all, answered, chat, chat_with, get, post};
use crate::harness::Rig;
use crate::mock::{Mock, Script, pause};
use crate::queueing::limited;
use crate::site::Site;

fn reserving(task: &str, need: &str) -> TestRequest {
    chat(task).task(task).header("x-tidegate-reserve", need)
}

async fn fit(rig: &Rig, question: Value) -> Value {
    post("/tidegate/v1/fit", question.to_string()).to(rig).await.json()
}

/// Makes `calls` calls in sequence. Returns the seconds that the first took, and that the slowest later one took.
async fn run_task(rigs: Vec<Rig>, ask: TestRequest, calls: usize) -> (f64, f64) {
    let mut took = Vec::new();
    for rig in rigs.iter().cycle().take(calls) {
        let got = ask.clone().to(rig).await;
        assert_eq!(got.status, 200, "{got:?}");
        took.push(got.took);
    }
    (took[0], took[1..].iter().copied().fold(0.0, f64::max))
}

#[tokio::test(start_paused = true)]
async fn a_task_that_has_started_never_waits_again_on_any_replica() {
    let mock = Mock::playing([Script::ok().after(0.5)]);
    let rigs = Site::new(mock.dial()).three(&limited("rpm = 30")).await;
    let start = |task: usize| {
        let mut rigs = rigs.to_vec();
        rigs.rotate_left(task % 3);
        tokio::spawn(run_task(rigs, reserving(&format!("t{task}"), "calls=5"), 5))
    };
    let tasks: Vec<_> = (0..12).map(start).collect();
    pause(1.0).await;
    let _flood: Vec<_> = (0..10).map(|_| chat("flood").profile("interactive").spawn(&rigs[0])).collect();
    let mut firsts = Vec::new();
    for task in tasks {
        let (first, longest_later) = task.await.unwrap();
        assert!(longest_later < 0.8, "{longest_later}");
        firsts.push(first);
    }
    assert_eq!(firsts.iter().filter(|first| **first < 1.5).count(), 6, "{firsts:?}");
    let (sent, last) = (mock.seen().len() as f64, *mock.times().last().unwrap());
    assert!(last < (sent - 30.0) * 2.0 + 4.0, "reserving costs no throughput: {sent} calls in {last} s");
}

#[tokio::test(start_paused = true)]
async fn a_reservation_larger_than_a_window_is_served_at_the_pools_rate() {
    let mock = Mock::playing([Script::ok().after(0.1)]);
    let rig = mock.behind(&limited("rpm = 10\n[guards]\noff = ['loop']")).await;
    let huge = tokio::spawn(run_task(vec![rig.clone()], reserving("huge", "calls=30"), 30));
    pause(20.0).await;
    assert!(chat("watching").profile("interactive").to(&rig).await.took < 13.0);
    let (next, _) = run_task(vec![rig], reserving("next", "calls=5"), 5).await;
    let (first, longest_later) = huge.await.unwrap();
    assert!(first < 0.5 && longest_later < 13.0 && next > 100.0, "{first} {longest_later} {next}");
}

#[tokio::test(start_paused = true)]
async fn a_reservation_over_the_daily_quota_or_budget_is_refused_before_the_first_call() {
    let budget = "[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 10_400";
    for (toml, class) in [(limited("tpd = 10_400"), "quota_exhausted"), (budget.into(), "budget")] {
        let mock = Mock::playing([Script::using(900, 100)]);
        let rig = mock.behind(&toml).await;
        let never = reserving("vast", "tokens=11000").to(&rig).await;
        assert_eq!((never.verdict(), never.header("retry-after")), ((429, class, "false"), ""));
        let call = chat_with(&"word ".repeat(900), json!({"max_tokens": 100}));
        let first = call.clone().task("first").header("x-tidegate-reserve", "calls=7, tokens=7000");
        assert_eq!(first.clone().to(&rig).await.status, 200);
        let second = reserving("second", "calls=4, tokens=4000").to(&rig).await;
        assert!(
            second.verdict() == (429, class, "false") && second.took < 0.1 && second.body.contains("3400"),
            "{second:?}"
        );
        assert_eq!(mock.seen().len(), 1);
        let mut others = 0;
        while call.clone().max_wait("1").to(&rig).await.status == 200 {
            others += 1;
        }
        assert_eq!((others, answered(&all(&rig, vec![first; 6]).await)), (3, 6), "{class}");
    }
}

#[tokio::test(start_paused = true)]
async fn unused_released_and_abandoned_reservations_return_their_quota() {
    let budget = "[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 10_000";
    for toml in [limited("tpd = 10_000"), budget.into()] {
        let rig = Mock::playing([Script::ok()]).behind(&toml).await;
        let fits = async || fit(&rig, json!({"model": "m", "tokens": 9000})).await["fits"] == true;
        let hog = |task: &str| reserving(task, "calls=2, tokens=9000");
        hog("finishes").to(&rig).await;
        assert!(!fits().await);
        hog("finishes").to(&rig).await;
        assert!(fits().await);

        hog("gives up").to(&rig).await;
        let release = get("/tidegate/v1/reservations/gives%20up").method(Method::DELETE);
        assert_eq!(
            release.clone().header("authorization", "Bearer sk-a-stranger").to(&rig).await.json()["released"],
            false
        );
        assert!(release.to(&rig).await.json()["released"] == true && fits().await);

        hog("crashes").to(&rig).await;
        pause(110.0).await;
        assert!(!fits().await);
        pause(12.0).await;
        assert!(fits().await);
    }
}

#[tokio::test(start_paused = true)]
async fn the_fit_endpoint_predicts_when_a_task_could_start() {
    let rig = Mock::playing([Script::ok()]).behind(&limited("rpm = 10")).await;
    let question = json!({"model": "main/m", "calls": 6});
    assert_eq!(fit(&rig, question.clone()).await, json!({"fits": true, "wait_seconds": 0.0, "reason": null}));
    reserving("first", "calls=8").to(&rig).await;
    let forecast = fit(&rig, question).await;
    assert!(forecast["fits"] == true && forecast["reason"].as_str().unwrap().contains("10 requests a minute"));
    let took = reserving("second", "calls=6").to(&rig).await.took;
    assert!((took - forecast["wait_seconds"].as_f64().unwrap()).abs() < 0.1 && took > 23.0, "{took} {forecast}");
}

#[tokio::test(start_paused = true)]
async fn a_malformed_reservation_gets_an_error_that_explains_it() {
    let rig = Mock::playing([Script::ok()]).behind("").await;
    for need in ["", "calls", "calls=0", "calls=-1", "calls=1, calls=2", "tokens=20,000", "dollars=1"] {
        let got = reserving("t", need).to(&rig).await;
        assert!(got.status == 400 && got.body.contains("calls=6, tokens=20000"), "{need}");
    }
    assert!(chat("hi").header("x-tidegate-reserve", "calls=2").to(&rig).await.body.contains("needs x-tidegate-task"));
    assert!(fit(&rig, json!({"model": "m", "cals": 2})).await["error"]["message"].as_str().unwrap().contains("cals"));
}
