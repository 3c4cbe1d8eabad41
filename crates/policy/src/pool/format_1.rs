//! Reads a pool from the snapshot and the log of format 1.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::account::{AccountState, LearnedLimits};
use super::configured::ConfiguredMeters;
use super::peer_calls::PeerCalls;
use super::reservations::Reservations;
use super::{Account, CallId, Pool, PoolSpec, ProviderFeedback, Replica, Request, Settlement};
use crate::Time;

#[derive(Deserialize)]
pub(crate) struct PoolSnapshot {
    spec: PoolSpec,
    ceiling: ConfiguredMeters,
    accounts: Vec<(Account, LearnedLimits)>,
    reservations: Reservations,
    latest: Time,
}

/// The log stores fields by position, so those that are not needed are still listed.
#[derive(Deserialize)]
pub(crate) enum LoggedChange {
    Queued(IgnoredAny),
    Left(IgnoredAny),
    Admitted(Request, f64, IgnoredAny),
    Running(IgnoredAny),
    Answered(CallId, ProviderFeedback),
    Finished(CallId, Option<ProviderFeedback>, Settlement),
    Renewed(IgnoredAny),
    Released([u64; 1]),
    Reset(IgnoredAny),
}

impl Pool {
    pub(crate) fn from_format_1(me: Replica, snapshot: PoolSnapshot) -> Pool {
        let PoolSnapshot { spec, ceiling, accounts, reservations, latest } = snapshot;
        let mut pool = Pool { configured: ceiling, ..Pool::new(me, spec, latest) };
        pool.reservations.import(reservations);
        for (account, learned) in accounts {
            let mut state = AccountState::new(pool.spec.preset, learned);
            state.unconfirmed.note_gap(Time(f64::MAX));
            state.learned.estimators.iter_mut().for_each(|estimator| estimator.rebase(&state.unconfirmed));
            pool.accounts.insert(account, state.into());
        }
        pool
    }

    pub(crate) fn replay(&mut self, change: LoggedChange, at: Time) {
        match change {
            LoggedChange::Admitted(request, waited, _) => {
                self.end_lease(request.call, None, &Settlement::Unknown, at);
                self.start_call(&request, waited, at.max(self.last_admission));
            }
            LoggedChange::Answered(call, answer) => drop(self.apply_feedback(call, &answer, at)),
            LoggedChange::Finished(call, answer, ending) => drop(self.end_lease(call, answer.as_ref(), &ending, at)),
            LoggedChange::Released([task]) => drop(self.reservations.release(task, at)),
            LoggedChange::Reset(_) => self.reset(at),
            LoggedChange::Queued(_) | LoggedChange::Left(_) | LoggedChange::Running(_) | LoggedChange::Renewed(_) => {}
        }
    }

    /// Ends the calls that were in flight, and leaves all usage in the meters alone. Returns the accounts.
    pub(crate) fn finish_import(&mut self, at: Time, stamp: Time) -> Vec<Account> {
        for call in self.leases.keys().copied().collect::<Vec<_>>() {
            self.end_lease(call, None, &Settlement::Unknown, at);
        }
        (self.peer_calls, self.is_imported) = (PeerCalls::default(), true);
        for state in self.accounts.values_mut() {
            state.peer_calls = PeerCalls::default();
            state.knowledge = Default::default();
            state.knowledge.note_lesson(stamp);
        }
        self.accounts.keys().copied().collect()
    }
}
