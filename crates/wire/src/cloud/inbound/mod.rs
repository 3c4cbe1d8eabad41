//! Requests from programs that were written for Bedrock or Vertex. Each becomes a request to the model's own vendor,
//! and its reply is put back in the cloud's form.

mod encoder;
mod error;
mod path;
mod request;

pub use encoder::FrameEncoder;
pub use error::bedrock_error;
pub use request::input_tokens;

use super::{Cloud, CloudScope};
use crate::{Dialect, Operation};

/// What a request to one of a cloud's paths asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CloudRequest {
    scope: CloudScope,
    action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Action {
    /// Bedrock's call in the model's own format, which only the body tells.
    Invoke {
        model: String,
        streamed: bool,
    },
    Converse {
        model: String,
        streamed: bool,
    },
    BedrockCount {
        model: String,
    },
    VertexClaude {
        model: String,
        streamed: bool,
    },
    VertexClaudeCount,
    /// `path` is that of the same operation in Gemini's own API.
    VertexGemini {
        path: String,
        is_count: bool,
    },
    /// Passed through without queueing.
    Forward {
        path: String,
        operation: Operation,
    },
}

impl CloudRequest {
    pub fn cloud(&self) -> Cloud {
        self.scope.cloud
    }

    /// The dialect of an error that Tidegate writes. For Bedrock, [`bedrock_error`] then converts it.
    pub fn dialect(&self) -> Dialect {
        match (&self.action, self.scope.cloud) {
            (Action::VertexGemini { .. } | Action::Forward { .. }, Cloud::Vertex) => Dialect::Gemini,
            _ => Dialect::Anthropic,
        }
    }

    pub fn is_billable(&self) -> bool {
        !matches!(
            self.action,
            Action::BedrockCount { .. }
                | Action::VertexClaudeCount
                | Action::VertexGemini { is_count: true, .. }
                | Action::Forward { operation: Operation::Free, .. }
        )
    }
}
