//! One run's view of its stored answers: it takes each earlier answer at most once, and adds new ones.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_engine::config::size_text;
use tidegate_engine::{Cipher, Fingerprint, StoredResponse};
use tidegate_policy::{decode, encode};

use super::folder::{AnswerId, Folder, FolderLock, Name, disk_bytes};

/// When a run starts, the oldest of the other names are removed until the rest fit in this, or in the run's own limit
/// if that is larger.
const MAX_OTHER_NAMES_BYTES: u64 = 4 << 30;
/// A call goes on without the disk after this long.
const DISK_TIMEOUT: Duration = Duration::from_secs(2);
/// The fastest level. A stream repeats its framing in every event, so it still shrinks many times.
const COMPRESSION_LEVEL: i32 = 1;

#[derive(Clone, Copy)]
pub struct Options {
    pub max_bytes: usize,
    /// Serve an answer even if it was received with another credential or from another server.
    pub any_account: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub usd: f64,
    pub is_estimated: bool,
}

impl Cost {
    pub(super) fn add(&mut self, other: Cost) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.usd += other.usd;
        self.is_estimated |= other.is_estimated;
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub response: StoredResponse,
    pub cost: Cost,
}

/// What has happened in this run so far.
#[derive(Clone, Default)]
pub struct Report {
    /// The answers that earlier runs left.
    pub earlier: u64,
    pub served: u64,
    /// What the served answers cost when they were received.
    pub saved: Cost,
    /// Calls for which there was no answer.
    pub unmatched: u64,
    /// Calls whose only answers are another account's.
    pub other_account: u64,
    pub with_side_effects: u64,
    /// Stored answers that could not be read.
    pub damaged: u64,
    pub stored: u64,
    pub not_stored: u64,
    /// Why the last answer that was not stored was not.
    pub store_error: Option<String>,
}

/// Where a call's answer is to be stored.
pub(super) struct Slot {
    id: AnswerId,
    cipher: Cipher,
}

pub(super) enum Lookup {
    Found(Record),
    Missing(Arc<Slot>),
}

struct State {
    /// The earlier runs' answers that have not been served, by request. This run's own answers are never added.
    unserved: HashMap<String, VecDeque<AnswerId>>,
    next_sequence: u64,
    bytes: u64,
}

/// The answers stored under one name.
pub struct AnswerStore {
    folder: Folder,
    _lock: FolderLock,
    options: Options,
    state: Mutex<State>,
    pub(super) report: Mutex<Report>,
}

async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    let done = tokio::time::timeout(DISK_TIMEOUT, tokio::task::spawn_blocking(work)).await;
    done.map_err(|_| io::Error::other("the disk is too slow"))??
}

impl AnswerStore {
    /// Fails with `WouldBlock` if another run is using the name. Blocks.
    pub fn open(data_dir: &Path, name: Name, options: Options) -> io::Result<AnswerStore> {
        let folder = Folder::new(data_dir, name);
        let lock = folder.create_and_lock()?;
        let mut other_bytes = 0;
        for (other, contents, _) in Folder::list(data_dir).iter().rev().filter(|(other, ..)| other.name != folder.name)
        {
            other_bytes += contents.bytes;
            if other_bytes > MAX_OTHER_NAMES_BYTES.max(options.max_bytes as u64) {
                let _ = other.remove();
            }
        }
        let contents = folder.contents();
        let report = Mutex::new(Report { earlier: contents.answers() as u64, ..Report::default() });
        let next_sequence = contents.ids.last().map_or(0, |id| id.sequence.saturating_add(1));
        let mut state = State { unserved: HashMap::new(), next_sequence, bytes: contents.bytes };
        for id in contents.ids {
            state.unserved.entry(id.request.clone()).or_default().push_back(id);
        }
        Ok(AnswerStore { folder, _lock: lock, options, state: Mutex::new(state), report })
    }

    pub fn report(&self) -> Report {
        self.report.lock().clone()
    }

    /// Takes the oldest answer to the request. If there is none, returns the sequence number for a new one.
    fn next_answer(&self, request: &str, account: u64) -> Result<AnswerId, u64> {
        let (state, mut report) = (&mut *self.state.lock(), self.report.lock());
        match state.unserved.get_mut(request).filter(|ids| !ids.is_empty()) {
            None => report.unmatched += 1,
            Some(ids) => {
                let position = ids.iter().position(|id| self.options.any_account || id.account == account);
                if let Some(id) = position.and_then(|position| ids.remove(position)) {
                    return Ok(id);
                }
                report.other_account += 1;
            }
        }
        state.next_sequence = state.next_sequence.saturating_add(1);
        Err(state.next_sequence - 1)
    }

    pub(super) async fn take(self: &Arc<Self>, Fingerprint { cipher, account }: Fingerprint) -> Lookup {
        let slot = |sequence, cipher: Cipher| {
            Arc::new(Slot { id: AnswerId { sequence, request: cipher.name.clone(), account }, cipher })
        };
        let id = match self.next_answer(&cipher.name, account) {
            Ok(id) => id,
            Err(sequence) => return Lookup::Missing(slot(sequence, cipher)),
        };
        // If the answer is unreadable, the new one takes its turn among those to the same request.
        let slot = slot(id.sequence, cipher);
        let (store, read_slot) = (self.clone(), slot.clone());
        let read = on_disk(move || store.read(&id, &read_slot.cipher)).await;
        let mut report = self.report.lock();
        let Ok(record) = read else {
            report.damaged += 1;
            return Lookup::Missing(slot);
        };
        report.served += 1;
        report.saved.add(record.cost);
        Lookup::Found(record)
    }

    fn read(&self, id: &AnswerId, cipher: &Cipher) -> io::Result<Record> {
        let path = self.folder.path_of(id);
        let mut stored = fs::read(&path)?;
        let Some(compressed) = cipher.decrypt(&mut stored) else {
            fs::remove_file(path)?;
            return Err(io::ErrorKind::InvalidData.into());
        };
        decode(&zstd::decode_all(compressed)?).map_err(io::Error::other)
    }

    /// Stores an answer, or replaces the one in its slot.
    pub(super) async fn put(self: &Arc<Self>, slot: &Arc<Slot>, record: Record) -> io::Result<()> {
        let (store, slot) = (self.clone(), slot.clone());
        on_disk(move || store.write(&slot, &record)).await
    }

    fn write(&self, Slot { id, cipher }: &Slot, record: &Record) -> io::Result<()> {
        let compressed = zstd::bulk::compress(&encode(record), COMPRESSION_LEVEL)?;
        let stored = cipher.encrypt(compressed).ok_or_else(|| io::Error::other("encryption failed"))?;
        let replaced = fs::metadata(self.folder.path_of(id)).map_or(0, |file| disk_bytes(file.len()));
        let added = disk_bytes(stored.len() as u64).saturating_sub(replaced);
        {
            let mut state = self.state.lock();
            // The oldest answers are not evicted: a program's later requests are usually built from them.
            if state.bytes + added > self.options.max_bytes as u64 {
                let limit = size_text(self.options.max_bytes);
                return Err(io::Error::other(format!("the limit of {limit} is reached, which --resume-max-size sets")));
            }
            state.bytes += added;
        }
        self.folder.write(id, &stored).inspect_err(|_| self.state.lock().bytes -= added)
    }
}
