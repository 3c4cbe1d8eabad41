//! `LimiterState` stays bounded however many API keys and agents it sees, and keeps to a limit in any order of events.

mod replicas;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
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
    let mut state = LimiterState::new(me, Snapshot::default(), false);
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
    assert!(sizes.iter().all(|(pools, debug_bytes)| *pools <= 10_000 && *debug_bytes < 3_000_000), "{sizes:?}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn two_synced_replicas_serve_every_call_within_the_limit(
        steps in prop::collection::vec((0..2_usize, 0..4_u8, 0..3_u64, 0..3_usize), 1..120),
    ) {
        let mut replicas = [1, 2].map(|id| LimiterState::new(Replica(id), Snapshot::default(), true));
        replicas.iter_mut().for_each(|state| state.open(POOL, || spec(Some(2)), START));
        let (mut now, mut waiting, mut running) = (START, Vec::<CallId>::new(), Vec::<CallId>::new());
        let index_of = |call: CallId| call.replica().0 as usize - 1;
        // Action 0 finishes a call, 1 cancels a queued call if there is one, and 2 or 3 starts a call.
let draining = std::iter::repeat_n((0, 0, 0, 0), 300);
        for (number, (index, action, id, class)) in steps.into_iter().chain(draining).enumerate() {
            now = now + 0.3;
            if action >= 2 {
                let request = request(Replica(index as u32 + 1), number as u32, id, Priority::ALL[class], now);
                let decision = replicas[index].with_pool(POOL, now, |pool| pool.request(request, now)).unwrap();
                if decision.is_some() { running.push(request.call) } else { waiting.push(request.call) }
            } else if action == 1 && let Some(call) = waiting.pop() {
                replicas[index_of(call)].with_pool(POOL, now, |pool| pool.cancel(call));
            } else if let Some(call) = running.pop() {
                replicas[index_of(call)].with_pool(POOL, now, |pool| pool.finish(call, None, Settlement::Unknown, now));
            }
            for index in [0, 1, 0, 1] {
                for entry in replicas[1 - index].take_unwritten() {
                    replicas[index].apply(&entry, &mut Applied::default(), now);
                }
                let dispatch = replicas[index].with_pool(POOL, now, |pool| pool.dispatch(now)).unwrap();
                for (call, decision) in dispatch.decided {
                    prop_assert_eq!((decision, index_of(call)), (Decision::Go, index));
                    waiting.retain(|other| *other != call);
                    running.push(call);
                }
            }
            for entry in replicas[1].take_unwritten() {
                replicas[0].apply(&entry, &mut Applied::default(), now);
            }
            prop_assert!(running.len() <= 2);
        }
        prop_assert!(waiting.is_empty() && running.is_empty());
        let is_idle = |pool: &Pool| pool.waiting() + pool.in_flight() == 0;
        prop_assert!(replicas.iter().all(|state| state.pool(POOL).is_some_and(is_idle)));
    }
}
