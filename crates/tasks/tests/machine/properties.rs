//! Property tests: random tasks under failures, crashes and cancellations, with people who answer truthfully.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;
use tidegate_tasks::*;

use crate::rig::*;

/// Groups of calls. The code makes all of a group at once, and waits for them.
fn program(random: &mut Rng) -> Vec<Vec<Request>> {
    let effects = [Effect::None, Effect::Idempotent, Effect::AtMostOnce];
    let some_options = |random: &mut Rng, effect| StepOptions {
        reconciles: effect != Effect::None && random.bool(),
        raises: random.u8(..4) == 0,
        timeout: random.bool().then_some(5.0),
        ..options(effect)
    };
    let some_call = |random: &mut Rng, name: String| match effects.get(random.usize(..5)) {
        None if random.bool() => call(&name, Kind::Sleep { seconds: random.f64() * 48.0 * HOUR }),
        None => call(&name, Kind::Question { within: random.bool().then_some(HOUR), answer: None }),
        Some(&effect) => {
            let undo_effect = effects[random.usize(1..3)];
            let undo =
                (effect != Effect::None && random.bool()).then(|| Undo(some_options(random, undo_effect).into()));
            Request { undo, ..step(&name, some_options(random, effect)) }
        }
    };
    (0..random.u8(1..6))
        .map(|group| (0..random.u8(1..4)).map(|index| some_call(random, format!("{group}.{index}"))).collect())
        .collect()
}

#[derive(Default)]
struct World {
    rig: Rig,
    /// How often each step has taken effect.
    effects: HashMap<String, u32>,
    keys: HashMap<String, String>,
    undone: Vec<String>,
    /// How many groups the code has requested since it last started, and whether it has ended.
    groups_requested: usize,
    ended: bool,
}

impl World {
    fn run_code(&mut self, program: &[Vec<Request>]) {
        let rig = &mut self.rig;
        while rig.run.is_executing()
            && !self.ended
            && rig.resolved.len() == program[..self.groups_requested].iter().flatten().count()
        {
            let failed = rig.resolved.iter().any(|(_, outcome)| !matches!(outcome, Outcome::Done(_)));
            match program.get(self.groups_requested).filter(|_| !failed) {
                Some(group) => group
                    .iter()
                    .for_each(|request| rig.apply_uncommitted(|run, now| run.request(request.clone(), now)).unwrap()),
                None => {
                    self.ended = true;
                    return rig.apply_uncommitted(|run, now| {
                        run.finish(if failed { Err("a step failed".into()) } else { Ok(json("1")) }, now)
                    });
                }
            }
            self.groups_requested += 1;
        }
    }

    fn apply_effect(&mut self, job: &AttemptSpec) {
        let count = self.effects.entry(job.step.to_string()).or_default();
        *count += 1;
        assert!(*count == 1 || job.effect != Effect::AtMostOnce, "{job:?}");
    }

    fn end_a_job(&mut self, random: &mut Rng) {
        let job = self.rig.jobs.remove(random.usize(..self.rig.jobs.len()));
        let has_acted = self.effects.contains_key(&*job.step);
        assert_eq!(*self.keys.entry(job.step.to_string()).or_insert(job.idempotency_key.clone()), job.idempotency_key);
        assert!(self.rig.reload().steps().iter().all(|step| step.step != job.step || step.status != "completed"));
        self.undone.extend(job.undone.as_ref().map(|_| job.step.to_string()));
        let outcome = match random.u8(..8) {
            0 => AttemptOutcome::Interrupted { lingering: false },
            1 => failure(),
            2 => AttemptOutcome::Postponed { error: "a limit".into(), wait: random.f64() * 30.0 * HOUR },
            3 if !has_acted => AttemptOutcome::Refused("declined".into()),
            _ if job.reconcile && !has_acted => AttemptOutcome::Refused(String::new()),
            _ => AttemptOutcome::Done(json("2")),
        };
        if !job.reconcile
            && (matches!(outcome, AttemptOutcome::Done(_))
                || (!matches!(outcome, AttemptOutcome::Refused(_)) && random.bool()))
        {
            self.apply_effect(&job);
        }
        self.rig.apply_uncommitted(|run, now| run.report_attempt(job.entry, outcome.into(), now));
    }

    fn answer_an_item(&mut self, random: &mut Rng) {
        let item = random.choice(self.rig.inbox.values().cloned().collect::<Vec<_>>()).unwrap();
        assert_ne!(item.reason, Reason::Parked, "{item:?}");
        let choice = match (item.reason, self.effects.contains_key(&*item.step)) {
            (Reason::InDoubt, true) => Choice::Answer,
            (Reason::InDoubt, false) | (Reason::UndoFailed, _) => Choice::Retry,
            (Reason::UndoApproval, _) => Choice::Approve,
            _ => item.choices[random.usize(..item.choices.len())],
        };
        self.rig.command(answer(&item.step, choice)).unwrap();
    }

    fn restart(&mut self, loss: WorkerLoss, random: &mut Rng) {
        self.rig
            .jobs
            .clone()
            .iter()
            .filter(|job| !job.reconcile && random.bool())
            .for_each(|job| self.apply_effect(job));
        self.rig.restart(loss);
        (self.groups_requested, self.ended) = (0, false);
    }

    fn turn(&mut self, program: &[Vec<Request>], random: &mut Rng) {
        self.run_code(program);
        if random.u8(..8) == 0 {
            return self.restart(WorkerLoss::Died, random);
        }
        self.rig.commit();
        assert_eq!(self.rig.run.state() == State::NeedsPerson, !self.rig.inbox.is_empty());
        self.rig.report_blocked();
        match random.u8(..40) {
            _ if self.rig.run.state().is_final() => {}
            0 => self.rig.command(Command::Cancel(Attribution::new("test", None).unwrap())).unwrap(),
            1..5 if self.rig.run.next_timer().is_some() => drop(self.rig.wait()),
            5..10 if self.rig.run.is_idle() => self.restart(WorkerLoss::None, random),
            _ if !self.rig.jobs.is_empty() => self.end_a_job(random),
            _ if !self.rig.inbox.is_empty() => self.answer_an_item(random),
            // It panics if the run waits for nothing at all.
            _ => drop(self.rig.wait()),
        }
    }
}

#[test]
fn every_run_ends_with_no_effect_repeated_and_all_undone_in_reverse() {
    let mut final_states = BTreeSet::new();
    for seed in 0..1000 {
        println!("seed {seed}");
        let (random, mut world) = (&mut Rng::with_seed(seed), World::default());
        let program = program(random);
        let has_ended = (0..2000).any(|_| {
            world.turn(&program, random);
            !world.rig.run.has_uncommitted_entries() && world.rig.run.state().is_final()
        });
        assert!(has_ended && world.rig.inbox.is_empty() && world.rig.jobs.is_empty());
        assert_eq!(world.rig.reload().outcome(), world.rig.run.outcome());
        assert!(world.undone.is_sorted_by(|earlier, later| earlier >= later), "{:?}", world.undone);
        let state = world.rig.run.state();
        for request in program
            .iter()
            .flatten()
            .filter(|request| request.undo.is_some() && world.effects.contains_key(&*request.step))
        {
            assert_eq!(
                world.effects.contains_key(&format!("{}:undo", request.step)),
                state != State::Completed,
                "{request:?}"
            );
        }
        final_states.insert(state);
    }
    assert_eq!(final_states.len(), 3);
}
