//! Callers that wait for a run, or for any state transition. They are answered from the store, so they also see the
//! changes of other processes.

use std::collections::{HashMap, HashSet};

use tokio::sync::oneshot;

use super::journal::Journal;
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
    pub position: i64,
    runs: HashMap<Name, Vec<(Until, Reply<RunWithResult>)>>,
    /// Runs in `NeedsPerson` that have mail. They are polled, since applying a command may cause no transition.
    with_mail: HashSet<Name>,
    subscribers: Vec<(i64, Reply<TransitionPage>)>,
}

impl Watchers {
    pub fn add(&mut self, journal: &Journal, request: WatchRequest) {
        match request {
            WatchRequest::Run(id, until, reply) => {
                self.runs.entry(id.clone()).or_default().push((until, reply));
                self.reply_if_ready(journal, &id);
            }
            WatchRequest::Transitions(after, reply) => self.subscribers.push((after, reply)),
        }
    }

    fn reply_if_ready(&mut self, journal: &Journal, id: &Name) {
        let Some(mut waiting) = self.runs.remove(id) else { return };
        // Check the mail before the state, since another process may apply the mail between the two reads.
        let has_mail = waiting.iter().any(|(until, _)| *until == Until::Halted) && journal.has_mail(id);
        let found = journal.get(id).and_then(|row| match &row.view.error {
            Some(error) if row.is_marked_damaged() => Err(Error::Damaged(error.clone())),
            _ => journal.with_result(row),
        });
        let may_be_answered = has_mail && found.as_ref().is_ok_and(|(view, _)| view.state == State::NeedsPerson);
        self.with_mail.extend(may_be_answered.then(|| id.clone()));
        let is_met = |until: Until| match until {
            Until::Halted if may_be_answered => false,
            _ => found.as_ref().map_or(true, |(view, _)| until.is_met_by(view.state)),
        };
        for (_, reply) in waiting.extract_if(.., |(until, reply)| is_met(*until) || reply.is_closed()) {
            let _ = reply.send(found.clone());
        }
        if !waiting.is_empty() {
            self.runs.insert(id.clone(), waiting);
        }
    }

    /// Replies to the watchers that are affected by the entries stored since the last call.
    pub fn catch_up(&mut self, journal: &Journal) -> Result<(), Error> {
        let last = journal.last_position()?;
        while self.position < last && !self.runs.is_empty() {
            let (page, position) = journal.transitions(self.position, last)?;
            for transition in page.iter().filter(|transition| Until::Halted.is_met_by(transition.state)) {
                self.reply_if_ready(journal, &transition.run);
            }
            self.position = position;
        }
        self.position = last;
        std::mem::take(&mut self.with_mail).iter().for_each(|id| self.reply_if_ready(journal, id));
        for (after, reply) in std::mem::take(&mut self.subscribers) {
            match journal.transitions(after, last) {
                Ok((page, position)) if page.is_empty() => self.subscribers.push((position, reply)),
                found => drop(reply.send(found)),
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
