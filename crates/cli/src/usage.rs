//! `tidegate usage`: a report from the usage ledger, read from the store or through a gateway.

use std::io::{BufWriter, Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use clap::{Args, ValueEnum};
use indicatif::HumanCount;
use serde::Deserialize;
use serde_json::{Map, Value};
use tidegate_engine::config::Sources;
use tidegate_engine::open_ledger;
use tidegate_ledger::{Column, Format, Query, QueryText, ReportError, export, incompleteness};

use crate::admin::{AdminApi, GatewayUrl};
use crate::text::{aligned, ignore_broken_pipe};

const COUNTS: [(&str, &str); 4] =
    [("CALLS", "calls"), ("INPUT", "input_tokens"), ("CACHED", "cached_tokens"), ("OUTPUT", "output_tokens")];
const AMOUNTS: [(&str, &str); 3] = [("COST", "usd"), ("ESTIMATED", "estimated_usd"), ("CACHE SAVED", "saved_usd")];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Output {
    Table,
    Csv,
    Json,
}

#[derive(Args)]
#[command(
    after_help = "Times are in UTC. With no source given, this reads the gateway at TIDEGATE_URL if that is set, and \
                        otherwise the default data directory. If a gateway has Tidegate keys, set TIDEGATE_KEY to a \
                        viewer or admin key."
)]
#[command(mut_arg("url", |url| url.help("Ask the gateway at this URL")))]
pub struct Arguments {
    /// The first month or day to include, such as 2027-01 or 2027-01-15 [default: all that is kept]
    #[arg(long, value_name = "DATE")]
    since: Option<String>,
    /// The last month or day to include
    #[arg(long, value_name = "DATE")]
    until: Option<String>,
    /// Any of hour, day, month, team, key, agent and model, separated by commas [default: month,team,key]
    #[arg(long, value_name = "COLUMNS")]
    by: Vec<String>,
    /// Only this team's usage
    #[arg(long)]
    team: Option<String>,
    /// Only the usage of the Tidegate key with this name
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// Only this agent's usage
    #[arg(long)]
    agent: Option<String>,
    /// Only the usage of this model, named with or without its provider
    #[arg(long)]
    model: Option<String>,
    /// Show this many rows for each period, and sum the cheaper ones into one more
    #[arg(long, value_name = "ROWS")]
    limit: Option<usize>,
    #[arg(long, value_enum, default_value = "table")]
    format: Output,
    #[command(flatten)]
    url: GatewayUrl,
    /// Read the ledger in this data directory
    #[arg(long, value_name = "DIR", conflicts_with = "url")]
    data_dir: Option<PathBuf>,
    /// Read the ledger in this Redis
    #[arg(long, value_name = "URL", conflicts_with = "url")]
    redis: Option<String>,
    /// Read the ledger of the store that this TOML file names
    #[arg(long, value_name = "FILE", conflicts_with = "url")]
    config: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Report {
    rows: Vec<Map<String, Value>>,
    total: Map<String, Value>,
}

fn table(columns: &[Column], Report { rows, total }: &Report) -> String {
    if rows.is_empty() {
        return "No usage has been recorded that matches.\n".into();
    }
    let line = |names: Vec<String>, row: &Map<String, Value>| {
        let figure = |field| row.get(field).unwrap_or(&Value::Null);
        let counts = COUNTS.map(|(_, field)| HumanCount(figure(field).as_u64().unwrap_or(0)).to_string());
        let amounts = AMOUNTS.map(|(_, field)| figure(field).as_f64().unwrap_or(0.0));
        let amounts = amounts.map(|usd| format!("{}${:.4}", if usd < 0.0 { "-" } else { "" }, usd.abs()));
        names.into_iter().chain(counts).chain(amounts).collect()
    };
    let names_of = |row: &Map<String, Value>| {
        columns.iter().map(|column| row.get(column.name()).and_then(Value::as_str).unwrap_or("(none)").into()).collect()
    };
    let figure_headings = COUNTS.into_iter().chain(AMOUNTS).map(|(heading, _)| heading);
    let headings = columns.iter().map(|column| column.name()).chain(figure_headings).map(str::to_uppercase).collect();
    let total_names = (0..columns.len()).map(|index| if index == 0 { "Total" } else { "" }.into()).collect();
    let total = (rows.len() > 1).then(|| line(total_names, total));
    aligned([headings].into_iter().chain(rows.iter().map(|row| line(names_of(row), row))).chain(total), columns.len())
}

async fn read_store(sources: Sources, query: &Query, format: Format, output: impl Write) -> anyhow::Result<()> {
    let settings = sources.read_store()?;
    // A mistyped folder must not look like a fleet that has spent nothing.
    if let Some(dir) = settings.data_dir.as_ref().filter(|_| settings.redis.is_none()) {
        let hint = "name the fleet's store with --data-dir, --redis or --url";
        let has_data = ["usage.db", "tidegate.db"].iter().any(|file| dir.join(file).exists());
        ensure!(has_data, "{} has no data of Tidegate's; {hint}", dir.display());
        if sources == Sources::default() {
            eprintln!("Reading {}. For another store, give --data-dir, --redis or --url.", dir.display());
        }
    }
    let ledger = open_ledger(&settings).context("no store is named")?;
    incompleteness(&*ledger, query).await?.inspect(|warning| eprintln!("{warning}"));
    match export(&*ledger, query, format, output).await {
        Err(ReportError::Output(error)) => ignore_broken_pipe(Err(error)),
        result => Ok(result?),
    }
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { since, until, by, team, key, agent, model, limit, format: output, url, data_dir, redis, config } =
        arguments;
    let format = if output == Output::Csv { Format::Csv } else { Format::Json };
    let by = (!by.is_empty()).then(|| by.join(","));
    let text = QueryText { since, until, by, team, key, agent, model, limit, format: Some(format) };
    let query = text.clone().parse().map_err(|message| anyhow!(message))?;
    let sources = Sources { file: config, data_dir, redis };
    let mut body = Vec::new();
    if sources == Sources::default() && !url.is_default() {
        let reply = AdminApi::new(url)?.download(&format!("usage?{}", serde_urlencoded::to_string(text)?)).await?;
        reply
            .headers()
            .get("x-tidegate-warning")
            .and_then(|text| text.to_str().ok())
            .inspect(|text| eprintln!("{text}"));
        body = reply.into_body().into();
    } else if output == Output::Table {
        read_store(sources, &query, format, &mut body).await?;
    } else {
        return read_store(sources, &query, format, BufWriter::with_capacity(1 << 16, stdout())).await;
    }
    if output == Output::Table {
        body = table(&query.by, &serde_json::from_slice(&body).context("the report")?).into();
    }
    ignore_broken_pipe(stdout().write_all(&body))
}
