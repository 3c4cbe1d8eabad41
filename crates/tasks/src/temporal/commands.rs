//! Sends commands to runs as signals: people's commands, and the messages between parents and children.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::client::RunHistory;
use super::messages::{InitialState, JournalSegment, Mail, WorkflowInput, to_json};
use super::{Status, TemporalClient};
use crate::command::DELIVERY_TIMEOUT;
use crate::{Attribution, Command, Error, Name, Outcome, Receipt, RunMessage, RunView, Start, Until};

/// Kept small, because thousands of children may report into one history.
const INLINE_MAIL_BYTES: usize = 2 << 10;

impl TemporalClient {
    pub(super) async fn new_mail(&self, id: &Name, command: Option<&Command>) -> Result<Mail, Error> {
        let command = match command {
            Some(command) => Some(self.server.blobs(id).pack(command, INLINE_MAIL_BYTES).await?),
            None => None,
        };
        Ok(Mail { id: fastrand::u64(1..), command })
    }

    pub(super) async fn signal(&self, id: &Name, mail: &Mail) -> Result<bool, Error> {
        self.server.request(self.api().signal(id, to_json(mail))).await
    }

    /// Sends a command, or fails if the run's state does not allow it. It is applied once, when a worker reads it.
    pub async fn command(&self, id: &Name, mut command: Command) -> Result<Receipt, Error> {
        if let (Status::Other, view) = self.describe(id).await? {
            return Err(Error::Conflict(format!("the run {id:?} has ended: {}", view.error.unwrap_or_default())));
        }
        let history = self.read(id).await?;
        let (mut run, items) = self.project(id, &history).await?;
        if run.is_duplicate(&command) {
            return Ok(Receipt {
                run: id.clone(),
                state: run.state(),
                early: false,
                duplicate: true,
                waiting_for_worker: false,
            });
        }
        // The sender of an event only needs to know that it is stored.
        let waits_for_worker = !matches!(command, Command::Send(_));
        let (had_ended, early_before) = (run.state().is_final(), run.early_answer_count());
        run.command(command.clone(), (self.clock)())?;
        let early = run.early_answer_count() > early_before;
        // Pin the answer to the current item. If another answer arrives first, this one must not apply to the step's
        // next item.
        if let (Command::Answer(answer), false) = (&mut command, early) {
            let item = items.iter().find(|item| answer.step.as_ref().is_none_or(|step| *step == item.step));
            answer.entry = answer.entry.or(item.map(|item| item.entry));
        }
        let mail = self.new_mail(id, Some(&command.accepted())).await?;
        let is_stored =
            if had_ended { self.reopen(id, history, mail.clone()).await? } else { self.signal(id, &mail).await? };
        if !is_stored {
            return Err(Error::Conflict(format!("the run {id:?} has changed meanwhile")));
        }
        let deadline = Instant::now() + DELIVERY_TIMEOUT;
        let (mut pause, mut is_applied) = (Duration::from_millis(25), false);
        while waits_for_worker && Instant::now() < deadline {
            sleep(pause).await;
            // The command is stored, so an error here must not look like a refusal.
            let Ok(history) = self.read(id).await else { break };
            let processed = history.journal.processed_mail.iter().find(|(mail_id, _)| *mail_id == mail.id);
            if let Some((_, Some(refusal))) = processed {
                return Err(Error::Conflict(refusal.clone()));
            }
            if history.pending_mail.iter().all(|pending| pending.id != mail.id) {
                run = self.project(id, &history).await.map_or(run, |(run, _)| run);
                is_applied = true;
                break;
            }
            pause = (pause * 2).min(DELIVERY_TIMEOUT / 4);
        }
        run.take_commit();
        Ok(Receipt {
            run: id.clone(),
            state: run.state(),
            early,
            duplicate: false,
            waiting_for_worker: waits_for_worker && !is_applied,
        })
    }

    /// Restarts an ended run in a new execution. Its blob pages have been released, so the whole journal is stored
    /// again.
    async fn reopen(&self, id: &Name, history: RunHistory, mail: Mail) -> Result<bool, Error> {
        let RunHistory { workflow_input, journal, .. } = history;
        let length = journal.lines.len();
        let deadline = Instant::now() + 5 * DELIVERY_TIMEOUT;
        while self.describe(id).await?.0 == Status::Running && self.read(id).await?.journal.lines.len() == length {
            if Instant::now() > deadline {
                return Err(Error::Store(format!("the run {id:?} is still ending, for which it needs a worker")));
            }
            self.server.with_timeout(1.0, self.api().result(id, 1.0)).await?;
        }
        let journal = JournalSegment { processed_mail: vec![], pages: vec![], ..journal };
        let initial_state = InitialState::Journal(self.server.blobs(id).pack(&journal, 0).await?);
        // If another retry has run meanwhile, give up, or its entries would be lost.
        if self.read(id).await?.journal.lines.len() != length {
            return Ok(false);
        }
        let next = WorkflowInput { initial_state, mail: vec![mail], follow_ups: vec![], token: None, ..workflow_input };
        self.launch(id, &next, true).await
    }

    async fn send_command(&self, id: &Name, command: &Command) -> Result<bool, Error> {
        self.signal(id, &self.new_mail(id, Some(command)).await?).await
    }

    /// Cancels a child. A terminated child never reports its own end, so this reports it to the parent. A child that
    /// does not exist yet is an error, so that the activity is retried.
    async fn cancel_child(&self, id: &Name, command: &Command) -> Result<(), Error> {
        if !self.send_command(id, command).await?
            && let (Status::Other, RunView { parent: Some(parent), error, .. }) = self.describe(id).await?
        {
            let step = id.get(parent.len() + 1..).unwrap_or_default().into();
            let outcome = Outcome::Failed(error.unwrap_or_default());
            self.send_command(&parent, &Command::ChildEnded { step, outcome }).await?;
        }
        Ok(())
    }

    /// Delivers a message to another run. It may be called more than once for the same message.
    pub(super) async fn send(&self, message: RunMessage) -> Result<(), Error> {
        let (start, retry_entry) = match message {
            RunMessage::Tell { id, command: command @ Command::Cancel(_) } => {
                return self.cancel_child(&id, &command).await;
            }
            RunMessage::Tell { id, command } => return self.send_command(&id, &command).await.map(drop),
            RunMessage::Start { id, run_options, input, retry_entry } => {
                (Start { id, run_options, input }, retry_entry)
            }
        };
        let (id, parent) = (start.id.clone(), start.run_options.parent.clone());
        let started = async {
            if self.start(start).await? {
                return Ok(None);
            }
            match self.watch(&id, Until::Now).await? {
                (_, Some(result)) => Ok(Some(Outcome::Done(result))),
                (view, _) if !view.state.is_final() => Ok(None),
                _ if let Some(entry) = retry_entry => {
                    let attribution =
                        Attribution { why: Some(format!("its entry {entry}")), ..Attribution::of_parent() };
                    self.command(&id, Command::Retry(attribution)).await.map(|_| None)
                }
                (view, _) => Ok(Some(Outcome::Failed(view.error.unwrap_or_default()))),
            }
        };
        let outcome = match started.await {
            Err(Error::Conflict(refusal)) => Some(Outcome::Failed(refusal)),
            started => started?,
        };
        let Some((parent, outcome)) = parent.zip(outcome) else { return Ok(()) };
        self.send_command(&parent.run, &Command::ChildEnded { step: parent.step, outcome }).await.map(drop)
    }
}
