//! The flags that `serve`, `run`, `batch` and `check` share, and how they become `Settings`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use tidegate_engine::config::{BaseUrl, Settings, SourceError, Sources};
use tidegate_gateway::ListenerSecurity;

#[derive(Args)]
pub struct Options {
    /// An optional TOML file of providers, limits and profiles
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address and port to listen on. A non-loopback address requires Tidegate keys [default: 127.0.0.1:8787; for
    /// `run`, any free port]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub listen: Option<SocketAddr>,
    /// Send all calls to this server, whatever their API format
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Where this machine's gateways keep and share their state [default: `tidegate` in the user's data directory]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Share limits, budgets and idempotency records with other machines through Redis or Valkey
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text).parse::<u16>();
    let local = port.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    local.or_else(|_| text.parse()).map_err(|_| "expected an address and port, such as 127.0.0.1:8787".into())
}

impl Options {
    pub fn settings(&self) -> anyhow::Result<Settings> {
        self.settings_from(Sources::read)
    }

    pub fn settings_from(&self, read: fn(&Sources) -> Result<Settings, SourceError>) -> anyhow::Result<Settings> {
        let sources = Sources { file: self.config.clone(), data_dir: self.data_dir.clone(), redis: self.redis.clone() };
        let mut settings = read(&sources)?;
        settings.listen = self.listen.unwrap_or(settings.listen);
        if let Some(upstream) = &self.upstream {
            settings.send_all_to(&upstream.parse::<BaseUrl>().context("--upstream")?);
        }
        Ok(settings)
    }
}

/// The flags of `serve` and `check`.
#[derive(Args)]
pub struct ServeOptions {
    #[command(flatten)]
    options: Options,
    /// The file of Tidegate keys [default: `keys.toml` in the data directory, if it exists]
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
}

impl ServeOptions {
    /// Reads the settings. If they name no provider, OpenAI, Anthropic and Gemini are added as providers.
    pub fn settings(&self) -> anyhow::Result<Settings> {
        let mut settings = self.options.settings()?;
        settings.keys = self.keys.clone().or(settings.keys);
        if settings.providers.is_empty() {
            settings.add_vendors();
        }
        Ok(settings)
    }

    /// Returns the effective settings, after checking that the keys file and the TLS files can be loaded.
    pub fn check(&self) -> anyhow::Result<Settings> {
        let settings = self.settings()?;
        let security = ListenerSecurity::from_settings(&settings).map_err(anyhow::Error::msg)?;
        Ok(Settings { keys: security.keys_file().map(Into::into), ..settings })
    }
}
