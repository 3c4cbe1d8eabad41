//! Learns how many tokens a server's prefix cache holds.
//!
//! The cache is taken to evict what was used longest ago. So a conversation is still there if the tokens of those used
//! since (its *reuse distance*) fit, and each hit or miss is a bound on the capacity.

use std::ops::Range;

use crate::Usage;

/// The running conversations may fill this share of the longest distance that hit.
const SAFETY_SHARE: f64 = 0.985;
/// The capacity is uncertain while the shortest distance that missed is this many times the longest that hit.
const MIN_GAP: f64 = 1.15;
/// Each hit raises the distance that missed by this factor, so that it is tried again in time.
const GROWTH_PER_HIT: f64 = 1.0003;
/// If the server reports no hits, calls count as misses while they take this many times as long as a lone miss.
const SLOW_FACTOR: f64 = 2.2;
/// The number of calls over which that is averaged.
const SLOWNESS_CALLS: f64 = 6.0;

/// What a call that continues a conversation would show about the capacity.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reuse {
    pub distance: f64,
    /// Reading this share of the input counts as a hit.
    pub hit_share: f64,
    /// The conversation was one of the running ones.
    pub had_place: bool,
}

impl Reuse {
    pub fn is_hit(&self, usage: &Usage) -> bool {
        usage.cache_read as f64 >= self.hit_share * usage.input as f64
    }
}

#[derive(Clone, Copy, Default)]
struct Bounds {
    longest_hit: Option<f64>,
    shortest_miss: Option<f64>,
}

impl Bounds {
    fn record(&mut self, distance: f64, is_hit: bool) {
        let hit = self.longest_hit.unwrap_or(0.0);
        if is_hit {
            self.longest_hit = Some(hit.max(distance));
            self.shortest_miss = self.shortest_miss.map(|miss| (miss * GROWTH_PER_HIT).max(distance));
        } else {
            // A miss where there have been hits may have another cause, so it lowers the estimate only by a step.
            let miss = self.shortest_miss.unwrap_or(f64::MAX).min(distance.max(0.97 * hit));
            (self.longest_hit, self.shortest_miss) = (self.longest_hit.map(|hit| hit.min(miss)), Some(miss));
        }
    }
}

#[derive(Default)]
pub(super) struct CacheCapacity {
    reported: Bounds,
    /// From latency, for a server whose usage does not show its cache.
    inferred: Bounds,
    /// Calls that had no reported hit, although few conversations were running.
    unreported: usize,
    hides_hits: bool,
    /// Some usage has shown a read, if only of a few tokens. So the server has a cache, and its misses are real.
    pub reports_reads: bool,
    /// How long such calls take, over the time of a lone miss.
    slowness: f64,
}

impl CacheCapacity {
    /// `was_ordered` is whether the running conversations were being kept few. `slowness` is the call's delay over that
    /// of a lone miss, and `min_busy` is how many misses keep the server busy.
    pub fn record(&mut self, reuse: Reuse, usage: &Usage, was_ordered: bool, slowness: f64, min_busy: usize) {
        self.reported.record(reuse.distance, reuse.is_hit(usage));
        if was_ordered && reuse.had_place {
            self.unreported += 1;
            self.hides_hits = self.unreported > 2 * min_busy && !self.reports_reads;
            self.slowness += (slowness.min(2.0 * SLOW_FACTOR) - self.slowness) / SLOWNESS_CALLS;
            // A hit needs both signs, so that the first slow calls do not count as hits.
            match (slowness < SLOW_FACTOR, self.slowness < SLOW_FACTOR) {
                (true, true) => self.inferred.record(reuse.distance, true),
                (false, false) => self.inferred.record(reuse.distance, false),
                _ => {}
            }
        }
    }

    /// Lets the capacity be found again, in case it has grown.
    pub fn forget_misses(&mut self) {
        (self.reported.shortest_miss, self.inferred.shortest_miss) = (None, None);
    }

    fn bounds(&self) -> Bounds {
        if self.hides_hits && self.reported.longest_hit.is_none() { self.inferred } else { self.reported }
    }

    /// Whether any call has continued a conversation without a reported hit.
    pub fn has_missed(&self) -> bool {
        self.reported.shortest_miss.is_some()
    }

    /// The longest reuse distance that is known to hit.
    pub fn longest_hit(&self) -> Option<f64> {
        self.bounds().longest_hit
    }

    /// The tokens that the running conversations may fill. It is zero until the first hit.
    pub fn tokens(&self) -> f64 {
        match (self.reported.longest_hit, self.bounds()) {
            (Some(hit), _) => SAFETY_SHARE * hit,
            // Latency shows the misses of running conversations only, so their number grows until they miss.
            (None, Bounds { longest_hit: Some(_), shortest_miss }) => shortest_miss.map_or(f64::MAX, |miss| 0.9 * miss),
            (None, _) => 0.0,
        }
    }

    /// The reuse distances at which neither a hit nor a miss is expected, unless they are too few to matter.
    pub fn untried(&self) -> Option<Range<f64>> {
        let Bounds { longest_hit, shortest_miss } = self.reported;
        let untried = longest_hit.unwrap_or(0.0)..shortest_miss.unwrap_or(f64::MAX);
        (untried.end > MIN_GAP * untried.start && (longest_hit.is_some() || !self.hides_hits)).then_some(untried)
    }

    /// Whether the cache probably holds this many tokens, judged by how far back it has been seen to reach.
    pub fn probably_holds(&self, tokens: f64) -> bool {
        let Bounds { longest_hit, shortest_miss } = self.bounds();
        tokens <= shortest_miss.map_or(f64::MAX, |miss| 0.8 * miss).min(1.5 * longest_hit.unwrap_or(0.0))
    }
}
