//! Parses settings from Python values. Every error names its field.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};

use crate::errors::invalid;

pub fn duration(field: &str, value: &Bound<PyAny>) -> PyResult<Duration> {
    let number = value.extract::<f64>().ok().filter(|_| !value.is_instance_of::<PyBool>());
    let duration = match number {
        // Cap at about 30 years, which is as good as forever and cannot overflow.
        Some(seconds @ 0.0..) => Some(Duration::from_secs_f64(seconds.min(1e9))),
        Some(_) => None,
        None => value.extract().ok(),
    };
    duration.ok_or_else(|| invalid(field, "must be a number of seconds or a timedelta, and not negative"))
}

#[pyfunction]
pub fn seconds(field: &str, value: &Bound<PyAny>) -> PyResult<f64> {
    Ok(duration(field, value)?.as_secs_f64())
}

/// A dict of settings. A value of `None` counts as unset.
pub struct Fields<'a, 'py>(pub &'a Bound<'py, PyDict>);

impl<'py> Fields<'_, 'py> {
    fn read<T>(&self, field: &str, read: impl FnOnce(Bound<'py, PyAny>) -> PyResult<T>) -> PyResult<Option<T>> {
        self.0.get_item(field)?.filter(|value| !value.is_none()).map(read).transpose()
    }

    pub fn get<T: FromPyObjectOwned<'py>>(&self, field: &str, must_be: &str) -> PyResult<Option<T>> {
        self.read(field, |value| value.extract().map_err(|_| invalid(field, &format!("must be {must_be}"))))
    }

    pub fn text(&self, field: &str) -> PyResult<Option<String>> {
        self.get(field, "a string")
    }

    pub fn count<T: FromPyObjectOwned<'py>>(&self, field: &str) -> PyResult<Option<T>> {
        self.read(field, |value| {
            let count = value.extract().ok().filter(|_| !value.is_instance_of::<PyBool>());
            count.ok_or_else(|| invalid(field, "must be a whole number, and neither negative nor huge"))
        })
    }

    pub fn duration(&self, field: &str) -> PyResult<Option<Duration>> {
        self.read(field, |value| duration(field, &value))
    }

    pub fn seconds(&self, field: &str) -> PyResult<Option<f64>> {
        self.read(field, |value| seconds(field, &value))
    }

    pub fn headers(&self) -> PyResult<Vec<(String, String)>> {
        let pairs = |headers: Bound<PyAny>| -> PyResult<_> {
            headers.call_method0("items")?.try_iter()?.map(|pair| pair?.extract()).collect()
        };
        let headers =
            self.read("headers", |value| pairs(value).map_err(|_| invalid("headers", "must map strings to strings")));
        Ok(headers?.unwrap_or_default())
    }
}

/// Reads environment variables through a Python function, since `gateway()` may have overridden the real ones.
pub fn env_reader<'a>(get_env: &'a Bound<PyAny>) -> impl Fn(&str) -> Option<String> + 'a {
    |name| get_env.call1((name,)).and_then(|value| value.extract()).ok().flatten()
}
