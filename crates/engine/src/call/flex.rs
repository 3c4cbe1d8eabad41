//! A profile that asks for the flex tier first, and for the standard tier once flex has refused for long enough.

use tidegate_policy::{Class, FailureHistory, Tier};
use tidegate_wire::FlexField;

use super::Call;
use super::admission::TargetLimits;
use super::reporter::CallReporter;
use super::retry::{TargetError, TargetResponse};
use super::stall::Fallbacks;
use super::upstream_request::UpstreamRequest;
use crate::config::Kind;
use crate::{Event, Observer};

/// The share of a call's wait that flex may use. The rest is for the standard tier.
const MAX_WAIT_SHARE: f64 = 0.75;
const MIN_RETRY_SECS: f64 = 0.5;

type TargetResult = Result<TargetResponse, Box<TargetError>>;

impl UpstreamRequest<'_> {
    fn set_flex(&mut self, flex: Option<FlexField>) {
        let tier = if flex.is_some() { Tier::Flex } else { Tier::Standard };
        self.target.narrow_to(tier);
        (self.flex, self.scan.demand.tier) = (flex, tier);
        // What failed in one tier says nothing about the other.
        (self.failures, self.has_failed) = (FailureHistory::default(), false);
    }
}

impl<'a> Call<'a> {
    /// Like `try_target`, but tries the flex tier first if the profile asks for it.
    pub(super) async fn try_tiers(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        mut limits: TargetLimits,
        fallbacks: Option<Fallbacks<'_, 'a>>,
        reporter: &mut CallReporter,
    ) -> TargetResult {
        // A client that retries has already given flex its time, and may have timed out there.
        if let Some(patience) = self.caller.profile.flex_for.filter(|_| !self.caller.is_sdk_retry) {
            let waited = self.retries.allowance.waited;
            if let Some(result) = Box::pin(self.try_flex(upstream, patience.as_secs_f64(), reporter)).await {
                return result;
            }
            limits.stop_waiting_at = limits.stop_waiting_at.map(|at| at + self.retries.allowance.waited - waited);
        }
        self.try_target(upstream, limits, fallbacks, reporter).await
    }

    /// Returns `None` if the call should go on to the standard tier.
    async fn try_flex(
        &mut self,
        upstream: &mut UpstreamRequest<'_>,
        patience: f64,
        reporter: &mut CallReporter,
    ) -> Option<TargetResult> {
        let (engine, standard_circuit) = (self.engine, upstream.target.circuit);
        let may_have_flex = upstream.price.price.factors.flex < 1.0
            || matches!(
                upstream.target.provider.kind,
                Kind::Openai | Kind::Gemini | Kind::Vertex | Kind::OpenaiCompatible
            );
        if !may_have_flex || engine.quirks.lacks_flex(standard_circuit, engine.clock.now()) {
            return None;
        }
        upstream.set_flex(Some(FlexField::for_request(upstream.api, &upstream.body)?));
        // The patience is for the whole call, however many targets it tries.
        let patience = patience.min(MAX_WAIT_SHARE * self.retries.allowance.max_wait());
        let gives_up_at = engine.clock.now() + (patience - self.retries.allowance.waited);
        let error = loop {
            let allowance = self.retries.allowance;
            let stop_waiting_at = Some(allowance.waited + gives_up_at.since(engine.clock.now()));
            let result = self
                .try_target(upstream, TargetLimits { stop_waiting_at, ..TargetLimits::default() }, None, reporter)
                .await;
            // Flex is expected to refuse, so its attempts are not taken from the standard tier's.
            self.retries.allowance.grant_attempts(self.retries.allowance.attempts - allowance.attempts);
            let error = match result {
                Err(error) if error.can_fall_back || error.class == Class::InvalidRequest => error,
                result => return Some(result),
            };
            let is_busy =
                matches!(error.class, Class::Overloaded | Class::Throttled | Class::CircuitOpen | Class::Deadline);
            let left = gives_up_at.since(engine.clock.now());
            let delay = left.min(error.retry_in.unwrap_or(0.0).max(MIN_RETRY_SECS));
            let (observers, label) = (&reporter.observers, &upstream.target.label);
            if !is_busy
                || left <= 0.0
                || !self.retries.back_off(engine, observers, label, delay, upstream.body.len()).await
            {
                break error;
            }
        };
        let names_tier = |body: &bytes::Bytes| {
            [&b"tier"[..], b"Tier", b"flex", b"Flex"].iter().any(|word| memchr::memmem::find(body, word).is_some())
        };
        if error.rejection.as_ref().is_some_and(names_tier) {
            engine.quirks.note_lacks_flex(standard_circuit, engine.clock.now());
        }
        reporter
            .observers
            .observe(&Event::Held { why: "the flex tier did not take the call, so it tries the standard tier" });
        upstream.set_flex(None);
        self.order.ahead = false;
        None
    }
}
