//! `tidegate resume`: lists and removes the answers that `tidegate run --resume` has stored.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anyhow::{Context, anyhow};
use clap::{Args, Subcommand};
use indicatif::HumanBytes;
use serde::Serialize;
use tidegate_engine::config::Sources;
use tidegate_gateway::resume::{Folder, Name};
use tidegate_policy::Time;

use crate::text::{print, relative_time, sanitize, table};

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// A TOML file that names the data directory
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// Where the answers are stored [default: `tidegate` in the user's data directory]
    #[arg(long, value_name = "DIR", global = true)]
    data_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Action {
    /// List the names that have stored answers
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove stored answers, so that the next run under their name starts afresh
    Remove {
        #[arg(value_name = "NAME", required_unless_present = "all")]
        names: Vec<Name>,
        /// Remove the answers of every name
        #[arg(long, conflicts_with = "names")]
        all: bool,
    },
}

#[derive(Serialize)]
struct Row {
    name: String,
    answers: usize,
    bytes: u64,
    /// In seconds since 1970.
    last_stored: Option<u64>,
    running: bool,
}

fn rows_text(rows: &[Row]) -> String {
    if rows.is_empty() {
        return "No answers are stored.".into();
    }
    let cells = |row: &Row| {
        let last_stored = row.last_stored.map(|time| relative_time(Time(time as f64))).unwrap_or_default();
        let running = if row.running { "yes" } else { "no" };
        [row.name.clone(), row.answers.to_string(), HumanBytes(row.bytes).to_string(), last_stored, running.into()]
    };
    table(["NAME", "ANSWERS", "SIZE", "LAST STORED", "RUNNING"], rows.iter().map(cells))
}

fn remove(folder: &Folder) -> anyhow::Result<()> {
    let name = sanitize(folder.name.as_str());
    folder.remove().map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("no answers are stored under `{name}`"),
        ErrorKind::WouldBlock => anyhow!("a run is using `{name}`, so its answers were not removed"),
        _ => anyhow!("cannot remove `{name}`: {error}"),
    })?;
    print(false, &name, |name| format!("Removed `{name}`."))
}

pub fn run(Arguments { action, config, data_dir }: Arguments) -> anyhow::Result<()> {
    let settings = Sources { file: config, data_dir, redis: None }.read_paths()?;
    let data_dir = &settings.data_dir.context("name a data directory with --data-dir")?;
    match action {
        Action::List { json } => {
            let rows = Folder::list(data_dir).into_iter().map(|(folder, contents, running)| Row {
                name: folder.name.as_str().into(),
                answers: contents.answers(),
                bytes: contents.bytes,
                last_stored: contents
                    .last_stored
                    .and_then(|time| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())),
                running,
            });
            print(json, &rows.collect::<Vec<_>>(), |rows| rows_text(rows))
        }
        Action::Remove { names, all } => {
            let folders: Vec<_> = match all {
                true => Folder::list(data_dir).into_iter().map(|(folder, ..)| folder).collect(),
                false => names.into_iter().map(|name| Folder::new(data_dir, name)).collect(),
            };
            // One failure does not stop the others from being removed.
            folders.iter().map(remove).collect::<Vec<_>>().into_iter().collect()
        }
    }
}
