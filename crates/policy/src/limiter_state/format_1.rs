//! Reads format 1, in which replicas shared a snapshot and a log of every change.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::LimiterState;
use crate::breaker::Breaker;
use crate::budgets::{LedgerSnapshot, LoggedSpend};
use crate::guards::Evidence;
use crate::pool::{LoggedChange, PoolSnapshot};
use crate::{CallEnd, CircuitId, DecodeError, Pool, PoolId, PoolSpec, Replica, RowId, Stop, Time, decode};

#[derive(Default, Deserialize)]
struct Books {
    pools: Vec<(PoolId, PoolSnapshot)>,
    spend: LedgerSnapshot,
    open_circuits: Vec<(CircuitId, Breaker)>,
    stops: Vec<Stop>,
    #[serde(default)]
    evidence: Evidence,
}

#[derive(Default, Deserialize)]
struct Peer {
    /// The number of the replica's last batch that the snapshot includes.
    batch: u64,
}

#[derive(Default, Deserialize)]
struct Snapshot {
    at: Time,
    books: Books,
    peers: BTreeMap<Replica, Peer>,
}

#[derive(Deserialize)]
enum Entry {
    Opened(PoolId, PoolSpec),
    Pool(PoolId, LoggedChange),
    Spend(LoggedSpend),
    Behaved(CallEnd),
    InRut(u64, Option<u32>),
    Stopped(Stop),
    Reset(u64),
    // These matter for only seconds or minutes, and a restart has always lost most of them.
    PlaceKept(IgnoredAny),
    PlaceClaimed(IgnoredAny),
    Tripped(IgnoredAny),
    Probing(IgnoredAny),
    Settled(IgnoredAny),
}

#[derive(Deserialize)]
struct Batch(Time, IgnoredAny, Vec<(Time, Entry)>);

impl LimiterState {
    /// Reads a snapshot and the log's batches, each with its author and number. Returns a state whose rows are all due
    /// for renewal, and the number of batches that could not be read. `is_repeat` means that an earlier state of
    /// them was imported, so only spending, daily counters, jobs and new rows are taken.
    pub fn from_format_1(
        me: Replica,
        snapshot: Option<&[u8]>,
        batches: &[(Replica, u64, Vec<u8>)],
        is_repeat: bool,
    ) -> Result<(LimiterState, usize), DecodeError> {
        let Snapshot { mut at, books, mut peers } = snapshot.map(decode).transpose()?.unwrap_or_default();
        let (mut state, mut damaged) = (LimiterState::new(me, true), 0);
        state.pools.extend(books.pools.into_iter().map(|(id, pool)| (id, Pool::from_format_1(me, pool))));
        state.spend.import(books.spend, at);
        state.guards.restore(books.stops, books.evidence);
        books.open_circuits.iter().for_each(|(id, breaker)| state.circuits.import(*id, breaker));
        for (author, number, body) in batches {
            let peer = peers.entry(*author).or_default();
            if *number <= peer.batch {
                continue;
            }
            peer.batch = *number;
            match decode(body) {
                Ok(Batch(written_at, _, entries)) => {
                    at = at.max(written_at);
                    entries.into_iter().for_each(|(at, entry)| state.replay(entry, at));
                }
                Err(_) => damaged += 1,
            }
        }
        let mut rows: Vec<_> = books.open_circuits.iter().map(|(id, _)| RowId::Circuit(*id)).collect();
        rows.push(RowId::Evidence);
        // A stamp this early loses to any value that a row already has.
        let stamp = if is_repeat { Time(1.0) } else { at };
        for (id, pool) in &mut state.pools {
            rows.push(RowId::Pool(*id));
            rows.extend(pool.finish_import(at, stamp).into_iter().map(|account| RowId::Account(*id, account)));
            rows.extend(pool.take_changed_reservations().into_iter().map(|task| RowId::Reservation(*id, task)));
        }
        state.spend.finish_import(at);
        let changes = std::mem::take(&mut state.spend.changes);
        rows.extend(changes.balances.into_iter().map(RowId::Balance));
        rows.extend(changes.reservations.into_iter().map(RowId::BudgetReservation));
        rows.extend(changes.jobs.into_iter().map(RowId::Job));
        rows.extend(state.guards.stops(at).map(|stop| RowId::Stop(stop.subject.id)));
        state.links.iter_mut().for_each(|links| rows.iter().for_each(|row| links.backdate(row, stamp)));
        Ok((state, damaged))
    }

    fn replay(&mut self, entry: Entry, at: Time) {
        match entry {
            Entry::Opened(id, spec) => {
                self.pools.entry(id).or_insert_with(|| Pool::new(self.me, spec.clone(), at)).configure(spec, at)
            }
            Entry::Pool(id, change) if let Some(pool) = self.pools.get_mut(&id) => pool.replay(change, at),
            Entry::Spend(change) => self.spend.replay(change, at),
            Entry::Behaved(call) => drop(self.guards.observe(&call, at)),
            Entry::InRut(conversation, Some(turns)) => self.guards.reset_repeat_count(conversation, turns, at),
            Entry::Stopped(stop) => self.guards.stop(stop, at),
            Entry::Reset(subject) => self.guards.reset(subject),
            _ => {}
        }
    }
}
