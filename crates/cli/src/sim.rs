//! `tidegate sim`: runs a simulated provider.

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use clap::Args;
use tidegate_sim::{Provider, Spec, Stats};

use crate::{engine, options};

#[derive(Args)]
pub struct Arguments {
    /// A loopback address and port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8788", value_parser = options::parse_address)]
    listen: SocketAddr,
    #[command(flatten)]
    spec: Spec,
}

pub async fn run(Arguments { listen, spec }: Arguments) -> anyhow::Result<()> {
    ensure!(listen.ip().is_loopback(), "--listen: {listen} is not a loopback address");
    engine::allow_many_connections();
    let listener = tidegate_gateway::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
    eprintln!("listening on http://{} as a simulated provider; its counts are at /sim/stats", listener.local_addr()?);
    let provider = Provider::new(spec);
    tokio::select! {
        stopped = provider.clone().serve(listener) => match stopped? {},
        interrupted = tokio::signal::ctrl_c() => interrupted?,
    }
    let Stats { requests, served, throttled, faults, .. } = provider.stats();
    eprintln!("\n{requests} requests: {served} served, {throttled} throttled, {faults} faults");
    Ok(())
}
