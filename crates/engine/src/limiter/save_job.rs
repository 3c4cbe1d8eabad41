//! Writes a job to the store at once, for a caller that must not go on until the job would survive a kill.

use tidegate_policy::{RowId, Time};

use super::Limiter;

impl Limiter {
    /// Waits until the store has the job and what it has been charged, unless the store is unreachable.
    pub async fn save_job(&self, key: u64) {
        let reply = self.change(|state, now| {
            let spenders = state.limiter_state.spend().job(key)?.spenders.iter().cloned();
            let rows = spenders.map(RowId::Balance).chain([RowId::Job(key)]).collect();
            state.wait_for_rows(rows, || None, now)
        });
        if let Some(reply) = reply {
            let _ = self.await_renewal(reply, Time::default()).await;
        }
    }
}
