//! The flags that `serve`, `run` and `check` share, and the settings that they come to.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use tidegate_engine::config::{BaseUrl, Embedding, Settings};

#[derive(Args)]
pub struct Options {
    /// A TOML file of providers, limits and profiles. None is needed
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A loopback address and port [default: 127.0.0.1:8787; for `run`, any free port]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub listen: Option<SocketAddr>,
    /// Send every dialect to this one server
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Where this machine's gateways keep and share their state [default: `tidegate` in the user's data directory]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Share limits, budgets and idempotency records with other machines through Redis or Valkey
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text).parse::<u16>();
    let local = port.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    local.or_else(|_| text.parse()).map_err(|_| "expected an address and port, such as 127.0.0.1:8787".into())
}

fn read(path: &Path) -> anyhow::Result<Settings> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut settings = Settings::from_toml(&text, |name| std::env::var(name).ok())
        .map_err(|error| anyhow!("{}:{}:{}: {}", path.display(), error.line, error.column, error.message))?;
    // A path in the file means the same wherever the command is run from.
    settings.data_dir = settings.data_dir.map(|dir| match (dir.strip_prefix("~"), dirs::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.with_file_name("").join(dir),
    });
    if let Embedding::Local(name) = &mut settings.cache.embedding
        && let folder = path.with_file_name("").join(&*name)
        && folder.is_dir()
    {
        *name = folder.to_string_lossy().into();
    }
    Ok(settings)
}

impl Options {
    pub fn settings(&self) -> anyhow::Result<Settings> {
        let mut settings = self.config.as_deref().map(read).transpose()?.unwrap_or_default();
        if let Some(address) = self.listen {
            settings.listen_on(address).context("--listen")?;
        }
        if let Some(upstream) = &self.upstream {
            settings.send_all_to(&upstream.parse::<BaseUrl>().context("--upstream")?);
        }
        if let Some(url) = &self.redis {
            settings.redis = Some(url.parse().map_err(|error| anyhow!("--redis: {error}"))?);
        }
        let default_dir = || dirs::data_local_dir().map(|dir| dir.join("tidegate"));
        let data_dir = self.data_dir.clone().or(settings.data_dir.take()).or_else(default_dir);
        ensure!(data_dir.is_some() || settings.redis.is_some(), "this user has no home directory; pass --data-dir");
        settings.data_dir = data_dir;
        Ok(settings)
    }

    /// With providers in the file, calls go to those alone.
    pub fn for_serving(&self) -> anyhow::Result<Settings> {
        let mut settings = self.settings()?;
        if settings.providers.is_empty() {
            settings.add_vendors();
        }
        Ok(settings)
    }
}
