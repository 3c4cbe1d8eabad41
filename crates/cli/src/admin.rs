//! A client of a running gateway's admin API.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use clap::Args;
use http::{Method, Request, Response};
use serde_json::Value;
use tidegate_engine::config::BaseUrl;
use tidegate_engine::config::environment::variable;
use tidegate_engine::{Network, fetch};

use crate::text::sanitize;

const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct GatewayUrl {
    /// The gateway's URL [default: TIDEGATE_URL, or http://127.0.0.1:8787]
    #[arg(long)]
    url: Option<String>,
}

impl GatewayUrl {
    /// Whether neither the flag nor the environment names a gateway.
    pub fn is_default(&self) -> bool {
        self.url.is_none() && variable("TIDEGATE_URL").is_none()
    }
}

pub struct AdminApi {
    pub base: BaseUrl,
}

impl AdminApi {
    pub fn new(GatewayUrl { url }: GatewayUrl) -> anyhow::Result<AdminApi> {
        let url = url.or_else(|| variable("TIDEGATE_URL")).unwrap_or("http://127.0.0.1:8787".into());
        Ok(AdminApi { base: url.parse().context("the gateway's address")? })
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Value> {
        self.send(Method::GET, path, String::new()).await
    }

    pub async fn post(&self, path: &str, body: Value) -> anyhow::Result<Value> {
        self.send(Method::POST, path, body.to_string()).await
    }

    /// Returns the reply, whatever its format.
    pub async fn download(&self, path: &str) -> anyhow::Result<Response<Bytes>> {
        self.exchange(Method::GET, path, String::new()).await
    }

    async fn send(&self, method: Method, path: &str, body: String) -> anyhow::Result<Value> {
        self.parse(self.exchange(method, path, body).await?.body())
    }

    fn parse(&self, body: &[u8]) -> anyhow::Result<Value> {
        let body = serde_json::from_slice(body).ok().filter(Value::is_object);
        body.with_context(|| format!("{} is not a Tidegate gateway", self.base))
    }

    async fn exchange(&self, method: Method, path: &str, body: String) -> anyhow::Result<Response<Bytes>> {
        let base = &self.base;
        let url = format!("{}/tidegate/v1/{path}", base.to_string().trim_end_matches("/v1"));
        let mut request = Request::builder().method(method).uri(url).header("content-type", "application/json");
        if let Some(key) = variable("TIDEGATE_KEY") {
            request = request.header("authorization", format!("Bearer {}", key.trim()));
        }
        let request = request.body(body.into()).context("TIDEGATE_KEY")?;
        let reply = fetch(Arc::new(Network::from_env()), request, TIMEOUT).await;
        let reply = reply.map_err(|error| anyhow!("{error}; is `tidegate serve` running? --url names another"))?;
        let is_page = reply.headers().get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
        if reply.status() == 200 && !is_page {
            return Ok(reply);
        }
        let body = self.parse(reply.body())?;
        let message = sanitize(body["error"]["message"].as_str().unwrap_or_default().trim_start_matches("Tidegate: "));
        match reply.status().as_u16() {
            401 | 403 => bail!("{message}; the key goes in TIDEGATE_KEY"),
            status => bail!("{base} answered {status}: {message}"),
        }
    }
}
