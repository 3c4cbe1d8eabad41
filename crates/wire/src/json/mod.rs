//! Reads and writes JSON, keeping key order, numbers and escapes.

#[macro_use]
mod emit;
pub(crate) mod lexer;
mod node;
pub(crate) mod simd;
mod string;
mod structure;
mod text;
mod validator;

pub use emit::Json;
pub(crate) use emit::{WriteJson, non_empty};
pub(crate) use node::{Fields, Node};
pub use text::Text;
pub(crate) use validator::Validator;

/// Why a request or a reply cannot be translated. It never quotes prompt text.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TranslateError(pub String);

pub(crate) type Result<T> = std::result::Result<T, TranslateError>;

pub(crate) fn refuse<T>(reason: impl Into<String>) -> Result<T> {
    Err(TranslateError(reason.into()))
}

pub(crate) fn is_identifier(name: &str) -> bool {
    (1..=48).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_')
}

/// Rejects an unsupported feature. `name` could be prompt text, so the error quotes it only if it is an identifier.
pub(crate) fn unsupported<T>(feature: &str, name: &str) -> Result<T> {
    refuse(if is_identifier(name) {
        format!("{feature} `{name}` has no equivalent")
    } else {
        format!("unknown {feature}")
    })
}
