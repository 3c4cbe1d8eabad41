//! Answers that are replayed for an idempotency key or served from the cache.

use super::{ApiVariant, PROVIDERS, text_variants, variants};
use crate::client::spread;
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

#[tokio::test(start_paused = true)]
async fn an_idempotency_key_allows_one_provider_call_per_tenant_and_rejects_another_body() {
    for variant in variants() {
        let mock = Mock::playing([variant.answer(3.0)]);
        let rigs = Site::new(mock.dial()).three(PROVIDERS).await;
        let keyed = |text| variant.ask(text).header("idempotency-key", "order-17");
        let mut replies = spread(&rigs, vec![keyed("hi"); 6]).await;
        replies.extend(spread(&rigs, vec![keyed("hi"); 3]).await);
        assert!(replies.iter().all(|got| got.status == 200 && got.body == replies[0].body));
        let conflict = keyed("another").to(&rigs[1]).await;
        assert!(conflict.status == 422 && variant.is_sdk_readable_error(&conflict), "{conflict:?}");
        assert_eq!(mock.seen().len(), 1);
        let stranger = variant.with_key(keyed("hi"), "sk-another-tenant").to(&rigs[2]).await;
        assert_eq!((stranger.status, stranger.header("x-tidegate-replayed"), mock.seen().len()), (200, "", 2));
    }
}

fn cached(variant: ApiVariant) -> String {
    format!("{}cache = 'semantic'", ApiVariant::route(&[variant.provider()]))
}

#[tokio::test(start_paused = true)]
async fn the_cache_answers_only_the_same_tenants_same_question() {
    for variant in text_variants() {
        let rig = Mock::playing([variant.answer(0.1), Script::error(429, "insufficient_quota")])
            .behind(&cached(variant))
            .await;
        let ask = |text| variant.ask_model("smart", text);
        let fresh = ask("What is the capital of Norway?").to(&rig).await;
        pause(1.0).await;
        for (text, hit) in [("What is the capital of Norway?", "exact"), ("what's the capital of Norway", "semantic")] {
            let got = ask(text).to(&rig).await;
            assert_eq!((got.header("x-tidegate-cache"), &got.body), (hit, &fresh.body));
        }
        let other_form = ApiVariant { streamed: !variant.streamed, ..variant };
        for miss in [
            variant.with_key(ask("What is the capital of Norway?"), "sk-another-tenant"),
            ask("What is not the capital of Norway?"),
            ask("What is the capital of Sweden?"),
            other_form.ask_model("smart", "What is the capital of Norway?"),
        ] {
            assert_eq!(miss.to(&rig).await.status, 429);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn truncated_answers_are_not_cached() {
    for variant in text_variants() {
        let cut_off = |text: String| {
            let endings = [
                (r#""stop""#, r#""length""#),
                ("completed", "incomplete"),
                ("end_turn", "max_tokens"),
                ("STOP", "MAX_TOKENS"),
            ];
            endings.into_iter().fold(text, |text, (natural, cut)| text.replace(natural, cut))
        };
        let [content, ending] = variant.stream_halves(10, 5);
        let scripts = match variant.streamed {
            true => {
                vec![Script::stream().send(&content).send(cut_off(ending)), Script::stream().send(content).then_break()]
            }
            false => vec![Script::status(200, &cut_off(variant.whole(10, 5).to_string()))],
        };
        for script in scripts {
            let rig = Mock::playing([script, Script::error(429, "insufficient_quota")]).behind(&cached(variant)).await;
            assert_eq!(variant.ask_model("smart", "hi").to(&rig).await.status, 200);
            pause(1.0).await;
            assert_eq!(variant.ask_model("smart", "hi").to(&rig).await.status, 429);
        }
    }
}
