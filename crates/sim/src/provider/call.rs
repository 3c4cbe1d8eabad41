//! An admitted call's way through the provider: a slot, its prompt, its first token, then the rest of its reply.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::api::SimRequest;
use crate::cache::CacheUse;
use crate::{Fault, PromptCache, Provider, Spec};

/// The call counts as in flight, and keeps its slot, until this is dropped.
pub(crate) struct AdmittedCall {
    pub provider: Provider,
    /// The settings when the call arrived.
    pub spec: Spec,
    pub output_tokens: u64,
    /// The part of the latency that is still to come.
    pub latency: Duration,
    pub fault: Option<Fault>,
    pub cache_use: CacheUse,
    /// Closes when the client disconnects.
    pub client: oneshot::Sender<()>,
    pub slot_taken_at: Option<Instant>,
    pub is_finished: bool,
}

impl AdmittedCall {
    pub async fn reach_first_token(&mut self, request: &SimRequest) {
        self.provider.compute.take_slot().await;
        self.slot_taken_at = Some(Instant::now());
        self.process_prompt(request).await;
        let until_first_token = self.latency.mul_f64(self.spec.first_token).min(self.latency);
        if !until_first_token.is_zero() {
            self.latency -= until_first_token;
            self.generate(until_first_token).await;
        }
        if self.spec.prompt_cache == PromptCache::Hosted {
            self.provider.state.lock().cache.write(&self.spec, request);
        }
    }

    async fn process_prompt(&mut self, request: &SimRequest) {
        let _turn = self.provider.compute.prefill_queue.lock().await;
        let is_server = self.spec.prompt_cache == PromptCache::Server;
        {
            let state = &mut *self.provider.state.lock();
            if is_server {
                self.cache_use = state.cache.look_up(&self.spec, request);
            }
            state.stats.input_tokens += request.prompt.tokens;
            state.stats.cached_tokens += self.cache_use.read;
            state.stats.written_tokens += self.cache_use.written;
        }
        if let Some(tokens_per_sec) = self.spec.prefill {
            sleep(Duration::from_secs_f64((request.prompt.tokens - self.cache_use.read) as f64 / tokens_per_sec)).await;
        }
        if is_server {
            self.provider.state.lock().cache.write(&self.spec, request);
        }
    }

    pub async fn generate(&self, work: Duration) {
        self.provider.compute.generate(work, self.spec.slowdown).await;
    }

    /// The cache's part in the reply's usage. A server reports no writes, because they cost nothing.
    pub fn reported_cache_use(&self) -> Option<CacheUse> {
        match self.spec.prompt_cache {
            _ if self.spec.hide_cached_tokens => None,
            PromptCache::Off => None,
            PromptCache::Hosted => Some(self.cache_use),
            PromptCache::Server => Some(CacheUse { written: 0, ..self.cache_use }),
        }
    }

    pub fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Drop for AdmittedCall {
    fn drop(&mut self) {
        let stats = &mut self.provider.state.lock().stats;
        stats.in_flight -= 1;
        if !self.is_finished || self.client.is_closed() {
            stats.disconnected += 1;
        } else if self.fault.is_none() {
            stats.served += 1;
            stats.output_tokens += self.output_tokens;
        }
        if let Some(taken_at) = self.slot_taken_at {
            stats.busy_seconds += taken_at.elapsed().as_secs_f64();
            self.provider.compute.free_slot();
        }
    }
}
