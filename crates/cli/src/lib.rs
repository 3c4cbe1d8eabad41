//! The `tidegate` command.

mod batch;
mod demo;
mod log;
mod options;
mod run;
mod serve;
mod sim;
mod tally;
mod tasks;

use std::ffi::OsString;
use std::io::Write;

use clap::{Parser, Subcommand};
use options::Options;
pub use serve::{allow_many_connections, load_embedder};
pub use tasks::{Connect, Connecting, connect};

/// Keeps a fleet of LLM agents working under provider rate limits and outages.
#[derive(Parser)]
#[command(name = "tidegate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a simulated fleet with and without Tidegate, side by side. Needs no key
    Demo,
    /// Run the gateway
    Serve(Options),
    /// Run a command with its SDKs pointed at a gateway of its own
    Run(run::Arguments),
    /// Print the effective settings, or point at the faulty line
    Check(Options),
    /// Run a simulated provider with limits and faults, to rehearse against
    Sim(sim::Arguments),
    /// Send a file of requests at the provider's full rate. Run again, it does only what is left
    Batch(batch::Arguments),
    /// List, show, retry, cancel and prune the runs of durable tasks
    Tasks(tasks::Runs),
    /// List and decide what needs a person
    Inbox(tasks::Inbox),
    /// Check or export the audit trail of durable tasks
    Audit(tasks::Audit),
}

async fn execute(command: Command, connect: Connect<'_>) -> anyhow::Result<u8> {
    match command {
        Command::Demo => demo::run().await?,
        Command::Serve(options) => serve::run(&options).await?,
        Command::Run(arguments) => return run::run(&arguments).await,
        Command::Check(options) => write!(std::io::stdout(), "{}", options.for_serving()?)?,
        Command::Sim(arguments) => sim::run(arguments).await?,
        Command::Batch(arguments) => return batch::run(&arguments).await,
        Command::Tasks(runs) => runs.run(connect).await?,
        Command::Inbox(inbox) => inbox.run(connect).await?,
        Command::Audit(audit) => return audit.run(connect).await,
    }
    Ok(0)
}

/// Runs the command, whose own name is the first of `arguments`, and returns its exit code.
pub fn main(arguments: impl IntoIterator<Item = OsString>, connect: Connect) -> u8 {
    let command = Cli::parse_from(arguments).command;
    // On one core, a scheduler built for many only adds cost.
    let mut builder = match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.enable_all().build().map_err(anyhow::Error::from);
    runtime.and_then(|runtime| runtime.block_on(execute(command, connect))).unwrap_or_else(|error| {
        eprintln!("tidegate: {error:#}");
        1
    })
}
