//! Whom usage belongs to, and the limit on the number of names.

use serde::{Deserialize, Serialize};
use tidegate_policy::FastHashMap;

/// Stands for the names that were not kept.
pub const OTHER: &str = "(other)";

/// Once a month has this many combinations of names, a new agent is counted as [`OTHER`].
const MAX_SERIES: usize = 100_000;
/// A Tidegate key may always have this many, so that a flood of names under one key does not hide another's.
const MIN_SERIES_PER_KEY: usize = 1000;

/// A missing name is empty. The order of the fields is part of the stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Names<Text = String> {
    pub team: Text,
    /// The name of the Tidegate key.
    pub key: Text,
    pub agent: Text,
    /// As `provider/model`.
    pub model: Text,
}

/// Numbers the combinations of names (*series*), so that a block need not repeat the names.
#[derive(Default)]
pub(crate) struct Series {
    numbers: FastHashMap<Names, u32>,
    /// By Tidegate key: how many series have an agent's own name, and how many have [`OTHER`].
    counts: FastHashMap<String, [usize; 2]>,
}

impl Series {
    pub fn from_list(list: Vec<Names>) -> Series {
        let mut series = Series::default();
        list.into_iter().for_each(|names| _ = series.insert(names));
        series
    }

    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    /// The names, in the order of their numbers.
    pub fn to_list(&self) -> Vec<&Names> {
        let mut list: Vec<_> = self.numbers.iter().collect();
        list.sort_unstable_by_key(|(_, number)| **number);
        list.into_iter().map(|(names, _)| names).collect()
    }

    fn insert(&mut self, names: Names) -> u32 {
        self.counts.entry(names.key.clone()).or_default()[usize::from(names.agent == OTHER)] += 1;
        let next = self.len() as u32;
        *self.numbers.entry(names).or_insert(next)
    }

    /// Returns the number of the series that `names` is counted in. Past the limits, the agent's name is given up, and
    /// then the model's. Teams and keys are always kept, since callers do not choose those.
    pub fn number_of(&mut self, mut names: Names) -> u32 {
        loop {
            if let Some(number) = self.numbers.get(&names) {
                return *number;
            }
            let is_other_agent = names.agent == OTHER;
            let count = self.counts.get(&names.key).map_or(0, |counts| counts[usize::from(is_other_agent)]);
            if self.len() < MAX_SERIES || count < MIN_SERIES_PER_KEY || (is_other_agent && names.model == OTHER) {
                return self.insert(names);
            }
            *(if is_other_agent { &mut names.model } else { &mut names.agent }) = OTHER.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_is_bounded_and_leaves_other_keys_their_own() {
        let names = |key: &str, agent: &str, model: &str| Names {
            team: "t".into(),
            key: key.into(),
            agent: agent.into(),
            model: model.into(),
        };
        let mut series = Series::default();
        for number in 0..2 * MAX_SERIES {
            series.number_of(names("noisy", &number.to_string(), &number.to_string()));
        }
        assert_eq!(series.len(), MAX_SERIES + MIN_SERIES_PER_KEY + 1);
        let mut series = Series::from_list(series.to_list().into_iter().cloned().collect());
        let cases = [
            (names("noisy", "7", "7"), names("noisy", "7", "7")),
            (names("noisy", "new", "100001"), names("noisy", OTHER, "100001")),
            (names("noisy", "new", "new"), names("noisy", OTHER, OTHER)),
            (names("quiet", "new", "new"), names("quiet", "new", "new")),
        ];
        for (given, kept) in cases {
            let number = series.number_of(given);
            assert_eq!(*series.to_list()[number as usize], kept);
        }
    }
}
