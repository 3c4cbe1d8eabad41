//! One turn of a run: its state machine takes in what has happened, its code goes as far as it can, and the result is
//! all that the workflow has to record and to do. A turn has no effect of its own, so it can be lost or repeated.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::crew::{BetweenTurns, Crew, Resident};
use super::directions::Decided;
use super::messages::{Directions, Leaf, Mail, News, Opening, text};
use super::shelf::Shelf;
use crate::{Command, Ending, Error, Event, Loss, Order, Report, Signature, Slot, Transition};

/// Temporal allows a workflow 2,000 activities at one time.
const MOST_ATTEMPTS: usize = 200;
/// How long code may wait for something that is not a call of its own.
const PATIENCE: Duration = Duration::from_secs(60);

const REPLACED: Error = Error::Closed("a later turn has taken this one's place");

impl Crew {
    /// The local activity. An error has it tried again.
    pub async fn turn(&self, input: &str) -> Result<String, Error> {
        let mut news: News = serde_json::from_str(input)?;
        let opening = news.history.as_ref().map(|(opening, _)| Opening::read(opening)).transpose()?;
        let first = opening.as_ref().filter(|_| news.history.as_ref().is_some_and(|(_, turns)| turns.is_empty()));
        news.token = news.token.or(first.and_then(|opening| opening.token));
        let Some((slot, mut between)) = self.take_up(&news, opening.as_ref()).await? else {
            return Ok(text(&Directions::default()));
        };

        let carried = first.map(|opening| opening.mail.clone()).unwrap_or_default();
        let read = self.take_in(slot, &news, carried, &mut between.shelf).await?;
        self.let_code_run(slot).await?;
        let moves = self.move_or_park(slot, &std::mem::take(&mut between.declined_by)).await?;
        let now = (self.office.clock)();
        let decided = self.on_deck(|deck| {
            deck.with_resident(slot, |resident| {
                let (jobs, interrupts) = (std::mem::take(&mut resident.jobs), std::mem::take(&mut resident.interrupts));
                Decided::take(&mut resident.run, jobs, interrupts, moves, between.created_at, now)
            })
        });
        let decided = decided.ok_or(REPLACED)?;
        let leaves = decided.leaves;
        self.tell_program(&decided);

        // Two turns may have the same input, but only the one whose result was recorded counts.
        between.token = fastrand::u64(..);
        let errands = first.map(|opening| opening.errands.clone()).unwrap_or_default();
        let directions =
            Directions { token: (!leaves).then_some(between.token), start: errands, ..Directions::default() };
        let directions = self.direct(directions, decided, read, &news, opening, &mut between).await?;
        between.since = Instant::now();
        self.on_deck(|deck| match leaves {
            true => deck.evict(slot),
            false => deck.with_resident(slot, |resident| resident.between_turns = Some(between)).unwrap_or_default(),
        });
        Ok(text(&directions))
    }

    /// `None` if it takes the history, which is not there.
    async fn take_up(&self, news: &News, opening: Option<&Opening>) -> Result<Option<(Slot, BetweenTurns)>, Error> {
        let kept = self.on_deck(|deck| {
            let slot = *deck.slots.get(&news.run)?;
            Some((
                slot,
                deck.residents.get_mut(&slot)?.between_turns.take_if(|between| Some(between.token) == news.token)?,
            ))
        });
        let (None, Some((opening, (_, turns)))) = (&kept, opening.zip(news.history.as_ref())) else { return Ok(kept) };
        let mut shelf = self.office.server.shelf(&news.run);
        let journal = Leaf::of_history(opening, turns, &mut shelf).await?;
        let (mut run, head) = journal.run(&news.run, opening, &mut shelf).await?;
        run.set_other_workers(true);
        let slot = self.on_deck(|deck| deck.admit(run, self.settings.concurrency));
        let (created_at, declined_by) = (opening.created_at, journal.declined_by);
        Ok(Some((slot, BetweenTurns { token: 0, since: Instant::now(), head, shelf, created_at, declined_by })))
    }

    /// For code that disagrees with the journal. Says whether the run is to be offered to another worker.
    async fn move_or_park(&self, slot: Slot, declined_by: &[u64]) -> Result<bool, Error> {
        let task = self.on_deck(|deck| {
            deck.with_resident(slot, |Resident { run, .. }| run.disagrees().then(|| run.origin().task.clone()))
        });
        let Some(task) = task.ok_or(REPLACED)? else { return Ok(false) };
        let moves = self.has_untried_worker(&task, declined_by).await;
        if !moves {
            self.on_deck(|deck| deck.with_resident(slot, |resident| resident.run.park_declined()));
        }
        Ok(moves)
    }

    /// Returns the mail that it has read.
    async fn take_in(
        &self,
        slot: Slot,
        news: &News,
        mut mail: Vec<Mail>,
        shelf: &mut Shelf,
    ) -> Result<Vec<(u64, Option<String>)>, Error> {
        let is_reopened = !mail.is_empty();
        mail.extend(news.mail.iter().filter_map(|signal| serde_json::from_str(signal).ok()));
        let (mut reports, mut commands) = (Vec::<(u64, Report)>::new(), Vec::new());
        for (id, report) in &news.ended {
            let report = match report.as_deref().map(serde_json::from_str) {
                Some(Ok(report)) => shelf.unpack(&report).await?,
                // Nothing tells a dead worker from one that is cut off and still at work.
                _ => Ending::Cut { lingering: true }.into(),
            };
            reports.extend(id.parse().ok().map(|entry| (entry, report)));
        }
        for mail in mail {
            commands.extend(shelf.command(&mail).await?.map(|command| (mail.id, command)));
        }
        commands.extend(news.cancelled.then(|| (0, Command::Cancel(Signature::of("a request to Temporal")))));
        let now = (self.office.clock)();
        let read = self.on_deck(|deck| {
            deck.with_resident(slot, |resident| {
                let run = &mut resident.run;
                run.limit_attempts(if news.draining { 0 } else { MOST_ATTEMPTS });
                // Answers come first, since a deadline may have passed while they waited for a worker. An answer may be
                // for an item that an earlier cancel opens, so that keeps its place.
                let end = commands.iter().rposition(|(_, command)| matches!(command, Command::Answer(_)));
                let answers = commands.extract_if(..end.map_or(0, |last| last + 1), |(_, command)| {
                    matches!(command, Command::Answer(_) | Command::Cancel(_))
                });
                let mut read: Vec<_> = answers.map(|(id, answer)| (id, run.deliver(answer, now))).collect();
                if !run.is_resumed() {
                    run.resume(Loss::None, now);
                }
                run.tick(now);
                reports.into_iter().for_each(|(entry, report)| run.ended(entry, report, now));
                resident.quiet = false;
                read.extend(commands.into_iter().map(|(id, command)| match command {
                    // Its pages are being released, so it can go on only in a new execution.
                    Command::Retry(_) if run.state().is_final() && !is_reopened => {
                        (id, Some("the run has just ended; try again".into()))
                    }
                    command => (id, run.deliver(command, now)),
                }));
                read
            })
        });
        read.ok_or(REPLACED)
    }

    async fn let_code_run(&self, slot: Slot) -> Result<(), Error> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let stirred = self.on_deck(|deck| {
                let resident = deck.residents.get_mut(&slot).ok_or(REPLACED)?;
                let Some(probe) =
                    resident.run.given().filter(|_| !(resident.quiet && resident.run.code_awaits_calls()))
                else {
                    return Ok(None);
                };
                if !resident.quiet && !std::mem::replace(&mut resident.probing, true) {
                    deck.orders.push(Order::Probe { slot, probe });
                }
                Ok::<_, Error>(Some(resident.stirred.clone()))
            })?;
            let Some(stirred) = stirred else { return Ok(()) };
            if timeout_at(deadline, stirred.notified()).await.is_err() {
                let why = format!("its code has waited for {} s for something that is not a step", PATIENCE.as_secs());
                self.on_deck(|deck| {
                    deck.with_resident(slot, |resident| resident.run.stall(why, None, (self.office.clock)()))
                });
            }
        }
    }

    fn tell_program(&self, Decided { commit, view, .. }: &Decided) {
        let flag = format!("--temporal {}", self.office.server.address);
        self.on_deck(|deck| {
            deck.orders.extend(commit.items.iter().filter_map(|(_, item)| Order::about(item.as_ref()?, &flag)));
            for entry in &commit.entries {
                if let Event::Entered { state } = entry.event {
                    self.publish(
                        deck,
                        Transition { run: view.id.clone(), task: view.task.clone(), state, at: entry.at },
                    );
                }
            }
        });
    }
}
