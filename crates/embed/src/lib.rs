//! Sentence embeddings from a BERT model that runs on the CPU.

mod error;
mod files;
mod hub;
mod model;

pub use error::EmbedError;
pub use files::DEFAULT_MODEL;
pub use model::LocalModel;
