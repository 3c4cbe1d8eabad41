//! Exports the audit trail, and checks it.

use std::io::Write;

use super::SqlClient;
use super::journal::{Journal, Row};
use crate::chain::{Head, Line};
use crate::{AuditReport, Error, Event, Name, audit};

fn check_run(journal: &Journal, Row { number, view, .. }: &Row, entry_count: &mut u64) -> Result<(), Error> {
    let mut state = None;
    journal.with_entries(*number, &view.id, |entries| {
        for entry in entries {
            state = match entry?.event {
                Event::Entered { state } => Some(state),
                Event::Pruned { .. } => Some(view.state).filter(|state| view.pruned && state.is_final()),
                _ => state,
            };
            *entry_count += 1;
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
fn is_intact(journal: &Journal, row: Row, exported: &Head) -> Result<bool, Error> {
    let found = journal.with_stored_entries(row.number, true, |mut entries| {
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

impl SqlClient {
    /// Writes the entries of one run or of all, as lines of JSON.
    pub fn export(&self, run: Option<&str>, output: &mut dyn Write) -> Result<(), Error> {
        self.store.read(|journal| {
            let mut export = |row: Row| {
                journal.with_stored_entries(row.number, false, |entries| {
                    for entry in entries {
                        let (line, hash) = entry?;
                        audit::export(output, &hash, &line, |sha256| journal.stored_value(row.number, sha256))?;
                    }
                    Ok(())
                })
            };
            match run {
                Some(id) => export(journal.get(id)?),
                None => journal.each_run(export),
            }
        })
    }

    /// Verifies each run's hash chain, and checks that the store still contains each chain head in `exported`.
    pub fn verify(&self, exported: &[(Name, Head)], report: &mut AuditReport) -> Result<(), Error> {
        self.store.read(|journal| {
            journal.file_damage()?.into_iter().for_each(|damage| report.require(false, || damage));
            let mut last = 0;
            journal.each_run(|row| {
                let gap = row.number - std::mem::replace(&mut last, row.number) - 1;
                report.require(gap == 0, || format!("{gap} runs before {:?} are missing", row.view.id));
                report.runs += 1;
                let checked = check_run(journal, &row, &mut report.entries);
                report.record_damage(checked)
            })?;
            let has_orphans = journal.has_entries_of_later_runs(last)?;
            report.require(!has_orphans, || "the latest runs are missing, but have entries".into());
            for (run, head) in exported {
                let is_intact = journal.find(run)?.map(|row| is_intact(journal, row, head)).transpose()?;
                report.record_comparison(run, head, is_intact);
            }
            Ok(())
        })
    }
}
