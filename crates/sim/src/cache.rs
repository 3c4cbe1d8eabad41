//! The simulated provider's prompt cache.

use std::time::Duration;

use hashlink::LinkedHashMap;
use tokio::time::Instant;

use crate::api::SimRequest;
use crate::prompt::Prefix;
use crate::{Api, PromptCache, Spec};

const HOSTED_MIN_TOKENS: u64 = 1024;
const HOSTED_LIFETIME: Duration = Duration::from_secs(300);

/// How many of a call's input tokens are read from the cache, and how many are written to it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CacheUse {
    pub read: u64,
    pub written: u64,
}

struct Entry {
    block_tokens: u64,
    used_at: Instant,
}

#[derive(Default)]
pub(crate) struct Cache {
    /// By the prefix's hash, least recently used first.
    entries: LinkedHashMap<u64, Entry>,
    tokens: u64,
}

/// The prefixes that a call stores, longest first, so that a prompt's end is evicted before its start.
fn storable<'a>(spec: &Spec, request: &'a SimRequest) -> impl Iterator<Item = &'a Prefix> + use<'a> {
    let is_hosted = spec.prompt_cache == PromptCache::Hosted;
    let needs_mark = request.api == Api::Messages;
    let prefixes = request.prompt.prefixes.iter().rev();
    prefixes.filter(move |prefix| !is_hosted || (prefix.tokens >= HOSTED_MIN_TOKENS && (prefix.marked || !needs_mark)))
}

impl Cache {
    /// What the call would read and write if it started now.
    pub fn look_up(&mut self, spec: &Spec, request: &SimRequest) -> CacheUse {
        self.evict(spec);
        let end = storable(spec, request).next().map_or(0, |longest| longest.tokens);
        let mut prefixes = request.prompt.prefixes.iter().rev();
        let hit = prefixes.find(|prefix| prefix.tokens <= end && self.entries.contains_key(&prefix.hash));
        let read = hit.map_or(0, |prefix| prefix.tokens);
        CacheUse { read, written: end - read }
    }

    /// Counts what the call reads as used now.
    pub fn renew(&mut self, request: &SimRequest, read: u64) {
        let used_at = Instant::now();
        for prefix in request.prompt.prefixes.iter().rev().filter(|prefix| prefix.tokens <= read) {
            if let Some(entry) = self.entries.to_back(&prefix.hash) {
                entry.used_at = used_at;
            }
        }
    }

    pub fn write(&mut self, spec: &Spec, request: &SimRequest) {
        let used_at = Instant::now();
        for &Prefix { hash, block_tokens, .. } in storable(spec, request) {
            let replaced = self.entries.insert(hash, Entry { block_tokens, used_at });
            self.tokens = self.tokens + block_tokens - replaced.map_or(0, |entry| entry.block_tokens);
        }
        self.evict(spec);
    }

    fn evict(&mut self, spec: &Spec) {
        while let Some((_, oldest)) = self.entries.front() {
            let must_go = match spec.prompt_cache {
                PromptCache::Off => true,
                PromptCache::Hosted => oldest.used_at.elapsed() >= HOSTED_LIFETIME,
                PromptCache::Server => spec.cache_tokens.is_some_and(|capacity| self.tokens > capacity),
            };
            if !must_go {
                return;
            }
            self.tokens -= oldest.block_tokens;
            self.entries.pop_front();
        }
    }
}
