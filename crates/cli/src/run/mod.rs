//! `tidegate run`: runs a command with a private gateway, which stops when the command exits.

mod agents;
mod child;
mod live;
mod resume;

use std::ffi::OsString;
use std::io::{ErrorKind, IsTerminal, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use agents::Invocation;
use anyhow::{Context, ensure};
use child::Signals;
use clap::Args;
use parking_lot::Mutex;
use resume::ResumeFlags;
use tidegate_engine::Event;
use tidegate_engine::config::Settings;
use tidegate_engine::config::environment::{self, variable};
use tidegate_gateway::{Gateway, ListenerSecurity, bind};
use tokio::process::Command;

use crate::options::Options;
use crate::summary::RunSummary;
use crate::{engine, running};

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
    #[command(flatten)]
    resume: ResumeFlags,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Points `command` at the gateway, and the gateway at the servers that `command` would have called. The `bool` is
/// whether it is a coding agent.
fn prepare_command(
    command: &[OsString],
    gateway: SocketAddr,
    settings: &mut Settings,
) -> anyhow::Result<(Command, bool)> {
    let agent = agents::recognize(command);
    let (program, args) = command.split_at(agent.map_or(1, |(length, _)| length));
    let gateway_url = &format!("http://{gateway}");
    let mut invocation =
        Invocation { program, args: args.into(), gateway_url, settings, env: Vec::new(), untouched: &[] };
    if let Some((_, prepare)) = agent
        && let Err(reason) = prepare(&mut invocation)
    {
        eprintln!("tidegate: this agent's calls will not go through the gateway: {reason}");
    }
    let Invocation { args, settings, env, untouched, .. } = invocation;
    let variables = |name: &str| match name {
        _ if untouched.contains(&name) => None,
        // The coding agents use their HTTPS proxy for plain HTTP too.
        "HTTP_PROXY" if agent.is_some() => [name, "HTTPS_PROXY", "https_proxy"].into_iter().find_map(variable),
        _ => variable(name),
    };
    environment::adopt_upstreams(settings, &variables)?;
    let overrides = environment::gateway_env_overrides(gateway, &variables);
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).args(args);
    command.envs(overrides.into_iter().filter(|(name, _)| !untouched.contains(name))).envs(env);
    Ok((command, agent.is_some()))
}

pub async fn run(Arguments { options, agent, profile, resume, command }: &Arguments) -> anyhow::Result<u8> {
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
    let listener = bind(settings.listen).with_context(|| format!("cannot listen on {}", settings.listen))?;
    let address = listener.local_addr()?;
    let (mut child_command, is_coding_agent) = prepare_command(command, address, &mut settings)?;
    let data_dir = settings.data_dir.clone();
    let resume = resume.open(data_dir.as_deref())?;
    let summary = Arc::new(Mutex::new(RunSummary::default()));
    let shared_summary = summary.clone();
    let engine =
        engine::start_engine(settings, Arc::new(move |event: &Event| shared_summary.lock().add(event))).await?;
    let _announcement = data_dir.and_then(|folder| running::announce(&folder, address).ok());

    let signals = Signals::catch()?;
    let mut child = match child_command.spawn() {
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
    resume.iter().for_each(|resume| gateway.resume_from(resume.store.clone()));
    // A coding agent draws the whole terminal, and messages would garble it.
    let may_print = !(is_coding_agent && std::io::stderr().is_terminal());
    let status = tokio::select! {
        status = signals.wait_for(&mut child) => status?,
        never = gateway.serve(listener) => match never {},
        never = live::show(&engine), if may_print => match never {},
        never = resume::warn(resume.as_ref()), if may_print => match never {},
    };
    // The child's connections have closed. Wait briefly so that their calls are counted in the summary.
    let _ = tokio::time::timeout(std::time::Duration::from_millis(200), gateway.drain()).await;
    engine.close().await;
    let mut summary = summary.lock();
    summary.served_again = resume.as_ref().map_or(0, |resume| resume.store.report().served);
    let _ = write!(std::io::stderr(), "{summary}{}", resume.map(|resume| resume.summary()).unwrap_or_default());
    Ok(child::exit_code(status))
}
