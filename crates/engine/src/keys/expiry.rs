//! The time at which a Tidegate key stops working.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tidegate_policy::Time;

/// A whole second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Expiry(i64);

impl Expiry {
    pub fn time(self) -> Time {
        Time(self.0 as f64)
    }

    /// A date alone means its start, and a time with no offset is in UTC.
    fn parse_time(text: &str) -> Option<Expiry> {
        let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
        text.parse::<Timestamp>().ok().or_else(in_utc).map(|time| Expiry(time.as_second()))
    }
}

/// Reads a time in the future, or a duration from now.
impl FromStr for Expiry {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Expiry, &'static str> {
        let now = Timestamp::now();
        let from_now = || now.to_zoned_datetime(TimeZone::UTC).checked_add(text.trim().parse::<Span>().ok()?).ok();
        let expiry = Expiry::parse_time(text.trim()).or_else(|| Some(Expiry(from_now()?.timestamp().as_second())));
        match expiry.ok_or("expected a duration, such as 90d or 12h, or a date, such as 2027-06-30")? {
            expiry if expiry.0 <= now.as_second() => Err("this is not in the future"),
            expiry => Ok(expiry),
        }
    }
}

impl Display for Expiry {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        Timestamp::from_second(self.0).unwrap_or(Timestamp::MAX).fmt(f)
    }
}

impl Serialize for Expiry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Expiry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Expiry, D::Error> {
        let text = match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text,
            toml::Value::Datetime(time) => time.to_string(),
            _ => String::new(),
        };
        let expected = "expected a date or a time, such as 2027-06-30 or 2027-06-30T12:00:00Z";
        Expiry::parse_time(text.trim()).ok_or_else(|| D::Error::custom(expected))
    }
}
