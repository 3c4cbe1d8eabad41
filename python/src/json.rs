//! Fast JSON encoding of plain Python values. Python's own encoder is too slow for long conversations.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString};
use serde_json::Number;

/// A value nested more deeply may hold a cycle, so it is left to Python's encoder.
const MAX_DEPTH: u32 = 64;

fn write_string(value: &Bound<PyAny>, out: &mut String) -> Option<()> {
    out.push_str(&json_escape_simd::escape(value.cast_exact::<PyString>().ok()?.to_str().ok()?));
    Some(())
}

fn write_value(value: &Bound<PyAny>, depth: u32, out: &mut String) -> Option<()> {
    let comma = |index: usize| if index == 0 { "" } else { "," };
    if value.is_exact_instance_of::<PyString>() {
        write_string(value, out)?;
    } else if let (Ok(fields), ..MAX_DEPTH) = (value.cast_exact::<PyDict>(), depth) {
        out.push('{');
        for (index, (name, value)) in fields.iter().enumerate() {
            out.push_str(comma(index));
            write_string(&name, out)?;
            out.push(':');
            write_value(&value, depth + 1, out)?;
        }
        out.push('}');
    } else if let (Ok(items), ..MAX_DEPTH) = (value.cast_exact::<PyList>(), depth) {
        out.push('[');
        for (index, item) in items.iter().enumerate() {
            out.push_str(comma(index));
            write_value(&item, depth + 1, out)?;
        }
        out.push(']');
    } else if value.is_none() {
        out.push_str("null");
    } else if let Ok(flag) = value.cast_exact::<PyBool>() {
        out.push_str(if flag.is_true() { "true" } else { "false" });
    } else if value.is_exact_instance_of::<PyInt>() {
        out.push_str(&value.extract::<i64>().ok()?.to_string());
    } else {
        out.push_str(&Number::from_f64(value.cast_exact::<PyFloat>().ok()?.value())?.to_string());
    }
    Some(())
}

/// Encodes `value`, or returns `None` if it holds anything but plain JSON types, so that Python encodes it instead.
#[pyfunction]
pub fn plain_json(value: &Bound<PyAny>) -> Option<String> {
    let mut json = String::new();
    write_value(value, 0, &mut json).map(|()| json)
}

/// Encodes any value that the package can. Plain JSON never becomes a Python string, which would take two more passes.
pub fn encode(field: &str, value: &Bound<PyAny>) -> PyResult<String> {
    match plain_json(value) {
        Some(json) => Ok(json),
        None => value.py().import("tidegate._json")?.call_method1("encode", (field, value))?.extract(),
    }
}
