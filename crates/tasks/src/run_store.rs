//! One interface for inspecting runs and sending them commands, on SQLite or on Temporal.

use std::io::Write;

use crate::chain::Head;
use crate::sqlite::SqliteClient;
use crate::temporal::TemporalClient;
use crate::{AuditReport, Command, Error, Filter, Inbox, ItemFilter, Name, Receipt, RunDetail, RunView};

/// With SQLite, the methods block although they are `async`.
pub enum RunStore {
    Sqlite(SqliteClient),
    Temporal(TemporalClient),
}

impl RunStore {
    pub async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error> {
        match self {
            RunStore::Sqlite(client) => client.list(&filter),
            RunStore::Temporal(client) => client.list(filter).await,
        }
    }

    pub async fn show(&self, run: &str) -> Result<RunDetail, Error> {
        match self {
            RunStore::Sqlite(client) => client.show(run),
            RunStore::Temporal(client) => client.show(&run.into()).await,
        }
    }

    pub async fn inbox(&self, filter: &ItemFilter) -> Result<Inbox, Error> {
        match self {
            RunStore::Sqlite(client) => client.inbox(filter),
            RunStore::Temporal(client) => client.inbox(filter).await,
        }
    }

    pub async fn command(&self, run: &str, command: Command) -> Result<Receipt, Error> {
        match self {
            RunStore::Sqlite(client) => client.command(run, command),
            RunStore::Temporal(client) => client.command(&run.into(), command).await,
        }
    }

    pub async fn export(&self, run: Option<&str>, output: &mut dyn Write) -> Result<(), Error> {
        match self {
            RunStore::Sqlite(client) => client.export(run, output),
            RunStore::Temporal(client) => client.export(run, output).await,
        }
    }

    pub async fn verify(&self, exported: &[(Name, Head)], report: &mut AuditReport) -> Result<(), Error> {
        match self {
            RunStore::Sqlite(client) => client.verify(exported, report),
            RunStore::Temporal(client) => client.verify(exported, report).await,
        }
    }
}
