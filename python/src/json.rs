//! Fast JSON encoding of plain Python values. The standard encoder would dominate a call with a long conversation.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString};
use serde::ser::{Error, Serialize, Serializer};

/// A deeper value may be a cycle.
const MAX_DEPTH: u32 = 64;

struct Plain<'py>(Bound<'py, PyAny>, u32);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Plain(value, depth), other) = (self, || S::Error::custom("not plain"));
        let inner = |value| Plain(value, depth + 1);
        if let Ok(text) = value.cast_exact::<PyString>() {
            serializer.serialize_str(text.to_str().map_err(|_| other())?)
        } else if let (Ok(fields), ..MAX_DEPTH) = (value.cast_exact::<PyDict>(), *depth) {
            serializer.collect_map(fields.iter().map(|(name, value)| (inner(name), inner(value))))
        } else if let (Ok(items), ..MAX_DEPTH) = (value.cast_exact::<PyList>(), *depth) {
            serializer.collect_seq(items.iter().map(inner))
        } else if value.is_none() {
            serializer.serialize_unit()
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            serializer.serialize_bool(flag.is_true())
        } else if value.is_exact_instance_of::<PyInt>() {
            serializer.serialize_i64(value.extract().map_err(|_| other())?)
        } else {
            let number = value.cast_exact::<PyFloat>().ok().map(|number| number.value());
            serializer.serialize_f64(number.filter(|number| number.is_finite()).ok_or_else(other)?)
        }
    }
}

/// Encodes `value`, or returns `None` if it holds anything but plain JSON types, so that Python encodes it instead.
#[pyfunction]
pub fn plain_json(value: Bound<PyAny>) -> Option<String> {
    serde_json::to_string(&Plain(value, 0)).ok()
}
