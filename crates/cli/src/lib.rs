//! The `tidegate` command, as a library that both the binary and the Python package run.
//!
//! Start with [`main`] and the `Command` enum. Most subcommands have a module of the same name.

mod admin;
mod batch;
mod check;
mod demo;
mod engine;
mod import;
mod keys;
mod log;
mod options;
mod reset;
mod resume;
mod run;
mod running;
mod serve;
mod signals;
mod sim;
mod status;
mod summary;
mod tasks;
mod text;
mod usage;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser, Subcommand};
pub use engine::{allow_many_connections, load_embedder};
pub use log::own_events;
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
    /// Run a simulated fleet with and without Tidegate, side by side. Needs no API key
    Demo(demo::Arguments),
    /// Run the gateway
    Serve(serve::Arguments),
    /// Run a command with its SDKs pointed at a private gateway
    Run(run::Arguments),
    /// List and remove the answers that `run --resume` has stored
    Resume(resume::Arguments),
    /// Check the configuration, and print the effective settings or the line with an error
    Check(check::Arguments),
    /// Print a tidegate.toml made from another gateway's configuration
    #[command(subcommand)]
    Import(import::Source),
    /// Show a running gateway's limits, bottlenecks, top agents, budgets and inbox
    Status(status::Arguments),
    /// Report calls, tokens and spending by time, team, key, agent or model
    Usage(usage::Arguments),
    /// Clear learned limits, pauses and circuit breakers. Recorded spending is kept
    Reset(reset::Arguments),
    /// Create, list, update, rotate and revoke Tidegate keys
    Keys(keys::Keys),
    /// Run a simulated provider with rate limits and faults, for testing
    Sim(sim::Arguments),
    /// Send a file of requests at the provider's full rate. Run it again to resume
    Batch(batch::Arguments),
    /// List, show, retry, cancel and prune the runs of durable tasks
    Tasks(tasks::Runs),
    /// List the runs that wait for a person, and record decisions
    Inbox(tasks::Inbox),
    /// Check or export the audit trail of durable tasks
    Audit(tasks::Audit),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

async fn execute(command: Command, connect: Connect<'_>) -> anyhow::Result<u8> {
    match command {
        Command::Demo(arguments) => demo::run(arguments).await?,
        Command::Serve(arguments) => serve::run(arguments, connect).await?,
        Command::Run(arguments) => return run::run(&arguments).await,
        Command::Resume(arguments) => resume::run(arguments)?,
        Command::Check(arguments) => return check::run(&arguments).await,
        Command::Import(source) => import::run(&source)?,
        Command::Status(arguments) => status::run(arguments).await?,
        Command::Usage(arguments) => usage::run(arguments).await?,
        Command::Reset(arguments) => reset::run(arguments).await?,
        Command::Keys(keys) => keys.run()?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tidegate", &mut script);
            text::ignore_broken_pipe(std::io::stdout().write_all(&script))?;
        }
        Command::Sim(arguments) => sim::run(arguments).await?,
        Command::Batch(arguments) => return batch::run(&arguments).await,
        Command::Tasks(runs) => runs.run(connect).await?,
        Command::Inbox(inbox) => inbox.run(connect).await?,
        Command::Audit(audit) => return audit.run(connect).await,
    }
    Ok(0)
}

fn execute_on_new_runtime(command: Command, connect: Connect) -> anyhow::Result<u8> {
    signals::survive_file_size_limit()?;
    // On a single core, the multi-threaded scheduler only adds overhead.
    let mut builder = match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    builder.enable_all().build()?.block_on(execute(command, connect))
}

/// Runs the command and returns its exit code. The first of `arguments` is the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>, connect: Connect) -> u8 {
    execute_on_new_runtime(Cli::parse_from(arguments).command, connect).unwrap_or_else(|error| {
        // `eprintln!` would panic if standard error is a file on a full disk.
        let lines: Vec<_> = format!("{error:#}").lines().map(text::sanitize).collect();
        let _ = writeln!(std::io::stderr(), "tidegate: {}", lines.join("\n"));
        1
    })
}
