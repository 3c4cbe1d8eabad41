//! The scheduler against a model of a server, on a virtual clock.

use std::collections::{BTreeMap, VecDeque};

use crate::{Arrival, CacheScope, CallId, CircuitId, Priority, Replica, Schedule, Scheduler, Time};

/// Workers that each send a batch call as soon as their last is answered, to a server that runs `slots` at once.
#[derive(Default)]
struct Simulation {
    scheduler: Scheduler,
    now: Time,
    calls: u32,
    slots: usize,
    /// When each held call must poll again.
    held: BTreeMap<CallId, Time>,
    queue: VecDeque<CallId>,
    running: BTreeMap<CallId, Time>,
}

impl Simulation {
    fn new(workers: usize, slots: usize) -> Simulation {
        let mut simulation = Simulation { slots, ..Simulation::default() };
        (0..workers).for_each(|_| simulation.arrive(Priority::Batch));
        simulation
    }

    fn arrive(&mut self, priority: Priority) {
        self.calls += 1;
        let call = Replica(0).call(self.calls);
        let arrival = Arrival {
            call,
            circuit: CircuitId(0),
            scope: CacheScope(0),
            prompt: None,
            priority,
            max_wait: 240.0,
            fallback_after: None,
            has_automatic_cache: false,
            shows_start: false,
            may_queue: true,
            can_withdraw: false,
        };
        self.scheduler.arrive(arrival, self.now);
        self.poll(call);
    }

    fn poll(&mut self, call: CallId) {
        if let Schedule::Held { until, .. } = self.scheduler.poll(call, self.now) {
            self.held.insert(call, until);
        } else {
            self.held.remove(&call);
            self.scheduler.sent(call, self.now);
            self.queue.push_back(call);
        }
    }

    /// Runs for `seconds`, with a person's call as it begins. Returns the answers per second.
    fn run(&mut self, seconds: f64) -> f64 {
        self.arrive(Priority::Interactive);
        let (end, person, mut answers) = (self.now + seconds, Replica(0).call(self.calls), 0.0);
        while self.now < end {
            self.now = self.now + 0.005;
            let ended: Vec<_> = self.running.extract_if(.., |_, ends| *ends <= self.now).collect();
            for (call, _) in ended {
                self.scheduler.finish(call, true, None, self.now);
                answers += 1.0;
                if call != person {
                    self.arrive(Priority::Batch);
                }
            }
            let due = self.held.iter().filter(|(_, until)| **until <= self.now).map(|(call, _)| *call);
            for call in due.chain(self.scheduler.take_woken()).collect::<Vec<_>>() {
                if self.held.contains_key(&call) {
                    self.poll(call);
                }
            }
            while self.running.len() < self.slots
                && let Some(call) = self.queue.pop_front()
            {
                // From 0.5 to 1.5 s, in an irregular order.
                self.running
                    .insert(call, self.now + 0.5 + (self.now.0 * 7919.3 + self.running.len() as f64 * 0.618).fract());
            }
        }
        answers / seconds
    }
}

#[test]
fn the_limit_follows_a_server_that_gains_and_loses_slots() {
    let mut simulation = Simulation::new(100, 4);
    for slots in [4, 32, 8] {
        simulation.slots = slots;
        simulation.run(120.0);
        let throughput = simulation.run(60.0);
        assert!(throughput > 0.9 * slots as f64, "{slots} slots: {throughput}");
        assert!(simulation.queue.len() <= slots, "{slots} slots: {} queued", simulation.queue.len());
    }
}

#[test]
fn a_server_that_goes_silent_gets_all_the_held_calls() {
    let mut simulation = Simulation::new(100, 4);
    simulation.run(60.0);
    assert!(simulation.held.len() > 80);
    simulation.slots = 0;
    simulation.run(30.0);
    assert!(simulation.held.is_empty());
}

#[test]
fn nothing_is_held_back_from_a_server_with_room() {
    let mut simulation = Simulation::new(100, 200);
    for _ in 0..60 {
        simulation.run(1.0);
        assert!(simulation.held.is_empty());
    }
}
