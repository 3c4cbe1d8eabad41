//! `tidegate status`: what a running gateway is doing.

use std::collections::HashSet;

use anyhow::Context;
use clap::Args;
use indicatif::HumanCount;
use serde::Deserialize;
use serde_json::{Value, json};
use tidegate_engine::config::Sources;
use tidegate_gateway::{AttentionItem, Health, Status};
use tidegate_monitor::{Agent, AgentUsage, LimitView, PoolView, Totals};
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
    attention: Vec<AttentionItem>,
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

fn format_pool(pool: &PoolView, all: &[PoolView]) -> String {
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
    let shares_name = all.iter().filter(|other| other.name == pool.name).count() > 1;
    let api_key = pool.api_key.as_ref().filter(|_| shares_name).map_or_default(|hash| format!(" (API key {hash})"));
    let mut text = format!("{}: {}\n", sanitize(&format!("{}{api_key}", pool.name)), join_present(details, ", "));
    let bottleneck_index = pool.binding.as_ref().and_then(|bottleneck| bottleneck.limit);
    for (index, limit) in pool.limits.iter().enumerate() {
        text += &format_limit(limit, bottleneck_index == Some(index));
    }
    let describe_user = |user: &AgentUsage| {
        let key = user.key.as_ref().filter(|_| user.key != user.name).map_or_default(|key| format!(" (key {key})"));
        format!("{}{key} {}", display_name(&user.name), HumanCount(user.amount(&pool.users_by)))
    };
    let others =
        (pool.used_by_others > 0).then(|| format!("libraries and batches {}", HumanCount(pool.used_by_others)));
    let users = others.into_iter().chain(pool.users.iter().map(describe_user)).collect::<Vec<_>>().join(", ");
    let measure = match pool.users_by.as_str() {
        "concurrency" => "calls in flight".into(),
        resource => format!("{} in the last minute", resource.replace('_', " ")),
    };
    if users.is_empty() { text } else { text + &format!("    {}\n", sanitize(&format!("{measure}: {users}"))) }
}

fn display_name(name: &Option<Box<str>>) -> String {
    name.as_deref().unwrap_or("(no name)").into()
}

/// Formats `amount` in the units that `limit` sets: dollars, tokens or both.
fn format_amount(amount: &Value, limit: &Value) -> String {
    let amount_in = |unit: &str| limit[unit].as_f64().and(amount[unit].as_f64());
    let usd = amount_in("usd").map(|usd| format!("${usd:.0$}", if limit["usd"].as_f64() < Some(1.0) { 4 } else { 2 }));
    let tokens = amount_in("tokens").map(|count| format!("{} tokens", HumanCount(count as u64)));
    join_present([usd, tokens], ", ")
}

fn cost_text(totals: &Totals) -> String {
    format!("{}${:.4}", if totals.estimated_usd > 0.0 { "about " } else { "" }, totals.usd)
}

fn agent_row(Agent { name, key, used, .. }: &Agent) -> [String; 7] {
    let [calls, failed, tokens] = [used.calls, used.failed, used.tokens()].map(|count| HumanCount(count).to_string());
    let key = key.as_deref().map_or(String::new(), |key| format!("key {key}"));
    let cached = format!("{}%", (used.prompt_cache.hit_rate * 100.0).round());
    [display_name(name), calls, failed, tokens, cached, cost_text(used), key]
}

fn describe(Overview { status, attention, agents, tasks, budgets, stopped, inbox }: &Overview) -> String {
    let fleet = &status.fleet;
    let (totals, text) = (fleet.totals, |value: &Value| value.as_str().unwrap_or_default().to_owned());
    let mut header = format!(
        "Tidegate {}: {}, replicas {}, started {}\n{} running, {} waiting; {} calls, {} failed, {} tokens, {}{}\n",
        sanitize(&status.version),
        sanitize(&status.health.status),
        status.health.replicas,
        relative_time(status.started_at),
        fleet.in_flight,
        fleet.waiting,
        HumanCount(totals.calls),
        HumanCount(totals.failed),
        HumanCount(totals.tokens()),
        cost_text(&totals),
        if status.health.replicas > 1 { " at the running gateways, since each started" } else { "" }
    );
    if totals.prompt_cache.is_notable() {
        header += &format!("{}\n", totals.prompt_cache);
    }
    let budget_row = |budget: &Value| {
        let (owner, limit) = (format!("{} {}", text(&budget["scope"]), text(&budget["name"])), &budget["limit"]);
        let mark = if budget["refusing"] == true { "refusing calls" } else { "" };
        [
            owner,
            format_amount(&budget["spent"], limit),
            format_amount(limit, limit),
            text(&budget["period"]),
            mark.into(),
        ]
    };
    let stop_row = |stop: &Value| {
        let key = stop["key"].as_str().map_or_default(|key| format!(" (key {key})"));
        [format!("{} {}{key}", text(&stop["kind"]), text(&stop["name"])), text(&stop["why"])]
    };
    let inbox_row = |item: &Value| {
        let place = join_present([item["run"].as_str(), item["step"].as_str()], ", step ");
        [format!("run {place}"), text(&item["reason"])]
    };
    let matters: Vec<_> = attention
        .iter()
        .map(|item| [item.title.clone(), item.detail.clone()])
        .chain(inbox.iter().map(inbox_row))
        .collect();
    let task_row = |task: &Value| ["name", "agent", "model"].map(|field| text(&task[field]));
    let hidden_pools = fleet.pool_count - fleet.pools.len();
    let sections = [
        Some(header),
        (!matters.is_empty()).then(|| table(["NEEDS A PERSON", ""], matters)),
        (!stopped.is_empty()).then(|| table(["STOPPED", "FOR"], stopped.iter().map(stop_row))),
        (!fleet.pools.is_empty()).then(|| fleet.pools.iter().map(|pool| format_pool(pool, &fleet.pools)).collect()),
        (fleet.pool_count == 0 && totals.calls == 0).then(|| "No call has come through yet.\n".into()),
        (hidden_pools > 0).then(|| format!("There are {hidden_pools} more pools; see --limit.\n")),
        (!agents.is_empty())
            .then(|| table(["AGENT", "CALLS", "FAILED", "TOKENS", "CACHED", "COST", ""], agents.iter().map(agent_row))),
        (!tasks.is_empty()).then(|| table(["TASK", "AGENT", "MODEL"], tasks.iter().map(task_row))),
        (!budgets.is_empty()).then(|| table(["BUDGET", "SPENT", "OF", "PER", ""], budgets.iter().map(budget_row))),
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
        return show(&api, limit, json).await.map(drop);
    }
    if apis.iter().all(|other| other.base != api.base) && api.get("status?limit=1").await.is_ok() {
        apis.insert(0, api);
    }
    // JSON output is one gateway's object.
    if json {
        return show(&apis[0], limit, json).await.map(drop);
    }
    for api in &apis {
        print(false, &(), |_| format!("== {} ==\n", api.base))?;
        // Gateways that share a store all give the same figures.
        if show(api, limit, json).await?.replicas >= apis.len() {
            break;
        }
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

async fn show(api: &AdminApi, limit: usize, json: bool) -> anyhow::Result<Health> {
    let mut combined = api.get(&format!("status?limit={limit}")).await?;
    let lists = [
        ("attention", "items", "attention"),
        ("agents", "agents", "agents"),
        ("budgets", "budgets", "budgets"),
        ("guards", "stopped", "stopped"),
        ("inbox", "items", "inbox"),
    ];
    for (path, reply_field, combined_field) in lists {
        // Runs belong to no team, so a viewer that is confined to one has no inbox.
        combined[combined_field] = match path == "inbox" && combined["you"]["team"].is_string() {
            true => json!([]),
            false => api.get(&format!("{path}?limit={limit}")).await?[reply_field].take(),
        };
    }
    combined["tasks"] = recent_tasks(&api.get(&format!("calls?limit={RECENT_CALLS}")).await?["calls"], limit);
    let overview =
        Overview::deserialize(&combined).with_context(|| format!("{} is another version of Tidegate", api.base))?;
    print(json, &combined, |_| describe(&overview))?;
    Ok(overview.status.health)
}
