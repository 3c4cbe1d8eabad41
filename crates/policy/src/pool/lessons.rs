//! What a lane learns from the provider's verdicts.

use super::hold::{SHORT_WAIT, Stoppage};
use super::lane::{Flight, Lane, Learned};
use super::{Answer, Comeback, Throttle, Verdict};
use crate::demand::Size;
use crate::learn::{Mirror, Pace, Sent, Slots, Stated};
use crate::{Class, Failure, Limit, NamedLimit, Period, Reading, Resource, Source, Time};

/// The chance of a refusal that is assumed for any call while the provider is at a limit.
const REFUSED_NEAR_A_LIMIT: f64 = 0.55;

impl Lane {
    /// Takes in the provider's verdict on a call.
    pub fn answer(&mut self, flight: &mut Flight, answer: &Answer, now: Time) -> Comeback {
        if !std::mem::replace(&mut flight.answered, true) {
            self.observe(answer, &flight.sent, now);
        }
        match &answer.verdict {
            Verdict::Accepted => self.accepted(flight, &answer.readings, now),
            Verdict::Throttled { named, throttle } => {
                return self.throttled(flight, &answer.readings, *named, throttle, now);
            }
            Verdict::Failed(failure @ Failure { class: Class::QuotaExhausted, .. }) => {
                self.shut_out(flight, Some(failure), now);
            }
            Verdict::KeyRejected => self.shut_out(flight, None, now),
            Verdict::Pending | Verdict::Failed(_) => {}
        }
        Comeback::Unchanged
    }

    fn observe(&mut self, answer: &Answer, sent: &Sent, now: Time) {
        let (refused, costs_little) = match answer.verdict {
            Verdict::Throttled { throttle, .. } => (true, throttle.delay <= SHORT_WAIT),
            _ => (false, false),
        };
        for reading in &answer.readings {
            let used = self.used_in_last_minute(reading.resource, now);
            let charged = self.last_minute(reading.resource, now);
            let Learned { mirrors, sizes, trust, .. } = &mut self.learned;
            if mirrors.is_empty() {
                trust.renew(now);
            }
            let index = mirrors.iter().position(|mirror| mirror.shows(reading)).unwrap_or_else(|| {
                mirrors.push(Mirror::new(reading, self.preset, sent.at));
                mirrors.len() - 1
            });
            let mirror = &mut mirrors[index];
            let is_odd = mirror.observe(reading, sent, refused, &self.ledger, sizes);
            let stays_empty = !refused && mirror.stays_empty(reading, charged);
            let is_baseless = refused && mirror.is_empty_for_no_reason(is_odd, charged);
            if (is_odd && !costs_little) || stays_empty || is_baseless || mirror.is_exceeded_by(used, now) {
                mirror.doubt(now);
            }
        }
    }

    fn accepted(&mut self, flight: &mut Flight, readings: &[Reading], now: Time) {
        if self.refusals.follows_none(flight.sent.number) {
            self.crowding.accepted(flight.running_before);
        }
        let learned = &mut self.learned;
        learned.mirrors.retain_mut(|mirror| mirror.survives(readings));
        learned.hold.accepted(flight.sent.at);
        if !readings.is_empty() && learned.trust.are_headers_enforced(now) && !learned.has_inferred() {
            learned.trust.renew(now);
        }
        if let Some(slots) = &mut learned.slots {
            slots.succeeded(self.in_flight);
        }
        if flight.sent.settled.is_none() {
            // On average an open stream has produced half of its output, and the readings show that half.
            flight.streaming = flight.size.output / 2.0;
            self.streaming += flight.streaming;
        }
    }

    /// One refusal may be about one request, so it takes a run of them to park the account.
    fn shut_out(&mut self, flight: &Flight, quota: Option<&Failure>, now: Time) {
        let run = self.refusals.refused(flight.sent.number, true, now);
        if run.is_long || run.goes_on || self.learned.hold.is_parked() {
            self.refusals.blame_limit(run);
            self.learned.hold.park(quota, &flight.sent.demand, now);
        }
    }

    /// Some providers word one oversized request like any throttle.
    fn never_fits(&self, sent: &Sent, readings: &[Reading], named: Option<Limit>) -> bool {
        let (charges, least) = (self.charges(&sent.demand), self.least_charges(&sent.demand));
        let shown = readings.iter().any(|reading| {
            reading.limit.filter(|_| reading.resource != Resource::Requests).is_some_and(|limit| {
                let is_full = reading.remaining.high >= limit;
                limit < if is_full { charges[reading.resource] } else { least[reading.resource] }
            })
        });
        shown || named.is_some_and(|limit| least[limit.resource] > limit.amount)
    }

    /// What the provider has taken of `resource` in the last minute, calls in flight included.
    fn taken(&self, resource: Resource, now: Time) -> f64 {
        let refused = if resource == Resource::Requests { self.refused.sum(60.0, now) } else { 0.0 };
        self.last_minute(resource, now) - refused
    }

    /// Whether our own count stands at a limit that a refusal names.
    fn has_reached(&self, limit: &Limit, now: Time) -> bool {
        let tolerance = if limit.resource == Resource::Requests { 0.05 } else { 0.2 };
        let missing = (self.taken(limit.resource, now) - limit.amount).abs();
        limit.period == Period::Minute && missing <= tolerance * limit.amount && self.refusals.are_rare()
    }

    fn throttled(
        &mut self,
        flight: &Flight,
        readings: &[Reading],
        named: Option<NamedLimit>,
        throttle: &Throttle,
        now: Time,
    ) -> Comeback {
        let sent = &flight.sent;
        let named_rate = match named {
            Some(NamedLimit::Rate { resource, period, limit }) => {
                Some(Limit { resource, period, amount: limit, source: Source::Refusals })
            }
            _ => None,
        };
        self.refused.add(1.0, 60.0, now);
        if self.never_fits(sent, readings, named_rate) {
            return Comeback::NeverFits;
        }
        let run = self.refusals.refused(sent.number, throttle.count == 1, now);
        let is_count_sure = self.refusals.follows_none(sent.number) || self.in_flight == flight.running_before + 1;
        if is_count_sure && throttle.count == 1 {
            self.crowding.refused(flight.running_before);
        }
        let crowded_at = self.crowding.limit().filter(|limit| named.is_none() && flight.running_before >= *limit);
        let size = self.learned.sizes.cautious(&sent.demand);
        // The estimate may be low, so a counter that is merely close to it is taken for the cause.
        let is_empty = |mirror: &Mirror| {
            readings.iter().any(|reading| mirror.shows(reading) && reading.remaining.low < 1.5 * mirror.charge(&size))
        };
        let in_headers = self.learned.mirrors.iter().any(|mirror| mirror.is_proven() && is_empty(mirror));
        let explained =
            in_headers || throttle.is_certain || named_rate.is_some_and(|limit| self.has_reached(&limit, now));
        self.names_limits |= named_rate.is_some();
        let predicted = self.learned.trust.predicts_refusal(now)
            && self.refusals.are_rare()
            && (named.is_some() || !self.names_limits);
        let is_news = self.learned.hold.is_news(sent.at);
        if !(explained || predicted || crowded_at.is_some() || run.is_long || run.goes_on) {
            self.learned.pace.give_back(now);
            let is_near_a_limit = self.learned.has_inferred() || self.learned.trust.was_confirmed_lately(now);
            if named.is_none() && !is_near_a_limit {
                self.refusals.note_stray(throttle.count, now);
            }
            // If a limit was the cause after all, the next call is refused too.
            if is_news && self.learned.has_inferred() {
                self.learned.trust.end(now);
            }
            let least = if is_near_a_limit { REFUSED_NEAR_A_LIMIT } else { 0.0 };
            return Comeback::Alone { stray_share: self.refusals.share_besides_one().max(least) };
        }

        self.refusals.blame_limit(run);
        // Calls that were sent after it are about to be refused too.
        let running = (self.in_flight - 1).saturating_sub(self.refusals.unrefused_since(sent.number));
        let slots = match named {
            Some(NamedLimit::Concurrency) if is_count_sure => Some(flight.running_before),
            Some(NamedLimit::Concurrency) => self.learned.concurrency().max(Some(running)),
            _ => {
                let has_risen = |slots: Slots| named.is_none() && running > slots.limit;
                crowded_at.or(self.learned.slots.is_some_and(has_risen).then_some(running)).filter(|_| !explained)
            }
        };
        if let Some(slots) = slots.filter(|slots| *slots > 0) {
            // The next call goes when one of these ends, so there is nothing to pause for.
            self.learned.slots = Some(Slots::after_refusal(slots));
            self.learned.pace = Pace::default();
            self.learned.trust.confirm(false, now);
            return Comeback::InPlace;
        }
        self.learned.slots.take_if(|slots| named.is_none() && running < slots.limit);
        if is_news && !run.goes_on {
            self.learned.hold.stoppage = Stoppage::new(self.taken(Resource::Requests, now), self.window_opened, now);
        }
        let pause = self.learned.hold.throttled(sent.at, throttle, explained, now);
        if is_news {
            let mut has_counter = false;
            for index in 0..self.learned.mirrors.len() {
                let used = self.used_in_last_minute(self.learned.mirrors[index].resource, now);
                let mirror = &mut self.learned.mirrors[index];
                if is_empty(mirror) && !mirror.is_exceeded_by(used, now) {
                    mirror.confirm(&size, now);
                    has_counter = true;
                }
            }
            self.learned.trust.confirm(explained, now);
            if in_headers {
                self.learned.trust.note_headers_enforced(now);
            }
            if !has_counter && named != Some(NamedLimit::Concurrency) {
                self.infer_rate(sent, &size, named_rate, throttle, pause, now);
            }
        }
        // Where the pause may be about these very requests, others take their turn at probing it.
        if explained || throttle.count == 1 { Comeback::InPlace } else { Comeback::AtTheBack }
    }

    /// Learns from a refusal at a limit that no header shows.
    fn infer_rate(
        &mut self,
        sent: &Sent,
        size: &Size,
        named: Option<Limit>,
        throttle: &Throttle,
        pause: f64,
        now: Time,
    ) {
        let charges = self.charges_for(size);
        let named = named.filter(|limit| {
            // Headers outrank a refusal's words, and so does what the provider has really taken.
            let is_shown = self.learned.mirrors.iter().any(|mirror| mirror.overrules(limit));
            !is_shown && (limit.period != Period::Minute || self.taken(limit.resource, now) <= 2.2 * limit.amount)
        });
        let learned = &mut self.learned;
        let is_full = |stated: &Stated| stated.is_window() && stated.meter.level(now) < charges[stated.limit.resource];
        if learned.stated.iter().any(is_full) {
            learned.pace = Pace::default();
        } else {
            learned.pace.refused((self.ledger.latest() + 1).saturating_sub(sent.number), pause, now);
        }
        if let Some(limit) = named {
            let before = learned.take_stated(&limit);
            let charge = charges[limit.resource];
            learned.stated.push(Stated::after_refusal(before.as_ref(), limit, charge, throttle.delay, now));
        } else if let Some(window) = learned.hold.stoppage.window(now).map(Stated::window) {
            learned.take_stated(&window.limit);
            learned.stated.push(window);
            learned.pace = Pace::default();
            // The provider may only be having a bad minute, so the guess is tested before it holds a call.
            learned.trust.end(now);
            self.window_opened = now + pause;
        }
    }
}
