//! Reads the messages that a client sends.

use bytes::Bytes;
use http::HeaderMap;

use super::{History, SocketError, codex, on_lane, to_object};
use crate::json::{Fields, Json, Node};

const MAX_LANE_NAME_BYTES: usize = 256;
/// Starts the id of a response that had `generate: false`. No provider knows such an id.
pub(super) const PREPARED_ID_PREFIX: &str = "resp_tidegate_prepared_";
const HOW_TO_RELAY: &str = "needs the provider's own WebSocket; to reach it, connect with the header \
                            `x-tidegate-websocket: relay`";

pub enum ClientEvent {
    Create(Box<Create>),
    Interrupt {
        response_id: String,
    },
    Amend(Amendment),
    /// A notice that expects no reply.
    Notice,
}

impl ClientEvent {
    /// The `Err` is the event with which to answer the message.
    pub fn parse(message: &Bytes) -> Result<ClientEvent, String> {
        let invalid = |text: &str, lane: Option<&str>| SocketError::invalid(text).to_event(lane);
        let mut fields = Fields::parse(message).map_err(|_| invalid("a message must be one JSON object", None))?;
        let lane = fields
            .take_string("stream_id")
            .ok()
            .filter(|lane| lane.iter().all(|name| name.len() <= MAX_LANE_NAME_BYTES));
        let lane = lane.ok_or_else(|| {
            invalid(&format!("`stream_id` must be a string of at most {MAX_LANE_NAME_BYTES} bytes"), None)
        })?;
        let amend = |is_steer, id_field| {
            let input = fields.get("input").map(Json::verbatim);
            Ok(ClientEvent::Amend(Amendment { is_steer, response_id: fields.str_or_empty(id_field), input }))
        };
        match fields.str_or_empty("type").as_str() {
            "response.create" => match Create::read(message, fields, lane.clone()) {
                Ok(create) => Ok(ClientEvent::Create(Box::new(create))),
                Err(problem) => Err(invalid(problem, lane.as_deref())),
            },
            "response.interrupt" => Ok(ClientEvent::Interrupt { response_id: fields.str_or_empty("response_id") }),
            "response.steer" => amend(true, "previous_response_id"),
            "response.inject" => amend(false, "response_id"),
            "response.processed" => Ok(ClientEvent::Notice),
            "" => Err(invalid("a message must have a `type`", lane.as_deref())),
            other => Err(invalid(&format!("a message of type `{other:.64}` {HOW_TO_RELAY}"), lane.as_deref())),
        }
    }
}

/// Input for a response that is under way, which HTTP cannot deliver: a `response.steer` or a `response.inject`.
pub struct Amendment {
    is_steer: bool,
    pub response_id: String,
    input: Option<Json>,
}

impl Amendment {
    /// The event that hands the input back, so that the client can send it in its next `response.create`.
    pub fn to_failure(&self, lane: Option<&str>) -> String {
        let message = format!("Tidegate: adding input to a response that is under way {HOW_TO_RELAY}");
        let event = if self.is_steer {
            let error = object! {"type": "invalid_request_error", "code": "steering_not_supported", "message": message};
            let steer = object! {"previous_response_id": self.response_id, "input": self.input};
            object! {"type": "response.steer.failed", "error": error, "steer": steer}
        } else {
            let error = object! {"code": "response_already_completed", "message": message};
            object! {
                "type": "response.inject.failed", "error": error, "response_id": self.response_id, "input": self.input,
            }
        };
        on_lane(event.with("sequence_number", 0), lane)
    }
}

/// A `response.create`.
pub struct Create {
    /// The `stream_id`. `None` is the default lane.
    pub lane: Option<String>,
    pub previous_id: Option<String>,
    /// False if the request only prepares state for a later one.
    pub generate: bool,
    /// HTTP headers that apply to this request alone.
    pub headers: HeaderMap,
    pub(super) model: String,
    /// The provider adds the items of a stored `conversation`, so no [`History`] of this request is whole.
    pub(super) has_conversation: bool,
    /// JSON values with commas between them.
    pub(super) input: Bytes,
    store: bool,
    other_fields: Json,
}

impl Create {
    fn read(message: &Bytes, mut fields: Fields, lane: Option<String>) -> Result<Create, &'static str> {
        let input = match fields.take("input") {
            None => Bytes::new(),
            Some(list) if list.is_list() => {
                message.slice_ref(list.raw().as_bytes()[1..list.raw().len() - 1].trim_ascii())
            }
            Some(text) if text.is_text() => object! {"role": "user", "content": Json::verbatim(text)}.into(),
            Some(_) => return Err("`input` must be a string or a list"),
        };
        let previous_id =
            fields.take_string("previous_response_id").map_err(|_| "`previous_response_id` must be a string")?;
        let generate = fields.take_scalar("generate").map_err(|_| "`generate` must be true or false")?;
        fields.skip(&["type", "stream", "background"]);
        Ok(Create {
            lane,
            previous_id,
            generate: generate.unwrap_or(true),
            headers: codex::request_headers(&fields),
            model: fields.str_or_empty("model"),
            has_conversation: fields.has("conversation"),
            input,
            store: fields.get("store").is_none_or(Node::is_true),
            other_fields: to_object(&fields),
        })
    }

    /// What this request continues. `held` is the connection's history of `previous_id`, if it has one.
    pub fn earlier(&self, held: Option<History>) -> Result<History, SocketError> {
        match (held, &self.previous_id) {
            (Some(history), _) => Ok(history),
            (None, Some(id)) if !self.store || id.starts_with(PREPARED_ID_PREFIX) => {
                Err(SocketError::previous_response_not_found())
            }
            (None, id) => Ok(History { stored_parent: id.clone(), items: Bytes::new() }),
        }
    }

    /// The pieces of the HTTP request's body, so that its size is known before it is copied.
    pub fn body_parts(&self, earlier: &History) -> [Bytes; 5] {
        let head = object! {"stream": true, "previous_response_id": earlier.stored_parent};
        let head = Bytes::from(self.other_fields.clone().and(&head).with("input", Json::empty_list()));
        let (open, close) = (head.slice(..head.len() - 2), head.slice(head.len() - 2..));
        let comma = if earlier.items.is_empty() || self.input.is_empty() { "" } else { "," };
        [open, earlier.items.clone(), comma.into(), self.input.clone(), close]
    }
}
