//! `LimiterState` stays bounded however many API keys and agents it sees, and keeps to a limit in any order of events.

mod replicas;

use tidegate_policy::*;

const START: Time = Time(1_800_000_000.0);
const POOL: PoolId = PoolId(0);

fn spec(concurrency: Option<u32>) -> PoolSpec {
    let preset = Metering { rule: TokenRule::Used, input: InputBasis::Tokens, output_weight: 1 };
    PoolSpec { name: "pool".into(), limits: ConfiguredLimits { rates: Vec::new(), concurrency }, preset }
}

/// A request whose API key, agent, task and circuit are all identified by `id`.
fn request(replica: Replica, number: u32, id: u64, priority: Priority, now: Time) -> Request {
    let (account, order) = (Account { credential: id, model: 0 }, QueuePosition::new(priority, id, now));
    Request {
        call: replica.call(number),
        account,
        demand: Demand::default(),
        order,
        task: id,
        need: None,
        circuit: CircuitId(id),
        retry: false,
        has_fallback: false,
        deadline: now + 1e6,
        lease: 1e6,
        has_failed: false,
        expects_long_reasoning: false,
    }
}

#[test]
fn state_stays_bounded_when_every_call_has_a_new_api_key_and_agent() {
    let (me, mut sizes) = (Replica(1), Vec::new());
    let mut state = LimiterState::new(me, false);
    for number in 0..45_000_u32 {
        let (now, id) = (START + f64::from(number), u64::from(number) + 1);
        for pool in [POOL, PoolId(id)] {
            state.open(pool, || spec(None), now);
            state.with_pool(pool, now, |pool| {
                assert_eq!(pool.request(request(me, number, id, Priority::Standard, now), now), Some(Decision::Go));
                pool.finish(me.call(number), None, Settlement::Unknown, now);
            });
        }
        if number % 15_000 == 14_999 {
            sizes.push((state.pools().count(), format!("{:?}", state.pool(POOL).unwrap()).len()));
        }
    }
    assert!(sizes.iter().all(|(pools, debug_bytes)| *pools <= 10_000 && *debug_bytes < 4_000_000), "{sizes:?}");
}
