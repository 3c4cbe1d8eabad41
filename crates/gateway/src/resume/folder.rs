//! The folders of stored answers: one for each name, with a file for each answer.
//!
//! A file is renamed into place, so a killed process leaves no partial answer, and damage costs only that one answer.

use std::fs::{self, DirBuilder, DirEntry, File, Metadata, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tempfile::NamedTempFile;

pub const MAX_AGE_DAYS: u64 = 7;
/// Escaping can triple a name's length, and a file name has at most 255 bytes.
const MAX_NAME_BYTES: usize = 80;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
const TEMPORARY_PREFIX: &str = "partial-";
const BLOCK_BYTES: u64 = 4096;
/// A listing or a clean-up in another process holds a folder's lock briefly, so a run tries for about a second.
const LOCK_TRIES: u32 = 20;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The name that the user gave to a series of runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(String);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Name, String> {
        let fits = (1..=MAX_NAME_BYTES).contains(&text.len());
        fits.then(|| Name(text.into())).ok_or_else(|| format!("a name has 1 to {MAX_NAME_BYTES} bytes"))
    }
}

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// An answer's file name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AnswerId {
    /// The order in which the calls arrived.
    pub sequence: u64,
    pub request: String,
    pub account: u64,
}

impl AnswerId {
    fn parse(file_name: &str) -> Option<AnswerId> {
        let [sequence, request, account, "answer"] = file_name.split('.').collect::<Vec<_>>()[..] else { return None };
        let account = u64::from_str_radix(account, 16).ok()?;
        Some(AnswerId { sequence: sequence.parse().ok()?, request: request.into(), account })
    }
}

#[derive(Default)]
pub struct Contents {
    pub(super) ids: Vec<AnswerId>,
    pub bytes: u64,
    pub last_stored: Option<SystemTime>,
}

impl Contents {
    pub fn answers(&self) -> usize {
        self.ids.len()
    }
}

/// The space that a file of this length takes on a typical disk.
pub(super) fn disk_bytes(length: u64) -> u64 {
    length.next_multiple_of(BLOCK_BYTES)
}

/// Keeps other runs out of a folder until it is dropped or the process ends.
pub(super) struct FolderLock {
    _file: File,
}

pub struct Folder {
    pub name: Name,
    path: PathBuf,
}

fn root(data_dir: &Path) -> PathBuf {
    data_dir.join("resume")
}

fn entries(path: &Path) -> impl Iterator<Item = (String, DirEntry)> + use<> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry)))
}

impl Folder {
    pub fn new(data_dir: &Path, name: Name) -> Folder {
        Folder { path: root(data_dir).join(utf8_percent_encode(&name.0, ESCAPED).to_string()), name }
    }

    /// Every folder that has answers or is in use, oldest first, and whether it is in use. Deletes what has expired.
    pub fn list(data_dir: &Path) -> Vec<(Folder, Contents, bool)> {
        let mut found = Vec::new();
        for (file_name, _) in entries(&root(data_dir)) {
            let Ok(name) = percent_decode_str(&file_name).decode_utf8_lossy().parse() else { continue };
            let folder = Folder::new(data_dir, name);
            let contents = folder.contents();
            let lock = folder.try_lock();
            let is_in_use = lock.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            if is_in_use || contents.answers() > 0 {
                found.push((folder, contents, is_in_use));
            } else if lock.is_ok() {
                let _ = fs::remove_dir(&folder.path);
            }
        }
        found.sort_by_key(|(_, contents, _)| contents.last_stored);
        found
    }

    /// Deletes expired files, and describes the answers that are left.
    pub(super) fn contents(&self) -> Contents {
        let mut contents = Contents::default();
        for (file_name, entry) in entries(&self.path) {
            let Ok((modified, length)) = entry.metadata().and_then(|file| Ok((file.modified()?, file.len()))) else {
                continue;
            };
            let is_expired = modified.elapsed().is_ok_and(|age| age.as_secs() > MAX_AGE_DAYS * 86_400);
            let id = AnswerId::parse(&file_name);
            if is_expired && (id.is_some() || file_name.starts_with(TEMPORARY_PREFIX)) {
                let _ = fs::remove_file(entry.path());
            } else if let Some(id) = id {
                contents.ids.push(id);
                contents.bytes += disk_bytes(length);
                contents.last_stored = contents.last_stored.max(Some(modified));
            }
        }
        contents.ids.sort_unstable();
        contents
    }

    fn try_lock(&self) -> io::Result<FolderLock> {
        let file = File::open(&self.path)?;
        file.try_lock()?;
        // Another process may have removed the folder between the open and the lock.
        let inode = |metadata: io::Result<Metadata>| metadata.ok().map(|metadata| metadata.ino());
        if inode(fs::metadata(&self.path)) != inode(file.metadata()) {
            return Err(TryLockError::WouldBlock.into());
        }
        Ok(FolderLock { _file: file })
    }

    /// Creates the folder if need be, and locks it. Fails with `WouldBlock` if another run is using it.
    pub(super) fn create_and_lock(&self) -> io::Result<FolderLock> {
        let mut tries = 1..LOCK_TRIES;
        loop {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
            // Some file systems have no modes.
            let _ = fs::set_permissions(&self.path, Permissions::from_mode(0o700));
            let locked = self.try_lock();
            if locked.is_ok() || tries.next().is_none() {
                return locked;
            }
            std::thread::sleep(LOCK_RETRY_INTERVAL);
        }
    }

    /// Deletes the folder. Fails with `WouldBlock` if a run is using it.
    pub fn remove(&self) -> io::Result<()> {
        let _lock = self.try_lock()?;
        fs::remove_dir_all(&self.path)
    }

    pub(super) fn path_of(&self, AnswerId { sequence, request, account }: &AnswerId) -> PathBuf {
        self.path.join(format!("{sequence}.{request}.{account:x}.answer"))
    }

    /// Writes a file that only its owner can read. It is not synced: it has to outlive the process, not a power cut.
    pub(super) fn write(&self, id: &AnswerId, bytes: &[u8]) -> io::Result<()> {
        let mut file = NamedTempFile::with_prefix_in(TEMPORARY_PREFIX, &self.path)?;
        file.write_all(bytes)?;
        file.persist(self.path_of(id))?;
        Ok(())
    }
}
