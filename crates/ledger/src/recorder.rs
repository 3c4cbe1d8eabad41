//! Sums charges in memory, and appends them to the log in the background.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_policy::FastHashMap;
use tidegate_store::{LedgerStore, StoreError};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::format::{Entry, encode};
use crate::names::Series;
use crate::{Hour, Names, OTHER, Totals, compact};

/// The least time between two writes. A process that is killed loses about this much of its usage.
const WRITE_INTERVAL: Duration = Duration::from_millis(250);
/// The process whose entry takes the log's position past a multiple of this compacts the log.
const COMPACTION_BYTES: u64 = 512 << 10;
/// Once this many sums wait for the store, further ones give up their agents' names.
const MAX_PENDING_SUMS: usize = 200_000;

#[derive(Default)]
struct Pending {
    series: Series,
    sums: FastHashMap<(Hour, u32), Totals>,
}

#[derive(Default)]
struct Writer {
    entry_number: u64,
    /// An entry that the store may or may not have. It is sent again unchanged.
    unconfirmed: Option<Vec<u8>>,
    /// The entries from `record_once` that the store may not have yet, with their ids.
    with_ids: Vec<(u64, Vec<u8>)>,
}

pub struct Recorder {
    store: Arc<dyn LedgerStore>,
    id: u64,
    pending: Mutex<Pending>,
    writer: tokio::sync::Mutex<Writer>,
    has_pending: Notify,
    needs_compaction: Notify,
}

impl Pending {
    fn encode(&self) -> Vec<u8> {
        let list = self.series.to_list();
        let line = |((hour, number), totals): (&(Hour, u32), &Totals)| (*hour, list[*number as usize], *totals);
        encode(&self.sums.iter().map(line).collect::<Entry<_>>())
    }
}

impl Recorder {
    /// `id` must differ from that of every other recorder.
    pub fn new(store: Arc<dyn LedgerStore>, id: u64) -> Recorder {
        let (pending, writer, has_pending, needs_compaction) = Default::default();
        Recorder { store, id, pending, writer, has_pending, needs_compaction }
    }

    pub fn store(&self) -> &dyn LedgerStore {
        &*self.store
    }

    /// Never waits for the store.
    pub fn record(&self, hour: Hour, mut names: Names, totals: &Totals) {
        let Pending { series, sums } = &mut *self.pending.lock();
        if sums.is_empty() {
            self.has_pending.notify_one();
        } else if sums.len() >= MAX_PENDING_SUMS {
            names.agent = OTHER.into();
        }
        sums.entry((hour, series.number_of(names))).or_default().add(totals);
    }

    /// Records a charge that another process may have recorded already, under the same `id`.
    pub async fn record_once(&self, id: u64, hour: Hour, names: Names, totals: Totals) {
        let entry: Entry = vec![(hour, names, totals)];
        self.writer.lock().await.with_ids.push((id, encode(&entry)));
        self.has_pending.notify_one();
    }

    /// Writes all that has been recorded. After an error, nothing is lost, and a later call writes it.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let mut writer = self.writer.lock().await;
        self.append(&mut writer).await?;
        while let Some((id, entry)) = writer.with_ids.last() {
            self.note_appended(entry, self.store.append_once(*id, entry).await?);
            writer.with_ids.pop();
        }
        let pending = std::mem::take(&mut *self.pending.lock());
        writer.unconfirmed = (!pending.sums.is_empty()).then(|| pending.encode());
        self.append(&mut writer).await
    }

    async fn append(&self, writer: &mut Writer) -> Result<(), StoreError> {
        let Some(entry) = &writer.unconfirmed else { return Ok(()) };
        self.note_appended(entry, self.store.append(self.id, writer.entry_number, entry).await?);
        (writer.entry_number, writer.unconfirmed) = (writer.entry_number + 1, None);
        Ok(())
    }

    fn note_appended(&self, entry: &[u8], position: Option<u64>) {
        if position.is_some_and(|position| position % COMPACTION_BYTES < entry.len() as u64) {
            self.needs_compaction.notify_one();
        }
    }

    /// Whether the store has all that has been recorded.
    pub fn is_saved(&self) -> bool {
        self.writer.try_lock().is_ok_and(|writer| writer.unconfirmed.is_none() && writer.with_ids.is_empty())
            && self.pending.lock().sums.is_empty()
    }

    /// Writes and compacts until `closing` completes, and then writes what is left. `on_result` is told of each write,
    /// and of a compaction that fails.
    pub async fn run(
        &self,
        now: impl Fn() -> Hour,
        on_result: impl Fn(Result<(), StoreError>),
        closing: impl Future<Output = ()>,
    ) {
        let stop_compacting = Notify::new();
        let write = async {
            let (mut closing, mut has_failed) = (std::pin::pin!(closing), false);
            loop {
                tokio::select! { biased; () = &mut closing => break, () = self.until_pending(has_failed) => {} }
                let result = self.flush().await;
                has_failed = result.is_err();
                on_result(result);
                tokio::select! { biased; () = &mut closing => break, () = sleep(WRITE_INTERVAL) => {} }
            }
            on_result(self.flush().await);
            stop_compacting.notify_one();
        };
        let compact_when_due = async {
            loop {
                tokio::select! {
                    biased;
                    () = self.needs_compaction.notified() => {}
                    () = stop_compacting.notified() => break,
                }
                if let Err(error) = compact(&*self.store, now()).await {
                    on_result(Err(error));
                }
            }
        };
        tokio::join!(write, compact_when_due);
    }

    async fn until_pending(&self, has_failed: bool) {
        if !has_failed {
            self.has_pending.notified().await;
        }
    }
}
