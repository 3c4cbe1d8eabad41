//! The runs that a person looks at: in a data directory, or on Temporal.

use std::io::Write;

use crate::chain::Head;
use crate::embedded::Desk;
use crate::remote::Office;
use crate::{Command, Error, Filter, Inbox, ItemFilter, Name, Receipt, RunDetail, RunView, Verdict};

/// On a data directory, its methods block.
pub enum Archive {
    Here(Desk),
    Temporal(Office),
}

impl Archive {
    pub async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error> {
        match self {
            Archive::Here(desk) => desk.list(&filter),
            Archive::Temporal(office) => office.list(filter).await,
        }
    }

    pub async fn show(&self, run: &str) -> Result<RunDetail, Error> {
        match self {
            Archive::Here(desk) => desk.show(run),
            Archive::Temporal(office) => office.show(&run.into()).await,
        }
    }

    pub async fn inbox(&self, filter: &ItemFilter) -> Result<Inbox, Error> {
        match self {
            Archive::Here(desk) => desk.inbox(filter),
            Archive::Temporal(office) => office.inbox(filter).await,
        }
    }

    pub async fn command(&self, run: &str, command: Command) -> Result<Receipt, Error> {
        match self {
            Archive::Here(desk) => desk.command(run, command),
            Archive::Temporal(office) => office.command(&run.into(), command).await,
        }
    }

    pub async fn export(&self, run: Option<&str>, output: &mut dyn Write) -> Result<(), Error> {
        match self {
            Archive::Here(desk) => desk.export(run, output),
            Archive::Temporal(office) => office.export(run, output).await,
        }
    }

    pub async fn verify(&self, exported: &[(Name, Head)], verdict: &mut Verdict) -> Result<(), Error> {
        match self {
            Archive::Here(desk) => desk.verify(exported, verdict),
            Archive::Temporal(office) => office.verify(exported, verdict).await,
        }
    }
}
