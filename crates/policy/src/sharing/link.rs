//! One replica's side of one row: its part, its lease, and what it last saw.

use super::row_id::Timing;
use super::{Counts, Incoming, MAX_EVENTS, Outgoing, Part, Report, RowId, Stamp, View};
use crate::Time;

const HEARTBEATS_PER_LIFETIME: f64 = 4.0;
/// How long the store remembers an expired part, in case its replica was only cut off, and a part that has ended.
const LOST_PART_SECS: f64 = 86_400.0;
const ENDED_PART_SECS: f64 = 60.0;
/// A replica that is alone stops renewing a row this long after its last use.
const ALONE_LINGER_SECS: f64 = 2.0;
/// A replica leases at most this share of its equal part of what is left of a limit.
const LEASE_SHARE: f64 = 0.5;
/// While less than this share of a limit is used, changes are reported less often.
const CALM_SHARE: f64 = 0.5;
/// Replicas that wait for one row together renew it at most this often.
const MAX_RENEWALS_PER_SEC: f64 = 2000.0;

/// This replica's place in the fleet.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Standing {
    /// No other replica uses the store, and this one has read all that earlier ones left.
    pub is_alone: bool,
    pub is_leaving: bool,
    pub is_partitioned: bool,
    pub peers: u32,
}

/// The state of a row that this replica is using.
#[derive(Debug, Default)]
pub(crate) struct Membership {
    id: String,
    pub used: Time,
    pub totals: Counts,
    /// The part as last sent, and as the store last confirmed it.
    sent: Part,
    confirmed: Part,
    pub events: Vec<Vec<u8>>,
    /// The fraction of the limit that may still be used without asking the store.
    pub lease: f64,
    /// The fractions that calls have used since the last report, and that the last call used.
    pub used_since_report: f64,
    pub last_call: f64,
    poll_at: Option<Time>,
    is_ending: bool,
}

impl Membership {
    pub(super) fn new(id: String) -> Membership {
        Membership { id, ..Membership::default() }
    }
}

#[derive(Debug, Default)]
pub(super) struct Link {
    pub membership: Option<Box<Membership>>,
    pub due: Option<Time>,
    pub reported_at: Time,
    /// When the report that brought the last view was made.
    pub viewed_at: Time,
    /// When this replica last set the row's value.
    pub changed: Stamp,
    pub has_peer_gauges: bool,
    pub has_skipped_events: bool,
    has_peer_events: bool,
    /// At the last view, calls waited here while other replicas held leases.
    needed_leases: bool,
    /// The last view was the first to show that.
    pub should_recall_leases: bool,
    epoch: u32,
    version: u64,
    stored: Stamp,
    /// The stamp that the value had when the store lost the row.
    restored: Stamp,
    peer_totals: Counts,
    events_seen: u64,
    /// As last seen: the fractions of the limit that are used and that others have leased, and how many others hold a
    /// lease or wait.
    used: f64,
    leased: f64,
    users: u32,
    contenders: u32,
}

impl Link {
    pub fn is_fresh(&self, row: &RowId, now: Time) -> bool {
        now - self.viewed_at < row.timing().fresh
    }

    /// The earliest time for an urgent renewal.
    pub fn next_allowed(&self) -> Time {
        self.reported_at + f64::from(self.contenders) / MAX_RENEWALS_PER_SEC
    }

    pub fn is_saved(&self) -> bool {
        self.membership.as_ref().is_none_or(|member| member.totals == member.confirmed.totals)
    }

    /// Whether the store may have forgotten this replica's part, so that restating it would count it twice.
    pub fn is_forgotten(&self, now: Time) -> bool {
        let is_old = |member: &Membership| now - member.confirmed.expires > LOST_PART_SECS / 2.0;
        self.membership.as_deref().is_some_and(|member| member.confirmed.sequence > 0.0 && is_old(member))
    }

    /// Goes on under a new id, with only the totals that the store has not confirmed.
    pub fn restart_part(&mut self, id: String) {
        let Some(member) = &mut self.membership else { return };
        self.peer_totals.add_all(&member.confirmed.totals, 1.0);
        member.totals.add_all(&member.confirmed.totals, -1.0);
        (member.id, member.sent, member.confirmed, member.lease) = (id, Part::default(), Part::default(), 0.0);
    }

    /// Forgets all that was seen of a row that the store has lost.
    pub fn restart(&mut self, id: String) {
        self.restart_part(id);
        self.restored = self.restored.max(self.stored);
        (self.stored, self.epoch) = (Stamp::default(), 0);
        (self.peer_totals, self.events_seen, self.version) = Default::default();
    }

    pub fn was_lost(&self, view: &View) -> bool {
        self.epoch != 0 && self.epoch != view.epoch
    }

    /// How long a change may wait, so that one report covers many.
    pub fn report_secs(&self, row: &RowId) -> f64 {
        let Timing { report: (usual, calm), .. } = row.timing();
        let has_limit = self.membership.as_ref().is_some_and(|member| member.last_call > 0.0);
        let is_calm = match row {
            RowId::Subject(_) => !self.has_peer_events,
            // A limit that is not known yet may be reached at any moment.
            RowId::Account(..) if !has_limit => false,
            _ => self.used < CALM_SHARE && self.contenders == 0,
        };
        if is_calm { calm } else { usual }
    }

    fn lease_to_ask_for(&self, users: u32, last_call: f64) -> f64 {
        let share = (LEASE_SHARE * (1.0 - self.used) / f64::from(users + 1)).min(1.0 - self.used - self.leased);
        // A power of two changes rarely, so most renewals need not restate the part.
        let lease = share.max(0.0).log2().floor().exp2();
        if lease >= last_call.max(1e-6) { lease } else { 0.0 }
    }

    pub fn report(
        &mut self,
        row: &RowId,
        Standing { is_alone, is_leaving, is_partitioned, peers }: Standing,
        now: Time,
        describe: impl FnOnce(&mut Outgoing),
    ) -> Report {
        let mut no_totals = Counts::default();
        let is_stale = !is_alone && !self.is_fresh(row, now);
        let (asked, last_call) =
            self.membership.as_ref().map_or((0.0, 0.0), |member| (member.sent.gauges.get("lease"), member.last_call));
        // Other replicas may be asking for their first lease at the same time.
        let lease = self.lease_to_ask_for(if asked == 0.0 { peers } else { self.users }, last_call);
        let linger = if is_alone { ALONE_LINGER_SECS } else { row.timing().linger };
        let is_idle = self.membership.as_ref().is_none_or(|member| now - member.used >= linger);
        let mut outgoing = Outgoing {
            is_late: is_stale || is_partitioned,
            is_idle,
            is_alone,
            totals: self.membership.as_mut().map_or(&mut no_totals, |member| &mut member.totals),
            peer_totals: &self.peer_totals,
            stored: self.stored,
            as_of: if is_alone { now } else { self.viewed_at },
            is_stale,
            now,
            gauges: Counts::default(),
            if_lost: Counts::default(),
            rank: None,
            wants_lease: false,
            poll_at: None,
            changed: self.changed.max(self.restored),
            report: Report {
                key: row.to_string(),
                index: row.index(),
                now,
                epoch: self.epoch,
                version: self.version,
                keep: row.retention(now),
                after: Stamp::MAX,
                seen: self.events_seen,
                ..Report::default()
            },
        };
        describe(&mut outgoing);
        let Outgoing { mut gauges, mut if_lost, rank, wants_lease, poll_at, mut report, .. } = outgoing;
        self.reported_at = now;
        let Some(member) = &mut self.membership else { return report };
        gauges.round();
        if_lost.round();
        member.is_ending = is_leaving || (gauges.is_empty() && poll_at.is_none() && is_idle);
        let lease = if wants_lease && !is_alone && !member.is_ending { lease } else { 0.0 };
        gauges.add("lease", lease);
        gauges.add("users", u8::from(lease > 0.0));
        gauges.add("contenders", u8::from(rank.is_some()));
        (member.lease, member.used_since_report, member.poll_at) = (member.lease.min(lease), 0.0, poll_at);
        let lifetime = row.timing().lifetime;
        let (expires, keep) = if member.is_ending { (now, ENDED_PART_SECS) } else { (now + lifetime, LOST_PART_SECS) };
        if member.is_ending {
            gauges = if_lost.clone();
        }
        let Part { totals: old_totals, gauges: old_gauges, rank: old_rank, .. } = &member.confirmed;
        let is_confirmed = member.sent.sequence == member.confirmed.sequence;
        let is_unchanged = is_confirmed && (&member.totals, &gauges, &rank) == (old_totals, old_gauges, old_rank);
        let is_empty = member.sent.sequence == 0.0;
        let needs_heartbeat = !is_empty && expires - member.confirmed.expires >= lifetime / HEARTBEATS_PER_LIFETIME;
        if !is_unchanged || needs_heartbeat || (member.is_ending && !is_empty) {
            let (id, sequence, totals) = (member.id.clone(), member.sent.sequence + 1.0, member.totals.clone());
            member.sent = Part { id, sequence, totals, gauges, if_lost, rank, expires, keep };
            report.parts.push(member.sent.clone());
        }
        report.author = member.id.clone();
        report.events = std::mem::take(&mut member.events);
        report
    }

    /// Passes a view to `apply`, which returns the fraction of the limit that is left. Returns when to renew next.
    pub fn absorb(
        &mut self,
        row: &RowId,
        view: &View,
        is_alone: bool,
        now: Time,
        apply: impl FnOnce(&Incoming) -> f64,
    ) -> Option<Time> {
        let no_part = Part::default();
        let own = self.membership.as_ref().map_or(&no_part, |member| &member.sent);
        let (peer_totals, gauges) = (view.totals.clone().minus(&own.totals), view.gauges.clone().minus(&own.gauges));
        let unseen = view.event_count.saturating_sub(self.events_seen);
        self.has_skipped_events = self.events_seen > 0 && unseen > MAX_EVENTS && view.events.is_empty();
        let incoming = Incoming {
            totals: &view.totals,
            added: peer_totals.clone().minus(&self.peer_totals),
            gauges,
            position: view.position,
            stamp: view.stamp,
            previous: (is_alone || self.is_fresh(row, now)).then_some(self.viewed_at),
            now,
            // A value that this replica set while the report was on its way is later than the row's.
            value: view.value.as_deref().filter(|_| self.changed <= view.stamp),
            events: &view.events,
        };
        (self.used, self.leased) = (1.0 - apply(&incoming), incoming.gauges.get("lease"));
        self.has_peer_events |= !view.events.is_empty();
        let is_waiting = own.rank.is_some() || own.gauges.count("waiting") > 0;
        let needs_leases = is_waiting && self.leased > 0.0;
        self.should_recall_leases = needs_leases && !self.needed_leases;
        self.needed_leases = needs_leases;
        (self.users, self.contenders) = (incoming.gauges.count("users"), incoming.gauges.count("contenders"));
        let are_others_waiting = self.contenders > 0 || incoming.gauges.count("waiting") > 0;
        self.has_peer_gauges = !incoming.gauges.is_empty();
        (self.epoch, self.version) = (view.epoch, view.version);
        (self.stored, self.events_seen) = (view.stamp, view.event_count);
        (self.peer_totals, self.viewed_at) = (peer_totals, self.reported_at);
        let (room, report_secs) = (1.0 - self.used - self.leased, self.report_secs(row));
        let member = self.membership.as_mut()?;
        member.confirmed = member.sent.clone();
        let asked = member.sent.gauges.get("lease");
        member.lease = if room >= asked { (asked - member.used_since_report).max(0.0) } else { 0.0 };
        if member.is_ending {
            return None;
        }
        let Timing { poll, linger, lifetime, .. } = row.timing();
        let poll_secs = if asked > 0.0 && (are_others_waiting || room < asked) {
            // Other replicas wait for the lease, or it was too large.
            0.0
        } else if now - member.used >= linger {
            poll.max(lifetime / HEARTBEATS_PER_LIFETIME / 2.0)
        } else {
            poll.max(report_secs)
        };
        let poll_at = member.poll_at.map_or(now + poll_secs, |at| at.min(now + poll_secs));
        Some(poll_at.max(self.next_allowed()))
    }

    /// Completes a part whose last report the store has taken. A row that was used again meanwhile gets a new part.
    pub fn end_part(&mut self, new_id: impl FnOnce() -> String) {
        if self.membership.is_some() {
            self.restart_part(new_id());
            self.membership.take_if(|_| self.due.is_none());
        }
    }

    pub fn mark_changed(&mut self, now: Time) {
        self.changed = Stamp(now.0.max(self.changed.max(self.stored).0 + 1e-6), 0.0);
    }
}
