//! Two hundred replicas that share a limit of 5,000 calls a second, through kills, pauses and a failover.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tidegate_policy::{Report, Time};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::budgets::budget;
use crate::client::chat;
use crate::harness::NO_LOOP_GUARD;
use crate::mock::{Mock, Script, pause};
use crate::queueing::limited;
use crate::site::Site;

const REPLICAS: usize = 200;
/// Each could make five calls a second, so the fleet asks for far more than the limit.
const AGENTS: usize = 12;
const CALLS_PER_SEC: f64 = 5000.0;
const BURST_SECS: f64 = 1.0;
const SECONDS: f64 = 20.0;
const KILLED: usize = 5;
const PAUSED: usize = 5;

#[tokio::test(start_paused = true)]
async fn two_hundred_replicas_keep_to_one_limit_and_use_all_of_it() {
    let (sent, began) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
    let times = sent.clone();
    let mock = Mock::new(move |_, _| {
        times.lock().unwrap().push(began.elapsed().as_secs_f64());
        Script::using(10, 10).after(0.2)
    });
    let site = Site::new(mock.dial());
    site.set_rows(Default::default());
    let limit = limited(&format!("rpm = {}\nburst = {BURST_SECS}", 60.0 * CALLS_PER_SEC));
    let toml = format!("{limit}{}{NO_LOOP_GUARD}", budget("scope = 'fleet'\nperiod = 'day'\nusd = 100000"));
    let mut rigs = Vec::new();
    for _ in 0..REPLICAS {
        rigs.push(site.replica(&toml).await);
    }
    pause(0.5).await;
    let from = began.elapsed().as_secs_f64();
    let answered: Arc<[AtomicU32]> = rigs.iter().map(|_| AtomicU32::new(0)).collect();
    let mut agents: Vec<_> = rigs.iter().map(|_| JoinSet::new()).collect();
    for (replica, agent) in (0..REPLICAS).flat_map(|replica| (0..AGENTS).map(move |agent| (replica, agent))) {
        let (rig, answered) = (rigs[replica].clone(), answered.clone());
        agents[replica].spawn(async move {
            while began.elapsed().as_secs_f64() < from + SECONDS {
                let got = chat("hi").agent(&format!("{replica}-{agent}")).to(&rig).await;
                assert_eq!(got.status, 200, "{got:?}");
                answered[replica].fetch_add(1, Relaxed);
            }
        });
    }
    pause(4.0).await;
    (0..KILLED + PAUSED).for_each(|replica| site.suspend(replica, true));
    agents[..KILLED].iter_mut().for_each(JoinSet::abort_all);
    pause(7.0).await;
    (KILLED..KILLED + PAUSED).for_each(|replica| site.suspend(replica, false));
    // The primary fails, and the one that takes over lacks its last writes.
    pause(2.0).await;
    let replicated = site.rows();
    pause(0.05).await;
    site.freeze(true);
    pause(2.0).await;
    site.set_rows(replicated);
    site.freeze(false);
    for agents in agents.drain(KILLED..) {
        agents.join_all().await;
    }

    let sent = sent.lock().unwrap().clone();
    let share_of_limit = |start: f64, seconds: f64| {
        let calls = sent.iter().filter(|at| (from + start..from + start + seconds).contains(*at)).count();
        calls as f64 / (seconds * CALLS_PER_SEC)
    };
    let by_second: Vec<_> = (0..SECONDS as u32).map(|second| share_of_limit(second.into(), 1.0)).collect();
    // The first two seconds include the burst that the limit allows.
    let used = share_of_limit(2.0, SECONDS - 2.0);
    let counts: Vec<_> = answered[KILLED + PAUSED..].iter().map(|count| count.load(Relaxed)).collect();
    let (least, most) = (*counts.iter().min().unwrap(), *counts.iter().max().unwrap());
    let renewals = site.renewals() as f64 / sent.len() as f64;
    println!(
        "{used:.3} of the limit; {least} to {most} calls a replica; {renewals:.2} renewals a call; {by_second:.2?}"
    );
    assert!((0.97..=1.02).contains(&used) && 3 * least > 2 * most);
    let allowed = 1.02 + BURST_SECS / 10.0;
    assert!((0..=10).all(|start| share_of_limit(start.into(), 10.0) <= allowed));

    // The killed replicas' calls in flight stay charged.
    let presumed = ["presumed.tokens", "presumed.usd"];
    pause(2.0).await;
    assert_no_gauges(&site, &[&presumed[..], &["replicas", "lease", "users"]].concat());
    for rig in &rigs[KILLED..] {
        assert!(rig.engine.close().await);
    }
    assert_no_gauges(&site, &presumed);
}

fn assert_no_gauges(site: &Site, except: &[&str]) {
    for (key, mut row) in site.rows() {
        let mut gauges = row.renew(&Report::default(), 0, Time::default()).0.gauges;
        except.iter().for_each(|name| gauges.add(name, -gauges.get(name)));
        gauges.add_all(&Default::default(), 0.0);
        assert!(gauges.is_empty(), "{key}: {gauges:?}");
    }
}
