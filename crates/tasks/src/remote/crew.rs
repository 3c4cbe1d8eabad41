//! A worker on Temporal: the runs that it keeps in memory between their turns, and its host's side of them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tidegate_policy::Time;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;

use super::Office;
use super::shelf::Shelf;
use crate::chain::Head;
use crate::{Action, Error, Foreman, Item, Job, Name, Order, Report, Run, Slot, Transition};

/// A subscriber that falls further behind gets an error.
const MOST_TRANSITIONS: usize = 100_000;

pub type Announce = Arc<dyn Fn(Item) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

#[derive(Clone)]
pub struct Settings {
    pub tasks: Vec<Name>,
    /// The most runs that it keeps in memory.
    pub concurrency: usize,
    pub lease: Duration,
    pub announce: Option<Announce>,
}

impl Settings {
    /// The time between heartbeats, which is also how long a cancellation can take to arrive.
    pub fn beat(&self) -> Duration {
        self.lease / 6
    }
}

pub(super) struct Resident {
    pub run: Run,
    /// Missing during a turn, so that one that fails leaves nothing to go on from.
    pub between_turns: Option<BetweenTurns>,
    pub jobs: Vec<Job>,
    pub interrupts: Vec<u64>,
    pub probing: bool,
    /// The code has gone as far as it can with what it has been given.
    pub quiet: bool,
    pub stirred: Arc<Notify>,
}

pub(super) struct BetweenTurns {
    pub token: u64,
    pub since: Instant,
    pub head: Head,
    pub shelf: Shelf,
    pub created_at: Time,
    pub declined_by: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Deck {
    pub residents: HashMap<Slot, Resident>,
    pub slots: HashMap<Name, Slot>,
    pub last_slot: Slot,
    pub orders: Vec<Order>,
    /// Attempts that this worker is making, for runs that may be anywhere.
    pub attempts: HashMap<Slot, oneshot::Sender<Report>>,
    pub transitions: VecDeque<Transition>,
    host: Option<Waker>,
}

pub struct Crew {
    pub office: Office,
    pub settings: Settings,
    pub(super) id: u64,
    deck: Mutex<Deck>,
    /// When attempts are interrupted, once it is closing.
    pub(super) closing: watch::Sender<Option<Instant>>,
    ended: watch::Sender<Option<Result<(), Error>>>,
    /// How many transitions it has decided.
    position: watch::Sender<i64>,
    process: u32,
}

impl Deck {
    pub fn new_slot(&mut self) -> Slot {
        self.last_slot += 1;
        self.last_slot
    }

    /// Does nothing if the run has left.
    pub fn with_resident<T>(&mut self, slot: Slot, change: impl FnOnce(&mut Resident) -> T) -> Option<T> {
        let resident = self.residents.get_mut(&slot)?;
        let value = change(resident);
        for action in resident.run.actions() {
            match action {
                Action::Execute(job) => resident.jobs.push(*job),
                Action::Interrupt(entry) => resident.interrupts.push(entry),
                action => self.orders.extend(Order::of(action, slot, &resident.run)),
            }
        }
        Some(value)
    }

    pub fn evict(&mut self, slot: Slot) {
        if let Some(resident) = self.residents.remove(&slot) {
            self.slots.remove(resident.run.id());
            self.orders.push(Order::Drop { slot });
            resident.stirred.notify_one();
        }
    }

    /// Takes the place of any earlier copy of the run, and if need be of the one that has waited longest.
    pub fn admit(&mut self, run: Run, room: usize) -> Slot {
        let waiting =
            self.residents.iter().filter_map(|(slot, resident)| Some((resident.between_turns.as_ref()?.since, *slot)));
        let oldest = (self.residents.len() >= room).then(|| waiting.min()).flatten().map(|(_, slot)| slot);
        self.slots.get(run.id()).copied().or(oldest).into_iter().for_each(|slot| self.evict(slot));
        let slot = self.new_slot();
        self.slots.insert(run.id().clone(), slot);
        let (jobs, interrupts, stirred) = Default::default();
        self.residents.insert(
            slot,
            Resident { run, between_turns: None, jobs, interrupts, probing: false, quiet: false, stirred },
        );
        slot
    }
}

impl Crew {
    pub fn new(office: Office, settings: Settings) -> Crew {
        let (deck, closing, ended, position) = Default::default();
        Crew { office, settings, id: fastrand::u64(..), deck, closing, ended, position, process: std::process::id() }
    }

    pub(super) fn on_deck<T>(&self, change: impl FnOnce(&mut Deck) -> T) -> T {
        let mut deck = self.deck.lock();
        let value = change(&mut deck);
        let has_news = !deck.orders.is_empty() || self.ended.borrow().is_some();
        let host = deck.host.take_if(|_| has_news);
        drop(deck);
        host.into_iter().for_each(Waker::wake);
        value
    }

    pub(super) fn publish(&self, deck: &mut Deck, transition: Transition) {
        deck.transitions.push_back(transition);
        deck.transitions.drain(..deck.transitions.len().saturating_sub(MOST_TRANSITIONS));
        self.position.send_modify(|position| *position += 1);
    }

    pub fn position(&self) -> i64 {
        *self.position.borrow()
    }

    /// The next transitions that this worker decides, and the position after them.
    pub async fn transitions(&self, after: i64) -> Result<(Vec<Transition>, i64), Error> {
        let _ = self.position.subscribe().wait_for(|position| *position > after).await;
        self.on_deck(|deck| {
            let first = deck.transitions.len().checked_sub((self.position() - after) as usize);
            let first = first.ok_or(Error::Closed("transitions were missed, because they were not read in time"))?;
            Ok((deck.transitions.range(first..).cloned().collect(), self.position()))
        })
    }

    /// The adapter runs this beside its SDK's workers, and shuts those down when it ends.
    pub async fn until_closing(&self) {
        let mut closing = self.closing.subscribe();
        let wake_parked = async {
            // This worker may have the code that they have been waiting for. If it fails, a person can retry them.
            let _ = self.office.wake_parked(&self.settings.tasks).await;
            std::future::pending().await
        };
        tokio::select! { _ = closing.wait_for(Option::is_some) => {}, () = wake_parked => {} }
    }

    /// The adapter's workers have stopped.
    pub fn end(&self, failure: Option<String>) {
        self.close(Duration::ZERO);
        self.on_deck(|deck| {
            deck.slots.values().copied().collect::<Vec<_>>().into_iter().for_each(|slot| deck.evict(slot));
            self.ended.send_replace(Some(
                failure.map_or(Ok(()), |cause| Err(Error::Store(format!("the Temporal worker failed: {cause}")))),
            ));
        });
    }

    pub async fn closed(&self) -> Result<(), Error> {
        let mut ended = self.ended.subscribe();
        ended.wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone()).unwrap_or(Ok(()))
    }

    fn stir(&self, slot: Slot, change: impl FnOnce(&mut Resident, Time)) {
        self.on_deck(|deck| {
            deck.with_resident(slot, |resident| {
                change(resident, (self.office.clock)());
                resident.stirred.notify_one();
            })
        });
    }
}

impl Foreman for Crew {
    fn poll_orders(&self, cx: &mut Context) -> Poll<Option<Vec<Order>>> {
        let mut deck = self.deck.lock();
        if !deck.orders.is_empty() || self.ended.borrow().is_some() {
            return Poll::Ready(Some(std::mem::take(&mut deck.orders)).filter(|orders| !orders.is_empty()));
        }
        deck.host = Some(cx.waker().clone());
        Poll::Pending
    }

    fn with_run(&self, slot: Slot, change: &mut dyn FnMut(&mut Run, Time)) {
        self.stir(slot, |resident, now| {
            change(&mut resident.run, now);
            resident.quiet = false;
        });
    }

    fn settle(&self, slot: Slot, probe: u64) {
        self.stir(slot, |resident, now| {
            resident.run.settle(probe, now);
            (resident.probing, resident.quiet) = (false, resident.run.given() == Some(probe));
        });
    }

    fn ended(&self, slot: Slot, _: u64, report: Report) {
        self.on_deck(|deck| deck.attempts.remove(&slot)).map(|attempt| attempt.send(report));
    }

    fn close(&self, grace: Duration) {
        if !self.is_inherited() {
            self.closing
                .send_modify(|closing| *closing = closing.iter().copied().chain([Instant::now() + grace]).min());
        }
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}
