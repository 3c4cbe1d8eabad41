//! Starts and reads runs on Temporal, whether or not a worker is running.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tidegate_policy::Time;

use super::blob_store::{PAGE_BYTES, Server};
use super::messages::{FORMAT, InitialState, JournalSegment, Mail, Memo, WorkflowInput, summary, to_json};
use super::{Execution, Record, StartWorkflow, Status, TemporalApi, WORKFLOW, task_queue};
use crate::{Error, Item, Name, Run, RunDetail, RunView, RunWithResult, Start, State, Until};

#[derive(Clone)]
pub struct TemporalClient {
    pub(super) server: Server,
    pub(super) clock: fn() -> Time,
}

pub(super) struct RunHistory {
    pub workflow_input: WorkflowInput,
    pub journal: JournalSegment,
    /// Commands (signals) that no worker has processed yet.
    pub pending_mail: Vec<Mail>,
}

impl Execution {
    pub(super) fn memo(&self) -> Option<Memo> {
        let mut memo: Memo = serde_json::from_str(self.memo.as_ref()?).ok()?;
        if self.status != Status::Running && !memo.run.state.is_final() {
            memo.run.state = State::Cancelled;
            memo.run.error = Some("it was terminated in Temporal, and nothing was undone".into());
        }
        memo.run.waiting_for_worker = self.waiting_for_worker;
        Some(memo)
    }
}

impl RunView {
    /// Takes the state and error from `projected`, since the memo does not reflect commands that are still pending.
    pub(super) fn updated_by(self, projected: &Run) -> RunView {
        RunView { state: projected.state(), error: projected.error(), ..self }
    }
}

impl TemporalClient {
    /// `address` is used only in messages.
    pub fn new(api: Arc<dyn TemporalApi>, address: &str, clock: fn() -> Time) -> TemporalClient {
        TemporalClient { server: Server { api, address: address.into() }, clock }
    }

    pub(super) fn api(&self) -> &dyn TemporalApi {
        &*self.server.api
    }

    pub(super) async fn launch(
        &self,
        id: &Name,
        workflow_input: &WorkflowInput,
        replaces: bool,
    ) -> Result<bool, Error> {
        let task = &workflow_input.run_options.task;
        let run = RunView::new(id, &workflow_input.run_options, workflow_input.created_at);
        let launch = StartWorkflow {
            id: id.to_string(),
            workflow: WORKFLOW,
            task_queue: task_queue(task),
            input: to_json(workflow_input),
            memo: Some(to_json(&Memo { run, parked: false })),
            summary: summary(task).into(),
            replaces,
            delay: None,
        };
        self.server.request(self.api().launch(launch)).await
    }

    async fn records(&self, id: &Name, all_events: bool) -> Result<(WorkflowInput, Vec<Record>), Error> {
        let records = self.server.request(self.api().history(id, all_events)).await?;
        let records = records.ok_or_else(|| Error::NoSuchRun(id.clone()))?;
        let input = if let Some(Record::Input(input)) = records.first() { input } else { "" };
        Ok((WorkflowInput::read(input)?, records))
    }

    /// Creates a run, and returns once it is stored. Returns whether it is new.
    pub async fn start(&self, start: Start) -> Result<bool, Error> {
        // A large input is stored as blob pages, which are freed when the run ends. Check first that the run does not
        // exist, or a repeated start would leak them.
        let is_large = start.input.as_str().len() > PAGE_BYTES;
        if !is_large || self.server.request(self.api().describe(&start.id)).await?.is_none() {
            let initial_state = InitialState::Input(self.server.blobs(&start.id).pack(&start.input, PAGE_BYTES).await?);
            let (run_options, digest, created_at) = (start.run_options.clone(), start.input.digest(), (self.clock)());
            let workflow_input = WorkflowInput {
                format: FORMAT,
                run_options,
                digest,
                created_at,
                initial_state,
                mail: vec![],
                follow_ups: vec![],
                token: None,
            };
            if self.launch(&start.id, &workflow_input, false).await? {
                return Ok(true);
            }
        }
        let (found, _) = self.records(&start.id, false).await?;
        let view = RunView::new(&start.id, &found.run_options, found.created_at);
        start.check_matches(&view, &found.digest).map(|()| false)
    }

    pub(super) async fn describe(&self, id: &Name) -> Result<(Status, RunView), Error> {
        let execution = self.server.request(self.api().describe(id)).await?;
        let described = execution.and_then(|execution| Some((execution.status, execution.memo()?.run)));
        described.ok_or_else(|| Error::NoSuchRun(id.clone()))
    }

    pub async fn watch(&self, id: &Name, until: Until) -> Result<RunWithResult, Error> {
        let mut pause: f64 = 0.05;
        loop {
            let (status, view) = self.describe(id).await?;
            let has_result = view.state == State::Completed;
            let is_answered = (until, view.state) == (Until::Halted, State::NeedsPerson)
                && self.read_projected(id).await?.0.state() != State::NeedsPerson;
            let must_fetch_result = has_result && matches!(status, Status::Running | Status::Completed);
            if until.is_met_by(view.state) && !is_answered && !must_fetch_result {
                return Ok((view, None));
            }
            // Temporal can long-poll for the workflow's end but not for a memo change, so other states are polled.
            pause = if until == Until::Ended || has_result { 20.0 } else { (pause * 1.5).min(5.0) };
            if let Some(result) = self.server.with_timeout(pause, self.api().result(id, pause)).await? {
                let view = if has_result { view } else { self.describe(id).await?.1 };
                return Ok((view, Some(self.server.blobs(id).unpack(&serde_json::from_str(&result)?).await?)));
            }
        }
    }

    pub(super) async fn read(&self, id: &Name) -> Result<RunHistory, Error> {
        let (workflow_input, records) = self.records(id, true).await?;
        let (mut pending_mail, mut turns) = (workflow_input.mail.clone(), Vec::new());
        for record in records {
            match record {
                Record::Signal(signal) => pending_mail.extend(serde_json::from_str(&signal)),
                Record::Marker(turn) => turns.push(turn),
                Record::Input(_) => {}
            }
        }
        let journal = JournalSegment::from_history(&workflow_input, &turns, &mut self.server.blobs(id)).await?;
        let processed_ids: HashSet<u64> = journal.processed_mail.iter().map(|(id, _)| *id).collect();
        pending_mail.retain(|mail| !processed_ids.contains(&mail.id));
        Ok(RunHistory { workflow_input, journal, pending_mail })
    }

    /// The run and its items as they will be once a worker has applied the pending commands.
    pub(super) async fn project(&self, id: &Name, history: &RunHistory) -> Result<(Run, Vec<Item>), Error> {
        let mut blobs = self.server.blobs(id);
        let (mut run, _) = history.journal.load_run(id, &history.workflow_input, &mut blobs).await?;
        for mail in &history.pending_mail {
            blobs.command(mail).await?.and_then(|command| run.deliver(command, (self.clock)()));
        }
        let items: BTreeMap<_, _> = history.journal.items.iter().cloned().chain(run.take_commit().items).collect();
        let mut items: Vec<Item> = items.into_values().flatten().collect();
        items.sort_by_key(|item| item.entry);
        Ok((run, items))
    }

    pub(super) async fn read_projected(&self, id: &Name) -> Result<(Run, Vec<Item>), Error> {
        self.project(id, &self.read(id).await?).await
    }

    pub async fn show(&self, id: &Name) -> Result<RunDetail, Error> {
        let (status, listed) = self.describe(id).await?;
        let (run, items) = self.read_projected(id).await?;
        Ok(match status {
            Status::Other => RunDetail::new(listed, Some(&run), Vec::new()),
            _ => RunDetail::new(listed.updated_by(&run), Some(&run), items),
        })
    }
}
