//! `tidegate run`: runs a command with a private gateway, which stops when the command exits.

mod child;
mod live;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::ensure;
use child::Signals;
use clap::Args;
use parking_lot::Mutex;
use tidegate_engine::Event;
use tidegate_engine::config::environment::{self, variable};
use tidegate_gateway::{Gateway, ListenerSecurity};
use tokio::process::Command;

use crate::engine;
use crate::options::Options;
use crate::summary::RunSummary;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// The agent name for calls that do not set one in a header
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// The profile for calls that do not set one in a header [default: standard]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub async fn run(Arguments { options, agent, profile, command }: &Arguments) -> anyhow::Result<u8> {
    let mut settings = options.settings()?;
    // Ignore the configured address: it is meant for `serve`, and several commands may run at once.
    settings.listen = options.listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    ListenerSecurity::default().check_address(settings.listen).map_err(anyhow::Error::msg)?;
    settings.default_agent = agent.clone();
    if let Some(name) = profile {
        let is_known = settings.profiles.contains_key(&**name);
        ensure!(is_known, "--profile names no profile; there are: {}", settings.profile_names());
        settings.default_profile = name.clone();
    }
    environment::adopt_upstreams(&mut settings, &variable)?;
    let summary = Arc::new(Mutex::new(RunSummary::default()));
    let shared_summary = summary.clone();
    let (engine, listener) =
        engine::start_and_bind(settings, Arc::new(move |event: &Event| shared_summary.lock().add(event))).await?;

    let signals = Signals::catch()?;
    let variables = environment::gateway_env_overrides(listener.local_addr()?, &variable);
    let mut child = match Command::new(&command[0]).args(&command[1..]).envs(variables).spawn() {
        Ok(child) => child,
        Err(error) => {
            eprintln!("tidegate: cannot run {}: {error}", command[0].display());
            engine.close().await;
            // A shell's exit codes for "not found" and "cannot execute".
            return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    // Raise the limit on open files after the spawn, so that the child does not inherit the higher limit.
    engine::allow_many_connections();
    let gateway = Gateway::new(engine.clone());
    let status = tokio::select! {
        status = signals.wait_for(&mut child) => status?,
        never = gateway.serve(listener) => match never {},
        never = live::show(&engine) => match never {},
    };
    // The child's connections have closed. Wait briefly so that their calls are counted in the summary.
    let _ = tokio::time::timeout(std::time::Duration::from_millis(200), gateway.drain()).await;
    engine.close().await;
    let _ = write!(std::io::stderr(), "{}", summary.lock());
    Ok(child::exit_code(status))
}
