//! The retry decisions for Python's `with_retry`.

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tidegate::{Class, RetryPolicy, binding};

use crate::errors::to_exception;
use crate::scope::Scope;
use crate::settings::Fields;

#[pyclass(frozen, from_py_object, module = "tidegate._native")]
#[derive(Clone, Copy)]
pub struct Policy(pub RetryPolicy);

impl Fields<'_, '_> {
    pub fn retry(&self) -> PyResult<Option<RetryPolicy>> {
        Ok(self.get::<Policy>("retry", "a RetryPolicy")?.map(|policy| policy.0))
    }
}

#[pymethods]
impl Policy {
    #[new]
    fn new(fields: &Bound<PyDict>) -> PyResult<Policy> {
        let (fields, defaults) = (Fields(fields), RetryPolicy::default());
        let policy = RetryPolicy {
            max_retries: fields.count("max_retries")?.unwrap_or(defaults.max_retries),
            backoff: fields.duration("backoff")?.unwrap_or(defaults.backoff),
            factor: fields.get("factor", "a number")?.unwrap_or(defaults.factor),
            max_backoff: fields.duration("max_backoff")?.unwrap_or(defaults.max_backoff),
            jitter: fields.duration("jitter")?.unwrap_or(defaults.jitter),
            respect_retry_after: fields
                .get("respect_retry_after", "True or False")?
                .unwrap_or(defaults.respect_retry_after),
        };
        policy.validate().map_err(|error| to_exception(error.into()))?;
        Ok(Policy(policy))
    }

    fn begin(&self, scope: &Scope) -> PyResult<NodeRetries> {
        Ok(NodeRetries(binding::NodeRetries::new(self.0, scope.0.clone()).map_err(to_exception)?))
    }
}

#[pyclass(module = "tidegate._native")]
pub struct NodeRetries(binding::NodeRetries);

#[pymethods]
impl NodeRetries {
    fn scope(&self) -> Scope {
        Scope(self.0.scope())
    }

    fn next_delay(&mut self, retry_class: &RetryClass) -> Option<f64> {
        Some(self.0.next_delay(retry_class.0)?.as_secs_f64())
    }

    fn finish(&mut self) {
        self.0.finish();
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct RetryClass(pub binding::RetryClass);

#[pymethods]
impl RetryClass {
    #[classattr]
    const FINAL: RetryClass = RetryClass(binding::RetryClass::Final);
    #[classattr]
    const TIMED_OUT: RetryClass = RetryClass(binding::RetryClass::TimedOut);
    #[classattr]
    const UNKNOWN: RetryClass = RetryClass(binding::RetryClass::UNKNOWN);

    #[getter]
    fn is_final(&self) -> bool {
        matches!(self.0, binding::RetryClass::Final | binding::RetryClass::Later(_))
    }

    fn retry_advice(&self) -> (bool, Option<std::time::Duration>) {
        self.0.retry_advice()
    }

    /// Classifies a failure of class `kind` that the engine has given up on.
    #[staticmethod]
    fn from_exhausted(kind: &str, seconds: Option<f64>) -> RetryClass {
        let Some(class) = Class::named(kind) else { return RetryClass::FINAL };
        RetryClass(binding::RetryClass::from_exhausted(class, seconds))
    }

    #[staticmethod]
    fn throttled(seconds: Option<f64>) -> RetryClass {
        RetryClass(binding::RetryClass::throttled(seconds))
    }

    #[staticmethod]
    fn from_reply(status: u16, headers: Vec<(String, String)>, body: &[u8]) -> RetryClass {
        let header =
            |(name, value): (String, String)| HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        let headers: HeaderMap = headers.into_iter().filter_map(header).collect();
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
        RetryClass(binding::RetryClass::from_reply(status, &headers, body))
    }
}
