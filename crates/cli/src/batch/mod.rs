//! `tidegate batch`: sends a file of requests as durable tasks, so that an interrupted batch can resume.

mod call;
mod input;
mod output;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{bail, ensure};
use clap::Args;
use input::{Input, Request};
use output::{Output, Response};
use tidegate::Error;
use tidegate::tasks::{Decision, Filter, State, Task, Tasks};
use tidegate_engine::config::environment;
use tidegate_engine::{Engine, Event};
use tidegate_tasks::KeyCounter;

use crate::engine::{allow_many_connections, start_engine};
use crate::options::Options;
use crate::signals::StopSignals;
use crate::text::sanitize;

/// How many failures are printed. The rest appear only in the errors file.
const MAX_FAILURES_SHOWN: u64 = 10;
const MAX_BAD_LINES_SHOWN: usize = 50;

#[derive(Args)]
pub struct Arguments {
    /// Requests in OpenAI's batch format, one to a line
    #[arg(value_name = "IN.jsonl")]
    input: PathBuf,
    /// Answers are appended here as they arrive. Requests already answered in this file are skipped
    #[arg(value_name = "OUT.jsonl")]
    output: PathBuf,
    /// The most requests that are under way at one time
    #[arg(long, default_value = "500")]
    concurrency: NonZeroUsize,
    #[command(flatten)]
    options: Options,
}

#[derive(Default)]
struct Counts {
    total: u64,
    /// Answered by an earlier run of the command.
    already_done: u64,
    answered: u64,
    failed: u64,
}

/// Validates the whole input before anything is sent. Returns the counts and the ids of the unanswered requests.
fn validate_input(input: &Input, done: &KeyCounter) -> anyhow::Result<(Counts, KeyCounter)> {
    let (seen, pending, mut count) = (KeyCounter::new()?, KeyCounter::new()?, Counts::default());
    let (mut problems, mut bad_lines) = (String::new(), 0);
    for (line, request) in input.requests()? {
        let mut check = |request: Request| {
            let (custom_id, id) = (&request.custom_id.to_string(), request.id());
            request.is_replayable()?;
            ensure!(seen.add(custom_id)? == 1, "the custom_id {custom_id:?} is used twice");
            count.total += 1;
            if done.contains(&id)? {
                count.already_done += 1;
            } else {
                let is_new = !done.contains(&format!(" {custom_id}"))?;
                ensure!(
                    is_new,
                    "the output has an answer to another request {custom_id:?}; remove that line, or name another file"
                );
                pending.add(&id)?;
            }
            Ok(())
        };
        if let Err(problem) = request.and_then(&mut check) {
            bad_lines += 1;
            if bad_lines <= MAX_BAD_LINES_SHOWN {
                problems += &format!("\n{}", sanitize(&format!("{}:{line}: {problem:#}", input.path.display())));
            }
        }
    }
    match bad_lines {
        0 => Ok((count, pending)),
        1 => bail!("{}", problems.trim_start()),
        2..=MAX_BAD_LINES_SHOWN => bail!("nothing was sent, because {bad_lines} lines are wrong:{problems}"),
        _ => bail!("nothing was sent, because {bad_lines} lines are wrong. These are the first:{problems}"),
    }
}

struct BatchJob<'a> {
    arguments: &'a Arguments,
    input: Input,
    output: Output,
    pending: KeyCounter,
    count: Counts,
    state_dir: PathBuf,
}

impl BatchJob<'_> {
    /// Cancels unfinished runs whose request was removed from the input or edited, so that the old request is not sent.
    async fn cancel_stale_runs(&self) -> anyhow::Result<()> {
        let tasks = Tasks::builder().data_dir(&self.state_dir).open().await?;
        for state in [State::Running, State::Sleeping] {
            for run in tasks.list(Filter { state: Some(state), limit: Some(u32::MAX), ..Filter::default() }).await? {
                if !self.pending.contains(&run.id.replace('/', "_"))? {
                    tasks
                        .run::<Response>(&run.id)
                        .cancel(Decision::by("its batch").why("no longer in the input"))
                        .await?;
                }
            }
        }
        Ok(tasks.close().await?)
    }

    async fn send_all(&mut self, tasks: &Tasks, task: &Task<Request, Response>) -> anyhow::Result<()> {
        let (pending, count) = (&self.pending, &mut self.count);
        let requests = self.input.requests()?.filter_map(|(_, request)| request.ok());
        let requests = requests.filter(|request| pending.contains(&request.id()).unwrap_or(false));
        let batch = tasks.map(task, requests).id("batch_req").total(count.total - count.already_done);
        let mut batch = batch.concurrency(self.arguments.concurrency).retry_failed();
        let mut failure_lines = String::new();
        while let Some(finished) = batch.next().await? {
            let message = match finished.result {
                Ok(response) => {
                    self.output.write_response(&finished.item, response)?;
                    count.answered += 1;
                    continue;
                }
                Err(_) if finished.state == State::NeedsPerson => {
                    format!(
                        "the provider may have acted on it; see `tidegate inbox --data-dir {}`",
                        self.state_dir.display()
                    )
                }
                Err(Error::RunFailed(failure)) => failure.message,
                Err(error) => error.to_string(),
            };
            self.output.write_failure(&finished.item, &finished.state.to_string(), &message)?;
            count.failed += 1;
            if count.failed <= MAX_FAILURES_SHOWN {
                failure_lines +=
                    &format!("{}: {}\n", sanitize(&finished.item.custom_id.to_string()), sanitize(&message));
            }
        }
        eprint!("{failure_lines}");
        ensure!(
            count.already_done + count.answered + count.failed == count.total,
            "the input has changed meanwhile; run this again"
        );
        Ok(())
    }

    /// Returns `true` if the batch ran to the end, and `false` if a signal stopped it.
    async fn run(&mut self, engine: &Arc<Engine>) -> anyhow::Result<bool> {
        let mut stop = StopSignals::catch()?;
        self.cancel_stale_runs().await?;
        let builder = Tasks::builder().data_dir(&self.state_dir).concurrency(self.arguments.concurrency.get());
        let (builder, task) = call::register(builder, engine);
        let tasks = builder.open().await?;
        let sent = tokio::select! { sent = self.send_all(&tasks, &task) => sent.map(|()| true), () = stop.requested() => Ok(false) };
        if let Ok(false) = sent {
            eprintln!("tidegate: finishing the calls that have begun; signal again to stop at once");
        }
        let closed = tokio::select! { closed = tasks.close() => closed, () = stop.requested() => Ok(()) };
        sent.and_then(|is_complete| Ok(closed.map(|()| is_complete)?))
    }
}

/// Prints alerts that explain why a batch has stalled, such as an exhausted quota. Skips `saturated`, because a batch
/// is meant to run at the limit.
fn show_alert(event: &Event) {
    if let Event::Alert { kind, text } = event
        && *kind != "saturated"
    {
        eprintln!("tidegate: {}", sanitize(text));
    }
}

/// Returns the exit code.
pub async fn run(arguments: &Arguments) -> anyhow::Result<u8> {
    let mut settings = arguments.options.settings()?;
    environment::adopt_upstreams(&mut settings, &environment::variable)?;
    let input = Input::open(&arguments.input)?;
    let is_input =
        |path: &Path| path.canonicalize().is_ok_and(|path| input.path.canonicalize().is_ok_and(|input| path == input));
    ensure!(!is_input(&arguments.output), "the output has to be another file than the input");
    let (output, done) = Output::open(&arguments.output)?;
    let (count, pending) = validate_input(&input, &done)?;
    output.clear_failures()?;
    allow_many_connections();
    let engine = start_engine(settings, Arc::new(show_alert)).await?;
    let mut job = BatchJob {
        arguments,
        input,
        output,
        pending,
        count,
        state_dir: arguments.output.with_added_extension("state"),
    };
    let result = job.run(&engine).await;
    engine.close().await;
    job.output.sync()?;
    let (is_complete, Counts { total, already_done, answered, failed }) = (result?, job.count);
    eprintln!("tidegate: {} of {total} answered, {already_done} of them earlier", already_done + answered);
    if failed > 0 {
        eprintln!(
            "tidegate: {failed} failed, as listed in {}; run this again to retry them",
            job.output.errors_path.display()
        );
    } else if is_complete {
        tidegate_tasks::sqlite::remove_store(&job.state_dir)?;
    }
    Ok(if is_complete { u8::from(failed > 0) } else { 130 })
}
