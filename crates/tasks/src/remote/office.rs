//! Starts, reads and answers runs on Temporal, whether or not a worker is running.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tidegate_policy::Time;
use tokio::time::{Instant, sleep};

use super::messages::{FORMAT, Leaf, Mail, Memo, Opening, Past, text};
use super::shelf::{AT_ONCE, PAGE, Server};
use super::{Execution, Launch, Port, Record, Status, WORKFLOW, task_queue};
use crate::chain::Head;
use crate::view::PAGE_OF_RUNS;
use crate::{
    Command, Ended, Error, Filter, Item, Letter, Name, Outcome, Receipt, Run, RunDetail, RunView, Signature, Start,
    State, Until, Verdict, audit,
};

/// How long a command's sender waits to see it applied. It is stored either way.
const DELIVERY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Office {
    pub(super) server: Server,
    pub(super) clock: fn() -> Time,
}

/// A run's history.
struct Read {
    opening: Opening,
    journal: Leaf,
    unread: Vec<Mail>,
}

impl Execution {
    fn memo(&self) -> Option<Memo> {
        let mut memo: Memo = serde_json::from_str(self.memo.as_ref()?).ok()?;
        if self.status != Status::Running && !memo.run.state.is_final() {
            (memo.run.state, memo.run.error) =
                (State::Cancelled, Some("it was terminated in Temporal, and nothing was undone".into()));
        }
        Some(memo)
    }
}

impl Office {
    /// `address` is for messages.
    pub fn new(port: Arc<dyn Port>, address: &str, clock: fn() -> Time) -> Office {
        Office { server: Server { port, address: address.into() }, clock }
    }

    fn port(&self) -> &dyn Port {
        &*self.server.port
    }

    async fn launch(&self, id: &Name, opening: &Opening, replaces: bool) -> Result<bool, Error> {
        let task = &opening.origin.task;
        let run = RunView::new(id, &opening.origin, opening.created_at);
        let launch = Launch {
            id: id.to_string(),
            workflow: WORKFLOW,
            task_queue: task_queue(task),
            input: text(opening),
            memo: Some(text(&Memo { run, parked: false })),
            summary: task.to_string(),
            replaces,
            delay: None,
        };
        self.server.ask(self.port().launch(launch)).await
    }

    async fn records(&self, id: &Name, whole: bool) -> Result<(Opening, Vec<Record>), Error> {
        let records =
            self.server.ask(self.port().history(id, whole)).await?.ok_or_else(|| Error::NoSuchRun(id.clone()))?;
        let input = if let Some(Record::Input(input)) = records.first() { input } else { "" };
        Ok((Opening::read(input)?, records))
    }

    /// Ends once the run is stored. Says whether it is new.
    pub async fn start(&self, start: Start) -> Result<bool, Error> {
        // Pages that are stored again for a run that has ended would never be released.
        let is_large = start.input.as_str().len() > PAGE;
        if !is_large || self.server.ask(self.port().describe(&start.id)).await?.is_none() {
            let past = Past::Input(self.server.shelf(&start.id).pack(&start.input, PAGE).await?);
            let (origin, digest, created_at) = (start.origin.clone(), start.input.digest(), (self.clock)());
            let opening = Opening {
                format: FORMAT,
                origin,
                digest,
                created_at,
                past,
                mail: vec![],
                errands: vec![],
                token: None,
            };
            if self.launch(&start.id, &opening, false).await? {
                return Ok(true);
            }
        }
        let (found, _) = self.records(&start.id, false).await?;
        start.check_is(&RunView::new(&start.id, &found.origin, found.created_at), &found.digest).map(|()| false)
    }

    async fn describe(&self, id: &Name) -> Result<(Status, RunView), Error> {
        let execution = self.server.ask(self.port().describe(id)).await?;
        execution
            .and_then(|execution| Some((execution.status, execution.memo()?.run)))
            .ok_or_else(|| Error::NoSuchRun(id.clone()))
    }

    pub async fn watch(&self, id: &Name, until: Until) -> Result<Ended, Error> {
        let mut pause: f64 = 0.05;
        loop {
            let (status, view) = self.describe(id).await?;
            let has_result = view.state == State::Completed;
            if until.is_met_by(view.state) && !(has_result && matches!(status, Status::Running | Status::Completed)) {
                return Ok((view, None));
            }
            // Temporal has no wait for a memo to change, but one for the end.
            pause = if until == Until::Ended || has_result { 20.0 } else { (pause * 1.5).min(5.0) };
            if let Some(result) = self.server.within(pause, self.port().result(id, pause)).await? {
                let view = if has_result { view } else { self.describe(id).await?.1 };
                return Ok((view, Some(self.server.shelf(id).unpack(&serde_json::from_str(&result)?).await?)));
            }
        }
    }

    async fn read(&self, id: &Name) -> Result<Read, Error> {
        let (opening, records) = self.records(id, true).await?;
        let (mut unread, mut turns) = (opening.mail.clone(), Vec::new());
        for record in records {
            match record {
                Record::Signal(signal) => unread.extend(serde_json::from_str(&signal)),
                Record::Marker(turn) => turns.push(turn),
                Record::Input(_) => {}
            }
        }
        let journal = Leaf::of_history(&opening, &turns, &mut self.server.shelf(id)).await?;
        let read: HashSet<u64> = journal.read.iter().map(|(id, _)| *id).collect();
        unread.retain(|mail| !read.contains(&mail.id));
        Ok(Read { opening, journal, unread })
    }

    /// The run and its items as they will be once a worker has read its mail.
    async fn foresee(&self, id: &Name, read: &Read) -> Result<(Run, Vec<Item>), Error> {
        let mut shelf = self.server.shelf(id);
        let (mut run, _) = read.journal.run(id, &read.opening, &mut shelf).await?;
        for command in read.unread.iter().filter_map(|mail| mail.command.as_ref()) {
            run.deliver(shelf.unpack(command).await?, (self.clock)());
        }
        let items: BTreeMap<_, _> = read.journal.items.iter().cloned().chain(run.commit().items).collect();
        let mut items: Vec<Item> = items.into_values().flatten().collect();
        items.sort_by_key(|item| item.entry);
        Ok((run, items))
    }

    pub async fn show(&self, id: &Name) -> Result<RunDetail, Error> {
        let (status, listed) = self.describe(id).await?;
        let (run, items) = self.foresee(id, &self.read(id).await?).await?;
        Ok(match status {
            Status::Other => RunDetail::new(listed, Some(&run), Vec::new()),
            _ => RunDetail::new(run.view(listed.created_at, listed.updated_at), Some(&run), items),
        })
    }

    async fn mail(&self, id: &Name, command: Option<&Command>) -> Result<Mail, Error> {
        let command = match command {
            Some(command) => Some(self.server.shelf(id).pack(command, PAGE).await?),
            None => None,
        };
        Ok(Mail { id: fastrand::u64(1..), command })
    }

    async fn signal(&self, id: &Name, mail: &Mail) -> Result<bool, Error> {
        self.server.ask(self.port().signal(id, text(mail))).await
    }

    /// Refuses a command that the run cannot take. Otherwise it applies once, when a worker reads it.
    pub async fn command(&self, id: &Name, mut command: Command) -> Result<Receipt, Error> {
        if let (Status::Other, view) = self.describe(id).await? {
            return Err(Error::Conflict(format!("the run {id:?} has ended: {}", view.error.unwrap_or_default())));
        }
        let read = self.read(id).await?;
        let (mut run, items) = self.foresee(id, &read).await?;
        let (had_ended, early_before) = (run.state().is_final(), run.early_answers());
        run.command(command.clone(), (self.clock)())?;
        let early = run.early_answers() > early_before;
        // Another answer may get there first, and this one must not then hit the step's next item.
        if let (Command::Answer(answer), false) = (&mut command, early) {
            let item = items.iter().find(|item| answer.step.as_ref().is_none_or(|step| *step == item.step));
            answer.entry = answer.entry.or(item.map(|item| item.entry));
        }
        let mail = self.mail(id, Some(&command.accepted())).await?;
        if !self.signal(id, &mail).await? && !(had_ended && self.reopen(id, read, mail.clone()).await?) {
            return Err(Error::Conflict(format!("the run {id:?} has changed meanwhile")));
        }
        let (deadline, mut pause) = (Instant::now() + DELIVERY, Duration::from_millis(25));
        while Instant::now() < deadline {
            sleep(pause).await;
            // It is stored, so an error now must not look like a refusal.
            let Ok(read) = self.read(id).await else { break };
            if let Some((_, Some(refusal))) = read.journal.read.iter().find(|(read, _)| *read == mail.id) {
                return Err(Error::Conflict(refusal.clone()));
            }
            if read.unread.iter().all(|unread| unread.id != mail.id) {
                run = self.foresee(id, &read).await.map_or(run, |(run, _)| run);
                break;
            }
            pause = (pause * 2).min(DELIVERY / 4);
        }
        run.commit();
        Ok(Receipt { run: id.clone(), state: run.state(), early })
    }

    /// Its pages have been released, so the whole journal is stored anew.
    async fn reopen(&self, id: &Name, Read { opening, journal, .. }: Read, mail: Mail) -> Result<bool, Error> {
        let past =
            Past::Journal(self.server.shelf(id).pack(&Leaf { read: vec![], pages: vec![], ..journal }, 0).await?);
        self.launch(id, &Opening { past, mail: vec![mail], errands: vec![], token: None, ..opening }, true).await
    }

    async fn tell(&self, id: &Name, command: &Command) -> Result<bool, Error> {
        self.signal(id, &self.mail(id, Some(command)).await?).await
    }

    /// A child that has been terminated never reports its own end. One that has not arrived yet is an error, which has
    /// this tried again.
    async fn recall(&self, id: &Name, command: &Command) -> Result<(), Error> {
        if !self.tell(id, command).await?
            && let (Status::Other, RunView { parent: Some(parent), error, .. }) = self.describe(id).await?
        {
            let (step, outcome) =
                (id.get(parent.len() + 1..).unwrap_or_default().into(), Outcome::Failed(error.unwrap_or_default()));
            self.tell(&parent, &Command::ChildEnded { step, outcome }).await?;
        }
        Ok(())
    }

    /// It may be sent more than once.
    pub(super) async fn send(&self, letter: Letter) -> Result<(), Error> {
        let (start, again) = match letter {
            Letter::Tell { id, command: command @ Command::Cancel(_) } => return self.recall(&id, &command).await,
            Letter::Tell { id, command } => return self.tell(&id, &command).await.map(drop),
            Letter::Start { id, origin, input, again } => (Start { id, origin, input }, again),
        };
        let (id, parent) = (start.id.clone(), start.origin.parent.clone());
        let started = async {
            if self.start(start).await? {
                return Ok(None);
            }
            match self.watch(&id, Until::Now).await? {
                (_, Some(result)) => Ok(Some(Outcome::Done(result))),
                (view, _) if !view.state.is_final() => Ok(None),
                _ if again => self.command(&id, Command::Retry(Signature::of_parent())).await.map(|_| None),
                (view, _) => Ok(Some(Outcome::Failed(view.error.unwrap_or_default()))),
            }
        };
        let outcome = match started.await {
            Err(Error::Conflict(refusal)) => Some(Outcome::Failed(refusal)),
            started => started?,
        };
        let Some((parent, outcome)) = parent.zip(outcome) else { return Ok(()) };
        self.tell(&parent.run, &Command::ChildEnded { step: parent.step, outcome }).await.map(drop)
    }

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
