//! Replicas that receive each other's log entries late, or not at all.

use tidegate_policy::*;

use crate::{POOL, START, request, spec};

const ACCOUNT: Account = Account { credential: 1, model: 0 };

fn replicas(spec: PoolSpec) -> [LimiterState; 2] {
    [1, 2].map(|id| {
        let mut state = LimiterState::new(Replica(id), Snapshot::default(), true);
        state.open(POOL, || spec.clone(), START);
        state
    })
}

/// Requests `call` with a lease of a minute, and returns whether it is admitted at once.
fn try_admit(state: &mut LimiterState, call: CallId, now: Time) -> bool {
    let request = Request { call, lease: 60.0, ..request(call.replica(), 0, 1, Priority::Standard, now) };
    state.with_pool(POOL, now, |pool| pool.request(request, now)).unwrap() == Some(Decision::Go)
}

fn finish(state: &mut LimiterState, call: CallId, answer: Option<ProviderFeedback>, ending: Settlement, now: Time) {
    state.with_pool(POOL, now, |pool| pool.finish(call, answer, ending, now));
}

#[test]
fn calls_withdrawn_during_a_partition_refund_only_this_replicas_share() {
    let limit =
        Limit { resource: Resource::Requests, period: Period::Day, amount: 12.0, source: Source::Configuration };
    let limits = ConfiguredLimits { rates: vec![(limit, Refill::AtMidnight(ResetTimeZone::Utc))], concurrency: None };
    let ([mut state, _], me) = (replicas(PoolSpec { limits, ..spec(None) }), Replica(1));
    assert!((0..6).all(|number| try_admit(&mut state, me.call(number), START + f64::from(number))));
    let now = START + 10.0;
    state.enter_partition(&[Replica(2)]);
    assert!(try_admit(&mut state, me.call(6), now));
    (4..7).for_each(|number| finish(&mut state, me.call(number), None, Settlement::NotSent, now));
    let share = (7..20).take_while(|number| try_admit(&mut state, me.call(*number), now)).count();
    assert_eq!(share, 4, "half of the 8 that are left");
}

#[test]
fn a_call_reported_late_counts_unless_the_headers_include_it() {
    let left_if_peer_sent_at = |seconds: f64| {
        let ([mut ours, mut theirs], me) = (replicas(spec(None)), Replica(1));
        let reading = CounterReading {
            resource: Resource::Requests,
            period: Some(Period::Day),
            project: false,
            limit: Some(100.0),
            remaining: Range { low: 50.0, high: 50.0 },
            reset: None,
        };
        let answer = ProviderFeedback { readings: vec![reading], verdict: Verdict::Accepted };
        assert!(
            try_admit(&mut theirs, Replica(2).call(0), START + seconds)
                && try_admit(&mut ours, me.call(0), START + 5.0)
        );
        finish(&mut ours, me.call(0), Some(answer), Settlement::Unknown, START + 5.5);
        let now = START + 10.0;
        assert!(try_admit(&mut ours, me.call(1), now));
        theirs.take_unwritten().iter().for_each(|entry| ours.apply(entry, &mut Applied::default(), now));
        ours.pool(POOL).unwrap().levels(ACCOUNT, now).next().unwrap().1.round()
    };
    assert_eq!([3.0, 7.0].map(left_if_peer_sent_at), [49.0, 48.0]);
}

#[test]
fn calls_from_just_before_a_clock_jump_keep_their_slots() {
    let ([mut ours, mut theirs], jump) = (replicas(spec(Some(2))), 7200.0);
    assert!(try_admit(&mut ours, Replica(1).call(0), START) && try_admit(&mut theirs, Replica(2).call(0), START));
    let now = START + jump + 0.1;
    ours.postpone_leases(jump);
    for mut entry in theirs.take_unwritten() {
        entry.follow_jump(now, jump);
        ours.apply(&entry, &mut Applied::default(), now);
    }
    let mut running_at = |now| {
        ours.with_pool(POOL, now, |pool| pool.dispatch(now));
        ours.pool(POOL).unwrap().in_flight()
    };
    assert_eq!([running_at(now), running_at(now + 59.0), running_at(now + 61.0)], [2, 2, 0]);
}
