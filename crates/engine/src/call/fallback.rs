//! A call's way along a route: each target in turn, then the cache, then a failure that says what was tried.
//!
//! On the first round no target may keep the call for long. If none has answered, the call goes back to whichever is
//! due soonest, since a busy primary is better than no answer.

use std::cmp::Ordering;
use std::pin::Pin;

use http::HeaderValue;
use http::request::Parts;
use tidegate_policy::{Affinity, Class, LimiterState};
use tidegate_wire::{Binding, History, tie_of};

use super::reporter::CallReporter;
use super::retry::{TargetError, TargetLimits, TargetResponse};
use super::stall::Fallbacks;
use super::upstream_request::UpstreamRequest;
use super::{Call, CallOutcome, invalid};
use crate::cache::CacheKey;
use crate::config::{Route, RouteTarget};
use crate::reply::{SHOULD_RETRY, TRIED};
use crate::route::short_hash;
use crate::{Event, Observer, Refusal};

/// Seconds for which providers keep a prompt cache that is not used.
const WARM_FOR: f64 = 300.0;

pub(super) struct VisitedTarget<'a> {
    step: &'a RouteTarget,
    pub label: String,
    /// Missing if the call cannot go there.
    upstream: Option<UpstreamRequest<'a>>,
    pub miss: Box<TargetError>,
}

/// A route's steps in the order in which one call tries them.
pub(super) struct RoutePlan<'s, 'a> {
    pub name: &'s str,
    pub route: &'a Route,
    pub head: &'s Parts,
    pub steps: Vec<&'a RouteTarget>,
    pub tie: Binding,
    /// The conversation's reasoning has been dropped before.
    stripped: bool,
    /// What later turns of the conversation are known by.
    key: Option<u64>,
    asked: Option<CacheKey>,
}

impl<'a> VisitedTarget<'a> {
    /// One that the call does not come back to.
    pub fn new(step: &'a RouteTarget, label: String, miss: Box<TargetError>) -> VisitedTarget<'a> {
        VisitedTarget { step, label, upstream: None, miss }
    }

    /// Seconds until it is worth waiting for, if it is.
    fn due(&self) -> Option<f64> {
        (self.miss.worth_waiting && self.upstream.is_some()).then_some(self.miss.come_back.unwrap_or(0.0))
    }

    fn may_pass(&self) -> bool {
        self.miss.class.is_retryable() || matches!(self.miss.class, Class::Deadline | Class::CircuitOpen)
    }

    fn is_busy(&self) -> bool {
        matches!(self.miss.class, Class::Deadline | Class::Throttled)
    }
}

fn step_id(label: &str) -> u64 {
    short_hash([label.as_bytes()])
}

impl<'a> Call<'a> {
    pub(super) fn label(&self, step: &RouteTarget) -> String {
        format!("{}/{}", self.engine.settings.providers[step.provider].name, step.model)
    }

    fn home_key(&self, digest: &[u8]) -> u64 {
        short_hash([[self.caller.tenant, self.caller.task_hash].map(u64::to_le_bytes).as_flattened(), digest])
    }

    /// What later turns of this conversation are known by, and where the last one was served.
    fn conversation(&self) -> (Option<u64>, Option<Affinity>) {
        let opening = History::of(self.api, &self.body, &self.scan, self.order.since).opening();
        let key = opening.map(|(digest, _)| self.home_key(&digest.to_le_bytes()));
        let previous = self.scan.previous_response.as_ref().map(|id| self.home_key(id.as_bytes()));
        let known_by = previous.or(key.filter(|_| opening.is_some_and(|(_, continues)| continues)));
        (key, known_by.and_then(|key| self.engine.fleet.limiter_state().home(key)))
    }

    /// The steps in the order in which to try them.
    fn plan(&self, head: &Parts, route: &'a Route, home: Option<Affinity>, tied: bool) -> Vec<&'a RouteTarget> {
        let now = self.engine.fleet.now();
        let rank = |step: &'a RouteTarget| {
            let home = home.filter(|home| home.target == step_id(&self.label(step)));
            let recent = home.filter(|home| now - home.at < WARM_FOR);
            // Among equals it always stays. It stays on a lesser target only for a cache that it has been seen to use.
            let tier =
                if (tied && home.is_some()) || recent.is_some_and(|home| home.cached) { None } else { Some(step.tier) };
            let mut target =
                (route.steps.len() > 1 && !tied).then(|| self.route_target(head, route, step).ok()).flatten();
            target.iter_mut().for_each(|(target, _)| target.narrow_to(self.scan.demand.tier));
            // With nothing to say which equal holds a tied call's state, it is the first.
            let (demoted, room) = target.map_or((false, 0.0), |(target, _)| {
                let room = |limiter_state: &mut LimiterState, now| {
                    (
                        limiter_state.is_demoted(target.circuit, now),
                        limiter_state.headroom(target.pool, target.account, now),
                    )
                };
                let (demoted, room) = self.engine.fleet.with_state(room);
                (demoted, room + 1e-9 * self.engine.random())
            });
            ((demoted, tier, recent.is_none(), -room), step)
        };
        let mut ranked: Vec<_> = route.steps.iter().map(rank).collect();
        ranked.sort_by(|a, b| a.0.partial_cmp(&b.0).unwrap_or(Ordering::Equal));
        ranked.into_iter().map(|(_, step)| step).collect()
    }

    /// Why `step` cannot do better than those before it, of which `first` was the first.
    pub(super) fn unfit(
        &self,
        step: &RouteTarget,
        first: Option<&RouteTarget>,
        earlier: &[VisitedTarget],
    ) -> Option<Refusal> {
        let settings = &self.engine.settings;
        let model = |step: &'_ RouteTarget| {
            settings.providers[step.provider].model_of(&step.model).rsplit('/').next().map(str::to_owned)
        };
        let window = |step: &RouteTarget| settings.price_of(&settings.providers[step.provider], &step.model).max_input;
        if self.api.embeds() && first.is_some_and(|first| model(first) != model(step)) {
            return Some(invalid("another model's embeddings would not match"));
        }
        let no_larger = |other: &VisitedTarget| {
            model(other.step) == model(step)
                || window(step).zip(window(other.step)).is_some_and(|(own, its)| own <= its)
        };
        let overflowed = earlier.iter().any(|other| other.miss.class == Class::ContextLength && no_larger(other));
        let too_long =
            first.is_some() && window(step).is_some_and(|window| 0.8 * self.scan.demand.input.total() > window as f64);
        (overflowed || too_long).then(|| Refusal::new(Class::ContextLength, "its context window is too small"))
    }

    pub(super) async fn follow(
        &mut self,
        name: &str,
        route: &'a Route,
        head: &Parts,
        record: &mut CallReporter,
    ) -> CallOutcome<'a> {
        let several = route.steps.len() > 1;
        let (key, home) = if several { self.conversation() } else { (None, None) };
        let tie = if several { tie_of(self.api, &self.body) } else { Binding::Free };
        // Once reasoning has been dropped, no target can read all of the history's, and none has a claim on it.
        let stripped = home.is_some_and(|home| home.stripped) && matches!(tie, Binding::Reasoning);
        let steps = self.plan(head, route, home, !matches!(tie, Binding::Free) && !stripped);
        let asked = route.cache.filter(|_| self.scan.replayable && self.api.can_be_translated()).map(|mode| {
            let scope = short_hash([&self.caller.tenant.to_le_bytes(), name.as_bytes(), head.uri.path().as_bytes()]);
            CacheKey { mode, api: self.api, streamed: self.scan.demand.streamed, scope, body: self.body.clone() }
        });
        record.cache = asked.clone().map(|asked| (self.engine.cache.keeper.clone(), asked));
        let allowance = &mut self.retries.allowance;
        allowance.grant_attempts((steps.len() as u32).saturating_sub(allowance.attempts_left()));
        self.walk(&RoutePlan { name, route, head, steps, tie, stripped, key, asked }, 0, Vec::new(), record).await
    }

    /// Boxed, because a walk can hedge and a hedge walks.
    pub(super) fn walk_boxed<'s>(
        &'s mut self,
        plan: &'s RoutePlan<'s, 'a>,
        from: usize,
        stops: Vec<VisitedTarget<'a>>,
        record: &'s mut CallReporter,
    ) -> Pin<Box<dyn Future<Output = CallOutcome<'a>> + Send + 's>> {
        Box::pin(self.walk(plan, from, stops, record))
    }

    async fn walk(
        &mut self,
        plan: &RoutePlan<'_, 'a>,
        from: usize,
        mut stops: Vec<VisitedTarget<'a>>,
        record: &mut CallReporter,
    ) -> CallOutcome<'a> {
        let RoutePlan { name, route, head, ref steps, tie, stripped, key, ref asked } = *plan;
        let brief = (steps.len() > 1 || asked.is_some()).then_some(route.fallback_after.as_secs_f64());
        for (index, &step) in steps.iter().enumerate().skip(from) {
            let built = match self.unfit(step, stops.first().map(|stop| stop.step), &stops) {
                Some(refusal) => Err(refusal),
                None => {
                    self.route_leg(head, route, step, if index == 0 && !stripped { &Binding::Free } else { &tie }).await
                }
            };
            let fallbacks = Fallbacks { plan, next: index + 1 };
            let stop_waiting_at = brief.map(|wait| self.retries.allowance.waited + wait);
            let share = TargetLimits {
                stop_waiting_at,
                kept_attempts: (steps.len() - fallbacks.next) as u32,
                ..TargetLimits::ALL
            };
            self.tried = tried(&stops);
            let (upstream, miss) = match built {
                Err(refusal) => (None, self.refused(&refusal)),
                Ok(mut upstream) => match self.pursue(&mut upstream, share, Some(&fallbacks), record).await {
                    Ok(answered) => return self.arrive(upstream, step, answered, key),
                    Err(miss) if !miss.movable => return CallOutcome::Missed(miss),
                    Err(miss) => (brief.map(|_| upstream), miss),
                },
            };
            let (label, class) = (self.label(step), miss.class);
            record.observers.observe(&Event::PassedOver { route: name, target: &label, class, why: &miss.why });
            self.order.ahead = false;
            stops.push(VisitedTarget { step, label, upstream, miss });
        }
        match self.go_back(&mut stops, asked.as_ref(), key, record).await {
            Some(ended) => ended,
            None => CallOutcome::Missed(self.exhausted(name, stops)),
        }
    }

    /// Waits for the targets that may yet answer, and turns to the cache once none of them is merely busy.
    async fn go_back(
        &mut self,
        stops: &mut Vec<VisitedTarget<'a>>,
        mut asked: Option<&CacheKey>,
        key: Option<u64>,
        record: &mut CallReporter,
    ) -> Option<CallOutcome<'a>> {
        self.order.returning = true;
        loop {
            let allowance = self.retries.allowance;
            let due = stops.iter().enumerate().filter_map(|(index, stop)| Some((index, stop.due()?)));
            let next = due.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| {
                (allowance.attempts_left() > 0 || self.caller.profile.outlasts_outages()) && allowance.wait_left() > 0.0
            });
            let unavailable = stops.iter().any(|stop| stop.may_pass() || stop.miss.class == Class::QuotaExhausted);
            if let Some(asked) =
                asked.take_if(|_| unavailable && !next.is_some_and(|(index, _)| stops[index].is_busy()))
                && let Some(mut reply) = self.engine.look_up(asked, &self.caller, &record.tracker).await
            {
                reply.headers_mut().extend(tried(&*stops).map(|value| (TRIED, value)));
                return Some(CallOutcome::Cached(reply));
            }
            let (index, due) = next?;
            let mut upstream = stops[index].upstream.take()?;
            let backs_off = stops[index].miss.class.is_retryable();
            self.tried = tried(stops.iter().filter(|stop| stop.label != stops[index].label));
            if backs_off && !self.engine.wait(&mut self.retries, due, self.body.len()).await {
                continue;
            }
            let miss = match self
                .pursue(&mut upstream, TargetLimits { glance: true, ..TargetLimits::ALL }, None, record)
                .await
            {
                Ok(answered) => return Some(self.arrive(upstream, stops[index].step, answered, key)),
                Err(miss) if !miss.movable => return Some(CallOutcome::Missed(miss)),
                Err(miss) => miss,
            };
            let waited = self.retries.allowance.waited - allowance.waited;
            for stop in stops.iter_mut() {
                stop.miss.come_back = stop.miss.come_back.map(|wait| (wait - waited).max(0.0));
            }
            // A target that is down is looked at again, if the call has been willing to wait for it.
            let is_down = miss.class.is_outage() || (miss.class == Class::CircuitOpen && waited > 0.0);
            (stops[index].upstream, stops[index].miss) = (is_down.then_some(upstream), miss);
        }
    }

    fn arrive(
        &self,
        upstream: UpstreamRequest<'a>,
        step: &RouteTarget,
        mut answered: TargetResponse,
        key: Option<u64>,
    ) -> CallOutcome<'a> {
        let keys = key.into_iter().chain(answered.success.stored_id().map(|id| self.home_key(id.as_bytes())));
        let home = Affinity { target: step_id(&self.label(step)), stripped: upstream.stripped, ..Affinity::default() };
        answered.lease.settle_in(keys.collect(), home);
        CallOutcome::Answered(Box::new((upstream, answered)))
    }

    fn exhausted(&self, name: &str, mut stops: Vec<VisitedTarget>) -> Box<TargetError> {
        let account =
            stops.iter().map(|stop| format!("{}: {}", stop.label, stop.miss.why)).collect::<Vec<_>>().join("; ");
        let (come_back, header) = (stops.iter().filter_map(|stop| stop.miss.come_back).reduce(f64::min), tried(&stops));
        // What may pass says more about when to return than what never will.
        let (count, main) = (stops.len(), stops.iter().position(VisitedTarget::may_pass).unwrap_or(0));
        let busy = stops[main].is_busy();
        let mut miss = stops.swap_remove(main).miss;
        let about_request =
            matches!(miss.class, Class::InvalidRequest | Class::ContextLength | Class::TooLarge | Class::Budget);
        if !about_request && !busy {
            self.engine.observer.observe(&Event::ChainExhausted { route: name, account: &account });
        }
        // An error about the request itself stays in the provider's words, which clients go by.
        if count > 1 && !about_request {
            let refusal = Refusal::new(miss.class, format!("no target of route `{name}` could answer. {account}"))
                .with_status(miss.reply.status());
            let is_final = miss.reply.headers().contains_key(SHOULD_RETRY);
            let refusal = match come_back.or(miss.class.is_retryable().then_some(self.engine.settings.breaker.cooldown))
            {
                Some(wait) if is_final => refusal.not_before(wait),
                Some(wait) => refusal.retry_after(wait),
                None => refusal,
            };
            miss = self.refused(&refusal);
        }
        miss.reply.headers_mut().extend(header.map(|value| (TRIED, value)));
        miss
    }
}

/// Each target that was passed over, with the class of the reason.
fn tried<'s, 'a: 's>(stops: impl IntoIterator<Item = &'s VisitedTarget<'a>>) -> Option<HeaderValue> {
    let each: Vec<_> = stops.into_iter().map(|stop| format!("{}={}", stop.label, stop.miss.class.name())).collect();
    each.first().and_then(|_| each.join(", ").try_into().ok())
}
