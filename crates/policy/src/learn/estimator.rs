//! A local copy of one of the provider's counters, kept in step by its headers.
//!
//! A header is true as of when its call arrived, and stale by every call sent since. So the mirror keeps the counter
//! as of the newest call that has been answered (the anchor) and replays the later calls on top of it. Comparing each
//! reading with what the last one predicted shows how the provider meters tokens, and whether someone else is drawing
//! on the same quota.

use serde::{Deserialize, Serialize};

use super::refill::RefillModel;
use super::{CounterReading, MAX_UNTESTED, UnconfirmedCall, UnconfirmedCalls};
use crate::calibration::{Average, Calibration};
use crate::demand::Size;
use crate::meter::{Meter, TRANSIT_JITTER};
use crate::{Limit, Metering, Period, Resource, Source, Time};

/// Seconds over which use by others is averaged.
const FOREIGN_MEMORY: f64 = 10.0;
/// Others are never assumed to take more than this share: only sending brings news that they have stopped.
const MOST_FOREIGN: f64 = 0.85;
/// Nor do they hold a call for more seconds than this. One surprise would otherwise stall a slow pool for minutes.
const LONGEST_FOREIGN_WAIT: f64 = 20.0;
/// A call waits for this many times its estimate. Only the estimate is taken, so it costs no throughput.
const ESTIMATE_MARGIN: f64 = 1.1;
const MARGIN_HALF_LIFE: f64 = 30.0;
/// Runs of refusals that it takes before a counter with an odd reading is taken at its word again.
const PROOFS: u8 = 2;
/// A counter is wrong, or not worth waiting for, if so many calls in a row are served while it stays empty.
const SERVED_WHILE_EMPTY: u8 = 3;
/// Replies in a row without this counter after which the provider has stopped keeping it. It takes fewer
/// for one that has been seen less often.
const ABSENCES: u32 = 100;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Checkpoint {
    meter: Meter,
    number: u64,
    at: Time,
    crowd: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct QuotaEstimator {
    pub resource: Resource,
    named_period: Option<Period>,
    project: bool,
    shape: RefillModel,
    anchor: Checkpoint,
    live: Meter,
    /// Each way that the provider might meter, with how badly it has predicted the readings.
    candidates: Vec<(Metering, f64)>,
    pub metering: Metering,
    usual_charge: Average,
    /// Use that our own calls do not explain, and the seconds over which it was seen. Both fade.
    foreign: (f64, f64),
    /// Allowance kept unspent since a refusal that the mirror did not foresee, and when it was set.
    margin: (f64, Time),
    absences: u32,
    /// Readings in a row that have given this limit.
    #[serde(default)]
    agreeing: u32,
    /// Since an odd reading, it holds no call back. This is when that last mattered.
    #[serde(default)]
    doubted: Option<Time>,
    #[serde(default)]
    proofs_owed: u8,
    /// It has been seen on a refusal, and some providers show it nowhere else.
    #[serde(default)]
    was_on_refusal: bool,
    /// When the provider last gave another limit than before.
    #[serde(default)]
    changed: Time,
    #[serde(default)]
    served_while_empty: u8,
}

impl QuotaEstimator {
    /// A counter seen for the first time, assumed full before the calls in the ledger.
    pub fn new(reading: &CounterReading, preset: Metering, at: Time) -> QuotaEstimator {
        let mut shape = RefillModel::new();
        let capacity = shape.meter(reading, 0.0, at).capacity();
        let meter = shape.meter(reading, capacity, Time::default());
        QuotaEstimator {
            resource: reading.resource,
            named_period: reading.period,
            project: reading.project,
            shape: RefillModel::new(),
            live: meter.clone(),
            anchor: Checkpoint { meter, number: 0, at: Time::default(), crowd: 0.0 },
            candidates: preset.candidates(reading.resource).into_iter().map(|metering| (metering, 0.0)).collect(),
            metering: preset,
            usual_charge: Average::default(),
            foreign: (0.0, 0.0),
            margin: (0.0, at),
            absences: 0,
            agreeing: 0,
            doubted: None,
            proofs_owed: 0,
            was_on_refusal: false,
            changed: Time::default(),
            served_while_empty: 0,
        }
    }

    pub fn shows(&self, reading: &CounterReading) -> bool {
        (self.resource, self.named_period, self.project) == (reading.resource, reading.period, reading.project)
    }

    pub fn limit(&self) -> Limit {
        Limit { resource: self.resource, period: self.shape.period, amount: self.shape.limit, source: Source::Headers }
    }

    /// The limit, if it is sure enough to refuse a larger call by. Limits get raised, so it has to be recent.
    pub fn sure_limit(&self, now: Time) -> Option<Limit> {
        let is_sure = self.shape.declared && self.agreeing > 1 && now - self.anchor.at < MAX_UNTESTED;
        is_sure.then(|| self.limit())
    }

    /// Whether it gives another figure for what a refusal has named.
    pub fn overrules(&self, named: &Limit) -> bool {
        let own = self.limit();
        self.shape.declared
            && (own.resource, own.period) == (named.resource, named.period)
            && own.amount != named.amount
    }

    /// Whether the provider has served more in a minute than this counter would let it.
    pub fn is_exceeded_by(&self, used: f64, now: Time) -> bool {
        let refill = if let Meter::Bucket { rate, .. } = self.anchor.meter { 60.0 * rate } else { self.shape.limit };
        // The count fades over two minutes, and what is left of it may have been served under an earlier limit.
        now - self.changed > 120.0 && used > 1.1 * (self.shape.limit + refill)
    }

    /// Notes the reading of a call that was served, after we have `used` so much in a minute. Says whether the counter
    /// keeps showing nothing left although we cannot have emptied it.
    pub fn stays_empty(&mut self, reading: &CounterReading, used: f64) -> bool {
        let missing = reading.reset.map_or(0.0, |reset| self.shape.limit * (reset.low / 60.0).min(1.0));
        let is_odd = self.shape.period == Period::Minute && reading.remaining.low < 1.0 && used < 0.2 * missing;
        self.served_while_empty = if is_odd { self.served_while_empty.saturating_add(1) } else { 0 };
        self.served_while_empty >= SERVED_WHILE_EMPTY
    }

    /// Whether a refusal shows it empty although neither our own use nor any answer has pointed to that. Some providers
    /// put an empty counter on every refusal, whatever its cause.
    pub fn is_empty_for_no_reason(&self, is_odd: bool, used: f64) -> bool {
        (is_odd || self.absences > 0) && self.shape.period == Period::Minute && used < 0.2 * self.shape.limit
    }

    pub fn doubt(&mut self, now: Time) {
        (self.doubted, self.proofs_owed) = (Some(now), PROOFS);
    }

    pub fn is_doubted(&self) -> bool {
        self.doubted.is_some()
    }

    /// Whether one refusal that it shows is enough to pause for.
    pub fn is_proven(&self) -> bool {
        self.proofs_owed == 0
    }

    /// Notes a call that is being sent. Doubt lasts for as long as calls have to be let past this counter.
    pub fn review_doubt(&mut self, exceeded: bool, now: Time) {
        if exceeded && !self.is_proven() {
            self.doubted = Some(now);
        } else if self.doubted.take_if(|since| now - *since > MAX_UNTESTED).is_some() {
            self.proofs_owed = 0;
        }
    }

    pub fn anchor_number(&self) -> u64 {
        self.anchor.number
    }

    /// Whether the latest reading includes a call that was `sent` then.
    pub fn has_shown(&self, sent: Time) -> bool {
        sent <= self.anchor.at
    }

    pub fn meter(&self) -> &Meter {
        &self.live
    }

    pub fn charge(&self, size: &Size) -> f64 {
        self.metering.charge(self.resource, size)
    }

    /// Notes a successful reply, and says whether the provider still keeps this counter.
    pub fn survives(&mut self, readings: &[CounterReading]) -> bool {
        self.absences = if readings.iter().any(|reading| self.shows(reading)) { 0 } else { self.absences + 1 };
        self.absences < if self.was_on_refusal { ABSENCES } else { self.agreeing.clamp(1, ABSENCES) }
    }

    /// The ledger does not outlive the process, so the calls in it are folded into the anchor.
    pub fn restart(&mut self) {
        (self.anchor.meter, self.anchor.number) = (self.live.clone(), 0);
    }

    /// What looked like a stranger's use was that of replicas that can be heard again.
    pub fn forget_others(&mut self) {
        (self.foreign, self.margin.0) = ((0.0, 0.0), 0.0);
    }

    fn foreign_rate(&self) -> f64 {
        // The extra seconds keep one early surprise from looking like a torrent.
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
            // What a window has left at its end is lost, so holding some back would cost throughput.
            _ => 0.0,
        };
        let charge = self.charge(size) * if self.resource == Resource::Requests { 1.0 } else { ESTIMATE_MARGIN };
        let (need, mut without_others) = (charge + unbilled + margin, self.live.clone());
        if let (Meter::Bucket { rate, at, .. }, Meter::Bucket { rate: whole, .. }) =
            (&mut without_others, &self.anchor.meter)
        {
            (*rate, *at) = (*whole, *at + LONGEST_FOREIGN_WAIT);
        }
        self.live.wait(need, now).min(without_others.wait(need, now))
    }

    pub fn take(&mut self, size: &Size, now: Time) {
        self.live.take(self.charge(size), now);
    }

    /// Replaces a reservation with the real size, unless a reading has already shown it.
    pub fn settle(&mut self, sent: &UnconfirmedCall, reserved: &Size, real: &Size, now: Time) {
        let shown = if sent.number > self.anchor.number {
            *reserved
        } else if sent.demand.streamed {
            // Readings taken while it streamed have shown about half of its output.
            Size { output: real.output / 2.0, ..*real }
        } else {
            return;
        };
        self.live.correct(self.charge(real) - self.charge(&shown), sent.at, now);
    }

    /// Notes a refusal by this counter, and widens the margin.
    pub fn confirm(&mut self, size: &Size, now: Time) {
        (self.doubted, self.proofs_owed) = (None, self.proofs_owed.saturating_sub(1));
        self.margin = ((2.0 * self.margin(now)).max(self.charge(size)).min(self.live.capacity()), now);
        self.shape.doubt();
    }

    /// Takes in the reading that came with the reply to `sent`. Says whether it is odd: far below what the last one
    /// predicted, for another limit, or empty from the start.
    pub fn observe(
        &mut self,
        reading: &CounterReading,
        sent: &UnconfirmedCall,
        refused: bool,
        unconfirmed: &UnconfirmedCalls,
        sizes: &Calibration,
    ) -> bool {
        if sent.number <= self.anchor.number && !refused {
            return false;
        }
        // A refusal is the provider's last word, even if a later call overtook it.
        let (number, at) = (sent.number.max(self.anchor.number), sent.at.max(self.anchor.at));
        let calls: Vec<(Time, Size)> =
            unconfirmed.between(self.anchor.number, number).map(|call| (call.at, call.likely(sizes))).collect();
        let rate = self.shape.limit / self.shape.period.seconds();
        if !refused {
            self.usual_charge.add(self.charge(&sent.likely(sizes)));
        }
        let doubt = |crowd: f64| crowd * self.usual_charge.mean + rate * TRANSIT_JITTER;
        let (own_doubt, both_doubts) = (doubt(sent.crowd), doubt(sent.crowd + self.anchor.crowd));
        let comparable = reading.limit.is_none_or(|limit| limit == self.shape.limit || self.shape.limit == 0.0);
        if comparable && self.candidates.len() > 1 {
            self.choose_metering(&calls, reading, both_doubts, at);
        }

        // Our own count is finer than the reading, so it stands wherever the reading allows.
        let predicted = self.predict(self.metering, &calls, at);
        let lowest = reading.remaining.low - if refused { 0.0 } else { own_doubt };
        // The further it was too high, the less reason to think that the truth is at the top of the rounding.
        let excess = (predicted - reading.remaining.high).max(0.0);
        let level = if excess > 0.0 {
            (reading.remaining.high - excess).max(reading.remaining.low)
        } else {
            predicted.max(lowest)
        };
        let elapsed = at.since(self.anchor.at);
        if comparable && elapsed < 6.0 * FOREIGN_MEMORY {
            let fade = (-elapsed / FOREIGN_MEMORY).exp();
            self.foreign = (self.foreign.0 * fade + predicted - level, self.foreign.1 * fade + elapsed);
        } else {
            self.foreign = (0.0, 0.0);
        }
        let before = self.limit();
        self.anchor = Checkpoint { meter: self.shape.meter(reading, level, at), number, at, crowd: sent.crowd };
        self.replay(unconfirmed, sizes);
        let is_first = before.amount == 0.0;
        let is_same = comparable && before.period == self.shape.period;
        self.was_on_refusal |= refused;
        if !comparable {
            self.changed = at;
        }
        self.agreeing = if is_same { self.agreeing.saturating_add(1) } else { 1 };
        match is_first {
            true => excess > 0.0 && reading.remaining.high < 2.0 * self.charge(&sent.likely(sizes)),
            false => !comparable || self.shape.period > before.period || excess > self.shape.limit / 2.0,
        }
    }

    /// Rebuilds the live meter from the anchor and the calls sent since.
    fn replay(&mut self, unconfirmed: &UnconfirmedCalls, sizes: &Calibration) {
        let foreign = self.foreign_rate();
        self.live = self.anchor.meter.clone();
        if let Meter::Bucket { rate, .. } = &mut self.live {
            *rate -= foreign.min(*rate * MOST_FOREIGN);
        }
        for call in unconfirmed.between(self.anchor.number, u64::MAX) {
            self.take(&call.cautious(sizes), call.at);
        }
    }

    fn predict(&self, metering: Metering, calls: &[(Time, Size)], at: Time) -> f64 {
        let mut meter = self.anchor.meter.clone();
        for (sent, size) in calls {
            meter.take(metering.charge(self.resource, size), *sent);
        }
        meter.level(at)
    }

    fn choose_metering(&mut self, calls: &[(Time, Size)], reading: &CounterReading, doubt: f64, at: Time) {
        let noise = 1.0 + doubt + 0.03 * calls.iter().map(|(_, size)| size.input).sum::<f64>();
        let mut best = (self.metering, f64::INFINITY);
        for rank in 0..self.candidates.len() {
            let (metering, misfit) = self.candidates[rank];
            let predicted = self.predict(metering, calls, at);
            let error = predicted - predicted.clamp(reading.remaining.low, reading.remaining.high);
            // The logarithm keeps one wild reading from outvoting many good ones.
            let misfit = misfit * 0.97 + (error / noise).powi(2).ln_1p();
            self.candidates[rank].1 = misfit;
            let handicap = if rank == 0 { 0.0 } else { 1.0 + 0.02 * rank as f64 };
            if misfit + handicap < best.1 {
                best = (metering, misfit + handicap);
            }
        }
        self.metering = best.0;
    }
}
