//! `tidegate demo`: the same fleet against two copies of one simulated provider, one of them behind the gateway.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressStyle};
use tidegate_engine::Event;
use tidegate_engine::config::Settings;
use tidegate_gateway::{Gateway, bind};
use tidegate_sim::{Fleet, FleetReport, Progress, Provider, Spec};
use tokio::net::TcpStream;

use crate::serve;

const TPM: u64 = 200_000;
const RPM: u64 = 500;
/// Needs about a third more than a minute's tokens, so that it is over in about 20 s.
const FLEET: Fleet = Fleet { step_chars: 1180, ..Fleet::DEFAULT };
const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

fn start_provider() -> anyhow::Result<(Provider, SocketAddr)> {
    let provider = Provider::new(Spec { rpm: Some(RPM), tpm: Some(TPM), ..Spec::DEFAULT });
    let listener = bind(ANY_PORT.into())?;
    let address = listener.local_addr()?;
    tokio::spawn(provider.clone().serve(listener));
    Ok((provider, address))
}

async fn start_gateway(upstream: SocketAddr) -> anyhow::Result<SocketAddr> {
    let mut settings = Settings { listen: ANY_PORT.into(), ..Settings::default() };
    settings.send_all_to(&format!("http://{upstream}").parse()?);
    let (engine, listener) = serve::open(settings, Arc::new(|_: &Event| ())).await?;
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

pub async fn run() -> anyhow::Result<()> {
    let Fleet { agents, calls, .. } = FLEET;
    println!("{agents} agents make {calls} calls each to a simulated provider that allows {} tokens", HumanCount(TPM));
    println!("and {RPM} requests a minute. Both fleets retry as the official SDKs do. Tidegate is");
    println!("told nothing about the limits. This takes about 20 seconds.\n");
    let (alone, alone_address) = start_provider()?;
    let (behind, behind_address) = start_provider()?;
    let gateway = start_gateway(behind_address).await?;

    let bars = MultiProgress::new();
    let bar = |name: &'static str, colour: &str| -> anyhow::Result<ProgressBar> {
        let style =
            ProgressStyle::with_template(&format!("{{prefix:<14}}{{bar:22.{colour}}} {{pos:>3}}/{{len}} {{msg}}"))?;
        Ok(bars.add(ProgressBar::new(agents * calls).with_style(style).with_prefix(name)))
    };
    let (plain, governed) = tokio::join!(
        run_fleet(alone_address, &alone, bar("Plain retries", "red")?),
        run_fleet(gateway, &behind, bar("With Tidegate", "green")?),
    );

    let column = |report: FleetReport, provider: &Provider| {
        [
            format!("{} of {agents}", report.tasks_done),
            provider.stats().throttled.to_string(),
            report.calls_wasted.to_string(),
            format!("{:.1} s", report.seconds),
        ]
    };
    let labels = ["Tasks finished", "429s from the provider", "Calls paid for in failed tasks", "Time"];
    println!("\n\n{:<32}{:>15}{:>15}", "", "Plain retries", "With Tidegate");
    for (label, (plain, governed)) in labels.iter().zip(column(plain, &alone).iter().zip(column(governed, &behind))) {
        println!("{label:<32}{plain:>15}{governed:>15}");
    }
    println!("\nThe provider's limits allow all the work in {:.1} s at best.", behind.floor());
    println!("Try it on your own program: tidegate run -- python agent.py");
    Ok(())
}
