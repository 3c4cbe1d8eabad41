//! Finds a model's files, in a folder or in the user's cache of downloads.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};

use crate::error::{Cause, EmbedError};
use crate::hub::Hub;

pub const DEFAULT_MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";

pub(crate) struct ModelFiles {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    pub weights: PathBuf,
}

impl ModelFiles {
    pub fn find(name_or_folder: &str) -> Result<Self, EmbedError> {
        let folder = Path::new(name_or_folder);
        if folder.is_dir() {
            return Self::locate_each(|file| Ok(folder.join(file)));
        }
        let (owner, model) = hub_name(name_or_folder).ok_or_else(|| EmbedError::NoSuchModel(name_or_folder.into()))?;
        Self::from_hub(owner, model).map_err(|cause| EmbedError::Download { name: name_or_folder.into(), cause })
    }

    fn from_hub(owner: &str, model: &str) -> Result<Self, Cause> {
        let cache = dirs::cache_dir().ok_or("the user has no cache directory")?;
        let folder = cache.join("tidegate").join("models").join(format!("{owner}--{model}"));
        let hub = LazyCell::new(Hub::from_env);
        Self::locate_each(|file| {
            let path = folder.join(file);
            if !path.is_file() {
                hub.download(owner, model, file, &folder).map_err(|cause| format!("{}: {cause}", path.display()))?;
            }
            Ok(path)
        })
    }

    fn locate_each<E>(locate: impl Fn(&str) -> Result<PathBuf, E>) -> Result<Self, E> {
        Ok(Self {
            config: locate("config.json")?,
            tokenizer: locate("tokenizer.json")?,
            weights: locate("model.safetensors")?,
        })
    }
}

/// The owner and the model, or `None` for what can only be a mistyped path.
fn hub_name(name: &str) -> Option<(&str, &str)> {
    // The parts become a folder's name: a separator could leave the cache, and `--` could name another model.
    let is_plain = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && !part.contains("--")
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/')
        .filter(|(owner, model)| is_plain(owner) && is_plain(model))
        .or_else(|| DEFAULT_MODEL.split_once('/').filter(|(_, model)| *model == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_in_its_own_folder() {
        assert_eq!(hub_name("an-owner/model_v1.5"), Some(("an-owner", "model_v1.5")));
        for name in ["../b", "a/..", "a/b/../../c", r"a/b\..\..\c", "C:a/b", "/b", "a/", "a/%2e%2e", "a--b/c"] {
            assert_eq!(hub_name(name), None, "{name}");
        }
    }
}
