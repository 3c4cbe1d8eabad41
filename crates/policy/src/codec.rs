//! The encoding of stored data: one byte for the format version, followed by MessagePack.

use serde::Serialize;
use serde::de::DeserializeOwned;

const FORMAT: u8 = 1;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the store holds damaged data: {0}")]
    Damaged(#[from] rmp_serde::decode::Error),
    #[error("the store holds data written by a newer Tidegate")]
    NewerFormat,
}

/// Stores each field with its name, so that releases with more or fewer fields can read each other's data.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![FORMAT];
    rmp_serde::encode::write_named(&mut bytes, value).expect("plain data written to memory");
    bytes
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match bytes.split_first() {
        Some((&FORMAT, rest)) => Ok(rmp_serde::from_slice(rest)?),
        _ => Err(DecodeError::NewerFormat),
    }
}
