//! Chooses among a route's equal targets by where a call's prefix is warm.

use super::WarmPrefix;

/// A shorter prefix does not decide where a call goes.
const MIN_PREFIX_TOKENS: f64 = 900.0;
/// A target with less than this share of a limit left may make a call wait.
const MIN_HEADROOM: f64 = 0.1;

/// One target's state, as far as it bears on a call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Candidate {
    pub warm: WarmPrefix,
    /// The calls that it has or is about to get, if it is a server that may queue.
    pub load: Option<usize>,
    /// The share of its tightest limit that is left.
    pub headroom: f64,
}

/// What a target's cache offers a call, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Warmth {
    /// It served the previous turn.
    Conversation,
    /// It has as much of the prompt as any other target, and is not much busier.
    Prefix,
    None,
}

impl Candidate {
    /// A score by which equal targets win in proportion to their weights. `random` is from 0 to 1. A target that is
    /// nearly full scores less than any that has room.
    pub fn weighted_score(&self, weight: f64, random: f64) -> f64 {
        if self.headroom < MIN_HEADROOM { self.headroom } else { 1.0 + random.powf(weight.recip()) }
    }

    /// `equals` are all the targets of the same rank, this one included.
    pub fn warmth<'a>(&self, equals: impl Iterator<Item = &'a Candidate> + Clone) -> Warmth {
        let is_warmest = equals.clone().all(|other| other.warm.tokens <= self.warm.tokens);
        // Otherwise a shared system prompt would draw every call to the first target that saw it.
        let is_busy = equals.clone().any(|other| {
            (self.headroom < MIN_HEADROOM && other.headroom > self.headroom)
                || self.load.is_some_and(|load| load > 2 * other.load.unwrap_or(0) + 1)
        });
        match self.warm {
            WarmPrefix { conversation: Some(_), .. } if is_warmest => Warmth::Conversation,
            WarmPrefix { tokens: MIN_PREFIX_TOKENS.., .. } if is_warmest && !is_busy => Warmth::Prefix,
            _ => Warmth::None,
        }
    }
}
