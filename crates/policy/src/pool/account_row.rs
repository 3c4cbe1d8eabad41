//! An account's row in the store, which shares its calls and what was learned from them.
//!
//! Each replica learns from its own replies, and counts the others' calls from the row's totals. It publishes what it
//! knows at once after a *lesson* (a new limit, a pause, or the end of one), and otherwise about once a second.

use serde::{Deserialize, Serialize};

use super::account::{AccountState, LearnedLimits};
use super::derived::DerivedMeters;
use super::peer_calls::{CHECKPOINT_SECS, Checkpoint, Group, PeerMeters, Units, scale};
use super::{Account, Pool};
use crate::demand::Size;
use crate::sharing::{Incoming, Outgoing};
use crate::{Rolling, Stamp, Time};

const UNITS: [&str; 6] = ["requests", "input", "uncached", "by_characters", "output", "cap"];

pub(super) fn units_of(size: &Size) -> Units {
    [size.requests, size.input, size.uncached, size.by_characters, size.output, size.cap]
}

fn size_of([requests, input, uncached, by_characters, output, cap]: Units) -> Size {
    Size { requests, input, uncached, by_characters, output, cap }
}

/// How much an account's state knows, compared with other replicas'.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Knowledge {
    lesson_at: Time,
    /// When the provider last replied, to this replica or to the one whose state it took.
    pub reply_at: Time,
    pub reset_at: Time,
    /// Since the last report: the calls that were throttled, and those that were accepted during a gradual start.
    pub throttled: f64,
    pub accepted: f64,
    /// The others' part of the account's `streaming`.
    peer_streaming: f64,
}

impl Knowledge {
    pub fn note_lesson(&mut self, now: Time) {
        self.lesson_at = now.max(self.lesson_at + 1e-6);
    }
}

#[derive(Serialize, Deserialize)]
struct StoredAccount<T> {
    learned: T,
    reset_at: Time,
    charged: [Rolling; 4],
}

struct AccountMeters<'a> {
    account: Account,
    state: &'a mut AccountState,
    shadow: &'a mut DerivedMeters,
    /// How long the calls are taken to have waited.
    waited: f64,
    /// The numbers of the groups that were sent.
    numbers: Vec<u64>,
}

impl PeerMeters for AccountMeters<'_> {
    fn send(&mut self, estimate: Units, at: Time) -> u64 {
        let (total, each) = (size_of(estimate), size_of(scale(estimate, estimate[0].recip())));
        let charges = self.state.charges_for(&total);
        self.shadow.of_owner_mut(Some(self.account)).for_each(|(limit, meter)| meter.take(charges[limit.resource], at));
        *self.numbers.push_mut(self.state.send_for_peers(&total, &each, self.waited, at))
    }

    fn settle(&mut self, group: Group, actual: Units, now: Time) {
        let extra =
            self.state.settle_for_peers(group.number, group.at, &size_of(group.estimate), &size_of(actual), now);
        let shadows = self.shadow.of_owner_mut(Some(self.account));
        shadows.for_each(|(limit, meter)| meter.correct(extra[limit.resource], group.at, now));
    }

    fn adjust(&mut self, amount: Units, is_late: bool, now: Time) {
        if amount.iter().any(|amount| amount.abs() > 1e-3) {
            self.state.adjust(&size_of(amount), is_late, now);
        }
    }
}

impl AccountState {
    fn adopt(&mut self, checkpoint: Checkpoint<StoredAccount<LearnedLimits>>, incoming: &Incoming) {
        let (now, Stamp(lesson_at, reply_at)) = (incoming.now, incoming.stamp);
        let is_lesson = lesson_at > self.knowledge.lesson_at.0;
        if !is_lesson && incoming.stamp <= Stamp(self.knowledge.lesson_at.0, self.knowledge.reply_at.0) {
            return;
        }
        let (used, late) = self.peer_calls.used_since(&checkpoint.totals, &UNITS, incoming);
        let later = checkpoint.spread(used, now);
        let StoredAccount { learned, reset_at, charged } = checkpoint.state;
        let later: Vec<_> = later.collect();
        if incoming.previous.is_none() {
            self.charged = charged;
            later.iter().for_each(|(at, used)| self.count_charges(&size_of(*used), *at));
        }
        let own = std::mem::replace(&mut self.learned, learned);
        let pause_state = self.learned.pause_state.clone();
        for (at, used) in later.into_iter().filter(|(at, _)| !pause_state.covers_peer_calls(*at)) {
            self.adjust(&size_of(used), false, at);
            if used[0] > 0.0 {
                self.learned.inferred_rate.take(used[0], 0.0, CHECKPOINT_SECS, at);
            }
        }
        if late[0] > 0.0 {
            self.adjust(&size_of(late), true, now.min(checkpoint.at + CHECKPOINT_SECS));
        }
        self.learned.last_sent = self.learned.last_sent.max(own.last_sent);
        let has_later_reading = own.latest_reading() > self.learned.latest_reading();
        if has_later_reading && !is_lesson && incoming.previous.is_some() {
            self.learned.estimators = own.estimators;
        } else {
            self.learned.estimators.iter_mut().for_each(|estimator| estimator.rebase(&self.unconfirmed));
        }
        self.knowledge = Knowledge { lesson_at: Time(lesson_at), reply_at: Time(reply_at), reset_at, ..self.knowledge };
        if own.pause_state.outlasts(&self.learned.pause_state, reset_at, now) {
            // The other replica had not heard of this pause, and has overwritten it.
            self.learned.pause_state = own.pause_state;
            self.knowledge.note_lesson(now);
        } else if incoming.previous.is_none() && self.in_flight == 0 {
            self.learned.pause_state.restart_ramp_up();
        }
    }
}

impl Pool {
    pub(crate) fn has_account(&self, account: Account) -> bool {
        self.accounts.contains_key(&account)
    }

    pub(crate) fn report_account(&mut self, account: Account, outgoing: &mut Outgoing) {
        let Some(state) = self.accounts.get_mut(&account) else {
            outgoing.report.after = Stamp::default();
            return;
        };
        state.peer_calls.report(&UNITS, outgoing);
        let knowledge = &mut state.knowledge;
        outgoing.totals.add("throttled", std::mem::take(&mut knowledge.throttled));
        outgoing.totals.add("accepted", std::mem::take(&mut knowledge.accepted));
        let running = state.in_flight - state.peer_calls.running;
        outgoing.gauges.add("running", running);
        if running > 0 {
            outgoing.gauges.add("streaming", (state.streaming - knowledge.peer_streaming).round().max(0.0));
        }
        state.turns.report(&self.queue.loads_of(account), self.next_check, outgoing);
        self.reservations.report(Some(account), state.learned.reliable_meters(), &mut outgoing.gauges);
        let Knowledge { lesson_at, reply_at, reset_at, .. } = *knowledge;
        let after_secs = if outgoing.is_stale { 0.0 } else { CHECKPOINT_SECS };
        outgoing.report.after = Stamp(lesson_at.0, reply_at.0 + after_secs);
        let publish_secs = if running == 0 && state.peer_calls.running == 0 { 0.0 } else { CHECKPOINT_SECS };
        if Stamp(lesson_at.0, (reply_at.0 - publish_secs).max(0.0)) > outgoing.stored {
            let checkpoint =
                Checkpoint::new(StoredAccount { learned: &state.learned, reset_at, charged: state.charged }, outgoing);
            outgoing.publish(Stamp(lesson_at.0, reply_at.0), &checkpoint);
        }
    }

    /// Returns the fraction of the learned limits that is left.
    pub(crate) fn absorb_account(&mut self, account: Account, incoming: &Incoming) -> f64 {
        let now = incoming.now;
        self.open_account(account);
        let state = self.accounts.get_mut(&account).expect("just opened");
        let paused_before = state.learned.pause_state.paused_until();
        let waited = incoming.previous.filter(|_| state.turns.waiting() > 0).map_or(0.0, |at| now.since(at) + 0.1);
        let mut peer_calls = std::mem::take(&mut state.peer_calls);
        let own_running = state.in_flight - peer_calls.running;
        let shadow = &mut self.reservations.shadow;
        let mut meters = AccountMeters { account, state, shadow, waited, numbers: Vec::new() };
        let calls = peer_calls.absorb(&UNITS, incoming, &mut meters);
        let AccountMeters { state, numbers, .. } = meters;
        (state.in_flight, state.peer_calls) = (own_running + peer_calls.running, peer_calls);
        let peer_streaming = incoming.gauges.get("streaming").max(0.0);
        state.streaming = (state.streaming - state.knowledge.peer_streaming).max(0.0) + peer_streaming;
        state.knowledge.peer_streaming = peer_streaming;
        state.turns.absorb(incoming, calls);
        if incoming.previous.is_some() {
            let is_at_limit = incoming.stamp.0 > state.knowledge.lesson_at.0;
            state.record_peer_refusals(incoming.added.get("throttled"), calls, &numbers, is_at_limit, now);
            state.learned.pause_state.advance_ramp(incoming.added.get("accepted"));
        } else {
            state.unconfirmed.note_gap(now);
        }
        if let Some(checkpoint) = incoming.value() {
            state.adopt(checkpoint, incoming);
        }
        self.newly_paused |= state.learned.pause_state.paused_until() > paused_before;
        if state.knowledge.lesson_at.0 > incoming.stamp.0 {
            self.touch(account, true);
        }
        self.note_contest(calls, now);
        self.reservations.absorb(Some(account), &incoming.gauges, now);
        self.room(Some(account), now)
    }
}
