//! Budgets and guards.

use tidegate_sim::Api;

use super::{ApiVariant, PROVIDERS, text_variants, variants};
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
    for variant in variants() {
        let each = if variant.api == Api::Embeddings { 0.002 } else { 0.01 };
        let mock = Mock::playing([variant.answer_using(1000, 1000, 1.0)]);
        let rigs = Site::new(mock.dial()).three(&dollars(10.5 * each)).await;
        let replies = spread(&rigs, vec![variant.ask(&page()); 60]).await;
        pause(1.0).await;
        let sent = mock.seen().len();
        assert!((10..=11).contains(&sent) && answered(&replies) == sent, "{sent}");
        assert!((spent(&rigs[1]).await - sent as f64 * each).abs() < 1e-9);
        let refused = |got| variant.is_sdk_readable_error(got) && got.verdict() == (429, "budget", "false");
        assert!(replies.iter().all(|got| got.status == 200 || refused(got)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_with_no_price_is_not_free() {
    for variant in variants() {
        let mock = Mock::playing([variant.answer(0.0)]);
        let rig = mock.behind(&dollars(5.0)).await;
        assert_eq!(variant.ask_model("new", "hi").to(&rig).await.status, 200);
        assert!(spent(&rig).await > 0.0);
        let refusing = mock.behind(&(dollars(5.0) + "[unknown_models]\nrefuse = true")).await;
        let got = variant.ask_model("new", "hi").to(&refusing).await;
        assert_eq!((got.verdict(), mock.seen().len()), ((429, "budget", "false"), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_usage_never_arrives_still_costs_its_input() {
    for variant in variants() {
        let [content, _] = variant.stream_halves(1000, 1000);
        let mut unmetered = variant.whole(0, 0);
        unmetered.as_object_mut().unwrap().retain(|field, _| !field.starts_with("usage"));
        let silent = match variant.streamed {
            true => Script::stream().send(content).then_break(),
            false => Script::status(200, &unmetered.to_string()),
        };
        for script in [silent, variant.answer_using(1000, 1000, 100.0)] {
            let rig = Mock::playing([script]).behind(&dollars(5.0)).await;
            let call = variant.ask(&page()).spawn(&rig);
            pause(2.0).await;
            call.abort();
            pause(100.0).await;
            let usd = spent(&rig).await;
            assert!((0.0017..0.015).contains(&usd), "{usd}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_stops_only_its_own_task() {
    async fn stopped_at(variant: ApiVariant, prompt: fn(usize) -> String) -> Option<usize> {
        let rig = Mock::playing([variant.answer(0.2)]).behind(PROVIDERS).await;
        for call in 0..60 {
            let got = variant.ask(&prompt(call)).task("this").to(&rig).await;
            if got.status != 200 {
                assert!(got.verdict() == (429, "guard", "false") && variant.is_sdk_readable_error(&got), "{got:?}");
                assert_eq!(variant.ask(&prompt(call)).task("another").to(&rig).await.status, 200);
                return Some(call);
            }
        }
        None
    }
    for variant in text_variants() {
        assert!(stopped_at(variant, |_| "Fix the build.".into()).await.is_some_and(|call| call < 30));
        assert_eq!(stopped_at(variant, |call| format!("Fix {}.rs", "file".repeat(call + 1))).await, None);
    }
}
