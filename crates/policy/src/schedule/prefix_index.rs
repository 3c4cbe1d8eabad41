//! Remembers which prefixes are in which prompt cache.

use hashlink::LruCache;

use super::{Prefix, Prompt};
use crate::{Time, Usage};

const MAX_PREFIXES: usize = 100_000;
/// Seconds for which providers keep a cached prefix that is not used.
pub const PROMPT_CACHE_TTL_SECS: f64 = 300.0;
/// The same, for a prefix that was written at the price of a longer lifetime.
const LONG_TTL_SECS: f64 = 3600.0;

/// Identifies one tenant's share of one prompt cache. Prefixes match only within a scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheScope(pub u64);

impl CacheScope {
    pub(super) fn key(self, prefix: &Prefix) -> u64 {
        self.0 ^ prefix.hash
    }
}

struct Entry {
    last_used: Time,
    ttl: f64,
    /// The conversation that used it last, and whether a turn of that conversation ended with it.
    conversation: u64,
    ends_turn: bool,
    /// More than one conversation has used it.
    is_shared: bool,
}

/// The longest prefix of a prompt that is believed to be cached.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WarmPrefix {
    /// Estimated tokens. Zero if no prefix is warm.
    pub tokens: f64,
    /// The conversation that the prompt continues.
    pub conversation: Option<u64>,
    /// How many of the tokens other conversations start with too.
    pub shared: f64,
}

pub(super) struct PrefixIndex(LruCache<u64, Entry, foldhash::fast::RandomState>);

impl Default for PrefixIndex {
    fn default() -> PrefixIndex {
        PrefixIndex(LruCache::with_hasher(MAX_PREFIXES, Default::default()))
    }
}

impl PrefixIndex {
    pub fn longest_warm(&self, scope: CacheScope, prompt: &Prompt, now: Time) -> WarmPrefix {
        let mut warm = prompt.prefixes.iter().rev().filter_map(|prefix| {
            Some((prefix, self.0.peek(&scope.key(prefix)).filter(|entry| now - entry.last_used < entry.ttl)?))
        });
        let Some((prefix, entry)) = warm.next() else { return WarmPrefix::default() };
        let conversation = (entry.ends_turn && prefix.is_followed_by_turn()).then_some(entry.conversation);
        let shared = match conversation {
            Some(_) if !entry.is_shared => {
                warm.find(|(_, entry)| entry.is_shared).map_or(0.0, |(prefix, _)| prefix.tokens)
            }
            _ => prefix.tokens,
        };
        WarmPrefix { tokens: prefix.tokens, conversation, shared }
    }

    /// Records that the provider has processed a prompt of `conversation` that was `sent` to it. Returns how
    /// many of its tokens other conversations start with too.
    pub fn record(
        &mut self,
        scope: CacheScope,
        prompt: &Prompt,
        conversation: u64,
        usage: Option<&Usage>,
        sent: Time,
    ) -> f64 {
        // Long-lived writes come first in a prompt. The margin allows for error in the estimates.
        let long_lived_tokens = usage.filter(|usage| usage.long_cache_write > 0).map_or(0.0, |usage| {
            1.1 * prompt.tokens * (usage.cache_read as f64 + usage.long_cache_write as f64) / usage.input.max(1) as f64
        });
        let mut shared = 0.0;
        for prefix in prompt.prefixes.iter().filter(|prefix| prefix.is_written) {
            let ttl = if prefix.tokens <= long_lived_tokens { LONG_TTL_SECS } else { PROMPT_CACHE_TTL_SECS };
            let new =
                Entry { last_used: sent, ttl, conversation, ends_turn: prefix.ends_turn(prompt), is_shared: false };
            match self.0.get_mut(&scope.key(prefix)) {
                Some(old) if sent - old.last_used < old.ttl => {
                    let is_same = old.conversation == conversation;
                    *old = Entry {
                        last_used: sent.max(old.last_used),
                        ttl: ttl.max(old.ttl),
                        ends_turn: new.ends_turn || (is_same && old.ends_turn),
                        is_shared: old.is_shared || !is_same,
                        ..new
                    };
                    shared = if old.is_shared { prefix.tokens } else { shared };
                }
                _ => drop(self.0.insert(scope.key(prefix), new)),
            }
        }
        shared
    }
}
