//! The stored form of journal entries: one line of JSON each, in a hash chain.

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use crate::json::present;
use crate::{Entry, Error, Event, Json, Name};

/// A larger value is stored separately, and its line holds only a [`Reference`] to it.
const MAX_INLINE_BYTES: usize = 2048;

/// The SHA-256 of the concatenated parts, in hexadecimal.
pub fn sha256(parts: &[&str]) -> String {
    let mut hash = Context::new(&SHA256);
    parts.iter().for_each(|part| hash.update(part.as_bytes()));
    const_hex::encode(hash.finish())
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reference {
    pub sha256: String,
    pub bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Line<E = Event> {
    pub run: Name,
    pub entry: u64,
    pub at: Time,
    pub event: E,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub value: Option<Json>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<Reference>,
}

/// The end of a run's hash chain.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub entries: u64,
    /// SHA-256 of the previous hash concatenated with the last line. Empty before the first line.
    pub hash: String,
}

pub fn damaged(run: &str, entry: u64, problem: &str) -> Error {
    Error::Damaged(format!("entry {entry} of the run {run:?} {problem}"))
}

impl Head {
    /// Extends the chain with `entry`. Returns its line and, if its value is too large to inline, the hash under which
    /// the caller must store the value.
    pub fn append(&mut self, run: &Name, entry: &Entry) -> (String, Option<String>) {
        let large = entry.value.as_ref().map(Json::as_str).filter(|value| value.len() > MAX_INLINE_BYTES);
        let stored = large.map(|value| Reference { sha256: sha256(&[value]), bytes: value.len() });
        let value = entry.value.clone().filter(|_| stored.is_none());
        let line = Line { run: run.clone(), entry: entry.number, at: entry.at, event: &entry.event, value, stored };
        let text = serde_json::to_string(&line).expect("an entry always serialises");
        *self = Head { entries: entry.number, hash: sha256(&[&self.hash, &text]) };
        (text, line.stored.map(|stored| stored.sha256))
    }

    /// Parses the next line of `run`, checks it against `hash`, and advances the head.
    pub fn follow(&mut self, run: &str, text: &str, hash: &str) -> Result<Line, Error> {
        let unreadable = |error| damaged(run, self.entries + 1, &format!("cannot be read: {error}"));
        let line = serde_json::from_str::<Line>(text).map_err(unreadable)?;
        if let (Event::Pruned { after, .. }, 0) = (&line.event, self.entries) {
            *self = Head { entries: line.entry.saturating_sub(1), hash: after.clone() };
        }
        let (next, found) = (self.entries + 1, sha256(&[&self.hash, text]));
        if line.entry != next || &*line.run != run {
            return Err(damaged(run, next, "is missing"));
        }
        if found != hash {
            return Err(damaged(run, next, "does not match its hash"));
        }
        *self = Head { entries: next, hash: found };
        Ok(line)
    }
}

impl Line {
    /// Converts the line to an entry. `fetch` looks up a large value by its hash.
    pub fn into_entry(self, fetch: impl FnOnce(&str) -> Result<Option<String>, Error>) -> Result<Entry, Error> {
        let value = match self.stored {
            None => self.value,
            Some(stored) => {
                let text = fetch(&stored.sha256)?.filter(|text| sha256(&[text]) == stored.sha256);
                let value = text.and_then(|text| Json::parse(text).ok());
                Some(value.ok_or_else(|| damaged(&self.run, self.entry, "has a value that is missing or altered"))?)
            }
        };
        Ok(Entry { number: self.entry, at: self.at, event: self.event, value })
    }
}
