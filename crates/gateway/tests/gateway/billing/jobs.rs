//! A job (work that outlives its request) reserves its maximum cost, and is charged once.

use serde_json::json;

use super::{checked_total_usd, events, fleet_budget, json_reply, set_aside};
use crate::budgets::spent;
use crate::client::{TestRequest, all, answered, get, post};
use crate::keys::Keys;
use crate::mock::{Mock, Script, pause};
use crate::site::Site;

const OWN_KEY: &str = "[providers.main]\nkind = 'openai'\napi_key_env = 'KEY'\n";

fn background(streamed: bool) -> TestRequest {
    let body =
        json!({"model": "m", "input": "hi", "background": true, "stream": streamed, "max_output_tokens": 50_000});
    post("/v1/responses", body.to_string())
}

/// A provider whose background responses each cost 32 cents and finish at `done_at`.
fn background_provider(done_at: f64) -> Mock {
    Mock::new(move |index, seen| {
        let queued = json!({"id": format!("resp_{index}"), "status": "queued", "usage": null});
        match seen.uri.strip_prefix("/v1/responses/") {
            None if seen.body.contains(r#""stream":true"#) => {
                events([json!({"type": "response.created", "response": queued})]).wait(1e5)
            }
            None => json_reply(queued),
            Some(id) if seen.at < done_at => json_reply(json!({"id": id, "status": "in_progress"})),
            Some(id) => json_reply(
                json!({"id": id, "status": "completed", "usage": {"input_tokens": 0, "output_tokens": 40_000}}),
            ),
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_background_response_is_charged_once_whether_it_is_polled_often_or_never() {
    for (polls, streamed) in [(0, false), (20, false), (0, true)] {
        let rig = background_provider(30.0).behind(&fleet_budget(5.0)).await;
        let call = background(streamed).spawn(&rig);
        pause(5.0).await;
        call.abort();
        pause(1.0).await;
        assert!(spent(&rig).await == 0.0 && set_aside(&rig).await >= 0.4);
        for _ in 0..polls {
            all(&rig, vec![get("/v1/responses/resp_0"); 3]).await;
            pause(3.0).await;
        }
        pause(60.0).await;
        assert_eq!((checked_total_usd(&rig).await, set_aside(&rig).await), (0.32, 0.0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_limits_how_many_background_responses_start() {
    let rig = background_provider(30.0).behind(&fleet_budget(1.0)).await;
    assert_eq!(answered(&all(&rig, vec![background(false); 100]).await), 4);
    pause(60.0).await;
    assert_eq!(spent(&rig).await, 1.28);
}

#[tokio::test(start_paused = true)]
async fn a_jobs_reservation_survives_a_restart_and_is_settled_afterwards() {
    for (providers, is_killed) in [(OWN_KEY, true), (OWN_KEY, false), ("", true)] {
        let (site, toml) = (Site::new(background_provider(100.0).dial()), fleet_budget(5.0) + providers);
        let first = site.replica(&toml).await;
        background(false).to(&first).await;
        pause(1.0).await;
        if is_killed {
            site.kill(0);
        }
        first.engine.close().await;
        let second = site.replica(&toml).await;
        pause(20.0).await;
        assert!(spent(&second).await == 0.0 && set_aside(&second).await >= 0.4);
        pause(200.0).await;
        if providers.is_empty() {
            // The caller's API key is never stored, so the job is settled only when the caller sends it again.
            assert_eq!(spent(&second).await, 0.0);
            all(&second, vec![get("/v1/responses/resp_0"); 2]).await;
        }
        assert_eq!((checked_total_usd(&second).await, set_aside(&second).await), (0.32, 0.0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_polled_on_several_replicas_at_once_is_charged_once() {
    let rigs = Site::new(background_provider(0.0).dial()).three(&fleet_budget(5.0)).await;
    background(false).to(&rigs[0]).await;
    pause(1.0).await;
    crate::client::spread(&rigs, vec![get("/v1/responses/resp_0"); 6]).await;
    pause(10.0).await;
    for rig in &rigs {
        assert_eq!((spent(rig).await, set_aside(rig).await), (0.32, 0.0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_the_provider_loses_is_charged_its_maximum_cost() {
    let mock = Mock::playing([json_reply(json!({"id": "resp_0", "status": "queued"})), Script::error(404, "")]);
    let rig = mock.behind(&fleet_budget(5.0)).await;
    background(false).to(&rig).await;
    let held = set_aside(&rig).await;
    pause(1000.0).await;
    assert_eq!((checked_total_usd(&rig).await, set_aside(&rig).await), (held, 0.0));
}

#[tokio::test(start_paused = true)]
async fn a_tidegate_key_can_fetch_only_its_own_jobs() {
    let (keys, mock) = (Keys::new(), background_provider(30.0));
    let [own, other] = ["own", "other"].map(|name| keys.create(name, |_| ()));
    let rig = keys.before(&mock, "").await;
    background(false).key(&own).to(&rig).await;
    for (path, key, status) in [
        ("/v1/responses/resp_0", &own, 200),
        ("/v1/responses/resp_0", &other, 403),
        ("/v1/responses/resp_9", &own, 403),
        ("/v1/files/resp_0", &own, 403),
    ] {
        assert_eq!(get(path).key(key).to(&rig).await.status, status, "{path}");
    }
}

/// A provider whose batches each have ten calls, at half a cent per call.
fn batch_provider() -> Mock {
    let usage = json!({"input_tokens": 1000, "output_tokens": 1000});
    let lines = |line: serde_json::Value| Script::status(200, &format!("{line}\r\n").repeat(10));
    Mock::new(move |_, seen| match (&*seen.uri, seen.at > 100.0) {
        ("/v1/batches", _) | ("/v1/batches/b1", false) => json_reply(json!({"id": "b1", "status": "validating"})),
        ("/v1/batches/b1", true) => json_reply(json!({"id": "b1", "status": "completed", "output_file_id": "out"})),
        ("/v1/files/in/content", _) => {
            lines(json!({"url": "/v1/responses", "body": {"model": "m", "max_output_tokens": 5000}}))
        }
        ("/v1/files/out/content", _) => lines(json!({"response": {"body": {"model": "m", "usage": usage}}})),
        ("/v1/messages/batches/b1", true) => json_reply(json!({"id": "b1", "processing_status": "ended"})),
        ("/v1/messages/batches/b1/results", _) => lines(json!({"result": {"message": {"model": "m", "usage": usage}}})),
        ("/v1beta/batches/b1", true) => {
            let each = json!({"response": {"usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 1000}}});
            json_reply(
                json!({"name": "batches/b1", "done": true, "response": {"inlinedResponses": {"inlinedResponses": vec![each; 10]}}}),
            )
        }
        (uri, _) if uri.starts_with("/v1beta") => json_reply(json!({"name": "batches/b1"})),
        _ => json_reply(json!({"id": "b1", "processing_status": "in_progress"})),
    })
}

#[tokio::test(start_paused = true)]
async fn a_batch_must_fit_the_budget_up_front_and_is_charged_by_its_results() {
    let anthropic = json!({"requests": vec![json!({"params": {"model": "m", "max_tokens": 5000}}); 10]});
    let calls = vec![json!({"request": {"generationConfig": {"maxOutputTokens": 5000}}}); 10];
    let gemini = json!({"batch": {"inputConfig": {"requests": {"requests": calls}}}});
    for ask in [
        post("/v1/batches", r#"{"input_file_id":"in"}"#),
        post("/v1/messages/batches", anthropic.to_string()),
        post("/v1beta/models/m:batchGenerateContent", gemini.to_string()),
    ] {
        let too_small = batch_provider().behind(&fleet_budget(0.19)).await;
        assert_eq!(ask.clone().to(&too_small).await.verdict(), (429, "budget", "false"));
        let rig = batch_provider().behind(&fleet_budget(1.0)).await;
        assert_eq!(ask.to(&rig).await.status, 200);
        assert!((0.2..0.21).contains(&set_aside(&rig).await));
        pause(200.0).await;
        assert_eq!((checked_total_usd(&rig).await, set_aside(&rig).await), (0.05, 0.0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_session_is_charged_as_it_runs_and_refused_new_turns_once_the_budget_is_spent() {
    let mock = Mock::new(|_, seen| {
        let cents = if seen.at < 500.0 { "60" } else { "150" };
        let usage = json!({"input_tokens": 1, "list_cost": {"amount": cents, "currency": "USD"}});
        json_reply(json!({"id": "s1", "status": "idle", "usage": usage}))
    });
    let rig = mock.behind(&fleet_budget(1.0)).await;
    let turn = post("/v1/sessions/s1/events", "{}");
    post("/v1/sessions", "{}").to(&rig).await;
    pause(600.0).await;
    assert!(checked_total_usd(&rig).await == 0.6 && mock.seen().len() < 10, "an idle session is left alone");
    assert_eq!(turn.clone().to(&rig).await.status, 200);
    pause(60.0).await;
    assert_eq!((checked_total_usd(&rig).await, turn.to(&rig).await.status), (1.5, 429));
    assert_eq!(post("/v1/sessions/s1/events", r#"{"events":[{"type":"user.interrupt"}]}"#).to(&rig).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_any_call_with_the_callers_api_key_settles_its_jobs() {
    let (site, toml) = (Site::new(background_provider(10.0).dial()), fleet_budget(1.0));
    let first = site.replica(&toml).await;
    all(&first, vec![background(false); 2]).await;
    first.engine.close().await;
    let second = site.replica(&toml).await;
    pause(100.0).await;
    let got = background(false).to(&second).await;
    assert!(got.status == 200 && got.took < 10.0, "{}", got.took);
    pause(10.0).await;
    assert_eq!(spent(&second).await, 0.96);
}

#[tokio::test(start_paused = true)]
async fn a_job_is_charged_before_its_record_is_deleted() {
    let rig = background_provider(0.0).behind(&fleet_budget(5.0)).await;
    background(false).to(&rig).await;
    get("/v1/responses/resp_0/input_items").method(http::Method::DELETE).to(&rig).await;
    assert_eq!((spent(&rig).await, set_aside(&rig).await), (0.32, 0.0));

    let rig = batch_provider().behind(&fleet_budget(1.0)).await;
    post("/v1/batches", r#"{"input_file_id":"in"}"#).to(&rig).await;
    pause(100.1).await;
    get("/v1/batches/b1").to(&rig).await;
    assert_eq!(spent(&rig).await, 0.0);
    get("/v1/files/out").method(http::Method::DELETE).to(&rig).await;
    assert_eq!((spent(&rig).await, set_aside(&rig).await), (0.05, 0.0));
}
