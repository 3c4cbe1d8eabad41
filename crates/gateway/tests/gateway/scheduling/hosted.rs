//! A vendor's prompt cache: few writes, and conversations that finish while they are warm.

use serde_json::json;
use tidegate_sim::{Api, Fleet, PromptCache, Provider, Spec};

use super::workload::Workload;
use crate::client::{TestRequest, all, answered, post};
use crate::harness::{Rig, settings, to_sim};
use crate::mock::{Mock, Script, pause};

const AGENTS: Fleet = Fleet { api: Api::Messages, named: true, streamed: true, step_chars: 400, ..Fleet::DEFAULT };

fn caching() -> Spec {
    Spec { prompt_cache: PromptCache::Hosted, latency: 2.0, spread: 0.0, first_token: 0.5, ..Spec::DEFAULT }
}

/// A call whose system prompt of about 2,000 tokens is marked for the cache.
fn marked(system: &str, question: usize) -> TestRequest {
    let system = json!([{"type": "text", "text": system.repeat(2000), "cache_control": {"type": "ephemeral"}}]);
    let messages = json!([{"role": "user", "content": format!("question {question}")}]);
    post("/v1/messages", json!({"model": "m", "max_tokens": 9, "system": system, "messages": messages}).to_string())
}

fn reply(read: u64, written: u64) -> Script {
    let usage = json!({"input_tokens": 9, "output_tokens": 1,
        "cache_read_input_tokens": read, "cache_creation_input_tokens": written});
    let message = json!({"type": "message", "content": [{"type": "text", "text": "hi"}], "usage": usage});
    Script::status(200, &message.to_string()).after(1.0)
}

fn whole_seconds(mock: &Mock) -> Vec<u64> {
    mock.times().iter().map(|at| *at as u64).collect()
}

#[tokio::test(start_paused = true)]
async fn a_fan_out_writes_its_prefix_once_and_is_charged_only_for_the_rest() {
    // A stream shows when the prefix can be read. Any other reply shows that only when it ends.
    for (streamed, max_seconds) in [(true, 7.1), (false, 8.1)] {
        let fleet = Fleet { agents: 30, calls: 3, shared_chars: 40_000, streamed, ..AGENTS };
        let outcome = Workload::of(Spec { input_tpm: Some(100_000), ..caching() }, fleet).through_tidegate().await;
        let (report, stats) = (outcome.report, outcome.stats);
        assert!(report.seconds < max_seconds && stats.throttled == 0, "{streamed}: {} {stats:?}", report.seconds);
        assert!(stats.written_tokens < 2 * 10_000 + 30 * 3 * 100, "{stats:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn warm_conversations_finish_before_new_ones_begin() {
    let fleet = Fleet { agents: 24, calls: 8, opening_chars: 24_000, ..AGENTS };
    let outcome = Workload::of(Spec { input_tpm: Some(100_000), ..caching() }, fleet).through_tidegate().await;
    let (report, stats) = (outcome.report, outcome.stats);
    assert_eq!(report.tasks_done, 24, "{stats:?}");
    assert!(report.mean_task_seconds < 0.6 * report.seconds, "{} {}", report.mean_task_seconds, report.seconds);
}

#[tokio::test(start_paused = true)]
async fn a_new_conversation_is_not_starved_by_warm_ones() {
    let provider = Provider::new(Spec { input_tpm: Some(30_000), ..caching() });
    let rig = Rig::new(settings(""), to_sim(&provider)).await;
    let fleet = Fleet { agents: 20, calls: 1, tasks: 400, shared_chars: 8000, ..AGENTS };
    let (workload, gateway) = (Workload::of(caching(), fleet), rig.clone());
    let newcomer = async {
        pause(100.0).await;
        assert!(rig.engine.activity().waiting > 5, "warm calls alone use the whole limit");
        let body = json!({"model": "sim", "max_tokens": 9, "cache_control": {"type": "ephemeral"},
            "messages": [{"role": "user", "content": "word ".repeat(1000)}]});
        post("/v1/messages", body.to_string()).without("authorization").key("simulated").to(&rig).await
    };
    tokio::select! {
        _ = workload.run(&provider, move || gateway.connect()) => panic!("the fleet finished first"),
        reply = newcomer => assert!(reply.status == 200 && (5.0..60.0).contains(&reply.took), "{}", reply.took),
    }
}

#[tokio::test(start_paused = true)]
async fn another_call_takes_the_place_of_a_writer_that_fails_or_stalls() {
    for (first, times) in
        [(Script::error(400, "bad").after(1.0), [0, 1, 2, 2]), (reply(0, 0).after(99.0), [0, 3, 4, 4])]
    {
        let mock = Mock::playing([first, reply(0, 2000), reply(2000, 0)]);
        let rig = mock.behind("").await;
        all(&rig, (0..4).map(|question| marked("word ", question))).await;
        assert_eq!(whole_seconds(&mock), times);
        assert_eq!(rig.events_starting_with("Held { why: \"waiting for the cache").len(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn slow_replies_hold_the_others_only_briefly_and_within_their_timeouts() {
    for (timeout, times) in [("600", [0, 3, 6, 6]), ("30", [0, 1, 1, 1])] {
        let mock = Mock::playing([reply(0, 2000).after(27.0)]);
        let calls = (0..4).map(|question| marked("word ", question).header("x-stainless-read-timeout", timeout));
        assert_eq!(answered(&all(&mock.behind("").await, calls).await), 4);
        assert_eq!(whole_seconds(&mock), times);
    }
}

#[tokio::test(start_paused = true)]
async fn waits_for_nested_prefixes_do_not_add_up() {
    let block = |text: String| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let call = |number: usize| {
        let system = [block("word ".repeat(4000)), block(format!("{} ", number / 4).repeat(1000))];
        let messages = json!([{"role": "user", "content": [block(format!("{} ", number / 2).repeat(1000))]}]);
        post("/v1/messages", json!({"model": "m", "max_tokens": 9, "system": system, "messages": messages}).to_string())
    };
    let mock = Mock::playing([reply(0, 2000)]);
    all(&mock.behind("").await, (0..12).map(call)).await;
    assert_eq!(whole_seconds(&mock).iter().max(), Some(&1));
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_ignores_marks_is_waited_for_only_once() {
    let mock = Mock::playing([reply(0, 0)]);
    let rig = mock.behind("").await;
    for system in ["word ", "other "] {
        all(&rig, (0..3).map(|question| marked(system, question))).await;
    }
    assert_eq!(whole_seconds(&mock), [0, 1, 1, 2, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn no_call_waits_for_another_tenant_or_if_it_is_interactive_or_shares_nothing() {
    let mock = Mock::playing([reply(0, 2000)]);
    let rig = mock.behind("[providers.a]\nkind = 'anthropic'\napi_key_env = 'KEY'").await;
    let _writer = marked("word ", 0).spawn(&rig);
    pause(0.1).await;
    let calls = [
        marked("word ", 1).key("another tenant"),
        marked("word ", 2).profile("interactive"),
        marked("other ", 3),
        marked("word ", 4),
    ];
    all(&rig, calls).await;
    assert_eq!(whole_seconds(&mock), [0, 0, 0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn among_equal_targets_a_call_goes_where_its_prefix_is_warm() {
    let mock = Mock::playing([reply(0, 2000)]);
    let provider = |name| format!("[providers.{name}]\nkind = 'anthropic'\nbase_url = 'https://{name}.example.com'\n");
    let rig = mock.behind(&(provider("a") + &provider("b") + "[routes.m]\ntargets = [['a/m', 'b/m']]")).await;
    for question in 0..12 {
        assert_eq!(marked("word ", question).to(&rig).await.status, 200);
    }
    assert!(mock.seen().iter().all(|seen| seen.host == mock.seen()[0].host));
}
