//! The file of Tidegate keys. It stores only their hashes. The keys are random enough that a hash cannot be reversed.

use std::collections::{HashMap, HashSet};
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidegate_policy::{Amount, BudgetPeriod, Priority};
use wildmatch::WildMatch;

use super::{Grant, Role};
use crate::config::{parse_toml, read_text};
use crate::credentials::{TIDEGATE_KEY_PREFIX, TIDEGATE_KEY_RANDOM_BYTES};
use crate::hash::short_hash;

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyEntry {
    pub name: String,
    pub blake3: String,
    #[serde(default)]
    pub role: Role,
    /// Patterns for the models and routes that the key may request. Empty allows all.
    #[serde(default)]
    pub routes: Vec<String>,
    /// Patterns for the targets that the key may never reach, even through a route.
    #[serde(default)]
    pub except: Vec<String>,
    pub max_profile: Option<Priority>,
    /// `usd` and `tokens` are the key's budget for each `period`.
    pub usd: Option<f64>,
    pub tokens: Option<u64>,
    pub period: Option<BudgetPeriod>,
    #[serde(default)]
    pub shared: bool,
    #[serde(default)]
    pub passthrough: bool,
    pub created: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyFile {
    #[serde(default)]
    pub keys: Vec<KeyEntry>,
}

impl KeyEntry {
    fn grant(&self) -> Result<(blake3::Hash, Grant), String> {
        let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.@".contains(character);
        if !(1..=MAX_NAME_BYTES).contains(&self.name.len()) || !self.name.chars().all(is_allowed) {
            return Err(format!("a key's name has 1 to {MAX_NAME_BYTES} ASCII letters, digits, `-`, `_`, `.` and `@`"));
        }
        let invalid = |what: &str| format!("the key `{}`: {what}", self.name);
        let hash =
            blake3::Hash::from_hex(&self.blake3).map_err(|_| invalid("`blake3` must be 64 hexadecimal digits"))?;
        if self.tokens == Some(0) || self.usd.is_some_and(|usd| !usd.is_finite() || usd <= 0.0) {
            return Err(invalid("a budget must be above zero"));
        }
        let tokens = self.tokens.map_or(f64::INFINITY, |tokens| tokens as f64);
        let limit = Amount { tokens, usd: self.usd.unwrap_or(f64::INFINITY) };
        let budget = match (self.period, self.usd.is_some() || self.tokens.is_some()) {
            (Some(period), true) => Some((period, limit)),
            (None, false) => None,
            _ => return Err(invalid("a budget needs a `period`, and `usd` or `tokens`")),
        };
        let is_restricted = !(self.routes.is_empty() && self.except.is_empty() && self.max_profile.is_none());
        if self.role != Role::Agent && (is_restricted || budget.is_some() || self.shared || self.passthrough) {
            return Err(invalid("only an agent's key calls models, so only that has routes, a profile or a budget"));
        }
        let patterns = |texts: &[String]| texts.iter().map(|text| WildMatch::new(text.trim())).collect();
        let grant = Grant {
            name: self.name.clone(),
            role: self.role,
            tenant: short_hash([&hash.as_bytes()[..]]),
            allowed_routes: patterns(&self.routes),
            forbidden_targets: patterns(&self.except),
            max_profile: self.max_profile.unwrap_or(Priority::Interactive),
            budget,
            shared: self.shared,
            passthrough: self.passthrough,
        };
        Ok((hash, grant))
    }
}

impl KeyFile {
    pub fn read(path: &Path) -> Result<KeyFile, String> {
        parse_toml(&read_text(path)?).map_err(|error| error.in_file(path))
    }

    pub(super) fn grants(&self) -> Result<HashMap<blake3::Hash, Arc<Grant>>, String> {
        let (mut grants, mut names) = (HashMap::new(), HashSet::new());
        for entry in &self.keys {
            let (hash, grant) = entry.grant()?;
            if !names.insert(&entry.name) || grants.insert(hash, Arc::new(grant)).is_some() {
                return Err(format!("there is a key `{}` already", entry.name));
            }
        }
        Ok(grants)
    }

    /// Generates a key, adds `entry` for it, and returns the key.
    pub fn create(&mut self, entry: KeyEntry) -> Result<String, String> {
        let mut random = [0; TIDEGATE_KEY_RANDOM_BYTES];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| "the system has no randomness to give")?;
        let key = format!("{TIDEGATE_KEY_PREFIX}{}", const_hex::encode(random));
        let (blake3, created) = (blake3::hash(key.as_bytes()).to_string(), format!("{:.0}", jiff::Timestamp::now()));
        self.keys.push(KeyEntry { blake3, created: Some(created), ..entry });
        self.grants().map(|_| key)
    }

    /// Changes the file, creating it if needed. A lock serialises writers, and the file is replaced atomically.
    pub fn edit<T>(path: &Path, change: impl FnOnce(&mut KeyFile) -> Result<T, String>) -> Result<T, String> {
        let write_error = |error: std::io::Error| format!("cannot write {}: {error}", path.display());
        // Resolve symlinks, so that the rename replaces the target and not the link.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(write_error)?;
        let folder = path.with_file_name("");
        // Keep the folder private: it may be the data directory, which holds stored model replies.
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).map_err(write_error)?;
        let folder_lock = File::open(&folder).map_err(write_error)?;
        folder_lock.lock().map_err(write_error)?;
        let old_metadata = path.metadata().ok();
        let mut file = if old_metadata.is_some() { KeyFile::read(&path)? } else { KeyFile::default() };
        let result = change(&mut file)?;
        let text = toml::to_string(&file).map_err(|error| error.to_string())?;
        let replace = || {
            let temp_path = path.with_added_extension("new");
            let mut temp_file = File::create(&temp_path)?;
            if let Some(old) = old_metadata {
                // Keep the owner, so that the gateway can still read the file after root edits it. Only root may change
                // owners, so a failure is ignored.
                let _ = fchown(&temp_file, Some(old.uid()), Some(old.gid()));
                temp_file.set_permissions(old.permissions())?;
            }
            temp_file.write_all(text.as_bytes())?;
            temp_file.sync_all()?;
            std::fs::rename(temp_path, &path)?;
            folder_lock.sync_all()
        };
        replace().map(|()| result).map_err(write_error)
    }
}
