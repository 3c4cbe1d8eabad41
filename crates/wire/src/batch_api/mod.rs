//! The vendors' batch APIs: their limits and paths, the requests that they take and the replies that they give.

mod anthropic;
mod error;
mod gemini;
mod openai;

pub use error::{BatchError, ErrorReply};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tidegate_policy::Time;

use crate::json::Node;
use crate::{Api, Dialect, Endpoint};

/// The most that one job takes.
#[derive(Clone, Copy)]
pub struct JobLimits {
    /// In the unit of [`BatchProtocol::weight`].
    pub requests: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    /// The vendor may still refuse the job for want of room in its queue.
    Validating,
    Running,
    Completed,
    Expired,
    Cancelled,
    Failed,
}

#[derive(Debug)]
pub struct JobStatus {
    pub id: String,
    pub state: JobState,
    /// What tells whose job this is: OpenAI's input file, or Gemini's display name. Anthropic has nothing of the kind.
    pub label: Option<String>,
    /// `None` if the vendor's listing is not in the order of creation.
    pub created: Option<Time>,
    pub requests: u64,
    pub succeeded: u64,
    /// The paths from which to download the results.
    pub results: Vec<String>,
    /// Why the job failed.
    pub errors: Vec<BatchError>,
}

pub enum Outcome<'a> {
    Answer {
        request_id: Option<String>,
        body: &'a RawValue,
    },
    Error(BatchError),
    /// The job expired or was cancelled before the request was run.
    NotRun,
}

pub struct ResultLine<'a> {
    pub key: String,
    pub outcome: Outcome<'a>,
}

pub trait BatchProtocol {
    fn limits(&self) -> JobLimits;

    /// How many times a request counts against the limit on requests.
    fn weight(&self, _body: &str) -> u64 {
        1
    }

    /// One request of a job. `key` has at most 64 letters, digits and hyphens.
    fn request_line(&self, key: &str, body: &str) -> String;

    /// The path of the collection of uploaded files. `None` if a job's requests are sent inline.
    fn files_path(&self) -> Option<String>;

    /// The path of one uploaded file.
    fn file_path(&self, _id: &str) -> Option<String> {
        None
    }

    fn create_path(&self, model: &str) -> String;

    /// The body that creates a job called `name` from an uploaded file. `None` if the requests are sent inline.
    fn create_body(&self, _name: &str, _file: &str) -> Option<Value> {
        None
    }

    fn job_path(&self, id: &str) -> String;

    fn cancel_path(&self, id: &str) -> String {
        self.job_path(id) + "/cancel"
    }

    fn list_path(&self, cursor: Option<&str>) -> String;

    fn read_job(&self, job: &Value) -> Option<JobStatus>;

    /// The jobs on a page of the listing, and the cursor of the next page. `None` if this is not such a page.
    fn read_page(&self, page: &Value) -> Option<(Vec<JobStatus>, Option<String>)> {
        let jobs: Vec<_> = page["data"].as_array()?.iter().map(|job| self.read_job(job)).collect::<Option<_>>()?;
        let cursor = jobs.last().filter(|_| page["has_more"] == true).map(|job| job.id.clone());
        Some((jobs, cursor))
    }

    fn read_result<'a>(&self, line: &'a [u8]) -> Option<ResultLine<'a>>;
}

/// A batch API, for one kind of call.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BatchApi {
    OpenAi(openai::OpenAi),
    Anthropic,
    Gemini(gemini::Gemini),
}

impl BatchApi {
    /// The batch API that takes the calls of `api` at `path`, if there is one.
    pub fn of(api: Api, path: &str, is_azure: bool) -> Option<BatchApi> {
        let openai = |url: &str| Some(BatchApi::OpenAi(openai::OpenAi { url: url.into(), is_azure }));
        match api {
            Api::Chat => openai("/v1/chat/completions"),
            Api::Completions => openai("/v1/completions"),
            Api::Embeddings => openai(openai::EMBEDDINGS),
            Api::Responses if !path.contains("/compact") => openai("/v1/responses"),
            Api::Messages => Some(BatchApi::Anthropic),
            Api::Generate | Api::GeminiEmbeddings if !path.contains("/tunedModels/") && !path.contains(":batch") => {
                let version = path.split('/').nth(1).filter(|first| first.starts_with("v1")).unwrap_or("v1beta");
                Some(BatchApi::Gemini(gemini::Gemini { embeds: api == Api::GeminiEmbeddings, version: version.into() }))
            }
            _ => None,
        }
    }

    pub fn endpoint(&self) -> Endpoint {
        match self {
            BatchApi::OpenAi(openai) => Endpoint { azure: openai.is_azure, ..Endpoint::at(Dialect::OpenAi) },
            BatchApi::Anthropic => Endpoint::at(Dialect::Anthropic),
            BatchApi::Gemini(_) => Endpoint::at(Dialect::Gemini),
        }
    }

    pub fn protocol(&self) -> &dyn BatchProtocol {
        match self {
            BatchApi::OpenAi(openai) => openai,
            BatchApi::Anthropic => &anthropic::Anthropic,
            BatchApi::Gemini(gemini) => gemini,
        }
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(Into::into)
}

/// The value at `path` in an error. The error is never read as one `Value`, which cannot hold half a surrogate pair, as
/// a message that quotes the prompt may have.
fn value_at(json: &str, path: &[&str]) -> Value {
    let found = path.iter().try_fold(json, |json, name| field(json, name));
    found.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

/// The JSON of an object's field, unless it is null.
fn field<'a>(json: &'a str, name: &str) -> Option<&'a str> {
    Some(Node::parse(json.as_bytes()).ok()?.fields().ok()?.get(name)?.raw())
}

/// A count, which Gemini writes as text.
fn count(value: &Value) -> u64 {
    value.as_u64().or_else(|| value.as_str()?.parse().ok()).unwrap_or(0)
}

/// The first page's path, or that of the page at `cursor`.
fn page_path(first_page: String, parameter: &str, cursor: Option<&str>) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    match cursor {
        Some(cursor) => format!("{first_page}&{parameter}={}", cursor.bytes().map(escape).collect::<String>()),
        None => first_page,
    }
}
