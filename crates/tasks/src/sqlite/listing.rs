//! Lists runs and items, as they will be once every queued command has been applied.

use std::collections::{HashMap, HashSet};

use rusqlite::{Connection, named_params};
use tidegate_policy::Time;

use super::journal::{self, COLUMNS, Row};
use super::{SqliteClient, membership};
use crate::view::DEFAULT_PAGE_SIZE;
use crate::{Error, Filter, Inbox, Item, ItemFilter, Name, Run, RunDetail, RunView, State};

/// The live workers, with their tasks.
type Workers = HashMap<i64, HashSet<Name>>;

/// A run as it will be once its queued commands have been applied.
struct ProjectedRun {
    run: Run,
    items: Vec<Item>,
}

fn items(store: &Connection, clauses: &str, parameters: impl rusqlite::Params) -> Result<Vec<Item>, Error> {
    let mut select = store.prepare_cached(&format!("SELECT item FROM items {clauses}"))?;
    select.query_and_then(parameters, |row| Ok(serde_json::from_str(&row.get::<_, String>(0)?)?))?.collect()
}

fn project(store: &Connection, row: &Row, now: Time) -> Result<ProjectedRun, Error> {
    let mut run = journal::load(store, row.number, &row.view.id)?;
    let mut items = items(store, "WHERE run = ?1 ORDER BY position", [row.number])?;
    for (_, command) in journal::mail(store, row.number)? {
        run.deliver(command, now);
    }
    for (step, item) in run.commit().items {
        items.retain(|open| open.step != step);
        items.extend(item);
    }
    Ok(ProjectedRun { run, items })
}

/// Returns `None` for a damaged run, which must not fail a whole listing.
fn project_if_intact(store: &Connection, row: &Row, now: Time) -> Result<Option<ProjectedRun>, Error> {
    match project(store, row, now) {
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

impl SqliteClient {
    fn view(&self, store: &Connection, row: &Row, workers: &Workers) -> Result<RunView, Error> {
        let (now, mut view) = ((self.clock)(), row.view.clone());
        let has_mail = !view.state.is_final() && journal::has_mail(store, &view.id);
        view.waiting_for_worker = is_waiting_for_worker(row, has_mail, workers, now);
        if has_mail && let Some(ProjectedRun { run, .. }) = project_if_intact(store, row, now)? {
            (view.state, view.error) = (run.state(), run.error());
        }
        Ok(view)
    }

    pub(super) fn view_of(&self, store: &Connection, id: &str) -> Result<RunView, Error> {
        self.view(store, &journal::get(store, id)?, &membership::live_workers(store, &self.data_dir)?)
    }

    pub fn list(&self, filter: &Filter) -> Result<Vec<RunView>, Error> {
        self.store.with(|store| {
            let store = &store.transaction()?;
            let before =
                filter.after.as_ref().map_or(Ok(i64::MAX), |id| journal::get(store, id).map(|row| row.number))?;
            // Use different SQL when a filter is unset, since SQLite would not use an index for `:x IS NULL OR x = :x`.
            let state = if filter.state.is_some() { "state = :state" } else { ":state IS NULL" };
            let parent = if filter.parent.is_some() { "parent = :parent" } else { ":parent IS NULL" };
            let task = match (&filter.task, filter.state) {
                (None, _) => ":task IS NULL",
                (Some(_), None | Some(State::Completed)) => "task = :task",
                // Few runs are in any other state, so the `+` keeps SQLite from choosing the task index.
                (Some(_), Some(_)) => "+task = :task",
            };
            let mut select = store.prepare_cached(&format!(
                "SELECT {COLUMNS} FROM runs WHERE number < :before AND {state} AND {task} AND {parent}
                 AND (:search IS NULL OR instr(id, :search)) ORDER BY number DESC LIMIT :limit"
            ))?;
            let values = named_params! {
                ":before": before, ":state": filter.state, ":task": filter.task, ":parent": filter.parent,
                ":search": filter.search, ":limit": filter.limit.unwrap_or(DEFAULT_PAGE_SIZE),
            };
            let workers = membership::live_workers(store, &self.data_dir)?;
            select.query_and_then(values, |row| self.view(store, &Row::read(row)?, &workers))?.collect()
        })
    }

    pub fn show(&self, id: &str) -> Result<RunDetail, Error> {
        self.store.with(|store| {
            let store = &store.transaction()?;
            let (row, view) = (journal::get(store, id)?, self.view_of(store, id)?);
            if row.view.pruned || row.is_marked_damaged() {
                return Ok(RunDetail::new(view, None, items(store, "WHERE run = ?1 AND step = ''", [row.number])?));
            }
            match project(store, &row, (self.clock)()) {
                Ok(ProjectedRun { run, items }) => {
                    let workers = membership::live_workers(store, &self.data_dir)?;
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

    /// The items that queued commands will close, as a JSON array of `[run, entry]` pairs.
    fn decided_items(&self, store: &Connection) -> Result<String, Error> {
        let mut select = store.prepare_cached(&format!(
            "SELECT {COLUMNS} FROM runs WHERE number IN (SELECT run FROM mail) AND number IN (SELECT run FROM items)"
        ))?;
        let mut decided = Vec::new();
        for row in select.query_map([], Row::read)? {
            let row = row?;
            let closed = project_if_intact(store, &row, (self.clock)())?.map(|projected| projected.run.closed_items());
            decided.extend(closed.into_iter().flatten().map(|item| (row.number, item.entry)));
        }
        Ok(serde_json::to_string(&decided)?)
    }

    pub fn inbox(&self, filter: &ItemFilter) -> Result<Inbox, Error> {
        const MATCHING: &str = "CROSS JOIN runs ON number = run
            WHERE (error IS NULL OR step = '') AND (?1 IS NULL OR task = ?1) AND (?2 IS NULL OR instr(id, ?2))
            AND (?3 IS NULL OR item ->> 'reason' = ?3)
            AND (?4 = '[]' OR (run, item ->> 'entry') NOT IN (SELECT value ->> 0, value ->> 1 FROM json_each(?4)))";
        self.store.with(|store| {
            let store = &store.transaction()?;
            let (reason, decided) = (filter.reason.map(|reason| reason.to_string()), self.decided_items(store)?);
            let (task, search, limit) = (&filter.task, &filter.search, filter.limit.unwrap_or(DEFAULT_PAGE_SIZE));
            let mut count = store.prepare_cached(&format!("SELECT count(*) FROM items {MATCHING}"))?;
            let page = format!("{MATCHING} ORDER BY position LIMIT ?5 OFFSET ?6");
            Ok(Inbox {
                count: count.query_row((task, search, &reason, &decided), |row| row.get(0))?,
                items: items(store, &page, (task, search, &reason, &decided, limit, filter.offset))?,
            })
        })
    }
}
