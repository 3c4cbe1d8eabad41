//! Works out which provider, model and batch API a request goes to.

use std::fmt;

use serde::{Deserialize, Serialize};
use tidegate_engine::config::Kind;
use tidegate_engine::{Engine, ProviderModel};
use tidegate_wire::batch_api::BatchApi;
use tidegate_wire::{Api, Dialect, Edits, Scan};

use super::input::Request;
use super::validate::BadLine;

/// What all requests in a job have in common.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Destination {
    pub target: ProviderModel,
    pub api: BatchApi,
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.target.provider, self.target.model)
    }
}

pub struct Placement {
    pub target: ProviderModel,
    /// `Err` says why no batch API can take the request.
    pub api: Result<BatchApi, String>,
}

impl Placement {
    pub fn of(engine: &Engine, request: &Request, scan: &Scan) -> Result<Placement, BadLine> {
        let (uri, endpoint, api) = request.endpoint().map_err(|error| BadLine(error.to_string()))?;
        let requested = endpoint.model_in(&uri).or(scan.model.as_deref()).unwrap_or_default();
        let (target, kind) = engine.first_target(&endpoint, requested).map_err(|refusal| BadLine(refusal.message))?;
        let ProviderModel { provider, model, .. } = &target;
        // One such line makes Anthropic refuse a whole job.
        if kind == Kind::Anthropic && api == Api::Messages && scan.demand.output_cap.is_none() {
            return Err(BadLine("`body` has no `max_tokens`, which Anthropic requires".into()));
        }
        let has_batch_api =
            matches!(kind, Kind::Openai | Kind::Azure | Kind::OpenaiCompatible | Kind::Anthropic | Kind::Gemini);
        let is_path_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let api = if !has_batch_api {
            Err(format!("provider `{provider}` has no batch API that Tidegate can use"))
        } else if kind.dialect() != endpoint.dialect {
            Err(format!("it is not in the format of provider `{provider}`, and a job's requests are not translated"))
        } else if model.is_empty() || (endpoint.dialect == Dialect::Gemini && !model.bytes().all(is_path_safe)) {
            Err("it names no model that a job can be created for".into())
        } else if !scan.replayable {
            Err("it has side effects, so it must not be retried as a job's requests are".into())
        } else {
            BatchApi::of(api, uri.path(), endpoint.azure).ok_or_else(|| format!("no batch API takes {}", uri.path()))
        };
        Ok(Placement { target, api })
    }
}

/// The error for a request that only an ordinary call can send, when the user has not allowed any.
pub fn needs_ordinary_call(reason: &str) -> BadLine {
    BadLine(format!("{reason}; add --deadline to send such requests as ordinary calls, at the full price"))
}

impl Destination {
    /// The request's body, with the name that the provider has for the model.
    pub fn body_of(&self, request: &Request, scan: &Scan) -> String {
        let model = match self.api {
            BatchApi::Gemini(_) => scan.model.as_ref().map(|_| format!("models/{}", self.target.model)),
            _ => Some(self.target.model.clone()),
        };
        let edits = Edits { model: model.as_deref(), ..Edits::default() };
        String::from_utf8_lossy(&edits.apply(&request.body.as_str().to_owned().into(), scan)).into()
    }
}
