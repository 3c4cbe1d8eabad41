//! Imports the limits and spending that a store holds in format 1.

use std::sync::Arc;
use std::time::Duration;

use tidegate_policy::LimiterState;
use tidegate_store::{Store, StoreError};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Limiter;
use crate::Event;

/// The record that holds the mark of the data that was imported, and how long it is kept.
const IMPORT_RECORD: &str = "format-1-imported";
const IMPORT_RECORD_TTL: Duration = Duration::from_hours(400 * 24);
/// In a rolling upgrade the old replicas go on writing. That is looked for this often, until it has stopped for a while.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const QUIET_TIME: Duration = Duration::from_mins(30);

impl Limiter {
    /// Writes as rows what has been added since the last import. Returns the data's mark, if the store has any.
    pub(super) async fn import_format_1(&self, store: &dyn Store) -> Result<Option<Vec<u8>>, StoreError> {
        let imported = store.get(IMPORT_RECORD).await?;
        let known_mark = String::from_utf8_lossy(imported.as_deref().unwrap_or_default());
        let Some(data) = store.format_1(&known_mark).await? else { return Ok(imported) };
        let (mut state, damaged) =
            LimiterState::from_format_1(self.me, data.snapshot.as_deref(), &data.batches, imported.is_some())?;
        if damaged > 0 {
            self.observer.observe(&Event::EntriesMissed);
        }
        while let reports @ [_, ..] = &state.next_import(self.now())[..] {
            store.renew(reports).await?;
        }
        store.swap(IMPORT_RECORD, imported.as_deref(), Some(data.mark.as_bytes()), IMPORT_RECORD_TTL).await?;
        Ok(Some(data.mark.into_bytes()))
    }

    pub async fn follow_format_1(self: Arc<Self>, store: Arc<dyn Store>, closing: CancellationToken) {
        let follow = async {
            let (mut mark, mut changed_at) = (None, Instant::now());
            while changed_at.elapsed() < QUIET_TIME {
                sleep(CHECK_INTERVAL).await;
                match self.import_format_1(&*store).await {
                    Ok(None) => return,
                    Ok(latest) if latest != mark => {
                        (mark, changed_at) = (latest, Instant::now());
                        self.limiter_state().reload();
                    }
                    _ => {}
                }
            }
        };
        closing.run_until_cancelled(follow).await;
    }
}
