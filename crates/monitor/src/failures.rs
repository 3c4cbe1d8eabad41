//! The calls that got no answer in the last minute, grouped by outcome and target.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidegate_policy::Time;

use crate::last_minute::{LastMinute, WINDOW_SECS};

/// Past this many groups, new ones are not told apart by their targets, which callers choose.
const MAX_GROUPS: usize = 200;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FailureKind {
    /// The class of the error, or `abandoned`.
    pub outcome: String,
    pub target: Option<Box<str>>,
    pub team: Option<Box<str>>,
    /// The requests were refused before they became calls, so the list of calls does not have them.
    pub is_unlisted: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FailureGroup {
    pub kind: FailureKind,
    pub calls: u64,
    /// When the last call failed, and why.
    pub last_at: Time,
    pub reason: String,
}

#[derive(Default)]
pub(crate) struct Failures(BTreeMap<FailureKind, (LastMinute<1>, Time, String)>);

impl Failures {
    pub fn add(&mut self, mut kind: FailureKind, reason: &str, now: Time) {
        if self.0.len() >= MAX_GROUPS && !self.0.contains_key(&kind) {
            self.0.retain(|_, (_, last_at, _)| now - *last_at < WINDOW_SECS);
            kind.target.take_if(|_| self.0.len() >= MAX_GROUPS);
        }
        let (calls, last_at, last_reason) = self.0.entry(kind).or_default();
        calls.add([1.0], now);
        (*last_at, *last_reason) = (now, reason.into());
    }

    pub fn recent(&self, now: Time) -> Vec<FailureGroup> {
        let group = |(kind, (calls, last_at, reason)): (&FailureKind, &(LastMinute<1>, Time, String))| FailureGroup {
            kind: kind.clone(),
            calls: calls.sums(now)[0],
            last_at: *last_at,
            reason: reason.clone(),
        };
        self.0.iter().map(group).filter(|group| group.calls > 0).collect()
    }
}

/// Merges the groups of several gateways and teams.
pub(crate) fn merge(mut groups: Vec<FailureGroup>) -> Vec<FailureGroup> {
    groups.iter_mut().for_each(|group| group.kind.team = None);
    groups.sort_by(|a, b| a.kind.cmp(&b.kind).then(b.last_at.cmp(&a.last_at)));
    groups.dedup_by(|older, kept| (older.kind == kept.kind).then(|| kept.calls += older.calls).is_some());
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_minute_is_counted_and_a_flood_of_targets_is_summed() {
        let mut failures = Failures::default();
        let fail = |failures: &mut Failures, target: &str, at: f64| {
            let kind =
                FailureKind { outcome: "auth".into(), target: Some(target.into()), team: None, is_unlisted: false };
            failures.add(kind, &format!("at {at}"), Time(at));
        };
        let recent = |failures: &Failures, now| {
            failures.recent(Time(now)).into_iter().map(|group| (group.calls, group.reason)).collect::<Vec<_>>()
        };
        [0.0, 50.0, 90.0, 100.0].into_iter().for_each(|at| fail(&mut failures, "a", at));
        assert_eq!(recent(&failures, 100.0), [(3, "at 100".into())]);
        assert_eq!(recent(&failures, 159.0), [(1, "at 100".into())]);
        assert_eq!(recent(&failures, 160.0), []);

        (0..1000).for_each(|number| fail(&mut failures, &number.to_string(), 300.0));
        let groups = recent(&failures, 300.0);
        assert_eq!((groups.len(), groups.iter().map(|(calls, _)| calls).sum::<u64>()), (MAX_GROUPS + 1, 1000));
    }
}
