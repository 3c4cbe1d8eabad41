//! Exports the audit trail, and checks it.

use std::io::{BufRead, Write};

use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Desk;
use super::journal::{self, COLUMNS, Row};
use crate::chain::{Head, Line, damaged, sha256};
use crate::{Error, Event};

/// Further faults are only counted.
const MOST_LISTED: usize = 100;

#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    pub runs: u64,
    pub entries: u64,
    pub fault_count: u64,
    pub faults: Vec<String>,
}

impl Verdict {
    /// Keeps a finding, and passes on an error that says nothing about the trail.
    fn note(&mut self, checked: Result<(), Error>) -> Result<(), Error> {
        let Err(Error::Damaged(fault)) = checked else { return checked };
        self.fault_count += 1;
        self.faults.extend((self.faults.len() < MOST_LISTED).then_some(fault));
        Ok(())
    }
}

/// A line of an export: an entry, or else a value that the next entry refers to.
#[derive(Deserialize)]
struct Exported<'a> {
    hash: String,
    #[serde(borrow)]
    entry: Option<&'a RawValue>,
    #[serde(borrow)]
    value: Option<&'a RawValue>,
}

fn each_run(store: &Connection, mut visit: impl FnMut(Row) -> Result<(), Error>) -> Result<(), Error> {
    let mut select = store.prepare(&format!("SELECT {COLUMNS} FROM runs ORDER BY number"))?;
    select.query_map([], Row::read)?.try_for_each(|row| visit(row?))
}

fn check_run(store: &Connection, Row { number, view, .. }: &Row, entries: &mut u64) -> Result<(), Error> {
    let mut state = None;
    journal::with_entries(store, *number, &view.id, |journal| {
        for entry in journal {
            state = match entry?.event {
                Event::Entered { state } => Some(state),
                Event::Pruned { .. } => Some(view.state).filter(|state| view.pruned && state.is_final()),
                _ => state,
            };
            *entries += 1;
        }
        Ok(())
    })?;
    match state == Some(view.state) {
        true => Ok(()),
        false => Err(Error::Damaged(format!(
            "the run {:?} is listed as {}, which its entries do not say",
            view.id, view.state
        ))),
    }
}

/// Whether the store still has the chain that an export had.
fn check_holds(store: &Connection, run: &str, exported: &Head) -> Result<(), Error> {
    let row =
        journal::find(store, run)?.ok_or_else(|| Error::Damaged(format!("the exported run {run:?} is missing")))?;
    let mut select = store.prepare_cached("SELECT line FROM entries WHERE run = ?1 AND (hash = ?2 OR ?3)")?;
    let line: Option<String> =
        select.query_row(params![row.number, exported.hash, row.view.pruned], |row| row.get(0)).optional()?;
    let holds = match line.map(|line| serde_json::from_str::<Line>(&line)).transpose()? {
        Some(Line { event: Event::Pruned { after, .. }, entry, .. }) => {
            entry != exported.entries + 1 || after == exported.hash
        }
        found => found.is_some(),
    };
    holds.then_some(()).ok_or_else(|| damaged(run, exported.entries, "is not as it was exported"))
}

fn check_export(store: &Connection, export: &mut dyn BufRead, verdict: &mut Verdict) -> Result<(), Error> {
    let (mut run, mut head, mut is_broken) = (crate::Name::default(), Head::default(), false);
    for (index, text) in export.lines().enumerate() {
        let unreadable =
            |error: &dyn ToString| Error::invalid("against", format!("line {}: {}", index + 1, error.to_string()));
        let text = text.map_err(|error| unreadable(&error))?;
        let text = text.trim_start_matches('\u{feff}');
        if text.trim().is_empty() {
            continue;
        }
        let Exported { hash, entry, value } = serde_json::from_str(text).map_err(|error| unreadable(&error))?;
        let Some(entry) = entry.map(RawValue::get) else {
            let is_whole = value.is_some_and(|value| sha256(&[value.get()]) == hash);
            verdict.note(
                is_whole.then_some(()).ok_or(Error::Damaged(format!("line {} of the export is altered", index + 1))),
            )?;
            continue;
        };
        let line: Line = serde_json::from_str(entry).map_err(|error| unreadable(&error))?;
        if line.run != run {
            verdict.note(if head.entries > 0 { check_holds(store, &run, &head) } else { Ok(()) })?;
            (run, head, is_broken) = (line.run, Head::default(), false);
        }
        if !is_broken && let Err(fault) = head.follow(&run, entry, &hash) {
            is_broken = true;
            verdict.note(Err(Error::Damaged(format!("in the export, {fault}"))))?;
        }
    }
    verdict.note(if head.entries > 0 { check_holds(store, &run, &head) } else { Ok(()) })
}

impl Desk {
    /// Writes the entries of one run or of all, as lines of JSON. The outer error is the store's.
    pub fn export(&self, run: Option<&str>, output: &mut dyn Write) -> Result<std::io::Result<()>, Error> {
        let mut failure = None;
        let exported = self.store.with(|store| {
            let reading = store.transaction()?;
            let mut select = reading.prepare("SELECT hash, line FROM entries WHERE run = ?1 ORDER BY position")?;
            let mut write = |hash: &str, field: &str, json: &str| {
                failure = writeln!(output, r#"{{"hash":"{hash}","{field}":{json}}}"#).err();
                failure.as_ref().map_or(Ok(()), |_| Err(Error::Closed("the output is closed")))
            };
            let mut export = |row: Row| {
                for entry in select.query_map([row.number], |row| Ok((row.get(0)?, row.get(1)?)))? {
                    let (hash, line): (String, String) = entry?;
                    if let Ok(Line::<Event> { stored: Some(stored), .. }) = serde_json::from_str(&line)
                        && let Some(value) = journal::stored_value(&reading, row.number, &stored.sha256)?
                    {
                        write(&stored.sha256, "value", &value)?;
                    }
                    write(&hash, "entry", &line)?;
                }
                Ok(())
            };
            match run {
                Some(id) => export(journal::get(&reading, id)?),
                None => each_run(&reading, export),
            }
        });
        failure.map_or_else(|| exported.map(Ok), |failure| Ok(Err(failure)))
    }

    /// Checks every chain. An earlier export that was kept elsewhere also shows a chain that has been written anew.
    pub fn verify(&self, against: Option<&mut dyn BufRead>) -> Result<Verdict, Error> {
        self.store.with(|store| {
            let (reading, mut verdict, mut last) = (store.transaction()?, Verdict::default(), 0);
            let file: String = reading.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            verdict.note((file == "ok").then_some(()).ok_or(Error::Damaged(file)))?;
            each_run(&reading, |row| {
                let gap = row.number - std::mem::replace(&mut last, row.number) - 1;
                verdict.note(
                    (gap == 0)
                        .then_some(())
                        .ok_or(Error::Damaged(format!("{gap} runs before {:?} are missing", row.view.id))),
                )?;
                verdict.runs += 1;
                let checked = check_run(&reading, &row, &mut verdict.entries);
                verdict.note(checked)
            })?;
            let orphans = reading.prepare("SELECT 1 FROM entries WHERE run > ?1")?.exists([last])?;
            verdict.note(
                (!orphans).then_some(()).ok_or(Error::Damaged("the latest runs are missing, but have entries".into())),
            )?;
            against.map_or(Ok(()), |export| check_export(&reading, export, &mut verdict))?;
            Ok(verdict)
        })
    }
}
