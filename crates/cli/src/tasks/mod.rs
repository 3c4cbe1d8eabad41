//! `tidegate tasks`, `inbox` and `audit`.

mod audit;
mod inbox;
mod runs;
mod send;
mod temporal;

use std::path::PathBuf;

use anyhow::Context;
pub use audit::Audit;
use clap::Args;
pub use inbox::Inbox;
pub use runs::Runs;
use serde::Serialize;
pub use temporal::{Connect, Connecting, connect};
use tidegate_engine::config::Sources;
use tidegate_engine::wall_time;
use tidegate_tasks::RunStore;
use tidegate_tasks::sqlite::SqliteClient;
use tidegate_tasks::temporal::TemporalClient;

use crate::text::print;

#[derive(Args)]
struct StoreArgs {
    /// Where the runs are kept [default: the configured one, or `tidegate` in the user's data directory]
    #[arg(long, value_name = "DIR", global = true)]
    data_dir: Option<PathBuf>,
    /// A TOML file that names the data directory
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// The runs are on Temporal at this address. Its own TEMPORAL_ variables give the key and the certificates
    #[arg(long, value_name = "HOST:PORT", global = true, conflicts_with_all = ["data_dir", "config"])]
    temporal: Option<String>,
    /// Temporal's namespace
    #[arg(long, value_name = "NAME", global = true)]
    namespace: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

impl StoreArgs {
    async fn open(&self, connect: Connect<'_>) -> anyhow::Result<RunStore> {
        anyhow::ensure!(self.temporal.is_some() || self.namespace.is_none(), "--namespace needs --temporal");
        Ok(match &self.temporal {
            Some(address) => RunStore::Temporal(TemporalClient::new(
                connect(address.clone(), self.namespace.clone()).await?,
                address,
                wall_time,
            )),
            None => RunStore::Sqlite(self.open_sqlite()?),
        })
    }

    fn open_sqlite(&self) -> anyhow::Result<SqliteClient> {
        let settings =
            Sources { file: self.config.clone(), data_dir: self.data_dir.clone(), redis: None }.read_paths()?;
        let dir = settings.data_dir.unwrap_or_default();
        let client = SqliteClient::open(&dir, wall_time)?;
        client.with_context(|| {
            format!("no task has been run with {}; name the program's directory with --data-dir", dir.display())
        })
    }

    fn print<T: Serialize>(&self, value: &T, to_text: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
        print(self.json, value, to_text)
    }
}
