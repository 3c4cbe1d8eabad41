//! The batch APIs' jobs and result lines.

use http::StatusCode;
use tidegate_wire::batch_api::{BatchApi, BatchError, BatchProtocol, Outcome};

use super::*;

pub fn check(input: &[u8]) {
    check_error(&BatchError::from_reply(StatusCode::BAD_REQUEST, &HeaderMap::new(), input, NOW));
    let (value, text) = (value_of(input), str::from_utf8(input).ok().filter(|_| is_json(input)));
    for api in [Api::Embeddings, Api::Messages, Api::Generate] {
        let batch_api = BatchApi::of(api, "/v1beta/models/m:generateContent", false).unwrap();
        let protocol = batch_api.protocol();
        match protocol.read_result(input).map(|line| line.outcome) {
            Some(Outcome::Answer { body, .. }) => assert_json(body.get().as_bytes()),
            Some(Outcome::Error(error)) => check_error(&error),
            _ => {}
        }
        value.iter().for_each(|value| check_jobs(protocol, value));
        text.iter().for_each(|text| check_lines_around(api, protocol, text.trim()));
    }
}

fn check_error(error: &BatchError) {
    assert!(!error.message.is_empty() && error.wait.is_none_or(|wait| wait.is_finite() && wait >= 0.0), "{error:?}");
}

fn check_jobs(protocol: &dyn BatchProtocol, reply: &Value) {
    let (listed, cursor) = protocol.read_page(reply).unwrap_or_default();
    let next_page = protocol.list_path(cursor.as_deref());
    assert!(next_page.split('&').count() <= 2 && !next_page.contains(['#', ' ']), "{next_page}");
    for job in listed.into_iter().chain(protocol.read_job(reply)) {
        assert!(!job.id.is_empty() && job.created.is_none_or(|time| time.0.is_finite()));
        job.errors.iter().for_each(check_error);
    }
}

/// Whatever JSON a request, an answer or an error is, its line is read. An unread answer would be paid for again.
fn check_lines_around(api: Api, protocol: &dyn BatchProtocol, json: &str) {
    if !json.starts_with('{') {
        return;
    }
    let request = protocol.request_line("k", json);
    assert!(protocol.weight(json) <= json.len() as u64);
    assert_eq!(scan_batch_call(request.as_bytes()).is_some(), scan(api, json.as_bytes()).is_ok());
    let [answer, error] = match api {
        Api::Messages => [
            r#"{"custom_id":"k","result":{"type":"succeeded","message":JSON}}"#,
            r#"{"custom_id":"k","result":{"type":"errored","error":JSON}}"#,
        ],
        Api::Generate => [r#"{"key":"k","response":JSON}"#, r#"{"key":"k","error":JSON}"#],
        _ => [
            r#"{"custom_id":"k","response":{"status_code":200,"body":{"data":JSON}}}"#,
            r#"{"custom_id":"k","response":{"status_code":200,"body":{"error":JSON}}}"#,
        ],
    }
    .map(|line| line.replace("JSON", json));
    let outcome = protocol.read_result(answer.as_bytes()).unwrap().outcome;
    assert!(matches!(outcome, Outcome::Answer { body, .. } if body.get().contains(json)));
    assert!(!matches!(protocol.read_result(error.as_bytes()).unwrap().outcome, Outcome::Answer { .. }));
}
