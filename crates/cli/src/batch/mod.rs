//! `tidegate batch`: sends a file of requests as durable tasks, so that an interrupted batch can resume.

mod call;
mod input;
mod output;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{bail, ensure};
use clap::Args;
use input::{Input, Request};
use output::{Output, Response, custom_id_key};
use tidegate::Error;
use tidegate::tasks::{Decision, Filter, State, Task, Tasks};
use tidegate_engine::config::environment;
use tidegate_engine::{Engine, Event};
use tidegate_tasks::KeyCounter;

use crate::engine::{allow_many_connections, start_engine};
use crate::options::Options;
use crate::signals::StopSignals;
use crate::text::sanitize;

const MAX_FAILURES_SHOWN: u64 = 10;
const MAX_BAD_LINES_SHOWN: usize = 50;

#[derive(Args)]
pub struct Arguments {
    /// Requests in OpenAI's batch format, one per line
    #[arg(value_name = "IN.jsonl")]
    input: PathBuf,
    /// Answers are appended here as they arrive. Requests already answered in this file are skipped
    #[arg(value_name = "OUT.jsonl")]
    output: PathBuf,
    /// The maximum number of requests in progress at once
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
    let (custom_ids, pending) = (KeyCounter::new()?, KeyCounter::new()?);
    let mut counts = Counts::default();
    let (mut problems, mut bad_lines) = (String::new(), 0);
    for (line, request) in input.requests()? {
        let mut check = |request: Request| {
            let (custom_id, id) = (&request.custom_id.to_string(), request.id());
            request.is_safe_to_repeat()?; // Called only to validate the request.
            ensure!(custom_ids.add(custom_id)? == 1, "the custom_id {custom_id:?} is used twice");
            counts.total += 1;
            if done.contains(&id)? {
                counts.already_done += 1;
            } else if done.contains(&custom_id_key(&request.custom_id))? {
                bail!(
                    "the output has an answer to another request {custom_id:?}; remove that line, or name another file"
                );
            } else {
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
        0 => Ok((counts, pending)),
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
    counts: Counts,
    state_dir: PathBuf,
}

impl BatchJob<'_> {
    /// Cancels unfinished runs whose request was removed from the input or edited, so that the old request is not sent.
    async fn cancel_stale_runs(&self) -> anyhow::Result<()> {
        let tasks = Tasks::builder().data_dir(&self.state_dir).open().await?;
        for state in [State::Running, State::Sleeping] {
            for run in tasks.list(Filter { state: Some(state), limit: Some(u32::MAX), ..Filter::default() }).await? {
                // A run's id is `batch_req/DIGEST`, and its request's id is `batch_req_DIGEST`.
                if !self.pending.contains(&run.id.replace('/', "_"))? {
                    let decision = Decision::by("its batch").why("no longer in the input");
                    tasks.run::<Response>(&run.id).cancel(decision).await?;
                }
            }
        }
        Ok(tasks.close().await?)
    }

    async fn send_all(&mut self, tasks: &Tasks, task: &Task<Request, Response>) -> anyhow::Result<()> {
        let (pending, counts) = (&self.pending, &mut self.counts);
        let requests = self.input.requests()?.filter_map(|(_, request)| request.ok());
        let requests = requests.filter(|request| pending.contains(&request.id()).unwrap_or(false));
        let batch = tasks.map(task, requests).id("batch_req").total(counts.total - counts.already_done);
        let mut batch = batch.concurrency(self.arguments.concurrency).retry_failed();
        let mut failure_lines = String::new();
        while let Some(finished) = batch.next().await? {
            let message = match finished.result {
                Ok(response) => {
                    self.output.write_response(&finished.item, response)?;
                    counts.answered += 1;
                    continue;
                }
                Err(_) if finished.state == State::NeedsPerson => {
                    let state_dir = self.state_dir.display();
                    format!("the provider may have acted on it; see `tidegate inbox --data-dir {state_dir}`")
                }
                Err(Error::RunFailed(failure)) => failure.message,
                Err(error) => error.to_string(),
            };
            self.output.write_failure(&finished.item, &finished.state.to_string(), &message)?;
            counts.failed += 1;
            if counts.failed <= MAX_FAILURES_SHOWN {
                failure_lines +=
                    &format!("{}: {}\n", sanitize(&finished.item.custom_id.to_string()), sanitize(&message));
            }
        }
        eprint!("{failure_lines}");
        let handled = counts.already_done + counts.answered + counts.failed;
        ensure!(handled == counts.total, "the input has changed meanwhile; run this again");
        Ok(())
    }

    /// Returns `true` if the batch ran to the end, and `false` if a signal stopped it.
    async fn run(&mut self, engine: &Arc<Engine>) -> anyhow::Result<bool> {
        let mut stop = StopSignals::catch()?;
        self.cancel_stale_runs().await?;
        let builder = Tasks::builder().data_dir(&self.state_dir).concurrency(self.arguments.concurrency.get());
        let (builder, task) = call::register(builder, engine);
        let tasks = builder.open().await?;
        let sent = tokio::select! {
            sent = self.send_all(&tasks, &task) => sent.map(|()| true),
            () = stop.requested() => Ok(false),
        };
        if let Ok(false) = sent {
            eprintln!("tidegate: finishing the calls that have begun; signal again to stop at once");
        }
        let closed = tokio::select! { closed = tasks.close() => closed, () = stop.requested() => Ok(()) };
        let is_complete = sent?;
        closed?;
        Ok(is_complete)
    }
}

/// Prints alerts that explain why a batch is waiting, such as an exhausted quota. Skips the `saturated` alert, because
/// a batch is meant to run at the rate limit.
fn show_alert(event: &Event) {
    if let Event::Alert { kind, text } = event
        && *kind != "saturated"
    {
        eprintln!("tidegate: {}", sanitize(text));
    }
}

/// Returns the exit code: 0 if all requests were answered, 1 if any failed, and 130 if a signal stopped the batch.
pub async fn run(arguments: &Arguments) -> anyhow::Result<u8> {
    let mut settings = arguments.options.settings()?;
    environment::adopt_upstreams(&mut settings, &environment::variable)?;
    let input = Input::open(&arguments.input)?;
    if let (Ok(input_path), Ok(output_path)) = (input.path.canonicalize(), arguments.output.canonicalize()) {
        ensure!(input_path != output_path, "the output has to be another file than the input");
    }
    let (output, done) = Output::open(&arguments.output)?;
    let (counts, pending) = validate_input(&input, &done)?;
    output.clear_failures()?;
    allow_many_connections();
    let engine = start_engine(settings, Arc::new(show_alert)).await?;
    let state_dir = arguments.output.with_added_extension("state");
    let mut job = BatchJob { arguments, input, output, pending, counts, state_dir };
    let result = job.run(&engine).await;
    engine.close().await;
    job.output.sync()?;
    let (is_complete, Counts { total, already_done, answered, failed }) = (result?, job.counts);
    eprintln!("tidegate: {} of {total} answered, {already_done} of them earlier", already_done + answered);
    if failed > 0 {
        let errors_path = job.output.errors_path.display();
        eprintln!("tidegate: {failed} failed, as listed in {errors_path}; run this again to retry them");
    } else if is_complete {
        tidegate_tasks::sql::remove_store(&job.state_dir)?;
    }
    Ok(if is_complete { u8::from(failed > 0) } else { 130 })
}
