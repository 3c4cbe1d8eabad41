//! Image, audio and video calls are charged, and are refused once the budget is spent.

use serde_json::json;

use super::{checked_total_usd, events, fleet_budget, json_reply};
use crate::client::{all, answered, get, post};
use crate::mock::{Mock, Script};

#[tokio::test(start_paused = true)]
async fn media_calls_are_charged_by_reported_usage_or_else_by_an_estimate() {
    let image = || post("/v1/images/generations", r#"{"model":"gpt-image-2","prompt":"a tide"}"#);
    let usage = json!({"input_tokens": 1000, "output_tokens": 1000, "input_tokens_details": {"image_tokens": 0}});
    let form = "--b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nwhisper-1\r\n--b--";
    let speech = json!({"model": "tts-1", "input": "x".repeat(1000)});
    for (ask, reply, usd, is_estimated) in [
        (image(), json_reply(json!({"data": [], "usage": usage})), 0.035, false),
        (image(), events([json!({"type": "image_generation.completed", "usage": usage})]), 0.035, false),
        (post("/v1/audio/transcriptions", form), json_reply(json!({"usage": {"seconds": 600}})), 0.06, false),
        (post("/v1/audio/speech", speech.to_string()), Script::status(200, "sound"), 0.015, true),
        (post("/v1/images/generations", r#"{"model":"dall-e-2","n":3}"#), json_reply(json!({"data": []})), 0.06, true),
        (post("/v1/videos", r#"{"model":"sora-2"}"#), json_reply(json!({"id": "v", "seconds": "12"})), 1.2, true),
        (post("/v1/rerank", r#"{"model":"m"}"#), json_reply(json!({"usage": {"total_tokens": 10_000}})), 0.02, false),
    ] {
        let mock = Mock::playing([Script::error(400, ""), reply]);
        let rig = mock.behind(&fleet_budget(0.01)).await;
        for status in [400, 200, 429] {
            assert_eq!(ask.clone().to(&rig).await.status, status);
        }
        assert_eq!((checked_total_usd(&rig).await, mock.seen().len()), (usd, 2));
        assert_eq!(get("/tidegate/v1/calls").to(&rig).await.json()["calls"][1]["estimated"], is_estimated);
        assert_eq!(post("/v1/batches/b/cancel", "").to(&rig).await.status, 200, "what is free still passes");
    }
}

#[tokio::test(start_paused = true)]
async fn parallel_image_calls_overshoot_a_budget_by_at_most_one_call() {
    let mock = Mock::playing([json_reply(json!({"usage": {"input_tokens": 0, "output_tokens": 5000}})).after(10.0)]);
    let rigs = crate::site::Site::new(mock.dial()).three(&fleet_budget(1.0)).await;
    let ask = post("/v1/images/generations", r#"{"model":"gpt-image-2"}"#);
    assert_eq!(answered(&crate::client::spread(&rigs, vec![ask.clone(); 60]).await), 7);
    assert_eq!(answered(&all(&rigs[1], [ask]).await), 0);
}
