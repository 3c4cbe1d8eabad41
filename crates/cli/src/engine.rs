//! Engine startup that the commands share.

use std::sync::Arc;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tidegate_embed::LocalModel;
use tidegate_engine::config::Settings;
use tidegate_engine::{Dependencies, Embed, Engine, Observer};
use tidegate_gateway::bind;
use tokio::net::TcpListener;

pub fn load_embedder(name: &str) -> Result<Embed, String> {
    let model = LocalModel::load(name).map_err(|error| error.to_string())?;
    Ok(Arc::new(move |text| model.embed(text).ok().flatten()))
}

pub async fn start_engine(settings: Settings, observer: Arc<dyn Observer>) -> anyhow::Result<Arc<Engine>> {
    let dependencies = Dependencies { load_embedder: Some(load_embedder), ..Dependencies::real(observer) };
    Ok(Engine::start(settings, dependencies).await?)
}

/// Starts an engine and binds its listen address.
pub async fn start_and_bind(
    settings: Settings,
    observer: Arc<dyn Observer>,
) -> anyhow::Result<(Arc<Engine>, TcpListener)> {
    let address = settings.listen;
    let engine = start_engine(settings, observer).await?;
    match bind(address) {
        Ok(listener) => Ok((engine, listener)),
        Err(error) => {
            engine.close().await;
            Err(error).with_context(|| format!("cannot listen on {address}"))
        }
    }
}

/// Raises the limit on open files. Each call holds two sockets, so a modest fleet exceeds the usual default of 1,024.
pub fn allow_many_connections() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS reports no hard limit, but rejects a soft limit above 10,240.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: current.max(maximum.or(Some(10_240))), maximum });
}
