//! `tidegate status`: what a running gateway is doing.

use std::collections::HashSet;

use anyhow::Context;
use clap::Args;
use indicatif::HumanCount;
use serde::Deserialize;
use serde_json::{Value, json};
use tidegate_engine::config::Sources;
use tidegate_gateway::Status;
use tidegate_monitor::{Agent, LimitView, PoolView};
use tidegate_policy::BreakerState;

use crate::admin::{AdminApi, GatewayUrl};
use crate::running;
use crate::text::{join_present, print, relative_time, sanitize, table, variant_name};

const BAR_WIDTH: f64 = 20.0;
/// How many calls are searched for the names of tasks.
const RECENT_CALLS: usize = 200;

#[derive(Args)]
#[command(after_help = "If the gateway has Tidegate keys, set TIDEGATE_KEY to a viewer or admin key.")]
pub struct Arguments {
    #[command(flatten)]
    url: GatewayUrl,
    /// The maximum number of rows in each section
    #[arg(long, default_value_t = 10)]
    limit: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
struct Overview {
    #[serde(flatten)]
    status: Status,
    agents: Vec<Agent>,
    tasks: Vec<Value>,
    budgets: Vec<Value>,
    /// The agents and tasks that a guard has stopped.
    stopped: Vec<Value>,
    inbox: Vec<Value>,
}

fn format_limit(limit: &LimitView, is_bottleneck: bool) -> String {
    let marker = if is_bottleneck { ">" } else { " " };
    let share = limit.used / limit.amount.max(1.0);
    let bar = "#".repeat((share.min(1.0) * BAR_WIDTH).round() as usize);
    let amount = HumanCount(limit.amount as u64);
    let unit = limit.period.as_ref().map_or("calls at once".into(), |period| format!("{}/{period}", limit.resource));
    format!("  {marker} [{bar:20}] {:3.0}% of {amount} {unit} ({})\n", share * 100.0, limit.source)
}

fn format_pool(pool: &PoolView) -> String {
    let details = [
        Some(format!("{} running, {} waiting", pool.in_flight, pool.waiting)),
        (pool.wait_seconds >= 1.0).then(|| format!("the longest for {:.0} s", pool.wait_seconds)),
        pool.binding.as_ref().filter(|cause| cause.holding).map(|cause| format!("held by {}", cause.text)),
        (pool.breaker != BreakerState::Closed).then(|| format!("breaker {}", variant_name(pool.breaker))),
        (pool.paused_seconds >= 1.0).then(|| format!("paused for {:.0} s more", pool.paused_seconds)),
        pool.exhausted.then(|| "quota or credit used up".into()),
        pool.key_rejected.then(|| "the provider rejects the gateway's key".into()),
        pool.stalled.then(|| "stalled: it takes calls and answers none".into()),
    ];
    let mut text = format!("{}: {}\n", sanitize(&pool.name), join_present(details, ", "));
    let bottleneck_index = pool.binding.as_ref().and_then(|bottleneck| bottleneck.limit);
    for (index, limit) in pool.limits.iter().enumerate() {
        text += &format_limit(limit, bottleneck_index == Some(index));
    }
    let users = pool.users.iter().map(|user| format!("{} {}", display_name(&user.name), HumanCount(user.tokens)));
    let users = users.collect::<Vec<_>>().join(", ");
    if users.is_empty() { text } else { text + &format!("    tokens in the last minute: {}\n", sanitize(&users)) }
}

fn display_name(name: &Option<Box<str>>) -> String {
    name.as_deref().unwrap_or("(no name)").into()
}

/// Formats `amount` in the units that `limit` sets: dollars, tokens or both.
fn format_amount(amount: &Value, limit: &Value) -> String {
    let amount_in = |unit: &str| limit[unit].as_f64().and(amount[unit].as_f64());
    let usd = amount_in("usd").map(|usd| format!("${usd:.2}"));
    let tokens = amount_in("tokens").map(|count| format!("{} tokens", HumanCount(count as u64)));
    join_present([usd, tokens], ", ")
}

fn agent_row(Agent { name, key, used, .. }: &Agent) -> [String; 7] {
    let [calls, failed, tokens] = [used.calls, used.failed, used.tokens()].map(|count| HumanCount(count).to_string());
    let usd = format!("{}${:.4}", if used.estimated_usd > 0.0 { "about " } else { "" }, used.usd);
    let key = key.as_deref().map_or(String::new(), |key| format!("key {key}"));
    let cached = format!("{}%", (used.prompt_cache.hit_rate * 100.0).round());
    [display_name(name), calls, failed, tokens, cached, usd, key]
}

fn describe(Overview { status, agents, tasks, budgets, stopped, inbox }: &Overview) -> String {
    let (totals, text) = (status.totals, |value: &Value| value.as_str().unwrap_or_default().to_owned());
    let mut header = format!(
        "Tidegate {}: {}, replicas {}, started {}\n{} running, {} waiting; {} calls, {} failed, {} tokens, ${:.2}\n",
        sanitize(&status.version),
        sanitize(&status.health.status),
        status.health.replicas,
        relative_time(status.started_at),
        status.in_flight,
        status.waiting,
        HumanCount(totals.calls),
        HumanCount(totals.failed),
        HumanCount(totals.tokens()),
        totals.usd
    );
    if totals.prompt_cache.is_notable() {
        header += &format!("{}\n", totals.prompt_cache);
    }
    let budget_row = |budget: &Value| {
        let (owner, limit) = (format!("{} {}", text(&budget["scope"]), text(&budget["name"])), &budget["limit"]);
        [owner, format_amount(&budget["spent"], limit), format_amount(limit, limit), text(&budget["period"])]
    };
    let stop_row = |stop: &Value| [format!("{} {}", text(&stop["kind"]), text(&stop["name"])), text(&stop["why"])];
    let item_row = |item: &Value| ["run", "step", "reason"].map(|field| text(&item[field]));
    let task_row = |task: &Value| ["name", "agent", "model"].map(|field| text(&task[field]));
    let hidden_pools = status.pool_count - status.pools.len();
    let sections = [
        Some(header),
        (!inbox.is_empty()).then(|| table(["NEEDS A PERSON", "STEP", "REASON"], inbox.iter().map(item_row))),
        (!stopped.is_empty()).then(|| table(["STOPPED", "FOR"], stopped.iter().map(stop_row))),
        (!status.pools.is_empty()).then(|| status.pools.iter().map(format_pool).collect()),
        (status.pool_count == 0).then(|| "No call has come through yet.\n".into()),
        (hidden_pools > 0).then(|| format!("There are {hidden_pools} more pools; see --limit.\n")),
        (!agents.is_empty())
            .then(|| table(["AGENT", "CALLS", "FAILED", "TOKENS", "CACHED", "COST", ""], agents.iter().map(agent_row))),
        (!tasks.is_empty()).then(|| table(["TASK", "AGENT", "MODEL"], tasks.iter().map(task_row))),
        (!budgets.is_empty()).then(|| table(["BUDGET", "SPENT", "OF", "PER"], budgets.iter().map(budget_row))),
    ];
    join_present(sections, "\n")
}

pub async fn run(Arguments { url, limit, json }: Arguments) -> anyhow::Result<()> {
    let data_dir = Sources::default().read_paths().ok().and_then(|settings| settings.data_dir);
    let run_urls = data_dir.filter(|_| url.is_default()).map_or_default(|folder| running::urls(&folder));
    let api = AdminApi::new(url)?;
    let mut apis =
        run_urls.iter().map(|url| Ok(AdminApi { base: url.parse()? })).collect::<anyhow::Result<Vec<_>>>()?;
    if apis.is_empty() {
        return show(&api, limit, json).await;
    }
    if apis.iter().all(|other| other.base != api.base) && api.get("status?limit=1").await.is_ok() {
        apis.insert(0, api);
    }
    // JSON output is one gateway's object.
    if json {
        return show(&apis[0], limit, json).await;
    }
    for api in &apis {
        print(false, &(), |_| format!("== {} ==\n", api.base))?;
        show(api, limit, json).await?;
    }
    Ok(())
}

/// The tasks of recent calls, newest first, each with the agent and the model of its latest call.
fn recent_tasks(calls: &Value, limit: usize) -> Value {
    let mut seen = HashSet::new();
    let calls = calls.as_array().into_iter().flatten();
    let latest = calls.filter(|call| call["task"].as_str().is_some_and(|task| seen.insert(task)));
    latest
        .take(limit)
        .map(|call| json!({"name": call["task"], "agent": call["agent"], "model": call["model"]}))
        .collect()
}

async fn show(api: &AdminApi, limit: usize, json: bool) -> anyhow::Result<()> {
    let mut combined = api.get(&format!("status?limit={limit}")).await?;
    let lists = [
        ("agents", "agents", "agents"),
        ("budgets", "budgets", "budgets"),
        ("guards", "stopped", "stopped"),
        ("inbox", "items", "inbox"),
    ];
    for (path, reply_field, combined_field) in lists {
        combined[combined_field] = api.get(&format!("{path}?limit={limit}")).await?[reply_field].take();
    }
    combined["tasks"] = recent_tasks(&api.get(&format!("calls?limit={RECENT_CALLS}")).await?["calls"], limit);
    let overview =
        Overview::deserialize(&combined).with_context(|| format!("{} is another version of Tidegate", api.base))?;
    print(json, &combined, |_| describe(&overview))
}
