//! The task that renews this replica's rows in the store, and answers the calls that wait for a renewal.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tidegate_policy::{Index, RowId, Time};
use tidegate_store::{Cursor, Store, StoreError, WallClock};
use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Limiter;
use super::clock_sync::ClockSync;
use crate::background::catch_panic;
use crate::{Event, Problem};

const RETRY_DELAY: Duration = Duration::from_millis(250);
/// After an outage, a replica keeps to its share of limits until all the others are back, within these bounds.
const MIN_REJOIN_SECS: f64 = 0.75;
const MAX_REJOIN_SECS: f64 = 3.0;
/// A renewal that fails after this long was probably interrupted by a pause of this process.
const PAUSE_SECS: f64 = 2.0;

pub(crate) struct Renewer {
    pub(super) limiter: Arc<Limiter>,
    pub(super) store: Arc<dyn Store>,
    pub(super) clock: ClockSync,
    cursors: BTreeMap<Index, Cursor>,
    /// When the store came back, until this replica stops keeping to its share.
    rejoining_since: Option<Time>,
    /// The store has lost the fleet's row, which has not been written again yet.
    was_emptied: bool,
    /// Stays set if reading the notices fails.
    has_unread_notices: bool,
}

impl Renewer {
    pub const TASK: &str = "shares limits and spending";

    pub(super) fn new(limiter: Arc<Limiter>, store: Arc<dyn Store>, wall: WallClock) -> Renewer {
        let clock = ClockSync::new(&limiter, wall);
        Renewer {
            limiter,
            store,
            clock,
            cursors: BTreeMap::new(),
            rejoining_since: None,
            was_emptied: false,
            has_unread_notices: false,
        }
    }

    pub async fn run(mut self, closing: CancellationToken) {
        let mut was_paused = false;
        loop {
            let began = self.limiter.now();
            let result = catch_panic(self.renew_and_read()).await;
            let result = self.as_outage(result);
            // After a pause this replica's share is out of date, so it tries again before it uses that.
            was_paused = result.is_err() && !was_paused && self.limiter.now() - began > PAUSE_SECS;
            if let Some(error) = result.err().filter(|_| !was_paused) {
                self.handle_outage(&error);
            }
            tokio::select! {
                biased;
                () = closing.cancelled() => return self.leave().await,
                () = self.wait_for_work() => {}
            }
        }
    }

    /// Calls depend on this task, so it treats a panic as an outage and keeps running.
    fn as_outage<T>(&self, result: Result<Result<T, StoreError>, String>) -> Result<T, StoreError> {
        result.unwrap_or_else(|message| {
            self.limiter.problems.report(Problem::Panicked(Renewer::TASK), &message);
            Err(StoreError { message, permanent: false })
        })
    }

    async fn wait_for_work(&self) {
        if !self.limiter.health().store_reachable {
            return sleep(RETRY_DELAY).await;
        }
        loop {
            let now = self.limiter.now();
            let due = {
                let state = self.limiter.lock();
                let waiters = state.store_waiters.iter().map(|waiter| waiter.not_before);
                waiters.chain(state.limiter_state.next_renewal()).chain(state.refreshes.first().map(|_| now)).min()
            };
            if due.is_some_and(|due| due <= now) {
                return tokio::task::yield_now().await;
            }
            tokio::select! {
                biased;
                () = sleep_until(self.limiter.instant(due.unwrap_or(now + 1.0))) => return,
                () = self.limiter.wake_renewer.notified() => {}
            }
        }
    }

    async fn renew_and_read(&mut self) -> Result<(), StoreError> {
        self.renew(Vec::new()).await?;
        let (refreshes, sightings, has_notices) = self.limiter.change(|state, _| {
            let sightings = state.limiter_state.needs_loading();
            (std::mem::take(&mut state.refreshes), sightings, state.limiter_state.take_unread_notices())
        });
        self.has_unread_notices |= has_notices;
        let has_notices = self.has_unread_notices;
        let is_wanted = |index: &Index| {
            sightings.is_some()
                || (has_notices && *index == Index::Notices)
                || refreshes.iter().any(|refresh| refresh.indexes.contains(index))
        };
        if sightings.is_some() || !refreshes.is_empty() {
            self.limiter.with_state(|state, now| state.request_gauges(now));
        }
        self.read_changes(&Index::ALL.into_iter().filter(is_wanted).collect::<Vec<_>>()).await?;
        self.has_unread_notices = false;
        if let Some(sightings) = sightings {
            self.limiter.limiter_state().finish_loading(sightings);
        }
        Ok(())
    }

    /// Reads the rows of `indexes` that were written since they were last read in this way.
    pub(super) async fn read_changes(&mut self, indexes: &[Index]) -> Result<(), StoreError> {
        let mut unfinished = indexes.to_vec();
        while !unfinished.is_empty() {
            // An account is read into its pool, so all pools come first.
            let cursor = |index: &Index| self.cursors.get(index).cloned().unwrap_or_default();
            let reads = unfinished.iter().map(async |index| self.store.changes(*index, &cursor(index)).await);
            let mut pages: Vec<_> = unfinished.iter().copied().zip(try_join_all(reads).await?).collect();
            if pages[0].0 == Index::Pools && pages[0].1.has_more {
                pages.truncate(1);
            }
            let keys = pages.iter().flat_map(|(_, page)| &page.keys);
            let mut rows: Vec<_> = keys.filter_map(|key| RowId::parse(key)).collect();
            rows.sort_unstable();
            for rows in rows.chunks(256).chain(rows.is_empty().then_some(&[][..])) {
                self.renew(rows.to_vec()).await?;
            }
            for (index, page) in pages {
                unfinished.retain(|other| page.has_more || *other != index);
                self.cursors.insert(index, page.cursor);
            }
        }
        Ok(())
    }

    /// Renews `required`, the rows that are due and those that calls wait for, in one round trip.
    pub(super) async fn renew(&mut self, mut required: Vec<RowId>) -> Result<(), StoreError> {
        let requested_at = self.limiter.now();
        let (renewal, waiters) = {
            let mut state = self.limiter.lock();
            let waiters: Vec<_> =
                state.store_waiters.extract_if(.., |waiter| waiter.not_before <= requested_at).collect();
            required.extend(waiters.iter().flat_map(|waiter| waiter.rows.iter().cloned()));
            required.extend((!state.store_reachable).then_some(RowId::Fleet));
            (state.limiter_state.begin_renewal(required, self.limiter.now()), waiters)
        };
        if renewal.reports.is_empty() {
            return Ok(());
        }
        let views = match self.as_outage(catch_panic(self.store.renew(&renewal.reports)).await) {
            Ok(views) => views,
            Err(error) => {
                self.limiter.with_state(|state, now| state.fail_renewal(renewal, now));
                return Err(error);
            }
        };
        self.clock.follow(&self.limiter, requested_at, views[0].now);
        let mut events = Vec::new();
        let opened = self.limiter.change(|state, now| {
            let renewed = state.limiter_state.finish_renewal(renewal, &views, now);
            if !std::mem::replace(&mut state.store_reachable, true) {
                events.push(Event::StoreBack);
                self.rejoining_since = Some(now);
            }
            if renewed.lost.contains(&RowId::Fleet) {
                // Until the others have written their parts again, the store knows too little.
                state.limiter_state.enter_partition();
                (self.rejoining_since, self.was_emptied) = (Some(now), true);
                self.limiter.data_lost.notify_one();
                self.cursors.clear();
            }
            if let Some(epoch) = renewed.fleet_epoch.filter(|_| std::mem::take(&mut self.was_emptied)) {
                events.push(Event::StoreEmptied { epoch: epoch.into() });
            }
            for waiter in waiters {
                let is_complete = !waiter.rows.iter().any(|row| renewed.lost.contains(row));
                let is_valid =
                    is_complete && waiter.admission.is_none_or(|admission| state.is_still_valid(&admission, now));
                let _ = waiter.reply.send(is_valid);
            }
            renewed.pools.iter().for_each(|pool| state.dispatch(*pool, now));
            renewed.spenders.iter().for_each(|spender| state.wake_budget_waiter(spender));
            let min_secs = if state.limiter_state.have_all_returned() { MIN_REJOIN_SECS } else { MAX_REJOIN_SECS };
            if self.rejoining_since.take_if(|since| now - *since >= min_secs).is_some() {
                state.limiter_state.rejoin();
                state.dispatch_all(now);
            }
            state.saturated.retain(|_, (_, until)| now - *until < super::SATURATION_RESET_SECS);
            renewed.opened
        });
        events.extend(opened.iter().map(|target| Event::CircuitOpened { target }));
        self.limiter.report(&events);
        Ok(())
    }

    fn handle_outage(&mut self, error: &StoreError) {
        self.rejoining_since = None;
        let was_reachable = self.limiter.change(|state, now| {
            state.limiter_state.enter_partition();
            state.store_waiters.clear();
            state.refreshes.clear();
            state.dispatch_all(now);
            std::mem::replace(&mut state.store_reachable, false)
        });
        if was_reachable {
            self.limiter.observer.observe(&Event::StoreDown { cause: &error.message });
        }
    }
}
