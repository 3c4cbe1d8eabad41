//! The encoding of stored data: one byte for the format version, followed by MessagePack.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_store::StoreError;

pub(crate) const FORMAT: u8 = 1;

/// Stores each field with its name, so that long-lived data stays readable when fields are added.
pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![FORMAT];
    rmp_serde::encode::write_named(&mut bytes, value).expect("plain data written to memory");
    bytes
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    let decoded = match bytes.split_first() {
        Some((&FORMAT, rest)) => {
            rmp_serde::from_slice(rest).map_err(|error| format!("the store holds damaged data: {error}"))
        }
        _ => Err("the store holds data written by a newer Tidegate".into()),
    };
    decoded.map_err(|message| StoreError { message, permanent: true })
}
