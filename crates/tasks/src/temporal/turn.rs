//! One turn of a run: its state machine takes in what has happened, its code goes as far as it can, and the result is
//! all that the workflow has to record and to do. A turn has no effect of its own, so it can be lost or repeated.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::blob_store::BlobStore;
use super::messages::{JournalSegment, Mail, TurnInput, TurnOutput, WorkflowInput, text};
use super::turn_output::TurnDecision;
use super::worker::{BetweenTurns, TemporalWorker, TurnRun};
use crate::{
    AttemptOutcome, AttemptReport, Command, Error, Event, HostCommand, Signature, Slot, Transition, WorkerLoss,
};

/// Temporal allows a workflow 2,000 activities at one time.
const MOST_ATTEMPTS: usize = 200;
/// How long code may wait for something that is not a call of its own.
const PATIENCE: Duration = Duration::from_secs(60);

const REPLACED: Error = Error::Closed("a later turn has taken this one's place");

impl TemporalWorker {
    /// The local activity. An error has it tried again.
    pub async fn turn(&self, input: &str) -> Result<String, Error> {
        let mut news: TurnInput = serde_json::from_str(input)?;
        let opening = news.history.as_ref().map(|(opening, _)| WorkflowInput::read(opening)).transpose()?;
        let first = opening.as_ref().filter(|_| news.history.as_ref().is_some_and(|(_, turns)| turns.is_empty()));
        news.token = news.token.or(first.and_then(|opening| opening.token));
        let Some((slot, mut between)) = self.take_up(&news, opening.as_ref()).await? else {
            return Ok(text(&TurnOutput::default()));
        };

        let carried = first.map(|opening| opening.mail.clone()).unwrap_or_default();
        let read = self.take_in(slot, &news, carried, &mut between.blobs).await?;
        self.let_code_run(slot).await?;
        let moves = self.move_or_park(slot, &std::mem::take(&mut between.declined_by)).await?;
        let now = (self.client.clock)();
        let decided = self.with_cache(|cache| {
            cache.with_cached(slot, |cached| {
                let (jobs, interrupts) = (std::mem::take(&mut cached.jobs), std::mem::take(&mut cached.interrupts));
                TurnDecision::take(&mut cached.run, jobs, interrupts, moves, between.created_at, now)
            })
        });
        let decided = decided.ok_or(REPLACED)?;
        let leaves = decided.leaves;
        self.tell_program(&decided);

        // Two turns may have the same input, but only the one whose result was recorded counts.
        between.token = fastrand::u64(..);
        let errands = first.map(|opening| opening.errands.clone()).unwrap_or_default();
        let directions =
            TurnOutput { token: (!leaves).then_some(between.token), start: errands, ..TurnOutput::default() };
        let directions = self.direct(directions, decided, read, &news, opening, &mut between).await?;
        between.since = Instant::now();
        self.with_cache(|cache| match leaves {
            true => cache.evict(slot),
            false => cache.with_cached(slot, |cached| cached.between_turns = Some(between)).unwrap_or_default(),
        });
        Ok(text(&directions))
    }

    /// `None` if it takes the history, which is not there.
    async fn take_up(
        &self,
        news: &TurnInput,
        opening: Option<&WorkflowInput>,
    ) -> Result<Option<(Slot, BetweenTurns)>, Error> {
        let kept = self.with_cache(|cache| {
            let slot = *cache.slots.get(&news.run)?;
            Some((
                slot,
                cache.cached_runs.get_mut(&slot)?.between_turns.take_if(|between| Some(between.token) == news.token)?,
            ))
        });
        let (None, Some((opening, (_, turns)))) = (&kept, opening.zip(news.history.as_ref())) else { return Ok(kept) };
        let mut blobs = self.client.server.blobs(&news.run);
        let journal = JournalSegment::of_history(opening, turns, &mut blobs).await?;
        let (mut run, head) = journal.run(&news.run, opening, &mut blobs).await?;
        run.set_other_workers(true);
        let slot = self.with_cache(|cache| cache.admit(run, self.settings.concurrency));
        let (created_at, declined_by) = (opening.created_at, journal.declined_by);
        Ok(Some((slot, BetweenTurns { token: 0, since: Instant::now(), head, blobs, created_at, declined_by })))
    }

    /// For code that disagrees with the journal. Says whether the run is to be offered to another worker.
    async fn move_or_park(&self, slot: Slot, declined_by: &[u64]) -> Result<bool, Error> {
        let task = self.with_cache(|cache| {
            cache.with_cached(slot, |TurnRun { run, .. }| run.disagrees().then(|| run.origin().task.clone()))
        });
        let Some(task) = task.ok_or(REPLACED)? else { return Ok(false) };
        let moves = self.has_untried_worker(&task, declined_by).await;
        if !moves {
            self.with_cache(|cache| cache.with_cached(slot, |cached| cached.run.park_declined()));
        }
        Ok(moves)
    }

    /// Returns the mail that it has read.
    async fn take_in(
        &self,
        slot: Slot,
        news: &TurnInput,
        mut mail: Vec<Mail>,
        blobs: &mut BlobStore,
    ) -> Result<Vec<(u64, Option<String>)>, Error> {
        let is_reopened = !mail.is_empty();
        mail.extend(news.mail.iter().filter_map(|signal| serde_json::from_str(signal).ok()));
        let (mut reports, mut commands) = (Vec::<(u64, AttemptReport)>::new(), Vec::new());
        for (id, report) in &news.ended {
            let report = match report.as_deref().map(serde_json::from_str) {
                Some(Ok(report)) => blobs.unpack(&report).await?,
                // Nothing tells a dead worker from one that is cut off and still at work.
                _ => AttemptOutcome::Cut { lingering: true }.into(),
            };
            reports.extend(id.parse().ok().map(|entry| (entry, report)));
        }
        for mail in mail {
            commands.extend(blobs.command(&mail).await?.map(|command| (mail.id, command)));
        }
        commands.extend(news.cancelled.then(|| (0, Command::Cancel(Signature::of("a request to Temporal")))));
        let now = (self.client.clock)();
        let read = self.with_cache(|cache| {
            cache.with_cached(slot, |cached| {
                let run = &mut cached.run;
                run.limit_attempts(if news.draining { 0 } else { MOST_ATTEMPTS });
                // Answers come first, since a deadline may have passed while they waited for a worker. An answer may be
                // for an item that an earlier cancel opens, so that keeps its place.
                let end = commands.iter().rposition(|(_, command)| matches!(command, Command::Answer(_)));
                let answers = commands.extract_if(..end.map_or(0, |last| last + 1), |(_, command)| {
                    matches!(command, Command::Answer(_) | Command::Cancel(_))
                });
                let mut read: Vec<_> = answers.map(|(id, answer)| (id, run.deliver(answer, now))).collect();
                if !run.is_resumed() {
                    run.resume(WorkerLoss::None, now);
                }
                run.tick(now);
                reports.into_iter().for_each(|(entry, report)| run.ended(entry, report, now));
                cached.quiet = false;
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
            let stirred = self.with_cache(|cache| {
                let cached = cache.cached_runs.get_mut(&slot).ok_or(REPLACED)?;
                let Some(probe) = cached.run.given().filter(|_| !(cached.quiet && cached.run.code_awaits_calls()))
                else {
                    return Ok(None);
                };
                if !cached.quiet && !std::mem::replace(&mut cached.probing, true) {
                    cache.orders.push(HostCommand::Probe { slot, probe });
                }
                Ok::<_, Error>(Some(cached.stirred.clone()))
            })?;
            let Some(stirred) = stirred else { return Ok(()) };
            if timeout_at(deadline, stirred.notified()).await.is_err() {
                let why = format!("its code has waited for {} s for something that is not a step", PATIENCE.as_secs());
                self.with_cache(|cache| {
                    cache.with_cached(slot, |cached| cached.run.stall(why, None, (self.client.clock)()))
                });
            }
        }
    }

    fn tell_program(&self, TurnDecision { commit, view, .. }: &TurnDecision) {
        let flag = format!("--temporal {}", self.client.server.address);
        self.with_cache(|cache| {
            cache.orders.extend(commit.items.iter().filter_map(|(_, item)| HostCommand::about(item.as_ref()?, &flag)));
            for entry in &commit.entries {
                if let Event::Entered { state } = entry.event {
                    self.publish(
                        cache,
                        Transition { run: view.id.clone(), task: view.task.clone(), state, at: entry.at },
                    );
                }
            }
        });
    }
}
