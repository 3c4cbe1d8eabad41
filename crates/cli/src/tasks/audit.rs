//! `tidegate audit`: verifies or exports the audit trail of durable tasks.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use tidegate_tasks::{AuditReport, Error};

use super::{Connect, StoreArgs};
use crate::text::{ignore_broken_pipe, print, sanitize};

#[derive(Args)]
pub struct Audit {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    store_args: StoreArgs,
}

#[derive(Subcommand)]
enum Action {
    /// Check that no entry has been changed, removed or reordered. Exits with 1 if the check fails
    Verify {
        /// An earlier export to compare with, which also detects a rewritten hash chain
        #[arg(long, value_name = "FILE")]
        against: Option<PathBuf>,
    },
    /// Print the audit trail of one run, or of all runs, as JSON lines
    Export { run: Option<String> },
}

fn describe(AuditReport { runs, entries, fault_count, faults }: &AuditReport) -> String {
    let listed: String = faults.iter().map(|fault| format!("\n  {}", sanitize(fault))).collect();
    match fault_count {
        0 => format!("The audit trail is whole. Runs: {runs}. Entries: {entries}."),
        _ => format!("The audit trail is damaged. Faults: {fault_count}.{listed}"),
    }
}

impl Audit {
    /// Returns the exit code.
    pub async fn run(self, connect: Connect<'_>) -> anyhow::Result<u8> {
        let store = self.store_args.open(connect).await?;
        match self.action {
            Action::Verify { against } => {
                let open = |path: PathBuf| File::open(&path).with_context(|| format!("cannot read {}", path.display()));
                let (export, mut report) = (against.map(open).transpose()?, AuditReport::default());
                let exported = export.map(|export| report.read_export(&mut BufReader::new(export))).transpose()?;
                store.verify(&exported.unwrap_or_default(), &mut report).await?;
                print(self.store_args.json, &report, describe).map(|()| u8::from(report.fault_count > 0))
            }
            Action::Export { run } => {
                let mut output = BufWriter::new(std::io::stdout());
                let written = match store.export(run.as_deref(), &mut output).await {
                    Err(Error::Output(kind)) => Err(kind.into()),
                    exported => exported.map(|()| output.flush())?,
                };
                ignore_broken_pipe(written).map(|()| 0)
            }
        }
    }
}
