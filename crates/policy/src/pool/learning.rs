//! Learns an account's limits from the provider's responses.

use super::account::{AccountCall, AccountState, LearnedLimits};
use super::pause::{RefusalPeriod, SHORT_WAIT_SECS};
use super::{ProviderFeedback, Requeue, Throttle, Verdict};
use crate::demand::Size;
use crate::learn::{ConcurrencyLimit, HeaderlessLimit, InferredRate, QuotaEstimator, UnconfirmedCall};
use crate::{Class, CounterReading, Failure, Limit, NamedLimit, Period, Resource, Source, Time};

/// The minimum assumed probability that a call is refused while the account is near a limit.
const MIN_REFUSED_SHARE_NEAR_A_LIMIT: f64 = 0.55;

impl AccountState {
    /// Records the provider's response to a call.
    pub fn record_feedback(&mut self, call: &mut AccountCall, answer: &ProviderFeedback, now: Time) -> Requeue {
        self.knowledge.reply_at = now;
        if !std::mem::replace(&mut call.answered, true) {
            self.record_readings(answer, &call.sent, now);
        }
        match &answer.verdict {
            Verdict::Accepted => self.record_accepted(call, &answer.readings, now),
            Verdict::Throttled { named, throttle } => {
                return self.record_throttled(call, &answer.readings, *named, throttle, now);
            }
            Verdict::Failed(failure @ Failure { class: Class::QuotaExhausted, .. }) => {
                self.park_if_repeated(call, Some(failure), now);
            }
            Verdict::KeyRejected => self.park_if_repeated(call, None, now),
            Verdict::Pending | Verdict::Failed(_) => {}
        }
        Requeue::Unchanged
    }

    fn record_readings(&mut self, answer: &ProviderFeedback, sent: &UnconfirmedCall, now: Time) {
        let (refused, is_short_wait) = match answer.verdict {
            Verdict::Throttled { throttle, .. } => (true, throttle.delay <= SHORT_WAIT_SECS),
            _ => (false, false),
        };
        for reading in &answer.readings {
            let served = self.served_in_last_minute(reading.resource, now);
            let charged = self.charged_in_last_minute(reading.resource, now);
            let LearnedLimits { estimators, calibration, confidence, .. } = &mut self.learned;
            if estimators.is_empty() {
                confidence.postpone_probe(now);
            }
            let estimator = match estimators.iter().position(|estimator| estimator.matches_reading(reading)) {
                Some(index) => &mut estimators[index],
                None => estimators.push_mut(QuotaEstimator::new(reading, self.preset, sent.at)),
            };
            let is_anomalous = estimator.observe(reading, sent, refused, &self.unconfirmed, calibration);
            let stays_empty = !refused && estimator.record_served_reading(reading, charged);
            let is_unexplained = refused && estimator.is_unexplained_empty(is_anomalous, charged);
            let is_implausible = (is_anomalous && !is_short_wait) || stays_empty || is_unexplained;
            if is_implausible || estimator.is_exceeded_by(served, now) {
                estimator.doubt(now);
            }
        }
    }

    fn record_accepted(&mut self, call: &mut AccountCall, readings: &[CounterReading], now: Time) {
        if self.refusals.follows_no_refusal(call.sent.number) {
            self.concurrency_detector.record_accepted(call.running_before);
        }
        let learned = &mut self.learned;
        learned.estimators.retain_mut(|estimator| estimator.record_presence(readings));
        self.knowledge.accepted += f64::from(learned.pause_state.record_accepted(call.sent.at));
        if !readings.is_empty() && learned.confidence.are_headers_enforced(now) && !learned.has_limit_from_refusals() {
            learned.confidence.postpone_probe(now);
        }
        if let Some(slots) = &mut learned.slots {
            slots.record_success(self.in_flight);
        }
        if call.sent.settled.is_none() {
            // On average an open stream has produced half of its output, and the readings show that half.
            call.streaming = call.size.output / 2.0;
            self.streaming += call.streaming;
        }
    }

    /// After repeated quota or API key errors, parks the account: its calls are rejected without being sent. One error
    /// is not enough, since it may be specific to its request. `quota` is `None` for an API key error.
    fn park_if_repeated(&mut self, call: &AccountCall, quota: Option<&Failure>, now: Time) {
        let streak = self.refusals.record_refused(call.sent.number, true, now);
        if streak.is_long || streak.is_at_limit || self.learned.pause_state.is_parked() {
            self.refusals.attribute_to_limit(streak);
            self.learned.pause_state.park(quota, &call.sent.demand, now);
        }
    }

    /// Whether the request is larger than a whole limit. Some providers report that as an ordinary throttle.
    fn never_fits(&self, sent: &UnconfirmedCall, readings: &[CounterReading], named: Option<Limit>) -> bool {
        let (charges, minimum) = (self.charges(&sent.demand), self.min_charges(&sent.demand));
        let exceeds_header_limit = readings.iter().any(|reading| {
            reading.limit.filter(|_| reading.resource != Resource::Requests).is_some_and(|limit| {
                let is_unused = reading.remaining.high >= limit;
                limit < if is_unused { charges[reading.resource] } else { minimum[reading.resource] }
            })
        });
        exceeds_header_limit || named.is_some_and(|limit| minimum[limit.resource] > limit.amount)
    }

    /// How much of `resource` the provider accepted in the last minute, including calls in flight.
    fn accepted_in_last_minute(&self, resource: Resource, now: Time) -> f64 {
        let refused = if resource == Resource::Requests { self.refused.sum(60.0, now) } else { 0.0 };
        self.charged_in_last_minute(resource, now) - refused
    }

    /// Whether our own usage count is close to the limit that a refusal named.
    fn has_reached(&self, limit: &Limit, now: Time) -> bool {
        let tolerance = if limit.resource == Resource::Requests { 0.05 } else { 0.2 };
        let difference = (self.accepted_in_last_minute(limit.resource, now) - limit.amount).abs();
        limit.period == Period::Minute && difference <= tolerance * limit.amount && self.refusals.are_rare()
    }

    /// Decides whether a limit caused a refusal. If so, learns that limit. A rate limit also pauses the account.
    fn record_throttled(
        &mut self,
        call: &AccountCall,
        readings: &[CounterReading],
        named: Option<NamedLimit>,
        throttle: &Throttle,
        now: Time,
    ) -> Requeue {
        let sent = &call.sent;
        let named_rate = match named {
            Some(NamedLimit::Rate { resource, period, limit }) => {
                Some(Limit { resource, period, amount: limit, source: Source::Refusals })
            }
            _ => None,
        };
        self.refused.add(1.0, 60.0, now);
        if self.never_fits(sent, readings, named_rate) {
            return Requeue::NeverFits;
        }
        self.knowledge.throttled += f64::from(throttle.count == 1);
        let streak = self.refusals.record_refused(sent.number, throttle.count == 1, now);
        let is_running_count_reliable =
            self.refusals.follows_no_refusal(sent.number) || self.in_flight == call.running_before + 1;
        // Where calls reserve quota, room returns whenever one ends. No rate, window or number of slots describes
        // that, so the account is only paused and probed.
        let is_reserved = named == Some(NamedLimit::ReservedTokens);
        if is_running_count_reliable && throttle.count == 1 && !is_reserved {
            self.concurrency_detector.record_refused(call.running_before);
        }
        let concurrency_limit =
            self.concurrency_detector.limit().filter(|limit| named.is_none() && call.running_before >= *limit);
        let size = self.learned.calibration.cautious_size(&sent.demand);
        // The size estimate may be low, so a counter with little more than that left also counts as the cause.
        let looks_empty = |estimator: &QuotaEstimator| {
            readings.iter().any(|reading| {
                estimator.matches_reading(reading) && reading.remaining.low < 1.5 * estimator.charge(&size)
            })
        };
        let in_headers =
            self.learned.estimators.iter().any(|estimator| estimator.is_trusted() && looks_empty(estimator));
        let explained = in_headers
            || is_reserved
            || throttle.is_certain
            || named_rate.is_some_and(|limit| self.has_reached(&limit, now));
        self.refusals_name_limits |= named_rate.is_some();
        let predicted = self.learned.confidence.predicts_refusal(now)
            && self.refusals.are_rare()
            && (named.is_some() || !self.refusals_name_limits);
        let is_new_evidence = self.learned.pause_state.is_new_evidence(sent.at);
        if !(explained || predicted || concurrency_limit.is_some() || streak.is_long || streak.is_at_limit) {
            return self.record_stray_refusal(named.is_some(), throttle.count, is_new_evidence, now);
        }

        self.refusals.attribute_to_limit(streak);
        // The other calls in flight, less those sent after this one, which are about to be refused too.
        let running = (self.in_flight - 1).saturating_sub(self.refusals.unrefused_since(sent.number));
        let slots = match named {
            Some(NamedLimit::Concurrency) if is_running_count_reliable => Some(call.running_before),
            Some(NamedLimit::Concurrency) => self.learned.concurrency().max(Some(running)),
            _ => {
                let has_risen = |slots: ConcurrencyLimit| named.is_none() && running > slots.limit;
                let raised_limit = self.learned.slots.is_some_and(has_risen).then_some(running);
                concurrency_limit.or(raised_limit).filter(|_| !explained)
            }
        };
        if let Some(slots) = slots.filter(|slots| *slots > 0) {
            // No pause is needed: the next call is sent when a running one ends.
            self.learned.slots = Some(ConcurrencyLimit::new(slots));
            self.learned.inferred_rate = InferredRate::default();
            self.learned.confidence.confirm(false, now);
            return Requeue::InPlace;
        }
        self.learned.slots.take_if(|slots| named.is_none() && running < slots.limit);
        if is_new_evidence && !streak.is_at_limit {
            self.learned.pause_state.refusal_period = match is_reserved {
                true => RefusalPeriod::with_frequent_probes(now),
                false => {
                    RefusalPeriod::new(self.accepted_in_last_minute(Resource::Requests, now), self.window_opened, now)
                }
            };
        }
        let pause = self.learned.pause_state.record_throttled(sent.at, throttle, explained, now);
        if is_new_evidence {
            let mut has_empty_counter = false;
            for index in 0..self.learned.estimators.len() {
                let served = self.served_in_last_minute(self.learned.estimators[index].resource, now);
                let estimator = &mut self.learned.estimators[index];
                if looks_empty(estimator) && !estimator.is_exceeded_by(served, now) {
                    estimator.confirm(&size, now);
                    has_empty_counter = true;
                }
            }
            self.learned.confidence.confirm(explained, now);
            if in_headers {
                self.learned.confidence.note_headers_enforced(now);
            }
            if !has_empty_counter && !is_reserved && named != Some(NamedLimit::Concurrency) {
                self.infer_rate(sent, &size, named_rate, throttle, pause, now);
            }
        }
        // The refusals may be specific to this request, so from its second refusal on, other requests go first.
        if explained || throttle.count == 1 { Requeue::InPlace } else { Requeue::AtTheBack }
    }

    /// Records that `refused` of the other replicas' calls were throttled. They have just sent `sent`, in the groups
    /// `numbers`. A refusal comes at once, so it is taken to be among the latest.
    pub fn record_peer_refusals(&mut self, refused: f64, sent: f64, numbers: &[u64], is_at_limit: bool, now: Time) {
        if refused < 0.5 {
            return;
        }
        self.refused.add(refused, 60.0, now);
        let groups = (refused * (numbers.len() as f64 / sent).min(1.0)).round() as usize;
        let latest = self.unconfirmed.latest_groups().filter(|number| !self.refusals.is_refused(*number));
        for number in latest.take(if numbers.is_empty() { refused as usize } else { groups }).collect::<Vec<_>>() {
            let streak = self.refusals.record_refused(number, true, now);
            if is_at_limit {
                self.refusals.attribute_to_limit(streak);
            }
        }
    }

    /// Handles a refusal that no limit explains. Only the refused call backs off. `count` is how often it was refused.
    fn record_stray_refusal(&mut self, names_limit: bool, count: u32, is_new_evidence: bool, now: Time) -> Requeue {
        let learned = &mut self.learned;
        learned.inferred_rate.refund(now);
        let is_near_a_limit = learned.has_limit_from_refusals() || learned.confidence.was_confirmed_recently(now);
        if !names_limit && !is_near_a_limit {
            self.refusals.note_stray(count, now);
        }
        // Probe the inferred limits: if one of them caused this refusal, the next call will be refused too.
        if is_new_evidence && learned.has_limit_from_refusals() {
            learned.confidence.probe_now(now);
        }
        let min_share = if is_near_a_limit { MIN_REFUSED_SHARE_NEAR_A_LIMIT } else { 0.0 };
        Requeue::Alone { stray_share: self.refusals.share_excluding_one().max(min_share) }
    }

    /// Learns from a refusal at a limit that no header shows.
    fn infer_rate(
        &mut self,
        sent: &UnconfirmedCall,
        size: &Size,
        named: Option<Limit>,
        throttle: &Throttle,
        pause: f64,
        now: Time,
    ) {
        let charges = self.charges_for(size);
        let named = named.filter(|limit| {
            // Ignore a named limit that contradicts the headers or the traffic that the provider has accepted.
            let contradicts_headers = self.learned.estimators.iter().any(|estimator| estimator.contradicts(limit));
            let fits_traffic = limit.period != Period::Minute
                || self.accepted_in_last_minute(limit.resource, now) <= 2.2 * limit.amount;
            !contradicts_headers && fits_traffic
        });
        let learned = &mut self.learned;
        let is_used_up = |headerless: &HeaderlessLimit| {
            headerless.is_window() && headerless.meter.level(now) < charges[headerless.limit.resource]
        };
        if learned.headerless.iter().any(is_used_up) {
            learned.inferred_rate = InferredRate::default();
        } else {
            let refused_calls = (self.unconfirmed.latest + 1).saturating_sub(sent.number);
            learned.inferred_rate.record_refusal(refused_calls, pause, now);
        }
        if let Some(limit) = named {
            let previous = learned.remove_headerless(&limit);
            let charge = charges[limit.resource];
            learned.headerless.push(HeaderlessLimit::after_refusal(
                previous.as_ref(),
                limit,
                charge,
                throttle.delay,
                now,
            ));
        } else if let Some(requests) = learned.pause_state.refusal_period.inferred_window_limit(now) {
            let window = HeaderlessLimit::unused_window(requests);
            learned.remove_headerless(&window.limit);
            learned.headerless.push(window);
            learned.inferred_rate = InferredRate::default();
            // The refusals may be a brief incident, so probe the inferred limit before it delays a call.
            learned.confidence.probe_now(now);
            self.window_opened = now + pause;
        }
    }
}
