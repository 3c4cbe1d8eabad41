//! The file of Tidegate keys. It stores only their hashes. The keys are random enough that a hash cannot be reversed.

use std::collections::HashSet;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::changes;
use super::{Expiry, Grant, KeyEntry, Keyring};
use crate::config::{parse_toml, read_text};
use crate::credentials::{TIDEGATE_KEY_PREFIX, TIDEGATE_KEY_RANDOM_BYTES};

/// Returns a new secret and its hash.
fn generate() -> Result<(String, String), String> {
    let mut random = [0; TIDEGATE_KEY_RANDOM_BYTES];
    aws_lc_rs::rand::fill(&mut random).map_err(|_| "the system has no randomness to give")?;
    let secret = format!("{TIDEGATE_KEY_PREFIX}{}", const_hex::encode(random));
    let hash = blake3::hash(secret.as_bytes()).to_string();
    Ok((secret, hash))
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyFile {
    #[serde(default)]
    pub keys: Vec<KeyEntry>,
}

impl KeyFile {
    pub fn read(path: &Path) -> Result<KeyFile, String> {
        parse_toml(&read_text(path)?).map_err(|error| error.in_file(path))
    }

    pub(super) fn keyring(&self) -> Result<Keyring, String> {
        let (mut keyring, mut names) = (Keyring::default(), HashSet::new());
        for entry in &self.keys {
            let grant = entry.grant()?;
            if let Some((hash, ends)) = entry.replaced_blake3.as_ref().zip(entry.replaced_expires) {
                let expires = Some(grant.expires.map_or(ends, |expires| expires.min(ends)));
                let hash = entry.parse_hash(hash)?;
                keyring.replaced.insert(hash, Arc::new(Grant { hash, expires, is_replaced: true, ..grant.clone() }));
            }
            let is_repeated = keyring.current.insert(grant.hash, Arc::new(grant)).is_some();
            if !names.insert(&entry.name) || is_repeated {
                return Err(format!("there is a key `{}` already", entry.name));
            }
        }
        Ok(keyring)
    }

    pub fn entry(&mut self, name: &str) -> Result<&mut KeyEntry, String> {
        // The name is not repeated, in case it is a secret that was given by mistake.
        self.keys.iter_mut().find(|entry| entry.name == name).ok_or("there is no key of this name".into())
    }

    /// Generates a key, adds `entry` for it, and returns the key.
    pub fn create(&mut self, entry: KeyEntry) -> Result<String, String> {
        let (secret, blake3) = generate()?;
        self.keys.push(KeyEntry { blake3, created: Some(format!("{:.0}", jiff::Timestamp::now())), ..entry });
        Ok(secret)
    }

    /// Gives a key a new secret, and returns it. The old secret works until `grace_ends`, or else stops at once.
    pub fn rotate(&mut self, name: &str, grace_ends: Option<Expiry>) -> Result<String, String> {
        let (entry, (secret, hash)) = (self.entry(name)?, generate()?);
        let old_hash = std::mem::replace(&mut entry.blake3, hash);
        entry.first_blake3.get_or_insert_with(|| old_hash.clone());
        (entry.replaced_blake3, entry.replaced_expires) = (grace_ends.map(|_| old_hash), grace_ends);
        Ok(secret)
    }

    /// Changes the file, creating it if needed, and records what changed. A lock serialises writers, and the file is
    /// replaced atomically.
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
        let before = file.keys.clone();
        let result = change(&mut file).map_err(|error| format!("{}: {error}", path.display()))?;
        // Removing a key is always allowed, even from a file that has another fault.
        if file.keys.len() >= before.len() {
            file.keyring()?;
        }
        let text = toml::to_string(&file).map_err(|error| error.to_string())?;
        let replace = || {
            let temp_path = path.with_added_extension("new");
            let mut temp_file = File::create(&temp_path)?;
            if let Some(old) = &old_metadata {
                // Keep the owner, so that the gateway can still read the file after root edits it. Only root may change
                // owners, so a failure is ignored.
                let _ = fchown(&temp_file, Some(old.uid()), Some(old.gid()));
                temp_file.set_permissions(old.permissions())?;
            }
            temp_file.write_all(text.as_bytes())?;
            temp_file.sync_all()?;
            changes::append(&path, &before, &file.keys)?;
            std::fs::rename(temp_path, &path)?;
            folder_lock.sync_all()
        };
        replace().map(|()| result).map_err(write_error)
    }
}
