//! `tidegate audit`.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use tidegate_tasks::embedded::Verdict;

use super::{Place, plain, unless_closed};

#[derive(Args)]
pub struct Audit {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    place: Place,
}

#[derive(Subcommand)]
enum Action {
    /// Check that no entry has been changed, removed or reordered. It exits with 1 if one has
    Verify {
        /// An earlier export, which also shows a chain that has been written anew
        #[arg(long, value_name = "FILE")]
        against: Option<PathBuf>,
    },
    /// Print the audit trail of one run or of all, as lines of JSON
    Export { run: Option<String> },
}

fn describe(Verdict { runs, entries, fault_count, faults }: &Verdict) -> String {
    let listed: String = faults.iter().map(|fault| format!("\n  {}", plain(fault))).collect();
    match fault_count {
        0 => format!("The audit trail is whole. Runs: {runs}. Entries: {entries}."),
        _ => format!("The audit trail is damaged. Faults: {fault_count}.{listed}"),
    }
}

impl Audit {
    /// Returns the exit code.
    pub fn run(self) -> anyhow::Result<u8> {
        let desk = self.place.desk()?;
        match self.action {
            Action::Verify { against } => {
                let open = |path: PathBuf| File::open(&path).with_context(|| format!("cannot read {}", path.display()));
                let mut export = against.map(open).transpose()?.map(BufReader::new);
                let verdict = desk.verify(export.as_mut().map(|export| export as &mut dyn BufRead))?;
                self.place.print(&verdict, describe).map(|()| u8::from(verdict.fault_count > 0))
            }
            Action::Export { run } => {
                let mut output = BufWriter::new(std::io::stdout());
                unless_closed(desk.export(run.as_deref(), &mut output)?.and_then(|()| output.flush())).map(|()| 0)
            }
        }
    }
}
