//! Loads the settings from a configuration file, with overrides from the command line or the library.

use std::path::{Path, PathBuf};

use super::resolve::locate;
use super::{ConfigError, Embedding, Settings, environment, read_text};

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Sources {
    pub file: Option<PathBuf>,
    /// `data_dir` and `redis` override the file. With neither, state goes in the user's data directory.
    pub data_dir: Option<PathBuf>,
    pub redis: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct SourceError {
    /// The option at fault: `config`, `data_dir` or `redis`.
    pub field: &'static str,
    pub message: String,
}

type Parse = fn(&str, &Path) -> Result<Settings, ConfigError>;

fn read_file(path: &Path, parse: Parse) -> Result<Settings, String> {
    // Resolve paths against the file's folder, so that the working directory does not matter.
    let config_dir = std::path::absolute(path).map_err(|error| error.to_string())?.with_file_name("");
    let mut settings = parse(&read_text(path)?, &config_dir).map_err(|error| error.in_file(path))?;
    if let Embedding::Local(name) = &mut settings.cache.embedding
        && let folder = config_dir.join(&*name)
        && folder.is_dir()
    {
        *name = folder.to_string_lossy().into();
    }
    Ok(settings)
}

/// Looks for `:/` instead of `://`, because Python's `Path` collapses the two slashes.
fn is_url(path: &Path) -> bool {
    path.to_string_lossy().contains(":/")
}

impl Sources {
    pub fn read(&self) -> Result<Settings, SourceError> {
        self.read_with(|text, folder| Settings::from_toml(text, folder, environment::variable))
    }

    /// Reads only the paths of the data directory and the Tidegate key file, for commands that need nothing else.
    pub fn read_paths(&self) -> Result<Settings, SourceError> {
        self.read_with(Settings::paths_from_toml)
    }

    /// Reads only where the store is, so that the providers' API keys need not be set.
    pub fn read_store(&self) -> Result<Settings, SourceError> {
        self.read_with(Settings::store_from_toml)
    }

    /// Reads what is needed to route and price calls, and no secret.
    pub fn read_offline(&self) -> Result<Settings, SourceError> {
        self.read_with(Settings::offline_from_toml)
    }

    fn read_with(&self, parse: Parse) -> Result<Settings, SourceError> {
        let error_in = |field, message| SourceError { field, message };
        let mut settings = match &self.file {
            Some(path) => read_file(path, parse).map_err(|message| error_in("config", message))?,
            None => Settings::default(),
        };
        if let Some(url) = &self.redis {
            settings.redis = Some(url.parse().map_err(|error| error_in("redis", format!("the Redis URL: {error}")))?);
        }
        let dir_error = |message: &str| error_in("data_dir", message.to_owned());
        // The message leaves the URL out, since it may hold a password.
        if self.data_dir.as_ref().or(settings.data_dir.as_ref()).is_some_and(|dir| is_url(dir)) {
            return Err(dir_error("the data directory has to be a folder on this machine, not a URL"));
        }
        if let Some(dir) = &self.data_dir {
            let absolute = std::path::absolute(locate(Path::new(""), dir));
            settings.data_dir = Some(absolute.map_err(|error| dir_error(&format!("the data directory: {error}")))?);
        }
        settings.data_dir = settings.data_dir.or_else(|| Some(dirs::data_local_dir()?.join("tidegate")));
        if settings.data_dir.is_none() && settings.redis.is_none() {
            return Err(dir_error("this user has no home directory, so a data directory has to be named"));
        }
        Ok(settings)
    }
}
