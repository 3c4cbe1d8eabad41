//! Queries across runs: listings, the inbox and the audit trail.

use std::collections::HashSet;
use std::io::Write;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::blob_store::MAX_CONCURRENT_REQUESTS;
use super::messages::Memo;
use super::{Status, TemporalClient, WORKFLOW};
use crate::chain::Head;
use crate::view::DEFAULT_PAGE_SIZE;
use crate::{AuditReport, Error, Filter, Inbox, ItemFilter, Name, Reason, RunView, State, audit};

impl TemporalClient {
    /// Returns up to `max` matching runs, open ones first. Temporal's listing is eventually consistent.
    async fn find(
        &self,
        state: Option<State>,
        max: usize,
        mut wanted: impl FnMut(&Memo) -> bool + Send,
    ) -> Result<Vec<Memo>, Error> {
        let status = match state {
            None => "!= 'ContinuedAsNew'",
            Some(State::Completed) => "= 'Completed'",
            Some(State::Failed | State::Cancelled) => "IN ('Failed', 'Terminated')",
            Some(_) => "= 'Running'",
        };
        let query = format!("WorkflowType = '{WORKFLOW}' AND ExecutionStatus {status}");
        let (mut found, mut seen_ids, mut token) = (Vec::new(), HashSet::new(), Vec::new());
        loop {
            let (page, next) = self.server.request(self.api().list(&query, token)).await?;
            for execution in page.into_iter().filter(|execution| seen_ids.insert(execution.id.clone())) {
                // A failed run may have been retried since the listing was updated.
                let latest = match (execution.status, state) {
                    (Status::Failed, Some(_)) => self.server.request(self.api().describe(&execution.id)).await?,
                    _ => Some(execution),
                };
                let memo = latest.and_then(|execution| execution.memo());
                found.extend(memo.filter(|memo| state.is_none_or(|state| state == memo.run.state) && wanted(memo)));
                if found.len() >= max {
                    found.truncate(max);
                    return Ok(found);
                }
            }
            if next.is_empty() {
                return Ok(found);
            }
            token = next;
        }
    }

    pub async fn list(&self, filter: Filter) -> Result<Vec<RunView>, Error> {
        let Filter { state, task, search, parent, after, limit } = filter;
        let matches = |run: &RunView| {
            task.as_ref().is_none_or(|task| *task == run.task)
                && search.as_ref().is_none_or(|search| run.id.contains(search))
                && (parent.is_none() || parent == run.parent)
        };
        let (limit, mut is_past_cursor) = (limit.unwrap_or(DEFAULT_PAGE_SIZE) as usize, after.is_none());
        let comes_after = |Memo { run, .. }: &Memo| {
            let was_past_cursor = is_past_cursor;
            is_past_cursor |= after.as_ref() == Some(&run.id);
            was_past_cursor && matches(run)
        };
        let mut found = self.find(state, limit, comes_after).await?;
        if let Some(after) = after.filter(|_| !is_past_cursor) {
            // The cursor's run has left this state since the previous page, so page by its creation time instead.
            let last = self.describe(&after).await?.1.created_at;
            found = self.find(state, limit, |Memo { run, .. }| run.created_at < last && matches(run)).await?;
        }
        let views: Vec<_> = found.into_iter().map(|memo| self.with_pending_commands(memo.run)).collect();
        stream::iter(views).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await
    }

    async fn with_pending_commands(&self, listed: RunView) -> Result<RunView, Error> {
        let view = if listed.state.is_final() { listed } else { self.describe(&listed.id).await?.1 };
        if !view.waiting_for_worker {
            return Ok(view);
        }
        let (run, _) = self.read_projected(&view.id).await?;
        Ok(view.updated_by(&run))
    }

    /// Lists inbox items. Reads histories only until the page is full, and counts one item for each remaining run.
    pub async fn inbox(&self, ItemFilter { task, reason, search, limit, offset }: &ItemFilter) -> Result<Inbox, Error> {
        let (limit, offset) = (limit.unwrap_or(DEFAULT_PAGE_SIZE) as usize, *offset as usize);
        let matches = |Memo { run, parked }: &Memo| {
            task.as_ref().is_none_or(|task| *task == run.task)
                && search.as_ref().is_none_or(|search| run.id.contains(search))
                && (*parked || *reason != Some(Reason::Parked))
        };
        let mut waiting = self.find(Some(State::NeedsPerson), usize::MAX, matches).await?;
        waiting.sort_by_key(|memo| memo.run.updated_at);
        let items_of = async |id: Name| self.read_projected(&id).await.map(|(_, items)| items);
        let fetches: Vec<_> = waiting.into_iter().map(|memo| items_of(memo.run.id)).collect();
        let (mut unfetched_runs, mut items) = (fetches.len(), Vec::new());
        let mut fetches = stream::iter(fetches).buffered(MAX_CONCURRENT_REQUESTS);
        while items.len() < offset + limit
            && let Some(more) = fetches.try_next().await?
        {
            items.extend(more.into_iter().filter(|item| reason.is_none_or(|reason| reason == item.reason)));
            unfetched_runs -= 1;
        }
        let count = (items.len() + unfetched_runs) as u32;
        Ok(Inbox { items: items.into_iter().skip(offset).take(limit).collect(), count })
    }

    pub(super) async fn wake_parked(&self, tasks: &[Name]) -> Result<(), Error> {
        let has_task = |memo: &Memo| memo.parked && tasks.contains(&memo.run.task);
        let max = if tasks.is_empty() { 0 } else { usize::MAX };
        for Memo { run, .. } in self.find(Some(State::NeedsPerson), max, has_task).await? {
            self.offer(&run.id).await?;
        }
        Ok(())
    }

    async fn all_ids(&self) -> Result<Vec<Name>, Error> {
        Ok(self.find(None, usize::MAX, |_| true).await?.into_iter().map(|memo| memo.run.id).collect())
    }

    /// Writes the entries of one run or of all, as lines of JSON.
    pub async fn export(&self, run: Option<&str>, output: &mut dyn Write) -> Result<(), Error> {
        for id in if let Some(id) = run { vec![id.into()] } else { self.all_ids().await? } {
            let journal = self.read(&id).await?.journal;
            for (hash, line) in &journal.lines {
                audit::export(output, hash, line.get(), |sha256| journal.value(sha256))?;
            }
        }
        Ok(())
    }

    /// Verifies each run's hash chain, and checks that Temporal still has each chain head in `exported`.
    pub async fn verify(&self, exported: &[(Name, Head)], report: &mut AuditReport) -> Result<(), Error> {
        for id in self.all_ids().await? {
            let checked = self.read_projected(&id).await;
            report.runs += 1;
            report.entries += checked.as_ref().map_or(0, |(run, _)| run.entry_count());
            report.record_damage(checked.map(drop))?;
        }
        for (id, head) in exported {
            let is_intact = match self.read(id).await {
                Err(Error::NoSuchRun(_)) => None,
                Err(Error::Damaged(_)) => Some(false),
                read => Some(read?.journal.lines.iter().any(|(hash, _)| *hash == head.hash)),
            };
            report.record_comparison(id, head, is_intact);
        }
        Ok(())
    }
}
