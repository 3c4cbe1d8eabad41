//! A cluster of replicas that share one store, with faults that can be injected into it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tidegate_engine::{Clock, Dial};
use tidegate_policy::{Index, Report, Row, View};
use tidegate_store::{CappedTable, Changes, Cursor, Format1, Reading, Sqlite, Store, StoreError, Swap};

use crate::harness::{Rig, START, settings};
use crate::mock::pause;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    RenewalsPanic,
    SwapsPanic,
}

struct Shared {
    fault: Mutex<Option<Fault>>,
    store: Mutex<Arc<Sqlite>>,
    /// If set, rows are kept here instead, which is quicker and lets a test see them and roll them back.
    rows: Mutex<Option<HashMap<String, Row>>>,
    wall: Clock,
    frozen: AtomicBool,
    renewals: AtomicU64,
}

/// One replica's connection to the store.
struct StoreConnection {
    shared: Arc<Shared>,
    cut: Arc<AtomicBool>,
}

impl StoreConnection {
    fn has(&self, fault: Fault) -> bool {
        *self.shared.fault.lock().unwrap() == Some(fault)
    }

    async fn reach(&self) -> Result<Arc<Sqlite>, StoreError> {
        pause(0.001).await;
        while self.cut.load(Relaxed) {
            pause(0.05).await;
        }
        if self.shared.frozen.load(Relaxed) {
            pause(1.0).await;
            return Err(StoreError { message: "frozen".into(), permanent: false });
        }
        Ok(self.shared.store.lock().unwrap().clone())
    }
}

/// Blocks until `work` is done. SQLite runs on other threads, whose timing would otherwise affect the order of events.
fn block_on_store<T>(work: impl Future<Output = T>) -> T {
    futures_executor::block_on(tokio::task::unconstrained(work))
}

#[async_trait]
impl Store for StoreConnection {
    async fn renew(&self, reports: &[Report]) -> Result<Vec<View>, StoreError> {
        let store = self.reach().await?;
        assert!(!self.has(Fault::RenewalsPanic), "as scripted");
        let epoch = self.shared.renewals.fetch_add(1, Relaxed) as u32 + 1;
        let mut rows = self.shared.rows.lock().unwrap();
        let Some(rows) = &mut *rows else { return block_on_store(store.renew(reports)) };
        let renew = |report: &Report| {
            rows.entry(report.key.clone()).or_default().renew(report, epoch, self.shared.wall.now()).0
        };
        Ok(reports.iter().map(renew).collect())
    }

    async fn changes(&self, index: Index, after: &Cursor) -> Result<Changes, StoreError> {
        block_on_store(self.reach().await?.changes(index, after))
    }

    async fn format_1(&self, known_mark: &str) -> Result<Option<Format1>, StoreError> {
        block_on_store(self.reach().await?.format_1(known_mark))
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        block_on_store(self.reach().await?.get(key))
    }

    async fn swap(
        &self,
        key: &str,
        old: Option<&[u8]>,
        new: Option<&[u8]>,
        keep: Duration,
    ) -> Result<Swap, StoreError> {
        assert!(!self.has(Fault::SwapsPanic), "as scripted");
        block_on_store(self.reach().await?.swap(key, old, new, keep))
    }

    async fn post(&self, mailbox: &str, sender: u32, body: &[u8], ttl: Duration) -> Result<(), StoreError> {
        block_on_store(self.reach().await?.post(mailbox, sender, body, ttl))
    }

    async fn read_mailbox(&self, mailbox: &str, reading: Reading) -> Result<Vec<(u32, Vec<u8>)>, StoreError> {
        block_on_store(self.reach().await?.read_mailbox(mailbox, reading))
    }

    async fn get_capped(&self, table: CappedTable, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        block_on_store(self.reach().await?.get_capped(table, key))
    }

    async fn put_capped(&self, table: CappedTable, key: &str, body: &[u8], keep: Duration) -> Result<(), StoreError> {
        block_on_store(self.reach().await?.put_capped(table, key, body, keep))
    }
}

pub struct Site {
    pub dir: tempfile::TempDir,
    wall: Clock,
    dial: Arc<dyn Dial>,
    shared: Arc<Shared>,
    cuts: Mutex<Vec<Arc<AtomicBool>>>,
}

impl Site {
    pub fn new(dial: Arc<dyn Dial>) -> Site {
        let (dir, wall) = (tempfile::tempdir().unwrap(), Clock::starting_at(START));
        let store = Arc::new(Sqlite::open(Some(dir.path()), Arc::new(move || wall.now())).unwrap());
        let shared = Shared {
            fault: Mutex::default(),
            store: Mutex::new(store),
            rows: Mutex::default(),
            wall,
            frozen: AtomicBool::new(false),
            renewals: AtomicU64::new(0),
        };
        Site { dir, wall, dial, shared: Arc::new(shared), cuts: Mutex::default() }
    }

    pub async fn replica(&self, toml: &str) -> Rig {
        let cut = Arc::new(AtomicBool::new(false));
        self.cuts.lock().unwrap().push(cut.clone());
        let (connection, number) =
            (StoreConnection { shared: self.shared.clone(), cut }, self.cuts.lock().unwrap().len() as u64);
        Rig::on(self.wall, settings(toml), self.dial.clone(), Some((Arc::new(connection), number))).await
    }

    pub async fn three(&self, toml: &str) -> [Rig; 3] {
        let rigs = [self.replica(toml).await, self.replica(toml).await, self.replica(toml).await];
        pause(0.5).await;
        assert!(rigs.iter().all(|rig| rig.engine.health().replicas == 3));
        rigs
    }

    /// Cuts replica `index` (in start order) off from the store, so that the other replicas see it as dead.
    pub fn kill(&self, index: usize) {
        self.suspend(index, true);
    }

    pub fn suspend(&self, index: usize, suspended: bool) {
        self.cuts.lock().unwrap()[index].store(suspended, Relaxed);
    }

    pub fn freeze(&self, frozen: bool) {
        self.shared.frozen.store(frozen, Relaxed);
    }

    pub fn inject(&self, fault: Option<Fault>) {
        *self.shared.fault.lock().unwrap() = fault;
    }

    pub fn empty(&self) {
        let (mut store, wall) = (self.shared.store.lock().unwrap(), self.wall);
        *store = Arc::new(Sqlite::open(None, Arc::new(move || wall.now())).unwrap());
    }

    /// Keeps rows in memory from now on, starting with `rows`.
    pub fn set_rows(&self, rows: HashMap<String, Row>) {
        *self.shared.rows.lock().unwrap() = Some(rows);
    }

    pub fn rows(&self) -> HashMap<String, Row> {
        self.shared.rows.lock().unwrap().clone().unwrap_or_default()
    }

    pub fn renewals(&self) -> u64 {
        self.shared.renewals.load(Relaxed)
    }
}
