//! A model call as a step.

use serde::de::Error as _;
use serde::ser::{Error as _, SerializeMap};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use tidegate_tasks::Effect;

use super::Step;
use crate::{Backend, Reply, Request};

impl Backend {
    /// Creates a durable step that makes one model call, so that a recorded answer is never paid for again.
    pub fn step(&self, name: &str) -> Step<Request, Reply> {
        let backend = self.clone();
        Step::new(name, Effect::None, move |_, request: Request| backend.complete(request))
    }
}

/// Serializes as an object of `messages` and the options. Fails if there are headers, since they may hold an API key.
impl Serialize for Request {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Some(input_error) = &self.input_error {
            return Err(S::Error::custom(crate::Error::InvalidInput(input_error.clone())));
        }
        if !self.headers.is_empty() {
            return Err(S::Error::custom("a request's headers are not stored; give them to the backend"));
        }
        let mut fields = serializer.serialize_map(None)?;
        let unstreamed = (!self.streamed).then_some(("stream", "false"));
        let options = self.options.iter().map(|(name, json)| (name.as_str(), json.as_str()));
        for (name, json) in [("messages", self.messages.as_str())].into_iter().chain(options).chain(unstreamed) {
            fields.serialize_entry(name, serde_json::from_str::<&RawValue>(json).map_err(S::Error::custom)?)?;
        }
        fields.end()
    }
}

impl<'de> Deserialize<'de> for Request {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Request, D::Error> {
        let mut fields = std::collections::BTreeMap::<String, Box<RawValue>>::deserialize(deserializer)?;
        let messages = fields.remove("messages").ok_or_else(|| D::Error::missing_field("messages"))?;
        let streamed = fields.remove("stream").is_none_or(|stream| stream.get() != "false");
        let request = Request { streamed, ..Request::from_json(messages.get().into()) };
        Ok(fields.into_iter().fold(request, |request, (name, json)| request.set_json(&name, json.get().into())))
    }
}
