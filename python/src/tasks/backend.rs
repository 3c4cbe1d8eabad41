//! The store of runs (SQLite, Postgres or Temporal) as Python sees it. Query results are returned as JSON.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::Serialize;
use tidegate::tasks::binding::{self, Options, SqlBackend};
use tidegate_engine::wall_time;
use tidegate_tasks::{
    Answer, Attribution, Error, Filter, Name, ProgressCursor, Schedule, Start, Until, checked_run_id,
};

use super::{RunOptions, Worker, json, task_exception};
use crate::errors::invalid;
use crate::pending::Pending;
use crate::settings::Fields;

#[pyclass(frozen, module = "tidegate._native")]
pub struct TaskBackend {
    pub(super) backend: Arc<dyn binding::TaskBackend>,
    grace: Duration,
    needs_tokio: bool,
}

pub(super) fn parse_options(fields: &Fields) -> PyResult<Options> {
    Ok(Options {
        data_dir: fields.get("data_dir", "a path")?,
        postgres: fields.text("postgres")?,
        webhook: fields.text("webhook")?,
        webhook_secret: fields.text("webhook_secret")?,
        concurrency: fields.count("concurrency")?,
        grace: fields.duration("grace")?,
        lease: fields.duration("lease")?,
    })
}

#[pyfunction]
pub fn open_sql(fields: &Bound<PyDict>, tasks: Vec<String>) -> PyResult<Pending> {
    let options = parse_options(&Fields(fields))?;
    Ok(Pending::from_future(async move {
        let backend = Arc::new(SqlBackend::open(&options, tasks.into_iter().map(Name::from).collect()).await?);
        let worker = Worker::new(Arc::new(backend.worker.clone()))
            .map_err(|error| tidegate::Error::Engine(error.to_string()))?;
        Ok((TaskBackend::new(backend, options.grace(), false), worker))
    }))
}

#[pyfunction]
pub fn new_run_id(task: &str) -> String {
    binding::new_run_id(task)
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct Command(tidegate_tasks::Command);

#[pymethods]
impl Command {
    #[staticmethod]
    fn send(fields: &Bound<PyDict>, value: String) -> PyResult<Command> {
        let (name, id) = (Fields(fields).text("name")?.unwrap_or_default(), Fields(fields).text("id")?);
        let command = tidegate_tasks::Command::send(&name, json("value", value)?, id.as_deref(), wall_time());
        command.map(Command).map_err(task_exception)
    }

    /// `kind` is `cancel`, `retry` or `answer`.
    #[new]
    fn new(kind: &str, fields: &Bound<PyDict>) -> PyResult<Command> {
        let fields = Fields(fields);
        let attribution =
            Attribution::new(&fields.text("by")?.unwrap_or_default(), fields.text("why")?).map_err(task_exception)?;
        Ok(Command(match kind {
            "cancel" => tidegate_tasks::Command::Cancel(attribution),
            "retry" => tidegate_tasks::Command::Retry(attribution),
            _ => tidegate_tasks::Command::Answer(Answer {
                in_time: false,
                step: fields.text("step")?.map(Into::into),
                entry: fields.count("entry")?,
                choice: fields
                    .text("choice")?
                    .unwrap_or_default()
                    .parse()
                    .map_err(|error| invalid("choice", &format!("{error}")))?,
                value: fields.text("value")?.map(|value| json("value", value)).transpose()?,
                attribution,
            }),
        }))
    }
}

impl TaskBackend {
    pub(super) fn new(backend: Arc<dyn binding::TaskBackend>, grace: Duration, needs_tokio: bool) -> TaskBackend {
        TaskBackend { backend, grace, needs_tokio }
    }

    fn pending<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, tidegate::Error>> + Send + 'static,
    ) -> Pending {
        if self.needs_tokio { Pending::on_tokio(work) } else { Pending::from_future(work) }
    }

    fn pending_json<T: Serialize, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        work: impl FnOnce(Arc<dyn binding::TaskBackend>) -> F,
    ) -> Pending {
        let work = work(self.backend.clone());
        self.pending(async { Ok(serde_json::to_string(&work.await?).map_err(Error::from)?) })
    }
}

#[pymethods]
impl TaskBackend {
    fn start(&self, id: &str, options: &RunOptions, input: String) -> PyResult<Pending> {
        let start = Start {
            id: checked_run_id(id).map_err(task_exception)?,
            run_options: options.0.clone(),
            input: json("input", input)?,
        };
        let backend = self.backend.clone();
        Ok(self.pending(async move { Ok(backend.start(start).await?) }))
    }

    /// Waits for the run to end. Yields the task's name and the run's result, or raises `RunFailed`.
    fn result(&self, id: &str) -> Pending {
        let (backend, id) = (self.backend.clone(), id.into());
        self.pending(async move {
            let run = backend.watch(id, Until::Ended).await?;
            Ok((run.0.task.to_string(), tidegate::Error::result_of_run(run)?.as_str().to_owned()))
        })
    }

    fn state(&self, id: String, until_halted: bool) -> Pending {
        let until = if until_halted { Until::Halted } else { Until::Now };
        self.pending_json(async move |backend| Ok(backend.watch(id.into(), until).await?.0.state))
    }

    fn command(&self, id: String, command: &Command) -> Pending {
        let command = command.0.clone();
        self.pending_json(async move |backend| backend.command(id.into(), command).await)
    }

    fn list(&self, filter: &str) -> PyResult<Pending> {
        let filter: Filter = serde_json::from_str(filter).map_err(|error| invalid("filter", &error.to_string()))?;
        Ok(self.pending_json(async move |backend| backend.list(filter).await))
    }

    fn show(&self, id: String) -> Pending {
        self.pending_json(async move |backend| backend.show(id.into()).await)
    }

    fn inbox(&self, filter: &str) -> PyResult<Pending> {
        let filter = serde_json::from_str(filter).map_err(|error| invalid("filter", &error.to_string()))?;
        Ok(self.pending_json(async move |backend| backend.inbox(filter).await))
    }

    /// Waits for a page of progress, from `cursor` or else from the number `after`. Yields the page, as JSON or as
    /// server-sent events, and the next page's cursor unless the run has ended.
    fn progress(&self, id: String, after: u64, cursor: Option<&str>, as_sse: bool) -> Pending {
        let cursor =
            cursor.and_then(|cursor| serde_json::from_str(cursor).ok()).unwrap_or(ProgressCursor::after(after));
        let backend = self.backend.clone();
        self.pending(async move {
            let page = backend.progress(id.into(), cursor).await?;
            let text = if as_sse { page.to_sse() } else { serde_json::to_string(&page.values).map_err(Error::from)? };
            Ok((text, page.next_cursor().and_then(|cursor| serde_json::to_string(&cursor).ok())))
        })
    }

    fn schedule(&self, fields: &Bound<PyDict>, options: &RunOptions, input: String) -> PyResult<Pending> {
        let text = |field| Fields(fields).text(field).map(Option::unwrap_or_default);
        let (name, cron, zone) = (text("name")?, text("cron")?, text("zone")?);
        let schedule = Schedule::new(&name, options.0.clone(), json("input", input)?, &cron, &zone, wall_time());
        let schedule = schedule.map_err(task_exception)?;
        Ok(self.pending_json(async move |backend| backend.schedule(schedule).await))
    }

    fn unschedule(&self, name: String) -> Pending {
        self.pending_json(async move |backend| backend.unschedule(name.into()).await)
    }

    fn schedules(&self) -> Pending {
        self.pending_json(async move |backend| backend.schedules().await)
    }

    fn position(&self) -> i64 {
        self.backend.position()
    }

    fn transitions(&self, after: i64) -> Pending {
        self.pending_json(async move |backend| backend.transitions(after).await)
    }

    fn close(&self) {
        self.backend.close(self.grace);
    }

    fn closed(&self) -> Pending {
        self.pending_json(async move |backend| backend.closed().await)
    }
}
