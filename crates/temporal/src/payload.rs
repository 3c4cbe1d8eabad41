//! Wraps JSON in Temporal payloads byte for byte, since journal entries are hashed as they were written.

use temporalio_common::data_converters::RawValue;
use temporalio_common::protos::temporal::api::common::v1::{Payload, Payloads};

pub fn payload(json: String) -> Payload {
    Payload { metadata: [("encoding".into(), b"json/plain".to_vec())].into(), data: json.into(), ..Payload::default() }
}

pub fn payloads(json: String) -> Option<Payloads> {
    Some(Payloads { payloads: vec![payload(json)] })
}

pub fn raw(json: String) -> RawValue {
    RawValue::new(vec![payload(json)])
}

/// The text of the first payload.
pub fn text<'a>(payloads: impl IntoIterator<Item = &'a Payload>) -> Option<String> {
    payloads.into_iter().next().map(|payload| String::from_utf8_lossy(&payload.data).into())
}
