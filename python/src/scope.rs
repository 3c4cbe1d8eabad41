//! The scope that the package keeps in a context variable.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::to_exception;
use crate::settings::Fields;

#[pyclass(frozen, module = "tidegate._native")]
pub struct Scope(pub tidegate::Scope);

#[pymethods]
impl Scope {
    #[new]
    fn new() -> Scope {
        Scope(tidegate::Scope::default())
    }

    fn with_names(&self, names: &Bound<PyDict>) -> PyResult<Scope> {
        let setters = [tidegate::Scope::agent, tidegate::Scope::task, tidegate::Scope::profile];
        let mut scope = self.0.clone();
        for (field, set) in ["agent", "task", "profile"].into_iter().zip(setters) {
            if let Some(name) = Fields(names).text(field)? {
                scope = set(scope, &name).map_err(to_exception)?;
            }
        }
        Ok(Scope(scope))
    }

    fn headers(&self) -> Vec<(String, String)> {
        let headers = self.0.headers().chain(self.0.reservation_header());
        headers.map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into())).collect()
    }

    fn mark_reservation_declared(&self) {
        self.0.mark_reservation_declared();
    }
}
