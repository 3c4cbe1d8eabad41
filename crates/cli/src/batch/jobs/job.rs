//! What is stored about one job at a provider. Each stage is stored before the request that could lead to the next.

use serde::{Deserialize, Serialize};
use tidegate_policy::{Amount, Time, Usage};

use crate::batch::destination::Destination;
use crate::batch::input::ID_PREFIX;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The provider has not been asked to create the job.
    Preparing,
    /// The provider may have created the job.
    Creating(Intent),
    Running {
        id: String,
    },
    /// The job's results are in the output and its cost is in the ledger. Only its file is left to delete.
    Settled,
}

/// What is needed to find a job whose id never arrived.
#[derive(Clone, Serialize, Deserialize)]
pub struct Intent {
    /// The account's newest job just before, and its time by the provider's clock. Ours cannot be older.
    pub newest: Option<(String, Time)>,
}

/// The sums over a job's requests. Tokens and dollars are what the job holds of the budgets.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Size {
    pub requests: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub usd: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// Our name for the job, which no other job has.
    pub name: String,
    pub destination: Destination,
    /// Identifies the address and API key that the job is created with.
    pub account: u64,
    pub size: Size,
    pub stage: Stage,
    /// Set before the upload, so that a file whose id never arrived is looked for.
    pub may_have_file: bool,
    pub file: Option<String>,
    /// We have asked for the job to be cancelled.
    pub is_cancelled: bool,
}

impl Job {
    pub fn may_be_at_provider(&self) -> bool {
        matches!(self.stage, Stage::Creating(_) | Stage::Running { .. })
    }

    /// Whether `name` is our name for the job, or the provider's id.
    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || matches!(&self.stage, Stage::Running { id } if id == name)
    }

    /// The id that the provider knows a request by. Every vendor accepts it, and it shows whose job a result is from.
    pub fn key_of(&self, request_id: &str) -> String {
        format!("{}-{}", self.name, request_id.trim_start_matches(ID_PREFIX))
    }

    pub fn request_id_of(&self, key: &str) -> Option<String> {
        Some(format!("{ID_PREFIX}{}", key.strip_prefix(&self.name)?.strip_prefix('-')?))
    }

    pub fn max_cost(&self) -> Amount {
        Amount { tokens: (self.size.input_tokens + self.size.output_tokens) as f64, usd: self.size.usd }
    }

    pub fn average_usage(&self) -> Usage {
        let Size { requests, input_tokens, output_tokens, .. } = self.size;
        Usage { input: input_tokens / requests, output: output_tokens / requests, ..Usage::default() }
    }
}
