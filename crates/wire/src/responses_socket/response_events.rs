//! Turns one response's HTTP stream into the socket's events, and collects its output for the next request.

use std::collections::BTreeMap;

use http::HeaderMap;
use tidegate_policy::Class;

use super::client_event::PREPARED_ID_PREFIX;
use super::error::headers_object;
use super::history::join_items;
use super::{Create, History, SocketError, codex, on_lane, to_object};
use crate::json::{Fields, Json, Node};
use crate::{Event, Framer};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// The response has ended, and a later request can continue it.
    Answered,
    Failed,
}

struct OutputItem {
    json: Json,
    is_compaction: bool,
}

impl OutputItem {
    fn new(item: Node) -> OutputItem {
        let is_compaction = item.fields().is_ok_and(|item| item.str_or_empty("type") == "compaction");
        OutputItem { json: Json::verbatim(item), is_compaction }
    }
}

/// Every response ends in exactly one way that clients recognise, since the socket stays open after it.
pub struct ResponseEvents<'a> {
    create: &'a Create,
    stage: Stage,
    framer: Framer,
    ready: Vec<String>,
    /// The reply's headers, until the first event has carried them.
    headers: Option<Json>,
    id: Option<String>,
    next_sequence_number: u64,
    /// By `output_index`, and then by order of arrival.
    output: BTreeMap<(u64, usize), OutputItem>,
    output_bytes: usize,
    /// An `error` event and its form with a status. Which one is sent depends on whether `response.failed` follows.
    pending_error: Option<(Json, SocketError)>,
}

/// The answer to a `response.interrupt`.
pub fn interrupt_result(response_id: &str, is_accepted: bool, lane: Option<&str>) -> String {
    let kind = if is_accepted { "response.interrupt.accepted" } else { "response.interrupt.failed" };
    let message = "Tidegate: that response is not under way on this connection";
    let error = object! {"type": "invalid_request_error", "code": "response_not_active", "message": message};
    on_lane(object! {"type": kind, "response_id": response_id, "error": (!is_accepted).then_some(error)}, lane)
}

impl<'a> ResponseEvents<'a> {
    pub fn new(create: &'a Create) -> ResponseEvents<'a> {
        ResponseEvents {
            create,
            stage: Stage::Running,
            framer: Framer::default(),
            ready: Vec::new(),
            headers: None,
            id: None,
            next_sequence_number: 0,
            output: BTreeMap::new(),
            output_bytes: 0,
            pending_error: None,
        }
    }

    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    pub fn has_ended(&self) -> bool {
        self.stage != Stage::Running
    }

    pub fn output_bytes(&self) -> usize {
        self.output_bytes
    }

    /// Takes the events that are ready for the client.
    pub fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.ready)
    }

    /// Takes in the headers of a successful reply.
    pub fn start(&mut self, headers: &HeaderMap) {
        self.headers = Some(headers_object(headers));
        codex::header_events(headers).for_each(|event| self.emit(event));
    }

    /// Takes in a piece of the reply's body.
    pub fn push(&mut self, bytes: &[u8]) {
        self.framer.push(bytes);
        while let Some(event) = self.framer.next_event() {
            self.read(&Event::parse(&event).data);
        }
    }

    /// Takes in the end of the reply's body.
    pub fn finish(&mut self) {
        let rest = self.framer.finish();
        self.read(&Event::parse(&rest).data);
        let cut = || SocketError::new(Class::ServerError, "the provider's reply ended before the response did");
        let error = self.pending_error.take().map_or_else(cut, |(_, error)| error);
        self.fail(&error);
    }

    pub fn fail(&mut self, error: &SocketError) {
        if !self.has_ended() {
            self.stage = Stage::Failed;
            self.ready.push(error.to_event(self.create.lane.as_deref()));
        }
    }

    pub fn keep_alive(&mut self) {
        self.emit(object! {"type": "keepalive"});
    }

    /// Answers a request that has `generate: false`. `nonce` makes its id unique, and `now` is in Unix seconds.
    pub fn prepare(&mut self, nonce: u128, now: u64) {
        self.id = Some(format!("{PREPARED_ID_PREFIX}{nonce:032x}"));
        let usage = object! {
            "input_tokens": 0,
            "input_tokens_details": object! {"cached_tokens": 0},
            "output_tokens": 0,
            "output_tokens_details": object! {"reasoning_tokens": 0},
            "total_tokens": 0,
        };
        self.emit_own("response.created", "in_progress", object! {"created_at": now});
        self.emit_own("response.completed", "completed", object! {"created_at": now, "usage": usage});
        self.stage = Stage::Answered;
    }

    /// Ends the response with the items that are complete.
    pub fn interrupt(&mut self) {
        let details = object! {"incomplete_details": object! {"reason": "interrupted"}};
        self.emit_own("response.incomplete", "incomplete", details);
        self.stage = Stage::Answered;
    }

    /// The conversation up to the end of this response, if a later request can continue it.
    pub fn history_after(&self, earlier: &History) -> Option<History> {
        if self.stage != Stage::Answered || self.create.has_conversation {
            return None;
        }
        // A compaction item replaces everything before it.
        let compaction = self.output.values().rposition(|item| item.is_compaction);
        let output = self.output.values().skip(compaction.unwrap_or(0)).map(|item| item.json.as_str().as_bytes());
        Some(match compaction {
            Some(_) => History { stored_parent: None, items: join_items(output).into() },
            None => History {
                stored_parent: earlier.stored_parent.clone(),
                items: join_items([&earlier.items[..], &self.create.input].into_iter().chain(output)).into(),
            },
        })
    }

    fn emit(&mut self, event: Json) {
        self.ready.push(on_lane(event, self.create.lane.as_deref()));
    }

    fn emit_own(&mut self, kind: &str, status: &str, more: Json) {
        let response = object! {
            "id": self.id,
            "object": "response",
            "status": status,
            "model": self.create.model,
            "previous_response_id": self.create.previous_id,
            "output": self.output.values().map(|item| &item.json).collect::<Vec<_>>(),
        };
        self.emit(
            object! {"type": kind, "sequence_number": self.next_sequence_number, "response": response.and(&more)},
        );
        self.next_sequence_number = self.next_sequence_number.saturating_add(1);
    }

    fn add_output(&mut self, index: u64, item: Node) {
        let item = OutputItem::new(item);
        self.output_bytes += item.json.as_str().len();
        self.output.insert((index, self.output.len()), item);
    }

    fn read(&mut self, data: &[u8]) {
        let text = String::from_utf8_lossy(data);
        let Some(fields) = text.trim_ascii_start().strip_prefix('{').filter(|_| !self.has_ended()) else { return };
        let Ok(mut event) = Fields::parse(text.as_bytes()) else {
            // The client's parser may be more lenient, as Python's is with `NaN`.
            let lane = self.create.lane.as_ref().map(|lane| format!(r#""stream_id":{},"#, Json::of(lane).as_str()));
            return self.ready.push(["{", &lane.unwrap_or_default(), fields].concat());
        };
        let kind = event.str_or_empty("type");
        if kind == "error" || (kind.is_empty() && event.has("error")) {
            self.pending_error.get_or_insert_with(|| (to_object(&event), SocketError::of_stream_event(&event, data)));
            return;
        }
        match kind.as_str() {
            "" => return,
            "response.output_item.done" => {
                let index = event.integer(&["output_index"]);
                event.get("item").into_iter().for_each(|item| self.add_output(index, item));
            }
            "response.completed" | "response.incomplete" => {
                self.stage = Stage::Answered;
                self.read_final_output(&event);
            }
            "response.failed" => {
                self.stage = Stage::Failed;
                // Codex acts on the code in `response.failed`, and an error with a status would stop it sooner.
                self.pending_error.take().into_iter().for_each(|(error, _)| self.emit(error));
            }
            _ => {}
        }
        self.next_sequence_number =
            self.next_sequence_number.max(event.integer(&["sequence_number"])).saturating_add(1);
        let response = event.get("response").and_then(|response| response.fields().ok()).map(|mut response| {
            event.skip(&["response"]);
            self.id = self.id.take().or_else(|| response.get("id")?.text().ok());
            // The provider was sent the earlier items instead of this id.
            if self.create.previous_id.is_some() {
                response.skip(&["previous_response_id"]);
            }
            to_object(&response).with("previous_response_id", &self.create.previous_id)
        });
        let headers = self.headers.take_if(|_| event.get("headers").is_none());
        self.emit(to_object(&event).with("response", response).with("headers", headers));
    }

    /// Some servers list the output only in the last event, and others only in the events before it.
    fn read_final_output(&mut self, event: &Fields) {
        let items = event.at(&["response", "output"]).and_then(|output| output.list().ok()).unwrap_or_default();
        if items.len() > self.output.len() {
            (self.output, self.output_bytes) = Default::default();
            items.into_iter().for_each(|item| self.add_output(0, item));
        }
    }
}
