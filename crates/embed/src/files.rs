//! Finds a model's files, in a folder or through the Hugging Face cache.

use std::path::{Path, PathBuf};

use hf_hub::{HFClientSync, HFResult};

use crate::EmbedError;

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
        Self::from_hub(owner, model)
            .map_err(|cause| EmbedError::Download { name: name_or_folder.into(), cause: cause.into() })
    }

    fn from_hub(owner: &str, model: &str) -> HFResult<Self> {
        let repository = HFClientSync::new()?.model(owner, model);
        let fetch = |cached_only| {
            Self::locate_each(|file| repository.download_file().filename(file).local_files_only(cached_only).send())
        };
        // A plain download asks the hub for a newer version even when the file is cached.
        fetch(true).or_else(|_| fetch(false))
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
    let is_plain = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/')
        .filter(|(owner, model)| is_plain(owner) && is_plain(model))
        .or_else(|| DEFAULT_MODEL.split_once('/').filter(|(_, model)| *model == name))
}
