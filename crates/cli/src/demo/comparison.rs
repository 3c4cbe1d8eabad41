//! Runs one fleet against two identical providers, one of which is behind the gateway, and prints both outcomes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tidegate_sim::{Fleet, FleetReport, Progress, Provider, Spec, Stats};
use tokio::net::TcpStream;

use super::start_provider;

const SIDES: [&str; 2] = ["Plain retries", "With Tidegate"];

pub struct Outcome {
    pub report: FleetReport,
    pub stats: Stats,
}

/// A label, and how to show one side's figure.
pub type Row<'a> = (&'a str, &'a dyn Fn(&Outcome) -> String);

async fn run_fleet(fleet: &Fleet, address: SocketAddr, provider: &Provider, bar: ProgressBar) -> Outcome {
    let progress = Arc::new(Progress::default());
    let draw = || {
        let (done, failed) = (progress.tasks_done.load(Relaxed), progress.tasks_failed.load(Relaxed));
        bar.set_position(progress.calls_done.load(Relaxed));
        bar.set_message(format!("{done:>2} done, {failed:>2} failed, {:>3} 429s", provider.stats().throttled));
    };
    let mut running = std::pin::pin!(fleet.run(move || TcpStream::connect(address), progress.clone()));
    loop {
        let report = tokio::time::timeout(Duration::from_millis(100), &mut running).await;
        draw();
        if let Ok(report) = report {
            bar.abandon();
            return Outcome { report, stats: provider.stats() };
        }
    }
}

/// `proxied` is the provider behind `gateway`, and `spec` is how it behaves. `rows` go among those of every scene.
pub async fn compare(
    fleet: &Fleet,
    spec: Spec,
    gateway: SocketAddr,
    proxied: &Provider,
    rows: &[Row<'_>],
) -> anyhow::Result<()> {
    let (direct, direct_address) = start_provider(spec)?;
    let bars = MultiProgress::new();
    let bar = |name: &'static str, colour: &str| -> anyhow::Result<ProgressBar> {
        let style =
            ProgressStyle::with_template(&format!("{{prefix:<14}}{{bar:22.{colour}}} {{pos:>3}}/{{len}} {{msg}}"))?;
        Ok(bars.add(ProgressBar::new(fleet.agents * fleet.calls).with_style(style).with_prefix(name)))
    };
    let (baseline, with_gateway) = tokio::join!(
        run_fleet(fleet, direct_address, &direct, bar(SIDES[0], "red")?),
        run_fleet(fleet, gateway, proxied, bar(SIDES[1], "green")?),
    );

    let print_row =
        |(label, figure): Row| println!("{label:<32}{:>15}{:>15}", figure(&baseline), figure(&with_gateway));
    println!("\n\n{:<32}{:>15}{:>15}", "", SIDES[0], SIDES[1]);
    print_row(("Tasks finished", &|side| format!("{} of {}", side.report.tasks_done, fleet.agents)));
    print_row(("429s from the provider", &|side| side.stats.throttled.to_string()));
    rows.iter().copied().for_each(print_row);
    print_row(("Time", &|side| format!("{:.1} s", side.report.seconds)));
    Ok(())
}
