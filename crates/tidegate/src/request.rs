//! Messages and options, in OpenAI's chat format for every provider.

use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::{Error, InvalidInput, Message};

/// Messages and options for one call. A malformed request fails with [`Error::InvalidInput`] before it is queued.
///
/// ```
/// use tidegate::{Error, Message, Request};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// # let url = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/doctest_provider.rs"));
/// # let llm = tidegate::OpenAIBackend::builder("gpt-5.4-mini").base_url(url).api_key("sk-example").build()?;
/// let request = Request::new(&[Message::user("Hello")]).max_tokens(100);
/// let outcome = llm.complete(request.temperature(f64::NAN)).await;
/// assert!(matches!(outcome, Err(Error::InvalidInput(input)) if input.field == "temperature"));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) messages: String,
    /// The request's other fields: each one's name, and its value as JSON.
    pub(crate) options: Vec<(String, String)>,
    pub(crate) headers: HeaderMap,
    pub(crate) streamed: bool,
    /// The first error from a builder method. It is returned when the call is made.
    pub(crate) input_error: Option<InvalidInput>,
}

/// Validates a header. Errors omit the value, which may be an API key.
pub(crate) fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), InvalidInput> {
    let invalid = |problem: String| InvalidInput::new("headers", problem);
    let name = HeaderName::try_from(name).map_err(|_| invalid("a name is not valid in a header".into()))?;
    let mut value = HeaderValue::from_bytes(value.as_bytes())
        .map_err(|_| invalid(format!("the value of {name} holds a line break or control character")))?;
    value.set_sensitive(true);
    Ok((name, value))
}

impl Request {
    /// A request with no options.
    pub fn new(messages: &[Message]) -> Request {
        Request::from_json(serde_json::to_string(messages).expect("JSON always serialises"))
    }

    /// A request with no options, from a JSON array of messages.
    pub fn from_json(messages: String) -> Request {
        Request { messages, options: Vec::new(), headers: HeaderMap::new(), streamed: true, input_error: None }
    }

    /// Sets any request field. These are translated for the provider: `tools`, `tool_choice`, `parallel_tool_calls`,
    /// `response_format`, `max_tokens`, `temperature`, `top_p` and `stop`. Others are sent unchanged.
    pub fn set(self, name: &str, value: impl Serialize) -> Request {
        match serde_json::to_string(&value) {
            // NaN serializes as null, which would be mistaken for an omitted value.
            Ok(json) if json == "null" => self.with_input_error(InvalidInput::new(name, "must not be null or NaN")),
            Ok(json) => self.set_json(name, json),
            Err(error) => self.with_input_error(InvalidInput::new(name, error)),
        }
    }

    /// Like [`set`](Request::set), for a value that is JSON already.
    pub fn set_json(mut self, name: &str, json: String) -> Request {
        self.options.retain(|(existing, _)| existing != name);
        self.options.push((name.to_owned(), json));
        self
    }

    /// Limits the number of tokens in the answer.
    pub fn max_tokens(self, count: u64) -> Request {
        self.set("max_tokens", count)
    }

    /// Sets the sampling temperature.
    pub fn temperature(self, temperature: f64) -> Request {
        self.set("temperature", temperature)
    }

    /// Sets the probability mass for nucleus sampling.
    pub fn top_p(self, share: f64) -> Request {
        self.set("top_p", share)
    }

    /// Offers the model a function. `parameters` is a JSON Schema.
    pub fn tool(self, name: &str, description: &str, parameters: impl Serialize) -> Request {
        // Serialize straight to text to keep the schema's key order, since a model fills in fields in that order.
        let parameters = match serde_json::to_string(&parameters) {
            Ok(json) => json,
            Err(error) => return self.with_input_error(InvalidInput::new("tools", error)),
        };
        let (name, description) = (json!(name), json!(description));
        let tool = format!(
            r#"{{"type":"function","function":{{"name":{name},"description":{description},"parameters":{parameters}}}}}"#
        );
        let existing = self.options.iter().find(|(name, _)| name == "tools");
        let mut tools: Vec<&RawValue> =
            existing.and_then(|(_, json)| serde_json::from_str(json).ok()).unwrap_or_default();
        tools.extend(serde_json::from_str::<&RawValue>(&tool));
        let tools = serde_json::to_string(&tools).expect("JSON always serialises");
        self.set_json("tools", tools)
    }

    /// Adds a header, such as `Idempotency-Key`.
    pub fn header(mut self, name: &str, value: &str) -> Request {
        match header(name, value) {
            Ok((name, value)) => {
                self.headers.insert(name, value);
                self
            }
            Err(input_error) => self.with_input_error(input_error),
        }
    }

    /// Requests a non-streaming response. The call can then be retried even if the response is cut off partway.
    pub fn unstreamed(self) -> Request {
        Request { streamed: false, ..self }
    }

    fn with_input_error(self, input_error: InvalidInput) -> Request {
        Request { input_error: self.input_error.or(Some(input_error)), ..self }
    }

    pub(crate) fn check(&mut self) -> Result<(), Error> {
        self.input_error.take().map_or(Ok(()), |input_error| Err(Error::InvalidInput(input_error)))
    }
}

impl<M: AsRef<[Message]>> From<M> for Request {
    fn from(messages: M) -> Request {
        Request::new(messages.as_ref())
    }
}
