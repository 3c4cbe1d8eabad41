//! The record of changes to Tidegate keys: a file of JSON lines beside the keys' own. It holds no secret and no hash.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::KeyEntry;
use crate::config::environment::variable;

#[derive(Debug, Serialize, Deserialize)]
pub struct KeyChange {
    pub at: String,
    /// The operating system's user who ran the command.
    pub by: String,
    /// `create`, `update`, `rotate` or `revoke`.
    pub action: String,
    pub key: String,
    /// Each changed setting's old and new value.
    pub settings: BTreeMap<String, (Value, Value)>,
}

fn history_path(keys_path: &Path) -> PathBuf {
    keys_path.with_added_extension("history")
}

/// The settings that differ from those of a plain key.
fn settings_of(entry: Option<&KeyEntry>) -> BTreeMap<String, Value> {
    let Ok(Value::Object(fields)) = serde_json::to_value(entry) else { return BTreeMap::new() };
    let is_setting = |(name, value): &(String, Value)| {
        let is_unset = value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty);
        !is_unset && !name.ends_with("blake3") && name != "name" && name != "created"
    };
    fields.into_iter().filter(is_setting).collect()
}

impl KeyChange {
    /// `None` if nothing has changed.
    fn between(old: Option<&KeyEntry>, new: Option<&KeyEntry>) -> Option<KeyChange> {
        let (before, after) = (settings_of(old), settings_of(new));
        let action = match (old, new) {
            (None, _) => "create",
            (_, None) => "revoke",
            (Some(old), Some(new)) if old.blake3 != new.blake3 => "rotate",
            _ if before == after => return None,
            _ => "update",
        };
        let values = |name: &String| [&before, &after].map(|all| all.get(name).cloned().unwrap_or_default()).into();
        let changed = before.keys().chain(after.keys()).filter(|name| before.get(*name) != after.get(*name));
        let by_id = || format!("user {}", rustix::process::getuid().as_raw());
        Some(KeyChange {
            at: format!("{:.0}", jiff::Timestamp::now()),
            by: ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(variable).unwrap_or_else(by_id),
            action: action.into(),
            key: new.or(old)?.name.clone(),
            settings: changed.map(|name| (name.clone(), values(name))).collect(),
        })
    }

    /// Reads the changes to the keys in the file at `keys_path`, oldest first. A line that a crash cut short is
    /// skipped, since its change was never made.
    pub fn read_all(keys_path: &Path) -> Result<Vec<KeyChange>, String> {
        let path = history_path(&keys_path.canonicalize().unwrap_or(keys_path.into()));
        match std::fs::read(&path) {
            Ok(text) => {
                Ok(text.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect())
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(format!("cannot read {}: {error}", path.display())),
        }
    }
}

/// Call this before the keys' file is replaced, so that no change can go unrecorded.
pub(super) fn append(keys_path: &Path, before: &[KeyEntry], after: &[KeyEntry]) -> io::Result<()> {
    let [before, after] =
        [before, after].map(|keys| keys.iter().map(|key| (&key.name, key)).collect::<BTreeMap<_, _>>());
    let mut file = OpenOptions::new().read(true).append(true).create(true).open(history_path(keys_path))?;
    if let Ok(keys_file) = keys_path.metadata() {
        // After root has made a change, the keys' owner must still be able to record one.
        let _ = fchown(&file, Some(keys_file.uid()), Some(keys_file.gid()));
    }
    let mut last_byte = *b"\n";
    file.read_at(&mut last_byte, file.metadata()?.len().saturating_sub(1))?;
    let mut lines = if last_byte == *b"\n" { Vec::new() } else { vec![b'\n'] };
    for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        if let Some(change) = KeyChange::between(before.get(name).copied(), after.get(name).copied()) {
            serde_json::to_writer(&mut lines, &change)?;
            lines.push(b'\n');
        }
    }
    file.write_all(&lines)?;
    file.sync_all()
}
