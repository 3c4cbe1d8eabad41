//! Aggregates the engine's events into the summary that `tidegate run` prints at exit.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use indicatif::HumanCount;
use tidegate_engine::Event;
use tidegate_monitor::PromptCacheUse;
use tidegate_policy::{Charge, Class, Limit, Period, Resource};

use crate::text::{counted, join_present, sanitize};

const MAX_LINES_PER_LIST: usize = 20;

#[derive(Default)]
pub struct RunSummary {
    answered: u64,
    /// Calls that the caller gave up on before they finished.
    abandoned: u64,
    failed_by_class: BTreeMap<Class, u64>,
    latest_errors: BTreeMap<Class, String>,
    retries: u64,
    throttles: u64,
    charged: Charge,
    estimated_usd: f64,
    longest_wait: f64,
    limits: BTreeMap<(String, Resource, Period), Limit>,
    /// Repeated requests with an idempotency key that got the stored result.
    replayed: u64,
    /// Calls that `--resume` answered. The engine never sees them.
    pub served_again: u64,
    alerts: Vec<String>,
}

impl RunSummary {
    pub fn add(&mut self, event: &Event) {
        match *event {
            Event::Sent { attempt, .. } => self.retries += u64::from(attempt > 1),
            Event::AttemptFailed { class, cause, .. } => {
                self.throttles += u64::from(class == Class::Throttled);
                self.latest_errors.insert(class, cause.to_owned());
            }
            Event::Refused { class, message, .. } => drop(self.latest_errors.insert(class, message.to_owned())),
            Event::Charged { charge, .. } => {
                self.charged = self.charged.plus(charge);
                self.estimated_usd += if charge.is_estimated() { charge.usd } else { 0.0 };
            }
            Event::Finished { failure, waited, .. } => {
                *failure.map_or(&mut self.answered, |class| self.failed_by_class.entry(class).or_default()) += 1;
                self.longest_wait = self.longest_wait.max(waited);
            }
            Event::Abandoned { .. } => self.abandoned += 1,
            Event::LimitLearned { target, limit } => {
                let key = (target.to_owned(), limit.resource, limit.period);
                if self.limits.len() < MAX_LINES_PER_LIST || self.limits.contains_key(&key) {
                    self.limits.insert(key, limit);
                }
            }
            Event::Replayed => self.replayed += 1,
            Event::Alert { text, .. } if self.alerts.len() < MAX_LINES_PER_LIST => self.alerts.push(sanitize(text)),
            _ => {}
        }
    }
}

impl Display for RunSummary {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let failed: u64 = self.failed_by_class.values().sum();
        let calls = self.answered + failed + self.abandoned + self.replayed + self.served_again;
        if calls == 0 {
            let hint = "a base URL set in the program's code bypasses the gateway";
            return writeln!(f, "tidegate: no model calls came through; {hint}");
        }
        write!(f, "tidegate: {}: {} answered, {failed} failed", counted(calls, "call"), self.answered)?;
        for (count, label) in
            [(self.served_again, "served again"), (self.replayed, "replayed"), (self.abandoned, "abandoned")]
        {
            if count > 0 {
                write!(f, ", {count} {label}")?;
            }
        }
        let RunSummary { retries, throttles, longest_wait, .. } = self;
        writeln!(f, "\n  retries {retries}, provider throttles {throttles}, longest wait {longest_wait:.1} s")?;
        let Charge { usage, usd, lacks_usage, lacks_price, .. } = self.charged;
        write!(f, "  tokens {} in, {} out; ${usd:.4}", HumanCount(usage.input), HumanCount(usage.output))?;
        if lacks_usage || lacks_price {
            let missing = [lacks_usage.then_some("a call's usage"), lacks_price.then_some("a model's price")];
            let missing = join_present(missing, " and ");
            write!(f, ", of which ${:.4} is estimated, for want of {missing}", self.estimated_usd)?;
        }
        writeln!(f)?;
        let prompt_cache = PromptCacheUse::of(&self.charged);
        if prompt_cache.is_notable() {
            writeln!(f, "  {prompt_cache}")?;
        }
        for ((target, ..), limit) in &self.limits {
            writeln!(f, "  {target}: {limit}")?;
        }
        for (class, count) in &self.failed_by_class {
            let cause = self.latest_errors.get(class).filter(|cause| !cause.is_empty());
            let detail = cause.map(|cause| format!(": {}", sanitize(cause))).unwrap_or_default();
            writeln!(f, "  {count} {}{detail}", class.name())?;
        }
        self.alerts.iter().try_for_each(|text| writeln!(f, "  alert: {text}"))
    }
}
