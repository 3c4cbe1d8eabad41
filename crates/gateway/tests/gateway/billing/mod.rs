//! Every cost is counted once, and is the same wherever it is reported.

mod holds;
mod jobs;
mod passed_through;
mod prices;
mod prompt_cache;
mod property;

use serde_json::Value;

use crate::client::get;
use crate::harness::Rig;
use crate::mock::Script;

/// A monthly fleet budget, with the prices in `budgets::PRICES`.
fn fleet_budget(usd: f64) -> String {
    crate::budgets::budget(&format!("scope = 'fleet'\nperiod = 'month'\nusd = {usd}"))
}

fn json_reply(body: Value) -> Script {
    Script::status(200, &body.to_string())
}

fn events(all: impl IntoIterator<Item = Value>) -> Script {
    all.into_iter().fold(Script::stream(), |script, event| script.send(format!("data: {event}\n\n")))
}

fn rounded(usd: f64) -> f64 {
    (usd * 1e6).round() / 1e6
}

async fn set_aside(rig: &Rig) -> f64 {
    rounded(get("/tidegate/v1/budgets").to(rig).await.json()["budgets"][0]["set_aside"]["usd"].as_f64().unwrap())
}

/// Asserts that the budget, the agent list, the call list and the metrics report the same total, and returns it.
async fn checked_total_usd(rig: &Rig) -> f64 {
    let listed = async |path: &str, name: &str| {
        let listing = get(path).to(rig).await.json();
        rounded(listing[name].as_array().unwrap().iter().filter_map(|item| item["usd"].as_f64()).sum())
    };
    let metrics = get("/metrics").to(rig).await.body;
    let costs = metrics.lines().filter(|line| line.starts_with("tidegate_cost_usd_total"));
    let measured = rounded(costs.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum());
    let budget = crate::budgets::spent(rig).await;
    let others = [listed("/tidegate/v1/agents", "agents").await, listed("/tidegate/v1/calls", "calls").await, measured];
    assert_eq!(others, [budget; 3]);
    budget
}
