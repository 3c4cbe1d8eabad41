//! What is failing calls at present, grouped by the class of the error and the target.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidegate_policy::{Class, Time};

/// A group is forgotten once none of its calls has failed for this long.
const RECENT_SECS: f64 = 60.0;
/// Past this many groups, new ones are not told apart by their targets, which callers choose.
const MAX_GROUPS: usize = 200;

#[derive(Clone, Serialize, Deserialize)]
pub struct FailureGroup {
    pub class: Class,
    pub target: Option<Box<str>>,
    pub team: Option<Box<str>>,
    pub calls: u64,
    /// When the last call failed, and why.
    pub last_at: Time,
    pub reason: String,
    /// The requests were refused before they became calls, so the list of calls does not have them.
    pub is_unlisted: bool,
}

#[derive(Default)]
pub(crate) struct Failures(BTreeMap<(Class, Option<Box<str>>, Option<Box<str>>, bool), FailureGroup>);

impl Failures {
    pub fn add(&mut self, mut new: FailureGroup) {
        if self.0.len() >= MAX_GROUPS {
            self.0.retain(|_, group| new.last_at - group.last_at < RECENT_SECS);
        }
        let key = |group: &FailureGroup| (group.class, group.target.clone(), group.team.clone(), group.is_unlisted);
        if self.0.len() >= MAX_GROUPS && !self.0.contains_key(&key(&new)) {
            new.target = None;
        }
        if let Some(old) = self.0.remove(&key(&new)).filter(|old| new.last_at - old.last_at < RECENT_SECS) {
            let calls = old.calls + new.calls;
            new = FailureGroup { calls, ..if old.last_at > new.last_at { old } else { new } };
        }
        self.0.insert(key(&new), new);
    }

    pub fn recent(&self, now: Time) -> impl Iterator<Item = &FailureGroup> {
        self.0.values().filter(move |group| now - group.last_at < RECENT_SECS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(target: &str, at: f64) -> FailureGroup {
        let (target, last_at, reason) = (Some(target.into()), Time(at), format!("at {at}"));
        FailureGroup { class: Class::NotFound, target, team: None, calls: 1, last_at, reason, is_unlisted: false }
    }

    #[test]
    fn a_group_lasts_while_calls_keep_failing_and_a_flood_of_targets_is_summed() {
        let mut failures = Failures::default();
        let recent = |failures: &Failures, now| {
            failures.recent(Time(now)).map(|group| (group.calls, group.reason.clone())).collect::<Vec<_>>()
        };
        [0.0, 50.0, 100.0, 90.0].into_iter().for_each(|at| failures.add(failure("a", at)));
        assert_eq!(recent(&failures, 159.0), [(4, "at 100".into())]);
        assert_eq!(recent(&failures, 160.0), []);
        failures.add(failure("a", 200.0));
        assert_eq!(recent(&failures, 200.0), [(1, "at 200".into())]);

        (0..1000).for_each(|number| failures.add(failure(&number.to_string(), 300.0)));
        let groups = recent(&failures, 300.0);
        assert_eq!((groups.len(), groups.iter().map(|(calls, _)| calls).sum::<u64>()), (MAX_GROUPS + 1, 1000));
    }
}
