//! Estimates one of the provider's rate limit counters from its headers.
//!
//! A header reflects the counter when its call arrived, and misses every call sent since. So the estimator keeps the
//! counter as of the newest answered call (the anchor) and replays later calls on top. Comparing each reading with the
//! prediction from the previous one shows how the provider meters tokens, and whether other clients share the quota.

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
const MARGIN_HALF_LIFE: f64 = 30.0;
/// The runs of refusals needed to trust a counter again after an anomalous reading.
const REQUIRED_CONFIRMATIONS: u8 = 2;
/// A counter is doubted if this many calls in a row succeed while it shows as empty.
const MAX_SERVED_WHILE_EMPTY: u8 = 3;
/// A counter is dropped after this many consecutive replies without it, or fewer if it was rarely seen.
const MAX_ABSENCES: u32 = 100;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Checkpoint {
    meter: Meter,
    number: u64,
    at: Time,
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
    live: Meter,
    /// Each possible metering, with its accumulated prediction error.
    candidates: Vec<(Metering, f64)>,
    pub metering: Metering,
    usual_charge: Average,
    /// Use by other clients, and the seconds over which it was observed. Both decay.
    foreign: (f64, f64),
    /// A safety margin added after a refusal that was not predicted, and when it was set.
    margin: (f64, Time),
    absences: u32,
    /// Consecutive readings that reported the current limit.
    #[serde(default)]
    #[serde(rename = "agreeing")]
    agreeing_readings: u32,
    /// Set after an anomalous reading, to stop enforcing the counter. The time of that reading or the last excess call.
    #[serde(default)]
    doubted: Option<Time>,
    #[serde(default)]
    #[serde(rename = "proofs_owed")]
    confirmations_needed: u8,
    /// The counter has appeared on a refusal. Some providers show it nowhere else.
    #[serde(default)]
    was_on_refusal: bool,
    /// When the provider last changed the limit.
    #[serde(default)]
    changed: Time,
    #[serde(default)]
    served_while_empty: u8,
}

impl QuotaEstimator {
    /// Creates an estimator for a new counter, assumed to be full before the unconfirmed calls.
    pub fn new(reading: &CounterReading, preset: Metering, at: Time) -> QuotaEstimator {
        let mut refill_model = RefillModel::new();
        let capacity = refill_model.meter(reading, 0.0, at).capacity();
        let meter = refill_model.meter(reading, capacity, Time::default());
        QuotaEstimator {
            resource: reading.resource,
            named_period: reading.period,
            project: reading.project,
            refill_model: RefillModel::new(),
            live: meter.clone(),
            anchor: Checkpoint { meter, number: 0, at: Time::default(), overtaken: 0.0 },
            candidates: preset.candidates(reading.resource).into_iter().map(|metering| (metering, 0.0)).collect(),
            metering: preset,
            usual_charge: Average::default(),
            foreign: (0.0, 0.0),
            margin: (0.0, at),
            absences: 0,
            agreeing_readings: 0,
            doubted: None,
            confirmations_needed: 0,
            was_on_refusal: false,
            changed: Time::default(),
            served_while_empty: 0,
        }
    }

    pub fn matches_reading(&self, reading: &CounterReading) -> bool {
        (self.resource, self.named_period, self.project) == (reading.resource, reading.period, reading.project)
    }

    pub fn limit(&self) -> Limit {
        Limit {
            resource: self.resource,
            period: self.refill_model.period,
            amount: self.refill_model.limit,
            source: Source::Headers,
        }
    }

    /// The limit, if it is reliable enough to reject a larger call. It must be recent, since limits get raised.
    pub fn reliable_limit(&self, now: Time) -> Option<Limit> {
        let is_reliable =
            self.refill_model.declared && self.agreeing_readings > 1 && now - self.anchor.at < MAX_UNTESTED_SECS;
        is_reliable.then(|| self.limit())
    }

    /// Whether the headers contradict the limit that a refusal named.
    pub fn contradicts(&self, named: &Limit) -> bool {
        let limit = self.limit();
        self.refill_model.declared
            && (limit.resource, limit.period) == (named.resource, named.period)
            && limit.amount != named.amount
    }

    /// Whether the provider has served more in a minute than this counter allows.
    pub fn is_exceeded_by(&self, used: f64, now: Time) -> bool {
        let refill =
            if let Meter::Bucket { rate, .. } = self.anchor.meter { 60.0 * rate } else { self.refill_model.limit };
        // The usage count decays over two minutes, so it may include calls served under an earlier limit.
        now - self.changed > 120.0 && used > 1.1 * (self.refill_model.limit + refill)
    }

    /// Records a successful call's reading, given what we `used` in the last minute. Returns whether the counter keeps
    /// showing as empty although our use cannot explain that.
    pub fn stays_empty(&mut self, reading: &CounterReading, used: f64) -> bool {
        let missing = reading.reset.map_or(0.0, |reset| self.refill_model.limit * (reset.low / 60.0).min(1.0));
        let is_anomalous =
            self.refill_model.period == Period::Minute && reading.remaining.low < 1.0 && used < 0.2 * missing;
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
        (self.doubted, self.confirmations_needed) = (Some(now), REQUIRED_CONFIRMATIONS);
    }

    pub fn is_doubted(&self) -> bool {
        self.doubted.is_some()
    }

    /// Whether a single refusal that shows this counter as empty justifies a pause.
    pub fn is_proven(&self) -> bool {
        self.confirmations_needed == 0
    }

    /// Updates doubt as a call is sent. Doubt lasts for as long as calls keep exceeding this counter.
    pub fn review_doubt(&mut self, exceeded: bool, now: Time) {
        if exceeded && !self.is_proven() {
            self.doubted = Some(now);
        } else if self.doubted.take_if(|since| now - *since > MAX_UNTESTED_SECS).is_some() {
            self.confirmations_needed = 0;
        }
    }

    pub fn anchor_number(&self) -> u64 {
        self.anchor.number
    }

    /// Whether the latest reading includes a call that was `sent` then.
    pub fn reading_includes(&self, sent: Time) -> bool {
        sent <= self.anchor.at
    }

    pub fn meter(&self) -> &Meter {
        &self.live
    }

    pub fn charge(&self, size: &Size) -> f64 {
        self.metering.charge(self.resource, size)
    }

    /// Records a successful reply. Returns whether the provider still reports this counter.
    pub fn is_still_reported(&mut self, readings: &[CounterReading]) -> bool {
        self.absences =
            if readings.iter().any(|reading| self.matches_reading(reading)) { 0 } else { self.absences + 1 };
        self.absences < if self.was_on_refusal { MAX_ABSENCES } else { self.agreeing_readings.clamp(1, MAX_ABSENCES) }
    }

    /// Folds the unconfirmed calls into the anchor, since they do not survive a restart.
    pub fn restart(&mut self) {
        (self.anchor.meter, self.anchor.number) = (self.live.clone(), 0);
    }

    /// Clears the use attributed to other clients after a partition ends, since it came from our own replicas.
    pub fn clear_foreign_usage(&mut self) {
        (self.foreign, self.margin.0) = ((0.0, 0.0), 0.0);
    }

    fn foreign_rate(&self) -> f64 {
        // The extra two seconds keep one early reading from implying a huge rate.
        self.foreign.0.max(0.0) / (self.foreign.1 + 2.0)
    }

    fn margin(&self, now: Time) -> f64 {
        let (amount, since) = self.margin;
        if amount == 0.0 { 0.0 } else { amount * (-now.since(since) / MARGIN_HALF_LIFE).exp2() }
    }

    /// Seconds until a call of `size` fits, with `streaming` output tokens of open streams still to be counted.
    pub fn wait(&self, size: &Size, streaming: f64, now: Time) -> f64 {
        let unbilled = self.charge(&Size { output: streaming, ..Size::default() }) - self.charge(&Size::default());
        let margin = match self.live {
            Meter::Bucket { capacity, .. } => (self.margin(now) + self.foreign_rate()).min(capacity / 4.0),
            // A window's unused capacity is lost at its end, so a margin would cost throughput.
            _ => 0.0,
        };
        let charge = self.charge(size) * if self.resource == Resource::Requests { 1.0 } else { ESTIMATE_MARGIN };
        let (need, mut without_others) = (charge + unbilled + margin, self.live.clone());
        if let (Meter::Bucket { rate, at, .. }, Meter::Bucket { rate: full_rate, .. }) =
            (&mut without_others, &self.anchor.meter)
        {
            (*rate, *at) = (*full_rate, *at + MAX_FOREIGN_WAIT_SECS);
        }
        self.live.wait(need, now).min(without_others.wait(need, now))
    }

    pub fn take(&mut self, size: &Size, now: Time) {
        self.live.take(self.charge(size), now);
    }

    /// Replaces a reservation with the real size, unless a reading has already shown it.
    pub fn settle(&mut self, sent: &UnconfirmedCall, reserved: &Size, actual: &Size, now: Time) {
        let counted = if sent.number > self.anchor.number {
            *reserved
        } else if sent.demand.streamed {
            // Readings taken while it streamed have shown about half of its output.
            Size { output: actual.output / 2.0, ..*actual }
        } else {
            return;
        };
        self.live.correct(self.charge(actual) - self.charge(&counted), sent.at, now);
    }

    /// Notes a refusal by this counter, and widens the margin.
    pub fn confirm(&mut self, size: &Size, now: Time) {
        (self.doubted, self.confirmations_needed) = (None, self.confirmations_needed.saturating_sub(1));
        self.margin = ((2.0 * self.margin(now)).max(self.charge(size)).min(self.live.capacity()), now);
        self.refill_model.doubt();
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
        let calls: Vec<(Time, Size)> =
            unconfirmed.between(self.anchor.number, number).map(|call| (call.at, call.likely(calibration))).collect();
        let rate = self.refill_model.limit / self.refill_model.period.seconds();
        if !refused {
            self.usual_charge.add(self.charge(&sent.likely(calibration)));
        }
        let uncertainty = |overtaken: f64| overtaken * self.usual_charge.mean + rate * TRANSIT_JITTER_SECS;
        let (call_uncertainty, total_uncertainty) =
            (uncertainty(sent.overtaken), uncertainty(sent.overtaken + self.anchor.overtaken));
        let comparable =
            reading.limit.is_none_or(|limit| limit == self.refill_model.limit || self.refill_model.limit == 0.0);
        if comparable && self.candidates.len() > 1 {
            self.choose_metering(&calls, reading, total_uncertainty, at);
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
        if comparable && elapsed < 6.0 * FOREIGN_WINDOW_SECS {
            let decay = (-elapsed / FOREIGN_WINDOW_SECS).exp();
            self.foreign = (self.foreign.0 * decay + predicted - level, self.foreign.1 * decay + elapsed);
        } else {
            self.foreign = (0.0, 0.0);
        }
        let before = self.limit();
        self.anchor =
            Checkpoint { meter: self.refill_model.meter(reading, level, at), number, at, overtaken: sent.overtaken };
        self.replay(unconfirmed, calibration);
        let is_first = before.amount == 0.0;
        let is_same = comparable && before.period == self.refill_model.period;
        self.was_on_refusal |= refused;
        if !comparable {
            self.changed = at;
        }
        self.agreeing_readings = if is_same { self.agreeing_readings.saturating_add(1) } else { 1 };
        match is_first {
            true => excess > 0.0 && reading.remaining.high < 2.0 * self.charge(&sent.likely(calibration)),
            false => !comparable || self.refill_model.period > before.period || excess > self.refill_model.limit / 2.0,
        }
    }

    /// Rebuilds the live meter from the anchor and the calls sent since.
    fn replay(&mut self, unconfirmed: &UnconfirmedCalls, calibration: &Calibration) {
        let foreign = self.foreign_rate();
        self.live = self.anchor.meter.clone();
        if let Meter::Bucket { rate, .. } = &mut self.live {
            *rate -= foreign.min(*rate * MAX_FOREIGN_SHARE);
        }
        for call in unconfirmed.between(self.anchor.number, u64::MAX) {
            self.take(&call.cautious(calibration), call.at);
        }
    }

    fn predict(&self, metering: Metering, calls: &[(Time, Size)], at: Time) -> f64 {
        let mut meter = self.anchor.meter.clone();
        for (sent, size) in calls {
            meter.take(metering.charge(self.resource, size), *sent);
        }
        meter.level(at)
    }

    fn choose_metering(&mut self, calls: &[(Time, Size)], reading: &CounterReading, uncertainty: f64, at: Time) {
        let noise = 1.0 + uncertainty + 0.03 * calls.iter().map(|(_, size)| size.input).sum::<f64>();
        let mut best = (self.metering, f64::INFINITY);
        for rank in 0..self.candidates.len() {
            let (metering, total_error) = self.candidates[rank];
            let predicted = self.predict(metering, calls, at);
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
