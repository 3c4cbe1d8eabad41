//! A handle to one run: its result, its progress, and the commands that it takes.

use std::marker::PhantomData;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_engine::wall_time;
use tidegate_tasks::{
    Answer, Attribution, Choice, Command, Json, Name, Progress, ProgressCursor, ProgressPage, Receipt, RunDetail,
    RunView, RunWithResult, State, Until,
};

use super::TasksError;
use super::backend::TaskBackend;
use crate::{Error, RunFailed};

/// Who made a decision about an inbox item or a run, and why. It is recorded in the audit trail.
#[derive(Clone, Debug)]
pub struct Decision {
    by: String,
    why: Option<String>,
}

impl Decision {
    /// Names the person who decided.
    pub fn by(name: &str) -> Decision {
        Decision { by: name.into(), why: None }
    }

    /// Adds the reason for the decision.
    pub fn why(self, why: &str) -> Decision {
        Decision { why: Some(why.into()), ..self }
    }

    pub(super) fn attribution(self) -> Result<Attribution, TasksError> {
        Attribution::new(&self.by, self.why)
    }
}

/// A handle to a run. Dropping it does not stop the run.
pub struct Run<O> {
    backend: Arc<dyn TaskBackend>,
    id: Name,
    result: PhantomData<fn() -> O>,
}

impl Error {
    /// A run's result, or why it has none.
    #[doc(hidden)]
    pub fn result_of_run((view, result): RunWithResult) -> Result<Json, Error> {
        let RunView { id, state, error, .. } = view;
        match result {
            Some(result) => Ok(result),
            None if state == State::Completed => {
                Err(TasksError::Conflict(format!("the run {id:?} completed, and has been pruned")).into())
            }
            None => Err(Error::RunFailed(RunFailed { id, state, message: error.unwrap_or_default() })),
        }
    }
}

impl<O> Run<O> {
    pub(super) fn new(backend: Arc<dyn TaskBackend>, id: &str) -> Run<O> {
        Run { backend, id: id.into(), result: PhantomData }
    }

    /// The run's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Waits for the run to end and returns its result, or [`Error::RunFailed`] if it failed or was cancelled. Unlike
    /// [`wait`](Run::wait), it keeps waiting while the run needs a person.
    pub async fn result(&self) -> Result<O, Error>
    where
        O: DeserializeOwned,
    {
        let ended = self.backend.watch(self.id.clone(), Until::Ended).await?;
        Error::result_of_run(ended)?.read().map_err(|error| Error::invalid("result", error))
    }

    /// Waits until the run has ended or needs a person.
    pub async fn wait(&self) -> Result<State, Error> {
        Ok(self.backend.watch(self.id.clone(), Until::Halted).await?.0.state)
    }

    /// The run's current state.
    pub async fn state(&self) -> Result<State, Error> {
        Ok(self.backend.watch(self.id.clone(), Until::Now).await?.0.state)
    }

    /// The run's details, including its steps and inbox items.
    pub async fn show(&self) -> Result<RunDetail, Error> {
        Ok(self.backend.show(self.id.clone()).await?)
    }

    async fn command(&self, command: Command) -> Result<Receipt, Error> {
        Ok(self.backend.command(self.id.clone(), command).await?)
    }

    /// Answers the question named `step`, even before it is asked. Also supplies the result of a step that has failed
    /// or is in doubt (it may or may not have taken effect).
    pub async fn answer(&self, step: &str, value: &impl Serialize, decision: Decision) -> Result<Receipt, Error> {
        let value = Some(Json::of(value).map_err(|problem| Error::invalid("value", problem))?);
        let (step, attribution) = (Some(step.into()), decision.attribution()?);
        let answer = Answer { in_time: false, step, entry: None, choice: Choice::Answer, value, attribution };
        self.command(Command::Answer(answer)).await
    }

    /// Sends the run an event, which it takes with [`Ctx::event`](super::Ctx::event), now or later. Returns `false`,
    /// and does nothing, if the run has had an event with this name and `id`.
    pub async fn send(&self, name: &str, value: &impl Serialize, id: Option<&str>) -> Result<bool, Error> {
        let value = Json::of(value).map_err(|problem| Error::invalid("value", problem))?;
        Ok(!self.command(Command::send(name, value, id, wall_time())?).await?.duplicate)
    }

    /// Follows the values that the run's steps [emit](super::StepInfo::emit), from the one after the number `after`.
    pub fn events(&self, after: u64) -> Events {
        let (backend, run) = (self.backend.clone(), self.id.clone());
        Events { backend, run, cursor: Some(ProgressCursor::after(after)), ready: Vec::new().into_iter() }
    }

    /// Cancels the run and undoes its steps.
    pub async fn cancel(&self, decision: Decision) -> Result<Receipt, Error> {
        self.command(Command::Cancel(decision.attribution()?)).await
    }

    /// Retries the run's failed steps, or the run itself if it has failed and nothing was undone.
    pub async fn retry(&self, decision: Decision) -> Result<Receipt, Error> {
        self.command(Command::Retry(decision.attribution()?)).await
    }
}

/// See [`Run::events`].
pub struct Events {
    backend: Arc<dyn TaskBackend>,
    run: Name,
    /// `None` after the last page.
    cursor: Option<ProgressCursor>,
    ready: std::vec::IntoIter<Progress>,
}

impl Events {
    async fn next_page(&mut self) -> Result<Option<ProgressPage>, Error> {
        let Some(cursor) = self.cursor else { return Ok(None) };
        let page = self.backend.progress(self.run.clone(), cursor).await?;
        self.cursor = page.next_cursor();
        Ok(Some(page))
    }

    /// Waits for the next value. `None` means that the run has ended.
    pub async fn next(&mut self) -> Result<Option<Progress>, Error> {
        while self.ready.len() == 0
            && let Some(page) = self.next_page().await?
        {
            self.ready = page.values.into_iter();
        }
        Ok(self.ready.next())
    }

    /// Use this instead of `next` to get the body of a `text/event-stream` response, piece by piece.
    pub async fn next_sse(&mut self) -> Result<Option<String>, Error> {
        Ok(self.next_page().await?.map(|page| page.to_sse()))
    }
}
