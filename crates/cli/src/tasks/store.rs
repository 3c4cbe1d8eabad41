//! The runs that a command is about: in a data directory, or on Temporal.

use std::io::Write;
use std::pin::Pin;
use std::sync::Arc;

use tidegate_tasks::chain::Head;
use tidegate_tasks::embedded::Desk;
use tidegate_tasks::remote::{Office, Port};
use tidegate_tasks::{Command, Error, Filter, Item, Name, Receipt, RunDetail, RunView, Verdict};

pub type Connecting = Pin<Box<dyn Future<Output = Result<Arc<dyn Port>, Error>>>>;
/// Connects to Temporal at an address, in a namespace.
pub type Connect<'a> = &'a dyn Fn(String, Option<String>) -> Connecting;

#[cfg(feature = "temporal")]
pub fn connect(address: String, namespace: Option<String>) -> Connecting {
    let temporal = tidegate_temporal::Temporal::at(&address);
    let temporal = namespace.iter().fold(temporal, |temporal, name| temporal.namespace(name));
    Box::pin(async move { temporal.port().await })
}

#[cfg(not(feature = "temporal"))]
pub fn connect(_: String, _: Option<String>) -> Connecting {
    let hint = "this command was built without Temporal; install it with `--features temporal`, or the Python package's extra `temporal`";
    Box::pin(async { Err(Error::Closed(hint)) })
}

pub enum Store {
    Here(Desk),
    Temporal(Office),
}

impl Store {
    pub async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error> {
        match self {
            Store::Here(desk) => desk.list(&filter),
            Store::Temporal(office) => office.list(filter).await,
        }
    }

    pub async fn show(&self, run: &str) -> Result<RunDetail, Error> {
        match self {
            Store::Here(desk) => desk.show(run),
            Store::Temporal(office) => office.show(&run.into()).await,
        }
    }

    pub async fn inbox(&self, limit: u32, offset: u32) -> Result<Vec<Item>, Error> {
        match self {
            Store::Here(desk) => desk.inbox(Some(limit), offset),
            Store::Temporal(office) => office.inbox(Some(limit), offset).await,
        }
    }

    pub async fn command(&self, run: &str, command: Command) -> Result<Receipt, Error> {
        match self {
            Store::Here(desk) => desk.command(run, command),
            Store::Temporal(office) => office.command(&run.into(), command).await,
        }
    }

    pub async fn export(&self, run: Option<&str>, output: &mut dyn Write) -> Result<(), Error> {
        match self {
            Store::Here(desk) => desk.export(run, output),
            Store::Temporal(office) => office.export(run, output).await,
        }
    }

    pub async fn verify(&self, exported: &[(Name, Head)], verdict: &mut Verdict) -> Result<(), Error> {
        match self {
            Store::Here(desk) => desk.verify(exported, verdict),
            Store::Temporal(office) => office.verify(exported, verdict).await,
        }
    }
}
