//! What a replica knows of the fleet, and when a call must wait for the store.

use super::LimiterState;
use crate::sharing::{Incoming, Links, Outgoing, Urgency};
use crate::{BudgetRequest, CallId, Pool, PoolId, Report, Request, RowId, Stamp, Time, View};

/// How often the fleet's row is read.
const POLL_SECS: f64 = 0.2;
/// For a while after a suspect call it is read more often, since another replica may stop the caller.
const SUSPECT_POLL_SECS: f64 = 0.025;
const SUSPECT_SECS: f64 = 1.0;
/// How often the fleet's time is saved, so that it never goes back in a restart.
const SAVE_TIME_SECS: f64 = 30.0;
/// After a conversation has left its route's first target, replicas look up conversations for this long.
const MOVED_SECS: f64 = 3600.0;

#[derive(Debug, Default)]
pub(super) struct Fleet {
    /// The other replicas that the store counts.
    peers: u32,
    /// While the store is unreachable: the number of replicas that split each limit.
    pub partition: Option<u32>,
    /// Counts the views that showed other replicas.
    sightings: u64,
    /// The value of `sightings` when all rows were last read with no other replica running.
    loaded_at: Option<u64>,
    pub has_unread_notices: bool,
    pub has_new_evidence: bool,
    pub next_upkeep: Time,
    /// Seconds by which this replica's time is ahead of the store's clock, if that is more than a little.
    clock_offset: f64,
    moved_until: Time,
    suspect_until: Time,
    /// Another replica has saved queue positions, and some replica has a queue.
    peers_have_positions: bool,
    peers_have_moved: bool,
}

impl LimiterState {
    /// A report that only reads the fleet's row, for [`fleet_time`](LimiterState::fleet_time).
    pub fn clock_report() -> Report {
        let row = RowId::Fleet;
        Report { key: row.to_string(), index: row.index(), after: Stamp::MAX, ..Report::default() }
    }

    /// The time that the running replicas keep, which differs from the store's if that has jumped.
    pub fn fleet_time(view: &View) -> Time {
        let offset = view.gauges.get("clock") / view.gauges.get("replicas").max(1.0);
        (view.now + offset).max(Time(view.stamp.0))
    }

    pub fn set_clock_offset(&mut self, seconds: f64) {
        self.fleet.clock_offset = seconds;
    }

    /// Keeps the slots of calls in flight, after the time has jumped forward to `now`.
    pub fn follow_jump(&mut self, seconds: f64, now: Time) {
        self.links.iter_mut().for_each(|links| links.last_jump = (now, seconds));
        self.pools.values_mut().for_each(|pool| pool.postpone_leases(seconds));
    }

    pub fn join(&mut self, now: Time) {
        let Some(links) = &mut self.links else { return };
        links.touch(&RowId::Fleet, Urgency::Now, now).totals.add("joins", 1);
        links.renew_by(&RowId::Evidence, now);
    }

    /// Ends this replica's parts. Its calls in flight are charged their presumed cost.
    pub fn leave(&mut self, now: Time) {
        if std::mem::take(&mut self.fleet.has_new_evidence) {
            self.set_value(&RowId::Evidence, now);
        }
        self.links.iter_mut().for_each(|links| links.leave(now));
    }

    /// The number of replicas, this one included.
    pub fn replicas(&self) -> usize {
        self.fleet.partition.unwrap_or(self.fleet.peers + 1) as usize
    }

    /// Whether the store counts as many replicas as before the partition.
    pub fn have_all_returned(&self) -> bool {
        self.fleet.peers as usize + 1 >= self.replicas()
    }

    /// Restricts this replica to an equal share of every limit and budget, because the store is unreachable.
    pub fn enter_partition(&mut self) {
        if !self.is_partitioned() {
            self.set_share(Some(self.fleet.peers + 1));
            self.circuits.forget_peer_probes();
        }
    }

    pub fn is_partitioned(&self) -> bool {
        self.fleet.partition.is_some()
    }

    pub fn rejoin(&mut self) {
        self.set_share(None);
    }

    fn set_share(&mut self, replicas: Option<u32>) {
        self.fleet.partition = replicas;
        self.links.iter_mut().for_each(|links| links.standing.is_partitioned = replicas.is_some());
        self.pools.values_mut().for_each(|pool| pool.set_share(replicas));
        self.spend.set_share(replicas);
    }

    /// If this replica is the only one but may not know all that the others left: a number to pass to `finish_loading`
    /// once it has read every row that changed.
    pub fn needs_loading(&self) -> Option<u64> {
        Some(self.fleet.sightings).filter(|count| self.fleet.peers == 0 && self.fleet.loaded_at != Some(*count))
    }

    /// Makes a replica that is alone read the rows again, because something else has written to them.
    pub fn reload(&mut self) {
        self.fleet.sightings += 1;
    }

    pub fn finish_loading(&mut self, sightings: u64) {
        self.fleet.loaded_at = Some(sightings);
        self.update_standing();
    }

    pub(super) fn update_standing(&mut self) {
        if let Some(links) = &mut self.links {
            links.standing.is_alone = self.fleet.loaded_at == Some(self.fleet.sightings);
            links.standing.peers = self.fleet.peers;
        }
    }

    pub fn take_unread_notices(&mut self) -> bool {
        std::mem::take(&mut self.fleet.has_unread_notices)
    }

    /// Whether this replica has not heard from the store lately, although it has not failed: the process was paused.
    pub fn is_behind(&self, now: Time) -> bool {
        !self.is_partitioned()
            && self
                .links
                .as_ref()
                .is_some_and(|links| now - links.viewed_at(&RowId::Fleet) >= RowId::Fleet.timing().fresh)
    }

    /// Whether other replicas may be using the store, and it is reachable.
    pub fn has_peers(&self, now: Time) -> bool {
        !self.is_partitioned() && self.links.as_ref().is_some_and(|links| !links.standing.is_alone)
            || self.is_behind(now)
    }

    pub(super) fn shared_links(&mut self) -> Option<&mut Links> {
        self.links.as_mut().filter(|links| !links.standing.is_alone && self.fleet.partition.is_none())
    }

    /// Whether a retried call should be looked up among the queue positions that other replicas have saved.
    pub fn peers_have_positions(&self) -> bool {
        self.fleet.peers_have_positions && !self.is_partitioned()
    }

    pub(super) fn expect_stop(&mut self, now: Time) {
        if self.shared_links().is_some() && std::mem::replace(&mut self.fleet.suspect_until, now + SUSPECT_SECS) <= now
        {
            self.touch(&RowId::Fleet, Urgency::Now, now);
        }
    }

    /// Notes that a conversation is served by a fallback.
    pub fn note_moved_conversation(&mut self, now: Time) {
        if std::mem::replace(&mut self.fleet.moved_until, now + MOVED_SECS) <= now {
            self.touch(&RowId::Fleet, Urgency::Now, now);
        }
    }

    /// Whether any replica has lately served a conversation by a fallback.
    pub fn have_conversations_moved(&self, now: Time) -> bool {
        self.fleet.peers_have_moved || now < self.fleet.moved_until
    }

    /// The rows that must be renewed before a call that arrived at `since` is decided.
    pub fn rows_to_fetch(
        &mut self,
        call: Option<(PoolId, &Request)>,
        claim: Option<&BudgetRequest>,
        since: Time,
        now: Time,
    ) -> Vec<RowId> {
        if self.is_behind(now) {
            return vec![RowId::Fleet];
        }
        let Some(links) =
            self.links.as_mut().filter(|links| !links.standing.is_alone && self.fleet.partition.is_none())
        else {
            return Vec::new();
        };
        let (mut rows, mut reservations) = (Vec::new(), Vec::new());
        if let Some((pool, request)) = call {
            rows.extend([RowId::Pool(pool), RowId::Account(pool, request.account), RowId::Circuit(request.circuit)]);
            let may_be_reserved = request.need.is_some() || self.pools.get(&pool).is_some_and(Pool::has_reservations);
            reservations
                .extend((request.task != 0 && may_be_reserved).then_some(RowId::Reservation(pool, request.task)));
        }
        if let Some(claim) = claim {
            claim.budgets.iter().for_each(|budget| self.spend.note_limit(budget));
            let balances = || claim.budgets.iter().map(|budget| RowId::Balance(budget.spender.clone()));
            rows.extend(balances());
            // A task is refused for want of what others have reserved, so that must be up to date.
            reservations.extend(balances().filter(|_| claim.task_reservation.is_some()));
            let may_be_reserved = claim.task_reservation.is_some()
                || claim.budgets.iter().any(|budget| budget.counts(self.spend.balance(&budget.spender).all_reserved()));
            reservations.extend((claim.task != 0 && may_be_reserved).then_some(RowId::BudgetReservation(claim.task)));
        }
        rows.retain(|row| {
            let is_fresh = links.is_fresh(row, now);
            links.touch(row, Urgency::None, now);
            !is_fresh
        });
        // A task's last call may have gone through another replica a moment ago.
        rows.extend(reservations.into_iter().filter(|row| links.viewed_at(row) < since));
        rows
    }

    /// Takes an admitted call from this replica's leases. Returns the rows whose leases do not cover it. If there are
    /// any, the call is sent only if it is still valid once they are renewed.
    pub fn use_leases(
        &mut self,
        call: CallId,
        pool: Option<(PoolId, &Request)>,
        claim: Option<&BudgetRequest>,
        now: Time,
    ) -> Vec<RowId> {
        let is_behind = self.is_behind(now);
        let (true, Some(links)) = (self.has_peers(now), &mut self.links) else { return Vec::new() };
        let mut fractions = Vec::new();
        if let Some((id, request)) = pool {
            let used = self.pools.get(&id).map(|pool| pool.fractions_used(call, now)).unwrap_or_default();
            fractions.extend([RowId::Account(id, request.account), RowId::Pool(id)].into_iter().zip(used));
        }
        for (claim, budget) in claim.iter().flat_map(|claim| claim.budgets.iter().map(move |budget| (claim, budget))) {
            let fraction = if claim.task_reservation.is_some() { 1.0 } else { budget.fraction(claim.max_cost) };
            fractions.push((RowId::Balance(budget.spender.clone()), fraction));
        }
        fractions.retain(|(row, fraction)| !links.use_lease(row, *fraction, now) || is_behind);
        fractions.into_iter().map(|(row, _)| row).collect()
    }

    pub(super) fn report_fleet(&mut self, outgoing: &mut Outgoing) {
        let now = outgoing.now;
        outgoing.gauges.add("replicas", 1);
        outgoing.gauges.add("clock", self.fleet.clock_offset);
        outgoing.gauges.add("moved", u8::from(now < self.fleet.moved_until));
        if self.fleet.peers > 0 {
            outgoing.gauges.add("positions", u8::from(self.prune_saved_positions(now)));
            outgoing.gauges.add("queues", u8::from(self.pools.values().any(Pool::has_own_waiters)));
        }
        outgoing.poll_at = Some(now + if now < self.fleet.suspect_until { SUSPECT_POLL_SECS } else { POLL_SECS });
        if now.0 - outgoing.stored.0 > SAVE_TIME_SECS {
            outgoing.publish(Stamp::at(now), &());
        }
    }

    /// Asks every replica to read a row. If many are announced at once, some announcements are lost.
    pub(super) fn announce(&mut self, row: &RowId, now: Time) {
        if let Some(links) = self.shared_links() {
            links.add_event(&RowId::Fleet, &row.to_string(), Urgency::Now, now);
        }
    }

    /// Returns the rows that other replicas have announced.
    pub(super) fn absorb_fleet(&mut self, incoming: &Incoming) -> Vec<RowId> {
        let (fleet, gauges) = (&mut self.fleet, &incoming.gauges);
        fleet.peers = gauges.count("replicas");
        fleet.sightings += u64::from(fleet.peers > 0 || incoming.added.get("joins") > 0.5);
        fleet.has_unread_notices |= incoming.added.get("notices") != 0.0;
        fleet.peers_have_moved = gauges.count("moved") > 0;
        fleet.peers_have_positions = gauges.count("positions") > 0
            && (gauges.count("queues") > 0 || self.pools.values().any(Pool::has_own_waiters));
        incoming.events::<String>().filter_map(|key| RowId::parse(&key)).collect()
    }
}
