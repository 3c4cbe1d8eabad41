//! `tidegate tasks`, `inbox` and `audit`.

mod audit;
mod inbox;
mod programs;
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
use tidegate_tasks::sql::{Location, PostgresUrl, SqlClient};
use tidegate_tasks::temporal::TemporalClient;

/// The flags for runs that are not in the data directory.
#[derive(Args)]
pub struct ServerArgs {
    /// Use the runs in this Postgres database. The password can come from PGPASSWORD
    #[arg(long, value_name = "URL", global = true, conflicts_with = "temporal")]
    postgres: Option<String>,
    /// Use the runs on Temporal at this address. Credentials come from the TEMPORAL_ environment variables
    #[arg(long, value_name = "HOST:PORT", global = true)]
    temporal: Option<String>,
    /// Temporal's namespace
    #[arg(long, value_name = "NAME", global = true)]
    namespace: Option<String>,
}

fn open_sql(location: &Location, creates: bool) -> anyhow::Result<Option<RunStore>> {
    let client = if creates {
        Some(SqlClient::open(location, wall_time)?)
    } else {
        SqlClient::open_existing(location, wall_time)?
    };
    Ok(client.map(RunStore::Sql))
}

impl ServerArgs {
    /// Returns `None` if the flags name no server. `creates` allows a database that has no tables yet.
    pub async fn open(&self, connect: Connect<'_>, creates: bool) -> anyhow::Result<Option<RunStore>> {
        anyhow::ensure!(self.temporal.is_some() || self.namespace.is_none(), "--namespace needs --temporal");
        if let Some(address) = &self.temporal {
            let api = connect(address.clone(), self.namespace.clone()).await?;
            return Ok(Some(RunStore::Temporal(TemporalClient::new(api, address, wall_time))));
        }
        let Some(url) = self.postgres.as_deref().map(PostgresUrl::parse).transpose()? else { return Ok(None) };
        let store = open_sql(&Location::Postgres(url.clone()), creates)?;
        store.with_context(|| format!("no task has been run with {url}")).map(Some)
    }
}

#[derive(Args)]
struct StoreArgs {
    /// Where the runs are kept [default: the configured one, or `tidegate` in the user's data directory]
    #[arg(long, value_name = "DIR", global = true, conflicts_with_all = ["postgres", "temporal"])]
    data_dir: Option<PathBuf>,
    /// A TOML file that names the data directory
    #[arg(long, value_name = "FILE", global = true, conflicts_with_all = ["postgres", "temporal"])]
    config: Option<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

impl StoreArgs {
    async fn open(&self, connect: Connect<'_>) -> anyhow::Result<RunStore> {
        self.open_or_create(connect, false).await
    }

    async fn open_or_create(&self, connect: Connect<'_>, creates: bool) -> anyhow::Result<RunStore> {
        if let Some(store) = self.server.open(connect, creates).await? {
            return Ok(store);
        }
        let sources = Sources { file: self.config.clone(), data_dir: self.data_dir.clone(), redis: None };
        let dir = sources.read_paths()?.data_dir.unwrap_or_default();
        open_sql(&Location::Sqlite(dir.clone()), creates)?.with_context(|| {
            format!("no task has been run with {}; name the program's directory with --data-dir", dir.display())
        })
    }
}
