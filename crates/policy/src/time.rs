//! Points in time as plain values.

use std::cmp::Ordering;
use std::ops::{Add, Sub};

use jiff::{Timestamp, tz::TimeZone};
use serde::{Deserialize, Serialize};

/// Seconds since the Unix epoch. Adding takes seconds, and the difference of two times is seconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Time(pub f64);

impl Time {
    /// Seconds from `earlier` to `self`; zero if a clock has gone backwards.
    pub fn since(self, earlier: Time) -> f64 {
        (self - earlier).max(0.0)
    }

    /// The start of the next month, in UTC.
    pub(crate) fn next_month(self) -> Time {
        let next = || -> Result<Timestamp, jiff::Error> {
            let today = Timestamp::from_second(self.0 as i64)?.to_zoned_datetime(TimeZone::UTC);
            Ok(today.last_of_month()?.tomorrow()?.start_of_day()?.timestamp())
        };
        next().map_or(self + 31.0 * 86_400.0, |start| Time(start.as_second() as f64))
    }

    /// Panics if `times` is empty.
    pub(crate) fn median(mut times: Vec<Time>) -> Time {
        let middle = times.len() / 2;
        *times.select_nth_unstable(middle).1
    }
}

impl Add<f64> for Time {
    type Output = Time;
    fn add(self, seconds: f64) -> Time {
        Time(self.0 + seconds)
    }
}

impl Sub for Time {
    type Output = f64;
    fn sub(self, earlier: Time) -> f64 {
        self.0 - earlier.0
    }
}

impl Ord for Time {
    fn cmp(&self, other: &Time) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Time {
    fn partial_cmp(&self, other: &Time) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Time {
    fn eq(&self, other: &Time) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Time {}

/// The time zone in which a provider's daily quota resets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ResetTimeZone {
    Utc,
    Pacific,
}

impl ResetTimeZone {
    pub fn next_midnight(self, now: Time) -> Time {
        // A POSIX rule follows daylight saving without a time zone database on the machine.
        let rule = match self {
            ResetTimeZone::Utc => return Time(((now.0 / 86_400.0).floor() + 1.0) * 86_400.0),
            ResetTimeZone::Pacific => "PST8PDT,M3.2.0,M11.1.0",
        };
        let next = || -> Result<Timestamp, jiff::Error> {
            let local = Timestamp::from_second(now.0 as i64)?.to_zoned_datetime(TimeZone::posix(rule)?);
            Ok(local.tomorrow()?.start_of_day()?.timestamp())
        };
        next().map_or(now + 86_400.0, |midnight| Time(midnight.as_second() as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Time {
        Time(text.parse::<Timestamp>().unwrap().as_second() as f64)
    }

    #[test]
    fn pacific_midnight_follows_daylight_saving() {
        assert_eq!(ResetTimeZone::Pacific.next_midnight(at("2027-01-02T12:00:00Z")), at("2027-01-03T08:00:00Z"));
        assert_eq!(ResetTimeZone::Pacific.next_midnight(at("2027-07-02T06:59:59Z")), at("2027-07-02T07:00:00Z"));
        assert_eq!(ResetTimeZone::Utc.next_midnight(at("2027-01-02T00:00:00Z")), at("2027-01-03T00:00:00Z"));
        assert_eq!(at("2027-12-31T23:59:59Z").next_month(), at("2028-01-01T00:00:00Z"));
    }
}
