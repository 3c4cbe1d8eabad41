//! Writes and verifies exports of the audit trail.

use std::io::{BufRead, Write};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::chain::{Head, Line, damaged, sha256};
use crate::{Error, Event, Name};

/// Further faults are only counted.
const MAX_LISTED_FAULTS: usize = 100;

#[derive(Debug, Default, Serialize)]
pub struct AuditReport {
    pub runs: u64,
    pub entries: u64,
    pub fault_count: u64,
    pub faults: Vec<String>,
}

/// A line of an export: an entry, or else a large value that the next entry refers to by hash.
#[derive(Deserialize)]
struct ExportLine<'a> {
    hash: String,
    #[serde(borrow)]
    entry: Option<&'a RawValue>,
    #[serde(borrow)]
    value: Option<&'a RawValue>,
}

/// Writes an entry, preceded by its value if that is stored apart. A failure to write is [`Error::Output`].
pub(crate) fn export(
    output: &mut dyn Write,
    hash: &str,
    line: &str,
    fetch: impl FnOnce(&str) -> Result<Option<String>, Error>,
) -> Result<(), Error> {
    let mut write = |hash: &str, field: &str, json: &str| {
        writeln!(output, r#"{{"hash":"{hash}","{field}":{json}}}"#).map_err(|error| Error::Output(error.kind()))
    };
    if let Ok(Line::<Event> { stored: Some(stored), .. }) = serde_json::from_str(line)
        && let Some(value) = fetch(&stored.sha256)?
    {
        write(&stored.sha256, "value", &value)?;
    }
    write(hash, "entry", line)
}

impl AuditReport {
    /// Records damage as a fault, and passes any other error on.
    pub(crate) fn record_damage(&mut self, checked: Result<(), Error>) -> Result<(), Error> {
        match checked {
            Err(Error::Damaged(fault)) => self.require(false, || fault),
            other => return other,
        }
        Ok(())
    }

    /// Records a fault unless `is_ok`.
    pub(crate) fn require(&mut self, is_ok: bool, fault: impl FnOnce() -> String) {
        self.fault_count += u64::from(!is_ok);
        self.faults.extend((!is_ok && self.faults.len() < MAX_LISTED_FAULTS).then(fault));
    }

    /// Records a fault unless the store still has the exported hash chain. `is_intact` is `None` if the run is missing.
    pub(crate) fn record_comparison(&mut self, run: &str, exported: &Head, is_intact: Option<bool>) {
        self.require(is_intact.is_some(), || format!("the exported run {run:?} is missing"));
        self.require(is_intact != Some(false), || {
            damaged(run, exported.entries, "is not as it was exported").to_string()
        });
    }

    /// Verifies the hash chains within an export, and returns the head of each.
    pub fn read_export(&mut self, export: &mut dyn BufRead) -> Result<Vec<(Name, Head)>, Error> {
        let (mut heads, mut is_broken) = (Vec::<(Name, Head)>::new(), false);
        for (number, text) in (1..).zip(export.lines()) {
            let unreadable =
                |error: &dyn ToString| Error::invalid("against", format!("line {number}: {}", error.to_string()));
            let text = text.map_err(|error| unreadable(&error))?;
            let text = text.trim_start_matches('\u{feff}');
            if text.trim().is_empty() {
                continue;
            }
            let ExportLine { hash, entry, value } = serde_json::from_str(text).map_err(|error| unreadable(&error))?;
            let Some(entry) = entry.map(RawValue::get) else {
                let matches_hash = value.is_some_and(|value| sha256(&[value.get()]) == hash);
                self.require(matches_hash, || format!("line {number} of the export is altered"));
                continue;
            };
            let line: Line = serde_json::from_str(entry).map_err(|error| unreadable(&error))?;
            if heads.last().is_none_or(|(run, _)| *run != line.run) {
                heads.push((line.run, Head::default()));
                is_broken = false;
            }
            if let Some((run, head)) = heads.last_mut().filter(|_| !is_broken)
                && let Err(fault) = head.follow(run, entry, &hash)
            {
                is_broken = true;
                self.require(false, || format!("in the export, {fault}"));
            }
        }
        heads.retain(|(_, head)| head.entries > 0);
        Ok(heads)
    }
}
