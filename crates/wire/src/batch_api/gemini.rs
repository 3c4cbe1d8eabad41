//! Gemini's batch API. A job is a long-running operation on an uploaded file of calls to one model.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{
    BatchError, BatchProtocol, JobLimits, JobState, JobStatus, Outcome, ResultLine, count, page_path, text, value_at,
};

const RPC_CANCELLED: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gemini {
    pub(super) embeds: bool,
    /// The version that the requests name, such as `v1`. A model or a field may exist in only one.
    pub(super) version: String,
}

#[derive(Deserialize)]
struct Line<'a> {
    key: String,
    #[serde(borrow)]
    response: Option<&'a RawValue>,
    #[serde(alias = "status")]
    error: Option<&'a RawValue>,
}

fn code_of(error: &str) -> u64 {
    count(&value_at(error, &["code"]))
}

/// Reads a `google.rpc.Status`, whose code is gRPC's and not HTTP's.
fn read_error(error: &str) -> BatchError {
    let status = match code_of(error) {
        3 | 9 | 11 | 12 => 400,
        16 => 401,
        7 => 403,
        5 => 404,
        8 => 429,
        14 => 503,
        http @ 400..600 => http as u16,
        _ => 500,
    };
    BatchError::embedded(status, error)
}

impl BatchProtocol for Gemini {
    /// Gemini limits only a job's size. A job that expires returns nothing, so its requests are limited here too.
    fn limits(&self) -> JobLimits {
        JobLimits { requests: 50_000, bytes: 2_000_000_000 }
    }

    fn request_line(&self, key: &str, body: &str) -> String {
        format!(r#"{{"key":"{key}","request":{body}}}"#)
    }

    fn files_path(&self) -> Option<String> {
        Some(format!("/upload/{}/files", self.version))
    }

    fn file_path(&self, id: &str) -> Option<String> {
        Some(self.job_path(id))
    }

    fn create_path(&self, model: &str) -> String {
        let action = if self.embeds { "asyncBatchEmbedContent" } else { "batchGenerateContent" };
        format!("/{}/models/{model}:{action}", self.version)
    }

    fn create_body(&self, name: &str, file: &str) -> Option<Value> {
        Some(json!({"batch": {"displayName": name, "inputConfig": {"fileName": file}}}))
    }

    fn job_path(&self, id: &str) -> String {
        format!("/{}/{id}", self.version)
    }

    fn cancel_path(&self, id: &str) -> String {
        self.job_path(id) + ":cancel"
    }

    fn list_path(&self, cursor: Option<&str>) -> String {
        page_path(format!("/{}/batches?pageSize=100", self.version), "pageToken", cursor)
    }

    fn read_job(&self, job: &Value) -> Option<JobStatus> {
        let batch = &job["metadata"];
        let state = match batch["state"].as_str().unwrap_or_default().rsplit('_').next()? {
            "SUCCEEDED" => JobState::Completed,
            "EXPIRED" => JobState::Expired,
            "CANCELLED" => JobState::Cancelled,
            "FAILED" => JobState::Failed,
            _ => JobState::Running,
        };
        let file = text(&batch["output"]["responsesFile"]).or_else(|| text(&job["response"]["responsesFile"]));
        Some(JobStatus {
            id: text(&job["name"])?,
            state,
            label: text(&batch["displayName"]),
            created: None,
            requests: count(&batch["batchStats"]["requestCount"]),
            succeeded: count(&batch["batchStats"]["successfulRequestCount"]),
            results: file.map(|file| format!("/{}/{file}:download?alt=media", self.version)).into_iter().collect(),
            errors: job
                .get("error")
                .filter(|error| error.is_object())
                .map(|error| read_error(&error.to_string()))
                .into_iter()
                .collect(),
        })
    }

    fn read_page(&self, page: &Value) -> Option<(Vec<JobStatus>, Option<String>)> {
        // An empty list is left out.
        let jobs = page.as_object()?.get("operations").and_then(Value::as_array).into_iter().flatten();
        Some((jobs.map(|job| self.read_job(job)).collect::<Option<_>>()?, text(&page["nextPageToken"])))
    }

    fn read_result<'a>(&self, line: &'a [u8]) -> Option<ResultLine<'a>> {
        let Line { key, response, error } = serde_json::from_slice(line).ok()?;
        let outcome = match (response, error) {
            (Some(body), _) => Outcome::Answer { request_id: None, body },
            (None, Some(error)) if code_of(error.get()) == RPC_CANCELLED => Outcome::NotRun,
            (None, error) => Outcome::Error(read_error(error?.get())),
        };
        Some(ResultLine { key, outcome })
    }
}
