//! The rows that a replica knows, and when each is to be renewed.

use std::collections::BTreeSet;

use serde::Serialize;

use super::link::{Link, Membership, Standing};
use super::row_id::EVENT_RETENTION_SECS;
use super::{Incoming, MAX_EVENTS, Outgoing, Report, RowId, Stamp, View};
use crate::{FastHashMap, Replica, Time, encode};

/// How long a change waits at a replica that is alone, so that one report covers many.
const ALONE_REPORT_SECS: f64 = 0.025;
/// The other replicas on a machine follow a jump of its clock within this time.
const FOLLOW_JUMP_SECS: f64 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// The row was used, but has not changed.
    None,
    Soon,
    /// Another replica may be waiting for the change.
    Now,
}

impl Urgency {
    pub fn now_if(is_urgent: bool) -> Urgency {
        if is_urgent { Urgency::Now } else { Urgency::Soon }
    }
}

#[derive(Default)]
pub(crate) struct Links {
    me: Replica,
    links: FastHashMap<RowId, Link>,
    due: BTreeSet<(Time, RowId)>,
    parts: u64,
    pub standing: Standing,
    /// When this replica's time last jumped forward, and by how many seconds.
    pub last_jump: (Time, f64),
}

fn part_id(me: Replica, parts: &mut u64) -> String {
    *parts += 1;
    format!("{:x}.{parts:x}", me.0)
}

fn schedule(due: &mut BTreeSet<(Time, RowId)>, row: &RowId, link: &mut Link, at: Time) {
    if link.due.is_none_or(|due| at < due) {
        link.due.replace(at).map(|old| due.remove(&(old, row.clone())));
        due.insert((at, row.clone()));
    }
}

impl Links {
    pub fn new(me: Replica) -> Links {
        Links { me, ..Links::default() }
    }

    /// Records that this replica uses a row, and schedules its renewal.
    pub fn touch(&mut self, row: &RowId, urgency: Urgency, now: Time) -> &mut Membership {
        if !self.links.contains_key(row) {
            self.links.insert(row.clone(), Link::default());
        }
        let link = self.links.get_mut(row).expect("just inserted");
        let at = match urgency {
            Urgency::None if link.membership.is_some() && link.due.is_some() => None,
            _ if self.standing.is_alone => Some(now + ALONE_REPORT_SECS),
            Urgency::Now => Some(link.next_allowed()),
            _ => Some(link.reported_at + link.report_secs(row)),
        };
        at.into_iter().for_each(|at| schedule(&mut self.due, row, link, at));
        let member =
            link.membership.get_or_insert_with(|| Box::new(Membership::new(part_id(self.me, &mut self.parts))));
        member.used = now;
        member
    }

    /// Records that this replica has set a row's value.
    pub fn set(&mut self, row: &RowId, now: Time) {
        let link = self.links.entry(row.clone()).or_default();
        link.mark_changed(now);
        let at = if self.standing.is_alone { now + ALONE_REPORT_SECS } else { link.next_allowed() };
        schedule(&mut self.due, row, link, at);
    }

    pub fn add_event(&mut self, row: &RowId, event: &impl Serialize, urgency: Urgency, now: Time) -> &mut Membership {
        // Nobody reads the events of a row that is this busy.
        let is_read = self.links.get(row).is_none_or(|link| !link.has_skipped_events);
        let member = self.touch(row, if is_read { urgency } else { Urgency::Soon }, now);
        if is_read && member.events.len() < MAX_EVENTS as usize {
            member.events.push(encode(event));
        }
        member
    }

    /// Schedules a renewal by `at`, or as soon after as the row allows.
    pub fn renew_by(&mut self, row: &RowId, at: Time) {
        let link = self.links.entry(row.clone()).or_default();
        let at = at.max(link.next_allowed());
        schedule(&mut self.due, row, link, at);
    }

    pub fn next_allowed(&self, row: &RowId) -> Time {
        self.links.get(row).map(Link::next_allowed).unwrap_or_default()
    }

    /// Schedules a renewal of each row that has the others' gauges, which expire with no write to show it.
    pub fn renew_gauges(&mut self, now: Time) {
        self.renew_where(now, |link| link.has_peer_gauges);
    }

    pub fn renew_all(&mut self, now: Time) {
        self.renew_where(now, |_| true);
    }

    pub fn leave(&mut self, now: Time) {
        self.standing.is_leaving = true;
        self.renew_where(now, |link| link.membership.is_some() || link.due.is_some());
    }

    fn renew_where(&mut self, now: Time, is_selected: impl Fn(&Link) -> bool) {
        for (row, link) in self.links.iter_mut().filter(|(_, link)| is_selected(link)) {
            schedule(&mut self.due, row, link, now);
        }
    }

    /// Whether the row is up to date and in use, and so has had the chance of a lease.
    pub fn is_fresh(&self, row: &RowId, now: Time) -> bool {
        self.links.get(row).is_some_and(|link| link.is_fresh(row, now) && link.membership.is_some())
    }

    /// Takes a call's `fraction` of a limit from the lease. Returns whether the lease covers it.
    pub fn use_lease(&mut self, row: &RowId, fraction: f64, now: Time) -> bool {
        let is_fresh = self.is_fresh(row, now);
        let member = self.touch(row, Urgency::Soon, now);
        let is_covered = is_fresh && fraction <= member.lease;
        member.lease = (member.lease - fraction).max(0.0);
        (member.last_call, member.used_since_report) = (fraction, member.used_since_report + fraction);
        if is_covered && member.used_since_report > member.lease {
            self.touch(row, Urgency::Now, now);
        }
        is_covered
    }

    pub fn next_due(&self) -> Option<Time> {
        self.due.first().map(|(at, _)| *at)
    }

    /// Takes the rows in `required`, and up to `max_rows` of those that are due.
    pub fn take_due(&mut self, required: Vec<RowId>, max_rows: usize, now: Time) -> BTreeSet<RowId> {
        let horizon = if self.standing.is_alone { now + ALONE_REPORT_SECS } else { now };
        let due = self.due.iter().take_while(|(at, _)| *at <= horizon).take(max_rows);
        let rows: BTreeSet<_> = due.map(|(_, row)| row.clone()).chain(required).collect();
        for row in &rows {
            let due = self.links.entry(row.clone()).or_default().due.take();
            due.map(|at| self.due.remove(&(at, row.clone())));
        }
        rows
    }

    pub fn report(&mut self, row: &RowId, now: Time, describe: impl FnOnce(&mut Outgoing)) -> Report {
        let link = self.links.entry(row.clone()).or_default();
        if link.is_forgotten(now) {
            link.restart_part(part_id(self.me, &mut self.parts));
        }
        let report = link.report(row, self.standing, now, describe);
        // The others' parts must not expire before their replicas have followed the jump too.
        let (jumped_at, seconds) = self.last_jump;
        let lag = if now - jumped_at < FOLLOW_JUMP_SECS { seconds } else { 0.0 };
        Report { now: now + -lag, keep: report.keep + lag, ..report }
    }

    /// If the store has lost the row: starts it again, and returns true.
    pub fn restart_if_lost(&mut self, row: &RowId, view: &View, now: Time) -> bool {
        let Some(link) = self.links.get_mut(row).filter(|link| link.was_lost(view)) else { return false };
        link.restart(part_id(self.me, &mut self.parts));
        schedule(&mut self.due, row, link, now);
        true
    }

    /// Returns whether the other replicas should be asked to give back their leases.
    pub fn absorb(&mut self, row: &RowId, view: &View, now: Time, apply: impl FnOnce(&Incoming) -> f64) -> bool {
        let Some(link) = self.links.get_mut(row) else { return false };
        match link.absorb(row, view, self.standing.is_alone, now, apply) {
            Some(at) => schedule(&mut self.due, row, link, at),
            None => link.end_part(|| part_id(self.me, &mut self.parts)),
        }
        link.should_recall_leases
    }

    pub fn is_in_use(&self, row: &RowId) -> bool {
        self.links.get(row).is_some_and(|link| link.membership.is_some())
    }

    /// Sets the time up to which the local copy of a row is complete, for state that came from elsewhere.
    pub fn backdate(&mut self, row: &RowId, at: Time) {
        let link = self.links.entry(row.clone()).or_default();
        (link.viewed_at, link.changed) = (at, Stamp::at(at));
        schedule(&mut self.due, row, link, at);
    }

    /// Whether the store has confirmed all of this replica's totals.
    pub fn is_saved(&self) -> bool {
        self.links.iter().all(|(row, link)| *row == RowId::Fleet || link.is_saved())
    }

    /// When the report that brought the row's last view was made.
    pub fn viewed_at(&self, row: &RowId) -> Time {
        self.links.get(row).map(|link| link.viewed_at).unwrap_or_default()
    }

    /// Forgets the idle rows whose state is gone. A row of events stays until it has expired, so none is read twice.
    pub fn prune(&mut self, now: Time, has_state: impl Fn(&RowId) -> bool) {
        self.links.retain(|row, link| {
            let has_events = matches!(row, RowId::Subject(_) | RowId::Positions(_));
            link.due.is_some()
                || link.membership.is_some()
                || has_state(row)
                || (has_events && now - link.viewed_at < EVENT_RETENTION_SECS)
        });
    }
}
