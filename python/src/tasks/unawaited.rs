//! Tracks the calls that a run's code has made and has not awaited.

use std::collections::BTreeMap;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

/// The fields of Python's `CallSite`.
pub type Site = Py<PyTuple>;

#[derive(Default)]
pub struct Unawaited {
    not_started: BTreeMap<u64, Site>,
    last_id: u64,
    first_dropped: Option<Site>,
    /// True from a call's failure until a later call succeeds. Meanwhile, the code may drop its own coroutines.
    pub is_after_failure: bool,
}

impl Unawaited {
    /// Registers a call that has not started, and returns its id.
    pub fn add(&mut self, site: Site) -> u64 {
        self.last_id += 1;
        self.not_started.insert(self.last_id, site);
        self.last_id
    }

    pub fn mark_started(&mut self, id: u64) {
        self.not_started.remove(&id);
    }

    pub fn mark_dropped(&mut self, id: u64) {
        if let Some(site) = self.not_started.remove(&id) {
            self.record_dropped(site);
        }
    }

    pub fn record_dropped(&mut self, site: Site) {
        self.first_dropped.get_or_insert(site);
    }

    pub fn has_dropped(&self) -> bool {
        self.first_dropped.is_some()
    }

    /// Forgets all calls, since after one fails or is cancelled the code may skip the rest. Returns the old state.
    pub fn reset_after_failure(&mut self) -> Unawaited {
        std::mem::replace(self, Unawaited { last_id: self.last_id, is_after_failure: true, ..Unawaited::default() })
    }

    /// The first call that was dropped without `await`, or else, if the code has ended, the first that never started.
    pub fn find(&self, has_ended: bool) -> Option<&Site> {
        self.first_dropped.as_ref().or(self.not_started.values().next().filter(|_| has_ended))
    }
}

/// Looks for an unawaited call in the local variables of `frame`, and of the functions that await it.
pub fn find_in_locals(mut frame: Bound<PyAny>) -> PyResult<Option<Site>> {
    const MODULE: &str = "tidegate._tasks.unawaited";
    static VARIABLES_BY_CODE_ID: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = frame.py();
    while !frame.is_none() {
        let code_id = frame.getattr(intern!(py, "f_code"))?.as_ptr().addr();
        let variables = match VARIABLES_BY_CODE_ID.import(py, MODULE, "VARIABLES_BY_CODE_ID")?.get_item(code_id)? {
            Some(variables) => variables,
            None => py.import(MODULE)?.call_method1("analyse", (&frame,))?,
        };
        if variables.is_none() {
            break;
        }
        if variables.is_truthy()?
            && let Some(site) = py.import(MODULE)?.call_method1("find_in_frame", (&frame, variables))?.extract()?
        {
            return Ok(Some(site));
        }
        frame = frame.getattr(intern!(py, "f_back"))?;
    }
    Ok(None)
}
