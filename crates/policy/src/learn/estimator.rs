//! Estimates one of the provider's rate limit counters from its headers.
//!
//! A header reflects the counter when its call arrived, and misses every call sent since. So the estimator keeps the
//! counter as of the newest answered call (the anchor) and subtracts later calls. Comparing each reading (a header's
//! values) with our prediction shows how the provider counts tokens, and how much other clients use (*foreign* use).

use serde::{Deserialize, Serialize};

use super::refill::RefillModel;
use super::{CounterReading, MAX_UNTESTED_SECS, UnconfirmedCall, UnconfirmedCalls};
use crate::calibration::{Average, Calibration};
use crate::demand::Size;
use crate::meter::{Meter, TRANSIT_JITTER_SECS};
use crate::{Limit, Metering, Period, Resource, Source, Time};

/// The period over which use by other clients is averaged.
const FOREIGN_WINDOW_SECS: f64 = 10.0;
/// The largest share of the refill attributed to other clients. We must keep sending to learn that they have stopped.
const MAX_FOREIGN_SHARE: f64 = 0.85;
/// The longest that other clients' use may delay a call. Otherwise one odd reading could stall a slow pool for minutes.
const MAX_FOREIGN_WAIT_SECS: f64 = 20.0;
/// A call waits until this multiple of its estimate is available. Only the estimate is charged, so throughput is
/// unaffected.
const ESTIMATE_MARGIN: f64 = 1.1;
const MARGIN_HALF_LIFE_SECS: f64 = 30.0;
/// After an anomalous reading, a counter is trusted again once this many separate refusals have shown it as empty.
const REQUIRED_CONFIRMATIONS: u8 = 2;
/// A counter is doubted (not enforced) if this many calls in a row succeed while it shows as empty.
const MAX_SERVED_WHILE_EMPTY: u8 = 3;
/// A counter is dropped after this many consecutive replies without it, or fewer if it was rarely seen.
const MAX_ABSENCES: u32 = 100;

/// The counter as it was when the call with this `number` was sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Checkpoint {
    meter: Meter,
    number: u64,
    at: Time,
    /// How many earlier calls may have reached the provider after that call.
    #[serde(rename = "crowd")]
    overtaken: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct QuotaEstimator {
    pub resource: Resource,
    named_period: Option<Period>,
    project: bool,
    #[serde(rename = "shape")]
    refill_model: RefillModel,
    anchor: Checkpoint,
    /// The anchor's meter, less the calls sent since.
    #[serde(rename = "live")]
    current: Meter,
    /// Each possible metering, with its accumulated prediction error.
    candidates: Vec<(Metering, f64)>,
    pub metering: Metering,
    usual_charge: Average,
    /// Use by other clients, and the seconds over which it was observed. Both decay.
    #[serde(rename = "foreign")]
    foreign_usage: (f64, f64),
    /// A safety margin added after a refusal that was not predicted, and when it was set.
    margin: (f64, Time),
    /// Consecutive successful replies that did not show this counter.
    absences: u32,
    /// Consecutive readings that reported the current limit.
    #[serde(default, rename = "agreeing")]
    agreeing_readings: u32,
    /// Set while the counter is not enforced: when it read as anomalous, or when a call last exceeded it since then.
    #[serde(default, rename = "doubted")]
    doubted_at: Option<Time>,
    #[serde(default, rename = "proofs_owed")]
    confirmations_needed: u8,
    /// The counter has appeared on a refusal. Some providers show it nowhere else.
    #[serde(default)]
    was_on_refusal: bool,
    /// When the provider last changed the limit.
    #[serde(default, rename = "changed")]
    limit_changed_at: Time,
    #[serde(default)]
    served_while_empty: u8,
}

impl QuotaEstimator {
    /// Creates an estimator for a new counter, which is assumed to have had its whole quota left before our calls.
    pub fn new(reading: &CounterReading, preset: Metering, at: Time) -> QuotaEstimator {
        let mut refill_model = RefillModel::default();
        let capacity = refill_model.update_from_reading(reading, 0.0, at).capacity();
        let meter = refill_model.update_from_reading(reading, capacity, Time::default());
        QuotaEstimator {
            resource: reading.resource,
            named_period: reading.period,
            project: reading.project,
            refill_model: RefillModel::default(),
            current: meter.clone(),
            anchor: Checkpoint { meter, number: 0, at: Time::default(), overtaken: 0.0 },
            candidates: preset.candidates(reading.resource).into_iter().map(|metering| (metering, 0.0)).collect(),
            metering: preset,
            usual_charge: Average::default(),
            foreign_usage: (0.0, 0.0),
            margin: (0.0, at),
            absences: 0,
            agreeing_readings: 0,
            doubted_at: None,
            confirmations_needed: 0,
            was_on_refusal: false,
            limit_changed_at: Time::default(),
            served_while_empty: 0,
        }
    }

    pub fn matches_reading(&self, reading: &CounterReading) -> bool {
        (self.resource, self.named_period, self.project) == (reading.resource, reading.period, reading.project)
    }

    pub fn limit(&self) -> Limit {
        let RefillModel { period, limit: amount, .. } = self.refill_model;
        Limit { resource: self.resource, period, amount, source: Source::Headers }
    }

    /// The limit, if it is reliable enough to reject a larger call. It must be recent, since limits get raised.
    pub fn reliable_limit(&self, now: Time) -> Option<Limit> {
        let is_reliable =
            self.refill_model.is_limit_stated && self.agreeing_readings > 1 && now - self.anchor.at < MAX_UNTESTED_SECS;
        is_reliable.then(|| self.limit())
    }

    /// Whether the headers contradict the limit that a refusal named.
    pub fn contradicts(&self, named: &Limit) -> bool {
        let limit = self.limit();
        self.refill_model.is_limit_stated && limit.is_same_kind(named) && limit.amount != named.amount
    }

    /// Whether the provider has served more in a minute than this counter allows.
    pub fn is_exceeded_by(&self, used: f64, now: Time) -> bool {
        let refill =
            if let Meter::Bucket { rate, .. } = self.anchor.meter { 60.0 * rate } else { self.refill_model.limit };
        // The usage count decays over two minutes, so it may include calls served under an earlier limit.
        now - self.limit_changed_at > 120.0 && used > 1.1 * (self.refill_model.limit + refill)
    }

    /// Records a successful call's reading, given what we `used` in the last minute. Returns whether the counter keeps
    /// showing as empty although our use cannot explain that.
    pub fn record_served_reading(&mut self, reading: &CounterReading, used: f64) -> bool {
        let implied_use = reading.reset.map_or(0.0, |reset| self.refill_model.limit * (reset.low / 60.0).min(1.0));
        let is_anomalous =
            self.refill_model.period == Period::Minute && reading.remaining.low < 1.0 && used < 0.2 * implied_use;
        self.served_while_empty = if is_anomalous { self.served_while_empty.saturating_add(1) } else { 0 };
        self.served_while_empty >= MAX_SERVED_WHILE_EMPTY
    }

    /// Whether a refusal shows the counter as empty although neither our use nor earlier readings suggest it. Some
    /// providers put an empty counter on every refusal, whatever its cause.
    pub fn is_unexplained_empty(&self, is_anomalous: bool, used: f64) -> bool {
        (is_anomalous || self.absences > 0)
            && self.refill_model.period == Period::Minute
            && used < 0.2 * self.refill_model.limit
    }

    pub fn doubt(&mut self, now: Time) {
        (self.doubted_at, self.confirmations_needed) = (Some(now), REQUIRED_CONFIRMATIONS);
    }

    pub fn is_doubted(&self) -> bool {
        self.doubted_at.is_some()
    }

    /// Whether a single refusal that shows this counter as empty justifies a pause.
    pub fn is_trusted(&self) -> bool {
        self.confirmations_needed == 0
    }

    /// Called as a call is sent. The counter stays doubted for as long as calls keep exceeding it.
    pub fn update_doubt(&mut self, exceeded: bool, now: Time) {
        if exceeded && !self.is_trusted() {
            self.doubted_at = Some(now);
        } else if self.doubted_at.take_if(|since| now - *since > MAX_UNTESTED_SECS).is_some() {
            self.confirmations_needed = 0;
        }
    }

    pub fn anchor_number(&self) -> u64 {
        self.anchor.number
    }

    pub fn anchor_time(&self) -> Time {
        self.anchor.at
    }

    pub fn meter_mut(&mut self) -> &mut Meter {
        &mut self.current
    }

    pub fn meter(&self) -> &Meter {
        &self.current
    }

    pub fn charge(&self, size: &Size) -> f64 {
        self.metering.charge(self.resource, size)
    }

    /// Records whether a successful reply shows this counter. Returns whether the estimator is still worth keeping.
    pub fn record_presence(&mut self, readings: &[CounterReading]) -> bool {
        self.absences =
            if readings.iter().any(|reading| self.matches_reading(reading)) { 0 } else { self.absences + 1 };
        self.absences < if self.was_on_refusal { MAX_ABSENCES } else { self.agreeing_readings.clamp(1, MAX_ABSENCES) }
    }

    /// Fits another process's estimator to this one's list of calls. If the list lacks some of the calls sent after the
    /// anchor, the current meter becomes the anchor.
    pub fn rebase(&mut self, unconfirmed: &UnconfirmedCalls) {
        self.anchor.number = unconfirmed.last_sent_by(self.anchor.at).unwrap_or_else(|| {
            self.anchor.meter = self.current.clone();
            unconfirmed.latest
        });
    }

    /// Forgets other clients' use. Called when cut-off replicas rejoin, since that use was really theirs.
    pub fn clear_foreign_usage(&mut self) {
        (self.foreign_usage, self.margin.0) = ((0.0, 0.0), 0.0);
    }

    fn foreign_rate(&self) -> f64 {
        // The extra two seconds keep one early reading from implying a huge rate.
        self.foreign_usage.0.max(0.0) / (self.foreign_usage.1 + 2.0)
    }

    fn margin(&self, now: Time) -> f64 {
        let (amount, since) = self.margin;
        if amount == 0.0 { 0.0 } else { amount * (-now.since(since) / MARGIN_HALF_LIFE_SECS).exp2() }
    }

    /// Seconds until a call of `size` fits, with `streaming` output tokens of open streams still to be counted.
    pub fn wait(&self, size: &Size, streaming: f64, now: Time) -> f64 {
        let uncounted = self.charge(&Size { output: streaming, ..Size::default() }) - self.charge(&Size::default());
        let margin = match self.current {
            Meter::Bucket { capacity, .. } => (self.margin(now) + self.foreign_rate()).min(capacity / 4.0),
            // A window's unused capacity is lost at its end, so a margin would cost throughput.
            _ => 0.0,
        };
        let charge = self.charge(size) * if self.resource == Resource::Requests { 1.0 } else { ESTIMATE_MARGIN };
        let (need, mut without_others) = (charge + uncounted + margin, self.current.clone());
        if let (Meter::Bucket { rate, at, .. }, Meter::Bucket { rate: full_rate, .. }) =
            (&mut without_others, &self.anchor.meter)
        {
            (*rate, *at) = (*full_rate, *at + MAX_FOREIGN_WAIT_SECS);
        }
        self.current.wait(need, now).min(without_others.wait(need, now))
    }

    pub fn take(&mut self, size: &Size, now: Time) {
        self.current.take(self.charge(size), now);
    }

    /// Corrects a call's charge from its reserved size to its actual size, unless a reading already includes the call.
    pub fn settle(&mut self, sent: &UnconfirmedCall, reserved: &Size, actual: &Size, now: Time) {
        let counted = if sent.number > self.anchor.number || sent.at > self.anchor.at {
            *reserved
        } else if sent.demand.streamed {
            // Readings taken while it streamed have shown about half of its output.
            Size { output: actual.output / 2.0, ..*actual }
        } else {
            return;
        };
        self.current.correct(self.charge(actual) - self.charge(&counted), sent.at, now);
    }

    /// Records a refusal that showed this counter as empty. That ends any doubt, and widens the safety margin.
    pub fn confirm(&mut self, size: &Size, now: Time) {
        (self.doubted_at, self.confirmations_needed) = (None, self.confirmations_needed.saturating_sub(1));
        self.margin = ((2.0 * self.margin(now)).max(self.charge(size)).min(self.current.capacity()), now);
        self.refill_model.forget_peak();
    }

    /// Records the reading from the reply to `sent`. Returns whether it is anomalous: far below the prediction, for a
    /// different limit, or empty from the start.
    pub fn observe(
        &mut self,
        reading: &CounterReading,
        sent: &UnconfirmedCall,
        refused: bool,
        unconfirmed: &UnconfirmedCalls,
        calibration: &Calibration,
    ) -> bool {
        if sent.number <= self.anchor.number && !refused {
            return false;
        }
        // A refusal's reading is always applied, even if a later call was answered first.
        let (number, at) = (sent.number.max(self.anchor.number), sent.at.max(self.anchor.at));
        let since_anchor = unconfirmed.between(self.anchor.number, number);
        let calls: Vec<(Time, Size)> = since_anchor.map(|call| (call.at, call.likely_size(calibration))).collect();
        let rate = self.refill_model.limit / self.refill_model.period.seconds();
        if !refused {
            self.usual_charge.add(self.charge(&sent.likely_size(calibration)));
        }
        let uncertainty = |overtaken: f64| overtaken * self.usual_charge.mean + rate * TRANSIT_JITTER_SECS;
        let (call_uncertainty, total_uncertainty) =
            (uncertainty(sent.overtaken), uncertainty(sent.overtaken + self.anchor.overtaken));
        let has_same_limit =
            reading.limit.is_none_or(|limit| limit == self.refill_model.limit || self.refill_model.limit == 0.0);
        if has_same_limit && self.candidates.len() > 1 {
            self.choose_metering(&calls, reading, total_uncertainty, calibration.knows_tokenizer(), at);
        }

        // Our own count is more precise than the rounded reading, so keep it if it is consistent with the reading.
        let predicted = self.predict(self.metering, &calls, at);
        let lowest = reading.remaining.low - if refused { 0.0 } else { call_uncertainty };
        // The more the prediction overshot, the lower in the rounding range the true level is assumed to be.
        let excess = (predicted - reading.remaining.high).max(0.0);
        let level = if excess > 0.0 {
            (reading.remaining.high - excess).max(reading.remaining.low)
        } else {
            predicted.max(lowest)
        };
        let elapsed = at.since(self.anchor.at);
        if has_same_limit && elapsed < 6.0 * FOREIGN_WINDOW_SECS {
            let decay = (-elapsed / FOREIGN_WINDOW_SECS).exp();
            let (used, seconds) = self.foreign_usage;
            self.foreign_usage = (used * decay + predicted - level, seconds * decay + elapsed);
        } else {
            self.foreign_usage = (0.0, 0.0);
        }
        let before = self.limit();
        let meter = self.refill_model.update_from_reading(reading, level, at);
        self.anchor = Checkpoint { meter, number, at, overtaken: sent.overtaken };
        self.replay(unconfirmed, calibration);
        let is_unchanged = has_same_limit && before.period == self.refill_model.period;
        self.was_on_refusal |= refused;
        if !has_same_limit {
            self.limit_changed_at = at;
        }
        self.agreeing_readings = if is_unchanged { self.agreeing_readings.saturating_add(1) } else { 1 };
        let is_first_reading = before.amount == 0.0;
        if is_first_reading {
            return excess > 0.0 && reading.remaining.high < 2.0 * self.charge(&sent.likely_size(calibration));
        }
        !has_same_limit || self.refill_model.period > before.period || excess > self.refill_model.limit / 2.0
    }

    /// Rebuilds the current meter from the anchor and the calls sent since.
    fn replay(&mut self, unconfirmed: &UnconfirmedCalls, calibration: &Calibration) {
        let foreign_rate = self.foreign_rate();
        self.current = self.anchor.meter.clone();
        if let Meter::Bucket { rate, .. } = &mut self.current {
            *rate -= foreign_rate.min(*rate * MAX_FOREIGN_SHARE);
        }
        for call in unconfirmed.between(self.anchor.number, u64::MAX) {
            self.take(&call.cautious_size(calibration), call.at);
        }
    }

    fn predict(&self, metering: Metering, calls: &[(Time, Size)], at: Time) -> f64 {
        let mut meter = self.anchor.meter.clone();
        for (sent, size) in calls {
            meter.take(metering.charge(self.resource, size), *sent);
        }
        meter.level(at)
    }

    fn choose_metering(
        &mut self,
        calls: &[(Time, Size)],
        reading: &CounterReading,
        uncertainty: f64,
        knows_tokenizer: bool,
        at: Time,
    ) {
        let noise = 1.0 + uncertainty + 0.03 * calls.iter().map(|(_, size)| size.input).sum::<f64>();
        let mut best = (self.metering, f64::INFINITY);
        for rank in 0..self.candidates.len() {
            let (metering, total_error) = self.candidates[rank];
            // Until the tokenizer is known, an error in the estimate would pass for another way of counting input.
            let input = if knows_tokenizer { metering.input } else { self.metering.input };
            let predicted = self.predict(Metering { input, ..metering }, calls, at);
            let error = predicted - predicted.clamp(reading.remaining.low, reading.remaining.high);
            // The logarithm keeps one wild reading from outvoting many good ones.
            let total_error = total_error * 0.97 + (error / noise).powi(2).ln_1p();
            self.candidates[rank].1 = total_error;
            let penalty = if rank == 0 { 0.0 } else { 1.0 + 0.02 * rank as f64 };
            if total_error + penalty < best.1 {
                best = (metering, total_error + penalty);
            }
        }
        self.metering = best.0;
    }
}
