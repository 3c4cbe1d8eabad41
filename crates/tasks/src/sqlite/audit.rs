//! Exports the audit trail, and checks it.

use std::io::Write;

use rusqlite::Connection;

use super::SqliteClient;
use super::journal::{self, COLUMNS, Row};
use crate::chain::{Head, Line};
use crate::{AuditReport, Error, Event, Name, audit};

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

/// Whether the run's stored hash chain still includes the exported head.
fn is_intact(store: &Connection, row: Row, exported: &Head) -> Result<bool, Error> {
    let found = journal::with_stored_entries(store, row.number, true, |mut entries| {
        (&mut entries)
            .find(|entry| row.view.pruned || !matches!(entry, Ok((_, hash)) if *hash != exported.hash))
            .transpose()
    })?;
    Ok(match found.and_then(|(line, _)| serde_json::from_str::<Line>(&line).ok()) {
        Some(Line { event: Event::Pruned { after, .. }, entry, .. }) => {
            entry != exported.entries + 1 || after == exported.hash
        }
        found => found.is_some(),
    })
}

impl SqliteClient {
    /// Writes the entries of one run or of all, as lines of JSON.
    pub fn export(&self, run: Option<&str>, output: &mut dyn Write) -> Result<(), Error> {
        self.store.with(|store| {
            let tx = store.transaction()?;
            let mut export = |row: Row| {
                journal::with_stored_entries(&tx, row.number, false, |entries| {
                    for entry in entries {
                        let (line, hash) = entry?;
                        audit::export(output, &hash, &line, |sha256| journal::stored_value(&tx, row.number, sha256))?;
                    }
                    Ok(())
                })
            };
            match run {
                Some(id) => export(journal::get(&tx, id)?),
                None => each_run(&tx, export),
            }
        })
    }

    /// Verifies each run's hash chain, and checks that the store still contains each chain head in `exported`.
    pub fn verify(&self, exported: &[(Name, Head)], report: &mut AuditReport) -> Result<(), Error> {
        self.store.with(|store| {
            let (tx, mut last) = (store.transaction()?, 0);
            let file: String = tx.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            report.require(file == "ok", || file.clone());
            each_run(&tx, |row| {
                let gap = row.number - std::mem::replace(&mut last, row.number) - 1;
                report.require(gap == 0, || format!("{gap} runs before {:?} are missing", row.view.id));
                report.runs += 1;
                let checked = check_run(&tx, &row, &mut report.entries);
                report.record_damage(checked)
            })?;
            let orphans = tx.prepare("SELECT 1 FROM entries WHERE run > ?1")?.exists([last])?;
            report.require(!orphans, || "the latest runs are missing, but have entries".into());
            for (run, head) in exported {
                report.record_comparison(
                    run,
                    head,
                    journal::find(&tx, run)?.map(|row| is_intact(&tx, row, head)).transpose()?,
                );
            }
            Ok(())
        })
    }
}
