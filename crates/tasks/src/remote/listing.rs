//! Goes through many runs: listings, the inbox and the audit trail.

use std::collections::HashSet;
use std::io::Write;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::messages::Memo;
use super::shelf::AT_ONCE;
use super::{Office, Status, WORKFLOW};
use crate::chain::Head;
use crate::view::PAGE_OF_RUNS;
use crate::{Error, Filter, Item, Name, RunView, State, Verdict, audit};

impl Office {
    /// Open runs come first. Temporal's listing can be a moment behind.
    async fn find(
        &self,
        state: Option<State>,
        most: usize,
        mut wanted: impl FnMut(&Memo) -> bool + Send,
    ) -> Result<Vec<Memo>, Error> {
        let status = match state {
            None => "!= 'ContinuedAsNew'",
            Some(State::Completed) => "= 'Completed'",
            Some(State::Failed | State::Cancelled) => "IN ('Failed', 'Terminated')",
            Some(_) => "= 'Running'",
        };
        let query = format!("WorkflowType = '{WORKFLOW}' AND ExecutionStatus {status}");
        let (mut found, mut seen, mut token) = (Vec::new(), HashSet::new(), Vec::new());
        loop {
            let (page, next) = self.server.ask(self.port().list(&query, token)).await?;
            for execution in page.into_iter().filter(|execution| seen.insert(execution.id.clone())) {
                // It may have been retried since.
                let latest = match (execution.status, state) {
                    (Status::Failed, Some(_)) => self.server.ask(self.port().describe(&execution.id)).await?,
                    _ => Some(execution),
                };
                let memo = latest.and_then(|execution| execution.memo());
                found.extend(memo.filter(|memo| state.is_none_or(|state| state == memo.run.state) && wanted(memo)));
                if found.len() >= most {
                    found.truncate(most);
                    return Ok(found);
                }
            }
            if next.is_empty() {
                return Ok(found);
            }
            token = next;
        }
    }

    pub async fn list(&self, Filter { state, task, mut after, limit }: Filter) -> Result<Vec<RunView>, Error> {
        let wanted = |Memo { run, .. }: &Memo| {
            let is_past = after.is_none();
            after.take_if(|after| *after == run.id);
            is_past && task.as_ref().is_none_or(|task| *task == run.task)
        };
        Ok(self
            .find(state, limit.unwrap_or(PAGE_OF_RUNS) as usize, wanted)
            .await?
            .into_iter()
            .map(|memo| memo.run)
            .collect())
    }

    pub async fn inbox(&self, limit: Option<u32>, offset: u32) -> Result<Vec<Item>, Error> {
        let (limit, offset) = (limit.unwrap_or(PAGE_OF_RUNS) as usize, offset as usize);
        let mut waiting = self.find(Some(State::NeedsPerson), usize::MAX, |_| true).await?;
        waiting.sort_by_key(|memo| memo.run.updated_at);
        let items_of = async |id: Name| self.foresee(&id, &self.read(&id).await?).await.map(|(_, items)| items);
        let readings: Vec<_> = waiting.into_iter().map(|memo| items_of(memo.run.id)).collect();
        let (mut readings, mut items) = (stream::iter(readings).buffered(AT_ONCE), Vec::new());
        while items.len() < offset + limit
            && let Some(more) = readings.try_next().await?
        {
            items.extend(more);
        }
        Ok(items.into_iter().skip(offset).take(limit).collect())
    }

    pub(super) async fn wake_parked(&self, tasks: &[Name]) -> Result<(), Error> {
        let is_mine = |memo: &Memo| memo.parked && tasks.contains(&memo.run.task);
        for Memo { run, .. } in
            self.find(Some(State::NeedsPerson), if tasks.is_empty() { 0 } else { usize::MAX }, is_mine).await?
        {
            self.signal(&run.id, &self.mail(&run.id, None).await?).await?;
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
            journal
                .lines
                .iter()
                .try_for_each(|(hash, line)| audit::export(output, hash, line.get(), |sha256| journal.value(sha256)))?;
        }
        Ok(())
    }

    /// Checks every chain, and that those of an earlier export are still there.
    pub async fn verify(&self, exported: &[(Name, Head)], verdict: &mut Verdict) -> Result<(), Error> {
        for id in self.all_ids().await? {
            let checked = async { self.foresee(&id, &self.read(&id).await?).await }.await;
            verdict.runs += 1;
            verdict.entries += checked.as_ref().map_or(0, |(run, _)| run.length());
            verdict.note(checked.map(drop))?;
        }
        for (id, head) in exported {
            let holds = match self.read(id).await {
                Err(Error::NoSuchRun(_)) => None,
                Err(Error::Damaged(_)) => Some(false),
                read => Some(read?.journal.lines.iter().any(|(hash, _)| *hash == head.hash)),
            };
            verdict.compare(id, head, holds);
        }
        Ok(())
    }
}
