//! A gateway on the engine's own thread, sharing its pools with the backends.

use std::net::{Ipv4Addr, SocketAddr};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate::binding::Task;
use tidegate::{Error, Hub};
use tidegate_engine::config::{BaseUrl, environment};
use tokio::sync::oneshot;

use crate::errors::{invalid, to_exception};
use crate::pending::Pending;
use crate::settings::{Fields, env_reader};

#[pyclass(module = "tidegate._native")]
pub struct Gateway {
    address: SocketAddr,
    /// Dropping the sender stops the server.
    serving: Option<(oneshot::Sender<()>, Task<()>)>,
}

#[pyfunction]
pub fn open_gateway(fields: &Bound<PyDict>, get_env: &Bound<PyAny>) -> PyResult<Pending> {
    let (fields, hub_state) = (Fields(fields), Hub::global().state());
    let mut settings = hub_state.settings().clone();
    if let Some(upstream) = fields.text("upstream")? {
        settings.send_all_to(&upstream.parse::<BaseUrl>().map_err(|error| invalid("upstream", &error.to_string()))?);
    }
    environment::adopt_upstreams(&mut settings, &env_reader(get_env))
        .map_err(|error| invalid(error.0, &error.1.to_string()))?;
    let requested = SocketAddr::from((Ipv4Addr::LOCALHOST, fields.count("port")?.unwrap_or(0)));
    tidegate_cli::allow_many_connections();
    let opening = hub_state.clone().spawn(async move |engine| {
        let bound = tidegate_gateway::bind(requested).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) =
            bound.map_err(|error| Error::Engine(format!("cannot listen on {requested}: {error}")))?;
        let gateway = tidegate_gateway::Gateway::new(engine.with_settings(settings));
        let (stop, stopped) = oneshot::channel();
        let serving = hub_state.clone().spawn(async move |_| {
            tokio::select! {
                never = gateway.serve(listener) => match never {},
                _ = stopped => {}
            }
            // Other threads may be waiting for calls in flight. Let those finish, and keep `hub_state` alive meanwhile.
            tokio::spawn(async move { (gateway.drain().await, hub_state) });
            Ok(())
        });
        Ok(Gateway { address, serving: Some((stop, serving?)) })
    });
    opening.map(Pending::from_future).map_err(to_exception)
}

#[pymethods]
impl Gateway {
    fn env_vars(&self, get_env: &Bound<PyAny>) -> Vec<(&'static str, String)> {
        environment::gateway_env_overrides(self.address, &env_reader(get_env))
    }

    /// Stops the gateway. Completes once the port is free.
    fn close(&mut self) -> Pending {
        let serving = self.serving.take().map(|(_stop, serving)| serving);
        Pending::from_future(async {
            match serving.filter(|serving| !serving.is_inherited()) {
                Some(serving) => serving.await,
                None => Ok(()),
            }
        })
    }
}
