//! `tidegate batch`.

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
use crate::signals::Stop;
use crate::text::plain;

/// The rest are only in the file.
const MOST_FAILURES_SHOWN: u64 = 10;
const MAX_BAD_LINES_SHOWN: usize = 50;

#[derive(Args)]
pub struct Arguments {
    /// Requests in OpenAI's batch format, one to a line
    #[arg(value_name = "IN.jsonl")]
    input: PathBuf,
    /// Answers are added here as they come. Those that it has already are not asked for again
    #[arg(value_name = "OUT.jsonl")]
    output: PathBuf,
    /// The most requests that are under way at one time
    #[arg(long, default_value = "500")]
    concurrency: NonZeroUsize,
    #[command(flatten)]
    options: Options,
}

#[derive(Default)]
struct Count {
    total: u64,
    earlier: u64,
    answered: u64,
    failed: u64,
}

/// Reads the whole file before anything is paid for. Also gives the ids of the requests that are left.
fn check(input: &Input, done: &KeyCounter) -> anyhow::Result<(Count, KeyCounter)> {
    let (seen, left, mut count) = (KeyCounter::new()?, KeyCounter::new()?, Count::default());
    let (mut faults, mut bad_lines) = (String::new(), 0);
    for (line, request) in input.requests()? {
        let mut check = |request: Request| {
            let (custom_id, id) = (&request.custom_id.to_string(), request.id());
            request.is_replayable()?;
            ensure!(seen.add(custom_id)? == 1, "the custom_id {custom_id:?} is used twice");
            count.total += 1;
            if done.contains(&id)? {
                count.earlier += 1;
            } else {
                let is_new = !done.contains(&format!(" {custom_id}"))?;
                ensure!(
                    is_new,
                    "the output has an answer to another request {custom_id:?}; remove that line, or name another file"
                );
                left.add(&id)?;
            }
            Ok(())
        };
        if let Err(fault) = request.and_then(&mut check) {
            bad_lines += 1;
            if bad_lines <= MAX_BAD_LINES_SHOWN {
                faults += &format!("\n{}", plain(&format!("{}:{line}: {fault:#}", input.path.display())));
            }
        }
    }
    match bad_lines {
        0 => Ok((count, left)),
        1 => bail!("{}", faults.trim_start()),
        2..=MAX_BAD_LINES_SHOWN => bail!("nothing was sent, because {bad_lines} lines are wrong:{faults}"),
        _ => bail!("nothing was sent, because {bad_lines} lines are wrong. These are the first:{faults}"),
    }
}

struct Work<'a> {
    arguments: &'a Arguments,
    input: Input,
    output: Output,
    left: KeyCounter,
    count: Count,
    state: PathBuf,
}

impl Work<'_> {
    /// A request that was under way and has since been removed or edited must not be sent.
    async fn cancel_stale_runs(&self) -> anyhow::Result<()> {
        let tasks = Tasks::builder().data_dir(&self.state).open().await?;
        for state in [State::Running, State::Sleeping] {
            for run in tasks.list(Filter { state: Some(state), limit: Some(u32::MAX), ..Filter::default() }).await? {
                if !self.left.contains(&run.id.replace('/', "_"))? {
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
        let (left, count) = (&self.left, &mut self.count);
        let requests = self.input.requests()?.filter_map(|(_, request)| request.ok());
        let requests = requests.filter(|request| left.contains(&request.id()).unwrap_or(false));
        let batch = tasks.map(task, requests).id("batch_req").total(count.total - count.earlier);
        let mut batch = batch.concurrency(self.arguments.concurrency).retry_failed();
        let mut shown = String::new();
        while let Some(finished) = batch.next().await? {
            let message = match finished.result {
                Ok(response) => {
                    self.output.answered(&finished.item, response)?;
                    count.answered += 1;
                    continue;
                }
                Err(_) if finished.state == State::NeedsPerson => {
                    format!(
                        "the provider may have acted on it; see `tidegate inbox --data-dir {}`",
                        self.state.display()
                    )
                }
                Err(Error::RunFailed(failure)) => failure.message,
                Err(error) => error.to_string(),
            };
            self.output.failed(&finished.item, &finished.state.to_string(), &message)?;
            count.failed += 1;
            if count.failed <= MOST_FAILURES_SHOWN {
                shown += &format!("{}: {}\n", plain(&finished.item.custom_id.to_string()), plain(&message));
            }
        }
        eprint!("{shown}");
        ensure!(
            count.earlier + count.answered + count.failed == count.total,
            "the input has changed meanwhile; run this again"
        );
        Ok(())
    }

    /// Says whether it got to the end.
    async fn run(&mut self, engine: &Arc<Engine>) -> anyhow::Result<bool> {
        let mut stop = Stop::catch()?;
        self.cancel_stale_runs().await?;
        let builder = Tasks::builder().data_dir(&self.state).concurrency(self.arguments.concurrency.get());
        let (builder, task) = call::define(builder, engine);
        let tasks = builder.open().await?;
        let sent = tokio::select! { sent = self.send_all(&tasks, &task) => sent.map(|()| true), () = stop.asked() => Ok(false) };
        if let Ok(false) = sent {
            eprintln!("tidegate: finishing the calls that have begun; signal again to stop at once");
        }
        let closed = tokio::select! { closed = tasks.close() => closed, () = stop.asked() => Ok(()) };
        sent.and_then(|is_whole| Ok(closed.map(|()| is_whole)?))
    }
}

/// It says why a batch has gone quiet, such as for a quota that is used up. Running at a limit is the point here.
fn show_alert(event: &Event) {
    if let Event::Alert { kind, text } = event
        && *kind != "saturated"
    {
        eprintln!("tidegate: {}", plain(text));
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
    let (count, left) = check(&input, &done)?;
    output.forget_failures()?;
    allow_many_connections();
    let engine = start_engine(settings, Arc::new(show_alert)).await?;
    let mut work =
        Work { arguments, input, output, left, count, state: arguments.output.with_added_extension("state") };
    let ran = work.run(&engine).await;
    engine.close().await;
    work.output.sync()?;
    let (is_whole, Count { total, earlier, answered, failed }) = (ran?, work.count);
    eprintln!("tidegate: {} of {total} answered, {earlier} of them earlier", earlier + answered);
    if failed > 0 {
        eprintln!(
            "tidegate: {failed} failed, as listed in {}; run this again to retry them",
            work.output.errors_path.display()
        );
    } else if is_whole {
        tidegate_tasks::sqlite::remove_store(&work.state)?;
    }
    Ok(if is_whole { u8::from(failed > 0) } else { 130 })
}
