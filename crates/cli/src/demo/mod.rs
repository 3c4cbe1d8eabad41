//! `tidegate demo`: runs a simulated fleet against two identical providers, one of which is behind the gateway.

mod scenes;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use clap::Args;
use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressStyle};
use tidegate_engine::Event;
use tidegate_engine::config::Settings;
use tidegate_gateway::{Gateway, ListenerSecurity, bind};
use tidegate_sim::{Fleet, FleetReport, Progress, Provider, Spec};
use tokio::net::TcpStream;

use crate::signals::StopSignals;
use crate::{engine, options};

const TPM: u64 = 200_000;
const RPM: u64 = 500;
/// The fleet needs about a third more tokens than `TPM` allows in one minute, so the demo takes about 20 s.
const FLEET: Fleet = Fleet { step_chars: 1180, model: "gpt-5.4-mini", named: true, ..Fleet::DEFAULT };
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

fn limited_spec() -> Spec {
    Spec { rpm: Some(RPM), tpm: Some(TPM), ..Spec::DEFAULT }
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

async fn run_fleet(address: SocketAddr, provider: &Provider, bar: ProgressBar) -> FleetReport {
    let progress = Arc::new(Progress::default());
    let draw = || {
        let (done, failed) = (progress.tasks_done.load(Relaxed), progress.tasks_failed.load(Relaxed));
        bar.set_position(progress.calls_done.load(Relaxed));
        bar.set_message(format!("{done:>2} done, {failed:>2} failed, {:>3} 429s", provider.stats().throttled));
    };
    let mut running = std::pin::pin!(FLEET.run(move || TcpStream::connect(address), progress.clone()));
    loop {
        let report = tokio::time::timeout(Duration::from_millis(100), &mut running).await;
        draw();
        if let Ok(report) = report {
            bar.abandon();
            return report;
        }
    }
}

pub async fn run(Arguments { dashboard, listen }: Arguments) -> anyhow::Result<()> {
    let (proxied, upstream) = start_provider(limited_spec())?;
    let listen = listen.unwrap_or(ANY_PORT.into());
    if !dashboard {
        let mut settings = Settings { listen, ..Settings::default() };
        settings.send_all_to(&format!("http://{upstream}").parse()?);
        return compare(start_gateway(settings).await?, &proxied).await;
    }
    let (mut stop, data_dir) = (StopSignals::catch()?, tempfile::tempdir()?);
    let settings = Settings { listen, data_dir: Some(data_dir.path().into()), ..scenes::settings(upstream)? };
    let gateway = start_gateway(settings).await?;
    eprintln!("The dashboard is listening on http://{gateway} until you press Ctrl-C.\n");
    let fleets = async {
        compare(gateway, &proxied).await?;
        for seed in 2..u64::MAX {
            let fleet = Fleet { seed, agents: 12, step_chars: 6000, ..FLEET };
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

async fn compare(gateway: SocketAddr, proxied: &Provider) -> anyhow::Result<()> {
    let Fleet { agents, calls, .. } = FLEET;
    println!("{agents} agents make {calls} calls each to a simulated provider that allows {} tokens", HumanCount(TPM));
    println!("and {RPM} requests a minute. Both fleets retry as the official SDKs do. Tidegate is");
    println!("told nothing about the limits. This takes about 20 seconds.\n");
    let (direct, direct_address) = start_provider(limited_spec())?;

    let bars = MultiProgress::new();
    let bar = |name: &'static str, colour: &str| -> anyhow::Result<ProgressBar> {
        let style =
            ProgressStyle::with_template(&format!("{{prefix:<14}}{{bar:22.{colour}}} {{pos:>3}}/{{len}} {{msg}}"))?;
        Ok(bars.add(ProgressBar::new(agents * calls).with_style(style).with_prefix(name)))
    };
    let (baseline, with_gateway) = tokio::join!(
        run_fleet(direct_address, &direct, bar("Plain retries", "red")?),
        run_fleet(gateway, proxied, bar("With Tidegate", "green")?),
    );

    let column = |report: FleetReport, provider: &Provider| {
        [
            format!("{} of {agents}", report.tasks_done),
            provider.stats().throttled.to_string(),
            report.calls_wasted.to_string(),
            format!("{:.1} s", report.seconds),
        ]
    };
    let (left, right) = (column(baseline, &direct), column(with_gateway, proxied));
    let labels = ["Tasks finished", "429s from the provider", "Calls paid for in failed tasks", "Time"];
    println!("\n\n{:<32}{:>15}{:>15}", "", "Plain retries", "With Tidegate");
    for ((label, baseline), with_gateway) in labels.iter().zip(left).zip(right) {
        println!("{label:<32}{baseline:>15}{with_gateway:>15}");
    }
    println!("\nThe provider's limits allow all the work in {:.1} s at best.", proxied.min_seconds());
    println!("Try it on your own program: tidegate run -- python agent.py");
    Ok(())
}
