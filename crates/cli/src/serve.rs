//! `tidegate serve`: runs the gateway. `SIGHUP` reloads the configuration. `SIGINT` or `SIGTERM` shuts it down.

use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use tidegate_gateway::{Gateway, ListenerSecurity};
use tidegate_monitor::{Options, Traces};
use tokio::signal::unix::{SignalKind, signal};

use crate::options::ServeOptions;
use crate::signals::StopSignals;
use crate::tasks::ServerArgs;
use crate::{Connect, engine, log};

/// How long calls in flight get to finish at shutdown. It matches the SDKs' request timeout.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: ServeOptions,
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t)]
    log_format: log::Format,
    /// Log a line for every call, not only for problems
    #[arg(long)]
    log_calls: bool,
    /// Keep the prompts of recent calls in memory, for the dashboard
    #[arg(long)]
    record_prompts: bool,
    #[command(flatten)]
    task_store: ServerArgs,
}

pub async fn run(arguments: Arguments, connect: Connect<'_>) -> anyhow::Result<()> {
    let Arguments { options, log_format, log_calls, record_prompts, task_store } = arguments;
    let settings = options.settings()?;
    let security = ListenerSecurity::from_settings(&settings).map_err(anyhow::Error::msg)?;
    let run_store = task_store.open(connect, true).await?;
    let (mut stop, mut hangup) = (StopSignals::catch()?, signal(SignalKind::hangup())?);
    let _log = log::start(log_format);
    for problem in settings.route_problems(tidegate_engine::today()) {
        tracing::warn!("{problem}");
    }
    let traces = Traces::from_env();
    engine::allow_many_connections();
    let (engine, listener) = engine::start_and_bind(settings, Arc::new(tidegate_engine::log::write)).await?;
    let address = listener.local_addr()?;
    let keys_file = security.keys_file().map(|path| path.display().to_string());
    tracing::info!(keys = keys_file, "listening on {}://{address} and showing its dashboard there", security.scheme());
    if security.scheme() == "http" && !address.ip().is_loopback() {
        tracing::warn!("keys and prompts travel unencrypted, unless something in front of the gateway does TLS");
    }
    let monitoring = Options { record_prompts, log_calls, traces: traces.clone() };
    let gateway = Gateway::with(engine.clone(), security, monitoring, run_store);

    let reloading = async {
        while hangup.recv().await.is_some() {
            let settings = options.settings().map_err(|error| format!("{error:#}"));
            match settings.and_then(|settings| gateway.reload(settings)) {
                Ok(()) => tracing::info!("reloaded the configuration"),
                Err(cause) => tracing::error!(cause, "could not reload, so the old configuration stays in force"),
            }
        }
    };
    let stopping = async {
        stop.requested().await;
        tracing::info!("finishing the calls in flight; signal again to stop at once");
        engine.begin_shutdown();
        tokio::select! { _ = tokio::time::timeout(DRAIN_TIMEOUT, gateway.drain()) => {}, () = stop.requested() => {} }
    };
    tokio::select! { never = gateway.serve(listener) => match never {}, () = reloading => {}, () = stopping => {} }
    let is_spending_saved = engine.close().await;
    if let Some(traces) = traces {
        traces.close().await;
    }
    anyhow::ensure!(is_spending_saved, "the latest spending could not be written to the store, and is lost");
    Ok(())
}
