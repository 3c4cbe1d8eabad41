//! Fast JSON encoding of plain Python values. Python's own encoder is too slow for long conversations.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString};
use serde::ser::{Error, Serialize, Serializer};

/// A value nested more deeply may hold a cycle, so it is left to Python's encoder.
const MAX_DEPTH: u32 = 64;

/// A value and its nesting depth.
struct PlainJson<'py>(Bound<'py, PyAny>, u32);

impl Serialize for PlainJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let PlainJson(value, depth) = self;
        let not_plain = || S::Error::custom("not plain");
        let nested = |value| PlainJson(value, depth + 1);
        if let Ok(text) = value.cast_exact::<PyString>() {
            serializer.serialize_str(text.to_str().map_err(|_| not_plain())?)
        } else if let (Ok(fields), ..MAX_DEPTH) = (value.cast_exact::<PyDict>(), *depth) {
            serializer.collect_map(fields.iter().map(|(name, value)| (nested(name), nested(value))))
        } else if let (Ok(items), ..MAX_DEPTH) = (value.cast_exact::<PyList>(), *depth) {
            serializer.collect_seq(items.iter().map(nested))
        } else if value.is_none() {
            serializer.serialize_unit()
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            serializer.serialize_bool(flag.is_true())
        } else if value.is_exact_instance_of::<PyInt>() {
            serializer.serialize_i64(value.extract().map_err(|_| not_plain())?)
        } else {
            let number = value.cast_exact::<PyFloat>().ok().map(|number| number.value());
            serializer.serialize_f64(number.filter(|number| number.is_finite()).ok_or_else(not_plain)?)
        }
    }
}

/// Encodes `value`, or returns `None` if it holds anything but plain JSON types, so that Python encodes it instead.
#[pyfunction]
pub fn plain_json(value: Bound<PyAny>) -> Option<String> {
    serde_json::to_string(&PlainJson(value, 0)).ok()
}
