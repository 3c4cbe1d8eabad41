//! Finds a model's files, in a folder or in the user's cache of downloads.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};

use crate::error::{Cause, EmbedError};
use crate::hub::{Hub, HubFile};

pub const DEFAULT_MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const DEFAULT_REVISION: &str = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41";
const DEFAULT_SHA256: [(&str, &str); 3] = [
    ("config.json", "953f9c0d463486b10a6871cc2fd59f223b2c70184f49815e7efbcab5d8908b41"),
    ("tokenizer.json", "be50c3628f2bf5bb5e3a7f17b1f74611b2561a3a27eeab05e5aa30f411572037"),
    ("model.safetensors", "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db"),
];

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
        let (name, revision) =
            name_or_folder.split_once('@').map_or((name_or_folder, None), |(name, revision)| (name, Some(revision)));
        let (owner, model) = split_hub_name(name)
            .filter(|_| revision.is_none_or(is_safe_name_part))
            .ok_or_else(|| EmbedError::NoSuchModel(name_or_folder.into()))?;
        Self::from_hub(owner, model, revision)
            .map_err(|cause| EmbedError::Download { name: name_or_folder.into(), cause })
    }

    fn from_hub(owner: &str, model: &str, revision: Option<&str>) -> Result<Self, Cause> {
        let cache = dirs::cache_dir().ok_or("the user has no cache directory")?;
        let parts: Vec<_> = [owner, model].into_iter().chain(revision).collect();
        let folder = cache.join("tidegate").join("models").join(parts.join("--"));
        let (hub, model) = (LazyCell::new(Hub::from_env), format!("{owner}/{model}"));
        let is_default = model == DEFAULT_MODEL && revision.is_none();
        let revision = revision.unwrap_or(if is_default { DEFAULT_REVISION } else { "main" });
        Self::locate_each(|name| {
            let sha256 = DEFAULT_SHA256.into_iter().find(|(file, _)| is_default && *file == name).map(|(_, sum)| sum);
            let (path, hub_file) = (folder.join(name), HubFile { name, revision, sha256 });
            if !path.is_file() || !hub_file.checksum_matches(&path)? {
                hub.download(&model, &hub_file, &folder).map_err(|cause| format!("{}: {cause}", path.display()))?;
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

/// Whether `part` is safe in a cache folder's name. A path separator could escape the cache, and `--`, which joins
/// the parts of that name, could give two models the same folder.
fn is_safe_name_part(part: &str) -> bool {
    part.starts_with(char::is_alphanumeric)
        && !part.contains("--")
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Splits a Hugging Face name into owner and model. The default model's owner may be left out. Returns `None` for
/// anything else, such as a mistyped path.
fn split_hub_name(name: &str) -> Option<(&str, &str)> {
    name.split_once('/')
        .filter(|(owner, model)| is_safe_name_part(owner) && is_safe_name_part(model))
        .or_else(|| DEFAULT_MODEL.split_once('/').filter(|(_, model)| *model == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_in_its_own_folder() {
        assert_eq!(split_hub_name("an-owner/model_v1.5"), Some(("an-owner", "model_v1.5")));
        for name in ["../b", "a/..", "a/b/../../c", r"a/b\..\..\c", "C:a/b", "/b", "a/", "a/%2e%2e", "a--b/c"] {
            assert_eq!(split_hub_name(name), None, "{name}");
        }
    }
}
