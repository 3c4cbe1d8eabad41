//! Lists runs and items, as they will be once every queued command has been applied.

use std::collections::{HashMap, HashSet};

use tidegate_policy::Time;

use super::journal::{Journal, Row, deliver_mail};
use super::{SqlClient, membership};
use crate::{Error, Filter, Inbox, Item, ItemFilter, Name, Run, RunDetail, RunView, State};

/// The live workers, with their tasks.
type Workers = HashMap<i64, HashSet<Name>>;

/// A run as it will be once its queued commands have been applied.
struct ProjectedRun {
    run: Run,
    items: Vec<Item>,
}

fn project(journal: &Journal, row: &Row, now: Time) -> Result<ProjectedRun, Error> {
    let mut run = journal.load(row.number, &row.view.id)?;
    let mut items = journal.items(row.number)?;
    deliver_mail(&mut run, journal.mail(row.number)?, now);
    for (step, item) in run.take_commit().items {
        items.retain(|open| open.step != step);
        items.extend(item);
    }
    Ok(ProjectedRun { run, items })
}

/// Returns `None` for a damaged run, which must not fail a whole listing.
fn project_if_intact(journal: &Journal, row: &Row, now: Time) -> Result<Option<ProjectedRun>, Error> {
    match project(journal, row, now) {
        Err(Error::Damaged(_)) => Ok(None),
        projected => projected.map(Some),
    }
}

fn is_waiting_for_worker(row: &Row, has_mail: bool, workers: &Workers, now: Time) -> bool {
    let is_due = match row.owner {
        Some(owner) if workers.contains_key(&owner) => false,
        Some(_) => has_mail || matches!(row.view.state, State::Running | State::Compensating),
        None => row.wake.is_some_and(|wake| wake <= now),
    };
    is_due && !row.view.state.is_final() && !workers.values().any(|tasks| tasks.contains(&row.view.task))
}

impl SqlClient {
    fn view(&self, journal: &Journal, row: &Row, workers: &Workers) -> Result<RunView, Error> {
        let (now, mut view) = ((self.clock)(), row.view.clone());
        let has_mail = !view.state.is_final() && journal.has_mail(&view.id)?;
        view.waiting_for_worker = is_waiting_for_worker(row, has_mail, workers, now);
        if has_mail && let Some(ProjectedRun { run, .. }) = project_if_intact(journal, row, now)? {
            (view.state, view.error) = (run.state(), run.error());
        }
        Ok(view)
    }

    pub(super) fn view_of(&self, journal: &Journal, id: &str) -> Result<RunView, Error> {
        self.view(journal, &journal.get(id)?, &membership::live_workers(journal, &self.location)?)
    }

    pub fn list(&self, filter: &Filter) -> Result<Vec<RunView>, Error> {
        self.store.read(|journal| {
            let rows = journal.list(filter)?;
            let workers = membership::live_workers(journal, &self.location)?;
            rows.iter().map(|row| self.view(journal, row, &workers)).collect()
        })
    }

    pub fn show(&self, id: &str) -> Result<RunDetail, Error> {
        self.store.read(|journal| {
            let (row, view) = (journal.get(id)?, self.view_of(journal, id)?);
            if row.view.pruned || row.is_marked_damaged() {
                return Ok(RunDetail::new(view, None, journal.whole_run_items(row.number)?));
            }
            match project(journal, &row, (self.clock)()) {
                Ok(ProjectedRun { run, items }) => {
                    let workers = membership::live_workers(journal, &self.location)?;
                    let mut detail = RunDetail::new(view, Some(&run), items);
                    if row.owner.is_none_or(|owner| !workers.contains_key(&owner)) {
                        let interrupted =
                            detail.steps.iter_mut().filter(|step| step.status == "running" && step.kind != "child");
                        interrupted.for_each(|step| step.status = "interrupted".into());
                    }
                    Ok(detail)
                }
                Err(Error::Damaged(cause)) => {
                    let error = view.error.clone().or(Some(format!("its journal is damaged: {cause}")));
                    Ok(RunDetail::new(RunView { error, ..view }, None, Vec::new()))
                }
                Err(error) => Err(error),
            }
        })
    }

    pub fn inbox(&self, filter: &ItemFilter) -> Result<Inbox, Error> {
        self.store.read(|journal| {
            // Leave out the items that queued commands will close.
            let mut decided = Vec::new();
            for row in journal.runs_with_mail_and_items()? {
                if let Some(ProjectedRun { run, .. }) = project_if_intact(journal, &row, (self.clock)())? {
                    decided.extend(run.closed_items().iter().map(|item| (row.number, item.entry)));
                }
            }
            journal.inbox(filter, &decided)
        })
    }
}
