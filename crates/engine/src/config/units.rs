//! Parses and validates the durations, sizes, counts and dollar amounts in the configuration file.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use tidegate_wire::seconds_in;
use toml::{Spanned, Value};

use super::text::{SpanError, error_at};

/// `30`, `0.5`, `"30s"` or `"1m30s"`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seconds(pub Duration);

/// `1048576` or `"1MB"`. A kilobyte is 1,024 bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct ByteSize(pub usize);

/// A positive count. Zero is rejected, because it could mean either "allow nothing" or "no limit".
#[derive(Clone, Copy, Debug)]
pub(super) struct Count(pub u64);

/// `2.5` or `"$2.50"`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dollars(pub f64);

fn parse<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &str,
    read: impl FnOnce(&str) -> Option<T>,
) -> Result<T, D::Error> {
    let text = match Value::deserialize(deserializer)? {
        Value::String(text) => text,
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        _ => String::new(),
    };
    read(text.trim()).ok_or_else(|| D::Error::custom(format!("expected {expected}")))
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Seconds, D::Error> {
        let read = |text: &str| seconds_in(text).map(|seconds| Seconds(Duration::from_secs_f64(seconds)));
        parse(deserializer, "a duration, such as 30, \"30s\", \"500ms\" or \"2m\"", read)
    }
}

const UNITS: [(&str, usize); 3] = [("GB", 1 << 30), ("MB", 1 << 20), ("KB", 1 << 10)];

/// The bytes in a size such as `64MB`. `None` unless it is above zero.
pub fn size_in(text: &str) -> Option<usize> {
    let text = text.to_uppercase().replace("IB", "B");
    let with_unit = UNITS.iter().find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, *scale)));
    let (number, scale) = with_unit.unwrap_or((text.trim_end_matches('B'), 1));
    let bytes = number.trim().parse::<f64>().ok()? * scale as f64;
    (1.0..1e15).contains(&bytes).then_some(bytes as usize)
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<ByteSize, D::Error> {
        parse(deserializer, "a size above zero, such as 1048576 or \"64MB\"", size_in).map(ByteSize)
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Count, D::Error> {
        let read = |text: &str| text.replace('_', "").parse().ok().filter(|count| *count > 0).map(Count);
        parse(deserializer, "a whole number above zero, such as 200_000; leave the line out for no limit", read)
    }
}

impl<'de> Deserialize<'de> for Dollars {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Dollars, D::Error> {
        let read =
            |text: &str| text.trim_start_matches('$').parse().ok().filter(|usd| (0.0..1e12).contains(usd)).map(Dollars);
        parse(deserializer, "US dollars, such as 2.5", read)
    }
}

pub(super) fn above_zero(raw: &Option<Spanned<Seconds>>) -> Result<Option<Duration>, SpanError> {
    match raw {
        Some(seconds) if seconds.get_ref().0.is_zero() => Err(error_at(seconds, "this duration must be above zero")),
        _ => Ok(raw.as_ref().map(|seconds| seconds.get_ref().0)),
    }
}

pub(super) fn fraction(raw: &Option<Spanned<f64>>) -> Result<Option<f64>, SpanError> {
    match raw {
        Some(fraction) if !(*fraction.get_ref() > 0.0 && *fraction.get_ref() <= 1.0) => {
            Err(error_at(fraction, "expected a share above 0 and up to 1, such as 0.2"))
        }
        _ => Ok(raw.as_ref().map(|fraction| *fraction.get_ref())),
    }
}

pub(super) fn saturating_u32(raw: Option<Count>) -> Option<u32> {
    raw.map(|count| u32::try_from(count.0).unwrap_or(u32::MAX))
}

pub fn size_text(bytes: usize) -> String {
    let exact = UNITS.iter().find(|(_, scale)| bytes.is_multiple_of(*scale));
    exact.map_or_else(|| format!("{bytes} bytes"), |(unit, scale)| format!("{} {unit}", bytes / scale))
}
