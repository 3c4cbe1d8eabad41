//! Sentence embeddings for the semantic cache, from a BERT model that runs on the CPU.
//!
//! Start with [`LocalModel`], which loads a model and embeds text.

mod error;
mod files;
mod hub;
mod model;

pub use error::EmbedError;
pub use files::DEFAULT_MODEL;
pub use model::LocalModel;
