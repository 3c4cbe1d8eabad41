//! Describes a call to the scheduler, and acts on its decisions.

use tidegate_policy::{Arrival, CacheScope, Settlement, Time};
use tidegate_wire::Api;

use super::Call;
use super::admission::TargetLimits;
use super::upstream_request::UpstreamRequest;
use crate::event::Observers;
use crate::hash::short_hash;
use crate::limiter::{Lease, Ticket};
use crate::route::Target;
use crate::{Event, Observer};

impl Call<'_> {
    pub(super) fn cache_scope(&self, target: &Target) -> CacheScope {
        let parts = [self.caller.tenant, target.circuit.0, target.account.credential];
        CacheScope(short_hash([parts.map(u64::to_le_bytes).as_flattened()]))
    }

    /// Waits until the scheduler lets the next attempt go, and notes how much of its input should be cached.
    pub(super) async fn schedule(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        limits: TargetLimits,
        observers: &Observers,
    ) -> Option<Ticket> {
        let (engine, allowance) = (self.engine, &self.retries.allowance);
        let UpstreamRequest { target, scan, price, .. } = &*upstream;
        let is_private = target.provider.base.is_private();
        let is_free = is_private && (price.is_unknown || price.price.is_free());
        let arrival = Arrival {
            call: self.id,
            circuit: target.circuit,
            provider: target.provider_index as u64,
            scope: if scan.prompt.is_some() { self.cache_scope(target) } else { CacheScope(0) },
            prompt: scan.prompt.clone(),
            priority: self.order.priority,
            max_wait: allowance.wait_left(),
            timeout: self.caller.timeout,
            is_streamed: scan.demand.streamed,
            fallback_after: limits.has_fallback().then(|| limits.wait_left(allowance)),
            has_automatic_cache: target.provider.kind.has_automatic_cache(),
            shows_start: scan.demand.streamed && upstream.api == Api::Messages,
            may_queue: (is_private || target.provider.kind.may_be_self_hosted()) && !scan.in_background,
            can_withdraw: is_free && scan.replayable && !upstream.was_withdrawn,
        };
        let arrived = engine.clock.now();
        let ticket = engine.limiter.schedule(arrival, target.pool, observers, upstream.body.len()).await;
        self.retries.allowance.waited += engine.clock.now() - arrived;
        upstream.scan.demand.cached_share = ticket.as_ref().map_or(0.0, |ticket| ticket.cached_share);
        ticket
    }

    /// Ends an attempt that was taken back from the server's queue. It is neither charged nor counted as a try.
    pub(super) fn withdraw(&mut self, upstream: &mut UpstreamRequest, lease: Lease, sent: Time, observers: &Observers) {
        lease.finish(None, Settlement::NotSent);
        upstream.was_withdrawn = true;
        self.retries.allowance.attempts -= 1;
        self.retries.allowance.waited += self.engine.clock.now() - sent;
        observers.observe(&Event::Withdrawn { target: &upstream.target.label });
    }
}
