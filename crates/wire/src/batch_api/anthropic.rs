//! Anthropic's Message Batches API. A job's requests are inline, and a job has no name or metadata.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tidegate_policy::Time;

use super::{
    BatchError, BatchProtocol, JobLimits, JobState, JobStatus, Outcome, ResultLine, count, page_path, text, value_at,
};

const BATCHES: &str = "/v1/messages/batches";

pub(super) struct Anthropic;

#[derive(Deserialize)]
struct Line<'a> {
    custom_id: String,
    #[serde(borrow)]
    result: LineResult<'a>,
}

#[derive(Deserialize)]
struct LineResult<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    message: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

fn status_of_error(error: &str) -> u16 {
    match value_at(error, &["error", "type"]).as_str().unwrap_or_default() {
        "invalid_request_error" => 400,
        "authentication_error" => 401,
        "billing_error" => 402,
        "permission_error" => 403,
        "not_found_error" => 404,
        "request_too_large" => 413,
        "rate_limit_error" => 429,
        "overloaded_error" => 529,
        _ => 500,
    }
}

impl BatchProtocol for Anthropic {
    fn limits(&self) -> JobLimits {
        JobLimits { requests: 100_000, bytes: 256_000_000 }
    }

    fn request_line(&self, key: &str, body: &str) -> String {
        format!(r#"{{"custom_id":"{key}","params":{body}}}"#)
    }

    fn files_path(&self) -> Option<String> {
        None
    }

    fn create_path(&self, _model: &str) -> String {
        BATCHES.into()
    }

    fn job_path(&self, id: &str) -> String {
        format!("{BATCHES}/{id}")
    }

    fn list_path(&self, cursor: Option<&str>) -> String {
        page_path(format!("{BATCHES}?limit=100"), "after_id", cursor)
    }

    fn read_job(&self, job: &Value) -> Option<JobStatus> {
        let (id, counts) = (text(&job["id"])?, &job["request_counts"]);
        let state = match job["processing_status"].as_str()? {
            "ended" if job["cancel_initiated_at"].is_string() => JobState::Cancelled,
            "ended" if count(&counts["expired"]) > 0 => JobState::Expired,
            "ended" => JobState::Completed,
            _ => JobState::Running,
        };
        let created = job["created_at"].as_str().and_then(|time| time.parse::<jiff::Timestamp>().ok());
        Some(JobStatus {
            state,
            label: None,
            created: created.map(|time| Time(time.as_duration().as_secs_f64())),
            requests: counts.as_object()?.values().map(count).fold(0, u64::saturating_add),
            succeeded: count(&counts["succeeded"]),
            // Not `results_url`, which is absolute and could take the API key to another address.
            results: vec![format!("{BATCHES}/{id}/results")],
            errors: Vec::new(),
            id,
        })
    }

    fn read_result<'a>(&self, line: &'a [u8]) -> Option<ResultLine<'a>> {
        let Line { custom_id, result } = serde_json::from_slice(line).ok()?;
        let outcome = match result.kind {
            "succeeded" => Outcome::Answer { request_id: None, body: result.message? },
            "errored" => {
                let error = result.error.map_or("null", RawValue::get);
                Outcome::Error(BatchError::embedded(status_of_error(error), error))
            }
            "canceled" | "expired" => Outcome::NotRun,
            _ => return None,
        };
        Some(ResultLine { key: custom_id, outcome })
    }
}
