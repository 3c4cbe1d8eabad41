//! `tidegate batch`: sends a file of requests, as ordinary calls or through the providers' batch APIs, and can resume.
//!
//! The output file is the record of what is done. `ordinary` and `jobs` are the two ways to send the rest.

mod call;
mod check;
mod destination;
mod failure;
mod input;
mod jobs;
mod ordinary;
mod output;
mod restore;
mod validate;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::ensure;
use clap::{Args, ValueEnum};
use input::Input;
use jobs::{DeadlineText, JobStore};
use ordinary::{OrdinaryCalls, Selection};
use output::Output;
use tidegate_engine::Event;
use tidegate_engine::config::{Sources, environment};
use tidegate_tasks::KeyCounter;
use validate::{Counts, validate};

use crate::engine::{allow_many_connections, start_engine};
use crate::options::Options;
use crate::signals::StopSignals;
use crate::text::{counted, sanitize};

#[derive(Clone, Copy, ValueEnum)]
enum Via {
    /// The providers' batch APIs, which cost half as much and can take a day or two
    BatchApi,
}

#[derive(Args)]
pub struct Arguments {
    /// Requests in OpenAI's batch format, one per line
    #[arg(value_name = "IN.jsonl")]
    input: PathBuf,
    /// Answers are appended here as they arrive. Requests already answered in this file are skipped
    #[arg(value_name = "OUT.jsonl", required_unless_present = "check")]
    output: Option<PathBuf>,
    /// Validate the input and estimate its cost. Nothing is sent
    #[arg(long, conflicts_with_all = ["cancel", "forget"])]
    check: bool,
    /// How to send the requests [default: as ordinary calls]
    #[arg(long, value_name = "WAY")]
    via: Option<Via>,
    /// Finish by this time, with ordinary calls if need be: a duration such as 6h, or a time such as 2027-01-15T09:00Z
    #[arg(long, value_name = "TIME", requires = "via")]
    deadline: Option<DeadlineText>,
    /// Cancel this batch's jobs at the providers, collect what they finished, and send nothing more
    #[arg(long)]
    cancel: bool,
    /// If this job cannot be collected, give up on it and pay for its requests again. Takes its name or the provider's id
    #[arg(long, value_name = "JOB")]
    forget: Vec<String>,
    /// If the reply that creates a job is lost, look for the job for this long before creating it again
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_seconds)]
    lost_job_wait: f64,
    /// The maximum number of ordinary calls in progress at once
    #[arg(long, default_value = "500")]
    concurrency: NonZeroUsize,
    #[command(flatten)]
    options: Options,
}

fn state_dir_of(output: &Path) -> PathBuf {
    output.with_added_extension("state")
}

fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    tidegate_wire::seconds_in(text).ok_or("expected a duration, such as 90s or 2m")
}

impl Arguments {
    /// With `--via batch-api`, only a deadline permits calls at the full price.
    fn allows_ordinary_calls(&self) -> bool {
        self.via.is_none() || self.deadline.is_some()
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

/// Sends what is not `done`. The `bool` is `false` if a signal stopped the batch.
async fn send(arguments: &Arguments, calls: &OrdinaryCalls<'_>, done: KeyCounter) -> anyhow::Result<(Counts, bool)> {
    restore::restore_answers(calls.input, calls.output, &done)?;
    // Jobs from an earlier run are paid for, so they are collected whichever way the rest is sent.
    if arguments.via.is_some() || arguments.cancel || JobStore::exists_in(calls.state_dir) {
        return jobs::run(arguments, calls, done).await;
    }
    let mut pending = Selection::new()?;
    let counts = validate(calls.input, &done, |_, id, _| pending.add(&id).map(Ok))?;
    calls.output.clear_failures()?;
    Ok((counts, calls.send(&pending, &mut StopSignals::catch()?).await?))
}

fn report(output: &Output, Counts { total, already_done }: Counts) {
    let tally = output.tally();
    eprint!("{}", tally.first_failures);
    eprintln!("tidegate: {} of {total} answered, {already_done} of them earlier", already_done + tally.answered);
    if tally.removed > 0 {
        let (answers, path) = (counted(tally.removed, "answer"), output.removed_path.display());
        eprintln!(
            "tidegate: {path} has {answers} to requests that are not in the input; they move to the output if those return"
        );
    }
    if tally.failed > 0 {
        let (failed, path) = (tally.failed, output.errors_path.display());
        eprintln!("tidegate: {failed} failed, as listed in {path}; run this again to retry them");
    }
}

/// Returns the exit code: 0 if all requests were answered, 1 if any failed, and 130 if a signal stopped the batch.
pub async fn run(arguments: &Arguments) -> anyhow::Result<u8> {
    let mut settings =
        arguments.options.settings_from(if arguments.check { Sources::read_offline } else { Sources::read })?;
    environment::adopt_upstreams(&mut settings, &environment::variable)?;
    let input = match Input::open(&arguments.input) {
        Err(error) if arguments.cancel => {
            eprintln!("tidegate: cancelling without the input: {}", sanitize(&format!("{error:#}")));
            Input::empty(&arguments.input)?
        }
        input => input?,
    };
    let Some(output_path) = arguments.output.as_ref().filter(|_| !arguments.check) else {
        return check::run(arguments, settings, &input).await.map(|()| 0);
    };
    if let (Ok(input_path), Ok(output_path)) = (input.path.canonicalize(), output_path.canonicalize()) {
        ensure!(input_path != output_path, "the output has to be another file than the input");
    }
    let (output, done) = Output::open(output_path)?;
    allow_many_connections();
    let engine = start_engine(settings, Arc::new(show_alert)).await?;
    let (state_dir, concurrency) = (state_dir_of(output_path), arguments.concurrency);
    let calls = OrdinaryCalls { engine: &engine, input: &input, output: &output, state_dir: &state_dir, concurrency };
    let result = send(arguments, &calls, done).await;
    engine.close().await;
    output.sync()?;
    let (counts, is_complete) = result?;
    report(&output, counts);
    let tally = output.tally();
    if is_complete && !arguments.cancel && counts.already_done + tally.answered == counts.total && calls.has_store() {
        tidegate_tasks::sql::remove_store(&state_dir)?;
    }
    Ok(if is_complete { u8::from(tally.failed > 0) } else { 130 })
}
