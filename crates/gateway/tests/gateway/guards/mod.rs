//! Guards stop runaway agents and never stop legitimate work.

mod errors;
mod pacing;
mod scope;
mod spending;

use http::Method;
use serde_json::{Value, json};

use crate::budgets::PRICES;
use crate::client::{TestRequest, all, answered, chat, get, post};
use crate::harness::Rig;
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

fn saying(text: &str, id: usize) -> Script {
    Script::status(
        200,
        &json!({"id": format!("chatcmpl-{id}"), "created": id, "choices": [{"message": {"content": text}}]})
            .to_string(),
    )
    .after(0.2)
}

fn same_answer_provider() -> Mock {
    Mock::new(|index, _| saying("Let me try again.", index))
}

/// Makes up to 200 calls in sequence, `gap` seconds apart. Returns the index of the first that a guard refused.
async fn stopped_at(rigs: &[Rig], gap: f64, ask: impl Fn(usize) -> TestRequest) -> Option<usize> {
    for call in 0..200 {
        let got = ask(call).to(&rigs[call % rigs.len()]).await;
        if got.header("x-tidegate-error") == "guard" {
            assert_eq!(got.verdict(), (429, "guard", "false"));
            return Some(call);
        }
        pause(gap).await;
    }
    None
}

fn clock(call: usize) -> String {
    format!("2027-01-15T08:{:02}:{:02}.{call}Z", call / 60, call % 60)
}

/// A conversation after `turns` tool calls, in each of the four APIs. The ids and the model's text vary by turn.
fn conversations(turns: usize, step: &dyn Fn(usize) -> (Value, String)) -> [TestRequest; 4] {
    let build = |path: &str, list: &str, first: Value, pair: &dyn Fn(String, Value, String) -> Vec<Value>| {
        let pairs = (0..turns).flat_map(|turn| pair(format!("call_{turn}"), step(turn).0, step(turn).1));
        post(path, json!({"model": "m", list: std::iter::once(first).chain(pairs).collect::<Value>()}).to_string())
    };
    let first = json!({"role": "user", "content": "Fix the build."});
    [
        build("/v1/chat/completions", "messages", first.clone(), &|id, input, result| {
            let call =
                json!({"id": id, "type": "function", "function": {"name": "run", "arguments": input.to_string()}});
            vec![
                json!({"role": "assistant", "content": id, "tool_calls": [call]}),
                json!({"role": "tool", "tool_call_id": id, "content": result}),
            ]
        }),
        build("/v1/responses", "input", first.clone(), &|id, input, result| {
            let call = json!({"type": "function_call", "call_id": id, "name": "run", "arguments": input.to_string()});
            vec![
                json!({"role": "assistant", "content": id}),
                call,
                json!({"type": "function_call_output", "call_id": id, "output": result}),
            ]
        }),
        build("/v1/messages", "messages", first, &|id, input, result| {
            let call =
                json!([{"type": "text", "text": id}, {"type": "tool_use", "id": id, "name": "run", "input": input}]);
            vec![
                json!({"role": "assistant", "content": call}),
                json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result}]}),
            ]
        }),
        build(
            "/v1beta/models/m:generateContent",
            "contents",
            json!({"role": "user", "parts": [{"text": "Fix the build."}]}),
            &|id, input, result| {
                let answer = json!({"functionResponse": {"id": id, "name": "run", "response": {"output": result}}});
                vec![
                    json!({"role": "model", "parts": [{"functionCall": {"id": id, "name": "run", "args": input}}]}),
                    json!({"role": "user", "parts": [answer]}),
                ]
            },
        ),
    ]
}

#[tokio::test(start_paused = true)]
async fn a_repeated_prompt_is_stopped_within_thirty_calls_across_the_fleet() {
    let prompts: [fn(usize) -> String; 4] = [
        |call| format!("It is {}. {} (Attempt {call})", clock(call), "Fix the build. ".repeat(400)),
        |_| "Fix the build.".into(),
        |call| format!("It is {}. Fix the build.", clock(call)),
        |call| format!("Fix the build. (Attempt {call})"),
    ];
    for prompt in prompts {
        let rigs = Site::new(same_answer_provider().dial()).three("").await;
        let at = stopped_at(&rigs, 0.05, |call| chat(&prompt(call)).agent("worker").task("stuck")).await;
        assert!(at.is_some_and(|at| (20..30).contains(&at)), "{}: {at:?}", prompt(1));
        pause(0.1).await;
        for rig in &rigs {
            assert!(chat("Something new.").task("stuck").to(rig).await.body.contains("repeated a prompt"));
            assert_eq!(chat(&prompt(0)).agent("worker").task("another").to(rig).await.status, 200);
        }
        assert_eq!(rigs.iter().flat_map(|rig| rig.events_starting_with("Alert")).count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_conversation_that_repeats_a_tool_call_is_stopped_even_with_no_name() {
    let steps: [fn(usize) -> (Value, String); 9] = [
        |turn| {
            (
                json!({"url": "/a"}),
                format!("Ref {:08x}-9b1d {} failed in {turn}ms", turn * 104_729, "line ".repeat(200)),
            )
        },
        |turn| (json!({"url": "/a"}), json!({"found": 0, "requestId": format!("Zx{}", turn * 7919)}).to_string()),
        |turn| (json!({"url": "/a"}), format!("No match.\nRequest ID: {}", turn * 7919)),
        |turn| (json!({"url": "/a"}), format!("Error 503 (ref {:08x}-9b1d-4c2e)", turn * 104_729)),
        |turn| (json!({"command": "pytest"}), format!("1 failed in {}.{turn}s", turn % 3)),
        |turn| (json!({"command": "make"}), json!({"exit": 2, "duration_ms": 90 + turn}).to_string()),
        |_| (json!({"command": "make"}), "error 2".into()),
        |turn| (json!({"command": "make"}), format!("{} error 2", clock(turn))),
        |turn| (json!({"command": (["make", "make clean"][turn % 2])}), ["error 2", "done"][turn % 2].into()),
    ];
    for (step, dialect) in steps.iter().flat_map(|step| (0..4).map(move |dialect| (step, dialect))) {
        let rig = [Mock::playing([Script::ok()]).behind("").await];
        let at = stopped_at(&rig, 1.0, |turns| conversations(turns, step)[dialect].clone()).await;
        assert!(at.is_some_and(|at| (20..30).contains(&at)), "dialect {dialect}, {:?}: {at:?}", step(1));
        assert_eq!(conversations(at.unwrap(), step)[dialect].clone().to(&rig[0]).await.status, 429);
        assert_eq!(
            conversations(1, step)[dialect].clone().to(&rig[0]).await.status,
            200,
            "another with the same opening goes on"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_conversation_that_makes_progress_or_polls_slowly_is_never_stopped() {
    type Step = fn(usize) -> (Value, String);
    let cases: [(Step, f64); 11] = [
        (|turn| (json!({"queue": "next"}), format!("{:08x}-9b1d-4c2e", turn * 104_729)), 0.1),
        (|turn| (json!({"command": "pytest"}), format!("{} failed in 2.5s", 200 - turn)), 0.1),
        (|_| (json!({"job": 7}), "The build is running.".into()), 1.0),
        (|_| (json!({"job": 7}), "Nothing so far.".into()), 5.0),
        (|turn| (json!({"job": 7}), json!({"iteration": turn}).to_string()), 0.1),
        (|turn| (json!({"job": 7}), format!("{} bytes from 00:11:22:33:44:55", 1_700_000_000 + turn)), 0.1),
        (|turn| (json!({"command": format!("step {turn}")}), format!("output {turn}")), 0.1),
        (|turn| (json!({"job": 7}), format!("{turn}% done")), 0.1),
        (|turn| (json!({"id": turn}), "ok".into()), 0.1),
        (|turn| (json!({"content": format!("line {turn}"), "text": "x"}), "ok".into()), 0.1),
        (|_| (json!({"job": 7}), "pending".into()), 30.0),
    ];
    for ((step, gap), dialect) in cases.iter().flat_map(|case| (0..4).map(move |dialect| (case, dialect))) {
        let rig = [Mock::playing([Script::ok()]).behind("").await];
        for turns in 0..45 {
            let got = conversations(turns, step)[dialect].clone().agent("a").to(&rig[0]).await;
            assert_eq!(got.status, 200, "dialect {dialect}, {:?}", step(1));
            pause(*gap).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn samples_batches_and_polls_are_never_stopped() {
    let named = |text: String| chat(&text).agent("a");
    let rig = [same_answer_provider().behind(PRICES).await];
    for _ in 0..3 {
        assert_eq!(answered(&all(&rig[0], vec![named("Sample.".into()); 64]).await), 64);
    }
    assert_eq!(
        stopped_at(&rig, 0.0, |item| named(format!("Classify invoice {} of 2027-01-{:02}.", 1000 + item, item % 28)))
            .await,
        None
    );
    assert_eq!(
        stopped_at(&rig, 0.0, |call| named(if call % 2 == 0 {
            "What next?".into()
        } else {
            format!("Do item {call}.")
        }))
        .await,
        None
    );
    assert_eq!(stopped_at(&rig, 25.0, |_| named("Any news?".into())).await, None);
    assert_eq!(
        stopped_at(&rig, 0.0, |host| named(format!("Who has 00:11:22:33:{:02}:{:02}?", host / 60, host % 60))).await,
        None
    );
    for question in 0..32 {
        assert_eq!(answered(&all(&rig[0], vec![named(format!("Best of eight: {question}")); 8]).await), 8);
    }
    let creative = [Mock::new(|index, _| saying(&format!("Poem {index}"), index)).behind("").await];
    assert_eq!(stopped_at(&creative, 0.0, |_| named("Write a poem.".into())).await, None);
    let costly = [Mock::playing([Script::using(100_000, 10_000).after(5.0)]).behind(PRICES).await];
    assert_eq!(stopped_at(&costly, 0.0, |item| named(format!("Item {item}")).profile("batch")).await, None);
    let refused = [same_answer_provider().behind(&crate::queueing::limited("rpd = 1")).await];
    assert_eq!(stopped_at(&refused, 0.0, |_| named("Again.".into())).await, None);
    assert!(
        [&rig, &creative, &costly, &refused].iter().all(|[rig]| rig.events_starting_with("GuardTripped").is_empty())
    );
}

#[tokio::test(start_paused = true)]
async fn a_loop_stop_follows_warnings_expires_can_be_reset_and_delays_batch_calls() {
    let rig = [same_answer_provider().behind("").await];
    let stuck = || chat("Again.").agent("looper");
    let mut warned = 0;
    while let got = stuck().to(&rig[0]).await
        && got.status == 200
    {
        warned += usize::from(got.header("x-tidegate-warning").contains("a loop"));
    }
    let listed = get("/tidegate/v1/guards").to(&rig[0]).await.json()["stopped"][0].take();
    assert_eq!((warned, &listed["name"], &listed["guard"]), (10, &json!("looper"), &json!("loop")));
    pause(200.0).await;
    assert_eq!(stuck().to(&rig[0]).await.header("retry-after"), "100");
    let batch = stuck().profile("batch").to(&rig[0]).await;
    assert!(batch.status == 200 && (100.0..101.0).contains(&batch.took), "{batch:?}");

    assert!(stopped_at(&rig, 0.0, |_| stuck()).await.is_some());
    assert_eq!(get("/tidegate/v1/guards/looper").method(Method::DELETE).to(&rig[0]).await.json()["reset"], true);
    assert_eq!(stuck().to(&rig[0]).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn the_fleets_spending_can_be_capped_by_the_hour() {
    let rig = Mock::playing([Script::using(1000, 1000)])
        .behind(&crate::budgets::budget("scope = 'fleet'\nperiod = 'hour'\nusd = 0.05"))
        .await;
    for _ in 0..2 {
        assert_eq!(answered(&all(&rig, vec![chat("hi"); 9]).await), 5);
        pause(3600.0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_is_detected_despite_new_ids_and_different_chunking() {
    let chunk = |text: &str| {
        format!("data: {}\n\n", json!({"type": "response.output_text.delta", "item_id": text, "delta": text}))
    };
    let mock = Mock::new(move |index, _| {
        let (first, second) = "Trying again.".split_at(index % 12);
        Script::stream().send(chunk(first)).send(chunk(second)).send("data: {\"type\":\"response.completed\"}\n\n")
    });
    let turn = |turn: usize| {
        let output = json!({"type": "function_call_output", "call_id": format!("call_{turn}"), "output": "error 2"});
        post("/v1/responses", json!({"previous_response_id": format!("resp_{turn}"), "input": [output]}).to_string())
            .task("t")
    };
    assert!(stopped_at(&[mock.behind("").await], 0.1, turn).await.is_some_and(|at| at < 30));
}

#[tokio::test(start_paused = true)]
async fn repeatedly_cancelling_a_slow_call_is_not_treated_as_a_loop() {
    let opening = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\"}}]}\n\n";
    let content = "data: {\"choices\":[{\"delta\":{\"content\":\"Well,\"}}]}\n\n";
    let stalling = |events: &str| Script::stream().send(events).wait(100.0);
    let mock = Mock::new(move |index, _| stalling(if index < 4 { opening } else { content }));
    let rig = mock.behind("[guards]\nloop_calls = 2").await;
    for _ in 0..8 {
        let call = chat("Think hard.").agent("a").spawn(&rig);
        pause(12.0).await;
        call.abort();
        pause(0.1).await;
    }
    assert_eq!((mock.seen().len(), rig.events_starting_with("GuardTripped").len()), (8, 0));
}
