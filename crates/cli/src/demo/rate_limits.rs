//! The demo's first scene: a fleet that needs more tokens than its provider allows.

use std::net::SocketAddr;

use indicatif::HumanCount;
use tidegate_sim::{Fleet, Provider, Spec};

use super::comparison::{Row, compare};

const TPM: u64 = 200_000;
const RPM: u64 = 500;
/// The fleet needs about a third more tokens than `TPM` allows in one minute, so the scene takes about 20 s.
pub const FLEET: Fleet = Fleet { step_chars: 1180, model: "gpt-5.4-mini", named: true, ..Fleet::DEFAULT };

pub fn spec() -> Spec {
    Spec { rpm: Some(RPM), tpm: Some(TPM), ..Spec::DEFAULT }
}

pub async fn show(gateway: SocketAddr, proxied: &Provider) -> anyhow::Result<()> {
    let Fleet { agents, calls, .. } = FLEET;
    println!("{agents} agents make {calls} calls each to a simulated provider that allows {} tokens", HumanCount(TPM));
    println!("and {RPM} requests a minute. Both fleets retry as the official SDKs do. Tidegate is");
    println!("told nothing about the limits. This takes about 20 seconds.\n");
    let wasted: Row = ("Calls paid for in failed tasks", &|side| side.report.calls_wasted.to_string());
    compare(&FLEET, spec(), gateway, proxied, &[wasted]).await?;
    println!("\nThe provider's limits allow all the work in {:.1} s at best.\n", proxied.min_seconds());
    Ok(())
}
