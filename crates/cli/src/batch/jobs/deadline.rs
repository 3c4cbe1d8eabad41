//! Decides when to stop waiting for jobs, so that ordinary calls can finish by the deadline. It does no I/O.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tidegate_policy::{Limit, Period, Resource, Time};

/// OpenAI takes up to ten minutes to cancel a job.
const CANCEL_SECS: f64 = 600.0;
/// Allows for retries, and for others who use the same limits.
const MARGIN: f64 = 1.25;
const ASSUMED_CALL_SECS: f64 = 30.0;
/// The limits that are assumed if none is known. They are low, like those of a new account.
const ASSUMED_REQUESTS_PER_MINUTE: f64 = 500.0;
const ASSUMED_TOKENS_PER_MINUTE: f64 = 200_000.0;

/// The value of `--deadline`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum DeadlineText {
    After(f64),
    At(Time),
}

impl FromStr for DeadlineText {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<DeadlineText, Self::Err> {
        // A bare number could as well be meant as hours, and reading it as seconds would cost the full price.
        let has_unit = text.trim() == "0" || text.trim().ends_with(char::is_alphabetic);
        let time = text.parse::<jiff::Timestamp>().map(|time| Time(time.as_duration().as_secs_f64()));
        let duration = || tidegate_wire::seconds_in(text).filter(|_| has_unit).map(DeadlineText::After);
        (time.ok().map(DeadlineText::At).or_else(duration))
            .ok_or("expected a duration such as 6h, or a time with its zone such as 2027-01-15T09:00+01:00")
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Deadline {
    text: DeadlineText,
    set_at: Time,
    pub at: Time,
}

/// The unanswered requests for one destination.
pub struct Workload {
    pub requests: f64,
    pub input_tokens: f64,
    pub output_tokens: f64,
    pub limits: Vec<Limit>,
}

impl Workload {
    fn seconds(&self) -> f64 {
        let tokens = self.input_tokens + self.output_tokens;
        let seconds_under = |limit: &Limit| {
            let need = match limit.resource {
                Resource::Requests => self.requests,
                Resource::Tokens => tokens,
                Resource::InputTokens => self.input_tokens,
                Resource::OutputTokens => self.output_tokens,
            };
            // An hour's or a day's allowance can be used at once.
            let at_once = if limit.period == Period::Minute { 0.0 } else { limit.amount };
            (need - at_once).max(0.0) / limit.amount * limit.period.seconds()
        };
        let assumed = || 60.0 * (self.requests / ASSUMED_REQUESTS_PER_MINUTE).max(tokens / ASSUMED_TOKENS_PER_MINUTE);
        self.limits.iter().map(seconds_under).reduce(f64::max).unwrap_or_else(assumed)
    }
}

impl Deadline {
    /// A batch that is resumed with the same `--deadline` keeps the time that it had.
    pub fn new(text: DeadlineText, earlier: Option<Deadline>, now: Time) -> Deadline {
        let at = match text {
            DeadlineText::After(seconds) => now + seconds,
            DeadlineText::At(time) => time,
        };
        earlier.filter(|earlier| earlier.text == text).unwrap_or(Deadline { text, set_at: now, at })
    }

    /// When to cancel the jobs.
    pub fn cutoff(&self, workloads: &[Workload], concurrency: usize) -> Time {
        let requests: f64 = workloads.iter().map(|workload| workload.requests).sum();
        let in_turns = (requests / concurrency as f64).ceil() * ASSUMED_CALL_SECS;
        // One queue of calls serves all destinations, so a slow one holds up the others.
        let needed = CANCEL_SECS + MARGIN * workloads.iter().map(Workload::seconds).sum::<f64>().max(in_turns);
        let window = self.at.since(self.set_at);
        // The jobs get half of the time, unless known limits show that ordinary calls need more and can make it.
        let is_sure = needed < window && workloads.iter().all(|workload| !workload.limits.is_empty());
        self.at + -(if is_sure { needed } else { needed.min(window / 2.0) })
    }
}

#[cfg(test)]
mod tests {
    use tidegate_policy::Source;

    use super::*;

    fn minutes_left_at_cutoff(deadline: &str, requests: f64, per_minute: Option<f64>) -> f64 {
        let (resource, period, source) = (Resource::Requests, Period::Minute, Source::Configuration);
        let limits = per_minute.map(|amount| Limit { resource, period, amount, source }).into_iter().collect();
        let workload = Workload { requests, input_tokens: requests, output_tokens: requests, limits };
        let deadline = Deadline::new(deadline.parse().unwrap(), None, Time(0.0));
        (deadline.at - deadline.cutoff(&[workload], 500)) / 60.0
    }

    #[test]
    fn the_time_left_for_ordinary_calls_follows_their_number_and_limits() {
        assert_eq!(minutes_left_at_cutoff("24h", 60_000.0, None), 160.0);
        assert_eq!(minutes_left_at_cutoff("24h", 60_000.0, Some(100.0)), 760.0);
        assert_eq!(minutes_left_at_cutoff("24h", 60_000.0, Some(1e6)), 85.0);
        assert_eq!(minutes_left_at_cutoff("24h", 0.0, None), 10.0);
        assert_eq!(minutes_left_at_cutoff("3h", 60_000.0, None), 90.0);
        assert_eq!(minutes_left_at_cutoff("3h", 60_000.0, Some(100.0)), 90.0);
        assert_eq!(minutes_left_at_cutoff("0", 60_000.0, None), 0.0);
    }

    #[test]
    fn a_deadline_needs_a_unit_or_a_zone_and_survives_a_resume() {
        assert!(["6", "2027-01-15T09:00", "soon", "-1h"].iter().all(|text| text.parse::<DeadlineText>().is_err()));
        let at = |text: &str, earlier, now| Deadline::new(text.parse().unwrap(), earlier, Time(now));
        assert_eq!(at("1970-01-01T02:00+01:00", None, 5.0).at, Time(3600.0));
        let first = Some(at("1h", None, 0.0));
        assert_eq!((at("1h", first, 100.0).at, at("2h", first, 100.0).at), (Time(3600.0), Time(7300.0)));
    }
}
