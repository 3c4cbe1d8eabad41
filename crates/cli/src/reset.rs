//! `tidegate reset`: clears the pools' learned limits, pauses and breakers.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::Args;
use serde_json::json;
use tidegate_engine::config::{Settings, Sources};
use tidegate_engine::{Dependencies, Engine, Event};

use crate::admin::{AdminApi, GatewayUrl};
use crate::text::{print, sanitize};

#[derive(Args)]
#[command(after_help = "If the gateway has Tidegate keys, set TIDEGATE_KEY to an admin key.")]
pub struct Arguments {
    /// A pool as `tidegate status` names it, or a provider [default: all pools]
    pool: Option<String>,
    #[command(flatten)]
    url: GatewayUrl,
    /// Reset the state in this data directory, with or without a running gateway
    #[arg(long, value_name = "DIR", conflicts_with_all = ["url", "redis"])]
    data_dir: Option<PathBuf>,
    /// Reset the state in this Redis
    #[arg(long, value_name = "URL", conflicts_with = "url")]
    redis: Option<String>,
}

async fn reset_store(sources: Sources, pool: Option<&str>) -> anyhow::Result<Vec<String>> {
    if let Some(dir) = &sources.data_dir {
        ensure!(dir.join("tidegate.db").exists(), "{} has no tidegate.db", dir.display());
    }
    let Settings { data_dir, redis, .. } = sources.read()?;
    let settings = Settings { data_dir, redis, ..Settings::default() };
    let engine = Engine::start(settings, Dependencies::real(Arc::new(|_: &Event| {}))).await?;
    let pools = engine.reset_pools(pool);
    ensure!(engine.health().store_reachable && engine.close().await, "the store did not take the reset");
    ensure!(pool.is_none() || !pools.is_empty(), "no pool or provider is called `{}`", pool.unwrap_or_default());
    Ok(pools)
}

pub async fn run(Arguments { pool, url, data_dir, redis }: Arguments) -> anyhow::Result<()> {
    let pools: Vec<String> = if data_dir.is_some() || redis.is_some() {
        reset_store(Sources { file: None, data_dir, redis }, pool.as_deref()).await?
    } else {
        let mut reply = AdminApi::new(url)?.post("reset", json!({"pool": pool})).await?;
        serde_json::from_value(reply["pools"].take()).context("the gateway's reply")?
    };
    print(false, &pools, |pools| match pools.is_empty() {
        true => "There is no pool yet.\n".into(),
        false => pools.iter().map(|name| format!("Reset {}\n", sanitize(name))).collect(),
    })
}
