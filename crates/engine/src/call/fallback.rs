//! Fallback along a route: each target in turn, then the cache, then an error that lists what was tried.
//!
//! On the first pass the call waits only briefly at each target. If none has answered, it goes back to the one that
//! will be available soonest, since a busy primary is better than no answer.

use std::pin::Pin;

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use tidegate_policy::{Class, Time};
use tidegate_wire::{ResponseTranslator, classify, translated_answers};

use super::admission::TargetLimits;
use super::conversation::Conversation;
use super::ranking::is_bound;
use super::reporter::CallReporter;
use super::retry::{TargetError, TargetResponse};
use super::stall::Fallbacks;
use super::upstream_request::UpstreamRequest;
use super::{Call, CallOutcome, invalid, list_header};
use crate::cache::CacheKey;
use crate::caller::CodingAgent;
use crate::config::{Route, RouteTarget};
use crate::hash::short_hash;
use crate::reply::{DROPPED, SHOULD_RETRY, TRIED};
use crate::route::label;
use crate::{Event, Observer, Payload, Refusal, Reply};

const MAX_QUOTED_BYTES: usize = 300;

pub(super) struct VisitedTarget<'a> {
    entry: &'a RouteTarget,
    pub label: String,
    /// `None` if the call cannot be sent to this target again.
    upstream: Option<UpstreamRequest<'a>>,
    pub error: Box<TargetError>,
}

/// One call's plan for a route. `ranked` holds the route's targets in the order in which to try them.
pub(super) struct RoutePlan<'s, 'a> {
    pub name: &'s str,
    pub route: &'a Route,
    pub head: &'s Parts,
    pub ranked: Vec<&'a RouteTarget>,
    pub conversation: Conversation,
    cache_key: Option<CacheKey>,
}

impl RoutePlan<'_, '_> {
    pub fn is_bound(&self) -> bool {
        is_bound(self.route, self.conversation.binding())
    }
}

impl<'a> VisitedTarget<'a> {
    /// A target that the call will not revisit.
    pub fn new(entry: &'a RouteTarget, label: String, error: Box<TargetError>) -> VisitedTarget<'a> {
        VisitedTarget { entry, label, upstream: None, error }
    }

    /// Seconds until the target may be available, or `None` if it is not worth waiting for.
    fn ready_in(&self) -> Option<f64> {
        (self.error.worth_waiting && self.upstream.is_some()).then_some(self.error.retry_in.unwrap_or(0.0))
    }

    /// The target's own words, if it rejected the request.
    fn rejection_text(&self) -> Option<String> {
        let error =
            classify(StatusCode::BAD_REQUEST, &HeaderMap::new(), self.error.rejection.as_ref()?, Time::default());
        Some(format!(
            ". {} said: {}",
            self.label,
            &error.message[..error.message.floor_char_boundary(MAX_QUOTED_BYTES)]
        ))
    }

    fn is_transient(&self) -> bool {
        self.error.class.is_retryable() || matches!(self.error.class, Class::Deadline | Class::CircuitOpen)
    }

    fn is_busy(&self) -> bool {
        matches!(self.error.class, Class::Deadline | Class::Throttled)
    }
}

impl<'a> Call<'a> {
    pub(super) fn label(&self, entry: &RouteTarget) -> String {
        label(&self.engine.settings.providers[entry.provider].id(), &entry.model).to_string()
    }

    /// Why the route's `entry` should be skipped, given the `earlier` targets, of which `first` was tried first.
    pub(super) fn skip_reason(
        &self,
        entry: &RouteTarget,
        first: Option<&RouteTarget>,
        earlier: &[VisitedTarget],
    ) -> Option<Refusal> {
        let settings = &self.engine.settings;
        let model = |entry: &'_ RouteTarget| {
            let provider = &settings.providers[entry.provider];
            provider
                .claude_model(&entry.model)
                .or(provider.model_of(&entry.model).rsplit('/').next())
                .map(str::to_owned)
        };
        let context_window =
            |entry: &RouteTarget| settings.price_of(&settings.providers[entry.provider], &entry.model).max_input;
        if self.api.embeds() && first.is_some_and(|first| model(first) != model(entry)) {
            return Some(invalid("another model's embeddings would not match"));
        }
        let is_no_larger_than = |other: &VisitedTarget| {
            model(other.entry) == model(entry)
                || context_window(entry).zip(context_window(other.entry)).is_some_and(|(this, that)| this <= that)
        };
        let overflowed =
            earlier.iter().any(|other| other.error.class == Class::ContextLength && is_no_larger_than(other));
        let likely_too_long = first.is_some()
            && context_window(entry).is_some_and(|window| 0.8 * self.scan.demand.input.total() > window as f64);
        (overflowed || likely_too_long).then(|| Refusal::new(Class::ContextLength, "its context window is too small"))
    }

    pub(super) async fn run_route(
        &mut self,
        route: &'a Route,
        head: &Parts,
        reporter: &mut CallReporter,
    ) -> CallOutcome<'a> {
        let name = &*route.name;
        if let Some(id) = translated_answers::continued_by(&self.scan).map(str::to_owned) {
            Box::pin(self.restore_history(id)).await;
        }
        let conversation = self.conversation(route).await;
        let ranked = self.rank_targets(head, route, &conversation);
        let cache_key = route.cache.filter(|_| self.scan.replayable && self.api.can_be_translated()).map(|mode| {
            let scope = short_hash([&self.caller.tenant.to_le_bytes(), name.as_bytes(), head.uri.path().as_bytes()]);
            CacheKey { mode, api: self.api, streamed: self.scan.demand.streamed, scope, body: self.body.clone() }
        });
        reporter.cache = cache_key.clone().map(|cache_key| (self.engine.shared.cache.writer.clone(), cache_key));
        let allowance = &mut self.retries.allowance;
        allowance.grant_attempts((ranked.len() as u32).saturating_sub(allowance.attempts_left()));
        let plan = RoutePlan { name, route, head, ranked, conversation, cache_key };
        self.try_targets(&plan, 0, Vec::new(), reporter).await
    }

    /// Boxed because of recursion: `try_targets` can hedge, and a hedge calls `try_targets`.
    pub(super) fn try_targets_boxed<'s>(
        &'s mut self,
        plan: &'s RoutePlan<'s, 'a>,
        from: usize,
        visited: Vec<VisitedTarget<'a>>,
        reporter: &'s mut CallReporter,
    ) -> Pin<Box<dyn Future<Output = CallOutcome<'a>> + Send + 's>> {
        Box::pin(self.try_targets(plan, from, visited, reporter))
    }

    async fn try_targets(
        &mut self,
        plan: &RoutePlan<'_, 'a>,
        from: usize,
        mut visited: Vec<VisitedTarget<'a>>,
        reporter: &mut CallReporter,
    ) -> CallOutcome<'a> {
        let RoutePlan { name, route, ref ranked, ref cache_key, .. } = *plan;
        let fallback_after = (ranked.len() > 1 || cache_key.is_some()).then_some(route.fallback_after.as_secs_f64());
        for (index, &entry) in ranked.iter().enumerate().skip(from) {
            let built = match self.skip_reason(entry, visited.first().map(|visit| visit.entry), &visited) {
                Some(refusal) => Err(refusal),
                None => self.route_request(plan, entry).await,
            };
            let fallbacks = Fallbacks { plan, next: index + 1 };
            let stop_waiting_at = fallback_after.map(|wait| self.retries.allowance.waited + wait);
            let reserved_attempts = (ranked.len() - fallbacks.next) as u32;
            let limits = TargetLimits { stop_waiting_at, reserved_attempts, is_revisit: false };
            self.tried = tried_header(&visited);
            let (upstream, error) = match built {
                Err(refusal) => (None, self.refused(&refusal)),
                Ok(UpstreamRequest { is_prewarm: true, translator: Some(translator), .. }) => {
                    return self.prewarm_reply(&translator);
                }
                Ok(mut upstream) => {
                    match self.try_route_target(plan, (entry, &mut upstream), limits, Some(fallbacks), reporter).await {
                        Ok(answered) => return self.accept_answer(upstream, entry, answered, plan).await,
                        Err(error) if !error.can_fall_back => return CallOutcome::Failed(error),
                        Err(error) => (fallback_after.map(|_| upstream), error),
                    }
                }
            };
            let (label, class) = (self.label(entry), error.class);
            reporter.observers.observe(&Event::PassedOver { route: name, target: &label, class, why: &error.why });
            self.order.ahead = false;
            visited.push(VisitedTarget { entry, label, upstream, error });
        }
        match self.revisit_targets(plan, &mut visited, reporter).await {
            Some(outcome) => outcome,
            None => CallOutcome::Failed(self.route_error(name, visited)),
        }
    }

    /// Retries the targets that may still answer, soonest first. Looks in the cache at most once, and not while the
    /// next target is merely busy.
    async fn revisit_targets(
        &mut self,
        plan: &RoutePlan<'_, 'a>,
        visited: &mut [VisitedTarget<'a>],
        reporter: &mut CallReporter,
    ) -> Option<CallOutcome<'a>> {
        // These agents shorten their prompt after an overflow, and so can go on without waiting for an outage to end.
        let compacts = matches!(self.caller.coding_agent, Some(CodingAgent::ClaudeCode | CodingAgent::Codex));
        let has_overflowed = visited.iter().any(|visit| visit.error.class == Class::ContextLength);
        if compacts && has_overflowed && !visited.iter().any(VisitedTarget::is_busy) {
            return None;
        }
        self.order.returning = true;
        let mut cache_key = plan.cache_key.as_ref();
        loop {
            let allowance = self.retries.allowance;
            let candidates = visited.iter().enumerate().filter_map(|(index, visit)| Some((index, visit.ready_in()?)));
            let next = candidates.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| {
                (allowance.attempts_left() > 0 || self.caller.profile.outlasts_outages()) && allowance.wait_left() > 0.0
            });
            let any_unavailable =
                visited.iter().any(|visit| visit.is_transient() || visit.error.class == Class::QuotaExhausted);
            if let Some(cache_key) =
                cache_key.take_if(|_| any_unavailable && !next.is_some_and(|(index, _)| visited[index].is_busy()))
                && let Some(mut reply) = self.engine.look_up_cache(cache_key, &self.caller, &reporter.tracker).await
            {
                reply.headers_mut().extend(tried_header(&*visited).map(|value| (TRIED, value)));
                return Some(CallOutcome::Cached(reply));
            }
            let (index, ready_in) = next?;
            let mut upstream = visited[index].upstream.take()?;
            let backs_off = visited[index].error.class.is_retryable();
            self.tried = tried_header(visited.iter().filter(|visit| visit.label != visited[index].label));
            if backs_off && !self.retries.wait(self.engine, ready_in, self.body.len()).await {
                continue;
            }
            let limits = TargetLimits { is_revisit: true, ..TargetLimits::default() };
            let entry = visited[index].entry;
            let error = match self.try_route_target(plan, (entry, &mut upstream), limits, None, reporter).await {
                Ok(answered) => return Some(self.accept_answer(upstream, entry, answered, plan).await),
                Err(error) if !error.can_fall_back => return Some(CallOutcome::Failed(error)),
                Err(error) => error,
            };
            let waited = self.retries.allowance.waited - allowance.waited;
            for visit in visited.iter_mut() {
                visit.error.retry_in = visit.error.retry_in.map(|wait| (wait - waited).max(0.0));
            }
            // Keep the target for another visit if it had an outage, or if the call waited at its open breaker.
            let is_down = error.class.is_outage() || (error.class == Class::CircuitOpen && waited > 0.0);
            visited[index].upstream = is_down.then_some(upstream);
            visited[index].error = error;
        }
    }

    async fn accept_answer(
        &self,
        upstream: UpstreamRequest<'a>,
        entry: &RouteTarget,
        mut answered: TargetResponse,
        plan: &RoutePlan<'_, 'a>,
    ) -> CallOutcome<'a> {
        self.record_turn(&plan.conversation, plan.route, entry, &upstream, &mut answered).await;
        CallOutcome::Answered(Box::new((upstream, answered)))
    }

    fn prewarm_reply(&self, translator: &ResponseTranslator) -> CallOutcome<'a> {
        let streamed = self.scan.demand.streamed;
        let mut reply = Reply::new(Payload::Whole(translator.empty_reply(streamed, self.engine.limiter.now())));
        let content_type = if streamed { "text/event-stream" } else { "application/json" };
        reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        reply.headers_mut().insert(DROPPED, HeaderValue::from_static("prewarm"));
        CallOutcome::Local(reply)
    }

    /// The error for a route on which no target answered.
    fn route_error(&self, name: &str, mut visited: Vec<VisitedTarget>) -> Box<TargetError> {
        let summary =
            visited.iter().map(|visit| format!("{}: {}", visit.label, visit.error.why)).collect::<Vec<_>>().join("; ");
        let retry_in = visited.iter().filter_map(|visit| visit.error.retry_in).reduce(f64::min);
        let header = tried_header(&visited);
        let rejections: String = visited.iter().filter_map(VisitedTarget::rejection_text).collect();
        // Prefer a transient failure as the main error, since it tells the caller when to retry.
        let (count, primary) = (visited.len(), visited.iter().position(VisitedTarget::is_transient).unwrap_or(0));
        let busy = visited[primary].is_busy();
        let mut error = visited.swap_remove(primary).error;
        let is_request_error =
            matches!(error.class, Class::InvalidRequest | Class::ContextLength | Class::TooLarge | Class::Budget);
        if !is_request_error && !busy {
            self.engine.observer.observe(&Event::ChainExhausted { route: name, summary: &summary });
        }
        // An error about the request itself is passed on unchanged, because clients match on the provider's message.
        if count > 1 && !is_request_error {
            let refusal = Refusal::new(error.class, format!("no target of route `{name}` could answer. {summary}"))
                .with_status(error.reply.status());
            let is_final = error.reply.headers().contains_key(SHOULD_RETRY);
            let cooldown = error.class.is_retryable().then_some(self.engine.settings.breaker.cooldown);
            let refusal = match retry_in.or(cooldown) {
                Some(wait) if is_final => refusal.not_before(wait),
                Some(wait) => refusal.retry_after(wait),
                None => refusal,
            };
            error = self.refused(&refusal);
            // A provider's message can quote the prompt, so only the caller gets it, and not the logs.
            let detailed = Refusal { message: refusal.message + &rejections, ..refusal };
            *error.reply.body_mut() = detailed.reply(self.api.dialect()).into_body();
        }
        error.reply.headers_mut().extend(header.map(|value| (TRIED, value)));
        error
    }
}

/// The header value that lists each skipped target with its failure class.
fn tried_header<'s, 'a: 's>(visited: impl IntoIterator<Item = &'s VisitedTarget<'a>>) -> Option<HeaderValue> {
    let entries: Vec<_> =
        visited.into_iter().map(|visit| format!("{}={}", visit.label, visit.error.class.name())).collect();
    list_header(&entries)
}
