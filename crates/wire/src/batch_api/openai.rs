//! The batch API of OpenAI and Azure OpenAI. A job runs an uploaded file of calls to one path and one model.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tidegate_policy::Time;

use super::{
    BatchError, BatchProtocol, ErrorReply, JobLimits, JobState, JobStatus, Outcome, ResultLine, count, field,
    page_path, text, value_at,
};

pub(super) const EMBEDDINGS: &str = "/v1/embeddings";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OpenAi {
    pub(super) url: String,
    pub(super) is_azure: bool,
}

#[derive(Deserialize)]
struct Line<'a> {
    custom_id: String,
    #[serde(borrow)]
    response: Option<Response<'a>>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Response<'a> {
    status_code: u16,
    request_id: Option<String>,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

impl OpenAi {
    fn root(&self) -> &str {
        if self.is_azure { "/openai/v1" } else { "/v1" }
    }
}

impl BatchProtocol for OpenAi {
    fn limits(&self) -> JobLimits {
        JobLimits { requests: 50_000, bytes: 200_000_000 }
    }

    /// The limit of a job of embeddings counts their inputs. A list of numbers is one input, given as tokens.
    fn weight(&self, body: &str) -> u64 {
        #[derive(Deserialize)]
        struct Body<T> {
            input: Vec<T>,
        }
        if self.url != EMBEDDINGS || serde_json::from_str::<Body<u64>>(body).is_ok() {
            return 1;
        }
        serde_json::from_str::<Body<IgnoredAny>>(body).map_or(1, |body| body.input.len() as u64)
    }

    fn request_line(&self, key: &str, body: &str) -> String {
        format!(r#"{{"custom_id":"{key}","method":"POST","url":"{}","body":{body}}}"#, self.url)
    }

    fn files_path(&self) -> Option<String> {
        Some(format!("{}/files", self.root()))
    }

    fn file_path(&self, id: &str) -> Option<String> {
        Some(format!("{}/files/{id}", self.root()))
    }

    fn create_path(&self, _model: &str) -> String {
        format!("{}/batches", self.root())
    }

    fn create_body(&self, name: &str, file: &str) -> Option<Value> {
        let metadata = json!({"name": name});
        Some(json!({"completion_window": "24h", "endpoint": self.url, "input_file_id": file, "metadata": metadata}))
    }

    fn job_path(&self, id: &str) -> String {
        format!("{}/batches/{id}", self.root())
    }

    fn list_path(&self, cursor: Option<&str>) -> String {
        page_path(format!("{}/batches?limit=100", self.root()), "after", cursor)
    }

    fn read_job(&self, job: &Value) -> Option<JobStatus> {
        let state = match job["status"].as_str()? {
            "validating" => JobState::Validating,
            "completed" => JobState::Completed,
            "expired" => JobState::Expired,
            "cancelled" => JobState::Cancelled,
            "failed" => JobState::Failed,
            _ => JobState::Running,
        };
        let files = ["output_file_id", "error_file_id"].into_iter().filter_map(|name| text(&job[name]));
        let errors = job["errors"]["data"].as_array().into_iter().flatten().map(|error| BatchError {
            position: error["line"].as_u64().and_then(|line| line.checked_sub(1)),
            reply: None,
            ..BatchError::embedded(400, &error.to_string())
        });
        Some(JobStatus {
            id: text(&job["id"])?,
            state,
            label: text(&job["input_file_id"]),
            created: job["created_at"].as_f64().filter(|_| !self.is_azure).map(Time),
            requests: count(&job["request_counts"]["total"]),
            succeeded: count(&job["request_counts"]["completed"]),
            results: files.map(|file| format!("{}/files/{file}/content", self.root())).collect(),
            errors: errors.collect(),
        })
    }

    fn read_result<'a>(&self, line: &'a [u8]) -> Option<ResultLine<'a>> {
        let Line { custom_id, response, error } = serde_json::from_slice(line).ok()?;
        let failed = |status, error: &str| {
            let reply = response.as_ref().map(|response| ErrorReply {
                status,
                request_id: response.request_id.clone(),
                body: response.body.map_or("null", RawValue::get).into(),
            });
            Outcome::Error(BatchError { reply: reply.map(Box::new), ..BatchError::embedded(status, error) })
        };
        let outcome = match (&response, error.map(RawValue::get)) {
            (_, Some(error))
                if matches!(value_at(error, &["code"]).as_str(), Some("batch_expired" | "batch_cancelled")) =>
            {
                Outcome::NotRun
            }
            (response, Some(error)) => failed(response.as_ref().map_or(200, |response| response.status_code), error),
            // A failed response of the Responses API comes with a 200.
            (Some(Response { status_code: 200, request_id, body: Some(body) }), None) => {
                match field(body.get(), "error") {
                    Some(error) => failed(200, error),
                    None => Outcome::Answer { request_id: request_id.clone(), body },
                }
            }
            (Some(Response { status_code, body, .. }), None) => {
                failed(*status_code, body.map_or("null", RawValue::get))
            }
            (None, None) => return None,
        };
        Some(ResultLine { key: custom_id, outcome })
    }
}
