//! Learns an account's limits from the provider's responses.

use super::account::{AccountCall, AccountState, LearnedLimits};
use super::pause::{RefusalPeriod, SHORT_WAIT_SECS};
use super::{ProviderFeedback, Requeue, Throttle, Verdict};
use crate::demand::Size;
use crate::learn::{ConcurrencyLimit, InferredRate, QuotaEstimator, StatedLimit, UnconfirmedCall};
use crate::{Class, CounterReading, Failure, Limit, NamedLimit, Period, Resource, Source, Time};

/// The minimum assumed probability that a call is refused while the account is near a limit.
const REFUSED_NEAR_A_LIMIT: f64 = 0.55;

impl AccountState {
    /// Records the provider's response to a call.
    pub fn answer(&mut self, call: &mut AccountCall, answer: &ProviderFeedback, now: Time) -> Requeue {
        if !std::mem::replace(&mut call.answered, true) {
            self.observe(answer, &call.sent, now);
        }
        match &answer.verdict {
            Verdict::Accepted => self.accepted(call, &answer.readings, now),
            Verdict::Throttled { named, throttle } => {
                return self.throttled(call, &answer.readings, *named, throttle, now);
            }
            Verdict::Failed(failure @ Failure { class: Class::QuotaExhausted, .. }) => {
                self.park_if_repeated(call, Some(failure), now);
            }
            Verdict::KeyRejected => self.park_if_repeated(call, None, now),
            Verdict::Pending | Verdict::Failed(_) => {}
        }
        Requeue::Unchanged
    }

    fn observe(&mut self, answer: &ProviderFeedback, sent: &UnconfirmedCall, now: Time) {
        let (refused, is_short_wait) = match answer.verdict {
            Verdict::Throttled { throttle, .. } => (true, throttle.delay <= SHORT_WAIT_SECS),
            _ => (false, false),
        };
        for reading in &answer.readings {
            let used = self.served_in_last_minute(reading.resource, now);
            let charged = self.charged_in_last_minute(reading.resource, now);
            let LearnedLimits { estimators, calibration, confidence, .. } = &mut self.learned;
            if estimators.is_empty() {
                confidence.renew(now);
            }
            let index =
                estimators.iter().position(|estimator| estimator.matches_reading(reading)).unwrap_or_else(|| {
                    estimators.push(QuotaEstimator::new(reading, self.preset, sent.at));
                    estimators.len() - 1
                });
            let estimator = &mut estimators[index];
            let is_anomalous = estimator.observe(reading, sent, refused, &self.unconfirmed, calibration);
            let stays_empty = !refused && estimator.stays_empty(reading, charged);
            let is_unexplained = refused && estimator.is_unexplained_empty(is_anomalous, charged);
            if (is_anomalous && !is_short_wait) || stays_empty || is_unexplained || estimator.is_exceeded_by(used, now)
            {
                estimator.doubt(now);
            }
        }
    }

    fn accepted(&mut self, call: &mut AccountCall, readings: &[CounterReading], now: Time) {
        if self.refusals.follows_no_refusal(call.sent.number) {
            self.concurrency_detector.accepted(call.running_before);
        }
        let learned = &mut self.learned;
        learned.estimators.retain_mut(|estimator| estimator.is_still_reported(readings));
        learned.pause_state.accepted(call.sent.at);
        if !readings.is_empty() && learned.confidence.are_headers_enforced(now) && !learned.has_inferred() {
            learned.confidence.renew(now);
        }
        if let Some(slots) = &mut learned.slots {
            slots.succeeded(self.in_flight);
        }
        if call.sent.settled.is_none() {
            // On average an open stream has produced half of its output, and the readings show that half.
            call.streaming = call.size.output / 2.0;
            self.streaming += call.streaming;
        }
    }

    /// Parks the account, so that its calls are rejected locally, after repeated quota or API key errors. A single
    /// error may be specific to one request.
    fn park_if_repeated(&mut self, call: &AccountCall, quota: Option<&Failure>, now: Time) {
        let run = self.refusals.refused(call.sent.number, true, now);
        if run.is_long || run.continues || self.learned.pause_state.is_parked() {
            self.refusals.blame_limit(run);
            self.learned.pause_state.park(quota, &call.sent.demand, now);
        }
    }

    /// Whether the request is larger than a whole limit. Some providers report that as an ordinary throttle.
    fn never_fits(&self, sent: &UnconfirmedCall, readings: &[CounterReading], named: Option<Limit>) -> bool {
        let (charges, minimum) = (self.charges(&sent.demand), self.min_charges(&sent.demand));
        let in_headers = readings.iter().any(|reading| {
            reading.limit.filter(|_| reading.resource != Resource::Requests).is_some_and(|limit| {
                let is_full = reading.remaining.high >= limit;
                limit < if is_full { charges[reading.resource] } else { minimum[reading.resource] }
            })
        });
        in_headers || named.is_some_and(|limit| minimum[limit.resource] > limit.amount)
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

    fn throttled(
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
        let run = self.refusals.refused(sent.number, throttle.count == 1, now);
        let is_count_reliable =
            self.refusals.follows_no_refusal(sent.number) || self.in_flight == call.running_before + 1;
        if is_count_reliable && throttle.count == 1 {
            self.concurrency_detector.refused(call.running_before);
        }
        let concurrency_limit =
            self.concurrency_detector.limit().filter(|limit| named.is_none() && call.running_before >= *limit);
        let size = self.learned.calibration.cautious(&sent.demand);
        // The size estimate may be low, so a counter with little more than that left also counts as the cause.
        let is_empty = |estimator: &QuotaEstimator| {
            readings.iter().any(|reading| {
                estimator.matches_reading(reading) && reading.remaining.low < 1.5 * estimator.charge(&size)
            })
        };
        let in_headers = self.learned.estimators.iter().any(|estimator| estimator.is_proven() && is_empty(estimator));
        let explained =
            in_headers || throttle.is_certain || named_rate.is_some_and(|limit| self.has_reached(&limit, now));
        self.refusals_name_limits |= named_rate.is_some();
        let predicted = self.learned.confidence.predicts_refusal(now)
            && self.refusals.are_rare()
            && (named.is_some() || !self.refusals_name_limits);
        let is_new_evidence = self.learned.pause_state.is_new_evidence(sent.at);
        if !(explained || predicted || concurrency_limit.is_some() || run.is_long || run.continues) {
            self.learned.inferred_rate.refund(now);
            let is_near_a_limit = self.learned.has_inferred() || self.learned.confidence.was_confirmed_recently(now);
            if named.is_none() && !is_near_a_limit {
                self.refusals.note_stray(throttle.count, now);
            }
            // Probe the inferred limits: if one of them caused this refusal, the next call will be refused too.
            if is_new_evidence && self.learned.has_inferred() {
                self.learned.confidence.end(now);
            }
            let min_share = if is_near_a_limit { REFUSED_NEAR_A_LIMIT } else { 0.0 };
            return Requeue::Alone { stray_share: self.refusals.share_excluding_one().max(min_share) };
        }

        self.refusals.blame_limit(run);
        // Exclude calls sent after this one, since they are about to be refused too.
        let running = (self.in_flight - 1).saturating_sub(self.refusals.unrefused_since(sent.number));
        let slots = match named {
            Some(NamedLimit::Concurrency) if is_count_reliable => Some(call.running_before),
            Some(NamedLimit::Concurrency) => self.learned.concurrency().max(Some(running)),
            _ => {
                let has_risen = |slots: ConcurrencyLimit| named.is_none() && running > slots.limit;
                concurrency_limit
                    .or(self.learned.slots.is_some_and(has_risen).then_some(running))
                    .filter(|_| !explained)
            }
        };
        if let Some(slots) = slots.filter(|slots| *slots > 0) {
            // No pause is needed: the next call is sent when a running one ends.
            self.learned.slots = Some(ConcurrencyLimit::after_refusal(slots));
            self.learned.inferred_rate = InferredRate::default();
            self.learned.confidence.confirm(false, now);
            return Requeue::InPlace;
        }
        self.learned.slots.take_if(|slots| named.is_none() && running < slots.limit);
        if is_new_evidence && !run.continues {
            self.learned.pause_state.refusal_period =
                RefusalPeriod::new(self.accepted_in_last_minute(Resource::Requests, now), self.window_opened, now);
        }
        let pause = self.learned.pause_state.throttled(sent.at, throttle, explained, now);
        if is_new_evidence {
            let mut has_counter = false;
            for index in 0..self.learned.estimators.len() {
                let used = self.served_in_last_minute(self.learned.estimators[index].resource, now);
                let estimator = &mut self.learned.estimators[index];
                if is_empty(estimator) && !estimator.is_exceeded_by(used, now) {
                    estimator.confirm(&size, now);
                    has_counter = true;
                }
            }
            self.learned.confidence.confirm(explained, now);
            if in_headers {
                self.learned.confidence.note_headers_enforced(now);
            }
            if !has_counter && named != Some(NamedLimit::Concurrency) {
                self.infer_rate(sent, &size, named_rate, throttle, pause, now);
            }
        }
        // The refusals may be specific to this request, so after a repeat let other requests probe the pause.
        if explained || throttle.count == 1 { Requeue::InPlace } else { Requeue::AtTheBack }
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
            let is_contradicted = self.learned.estimators.iter().any(|estimator| estimator.contradicts(limit));
            !is_contradicted
                && (limit.period != Period::Minute
                    || self.accepted_in_last_minute(limit.resource, now) <= 2.2 * limit.amount)
        });
        let learned = &mut self.learned;
        let is_full =
            |stated: &StatedLimit| stated.is_window() && stated.meter.level(now) < charges[stated.limit.resource];
        if learned.stated.iter().any(is_full) {
            learned.inferred_rate = InferredRate::default();
        } else {
            learned.inferred_rate.refused((self.unconfirmed.latest() + 1).saturating_sub(sent.number), pause, now);
        }
        if let Some(limit) = named {
            let previous = learned.take_stated(&limit);
            let charge = charges[limit.resource];
            learned.stated.push(StatedLimit::after_refusal(previous.as_ref(), limit, charge, throttle.delay, now));
        } else if let Some(window) = learned.pause_state.refusal_period.window(now).map(StatedLimit::window) {
            learned.take_stated(&window.limit);
            learned.stated.push(window);
            learned.inferred_rate = InferredRate::default();
            // The refusals may be a brief incident, so probe the inferred limit before it delays a call.
            learned.confidence.end(now);
            self.window_opened = now + pause;
        }
    }
}
