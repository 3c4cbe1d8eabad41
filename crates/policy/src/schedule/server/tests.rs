//! The scheduler against a model of a server, on a virtual clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;

use crate::{Arrival, CacheScope, CallId, CircuitId, Priority, Replica, Schedule, Scheduler, Time};

type ServiceTime = fn(&mut Rng) -> f64;

const EVEN: ServiceTime = |rng| 0.5 + rng.f64();
/// Log-normal, with a mean of about one second.
const HEAVY_TAILED: ServiceTime = |rng| 0.5 * (1.2 * ((0..12).map(|_| rng.f64()).sum::<f64>() - 6.0)).exp();

/// Workers that each send a batch call as soon as their last has ended, to a server that runs `slots` at once.
struct Simulation {
    scheduler: Scheduler,
    now: Time,
    rng: Rng,
    service_time: ServiceTime,
    slots: usize,
    ignores_disconnects: bool,
    calls: u32,
    /// When each held call must poll again.
    held: BTreeMap<CallId, Time>,
    queue: VecDeque<CallId>,
    running: BTreeMap<CallId, Time>,
    people: BTreeSet<CallId>,
    withdrawn: BTreeSet<CallId>,
}

impl Simulation {
    fn new(workers: usize, slots: usize, service_time: ServiceTime, seed: u64) -> Simulation {
        let (scheduler, now, held, queue, running, people, withdrawn) = Default::default();
        let (rng, ignores_disconnects, calls) = (Rng::with_seed(seed), false, 0);
        let mut simulation = Simulation {
            scheduler,
            now,
            rng,
            service_time,
            slots,
            ignores_disconnects,
            calls,
            held,
            queue,
            running,
            people,
            withdrawn,
        };
        for _ in 0..workers {
            simulation.arrive(Priority::Batch);
        }
        simulation
    }

    fn arrive(&mut self, priority: Priority) -> CallId {
        self.calls += 1;
        let call = Replica(0).call(self.calls);
        let arrival = Arrival {
            call,
            circuit: CircuitId(0),
            provider: 0,
            scope: CacheScope(0),
            prompt: None,
            priority,
            max_wait: 240.0,
            timeout: None,
            is_streamed: false,
            fallback_after: None,
            has_automatic_cache: false,
            shows_start: false,
            may_queue: true,
            can_withdraw: true,
        };
        self.scheduler.arrive(arrival, self.now);
        self.held.insert(call, self.now);
        self.poll(call);
        call
    }

    fn poll(&mut self, call: CallId) {
        match self.scheduler.poll(call, self.now) {
            Schedule::Held { until, .. } => drop(self.held.insert(call, until)),
            Schedule::Go { .. } if self.held.remove(&call).is_none() => {}
            Schedule::Go { .. } => {
                self.scheduler.sent(call, self.now);
                self.queue.push_back(call);
            }
            Schedule::Withdraw => {
                self.withdrawn.insert(call);
                self.queue.retain(|queued| *queued != call || self.ignores_disconnects);
                self.scheduler.finish(call, false, None, self.now);
                self.arrive(Priority::Batch);
            }
        }
    }

    /// Runs for `seconds`, with a person's call as it begins. Returns the answers per second.
    fn run(&mut self, seconds: f64) -> f64 {
        let (end, person, mut answers) = (self.now + seconds, self.arrive(Priority::Interactive), 0.0);
        self.people.insert(person);
        while self.now < end {
            while self.running.len() < self.slots
                && let Some(call) = self.queue.pop_front()
            {
                self.running.insert(call, self.now + (self.service_time)(&mut self.rng));
            }
            self.now = self.now + 0.005;
            let ended: Vec<_> = self.running.extract_if(.., |_, ends| *ends <= self.now).collect();
            for (call, _) in ended {
                self.scheduler.finish(call, true, None, self.now);
                if !self.people.contains(&call) && !self.withdrawn.contains(&call) {
                    answers += 1.0;
                    self.arrive(Priority::Batch);
                }
            }
            let due = self.held.iter().filter(|(_, until)| **until <= self.now).map(|(call, _)| *call);
            due.chain(self.scheduler.take_woken()).collect::<Vec<_>>().into_iter().for_each(|call| self.poll(call));
        }
        answers / seconds
    }
}

#[test]
fn the_limit_follows_a_server_that_gains_and_loses_slots() {
    let mut simulation = Simulation::new(100, 4, EVEN, 1);
    for (slots, seconds_to_adapt) in [(4, 30.0), (32, 90.0), (8, 150.0)] {
        simulation.slots = slots;
        simulation.run(seconds_to_adapt);
        let throughput = simulation.run(60.0);
        assert!(throughput > 0.9 * slots as f64, "{slots} slots: {throughput}");
        assert!(simulation.queue.len() <= slots, "{slots} slots: {} queued", simulation.queue.len());
    }
}

#[test]
fn heavy_tailed_replies_keep_the_server_busy_and_its_queue_short() {
    // Slots are measured about once a minute, so a count that is too high can last for most of a run.
    let mut long_queues = Vec::new();
    for (slots, seed) in [4, 8, 32].into_iter().flat_map(|slots| (0..5).map(move |seed| (slots, seed))) {
        let mut simulation = Simulation::new(25 * slots, slots, HEAVY_TAILED, seed);
        simulation.run(60.0);
        let (mut running, mut queued) = (0, 0);
        for _ in 0..100 {
            simulation.run(1.0);
            (running, queued) = (running + simulation.running.len(), queued + simulation.queue.len());
        }
        assert!(running > 92 * slots && queued < 200 * slots, "{slots} slots, seed {seed}: {running} {queued}");
        long_queues.extend((queued >= 100 * slots).then_some((slots, seed)));
    }
    assert!(long_queues.len() <= 1, "{long_queues:?}");
}

#[test]
fn the_withdrawal_test_tells_whether_the_server_drops_abandoned_calls() {
    for (service_time, min_passes, max_wrong) in [(EVEN, 95, 0), (HEAVY_TAILED, 60, 5)] {
        let passes = |ignores_disconnects| {
            let cases = [2, 4, 8, 16].into_iter().flat_map(|slots| (0..25).map(move |seed| (slots, seed)));
            let passed = cases.filter(|&(slots, seed)| {
                let mut simulation =
                    Simulation { ignores_disconnects, ..Simulation::new(60 * slots, slots, service_time, seed) };
                simulation.run(25.0);
                simulation.withdrawn.len() > 12 * slots
            });
            passed.count()
        };
        let (when_dropped, when_ignored) = (passes(false), passes(true));
        assert!(when_dropped >= min_passes && when_ignored <= max_wrong, "of 100: {when_dropped} and {when_ignored}");
    }
}

#[test]
fn calls_that_hang_without_using_a_slot_do_not_stop_the_others() {
    let mut simulation = Simulation::new(100, 8, EVEN, 1);
    simulation.run(30.0);
    simulation.running.clear();
    simulation.queue.clear();
    simulation.run(10.0);
    assert!(simulation.run(30.0) > 7.0);
}

#[test]
fn a_server_that_goes_silent_gets_all_the_held_calls() {
    let mut simulation = Simulation::new(100, 4, EVEN, 1);
    simulation.run(60.0);
    assert!(simulation.held.len() > 80);
    simulation.slots = 0;
    simulation.run(30.0);
    assert!(simulation.held.is_empty());
}

#[test]
fn nothing_is_held_back_from_a_server_with_room() {
    for (service_time, seed) in [EVEN, HEAVY_TAILED].into_iter().flat_map(|time| (0..10).map(move |seed| (time, seed)))
    {
        let mut simulation = Simulation::new(100, 200, service_time, seed);
        for _ in 0..30 {
            simulation.run(1.0);
            assert!(simulation.held.is_empty() && simulation.withdrawn.is_empty(), "seed {seed}");
        }
    }
}
