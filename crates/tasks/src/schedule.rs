//! Cron schedules. Each time in a schedule has its own run id, so several workers start that run only once.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use crate::{Error, Json, Name, RunOptions, Start, checked_name};

const MAX_INPUT_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub name: Name,
    pub run_options: RunOptions,
    input: Json,
    cron: String,
    zone: String,
    /// No run is started for this time or an earlier one.
    since: Time,
}

/// A schedule in a listing.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ScheduleView {
    /// Its name.
    pub name: Name,
    /// The task that it starts.
    pub task: Name,
    /// The input of each run.
    pub input: Json,
    /// Its cron expression.
    pub cron: String,
    /// The time zone in which the expression is read.
    pub zone: String,
    /// The id of the run that it started last.
    pub last_run: Option<Name>,
    /// When it next starts a run.
    pub next_at: Option<Time>,
}

fn time_of(zoned: &ZonedDateTime) -> Time {
    Time(zoned.timestamp().as_second() as f64)
}

impl Schedule {
    pub fn new(
        name: &str,
        run_options: RunOptions,
        input: Json,
        cron: &str,
        zone: &str,
        now: Time,
    ) -> Result<Schedule, Error> {
        run_options.check()?;
        if input.as_str().len() > MAX_INPUT_BYTES {
            return Err(Error::invalid("input", format!("must have at most {} KB of JSON", MAX_INPUT_BYTES >> 10)));
        }
        // Each run takes the task's settings from the code that runs it.
        let run_options = RunOptions { by_name: true, need: None, answer_within: None, ..run_options };
        let (name, cron) = (checked_name("name", name)?, cron.split_whitespace().collect::<Vec<_>>().join(" "));
        let schedule = Schedule { name, run_options, input, cron, zone: zone.trim().into(), since: now };
        schedule.zoned(now)?;
        schedule.parse_cron()?;
        schedule.next_after(now).ok_or_else(|| Error::invalid("cron", "matches no time in the future"))?;
        Ok(schedule)
    }

    /// Keeps the old schedule's start if the times are the same, so that a restart still makes up for a missed run.
    pub(crate) fn replacing(self, old: &Schedule) -> Schedule {
        let has_same_times = (&self.cron, &self.zone) == (&old.cron, &old.zone);
        Schedule { since: if has_same_times { old.since } else { self.since }, ..self }
    }

    fn parse_cron(&self) -> Result<Cron, Error> {
        // As in Vixie cron, a list of hours runs each once when the clocks change.
        let parser =
            CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).sloppy_ranges(true).year(Year::Disallowed);
        let invalid = |error: &dyn ToString| Error::invalid("cron", error.to_string());
        match self.cron.split(' ').count() {
            ..5 | 7.. if !self.cron.starts_with('@') => {
                Err(invalid(&"must have five fields, or six with seconds first"))
            }
            _ => parser.build().parse(&self.cron).map_err(|error| invalid(&error)),
        }
    }

    fn zoned(&self, time: Time) -> Result<ZonedDateTime, Error> {
        let unknown = || Error::invalid("zone", format!("{:?} is not a time zone, such as Europe/Paris", self.zone));
        let zone = TimeZone::get(&self.zone).ok().filter(|zone| !zone.is_unknown()).ok_or_else(unknown)?;
        Ok(Timestamp::from_second(time.0 as i64)
            .map_err(|error| Error::invalid("time", error))?
            .to_zoned_datetime(zone))
    }

    pub fn next_after(&self, time: Time) -> Option<Time> {
        let next = self.parse_cron().ok()?.find_next_occurrence(&self.zoned(time).ok()?, false);
        next.ok().as_ref().map(time_of)
    }

    fn run_id(&self, time: Time) -> Option<Name> {
        Some(format!("{}@{}", self.name, self.zoned(time).ok()?.strftime("%Y-%m-%dT%H:%M:%S%:z")).into())
    }

    /// The run to start now, and the time that it is for. Of several missed times, only the latest gets a run.
    pub fn due_run(&self, fired: Option<Time>, now: Time) -> Option<(Start, Time)> {
        let first = self.next_after(self.since.max(fired.unwrap_or_default())).filter(|first| *first <= now)?;
        let latest = self.parse_cron().ok()?.find_previous_occurrence(&self.zoned(now).ok()?, true);
        let time = latest.as_ref().map_or(first, time_of).max(first);
        Some((Start { id: self.run_id(time)?, run_options: self.run_options.clone(), input: self.input.clone() }, time))
    }

    pub fn view(self, fired: Option<Time>, now: Time) -> ScheduleView {
        let (last_run, next_at) = (fired.and_then(|fired| self.run_id(fired)), self.next_after(now));
        let Schedule { name, run_options, input, cron, zone, .. } = self;
        ScheduleView { name, task: run_options.task, input, cron, zone, last_run, next_at }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Time {
        Time(text.parse::<Timestamp>().unwrap().as_second() as f64)
    }

    fn schedule(cron: &str, zone: &str, since: &str) -> Result<Schedule, Error> {
        Schedule::new("n", RunOptions::by_name("task")?, Json::default(), cron, zone, at(since))
    }

    /// The ids of the runs that a worker starts if it checks every few minutes for three days.
    fn started(cron: &str, since: &str) -> Vec<String> {
        let (schedule, mut fired, mut ids) = (schedule(cron, "Europe/Paris", since).unwrap(), None, Vec::new());
        for now in (0..3 * 86_400).step_by(421).map(|seconds| at(since) + f64::from(seconds)) {
            if let Some((start, time)) = schedule.due_run(fired, now) {
                fired = Some(time);
                ids.push(start.id["n@2027-".len()..].to_owned());
            }
        }
        ids
    }

    #[test]
    fn a_daily_time_runs_once_on_the_days_when_the_clocks_change() {
        let spring = ["03-27T02:30:00+01:00", "03-28T03:00:00+02:00", "03-29T02:30:00+02:00"];
        assert_eq!(started("30 2 * * *", "2027-03-26T12:00:00Z"), spring);
        let autumn = ["10-30T02:30:00+02:00", "10-31T02:30:00+02:00", "11-01T02:30:00+01:00"];
        assert_eq!(started("30 2 * * *", "2027-10-29T12:00:00Z"), autumn);
        assert_eq!(started("30 2,14 * * *", "2027-10-29T12:00:00Z").len(), 6);
        assert_eq!(started("0 * * * *", "2027-10-29T12:30:00Z").len(), 72);
    }

    #[test]
    fn only_the_latest_missed_time_is_made_up_for_and_none_from_before_the_schedule() {
        let daily = schedule("0 9 * * *", "UTC", "2027-01-01T10:00:00Z").unwrap();
        assert!(daily.due_run(None, at("2027-01-02T08:59:59Z")).is_none());
        let now = at("2027-02-01T12:00:00Z");
        let declared_again = schedule(" 0  9 * * *", "UTC", "2027-02-01T12:00:00Z").unwrap().replacing(&daily);
        let (start, time) = declared_again.due_run(None, now).unwrap();
        assert_eq!(&*start.id, "n@2027-02-01T09:00:00+00:00");
        assert!(declared_again.due_run(Some(time), now).is_none());
        let moved = schedule("0 8 * * *", "UTC", "2027-02-01T12:00:00Z").unwrap().replacing(&daily);
        assert!(moved.due_run(None, now).is_none());
    }

    #[test]
    fn a_schedule_that_could_never_run_is_refused() {
        for (cron, zone, field) in
            [("0 9 * *", "UTC", "`cron`"), ("0 9 30 2 *", "UTC", "`cron`"), ("@daily", "Paris", "`zone`")]
        {
            let error = schedule(cron, zone, "2027-01-01T00:00:00Z").unwrap_err().to_string();
            assert!(error.starts_with(field), "{error}");
        }
    }
}
