//! Errors from loading or running a model.

use std::error::Error;
use std::path::PathBuf;

pub(crate) type Cause = Box<dyn Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum EmbedError {
    #[error("the embedding model `{0}` is neither a folder nor a Hugging Face name such as `owner/model`")]
    NoSuchModel(String),
    #[error("the embedding model `{name}` is not a folder, and downloading it failed: {cause}")]
    Download { name: String, cause: Cause },
    #[error("cannot load the embedding model's file {}: {cause}", path.display())]
    File { path: PathBuf, cause: Cause },
    #[error("cannot embed the text: {0}")]
    Inference(Cause),
}
