//! Budgets and guards.

use tidegate_sim::Api;

use super::{PROVIDERS, Way, ways, writing_ways};
use crate::budgets::{budget, spent};
use crate::client::{answered, spread};
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

fn dollars(usd: f64) -> String {
    format!("{PROVIDERS}{}", budget(&format!("scope = 'fleet'\nperiod = 'day'\nusd = {usd}")))
}

/// About 1,000 tokens.
fn page() -> String {
    "word ".repeat(900)
}

#[tokio::test(start_paused = true)]
async fn parallel_calls_use_up_a_budget_and_overshoot_it_by_at_most_one() {
    for way in ways() {
        let each = if way.api == Api::Embeddings { 0.002 } else { 0.01 };
        let mock = Mock::playing([way.answer_using(1000, 1000, 1.0)]);
        let rigs = Site::new(mock.dial()).three(&dollars(10.5 * each)).await;
        let replies = spread(&rigs, vec![way.ask(&page()); 60]).await;
        pause(1.0).await;
        let sent = mock.seen().len();
        assert!((10..=11).contains(&sent) && answered(&replies) == sent, "{sent}");
        assert!((spent(&rigs[1]).await - sent as f64 * each).abs() < 1e-9);
        let refused = |got| way.reads_error(got) && got.verdict() == (429, "budget", "false");
        assert!(replies.iter().all(|got| got.status == 200 || refused(got)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_with_no_price_is_not_free() {
    for way in ways() {
        let mock = Mock::playing([way.answer(0.0)]);
        let rig = mock.behind(&dollars(5.0)).await;
        assert_eq!(way.ask_model("new", "hi").to(&rig).await.status, 200);
        assert!(spent(&rig).await > 0.0);
        let refusing = mock.behind(&(dollars(5.0) + "[unknown_models]\nrefuse = true")).await;
        let got = way.ask_model("new", "hi").to(&refusing).await;
        assert_eq!((got.verdict(), mock.seen().len()), ((429, "budget", "false"), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_usage_never_arrives_still_costs_its_input() {
    for way in ways() {
        let [content, _] = way.halves(1000, 1000);
        let mut unmetered = way.whole(0, 0);
        unmetered.as_object_mut().unwrap().retain(|field, _| !field.starts_with("usage"));
        let silent = match way.streamed {
            true => Script::stream().send(content).then_break(),
            false => Script::status(200, &unmetered.to_string()),
        };
        for script in [silent, way.answer_using(1000, 1000, 100.0)] {
            let rig = Mock::playing([script]).behind(&dollars(5.0)).await;
            let call = way.ask(&page()).spawn(&rig);
            pause(2.0).await;
            call.abort();
            pause(100.0).await;
            let usd = spent(&rig).await;
            assert!((0.0017..0.015).contains(&usd), "{usd}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_is_stopped_and_only_its_own_task() {
    async fn stopped_at(way: Way, prompt: fn(usize) -> String) -> Option<usize> {
        let rig = Mock::playing([way.answer(0.2)]).behind(PROVIDERS).await;
        for call in 0..60 {
            let got = way.ask(&prompt(call)).task("this").to(&rig).await;
            if got.status != 200 {
                assert!(got.verdict() == (429, "guard", "false") && way.reads_error(&got), "{got:?}");
                assert_eq!(way.ask(&prompt(call)).task("another").to(&rig).await.status, 200);
                return Some(call);
            }
        }
        None
    }
    for way in writing_ways() {
        assert!(stopped_at(way, |_| "Fix the build.".into()).await.is_some_and(|call| call < 30));
        assert_eq!(stopped_at(way, |call| format!("Fix {}.rs", "file".repeat(call + 1))).await, None);
    }
}
