use std::collections::BTreeMap;

use tidegate_policy::{RetryPolicy, Time};
use tidegate_tasks::chain::Head;
use tidegate_tasks::*;

pub const HOUR: f64 = 3600.0;

pub fn json(text: &str) -> Json {
    Json::parse(text.into()).unwrap()
}

pub fn options(effect: Effect) -> StepOptions {
    StepOptions {
        retry: RetryPolicy { jitter: Default::default(), ..Default::default() },
        ..StepOptions::new("f".into(), effect)
    }
}

pub fn call(name: &str, kind: Kind) -> Request {
    Request { step: name.into(), kind, input: json("1"), undo: None }
}

pub fn step(name: &str, options: StepOptions) -> Request {
    call(name, Kind::Step(options.into()))
}

pub fn failure() -> AttemptOutcome {
    AttemptOutcome::Failed { error: "no luck".into(), retryable: true, wait: None }
}

pub fn answer(step: &str, choice: Choice) -> Command {
    let value = (choice == Choice::Answer).then(|| json("7"));
    Command::Answer(Answer {
        in_time: false,
        step: Some(step.into()),
        entry: None,
        choice,
        value,
        attribution: Attribution::new("test", None).unwrap(),
    })
}

/// A run with a fake store and host. The test plays the part of the task's code.
pub struct Rig {
    pub run: Run,
    pub now: Time,
    pub lines: Vec<(String, String)>,
    head: Head,
    pub inbox: BTreeMap<String, Item>,
    /// Jobs whose intent is not committed yet, and those that have started.
    after_commit: Vec<AttemptSpec>,
    pub jobs: Vec<AttemptSpec>,
    pub interrupted: Vec<u64>,
    pub resolved: Vec<(String, Outcome)>,
    pub syncs: u32,
}

impl Rig {
    pub fn new(run_options: RunOptions) -> Rig {
        let now = Time(1e9);
        let run = Run::create("run".into(), run_options, json("0"), 1, now);
        let (lines, head, inbox, after_commit, jobs, interrupted, resolved) = Default::default();
        let mut rig = Rig { run, now, lines, head, inbox, after_commit, jobs, interrupted, resolved, syncs: 0 };
        rig.apply(|run, now| run.resume(WorkerLoss::None, now));
        rig
    }

    /// Gives the run an input, without committing.
    pub fn apply_uncommitted<T>(&mut self, input: impl FnOnce(&mut Run, Time) -> T) -> T {
        let value = input(&mut self.run, self.now);
        for action in self.run.take_actions() {
            match action {
                Action::Resolve(step, outcome) => self.resolved.push((step.to_string(), outcome)),
                Action::Execute(job) => self.after_commit.push(*job),
                Action::Interrupt(entry) => self.interrupted.push(entry),
                Action::Sync => self.syncs += 1,
                Action::Start(_) | Action::Drop => self.resolved.clear(),
            }
        }
        value
    }

    pub fn commit(&mut self) {
        let commit = self.run.take_commit();
        for entry in &commit.entries {
            let (line, _) = self.head.append(self.run.id(), entry);
            self.lines.push((line, self.head.hash.clone()));
        }
        for (step, item) in commit.items {
            self.inbox.remove(&*step);
            self.inbox.extend(item.map(|item| (step.to_string(), item)));
        }
        self.jobs.append(&mut self.after_commit);
    }

    pub fn apply<T>(&mut self, input: impl FnOnce(&mut Run, Time) -> T) -> T {
        let value = self.apply_uncommitted(input);
        self.commit();
        value
    }

    pub fn reload(&self) -> Run {
        let mut head = Head::default();
        let entries = self.lines.iter().map(|(line, hash)| head.follow("run", line, hash)?.into_entry(|_| Ok(None)));
        Run::load("run".into(), entries, 1).unwrap()
    }

    pub fn restart(&mut self, loss: WorkerLoss) {
        self.run = self.reload();
        (self.after_commit, self.jobs, self.interrupted, self.resolved) = Default::default();
        self.apply(|run, now| run.resume(loss, now));
    }

    pub fn request(&mut self, request: Request) {
        self.apply(|run, now| run.request(request, now)).unwrap();
    }

    pub fn report_blocked(&mut self) {
        while let Some(probe) = self.run.needed_probe_token() {
            self.apply(|run, now| run.report_blocked(probe, now));
        }
    }

    /// Ends the oldest job.
    pub fn end(&mut self, outcome: AttemptOutcome) -> AttemptSpec {
        let job = self.jobs.remove(0);
        self.apply(|run, now| run.report_attempt(job.entry, outcome.into(), now));
        job
    }

    pub fn complete(&mut self, request: Request) {
        self.request(request);
        self.end(AttemptOutcome::Done(json("2")));
    }

    pub fn command(&mut self, command: Command) -> Result<(), Error> {
        self.apply(|run, now| run.command(command, now))
    }

    /// Advances the clock to the next timer, and returns the seconds that passed.
    pub fn wait(&mut self) -> f64 {
        let (before, due) = (self.now, self.run.next_timer().unwrap());
        self.now = due.max(before);
        self.apply(Run::tick);
        self.now - before
    }

    pub fn reasons(&self) -> Vec<Reason> {
        self.inbox.values().map(|item| item.reason).collect()
    }

    pub fn names_resolved(&self) -> Vec<&str> {
        self.resolved.iter().map(|(step, _)| step.as_str()).collect()
    }
}

impl Default for Rig {
    fn default() -> Rig {
        Rig::new(RunOptions { task: "task".into(), ..RunOptions::default() })
    }
}
