//! Replicas whose reports reach the store late, twice or not at all.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidegate_policy::*;

use crate::{POOL, START, request, spec};

const ACCOUNT: Account = Account { credential: 1, model: 0 };

#[derive(Default)]
struct Store(HashMap<String, Row>);

impl Store {
    fn apply(&mut self, reports: &[Report], now: Time) -> Vec<View> {
        reports.iter().map(|report| self.0.entry(report.key.clone()).or_default().renew(report, 1, now).0).collect()
    }

    fn renew(&mut self, state: &mut LimiterState, now: Time) {
        let renewal = state.begin_renewal(rows(), now);
        let views = self.apply(&renewal.reports, now);
        state.finish_renewal(renewal, &views, now);
    }

    fn replicas(&mut self, spec: PoolSpec) -> [LimiterState; 2] {
        let mut replicas = [1, 2].map(|id| LimiterState::new(Replica(id), true));
        for state in &mut replicas {
            state.join(START);
            state.open(POOL, || spec.clone(), START);
        }
        [0, 1, 0].into_iter().for_each(|index| self.renew(&mut replicas[index], START));
        replicas
    }
}

fn rows() -> Vec<RowId> {
    vec![RowId::Fleet, RowId::Pool(POOL), RowId::Account(POOL, ACCOUNT)]
}

fn daily(amount: f64) -> PoolSpec {
    let limit = Limit { resource: Resource::Requests, period: Period::Day, amount, source: Source::Configuration };
    let limits = ConfiguredLimits { rates: vec![(limit, Refill::AtMidnight(ResetTimeZone::Utc))], concurrency: None };
    PoolSpec { limits, ..spec(None) }
}

/// Requests `call` with a lease of a minute, and returns whether it is admitted at once.
fn try_admit(state: &mut LimiterState, call: CallId, now: Time) -> bool {
    let request = Request { call, lease: 60.0, ..request(call.replica(), 0, 1, Priority::Standard, now) };
    let is_admitted = state.with_pool(POOL, now, |pool| pool.request(request, now)).unwrap() == Some(Decision::Go);
    state.with_pool(POOL, now, |pool| pool.cancel(call));
    is_admitted
}

fn finish(state: &mut LimiterState, call: CallId, ending: Settlement, now: Time) {
    state.with_pool(POOL, now, |pool| pool.finish(call, None, ending, now));
}

#[test]
fn calls_withdrawn_during_a_partition_refund_only_this_replicas_share() {
    let ([mut state, _], me) = (Store::default().replicas(daily(12.0)), Replica(1));
    assert!((0..6).all(|number| try_admit(&mut state, me.call(number), START + f64::from(number))));
    let now = START + 10.0;
    state.enter_partition();
    assert!(try_admit(&mut state, me.call(6), now));
    (4..7).for_each(|number| finish(&mut state, me.call(number), Settlement::NotSent, now));
    let share = (7..20).take_while(|number| try_admit(&mut state, me.call(*number), now)).count();
    assert_eq!(share, 4, "half of the 8 that are left");
}

#[test]
fn a_row_with_fields_and_counts_from_a_later_release_is_still_shared() {
    let mut store = Store::default();
    let [mut ours, mut theirs] = store.replicas(daily(10.0));
    let now = START + 2.0;
    assert!(try_admit(&mut theirs, Replica(2).call(0), now));
    store.renew(&mut theirs, now);
    let mut reports = theirs.begin_renewal(rows(), now + 2.0).reports;
    let report = reports.iter_mut().find(|report| report.key.starts_with("pool")).unwrap();
    report.parts[0].totals.add("images", 3);
    // The second byte is the header of a map with named fields.
    let value = report
        .value
        .insert(store.apply(&[Report { key: report.key.clone(), ..Report::default() }], now)[0].value.clone().unwrap());
    value[1] += 1;
    value.extend(b"\xa3new\x01");
    report.stamp = Stamp(0.0, now.0 + 2.0);
    store.apply(&reports, now);
    let mut newcomer = LimiterState::new(Replica(3), true);
    for state in [&mut ours, &mut newcomer] {
        store.renew(state, now + 2.0);
        assert_eq!(state.pool(POOL).unwrap().levels(ACCOUNT, now + 2.0).next().unwrap().1, 9.0);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn lost_late_and_repeated_reports_leave_the_counters_right(
        steps in prop::collection::vec((0..2_usize, 0..8_u8, 0..40_u8), 1..150),
    ) {
        let mut store = Store::default();
        let mut replicas = store.replicas(daily(1000.0));
        let (mut now, mut running, mut sent, mut delayed) = (START + 1.0, [Vec::new(), Vec::new()], 0.0, Vec::new());
        for (number, (index, action, tenths)) in steps.into_iter().enumerate() {
            now = now + f64::from(tenths) / 10.0;
            let (state, call) = (&mut replicas[index], Replica(index as u32 + 1).call(number as u32));
            match action {
                0 | 1 if try_admit(state, call, now) => {
                    running[index].push(call);
                    sent += 1.0;
                }
                2 | 3 if let Some(call) = running[index].pop() => {
                    finish(state, call, if action == 2 { Settlement::Unknown } else { Settlement::NotSent }, now);
                    sent -= f64::from(action - 2);
                }
                // The reply is lost, or the report is too and may arrive later.
                4 | 5 => {
                    let renewal = state.begin_renewal(rows(), now);
                    if action == 4 {
                        store.apply(&renewal.reports, now);
                    }
                    delayed.push(renewal.reports.clone());
                    state.fail_renewal(renewal, now);
                }
                6 => drop(store.apply(&delayed.pop().unwrap_or_default(), now)),
                _ => store.renew(state, now),
            }
        }
        for (state, running) in replicas.iter_mut().zip(running) {
            running.into_iter().for_each(|call| finish(state, call, Settlement::Unknown, now));
        }
        [0, 1, 0].into_iter().for_each(|index| store.renew(&mut replicas[index], now));
        for pool in replicas.iter().map(|state| state.pool(POOL).unwrap()) {
            let left = pool.levels(ACCOUNT, now).next().unwrap().1;
            prop_assert!((left - (1000.0 - sent)).abs() < 1e-6 && pool.in_flight() == 0, "{left} after {sent}");
        }
    }
}
