//! Makes the reports for the rows that are due, and applies the store's views.

use super::LimiterState;
use crate::sharing::{Incoming, Outgoing, Urgency};
use crate::{Affinity, Index, Pool, PoolId, Report, RowId, Spender, Stamp, Time, View};

/// The most rows in one renewal, besides those that calls wait for.
const MAX_ROWS: usize = 256;
/// How often the guards' statistics are saved, and unused rows forgotten. A fleet saves them less often.
const UPKEEP_SECS: f64 = 30.0;
const FLEET_UPKEEP_SECS: f64 = 120.0;

/// A value that was set longer ago than this is not announced.
const NEWS_SECS: f64 = 0.1;

/// One round trip to the store.
pub struct Renewal {
    rows: Vec<RowId>,
    pub reports: Vec<Report>,
}

/// What a renewal changed.
#[derive(Debug, Default)]
pub struct Renewed {
    /// The pools and budgets whose waiting calls need another look.
    pub pools: Vec<PoolId>,
    pub spenders: Vec<Spender>,
    /// The names of the pools whose breakers this replica has opened on learning of the others' failures.
    pub opened: Vec<String>,
    /// The rows that the store had lost. They are written again by the next renewal.
    pub lost: Vec<RowId>,
    /// The epoch of the fleet's row, if it was renewed.
    pub fleet_epoch: Option<u32>,
    /// The rows that other replicas have announced, and those that this one is to announce.
    to_read: Vec<RowId>,
    to_announce: Vec<RowId>,
}

impl LimiterState {
    /// When the next renewal is due.
    pub fn next_renewal(&self) -> Option<Time> {
        self.links.as_ref()?.next_due()
    }

    /// The earliest time for a renewal of `rows`. It is later than `now` only if many replicas wait for one of them.
    pub fn earliest_renewal(&self, rows: &[RowId], now: Time) -> Time {
        self.links.iter().flat_map(|links| rows.iter().map(|row| links.next_allowed(row))).fold(now, Time::max)
    }

    /// Schedules a renewal of each row in which other replicas had calls, leases or holds.
    pub fn request_gauges(&mut self, now: Time) {
        self.links.iter_mut().for_each(|links| links.renew_gauges(now));
    }

    /// Whether the store has confirmed all that this replica has used.
    pub fn is_saved(&self) -> bool {
        self.links.as_ref().is_none_or(|links| links.is_saved())
    }

    pub fn begin_renewal(&mut self, required: Vec<RowId>, now: Time) -> Renewal {
        self.upkeep(now);
        self.report_rows(required, now)
    }

    /// The next reports of a state that [`from_format_1`](LimiterState::from_format_1) made. It needs no views.
    pub fn next_import(&mut self, now: Time) -> Vec<Report> {
        self.report_rows(Vec::new(), now.max(self.next_renewal().unwrap_or(now))).reports
    }

    fn report_rows(&mut self, required: Vec<RowId>, now: Time) -> Renewal {
        let Some(mut links) = self.links.take() else { return Renewal { rows: Vec::new(), reports: Vec::new() } };
        let rows: Vec<_> = links.take_due(required, MAX_ROWS, now).into_iter().collect();
        let reports = rows.iter().map(|row| links.report(row, now, |outgoing| self.describe(row, outgoing))).collect();
        self.links = Some(links);
        Renewal { rows, reports }
    }

    /// Schedules the rows of a failed renewal again.
    pub fn fail_renewal(&mut self, renewal: Renewal, now: Time) {
        self.links.iter_mut().for_each(|links| renewal.rows.iter().for_each(|row| links.renew_by(row, now)));
    }

    pub fn finish_renewal(&mut self, renewal: Renewal, views: &[View], now: Time) -> Renewed {
        let mut renewed = Renewed::default();
        let Some(mut links) = self.links.take() else { return renewed };
        for ((row, report), view) in renewal.rows.into_iter().zip(renewal.reports).zip(views) {
            if links.restart_if_lost(&row, view, now) {
                match &row {
                    RowId::Fleet => links.renew_all(now),
                    RowId::Balance(spender) => self.spend.restore_balance(spender),
                    RowId::Pool(id) => {
                        self.pools.get_mut(id).into_iter().for_each(Pool::restore);
                        links.touch(&row, Urgency::Now, now);
                    }
                    _ => {}
                }
                renewed.lost.push(row);
                continue;
            }
            let known_spenders = renewed.spenders.len();
            let needs_leases = links.absorb(&row, view, now, |incoming| self.apply(&row, incoming, &mut renewed));
            // The first part of these rows' stamps is the time of the last pause, lesson or change of a breaker.
            let is_news = matches!(row, RowId::Account(..) | RowId::Circuit(_))
                && report.value.is_some()
                && now.0 - report.stamp.0 < NEWS_SECS;
            renewed.to_announce.extend((needs_leases || is_news).then(|| row.clone()));
            match row {
                RowId::Fleet => renewed.fleet_epoch = Some(view.epoch),
                RowId::Circuit(id) if self.circuits.take_change(id).is_some() => {
                    links.set(&row, now);
                    let pool = self.pools.values().find(|pool| pool.circuits().any(|circuit| circuit == id));
                    renewed
                        .opened
                        .extend(pool.filter(|_| self.circuits.is_open(id)).map(|pool| pool.spec().name.clone()));
                }
                // What another replica has charged for the job is in the balances.
                RowId::Job(_) => renewed.spenders[known_spenders..].iter().for_each(|spender| {
                    links.renew_by(&RowId::Balance(spender.clone()), now);
                }),
                _ => {}
            }
            // The others are told only now, so that they find the row when they look.
            if report.index == Some(Index::Notices) && report.value.is_some() && !links.standing.is_alone {
                links.touch(&RowId::Fleet, Urgency::Now, now).totals.add("notices", 1);
            }
        }
        for row in &renewed.to_read {
            if matches!(row, RowId::Balance(_) | RowId::Pool(_)) || links.is_in_use(row) {
                links.renew_by(row, now);
            }
        }
        self.links = Some(links);
        self.update_standing();
        renewed.to_announce.iter().for_each(|row| self.announce(row, now));
        renewed.pools.sort_unstable();
        renewed.pools.dedup();
        // Applying a view can itself change a pool or a budget. These mark the rows of such changes.
        renewed.pools.iter().for_each(|pool| _ = self.with_pool(*pool, now, |_| ()));
        self.with_ledger(Urgency::Now, now, |_| ());
        renewed
    }

    fn describe(&mut self, row: &RowId, outgoing: &mut Outgoing) {
        match row {
            RowId::Fleet => self.report_fleet(outgoing),
            RowId::Pool(id) | RowId::Account(id, _) | RowId::Reservation(id, _) => {
                match (self.pools.get_mut(id), row) {
                    (Some(pool), RowId::Account(_, account)) => pool.report_account(*account, outgoing),
                    (Some(pool), RowId::Reservation(_, task)) => pool.report_reservation(*task, outgoing),
                    (Some(pool), _) => pool.report(outgoing),
                    (None, _) => outgoing.report.after = Stamp::default(),
                }
            }
            RowId::Circuit(id) => self.circuits.report(*id, outgoing),
            RowId::Balance(spender) => self.spend.report_balance(spender, outgoing),
            RowId::BudgetReservation(task) => self.spend.report_reservation(*task, outgoing),
            RowId::Job(key) => self.spend.report_job(*key, outgoing),
            RowId::Stop(id) => self.guards.report_stop(*id, outgoing),
            RowId::Subject(id) => self.guards.report_subject(*id, outgoing),
            RowId::Evidence => {
                let now = outgoing.now;
                outgoing.publish_if_changed(|| self.guards.evidence(now));
                // Only a replica that is starting reads them.
                if outgoing.as_of > Time::default() {
                    outgoing.report.after = Stamp::MAX;
                }
            }
            RowId::Positions(_) => {}
            RowId::Affinity(conversation) => outgoing.publish_if_changed(|| self.affinities.peek(conversation)),
        }
    }

    /// Returns the fraction of the row's limit that is left.
    fn apply(&mut self, row: &RowId, incoming: &Incoming, renewed: &mut Renewed) -> f64 {
        match row {
            RowId::Fleet => renewed.to_read = self.absorb_fleet(incoming),
            RowId::Pool(id) | RowId::Account(id, _) | RowId::Reservation(id, _) => {
                if matches!(row, RowId::Pool(_))
                    && !self.pools.contains_key(id)
                    && let Some(pool) = Pool::from_row(self.me, incoming)
                {
                    self.insert_pool(*id, pool);
                }
                let Some(pool) = self.pools.get_mut(id) else { return 1.0 };
                renewed.pools.push(*id);
                match row {
                    RowId::Account(_, account) => return pool.absorb_account(*account, incoming),
                    RowId::Reservation(_, task) => pool.absorb_reservation(*task, incoming),
                    _ => {
                        let room = pool.absorb(incoming);
                        renewed.to_announce.extend(pool.has_passed_milestone(incoming.now).then(|| row.clone()));
                        return room;
                    }
                }
            }
            RowId::Circuit(id) => {
                if self.circuits.absorb(*id, incoming) {
                    let pools = self.pools.values_mut().filter(|pool| pool.circuits().any(|circuit| circuit == *id));
                    pools.for_each(Pool::restart_ramp_up);
                }
            }
            RowId::Balance(spender) => {
                renewed.spenders.push(spender.clone());
                let (room, has_passed_milestone) = self.spend.absorb_balance(spender, incoming);
                renewed.to_announce.extend(has_passed_milestone.then(|| row.clone()));
                return room;
            }
            RowId::BudgetReservation(task) => self.spend.absorb_reservation(*task, incoming),
            RowId::Job(key) => renewed.spenders.extend(self.spend.absorb_job(*key, incoming)),
            RowId::Stop(id) => self.guards.absorb_stop(*id, incoming),
            RowId::Subject(id) => self.guards.absorb_subject(*id, incoming),
            RowId::Evidence => self.guards.restore(Vec::new(), incoming.value().unwrap_or_default()),
            RowId::Positions(fingerprint) => self.absorb_positions(*fingerprint, incoming),
            RowId::Affinity(conversation) => {
                let is_later = |stored: &Affinity| self.affinity(*conversation).is_none_or(|own| stored.at > own.at);
                let later = incoming.value::<Option<Affinity>>().flatten().filter(is_later);
                self.affinities.extend(later.map(|affinity| (*conversation, affinity)));
            }
        }
        1.0
    }

    fn upkeep(&mut self, now: Time) {
        self.with_ledger(Urgency::Soon, now, |ledger| ledger.sweep(now));
        let Some(links) = self.links.as_mut().filter(|_| now >= self.fleet.next_upkeep) else { return };
        self.fleet.next_upkeep = now + if links.standing.is_alone { UPKEEP_SECS } else { FLEET_UPKEEP_SECS };
        if std::mem::take(&mut self.fleet.has_new_evidence) {
            links.set(&RowId::Evidence, now);
        }
        links.prune(now, |row| match row {
            RowId::Fleet | RowId::Evidence => true,
            RowId::Pool(id) => self.pools.contains_key(id),
            RowId::Account(id, account) => self.pools.get(id).is_some_and(|pool| pool.has_account(*account)),
            RowId::Reservation(id, task) => self.pools.get(id).is_some_and(|pool| pool.has_reservation_for(*task)),
            RowId::Circuit(id) => self.circuits.is_known(*id),
            RowId::Balance(spender) => self.spend.has_balance(spender),
            RowId::BudgetReservation(task) => self.spend.has_reservation(*task),
            RowId::Job(key) => self.spend.job(*key).is_some(),
            RowId::Stop(id) => self.guards.stop_by_subject(*id, now).is_some(),
            RowId::Subject(_) | RowId::Positions(_) | RowId::Affinity(_) => false,
        });
    }
}
