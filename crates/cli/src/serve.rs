//! `tidegate serve`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tidegate_embed::LocalModel;
use tidegate_engine::config::Settings;
use tidegate_engine::{Embed, Engine, Observer, Surroundings};
use tidegate_gateway::{Gateway, bind};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::log;
use crate::options::Options;

/// How long calls get to finish after a signal. Orchestrators commonly kill at 30 s.
const DRAIN: Duration = Duration::from_secs(25);

pub fn load_embedder(name: &str) -> Result<Embed, String> {
    let model = LocalModel::load(name).map_err(|error| error.to_string())?;
    Ok(Arc::new(move |text| model.embed(text).ok().flatten()))
}

pub async fn start_engine(settings: Settings, observer: Arc<dyn Observer>) -> anyhow::Result<Arc<Engine>> {
    Ok(Engine::start(settings, Surroundings { load_embedder: Some(load_embedder), ..Surroundings::real(observer) })
        .await?)
}

pub async fn open(settings: Settings, observer: Arc<dyn Observer>) -> anyhow::Result<(Arc<Engine>, TcpListener)> {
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

/// Each call holds two sockets, and the usual default of 1,024 is one modest fleet.
pub fn allow_many_connections() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS reports no maximum, but refuses more than this.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: current.max(maximum.or(Some(10_240))), maximum });
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let settings = options.for_serving()?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut stop = async || tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () };
    let _log = log::start();
    allow_many_connections();
    let (engine, listener) = open(settings, Arc::new(tidegate_engine::log::write)).await?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    let gateway = Gateway::new(engine.clone());
    tokio::select! {
        never = gateway.serve(listener) => match never {},
        () = stop() => tracing::info!("finishing open calls; signal again to stop at once"),
    }
    tokio::select! {
        _ = tokio::time::timeout(DRAIN, gateway.drain()) => {}
        () = stop() => {}
    }
    engine.close().await;
    Ok(())
}
