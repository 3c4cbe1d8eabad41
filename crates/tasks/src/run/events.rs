//! Events that programs send to a run. Each goes to one wait for its name, in the order in which they arrived.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use tidegate_policy::Time;

use super::{Call, Run, Stage};
use crate::{Command, Entry, Error, Event, Json, Kind, Name, Outcome, SentEvent};

const MAX_QUEUED_EVENTS: usize = 10_000;

#[derive(Default)]
pub(super) struct EventQueues {
    /// The values that no wait has taken yet, by the event's name.
    queued: HashMap<Name, VecDeque<Json>>,
    /// The name and id of every event that had an id.
    seen: HashSet<(Name, Name)>,
    /// The calls that are waiting for an event.
    pub waits: BTreeSet<usize>,
}

impl EventQueues {
    /// Applies a journal entry. `call` is the call that the entry is about, as it was before the entry.
    pub fn fold(&mut self, entry: &Entry, call: Option<&Call>) {
        match (&entry.event, call) {
            (Event::Received { name, id }, _) => {
                self.queued.entry(name.clone()).or_default().push_back(entry.value.clone().unwrap_or_default());
                self.seen.extend(id.clone().map(|id| (name.clone(), id)));
            }
            (event, Some(Call { kind: Kind::Event { name, .. }, stage, input, .. })) => {
                let queue = self.queued.entry(name.clone()).or_default();
                match (event, stage) {
                    (Event::Completed { .. }, Stage::AwaitingEvent { .. }) => drop(queue.pop_front()),
                    (Event::Withdrawn { .. }, Stage::Finished(_)) => {
                        queue.push_front(input.clone().unwrap_or_default())
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }
}

impl Run {
    /// Whether `command` sends an event that the run has had already.
    pub fn is_duplicate(&self, command: &Command) -> bool {
        let Command::Send(SentEvent { name, id: Some(id), .. }) = command else { return false };
        self.events.seen.contains(&(name.clone(), id.clone()))
    }

    pub(super) fn receive(&mut self, SentEvent { name, id, value, .. }: SentEvent) -> Result<(), Error> {
        if self.closing.is_some() {
            return Err(Error::Conflict(format!("the run {:?} is ending", self.id)));
        }
        if self.events.queued.values().map(VecDeque::len).sum::<usize>() >= MAX_QUEUED_EVENTS {
            return Err(Error::Conflict(format!(
                "a run keeps at most {MAX_QUEUED_EVENTS} events that it has not taken"
            )));
        }
        self.record_with(Event::Received { name, id }, Some(value));
        self.process_event_waits();
        Ok(())
    }

    fn process_event_waits(&mut self) {
        self.events.waits.clone().into_iter().for_each(|index| self.process_call(index));
    }

    /// Completes a wait with the next event, or ends it at its deadline, or else returns the deadline.
    pub(super) fn advance_event_wait(&mut self, index: usize, deadline: Option<Time>) -> Option<Time> {
        let Call { name: step, kind: Kind::Event { name, .. }, .. } = &self.calls[index] else { return None };
        match self.events.queued.get(name).and_then(VecDeque::front) {
            Some(value) => self.record_with(Event::Completed { step: step.clone() }, Some(value.clone())),
            None if deadline? <= self.now => self.record(Event::Unanswered { step: step.clone() }),
            None => return deadline,
        }
        None
    }

    /// If the code has stopped waiting just as its event came, keeps the event for the next wait.
    pub(super) fn return_unseen_event(&mut self, index: usize) {
        if let Call { name, kind: Kind::Event { .. }, stage: Stage::Finished(Outcome::Done(_)), .. } =
            &self.calls[index]
        {
            self.record(Event::Withdrawn { step: name.clone() });
            self.process_event_waits();
        }
    }
}
