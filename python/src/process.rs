//! Process-wide functions: configuration, shutdown and the CLI.

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate::Config;

use crate::pending::Pending;
use crate::settings::Fields;
use crate::tasks::TemporalApi;

#[pyfunction]
pub fn configure(fields: &Bound<PyDict>) -> PyResult<Pending> {
    let fields = Fields(fields);
    Ok(Pending::from_future(tidegate::configure(Config {
        file: fields.get("config", "a path")?,
        data_dir: fields.get("data_dir", "a path")?,
        redis: fields.text("redis")?,
        embedder: Some(tidegate_cli::load_embedder),
    })))
}

#[pyfunction]
pub fn close() -> Pending {
    Pending::from_future(async {
        tidegate::close().await;
        Ok(())
    })
}

/// Runs the CLI. `connect` builds a `TemporalApi` from an address and a namespace, and is called on this thread.
#[pyfunction]
pub fn main(py: Python, arguments: Vec<OsString>, connect: Py<PyAny>) -> u8 {
    let connect = |address, namespace| -> tidegate_cli::Connecting {
        let api = Python::attach(|py| {
            let api = connect.call1(py, (address, namespace));
            let bridge = api.and_then(|api| Ok(api.cast_bound::<TemporalApi>(py)?.get().bridge.clone()));
            bridge.map_err(|error| tidegate_tasks::Error::Store(error.value(py).to_string()))
        });
        Box::pin(async { Ok(api? as _) })
    };
    py.detach(|| tidegate_cli::main(arguments, &connect))
}

/// The value of `TIDEGATE_URL`. It is read for every step, and `os.environ` is slow for a variable that is not set.
#[pyfunction]
pub fn gateway_url() -> Option<String> {
    std::env::var("TIDEGATE_URL").ok()
}
