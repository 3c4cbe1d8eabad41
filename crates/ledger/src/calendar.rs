//! Hours and months, in UTC.

use std::ops::Range;

use jiff::civil::{Date, DateTime};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// Hours since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hour(pub u32);

/// Months since the start of year zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Month(pub u32);

impl Hour {
    pub fn of(time: Time) -> Hour {
        Hour((time.0 / 3600.0) as u32)
    }

    fn starting_at(time: DateTime) -> Hour {
        Hour::of(Time(time.duration_since(EPOCH).as_secs_f64()))
    }

    pub(crate) fn start(self) -> DateTime {
        EPOCH.saturating_add(SignedDuration::from_hours(self.0.into()))
    }

    pub(crate) fn month(self) -> Month {
        let start = self.start();
        Month(start.year() as u32 * 12 + start.month() as u32 - 1)
    }
}

impl Month {
    pub fn hours(self) -> Range<Hour> {
        let start = |month: u32| {
            let first_day = Date::new((month / 12) as i16, (month % 12 + 1) as i8, 1);
            Hour::starting_at(first_day.map_or(DateTime::MAX, DateTime::from))
        };
        start(self.0)..start(self.0 + 1)
    }
}

/// Parses a month, a day or a time. A time gives an empty range, unless it is within an hour, which it then gives.
pub(crate) fn parse_hours(text: &str) -> Option<Range<Hour>> {
    let text = text.trim();
    if let Ok(first_day) = format!("{text}-01").parse::<Date>()
        && text.len() == "2027-01".len()
    {
        return Some(Hour::starting_at(first_day.into()).month().hours());
    }
    let in_utc = text.parse::<Timestamp>().map(|time| EPOCH.saturating_add(time.as_duration()));
    let time = in_utc.or_else(|_| text.parse::<DateTime>()).ok()?;
    let (start, is_day) = (Hour::starting_at(time), text.len() <= "2027-01-31".len());
    Some(start..Hour(start.0 + if is_day { 24 } else { u32::from(start.start() != time) }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_or_a_day_is_taken_whole_and_a_time_is_rounded_outwards() {
        let shown = |text| parse_hours(text).map(|hours| format!("{} {}", hours.start.start(), hours.end.start()));
        assert_eq!(shown("2028-02").unwrap(), "2028-02-01T00:00:00 2028-03-01T00:00:00");
        assert_eq!(shown(" 2026-12-31 ").unwrap(), "2026-12-31T00:00:00 2027-01-01T00:00:00");
        assert_eq!(shown("2027-01-05T13:00+02:00").unwrap(), "2027-01-05T11:00:00 2027-01-05T11:00:00");
        assert_eq!(shown("2027-01-05 13:20").unwrap(), "2027-01-05T13:00:00 2027-01-05T14:00:00");
        for text in ["", "2027", "2027-13", "2027-02-30", "01/05/2027", "yesterday"] {
            assert_eq!(shown(text), None, "{text}");
        }
    }
}
