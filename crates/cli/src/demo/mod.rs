//! `tidegate demo`: runs simulated fleets with and without the gateway.

mod comparison;
mod prompt_cache;
mod rate_limits;
mod scenes;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use clap::Args;
use tidegate_engine::Event;
use tidegate_engine::config::Settings;
use tidegate_gateway::{Gateway, ListenerSecurity, bind};
use tidegate_sim::{Fleet, Provider, Spec};
use tokio::net::TcpStream;

use crate::signals::StopSignals;
use crate::{engine, options};

const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

#[derive(Args)]
pub struct Arguments {
    /// Show the gateway's dashboard, and keep sending simulated calls until interrupted
    #[arg(long)]
    dashboard: bool,
    /// A loopback address and port for the dashboard [default: any free port]
    #[arg(long, value_name = "ADDR", requires = "dashboard", value_parser = options::parse_address)]
    listen: Option<SocketAddr>,
}

fn start_provider(spec: Spec) -> anyhow::Result<(Provider, SocketAddr)> {
    let provider = Provider::new(spec);
    let listener = bind(ANY_PORT.into())?;
    let address = listener.local_addr()?;
    tokio::spawn(provider.clone().serve(listener));
    Ok((provider, address))
}

async fn start_gateway(settings: Settings) -> anyhow::Result<SocketAddr> {
    ListenerSecurity::default().check_address(settings.listen).map_err(anyhow::Error::msg)?;
    let (engine, listener) = engine::start_and_bind(settings, Arc::new(|_: &Event| ())).await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move { Gateway::new(engine).serve(listener).await });
    Ok(address)
}

async fn start_gateway_to(upstream: SocketAddr) -> anyhow::Result<SocketAddr> {
    let mut settings = Settings { listen: ANY_PORT.into(), ..Settings::default() };
    settings.send_all_to(&format!("http://{upstream}").parse()?);
    start_gateway(settings).await
}

pub async fn run(Arguments { dashboard, listen }: Arguments) -> anyhow::Result<()> {
    let (limited, limited_address) = start_provider(rate_limits::spec())?;
    let (caching, caching_address) = start_provider(prompt_cache::spec())?;
    if !dashboard {
        rate_limits::show(start_gateway_to(limited_address).await?, &limited).await?;
        return prompt_cache::show(start_gateway_to(caching_address).await?, &caching).await;
    }
    let listen = listen.unwrap_or(ANY_PORT.into());
    let (mut stop, data_dir) = (StopSignals::catch()?, tempfile::tempdir()?);
    let settings = Settings {
        listen,
        data_dir: Some(data_dir.path().into()),
        ..scenes::settings(limited_address, caching_address)?
    };
    let gateway = start_gateway(settings).await?;
    eprintln!("The dashboard is listening on http://{gateway} until you press Ctrl-C.\n");
    let fleets = async {
        rate_limits::show(gateway, &limited).await?;
        prompt_cache::show(gateway, &caching).await?;
        for seed in 2..u64::MAX {
            let fleet = Fleet { seed, agents: 12, step_chars: 6000, ..rate_limits::FLEET };
            fleet.run(move || TcpStream::connect(gateway), Arc::default()).await;
        }
        Ok(())
    };
    tokio::select! {
        result = fleets => result,
        result = scenes::run(gateway, data_dir.path()) => result,
        () = stop.requested() => Ok(()),
    }
}
