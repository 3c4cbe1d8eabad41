//! Behaviour that both stores must share. The Redis test runs a real `redis-server`.

use std::collections::HashMap;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tidegate_policy::{Counts, Index, Part, Report, Row, Stamp, Time};
use tidegate_store::{
    Block, CappedTable, Cursor, LedgerStore, Reading, Redis, RedisLedger, Sqlite, SqliteLedger, Store, Swap,
};

const LONG_TTL: Duration = Duration::from_secs(60);

fn wall() -> Time {
    Time(SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64())
}

fn random_counts(random: &mut fastrand::Rng) -> Counts {
    let mut counts = Counts::default();
    for name in ["a", "b.c", "d"] {
        counts.add(name, f64::from(random.u8(..4)) * [1.0, 0.125, 1e12][usize::from(name.as_bytes()[0] % 3)]);
    }
    counts
}

fn random_report(random: &mut fastrand::Rng, now: Time) -> Report {
    let author = format!("r{}", random.u8(..4));
    let part = Part {
        id: author.clone(),
        // Some parts are repeated or arrive out of order.
        sequence: (now.0 % 1e6).floor() + f64::from(random.i8(-3..3)),
        totals: random_counts(random),
        gauges: random_counts(random),
        if_lost: random_counts(random),
        rank: random.bool().then(|| 9e10 + f64::from(random.u8(..3)) / 8.0),
        expires: now + f64::from(random.u8(..8)),
        keep: f64::from(random.u8(1..20)),
    };
    let stamp = |random: &mut fastrand::Rng| Stamp((now.0 / 50.0).floor(), f64::from(random.u8(..9)));
    let (key, index) = [("pool:1", Some(Index::Pools)), ("calls:{é}", None)][random.usize(..2)];
    Report {
        key: key.into(),
        index,
        author,
        now,
        keep: 1e5,
        parts: random.bool().then_some(part).into_iter().collect(),
        value: (random.u8(..4) == 0).then(|| vec![0, 255, random.u8(..)]),
        stamp: stamp(random),
        after: stamp(random),
        events: (0..random.u8(..30).saturating_sub(20)).map(|number| vec![number, 0, 255]).collect(),
        ..Report::default()
    }
}

/// A store gives the same views as `Row`, whatever the order of reports.
async fn rows_conform(stores: [&dyn Store; 2]) {
    let (mut random, mut expected) = (fastrand::Rng::with_seed(1), HashMap::<String, (Row, u32, u64)>::new());
    let start = Time(wall().0.floor());
    for step in 0..2000 {
        let report = random_report(&mut random, start + f64::from(step / 2));
        let (row, epoch, events) = expected.entry(report.key.clone()).or_default();
        let seen = if step % 9 == 0 { 0 } else { events.saturating_sub(random.u64(..20)) };
        let version = if step % 300 == 0 { 1000 } else { 0 };
        let report = Report { epoch: if step % 50 == 49 { 7 } else { *epoch }, version, seen, ..report };
        let view = stores[step as usize % 2].renew(std::slice::from_ref(&report)).await.unwrap().remove(0);
        assert!((view.now - wall()).abs() < 5.0);
        assert_eq!(view, row.renew(&report, view.epoch, view.now).0, "step {step}: {report:?}");
        (*epoch, *events) = (view.epoch, if view.epoch == *epoch { view.event_count.max(*events) } else { 0 });
    }
}

async fn indexes_conform(one: &dyn Store, other: &dyn Store) {
    let write = |number: u32| Report {
        key: format!("job:{number}"),
        index: Some([Index::Notices, Index::TaskBudgets][number as usize % 2]),
        now: wall(),
        keep: 60.0,
        value: Some(vec![1]),
        stamp: Stamp(1.0, 0.0),
        ..Report::default()
    };
    for numbers in (0..5000).collect::<Vec<_>>().chunks(256) {
        one.renew(&numbers.iter().copied().map(write).collect::<Vec<_>>()).await.unwrap();
    }
    for (index, rewritten) in [(Index::Notices, 4), (Index::TaskBudgets, 5)] {
        let (mut keys, mut cursor) = (std::collections::BTreeSet::new(), Cursor::default());
        loop {
            let changes = other.changes(index, &cursor).await.unwrap();
            keys.extend(changes.keys);
            cursor = changes.cursor;
            if !changes.has_more {
                break;
            }
        }
        one.renew(&[write(rewritten)]).await.unwrap();
        let later = other.changes(index, &cursor).await.unwrap().keys;
        assert_eq!((keys.len(), later), (2500, vec![format!("job:{rewritten}")]));
    }
}

/// `one` and `other` are two connections to the same store.
async fn check_conformance(one: &dyn Store, other: &dyn Store) {
    assert!(one.format_1("").await.unwrap().is_none() && one.warnings().await.is_empty());
    rows_conform([one, other]).await;
    indexes_conform(one, other).await;
    assert_eq!(one.swap("k", None, Some(b"\0one"), LONG_TTL).await.unwrap(), Swap::Done);
    assert_eq!(other.swap("k", None, Some(b"two"), LONG_TTL).await.unwrap(), Swap::Found(Some(b"\0one".into())));
    assert_eq!(other.swap("k", Some(b"\0one"), None, LONG_TTL).await.unwrap(), Swap::Done);
    assert_eq!(one.swap("k", Some(b"\0one"), Some(b"three"), LONG_TTL).await.unwrap(), Swap::Found(None));
    one.swap("kept", None, Some(b"x"), LONG_TTL).await.unwrap();
    one.swap("brief", None, Some(b"x"), Duration::from_millis(20)).await.unwrap();
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert_eq!((other.get("kept").await.unwrap(), other.get("brief").await.unwrap()), (Some(b"x".into()), None));
    capped_tables_conform(one, other).await;
}

async fn capped_tables_conform(one: &dyn Store, other: &dyn Store) {
    let [table, neighbour] = ["table", "neighbour"].map(|name| CappedTable { name, max_bytes: 35_000 });
    let stored_keys = async || {
        let mut keys = String::new();
        for key in ["a", "b", "c", "d", "e", "f"] {
            if let Some(body) = other.get_capped(table, key).await.unwrap() {
                assert!(body.iter().all(|byte| *byte == key.as_bytes()[0]));
                keys += key;
            }
        }
        keys
    };
    one.put_capped(neighbour, "a", &[0; 30_000], LONG_TTL).await.unwrap();
    for (store, key, size, expected) in [
        (one, "a", 10_000, "a"),
        (other, "b", 10_000, "ab"),
        (one, "c", 10_000, "abc"),
        (other, "b", 10_000, "abc"),
        (one, "d", 10_000, "bcd"),
        (other, "e", 35_000, "bcd"),
        (other, "e", 20_000, "de"),
    ] {
        store.put_capped(table, key, key.repeat(size).as_bytes(), LONG_TTL).await.unwrap();
        assert_eq!(stored_keys().await, expected);
    }
    one.put_capped(table, "f", b"f", Duration::from_millis(20)).await.unwrap();
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert_eq!(
        (stored_keys().await, one.get_capped(neighbour, "a").await.unwrap()),
        ("de".into(), Some(vec![0; 30_000]))
    );
}

async fn mailboxes_conform(one: &dyn Store, other: &dyn Store) {
    let read = async |reading| {
        let mut messages = other.read_mailbox("box", reading).await.unwrap();
        messages.sort();
        messages
    };
    for (sender, body, ttl) in
        [(1, &b"old"[..], LONG_TTL), (1, b"\xff", LONG_TTL), (2, b"", LONG_TTL), (3, b"gone", Duration::ZERO)]
    {
        one.post("box", sender, body, ttl).await.unwrap();
    }
    one.post("another", 4, b"", LONG_TTL).await.unwrap();
    tokio::time::sleep(Duration::from_millis(5)).await;
    let expected = [(1, vec![255]), (2, vec![])];
    assert_eq!(read(Reading::Peek).await, expected);
    assert_eq!(read(Reading::Take).await, expected);
    assert_eq!(read(Reading::Peek).await, []);
}

async fn ledger_conforms(one: &dyn LedgerStore, other: &dyn LedgerStore) {
    let body = b"a \0\xff";
    let first = one.append(7, 0, body).await.unwrap().unwrap();
    assert_eq!(one.append(7, 0, body).await.unwrap(), None);
    let second = other.append(8, 0, body).await.unwrap().unwrap();
    assert_eq!(second, first + 4);
    let log = async |after| one.read_log(after).await.unwrap().into_iter().map(|entry| (entry.position, entry.body));
    assert!(log(0).await.eq([(first, body.to_vec()), (second, body.to_vec())]));
    assert_eq!(log(first).await.count(), 1);

    let block = |through| Block { through, body: body.into() };
    assert!(one.swap_block(30, 5, 0, block(first)).await.unwrap());
    assert!(!other.swap_block(30, 5, 0, block(second)).await.unwrap());
    assert!(other.swap_block(30, 5, first, block(second)).await.unwrap());
    assert!(other.swap_block(4, 5, 0, block(second)).await.unwrap());
    assert_eq!(one.read_blocks(30, &[4, 5]).await.unwrap(), [None, Some(block(second))]);
    assert_eq!(one.read_blocks(30, &[4]).await.unwrap(), [None]);
    assert_eq!(one.months().await.unwrap(), [4, 30]);

    one.trim_log(second).await.unwrap();
    assert!(!one.swap_block(30, 6, 0, block(second)).await.unwrap());
    assert_eq!(one.append(7, 1, body).await.unwrap(), Some(second + 4));
    assert_eq!(log(0).await.count(), 1);
    one.delete_month(30).await.unwrap();
    assert_eq!((one.months().await.unwrap(), one.read_blocks(30, &[5]).await.unwrap()), (vec![4], vec![None]));

    assert_eq!(one.append_once(u64::MAX, body).await.unwrap(), Some(second + 8));
    assert_eq!(other.append_once(u64::MAX, body).await.unwrap(), None);
    assert_eq!(other.append_once(7, body).await.unwrap(), Some(second + 12));
}

#[tokio::test]
async fn sqlite_conforms() {
    let dir = tempfile::tempdir().unwrap();
    let open = || Sqlite::open(Some(dir.path()), Arc::new(wall)).unwrap();
    check_conformance(&open(), &open()).await;
    mailboxes_conform(&open(), &open()).await;
    ledger_conforms(&SqliteLedger::new(dir.path()), &SqliteLedger::new(dir.path())).await;
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[tokio::test]
async fn redis_conforms() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let arguments = ["--bind", "127.0.0.1", "--port", &port, "--save", ""];
    let _server = Server(
        Command::new("redis-server").args(arguments).stdout(Stdio::null()).spawn().expect("scripts/setup installs it"),
    );
    let address = || format!("redis://127.0.0.1:{port}/3").parse().unwrap();
    let open = || Redis::new(address());
    let one = open();
    for _ in 0..200 {
        if one.get("ready").await.is_ok() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    check_conformance(&one, &open()).await;
    mailboxes_conform(&one, &open()).await;
    ledger_conforms(&RedisLedger::new(address()), &RedisLedger::new(address())).await;
}
