//! A reply in the form in which it is stored, to be served again.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::reply::{COST, COST_ESTIMATED, REPLAYED};
use crate::{BodyMemory, Payload, Reply};

#[derive(Serialize, Deserialize)]
pub struct StoredResponse {
    status: u16,
    headers: Vec<(String, ByteBuf)>,
    body: ByteBuf,
}

impl StoredResponse {
    pub fn new(status: StatusCode, headers: &HeaderMap, body: Vec<u8>) -> StoredResponse {
        let headers = headers.iter().map(|(name, value)| (name.to_string(), ByteBuf::from(value.as_bytes()))).collect();
        StoredResponse { status: status.as_u16(), headers, body: body.into() }
    }

    pub fn into_reply(self, memory: &Arc<BodyMemory>) -> Reply {
        let mut reply = Response::new(Payload::Whole(memory.count(self.body.into_vec().into())));
        *reply.status_mut() = StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_GATEWAY);
        let header = |(name, value): (String, ByteBuf)| {
            HeaderName::try_from(name).ok().zip(HeaderValue::from_bytes(&value).ok())
        };
        *reply.headers_mut() = self.headers.into_iter().filter_map(header).collect();
        reply
    }
}

/// Marks a reply as the repeat of an earlier one, which costs nothing.
pub fn mark_replayed(headers: &mut HeaderMap) {
    headers.insert(REPLAYED, HeaderValue::from_static("true"));
    headers.remove(COST);
    headers.remove(COST_ESTIMATED);
}
