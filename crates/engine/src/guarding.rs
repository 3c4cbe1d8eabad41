//! Puts each call before the guards, and tells them how it ended.

use std::sync::Arc;

use bytes::Bytes;
use tidegate_policy::{Advice, Class, Conduct, Priority, Reason, Stop, Subject, Time, Usage};
use tidegate_wire::{Api, History, Scan, answer_digest, prompt_digest};

use crate::call::{Caller, Record, Tries};
use crate::fleet::Fleet;
use crate::route::short_hash;
use crate::{Engine, Event, Observer, Refusal};

/// Dollars that a token of a model with no known price weighs in cost velocity.
const UNPRICED_TOKEN: f64 = 5e-6;
/// Seconds between a stopped `batch` call's looks at whether it may go on.
const RECHECK: f64 = 0.5;
/// Turns that a conversation may repeat before it is watched.
const HARMLESS_TURNS: u32 = 2;

/// One call, as the guards follow it.
pub(crate) struct Watched {
    fleet: Arc<Fleet>,
    agent: Subject,
    task: Subject,
    /// Set if its history repeats itself.
    conversation: Option<u64>,
    arrived: Time,
    length: u64,
    /// Kept if it may have to be compared with earlier ones.
    prompt: Option<Bytes>,
    pub warning: Option<Reason>,
    /// Its failure is the gateway's fault, or the provider's, whatever its class.
    pub blameless: bool,
}

pub(crate) fn subject_text(subject: &Subject) -> String {
    subject.name.as_ref().map_or("a caller with no name".into(), |(kind, name)| format!("{kind} {name:?}"))
}

impl Watched {
    pub fn begin(fleet: &Arc<Fleet>, caller: &Caller) -> Watched {
        let subject = |kind: &str, name: &Option<String>| {
            let name = name.as_ref()?;
            let id = short_hash([&caller.tenant.to_le_bytes(), kind.as_bytes(), name.as_bytes()]);
            Some(Subject { id, name: Some((kind.to_owned(), name.clone())) })
        };
        let (agent, task) =
            (subject("agent", &caller.agent), subject("task", &caller.task).filter(|_| !caller.is_pinned()));
        let agent = agent.or_else(|| task.clone()).unwrap_or(Subject { id: caller.tenant, name: None });
        let arrived = fleet.with_books(|books, now| {
            books.guards().count_running(agent.id, true);
            now
        });
        let task = task.unwrap_or_else(|| agent.clone());
        Watched {
            fleet: fleet.clone(),
            agent,
            task,
            conversation: None,
            arrived,
            length: 0,
            prompt: None,
            warning: None,
            blameless: false,
        }
    }

    /// Whether the answer has to be kept until the call ends.
    pub fn wants_answer(&self) -> bool {
        self.prompt.is_some()
    }

    fn advice(&self) -> Advice {
        self.fleet.with_books(|books, now| {
            books.guards().advise(self.agent.id, self.task.id, self.conversation, self.length, now)
        })
    }

    /// Stops the task, or the conversation if it has no name, for repeating a tool call too often.
    fn judge_history(&mut self, history: &History) {
        let Some((turns, repeated)) = history.repeated_turns().filter(|(turns, _)| *turns > HARMLESS_TURNS) else {
            return;
        };
        let parts = [self.task.id, history.opening().map_or(0, |(digest, _)| digest), repeated];
        let id = short_hash([parts.map(u64::to_le_bytes).as_flattened()]);
        self.conversation = Some(id);
        let stopped = self.fleet.with_books(|books, now| {
            let reason = books.guards().judge_rut(id, turns, now).map(|warning| self.warning = warning).err()?;
            let own = Subject { id, name: Some(("conversation".into(), format!("{id:016x}"))) };
            books.note_rut(id, Some(turns), now);
            Some(books.stop(if self.task.name.is_some() { self.task.clone() } else { own }, reason, now))
        });
        self.fleet.tell_of(stopped);
    }

    fn digests(&self, answer: Option<&[u8]>) -> Option<(u64, u64)> {
        let (prompt, answer) = self.prompt.as_ref().zip(answer)?;
        let is_parallel = self.fleet.books().guards().ran_in_parallel(self.task.id, self.arrived);
        (!is_parallel).then(|| (prompt_digest(prompt, self.arrived), answer_digest(answer, self.arrived)))
    }

    pub fn end(&self, failure: Option<Class>, (usage, cost): (Option<Usage>, Option<f64>), answer: Option<&[u8]>) {
        // Our own refusals are no conduct of the caller's.
        if self.blameless
            || matches!(failure, Some(Class::Guard | Class::Budget | Class::Deadline | Class::CircuitOpen))
        {
            return;
        }
        let unpriced = || {
            usage.map_or(0.0, |usage| {
                (usage.input.saturating_sub(usage.cache_read) as f64 + usage.output as f64) * UNPRICED_TOKEN
            })
        };
        let conduct = Conduct {
            agent: self.agent.id,
            task: self.task.id,
            arrived: self.arrived,
            cost: cost.unwrap_or_else(unpriced),
            mistake: matches!(failure, Some(Class::InvalidRequest | Class::Auth | Class::NotFound | Class::TooLarge)),
            prompt: failure.is_none().then(|| (self.length, self.digests(answer))),
        };
        let replicas = self.fleet.health().replicas;
        let stopped = self.fleet.with_books(|books, now| {
            self.conversation.inspect(|id| books.note_rut(*id, None, now));
            let reason = books.observe(conduct, replicas, now)?;
            let subject = if matches!(reason, Reason::SamePrompt { .. }) { &self.task } else { &self.agent };
            Some(books.stop(subject.clone(), reason, now))
        });
        self.fleet.tell_of(stopped);
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.fleet.books().guards().count_running(self.agent.id, false);
    }
}

impl Fleet {
    fn tell_of(&self, stop: Option<Stop>) {
        if let Some(stop) = &stop {
            self.observer.observe(&Event::GuardTripped { stop });
        }
    }
}

impl Engine {
    /// Refuses a call whose agent, task or conversation is stopped. A `batch` call waits instead.
    pub(crate) async fn guard(
        &self,
        Record { watched, audience, .. }: &mut Record,
        caller: &Caller,
        api: Api,
        body: &Bytes,
        scan: &Scan,
        tries: &mut Tries,
    ) -> Result<(), Refusal> {
        watched.length = body.len() as u64;
        watched.judge_history(&History::of(api, body, scan, watched.arrived));
        loop {
            let advice = watched.advice();
            let Some(stop) = advice.stop else {
                watched.prompt = advice.compare.then(|| body.clone());
                watched.warning = watched.warning.or(advice.warning);
                return Ok(());
            };
            let left = stop.until.since(self.fleet.now());
            let waits = caller.profile.priority == Priority::Batch;
            if waits {
                audience.observe(&Event::Held { why: "a guard has stopped its caller" });
            }
            if !waits
                || tries.allowance.wait_left() == 0.0
                || !self.wait(tries, RECHECK.min(left).min(tries.allowance.wait_left()), body.len()).await
            {
                let message =
                    format!("{} is stopped for {left:.0} s more, for {}", subject_text(&stop.subject), stop.reason);
                // A `batch` caller is to go on waiting, which its SDK's retry does.
                let refusal = Refusal::new(Class::Guard, message);
                return Err(if waits { refusal.retry_after(left.min(1.0)) } else { refusal.not_before(left) });
            }
        }
    }

    /// Who is stopped now, and for how many more seconds.
    pub fn stops(&self) -> Vec<(Stop, f64)> {
        self.fleet.with_books(|books, now| {
            let named = books.guards().stops(now).filter(|stop| stop.subject.name.is_some());
            named.map(|stop| (stop.clone(), stop.until - now)).collect()
        })
    }

    /// Lets every agent, task or conversation of this name go on. Says whether any was stopped.
    pub fn reset_guards(&self, name: &str) -> bool {
        self.fleet.with_books(|books, now| {
            let named =
                books.guards().stops(now).filter(|stop| stop.subject.name.as_ref().is_some_and(|(_, own)| own == name));
            let ids: Vec<u64> = named.map(|stop| stop.subject.id).collect();
            ids.iter().for_each(|id| books.reset(*id, now));
            !ids.is_empty()
        })
    }
}
