//! Passes a run from worker to worker until one has code that matches its journal. The last to try parks it.

use rusqlite::Connection;

use crate::Error;

/// Whether a worker other than `worker` has the run's task, and has not declined the run.
pub(super) fn has_untried_worker(store: &Connection, run: i64, worker: i64) -> Result<bool, Error> {
    let mut select = store.prepare_cached(
        "SELECT 1 FROM workers, json_each(workers.tasks) AS served
         WHERE workers.id != ?2 AND served.value = (SELECT task FROM runs WHERE number = ?1)
         AND NOT EXISTS (SELECT 1 FROM declined WHERE run = ?1 AND worker = workers.id)",
    )?;
    Ok(select.exists([run, worker])?)
}

/// Offers the other workers a run that `worker` has just released because its code does not match.
pub(super) fn decline(store: &Connection, run: i64, worker: i64) -> Result<(), Error> {
    if !has_untried_worker(store, run, worker)? {
        // Every worker has declined. Clear the declines, so that one can claim the run when a timer or a command is
        // due.
        return clear_declines(store, run);
    }
    store.prepare_cached("INSERT OR IGNORE INTO declined VALUES (?1, ?2)")?.execute([run, worker])?;
    store.prepare_cached("UPDATE runs SET wake = 0 WHERE number = ?1")?.execute([run])?;
    Ok(())
}

pub(super) fn clear_declines(store: &Connection, run: i64) -> Result<(), Error> {
    store.prepare_cached("DELETE FROM declined WHERE run = ?1")?.execute([run])?;
    Ok(())
}

/// Clears all declines when a worker leaves, since it may have been the only one that had not declined some run.
pub(super) fn clear_all_declines(store: &Connection) -> Result<(), Error> {
    store.execute("DELETE FROM declined", [])?;
    Ok(())
}
