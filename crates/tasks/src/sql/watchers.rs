//! Callers that wait for a run, or for any state transition. They are answered from the store, so they also see the
//! changes of other processes. Only a run that this worker completes is answered from memory, once that is stored.

use std::collections::{HashMap, HashSet};

use tokio::sync::oneshot;

use super::journal::{Change, Journal};
use crate::{Error, Name, RunWithResult, State, Transition, Until};

pub(super) type Reply<T> = oneshot::Sender<Result<T, Error>>;
/// Transitions, and the position after them.
pub(super) type TransitionPage = (Vec<Transition>, i64);

pub(super) enum WatchRequest {
    Run(Name, Until, Reply<RunWithResult>),
    Transitions(i64, Reply<TransitionPage>),
}

impl WatchRequest {
    pub fn fail(self, error: &Error) {
        match self {
            WatchRequest::Run(_, _, reply) => drop(reply.send(Err(error.clone()))),
            WatchRequest::Transitions(_, reply) => drop(reply.send(Err(error.clone()))),
        }
    }
}

#[derive(Default)]
pub(super) struct Watchers {
    /// The last row of the `entries` table that has been checked for transitions.
    position: i64,
    /// The last row that is known to be stored.
    pub last_position: i64,
    runs: HashMap<Name, Vec<(Until, Reply<RunWithResult>)>>,
    /// Runs to read at the next catch-up. A run in `NeedsPerson` stays here while it has mail, since applying a command
    /// may cause no transition.
    unchecked: HashSet<Name>,
    subscribers: Vec<(i64, Reply<TransitionPage>)>,
}

impl Watchers {
    pub fn new(position: i64) -> Watchers {
        Watchers { position, last_position: position, ..Watchers::default() }
    }

    /// `state_here` gives the state of a run that this worker has in memory.
    pub fn add(&mut self, request: WatchRequest, state_here: impl Fn(&str) -> Option<State>) {
        match request {
            WatchRequest::Run(id, until, reply) => {
                self.runs.entry(id.clone()).or_default().push((until, reply));
                // Otherwise the transition that the caller waits for is still to come.
                if state_here(&id).is_none_or(|state| until.is_met_by(state)) {
                    self.unchecked.insert(id);
                }
            }
            WatchRequest::Transitions(after, reply) => self.subscribers.push((after, reply)),
        }
    }

    /// Takes note of this worker's commit, which ended at `position`.
    pub fn note_commit(&mut self, changes: &[Change], position: i64) {
        self.last_position = position;
        for change in changes {
            if let Some(completion) = &change.completion {
                self.unchecked.remove(&change.id);
                let waiting = self.runs.remove(&change.id).into_iter().flatten();
                waiting.for_each(|(_, reply)| drop(reply.send(Ok(completion.clone()))));
            } else if change.halts() && self.runs.contains_key(&change.id) {
                self.unchecked.insert(change.id.clone());
            }
        }
    }

    /// Reads every watched run at the next catch-up.
    pub fn recheck_all(&mut self) {
        self.unchecked.extend(self.runs.keys().cloned());
    }

    /// Whether a watcher may get its reply without any new transition.
    pub fn needs_catch_up(&self) -> bool {
        !self.unchecked.is_empty() || self.subscribers.iter().any(|(after, _)| *after < self.last_position)
    }

    /// If the store fails, the run's watchers keep waiting.
    fn reply_if_ready(&mut self, journal: &Journal, id: &Name) -> Result<(), Error> {
        let Some(waiting) = self.runs.get_mut(id) else {
            self.unchecked.remove(id);
            return Ok(());
        };
        let has_mail = waiting.iter().any(|(until, _)| *until == Until::Halted) && journal.has_mail(id)?;
        let found = journal.get(id).and_then(|row| match &row.view.error {
            Some(error) if row.is_marked_damaged() => Err(Error::Damaged(error.clone())),
            _ => journal.with_result(row),
        });
        if let Err(error @ Error::Store(_)) = found {
            return Err(error);
        }
        let may_be_answered = has_mail && found.as_ref().is_ok_and(|(view, _)| view.state == State::NeedsPerson);
        if !may_be_answered {
            self.unchecked.remove(id);
        }
        let is_met = |until: Until| match until {
            Until::Halted if may_be_answered => false,
            _ => found.as_ref().map_or(true, |(view, _)| until.is_met_by(view.state)),
        };
        for (_, reply) in waiting.extract_if(.., |(until, reply)| is_met(*until) || reply.is_closed()) {
            let _ = reply.send(found.clone());
        }
        if waiting.is_empty() {
            self.runs.remove(id);
        }
        Ok(())
    }

    /// Replies to the watchers that are affected by the entries stored since the last call.
    pub fn catch_up(&mut self, journal: &Journal) -> Result<(), Error> {
        let last = journal.last_position()?;
        // The transitions only show which runs to read, so they are not needed if all will be read.
        while self.position < last && !self.runs.keys().all(|id| self.unchecked.contains(id)) {
            let (page, position) = journal.transitions(self.position, last)?;
            let halted = page.into_iter().filter(|transition| Until::Halted.is_met_by(transition.state));
            self.unchecked.extend(halted.map(|transition| transition.run).filter(|id| self.runs.contains_key(id)));
            self.position = position;
        }
        (self.position, self.last_position) = (last, last);
        self.unchecked.clone().iter().try_for_each(|id| self.reply_if_ready(journal, id))?;
        for index in (0..self.subscribers.len()).rev() {
            match journal.transitions(self.subscribers[index].0, last) {
                Ok((page, position)) if page.is_empty() => self.subscribers[index].0 = position,
                Err(error @ Error::Store(_)) => return Err(error),
                found => drop(self.subscribers.swap_remove(index).1.send(found)),
            }
        }
        Ok(())
    }

    pub fn fail_run(&mut self, id: &str, error: &Error) {
        self.runs.remove(id).into_iter().flatten().for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.runs.drain().flat_map(|(_, waiting)| waiting).for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
        self.subscribers.drain(..).for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
    }

    pub fn drop_abandoned(&mut self) {
        self.subscribers.retain(|(_, reply)| !reply.is_closed());
        self.runs.retain(|_, waiting| {
            waiting.retain(|(_, reply)| !reply.is_closed());
            !waiting.is_empty()
        });
    }
}
