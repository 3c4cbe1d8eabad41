//! `LimiterState` with unbounded distinct names, and with arbitrary orders of events.

mod copies;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidegate_policy::*;

const START: Time = Time(1_800_000_000.0);
const POOL: PoolId = PoolId(0);

fn spec(concurrency: Option<u32>) -> PoolSpec {
    let preset = Metering { rule: TokenRule::Used, input: InputBasis::Tokens, output_weight: 1 };
    PoolSpec { name: "pool".into(), ceiling: ConfiguredLimits { rates: Vec::new(), concurrency }, preset }
}

fn request(replica: Replica, number: u32, name: u64, priority: Priority, now: Time) -> Request {
    let (account, order) = (Account { credential: name, model: 0 }, QueuePosition::new(priority, name, now));
    Request {
        call: replica.call(number),
        account,
        demand: Demand::default(),
        order,
        task: name,
        need: None,
        circuit: CircuitId(name),
        retry: false,
        has_fallback: false,
        deadline: now + 1e6,
        lease: 1e6,
        has_failed: false,
        expects_long_reasoning: false,
    }
}

#[test]
fn state_stays_bounded_with_ever_new_keys_and_agents() {
    let (me, mut sizes) = (Replica(1), Vec::new());
    let mut state = LimiterState::new(me, Snapshot::default(), false);
    for number in 0..45_000_u32 {
        let (now, name) = (START + f64::from(number), u64::from(number) + 1);
        for pool in [POOL, PoolId(name)] {
            state.open(pool, || spec(None), now);
            state.with_pool(pool, now, |pool| {
                assert_eq!(pool.request(request(me, number, name, Priority::Standard, now), now), Some(Decision::Go));
                pool.finish(me.call(number), None, Settlement::Unknown, now);
            });
        }
        if number % 15_000 == 14_999 {
            sizes.push((state.pools().count(), format!("{:?}", state.pool(POOL).unwrap()).len()));
        }
    }
    assert!(sizes.iter().all(|(pools, shared)| *pools <= 10_000 && *shared < 3_000_000), "{sizes:?}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn two_synced_replicas_serve_every_call_within_the_limit(
        steps in prop::collection::vec((0..2_usize, 0..4_u8, 0..3_u64, 0..3_usize), 1..120),
    ) {
        let mut copies = [1, 2].map(|id| LimiterState::new(Replica(id), Snapshot::default(), true));
        copies.iter_mut().for_each(|state| state.open(POOL, || spec(Some(2)), START));
        let (mut now, mut waiting, mut running) = (START, Vec::<CallId>::new(), Vec::<CallId>::new());
        let side_of = |call: CallId| call.replica().0 as usize - 1;
        let draining = std::iter::repeat_n((0, 0, 0, 0), 300);
        for (number, (side, action, name, class)) in steps.into_iter().chain(draining).enumerate() {
            now = now + 0.3;
            if action >= 2 {
                let request = request(Replica(side as u32 + 1), number as u32, name, Priority::ALL[class], now);
                let decision = copies[side].with_pool(POOL, now, |pool| pool.request(request, now)).unwrap();
                if decision.is_some() { running.push(request.call) } else { waiting.push(request.call) }
            } else if action == 1 && let Some(call) = waiting.pop() {
                copies[side_of(call)].with_pool(POOL, now, |pool| pool.cancel(call));
            } else if let Some(call) = running.pop() {
                copies[side_of(call)].with_pool(POOL, now, |pool| pool.finish(call, None, Settlement::Unknown, now));
            }
            for side in [0, 1, 0, 1] {
                for entry in copies[1 - side].take_journal() {
                    copies[side].apply(&entry, &mut Applied::default(), now);
                }
                for (call, decision) in copies[side].with_pool(POOL, now, |pool| pool.dispatch(now)).unwrap().decided {
                    prop_assert_eq!((decision, side_of(call)), (Decision::Go, side));
                    waiting.retain(|other| *other != call);
                    running.push(call);
                }
            }
            for entry in copies[1].take_journal() {
                copies[0].apply(&entry, &mut Applied::default(), now);
            }
            prop_assert!(running.len() <= 2);
        }
        prop_assert!(waiting.is_empty() && running.is_empty());
        prop_assert!(copies.iter().all(|state| state.pool(POOL).is_some_and(|pool| pool.waiting() + pool.in_flight() == 0)));
    }
}
