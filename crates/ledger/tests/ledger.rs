//! The ledger on SQLite, behind a store that loses requests and replies.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tidegate_ledger::{Format, Hour, Names, Query, QueryText, Recorder, Totals, compact, export, report};
use tidegate_store::{Block, LedgerStore, LogEntry, SqliteLedger, StoreError};

/// 2027-01-31T20:00Z.
const START: u32 = 500_396;

struct Flaky(SqliteLedger, Mutex<fastrand::Rng>);

impl Flaky {
    /// One operation in ten fails, half of those after it has taken effect.
    async fn run<T>(&self, operation: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
        let (draw, lost) = (self.1.lock().u8(..20), StoreError { message: "lost".into(), permanent: false });
        match draw {
            0 => Err(lost),
            1 => operation.await.and(Err(lost)),
            _ => operation.await,
        }
    }
}

#[async_trait]
impl LedgerStore for Flaky {
    async fn append(&self, writer: u64, number: u64, body: &[u8]) -> Result<Option<u64>, StoreError> {
        self.run(self.0.append(writer, number, body)).await
    }

    async fn append_once(&self, id: u64, body: &[u8]) -> Result<Option<u64>, StoreError> {
        self.run(self.0.append_once(id, body)).await
    }

    async fn read_log(&self, after: u64) -> Result<Vec<LogEntry>, StoreError> {
        self.0.read_log(after).await
    }

    async fn trim_log(&self, through: u64) -> Result<(), StoreError> {
        self.run(self.0.trim_log(through)).await
    }

    async fn months(&self) -> Result<Vec<u32>, StoreError> {
        self.0.months().await
    }

    async fn read_blocks(&self, month: u32, numbers: &[u32]) -> Result<Vec<Option<Block>>, StoreError> {
        self.0.read_blocks(month, numbers).await
    }

    async fn swap_block(&self, month: u32, number: u32, old_through: u64, new: Block) -> Result<bool, StoreError> {
        self.run(self.0.swap_block(month, number, old_through, new)).await
    }

    async fn delete_month(&self, month: u32) -> Result<(), StoreError> {
        self.0.delete_month(month).await
    }
}

fn query(by: &str) -> Query {
    QueryText { by: Some(by.into()), ..QueryText::default() }.parse().unwrap()
}

fn names(team: &str, agent: &str) -> Names {
    Names { team: team.into(), key: format!("{team}-key"), agent: agent.into(), model: "main/m".into() }
}

fn costing(nano_usd: u64) -> Totals {
    Totals { calls: 1, input_tokens: 10, cached_tokens: 4, output_tokens: 2, nano_usd, ..Totals::default() }
}

async fn rows(store: &dyn LedgerStore, query: &Query) -> BTreeMap<String, u64> {
    let mut rows = BTreeMap::new();
    let total = report(store, query, |row| {
        assert_eq!(rows.insert(row.cells.join(" "), row.totals.nano_usd), None);
        Ok(())
    });
    assert_eq!(total.await.unwrap().nano_usd, rows.values().sum::<u64>());
    rows
}

#[tokio::test]
async fn every_charge_counts_once_through_failures_and_concurrent_compactions() {
    for seed in 0..4 {
        let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let mut open = || Arc::new(Flaky(SqliteLedger::new(dir.path()), Mutex::new(random.fork())));
        let recorders = [1, 2, 3].map(|id| Recorder::new(open(), id));
        let [one, two, three] = recorders.each_ref().map(Recorder::store);
        let (mut expected, query) = (BTreeMap::<_, u64>::new(), query("month,agent"));
        for _ in 0..40 {
            for recorder in &recorders {
                let (hour, agent, cost) = (random.u32(..8), random.u8(..30).to_string(), random.u64(1..1000));
                recorder.record(Hour(START + hour), names("a", &agent), &costing(cost));
                *expected.entry(format!("2027-0{} {agent}", 1 + hour / 4)).or_default() += cost;
                while recorder.flush().await.is_err() {}
                assert!(recorder.is_saved());
            }
            let (found, ..) = tokio::join!(rows(one, &query), compact(two, Hour(START)), compact(three, Hour(START)));
            assert_eq!(found, expected, "seed {seed}");
        }
        assert_eq!(one.months().await.unwrap().len(), 2);
    }
}

#[tokio::test]
async fn thirteen_past_months_are_kept_even_if_the_clock_is_years_ahead() {
    let dir = tempfile::tempdir().unwrap();
    let recorder = Recorder::new(Arc::new(SqliteLedger::new(dir.path())), 1);
    let months = async |now| {
        recorder.flush().await.unwrap();
        compact(recorder.store(), Hour(now)).await.unwrap();
        rows(recorder.store(), &query("month")).await.into_keys().collect::<Vec<_>>()
    };
    (0..500).for_each(|day| recorder.record(Hour(START - 24 * day), names("a", "x"), &costing(1)));
    let kept = months(START).await;
    assert_eq!((&*kept[0], kept.len()), ("2025-12", 14));
    assert_eq!(months(START + 100_000).await, kept);
}

#[tokio::test]
async fn reports_are_filtered_limited_and_written_as_csv_or_json() {
    let dir = tempfile::tempdir().unwrap();
    let recorder = Recorder::new(Arc::new(SqliteLedger::new(dir.path())), 1);
    let charges =
        [(0, "a", "=1+1", 1_500_000_000), (0, "a", "x,\"y", 2), (0, "a", "", 1), (0, "b", "z", 9), (4, "a", "", 7)];
    for (hour, team, agent, cost) in charges {
        recorder.record(Hour(START + hour), names(team, agent), &costing(cost));
    }
    recorder.flush().await.unwrap();
    let text = async |fields: serde_json::Value, format| {
        let (query, mut output) = (serde_json::from_value::<QueryText>(fields).unwrap().parse().unwrap(), Vec::new());
        export(recorder.store(), &query, format, &mut output).await.unwrap();
        String::from_utf8(output).unwrap()
    };
    assert_eq!(
        text(serde_json::json!({"by": "day, agent", "team": "a", "limit": 2}), Format::Csv).await,
        "day,agent,calls,input_tokens,cached_tokens,output_tokens,usd,estimated_usd
2027-01-31,'=1+1,1,10,4,2,1.500000000,0.000000000
2027-01-31,\"x,\"\"y\",1,10,4,2,0.000000002,0.000000000
2027-01-31,(other),1,10,4,2,0.000000001,0.000000000
2027-02-01,,1,10,4,2,0.000000007,0.000000000
"
    );
    let json = async |fields| serde_json::from_str::<serde_json::Value>(&text(fields, Format::Json).await).unwrap();
    let january = json(serde_json::json!({"until": "2027-01-31", "by": "hour,agent"})).await;
    assert_eq!(
        (&january["rows"][0]["agent"], &january["rows"][0]["hour"]),
        (&"=1+1".into(), &"2027-01-31T20:00Z".into())
    );
    assert_eq!((&january["total"]["calls"], &january["total"]["usd"]), (&4.into(), &1.500000012.into()));
    assert_eq!(json(serde_json::json!({"since": "2027-03"})).await["rows"], serde_json::json!([]));
}
