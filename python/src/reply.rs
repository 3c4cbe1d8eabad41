//! Converts replies and their headers for Python.

use http::HeaderMap;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use tidegate::{Reply, Stop};

/// Converts to a Python `tidegate.Reply`.
pub struct PyReply(pub Reply);

impl<'py> IntoPyObject<'py> for PyReply {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        static MAKE_REPLY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let reply = self.0;
        let stop = match reply.stop {
            Stop::Natural => "natural",
            Stop::ToolCalls => "tool_calls",
            Stop::Length => "length",
            Stop::Refused => "refused",
            Stop::Unknown => "unknown",
        };
        let usage =
            reply.usage.map(|usage| (usage.input, usage.output, usage.cache_read, usage.cache_write, usage.reasoning));
        MAKE_REPLY.import(py, "tidegate._replies", "make_reply")?.call1((
            reply.text,
            reply.message.as_json(),
            stop,
            usage,
            reply.cost,
            reply.model,
            reply.served_by,
            reply.attempts,
            reply.queued.as_secs_f64(),
            reply.dropped,
            header_dict(py, &reply.headers)?,
            reply.cost_is_estimated,
        ))
    }
}

pub fn header_dict<'py>(py: Python<'py>, headers: &HeaderMap) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (name, value) in headers {
        dict.set_item(name.as_str(), String::from_utf8_lossy(value.as_bytes()))?;
    }
    Ok(dict)
}
