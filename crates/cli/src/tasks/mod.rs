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
pub use temporal::{Connect, Connecting, connect};
use tidegate_engine::config::Sources;
use tidegate_engine::wall_time;
use tidegate_tasks::RunStore;
use tidegate_tasks::sqlite::SqliteClient;
use tidegate_tasks::temporal::TemporalClient;

#[derive(Args)]
struct StoreArgs {
    /// Where the runs are kept [default: the configured one, or `tidegate` in the user's data directory]
    #[arg(long, value_name = "DIR", global = true)]
    data_dir: Option<PathBuf>,
    /// A TOML file that names the data directory
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// Use the runs on Temporal at this address. Credentials come from the TEMPORAL_ environment variables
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
        if let Some(address) = &self.temporal {
            let api = connect(address.clone(), self.namespace.clone()).await?;
            return Ok(RunStore::Temporal(TemporalClient::new(api, address, wall_time)));
        }
        let sources = Sources { file: self.config.clone(), data_dir: self.data_dir.clone(), redis: None };
        let dir = sources.read_paths()?.data_dir.unwrap_or_default();
        SqliteClient::open(&dir, wall_time)?.map(RunStore::Sqlite).with_context(|| {
            format!("no task has been run with {}; name the program's directory with --data-dir", dir.display())
        })
    }
}
