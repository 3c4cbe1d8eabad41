//! Behaviour that both stores must share. The Redis test runs a real `redis-server`.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tidegate_policy::{Replica, Time};
use tidegate_store::{Batch, CappedTable, MAX_BATCHES_PER_READ, Position, Redis, Sqlite, Store, Swap};

const LONG_TTL: Duration = Duration::from_secs(60);

fn wall() -> Time {
    Time(SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64())
}

fn batches(author: u32, count: u64) -> Vec<Batch> {
    (1..=count).map(|number| Batch { author: Replica(author), number, body: vec![0, 255, number as u8] }).collect()
}

/// `one` and `other` are two connections to the same store.
async fn check_conformance(one: &dyn Store, other: &dyn Store) {
    let (a, b, start) = (Replica(u32::MAX), Replica(2), Position::default());
    let own = one.exchange(a, &batches(a.0, 2), start).await.unwrap();
    assert!((own.now - wall()).abs() < 5.0 && !own.rewound);
    assert!(own.batches.len() == 2 && own.batches.iter().all(|(_, batch)| batch.author == a && batch.body.is_empty()));
    let (first, second) = (own.batches[0].0, own.batches[1].0);

    let page = other.exchange(b, &batches(b.0, MAX_BATCHES_PER_READ as u64), start).await.unwrap();
    assert_eq!((page.batches.len(), page.epoch), (MAX_BATCHES_PER_READ, own.epoch));
    assert_eq!(page.batches[..2], [first, second].into_iter().zip(batches(a.0, 2)).collect::<Vec<_>>());
    let rest = one.exchange(a, &[], page.batches[MAX_BATCHES_PER_READ - 1].0).await.unwrap();
    assert_eq!(
        rest.batches.iter().map(|(_, batch)| batch.clone()).collect::<Vec<_>>(),
        batches(b.0, MAX_BATCHES_PER_READ as u64)[MAX_BATCHES_PER_READ - 2..]
    );
    let end = one.exchange(a, &[], rest.batches[1].0).await.unwrap();
    assert!(end.batches.is_empty() && !end.rewound && !end.trimmed && !rest.trimmed);

    assert_eq!(one.snapshot().await.unwrap(), None);
    one.save_snapshot(second, b"newer".into(), second).await.unwrap();
    other.save_snapshot(first, b"older".into(), start).await.unwrap();
    assert_eq!(other.snapshot().await.unwrap(), Some((second, b"newer".into())));
    assert_eq!(other.exchange(b, &[], start).await.unwrap().batches[0].0, second);

    one.save_snapshot(rest.batches[1].0, b"last".into(), rest.batches[1].0).await.unwrap();
    assert!(other.exchange(b, &[], second).await.unwrap().trimmed);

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

#[tokio::test]
async fn sqlite_conforms() {
    let dir = tempfile::tempdir().unwrap();
    let open = || Sqlite::open(Some(dir.path()), Arc::new(wall)).unwrap();
    check_conformance(&open(), &open()).await;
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
    let open = || Redis::new(format!("redis://127.0.0.1:{port}/3").parse().unwrap());
    let one = open();
    for _ in 0..200 {
        if one.get("ready").await.is_ok() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    check_conformance(&one, &open()).await;
    assert!(one.exchange(Replica(1), &[], Position(u64::MAX >> 1, 0)).await.unwrap().rewound);
}
